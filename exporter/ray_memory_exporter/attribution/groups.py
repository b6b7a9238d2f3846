"""The group series: which exist, how long they outlive their processes, and their counters."""

from collections import Counter
from collections.abc import Mapping
from heapq import nsmallest

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED, Sum
from ray_memory_exporter.attribution.owners import ADOPTING_ROLES
from ray_memory_exporter.attribution.series import LARGE
from ray_memory_exporter.model.readings import COMMIT, Readings
from ray_memory_exporter.model.snapshot import Group, GroupLabels

MAX_GROUPS = 200  # in each scope
OVERFLOW = "(overflow)"
SMALL = "(small)"
# A node runs dozens of small programs outside Ray, and every group costs the alert rules.
_OWN_GROUP_FROM = 16 << 20
_EMPTY_SECONDS = 12 * 3600.0
_COUNTER_SECONDS = 3600.0  # after its scope or Ray session has ended
_CLIP_RATIO_SECONDS = 300.0  # after its last process has ended
_FILE_CLIP_RATIO_SECONDS = 2 * 3600.0


class _State:
    def __init__(self, now: float, counts_overflows: bool) -> None:
        self.started = self.occupied_at = self.current_at = now
        self.overflows = 0 if counts_overflows else None
        self.clip_ratios: dict[str, float] = {}
        self.clip_ratios_until = 0.0


class Groups:
    def __init__(self) -> None:
        self._states: dict[GroupLabels, _State] = {}
        self._sizes: Counter[str] = Counter()
        self._sums: Mapping[GroupLabels, Sum] = {}
        self._now = 0.0

    def admit(self, readings: Readings, sums: Mapping[GroupLabels, Sum]) -> Counter[str]:
        """Take in a sweep's sums. Returns, by scope, how many groups went into the overflow."""
        self._now, self._sums = readings.uptime, sums
        limits = {scope.name: scope.limit for scope in readings.scopes}
        omitted: Counter[str] = Counter()
        merged: dict[GroupLabels, Sum] = {}
        for labels, total in sorted(sums.items(), key=lambda item: -item[1].memory):
            if labels not in self._states:
                is_outsider = labels.role == "other" and not labels.ray_session and total.processes
                is_large = bool(total.gpu) or total.memory > LARGE * limits[labels.scope]
                if is_outsider and not is_large and total.memory < _OWN_GROUP_FROM:
                    labels = self._open(GroupLabels(labels.scope, "", "other", SMALL))
                elif (labels := self._open_within_cap(labels, is_large)).group == OVERFLOW:
                    omitted[labels.scope] += 1
            merged.setdefault(labels, Sum(0, total.started)).add(total)
        self._sums = merged
        return omitted

    def _open(self, labels: GroupLabels) -> GroupLabels:
        if labels not in self._states:
            counts = labels.role in ADOPTING_ROLES and labels.scope != COMMIT
            self._states[labels] = _State(self._now, counts)
            self._sizes[labels.scope] += 1
        return labels

    def _close(self, labels: GroupLabels) -> None:
        del self._states[labels]
        self._sizes -= Counter([labels.scope])  # This also drops a scope that has no group left.

    def _open_within_cap(self, labels: GroupLabels, is_large: bool) -> GroupLabels:
        is_fixed = labels.role in (UNATTRIBUTED, OBJECT_STORE)
        if labels in self._states or is_fixed or self._sizes[labels.scope] < MAX_GROUPS:
            return self._open(labels)
        # A table full of yesterday's groups must not hide today's.
        empty = (
            (bool(state.overflows), state.occupied_at, each)
            for each, state in self._states.items()
            if each.scope == labels.scope
            and each not in self._sums
            and state.occupied_at < self._now
            if each.group not in (SMALL, OVERFLOW)
        )
        # Large groups and each Ray session's store get in beyond the cap, so more than one may go.
        oldest = nsmallest(self._sizes[labels.scope] - MAX_GROUPS + 1, empty)
        for *_, each in oldest:
            self._close(each)
        if not oldest and not is_large:  # At most a hundred can be large.
            return self._open(GroupLabels(labels.scope, "", "other", OVERFLOW))
        return self._open(labels)

    def note(
        self,
        labels: GroupLabels,
        overflows: int = 0,
        clip_ratios: Mapping[str, float] | None = None,
    ) -> None:
        """Adds what a group's logs said, and opens the group if no sweep has seen it."""
        state = self._states[self._open_within_cap(labels, is_large=False)]
        state.overflows = (state.overflows or 0) + overflows
        state.occupied_at = self._now
        if clip_ratios:
            state.clip_ratios = {**state.clip_ratios, **clip_ratios}
            lasts = _FILE_CLIP_RATIO_SECONDS if labels.role == "other" else _CLIP_RATIO_SECONDS
            state.clip_ratios_until = self._now + lasts

    def publish(self, readings: Readings) -> list[Group]:
        now, groups = self._now, []
        scopes = {scope.name for scope in readings.scopes}
        sessions = {"", *(raylet.ray_session for raylet in readings.raylets if raylet.up)}
        for labels, state in list(self._states.items()):
            total = self._sums.get(labels)
            is_current = bool(total) or (labels.scope in scopes and labels.ray_session in sessions)
            if total:
                state.occupied_at = now
                is_unattributed = labels.role == UNATTRIBUTED
                state.started = (
                    total.started if is_unattributed else min(state.started, total.started)
                )
            elif now > state.clip_ratios_until:
                state.clip_ratios = {}
            if is_current:
                state.current_at = now
            has_ended = not is_current and (
                not state.overflows or now - state.current_at > _COUNTER_SECONDS
            )
            if has_ended or now - state.occupied_at > _EMPTY_SECONDS:
                self._close(labels)
                continue
            total = total or Sum(0, state.started)
            groups.append(
                Group(
                    labels,
                    total.memory if is_current else None,
                    total.processes,
                    readings.boot_time + state.started,
                    total.gpu,
                    state.overflows,
                    state.clip_ratios,
                )
            )
        return groups
