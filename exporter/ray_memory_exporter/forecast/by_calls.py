"""What calls say of a climb. A first call takes a load, and a leak stays after each later one."""

from collections import defaultdict
from typing import NamedTuple

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.model.snapshot import GroupLabels, Identity

_FEW_CALLS = 2  # What this many calls kept could be a step or two, and does not count.
_TINY = 1e-6  # in place of 0, as a divisor


class CallShares(NamedTuple):
    """The share of a climb's gain that was loaded, and two shares of the remainder."""

    loaded: float  # by constructors, and by first calls that have ended
    first_call: float  # by other first calls, which may load, or may be the whole job
    stayed: float  # after each of many later calls


def call_shares(scene: Scene, holder: GroupLabels | None, climb: Climb) -> CallShares:
    """Returns how much of a climb was loaded by first calls, and how much later calls kept."""
    loaded = first_call = 0.0
    kept: dict[Identity, float] = defaultdict(float)  # One method may free what another kept.
    most: dict[Identity, float] = defaultdict(float)
    running = ([call] for call in scene.level.calls if call.ended is None and call.is_first)
    for calls in (*scene.ledger.calls.records.values(), *running):
        who = calls[0].process
        home = scene.of(who)
        is_member = holder in (None, who.group) or (holder and scene.nested.get(holder) is home)
        for call in calls if is_member and home.held(who) else ():
            if (ended := call.ended or scene.now) <= climb.since:
                continue
            each = call.kept / climb.gained
            share = each * min(1, (ended - climb.since) / max(ended - call.began, _TINY))
            if not call.is_first or call.calls > 1:
                kept[who] += share
                most[who] = max(most[who], each / call.calls)
            elif call.ended or call.method == "__init__":
                loaded += share
            else:
                first_call += share
    stayed = sum(max(0.0, kept[who] - _FEW_CALLS * most[who]) for who in kept)
    loaded, first_call = (min(1.0, max(0.0, each)) for each in (loaded, first_call))
    rest = max(1 - loaded, _TINY)
    first_call = min(1.0, first_call / rest)
    return CallShares(loaded, first_call, min(1 - first_call, stayed / rest))
