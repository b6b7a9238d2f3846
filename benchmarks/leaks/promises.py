"""Cases that the forecast must get right. The fit weighs them heavily, and the tests run them.

Some are made up, without noise. The others, in `recordings`, were read every second or two from
real jobs on Ray: RLlib, Ray Data, Tune, an RLHF loop and the demo. They are model-labelled.
"""

import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ray_memory_exporter.commands.replay import parse
from ray_memory_exporter.model.readings import CallReading

MIB, GIB, MINUTE, HOUR = 1 << 20, 1 << 30, 60, 3600
BASE = 70 * MIB

Reading = tuple  # the arguments of `Replay.feed`
Sizes = list[tuple[str, Callable[[float], float]]]


class Promise(NamedTuple):
    name: str
    readings: list[Reading]
    culprit: str | None = None  # the class that leaks, or "" for many; None for no alert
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
    with lzma.open(Path(__file__).with_name("recordings") / f"{name}.jsonl.xz", "rt") as file:
        return [parse(line) for line in file]


def _recorded() -> Iterator[Promise]:
    for name, *leak in (
        ("rlhf-healthy",),
        ("dqn-buffer",),
        ("dqn-buffer-calls",),
        ("data-tune-healthy",),
        ("data-tune-healthy-calls",),
        ("notebook-async-leak",),
        ("ppo-leak-guard", "SingleAgentEnvRunner", 0.15),
        ("ppo-leak-noagent", "SingleAgentEnvRunner", 0.15),
        ("data-udf-leak", "MapWorker(MapBatches(read)->MapBatches(Embed))", 0.1),
        ("cluster-async-leak", "AsyncRolloutServer", 0.15),
        # It ends before the threshold. Half of the leak's time is left at 38% of the recording.
        ("demo-calls", "RolloutEnv", 0.45),
    ):
        made = recording(name)
        yield Promise(name, made, *leak, onset=made[0][0])


def _call_by_call(period: int, kept: Callable[[float], float]) -> list[Reading]:
    """An actor has 1560 MiB of room. `kept` is the share of it that so many calls have kept."""

    def size(time: float) -> int:
        return BASE + int(1560 * MIB * kept(time // period))

    made = readings(2000 * MIB, [("Model", ramp(200 * MIB, 5)), ("Actor", size)], 2, 400)
    for at, (time, *_) in enumerate(made):
        if time and (gain := size(time) - size(time - 2)):
            when, sizes = (time - 1, time), (size(time - 2), gain, gain, gain)
            made[at] += ([CallReading((101, 0), "step", *when, *sizes, 1, time == period)],)
    return made


def _first_call(share: float, seconds: float, method: str = "load") -> list[Reading]:
    """An actor takes that share of its room in its first call."""
    size = ramp(1560 * MIB * share, seconds)
    made = readings(2000 * MIB, [("Model", ramp(200 * MIB, 5)), ("Actor", size)], 2, seconds)
    for at, (time, *_) in enumerate(made):
        gain = int(size(time)) - BASE
        made[at] += ([CallReading((101, 0), method, 0, None, BASE, gain, gain, gain, 1, True)],)
    return made


def _leaks() -> Iterator[Promise]:
    for count in (1, 8):
        for share in (0, 0.2, 0.4):
            gain = 57 * GIB / (1 + share)
            sizes = [("Env", ramp(gain / count, 15 * MINUTE))] * count
            sizes.append(("Buffer", ramp(share * gain, 15 * MINUTE)))
            name = f"{count} leak for 15 min beside {share:.0%}"
            yield Promise(name, readings(64 * GIB, sizes, 5, HOUR, 4 * GIB), "Env", 0.2)
    sizes = [(f"Stage{n}", ramp(7 * GIB, 15 * MINUTE, HOUR)) for n in range(8)]
    together = readings(64 * GIB, sizes, 15, 2 * HOUR, 5 * GIB)
    yield Promise("8 classes leak for 15 min", together, "", 0.2, HOUR)
    for model in (150, 750, 1050):
        sizes = [
            ("Model", ramp(model * MIB, 5)),
            ("Trainer", lambda t: BASE + 60 * MIB * (t / 10.3 % 1)),
            ("Leaker", ramp((1700 - model) * MIB, 310)),
        ]
        name = f"a leak of 5 min beside {model} MiB"
        yield Promise(name, readings(2000 * MIB, sizes, 2, 400), "Leaker", 0.36)
    for count in (30, 150):
        made = _call_by_call(300 // count, lambda done, count=count: done / count)
        yield Promise(f"a leak of 5 min in {count} calls", made, "Actor", 0.52)
    yield Promise("a leak of 5 min in one call", _first_call(1.01, 300), "Actor", 0.2)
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
    yield Promise("a first call loads 70% of the room", _first_call(0.7, 300))
    yield Promise("a constructor loads 90% of it", _first_call(0.9, 300, "__init__"))
    for fade in (0.5, 0.8, 0.9):
        made = _call_by_call(10, lambda done, fade=fade: 0.55 * (1 - fade**done))
        yield Promise(f"each call keeps {fade:.0%} as much as the last", made)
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
