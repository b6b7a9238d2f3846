"""Cases that the docs promise an answer for. The fit weighs them heavily, and the tests run them.

Some are made up, without noise. The others, in `recordings`, were read about every 2 s from real
jobs on Ray: RLlib, Ray Data, Tune and an RLHF loop. Their labels are model-labelled.
"""

import json
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

MIB, GIB, MINUTE, HOUR = 1 << 20, 1 << 30, 60, 3600
BASE = 70 * MIB

Reading = tuple[float, int, float, int, list]  # the arguments of `Replay.feed`
Sizes = list[tuple[str, Callable[[float], float]]]


class Promise(NamedTuple):
    name: str
    readings: list[Reading]
    culprit: str | None = None  # the class that leaks; None if there must be no alert
    share_left: float = 0.0  # of the time from `onset` to the last reading
    onset: float = 0.0
    kind: str = "memory"

    @property
    def deadline(self) -> float:
        end = self.readings[-1][0]
        return end - self.share_left * (end - self.onset)


def readings(limit: int, sizes: Sizes, spacing: float, seconds: float, rest: int = 0) -> list:
    """Each process has a class, and a size at each time that is 0 while it does not exist."""
    made = []
    for count in range(int(seconds / spacing)):
        time = count * spacing
        rows = [(pid, name, int(size(time))) for pid, (name, size) in enumerate(sizes, 100)]
        used = rest + sum(row[2] for row in rows)
        made.append((time, limit, 0.95 * limit, used, [row for row in rows if row[2]]))
        if used >= 0.95 * limit:
            break
    return made


def ramp(gain: float, seconds: float, start: float = 0, base: float = BASE):
    return lambda t: base + gain * min(1, max(0, t - start) / seconds)


def recording(name: str) -> list[Reading]:
    with lzma.open(Path(__file__).with_name("recordings") / f"{name}.jsonl.xz") as file:
        rows = [json.loads(line) for line in file]
    keys = "limit_bytes", "kill_threshold_bytes", "used_bytes", "processes"
    return [(row["time"] - rows[0]["time"], *(row[key] for key in keys)) for row in rows]


def _recorded() -> Iterator[Promise]:
    for name in ("rlhf-healthy", "dqn-buffer", "data-tune-healthy", "notebook-async-leak"):
        yield Promise(name, recording(name))
    for name, culprit in (
        ("ppo-leak-guard", "SingleAgentEnvRunner"),
        ("ppo-leak-noagent", "SingleAgentEnvRunner"),
        ("data-udf-leak", "MapWorker(MapBatches(read)->MapBatches(Embed))"),
        ("cluster-async-leak", "AsyncRolloutServer"),
    ):
        yield Promise(name, recording(name), culprit, 0.15)


def _leaks() -> Iterator[Promise]:
    for count in (1, 8):
        for share in (0, 0.2, 0.4):
            gain = 57 * GIB / (1 + share)
            sizes = [("Env", ramp(gain / count, 15 * MINUTE))] * count
            sizes.append(("Buffer", ramp(share * gain, 15 * MINUTE)))
            name = f"{count} leak for 15 min beside {share:.0%}"
            yield Promise(name, readings(64 * GIB, sizes, 5, HOUR, 4 * GIB), "Env", 0.2)
    for model in (150, 750, 1050):
        sizes = [
            ("Model", ramp(model * MIB, 5)),
            ("Trainer", lambda t: BASE + 60 * MIB * (t / 10.3 % 1)),
            ("Leaker", ramp((1700 - model) * MIB, 310)),
        ]
        name = f"a leak of 5 min beside {model} MiB"
        yield Promise(name, readings(2000 * MIB, sizes, 2, 400), "Leaker", 0.36)
    for limit, life in ((2000, 118), (2000, 72), (8000, 660)):
        sizes = [
            ("Leaker", lambda t, life=life: (t < life) * (BASE + 10 * MIB * t)),
            ("Leaker", lambda t, life=life: (t > life) * (BASE + 10 * MIB * (t - life))),
        ]
        again = readings(limit * MIB, sizes, 2, HOUR, 630 * MIB)
        yield Promise(f"restarted after {life} s", again, "Leaker", 0.62, life + 2)
    leak = ramp(70 * GIB, 4 * HOUR, 30 * MINUTE, 25 * GIB)
    sizes = [("Env", lambda t: 80 * GIB if 60 < t < 180 else leak(t))]
    below = readings(100 * GIB, sizes, 15, 5 * HOUR, 3 * GIB)
    yield Promise("a leak below an early peak", below, "Env", 0.5, 30 * MINUTE)


def _healthy() -> Iterator[Promise]:
    for seconds in (20, 3 * MINUTE, 18 * MINUTE):
        classes = ("Worker", 30), ("Worker", 30), ("Engine", 15), ("Reward", 5)
        sizes = [(name, ramp(size * GIB, seconds)) for name, size in classes]
        loads = readings(100 * GIB, sizes, min(10, seconds / 10), seconds + 100, 3 * GIB)
        yield Promise(f"a job loads to 83% in {seconds} s", loads)
    for seconds, gain in ((5, 45), (15, 45), (30, 35), (2 * MINUTE, 22), (15 * MINUTE, 20)):
        sizes = [("Trainer", ramp(gain * GIB, seconds, 30 * MINUTE, 37 * GIB))]
        steps = readings(100 * GIB, sizes, min(15, seconds / 5), 31 * MINUTE + seconds, 3 * GIB)
        yield Promise(f"a step of {gain}% in {seconds} s", steps)
    for seconds in (90, 200, 300):
        weights = ramp(32 * GIB, seconds, base=0)
        held = {t: int(weights(t)) if t < seconds + 30 else 75 * GIB for t in range(0, 900, 15)}
        engine = [(t, 80 * GIB, 80 * GIB, size, [(1, "Engine", size)]) for t, size in held.items()]
        yield Promise(f"an engine loads for {seconds} s, and reserves a GPU", engine, kind="gpu")


def promises() -> list[Promise]:
    return [*_recorded(), *_leaks(), *_healthy()]
