"""How early growing phases are warned of, and how often healthy ones are, in made-up jobs.

    python -m benchmarks.phases [FIRST_SEED]

Each job has a floor of 20 to 60% of the limit and one, two or eight ranks. Half of them save at
uneven intervals. The rule was tuned on the seeds below 3000.
"""

import random
import sys
from functools import partial

from harness.phased_job import THRESHOLD, PhasedJob

JOBS = 40


def growing(rng, room, saves, noise):
    """`noise` is a standard deviation, as a share of the growth from one save to the next."""
    start = room * rng.uniform(0.4, 0.85)
    step = (room - start) / (rng.randint(*saves) - 0.5)
    return (start + step * (n + rng.gauss(0, noise)) for n in range(200))


def scattered(rng, room, noise):
    return (room - 10 - 2 * noise + rng.gauss(0, noise) for _ in range(30))


def varied(rng, room):
    """Batches of very different lengths."""
    return ((room - 15) * min(1, rng.lognormvariate(-1, 0.5)) for _ in range(30))


def settling(rng, room, is_abrupt):
    top = room - rng.uniform(5, 15)
    gain, ratio, saves = top * rng.uniform(0.1, 0.5), rng.uniform(0.3, 0.8), rng.randint(2, 8)
    shares = (max(0, 1 - n / saves) if is_abrupt else ratio**n for n in range(25))
    return (top - gain * share + rng.gauss(0, 0.1) for share in shares)


SHAPES = {
    "Even growth; 6 or 7 saves fit": partial(growing, saves=(6, 7), noise=0.1),
    "Even growth; 8 to 14 fit": partial(growing, saves=(8, 14), noise=0.1),
    "The same, with noise as large as the growth": partial(growing, saves=(8, 14), noise=1),
    "20 to 40 fit, with noise twice the growth": partial(growing, saves=(20, 40), noise=2),
    "Healthy: 30 saves to 85%, with 1% of noise": partial(scattered, noise=1),
    "Healthy: the same with 3%": partial(scattered, noise=3),
    "Healthy: rises that vary fivefold, to 80%": varied,
    "Healthy: growth that fades, to 80-90%": partial(settling, is_abrupt=False),
    "Healthy: even growth that stops dead there": partial(settling, is_abrupt=True),
}


def play(shape, seed):
    """Returns how many warnings began, and how many saves fitted under the last before a death."""
    rng, job = random.Random(seed), PhasedJob(spacing=10, seed=seed)
    floor, count, is_uneven = rng.uniform(20, 60), rng.choice([1, 1, 2, 8]), rng.random() < 0.5
    ranks = [job.start("Worker", floor / count, rank) for rank in range(count)]
    job.wait(20)
    lead = 0
    for rise in shape(rng, THRESHOLD - floor):
        if floor + rise > THRESHOLD:
            return job.changes.count("save"), lead
        lead = lead + 1 if job.warned else 0
        job.call(ranks, "save", rise / count, then=rng.uniform(10, 70) if is_uneven else 30)
    return job.changes.count("save"), 0


def main(first_seed=3000):
    print(f"| Rises, in {JOBS} jobs | Warned | Three saves ahead | Twice |\n|---|--:|--:|--:|")
    for name, shape in SHAPES.items():
        jobs = [play(shape, int(first_seed) + n) for n in range(JOBS)]
        warned, twice = (sum(warnings > least for warnings, _ in jobs) for least in (0, 1))
        early = "" if name.startswith("Healthy") else sum(lead >= 3 for _, lead in jobs)
        print(f"| {name} | {warned} | {early} | {twice} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
