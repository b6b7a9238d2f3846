"""Token overflows and clipped sequences: their rates, and when those are worth saying."""

from collections import defaultdict, deque
from collections.abc import Iterator

from ray_memory_exporter.model.snapshot import Group, GroupLabels, Snapshot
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
        self.rates: dict[GroupLabels, float] = {}
        """Overflows a second, averaged over the window. A group with none is left out."""

    def conditions(self, snapshot: Snapshot) -> Iterator[Condition]:
        self._update_rates(snapshot)
        for group in snapshot.groups:
            # A log file from the config has no processes.
            is_running = group.processes or group.labels.role == "other"
            if is_running and (group.token_overflows or group.clip_ratios):
                yield from self._of_group(group, snapshot)

    def _update_rates(self, snapshot: Snapshot) -> None:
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
        self.rates = {
            group: sum(rise for _, rise in rises) / window for group, rises in self._rises.items()
        }

    def _of_group(self, group: Group, snapshot: Snapshot) -> Iterator[Condition]:
        t, labels = self._thresholds, group.labels
        name = f"{labels.group} on {wording.place(labels.scope, snapshot)}"
        count = round(self.rates.get(labels, 0) * t.token_window_seconds)
        if count >= t.token_overflow_count:
            text = f"{name} logged {count} token overflows in {duration(t.token_window_seconds)}."
            details = ["Each one ends a trajectory or fails a request; none uses up memory."]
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
