"""An alert's reason, as it holds at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.notices.kinds import ALERTS
from ray_memory_exporter.notices.notice import Notice

Topic = tuple[str, ...]
"""What a message is about. Conditions with one topic share one message."""


@dataclass(frozen=True)
class Condition:
    topic: Topic
    notice: Notice
    recovery: str  # what to say when it has ended
    wait: float = 0  # seconds for which it must hold before it is said
    keep: float = 0  # seconds for which it must be over before its recovery is said
    covers: Sequence[Topic] = ()  # Conditions with these topics are not said while it holds.
    warned_since: float | None = None  # when the forecast began its warning, if it is one
    leaker: Identity | None = None


def notice_of(
    snapshot: Snapshot,
    kind: str,
    text: str,
    details: Sequence[str] = (),
    about: Identity | GroupLabels | None = None,
    scope: str = "",
    seconds_left: float | None = None,
) -> Notice:
    """A notice at the snapshot's time. It is firing if its kind is an alert."""
    notice = Notice(
        snapshot.time,
        kind,
        text,
        tuple(details),
        "firing" if kind in ALERTS else "event",
        snapshot.hostname,
        scope,
        seconds_left=seconds_left,
    )
    if isinstance(about, Identity):
        labels = about.labels
        pid, actor_id = int(labels.pid), labels.actor_id or None
        return replace(notice, scope=labels.scope, group=labels.group, pid=pid, actor_id=actor_id)
    return replace(notice, scope=about.scope, group=about.group) if about else notice
