"""Decides when to speak: once when a trouble begins or gets worse, and once when it is over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import Level
from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.condition import Condition, Topic
from ray_memory_exporter.notices.leaks import leak_conditions
from ray_memory_exporter.notices.levels import FullByDesign, JudgedLevels, level_conditions
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.notices.tokens import TokenWatch

_SEVERITIES = ("critical", "warning", "info")


@dataclass(eq=False)
class _Trouble:
    """Something that has been said, and has not yet recovered."""

    condition: Condition  # the one that says most, as last seen
    topics: set[Topic]
    seen: float
    was_critical: bool = False


class NoticeTracker:
    def __init__(self, thresholds: LevelThresholds) -> None:
        self._thresholds = thresholds
        self._tokens = TokenWatch(thresholds)
        self._by_design = FullByDesign(thresholds)
        self._started: float | None = None
        self._holding_since: dict[Topic, float] = {}
        self._troubles: list[_Trouble] = []
        self.standing: Sequence[Notice] = ()
        self.levels = JudgedLevels(thresholds)

    def update(self, snapshot: Snapshot, levels: Sequence[Level], outlook: Outlook) -> list[Notice]:
        """The notices to publish now."""
        now = snapshot.time
        if self._started is None:
            self._started = now
        crossed = level_conditions(snapshot, levels, outlook, self._thresholds)
        for gpu in self._by_design.gpus(snapshot):
            crossed.pop(gpu, None)
        conditions = [
            *crossed.values(),
            *leak_conditions(snapshot, outlook),
            *self._tokens.conditions(snapshot, outlook),
        ]
        self.levels = JudgedLevels(self._thresholds, crossed)
        self._holding_since = {c.topic: self._holding_since.get(c.topic, now) for c in conditions}
        notices, standing = [], []
        covered: set[Topic] = set()
        for condition in conditions:
            if condition.topic in covered:
                continue
            # Nothing records whether a warning from before a restart was heard, so it is said anew.
            began = condition.warned_since
            is_restored = began is not None and began < self._started
            is_due = is_restored or now - self._holding_since[condition.topic] >= condition.wait
            if is_due or began is not None:  # A warning stands while it waits.
                standing.append(condition.notice)
                covered |= {condition.topic, *condition.covers}
            if self._is_news(condition, now, is_due):
                notices.append(condition.notice)
        self.standing = sorted(standing, key=lambda each: _SEVERITIES.index(each.severity))
        return notices + self._recoveries(snapshot)

    def _is_news(self, condition: Condition, now: float, is_due: bool) -> bool:
        """Notes the condition under its trouble, or begins one."""
        trouble = next((each for each in self._troubles if condition.topic in each.topics), None)
        is_new = trouble is None
        if trouble is None:
            if not is_due:
                return False
            trouble = _Trouble(condition, {condition.topic}, now)
            self._troubles.append(trouble)
        # A vaguer trouble that this one explains ends without a word.
        self._troubles = [
            each
            for each in self._troubles
            if each is trouble or each.condition.topic not in condition.covers
        ]
        is_worse = condition.notice.severity == "critical" and not trouble.was_critical
        trouble.was_critical |= is_worse
        trouble.topics.update(condition.covers)
        trouble.condition, trouble.seen = condition, now
        return is_new or is_worse

    def _recoveries(self, snapshot: Snapshot) -> list[Notice]:
        notices = []
        for trouble in list(self._troubles):
            condition = trouble.condition
            keep, text, leaker = condition.keep, condition.recovery, condition.leaker
            if leaker and leaker not in snapshot.memory_by_process:
                text = f"{wording.process_name(leaker)} has ended, and its leak with it."
                # Where the class lives on, the actor's next life may well leak again.
                if any(g.labels == leaker.group and g.processes for g in snapshot.groups):
                    keep = self._thresholds.resolve_seconds
            if snapshot.time - trouble.seen > keep:
                self._troubles.remove(trouble)
                over = replace(condition.notice, state="resolved", details=(), seconds_left=None)
                notices.append(replace(over, time=snapshot.time, text=text))
        return notices
