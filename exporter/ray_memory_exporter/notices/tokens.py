"""Token overflows and clipped sequences, in words."""

from collections import defaultdict, deque
from collections.abc import Iterator

from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.condition import Condition, notice_of
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.snapshot import Group, Snapshot
from ray_memory_exporter.text import duration


class TokenWatch:
    def __init__(self, thresholds: LevelThresholds) -> None:
        self._thresholds = thresholds
        # By scope and group: when overflows were logged, and how many.
        self._overflows: dict[tuple[str, str], deque[tuple[float, int]]] = defaultdict(deque)

    def conditions(self, snapshot: Snapshot) -> Iterator[Condition]:
        for event in snapshot.new_events:
            if event.event == "token_overflow":
                self._overflows[event.scope, event.group].append((snapshot.time, event.count))
        for key, logged in list(self._overflows.items()):
            while logged and logged[0][0] < snapshot.time - self._thresholds.token_window_seconds:
                logged.popleft()
            if not logged:
                del self._overflows[key]
        for group in snapshot.groups:
            # A log file from the config has no processes.
            is_running = group.processes or group.labels.role == "other"
            if is_running and (group.token_overflows or group.clip_ratios):
                yield from self._of_group(group, snapshot)

    def _of_group(self, group: Group, snapshot: Snapshot) -> Iterator[Condition]:
        t, labels = self._thresholds, group.labels
        name = f"{labels.group} on {wording.place(labels.scope, snapshot)}"
        count = sum(count for _, count in self._overflows.get((labels.scope, labels.group), ()))
        if count >= t.token_overflows_per_minute * t.token_window_seconds / 60:
            text = f"{name} logged {count} token overflows in {duration(t.token_window_seconds)}."
            details = ["Each one ends a trajectory or fails a request; none uses up memory."]
            yield Condition(
                ("overflows", *labels),
                notice_of(snapshot, "RayTokenOverflowRateHigh", text, details, labels),
                f"{name} no longer overflows often.",
                keep=t.resolve_seconds,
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
