"""Gives calls their processes' labels, and keeps each method's largest recent rise."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ray_memory_exporter.model.readings import CallReading, ProcessKey
from ray_memory_exporter.model.snapshot import (
    Call,
    Change,
    Event,
    GroupLabels,
    Identity,
    MethodUsage,
)
from ray_memory_exporter.support.peak import Peak

_RECENT_SECONDS = 600.0  # before a method's latest call, however long ago that was
_MOST_IN_A_GROUP, _MOST_METHODS = 32, 512
_RAYS_OWN = ("__ray_ready__", "__ray_terminate__")
_DATA_ACTOR = re.compile(r"MapWorker\((.+)\)")
# How long after a process has gone its death may still be reported: by Ray, which names it, and
# by the kernel's counter, which names nobody and so may be counting a later kill.
_NAMED_SECONDS, _COUNTED_SECONDS = 60.0, 10.0


@dataclass(slots=True)
class _Method:
    calls: int = 0
    rise: Peak = field(default_factory=lambda: Peak(_RECENT_SECONDS))
    gpu_rise: Peak | None = None


class Calls:
    def __init__(self) -> None:
        self._cut_short: list[tuple[float, Call]] = []
        self._methods: dict[tuple[GroupLabels, str], _Method] = {}
        self._everyone_before: Iterable[Identity] = ()

    def label(
        self,
        readings: Sequence[CallReading],
        everyone: Iterable[Identity],
        events: Sequence[Event],
        now: float,
        with_gpus: Callable[[Sequence[Call]], Sequence[Call]] = list,
    ) -> list[Call]:
        """Returns the calls of actors and tasks, with their labels. `everyone` are the living.

        Ray can report a death a while after the process has gone, so a call that was cut short is
        returned again beside that event.
        """
        before, self._everyone_before = self._everyone_before, everyone
        self._cut_short = [c for c in self._cut_short if now - c[0] < _NAMED_SECONDS]
        calls = [call for gone_at, call in self._cut_short if _died_in(call, now - gone_at, events)]
        if not readings:
            return calls
        wanted = {reading.process for reading in readings}
        living = _identities(everyone, wanted)
        dead = wanted - living.keys()
        identities = _identities(before, dead) if dead else {}
        found = []
        for reading in readings:
            identity = living.get(reading.process) or identities.get(reading.process)
            # A worker's logs can name its class a moment after its constructor has begun.
            roles = ("actor",) if reading.method == "__init__" else ("actor", "task")
            if identity and identity.labels.role in roles:
                found.append(_call(reading, identity))
        for call in with_gpus(found):
            calls.append(call)
            if call.method not in _RAYS_OWN:
                self._count(call, now)
            if call.ended is None and call.process.key in dead:
                self._cut_short.append((now, call))
        return calls

    def _count(self, call: Call, now: float) -> None:
        key = call.process.group, call.method
        method = self._methods.get(key) or self._methods.setdefault(key, _Method())
        method.calls += call.calls if call.ended is not None else 0
        method.rise.add(now, call.host.rise if call.host else 0)
        if call.gpus:
            method.gpu_rise = method.gpu_rise or Peak(_RECENT_SECONDS)
            method.gpu_rise.add(now, max(change.rise for change in call.gpus.values()))

    def methods(self, groups: Iterable[GroupLabels]) -> list[MethodUsage]:
        """Returns these groups' methods, the largest rise first, and forgets any past the caps."""
        present, counts = set(groups) if self._methods else set(), Counter[GroupLabels]()
        usages = [
            MethodUsage(
                group, name, m.calls, m.rise.value, m.gpu_rise.value if m.gpu_rise else None
            )
            for (group, name), m in self._methods.items()
            if group in present
        ]
        kept: list[MethodUsage] = []
        for usage in sorted(usages, key=lambda u: -max(u.rise or 0, u.gpu_rise or 0)):
            counts[usage.group] += 1
            if counts[usage.group] <= _MOST_IN_A_GROUP and len(kept) < _MOST_METHODS:
                kept.append(usage)
        self._methods = {usage[:2]: self._methods[usage[:2]] for usage in kept}
        return kept


def _identities(
    everyone: Iterable[Identity], wanted: set[ProcessKey]
) -> dict[ProcessKey, Identity]:
    return {each.key: each for each in everyone if each.key in wanted}


def known_method(method: str, process: Identity) -> str:
    """Returns a call's name for users: for an actor of Ray Data's, that of its operator."""
    operator = _DATA_ACTOR.fullmatch(process.labels.group) if method == "submit" else None
    return operator[1] if operator else method


def _call(reading: CallReading, identity: Identity) -> Call:
    host = Change(reading.level, reading.rise, reading.kept, reading.joint_rise)
    method = known_method(reading.method, identity)
    return Call(
        identity, method, reading.began, reading.ended, host, {}, reading.calls,
        reading.is_first, reading.overlaps, reading.rank,
    )  # fmt: skip


def _died_in(call: Call, seconds_gone: float, events: Sequence[Event]) -> bool:
    """Whether one of these events is about the process that this call was cut short in."""
    labels, is_recent = call.process.labels, seconds_gone < _COUNTED_SECONDS
    return any(
        int(labels.pid) in event.pids or (event.event == "kernel_oom_kill" and is_recent)
        for event in events
        if event.node_id in ("", labels.node_id)
    )
