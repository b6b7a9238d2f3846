"""Token overflows and clipped sequences: when they are worth saying."""

from collections import defaultdict, deque
from collections.abc import Iterator

from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.model.snapshot import Group, GroupLabels, Identity, Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.condition import Condition, notice_of
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.support.text import duration


class TokenWatch:
    def __init__(self, thresholds: LevelThresholds) -> None:
        self._thresholds = thresholds
        self._totals: dict[GroupLabels, int] = {}
        # When each group's total rose, and by how much.
        self._rises: dict[GroupLabels, deque[tuple[float, int]]] = defaultdict(deque)

    def conditions(self, snapshot: Snapshot, outlook: Outlook) -> Iterator[Condition]:
        self._update_rises(snapshot)
        for group in snapshot.groups:
            # A log file from the config has no processes.
            is_running = group.processes or group.labels.role == "other"
            if is_running and (group.token_overflows or group.clip_ratios):
                yield from self._of_group(group, snapshot, outlook)

    def _update_rises(self, snapshot: Snapshot) -> None:
        window = self._thresholds.token_window_seconds
        totals = {each.labels: each.token_overflows or 0 for each in snapshot.groups}
        for group, total in totals.items():
            if (rise := total - self._totals.get(group, 0)) > 0:
                self._rises[group].append((snapshot.time, rise))
        for group, rises in list(self._rises.items()):
            while rises and rises[0][0] <= snapshot.time - window:
                rises.popleft()
            if not rises:
                del self._rises[group]
        self._totals = totals

    def _of_group(self, group: Group, snapshot: Snapshot, outlook: Outlook) -> Iterator[Condition]:
        t, labels = self._thresholds, group.labels
        name = f"{labels.group} on {wording.place(labels.scope, snapshot)}"
        count = sum(rise for _, rise in self._rises.get(labels, ()))
        if count >= t.token_overflow_count:
            text = f"{name} logged {count} token overflows in {duration(t.token_window_seconds)}."
            details = [*_at_present(labels, snapshot, outlook)]
            details += ["Each one ends a trajectory or fails a request; none uses up memory."]
            yield Condition(
                ("overflows", *labels),
                notice_of(snapshot, "RayTokenOverflowRateHigh", text, details, labels),
                f"{name} no longer overflows often.",
                t.token_wait_seconds,
                t.resolve_seconds,
            )
        for sequence, ratio in group.clip_ratios.items():
            if ratio >= t.token_clip_ratio:
                text = (
                    f"{name} cuts {wording.percent(ratio)} of its {sequence}s at the length limit."
                )
                yield Condition(
                    ("clipping", sequence, *labels),
                    notice_of(snapshot, "RayTokenClipRatioHigh", text, about=labels),
                    f"{name} no longer cuts many {sequence}s.",
                    t.token_window_seconds,
                    t.resolve_seconds,
                )


def _at_present(group: GroupLabels, snapshot: Snapshot, outlook: Outlook) -> Iterator[str]:
    """Yields who logs them now, since the window can be full of those from one that has stopped."""
    rates = {
        who: count.per_second
        for who, count in outlook.overflows.items()
        if isinstance(who, Identity) and count.per_second and who.group == group
    }
    if rates:
        most = max(rates, key=rates.__getitem__)
        yield f"{wording.process_name(most)} logs the most now, {60 * rates[most]:.0f} a minute."
    elif (count := outlook.overflows.get(group)) and not count.per_second:
        yield f"The last was {duration(snapshot.time - count.last)} ago."
