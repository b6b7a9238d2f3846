"""Reads an incident's calls: which took memory at the end, and which kept it.

Sizes alone cannot tell a peak from a leak or a load, since each is a climb up to the kill. What a
call takes is a peak if the method's earlier calls gave it back, and a leak if they kept it. What a
first call kept is a load.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from statistics import mean
from typing import NamedTuple

from ray_memory_exporter.deaths.death import SAVING, SETTING_UP
from ray_memory_exporter.deaths.incident import (
    EARLIER_SECONDS,
    JUMP_SECONDS,
    ROUNDING_SECONDS,
    CallState,
    MethodState,
    ProcessState,
)
from ray_memory_exporter.history.calls import LARGE

_JUST_ENDED_SECONDS = 3.0  # A call can end between a bystander's kill and the news of it.
_STALE_SECONDS = 60.0  # An older call may have peaked long ago, so only what it holds now counts.
_KEEPS = 0.8  # of its rises: a method whose calls keep this much makes no peak
_USUAL = 1 / 3  # A rise that has fitted before counts for this much of its size against a leak.
_WHOLE = 0.9  # of the largest rise in a process. A call with this much may be the one that took it.
_MUCH = 0.25  # of a rise or a gain


class LastCall(NamedTuple):
    """The call that held memory in one process as the memory ran out."""

    method: MethodState
    rise: int  # the most that it added
    held: int  # what it still held, as far as is known

    @property
    def call(self) -> CallState:
        return self.method.calls[-1]

    @property
    def earlier(self) -> list[CallState]:
        return self.method.calls[:-1]

    def weight(self, rise: int) -> float:
        """Returns how much of `rise` was new to the job, to set against what others gained."""
        usual = min((call.rise_bytes for call in self.earlier), default=0)
        return max(rise - usual, _USUAL * rise)


def last_call(process: ProcessState, now: float) -> LastCall | None:
    """Returns the large call that it was in or had lately been in, unless that is no peak."""
    found = [each for each in _last_calls(process, now) if each.rise >= LARGE]
    most = max(((each.held, each.rise) for each in found), default=(0, 0))
    sharing = [e for e in found if e.held >= _WHOLE * most[0] and e.rise >= _WHOLE * most[1]]

    def likelihood(each: LastCall) -> tuple[bool, float]:
        """Overlapping calls show the same rise. Prefer a method known for it, then the newest."""
        rises = (call.rise_bytes for call in each.earlier)
        return min(rises, default=each.rise) >= _MUCH * each.rise, each.call.began

    last = max(sharing, key=likelihood, default=None)
    return None if not last or _keeps(last) or _is_a_loop(last, process, now) else last


def _last_calls(process: ProcessState, now: float) -> Iterator[LastCall]:
    """Yields each method's last call, if it still runs or ended within the last seconds."""
    size = process.memory_bytes or 0
    swept_at, swept = process.history[-1] if process.history else (0.0, 0)
    for method in process.methods:
        for call in method.calls[-1:]:
            if call.ended is None:
                # A sweep can be newer than the call's figures, and Ray's of a victim always are.
                is_newer = size > swept or swept_at > call.began + ROUNDING_SECONDS
                held = max(call.kept_bytes, size - call.level_bytes if is_newer else 0)
                is_stale = now - call.began > _STALE_SECONDS
                held = held if is_stale else max(held, call.rise_bytes)
                yield LastCall(method, held, held)
            elif now - call.ended < JUMP_SECONDS:
                held = call.kept_bytes if has_just_ended(call, now) else 0
                yield LastCall(method, call.rise_bytes, max(0, held))


def has_just_ended(call: CallState, now: float) -> bool:
    return call.ended is not None and now - call.ended < _JUST_ENDED_SECONDS


def _keeps(last: LastCall) -> bool:
    """Whether the method keeps what it takes, and this call took about as much as the others."""
    if last.call.calls > 1 and last.call.ended is not None:  # brief calls, counted together
        return last.call.kept_bytes >= _KEEPS * last.call.rise_bytes
    ended = [call for call in last.method.calls if call.ended is not None and call.calls == 1]
    rises, kept = [call.rise_bytes for call in ended], sum(call.kept_bytes for call in ended)
    is_kept = bool(last.earlier) and kept >= max(LARGE, _KEEPS * sum(rises))
    return is_kept and last.rise <= max(rises) / _MUCH


def _is_a_loop(last: LastCall, process: ProcessState, now: float) -> bool:
    """Whether a call is a long loop, so that what it holds counts as a leak and not as a peak."""
    usual = max(((call.ended or now) - call.began for call in last.earlier), default=0.0)
    age = (last.call.ended or now) - last.call.began
    # A job's main loop ends with the error of the kill, often before the kill is heard of.
    is_over = last.call.ended and (last.call.calls > 1 or last.call.kept_bytes < _KEEPS * last.rise)
    if is_over or age <= max(JUMP_SECONDS, usual / _MUCH):
        return False
    if age > EARLIER_SECONDS or re.search(f"{SAVING}|{SETTING_UP}", last.method.method):
        return age > EARLIER_SECONDS
    growth = process.growth
    has_climbed = bool(growth and growth.climbing and growth.seconds > JUMP_SECONDS)
    return has_climbed or process.jump_bytes < _MUCH * last.held


def loaded(process: ProcessState, since: float, until: float) -> int:
    """Returns the bytes that it loaded in that time: what each method's first call kept."""
    firsts = (call for method in process.methods for call in method.calls if call.is_first)
    # A leak's climb can be dated to the last moments of the load before it.
    before = next((size for time, size in reversed(process.history) if time <= since), 0)
    return sum(
        max(0, min(c.kept_bytes, c.level_bytes + c.kept_bytes - before * (c.began < since)))
        for c in firsts
        if c.ended and since <= c.ended <= until
    )


def keeper(
    methods: Sequence[MethodState], gained: float, least_calls: int = 0
) -> tuple[str, float] | None:
    """Returns the method whose repeated calls kept much of a gain, and what each of them kept.

    After what other methods gave back, as much must remain as `least_calls` of its calls keep.
    """
    kept = [(_surely_kept(method, methods), method) for method in methods]
    most, method = max(kept, key=lambda each: each[0], default=(0, None))
    # What one method keeps, another may give back.
    if method is None or not _is_much(net := min(most, _kept_in_all(methods)), gained):
        return None
    count = sum(call.calls for call in _repeats(method))
    return (method.method, net / count) if net * count >= least_calls * most else None


def have_kept(methods: Sequence[MethodState], gained: float) -> bool:
    """Whether repeated calls kept much of a gain, even if it is not known which."""
    return _is_much(_kept_in_all(methods), gained)


def _is_much(kept: float, gained: float) -> bool:
    return kept >= max(LARGE, _MUCH * gained)


def _repeats(method: MethodState) -> list[CallState]:
    return [call for call in method.calls if call.ended is not None and not call.is_first]


def _kept_in_all(methods: Sequence[MethodState]) -> int:
    return sum(call.kept_bytes for method in methods for call in _repeats(method))


def _surely_kept(method: MethodState, methods: Sequence[MethodState]) -> float:
    """Returns what a method's repeated calls kept, as far as that can be told from other calls.

    Without the agent, one sample can be the first after both a call's end and the next one's start,
    which then have the same time. What the first kept cannot be told from what the second has taken
    so far. In such a process, the calls that touch no other method's stand for all.
    """
    repeats = _repeats(method)
    pairs = (pair for a, b in permutations(methods, 2) for pair in product(a.calls, b.calls))
    if not any(first.ended == second.began for first, second in pairs):
        return sum(call.kept_bytes for call in repeats)
    others = [call for each in methods if each is not method for call in each.calls]
    alone = [
        call.kept_bytes
        for call in repeats
        if call.calls == 1 and not any(_touch(call, other) for other in others)
    ]
    return mean(alone or [0]) * sum(call.calls for call in repeats)


def _touch(one: CallState, other: CallState) -> bool:
    return max(one.began, other.began) <= min(one.ended or math.inf, other.ended or math.inf)


def running(process: ProcessState, since: float = math.inf) -> str | None:
    """Returns the method that it had been in since that time, if there is exactly one."""
    last = {each.method: each.calls[-1] for each in process.methods if each.calls}
    names = [name for name, call in last.items() if call.ended is None and call.began <= since]
    return names[0] if len(names) == 1 else None
