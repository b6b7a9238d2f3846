"""What was measured of a scenario, as a set of short facts that can be compared."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from ray_memory_exporter.deaths.gpu import gpu_reason
from ray_memory_exporter.gpu_check.scenarios import PINNED_BYTES, Scenario
from ray_memory_exporter.model.gpu_readings import Allocator
from ray_memory_exporter.model.snapshot import Identity, Snapshot

_LEAST_RISES = 8
_LITTLE, _MUCH = 0.05, 0.2  # of the card


def expected(scenario: Scenario) -> set[str]:
    """The stand-in gives these, which `make test-cuda` checks."""
    failure = {f"fails for {scenario.reason}", "names the line"} if scenario.reason else set()
    return {"counters are read", *scenario.facts, *failure}


def measured(snapshots: Sequence[Snapshot]) -> set[str]:
    capacity = max((gpu.capacity for each in snapshots for gpu in each.gpus), default=0)
    totals = [total for each in snapshots if (total := _total(each))]
    flat = [[each.allocated for each in same] for _, same in groupby(totals, lambda t: t.reserved)]
    loaded = [each for each in totals if each.allocated > _LITTLE * capacity]
    moved = max(t.allocated for t in loaded) - min(t.allocated for t in loaded) if loaded else 0
    pinned = [n for each in snapshots for p, n in each.pinned_memory.items() if _is_ours(p, each)]
    events = [e for each in snapshots for e in each.new_events if e.event == "gpu_oom"]
    facts = {
        "counters are read": bool(totals),
        "asleep": any(each.asleep > _MUCH * capacity for each in totals),
        "pinned": any(size >= PINNED_BYTES for size in pinned),
        "tensors grow beneath the cache": any(_climbs(each, capacity) for each in flat),
        "only the cache grows": _climbs([each.cache for each in loaded], capacity)
        and moved < _LITTLE * capacity,
        "is counted more than once": sum(each.count for each in events) > 1,
    }
    for failure in filter(None, (each.allocation for each in events)):
        facts |= {
            f"fails for {gpu_reason(failure)}": True,
            "names the line": "scenarios.py:" in failure.line,
            "caught": bool(failure.was_caught),
            "backward": failure.is_in_backward,
            "asleep": bool(failure.own.allocator and failure.own.allocator.asleep),
            "counters are read": True,
        }
    return {fact for fact, is_true in facts.items() if is_true}


def _is_ours(process: Identity, snapshot: Snapshot) -> bool:
    return snapshot.job is None or process.key in snapshot.job.processes


def _total(snapshot: Snapshot) -> Allocator | None:
    own = [a for p, on in snapshot.allocators.items() if _is_ours(p, snapshot) for a in on.values()]
    return Allocator(*map(sum, zip(*own, strict=True))) if own else None


def _climbs(sizes: Sequence[int], capacity: int) -> bool:
    rises = sum(after > before for before, after in pairwise(sizes))
    return rises >= _LEAST_RISES and max(sizes) - min(sizes) > _MUCH * capacity
