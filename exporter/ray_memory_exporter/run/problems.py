"""Makes one message of a problem that many nodes have, and one of its end.

Each node has already decided what is worth saying of itself. So a node's first message on a problem
is said unless another node's was, and likewise its second. With one node, nothing is left out.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.report import Said
from ray_memory_exporter.support.text import listed

# Alerts that are the same trouble, seen more or less clearly.
_SAME = {
    "RayProcessMemoryLeak": "RayMemoryRunningOut",
    "RayGroupMemoryLeak": "RayMemoryRunningOut",
    "RayGpuMemoryLeak": "RayGpuMemoryRunningOut",
    "RayDiskCritical": "RayDiskRunningOut",
    "RayMemoryCritical": "RayMemoryHigh",
}
_LINE_OF_CODE = re.compile(r"[^\s/]+\.py:\d+")
_EVENT_SECONDS = 120.0  # After this long, the same event on another node is news again.
_CAPTURE_SECONDS = 3600.0
_GONE_SECONDS = 900.0  # An alert that a clearer one explains ends without a word.
_SOONER, _FAR_SECONDS = 4, 600.0  # A far end is no reason to keep quiet about a much nearer one.

_Topic = tuple[str, ...]


@dataclass
class _Problem:
    said: Said  # the last message
    counts: dict[str, Counter[str]] = field(default_factory=dict)  # by node, of each severity
    seen: dict[str, float] = field(default_factory=dict)  # by node that has it now, when last
    due: float | None = None  # when the last message said that the memory runs out
    recovery: tuple[str, Notice] | None = None  # It waits for the other nodes.

    def is_news(self, node: str, notice: Notice) -> bool:
        own = self.counts.setdefault(node, Counter())
        own[notice.severity] += 1
        others = [counts for name, counts in self.counts.items() if name != node]
        if self.due and notice.seconds_left is not None:
            far = self.due - notice.time
            if far > max(_FAR_SECONDS, _SOONER * notice.seconds_left):
                return True
        if notice.severity != "critical" and any(each["critical"] for each in others):
            return False
        return all(own[notice.severity] > each[notice.severity] for each in others)


class Problems:
    """Decides which of the nodes' notices are said. Their times must be by one clock."""

    def __init__(self) -> None:
        self._open: dict[_Topic, _Problem] = {}

    def hear(self, node: str, notice: Notice) -> Said | None:
        """Returns the record of the message, if the notice is to be said."""
        topic = self._ended(node, notice) if notice.state == "resolved" else _topic(notice)
        problem = self._open.get(topic)
        if notice.state == "resolved":
            if not problem:
                return _said(node, notice)
            problem.seen.pop(node, None)
            if problem.seen:
                problem.recovery = node, notice
                return None
            said, count = _said(node, notice), len(self._open.pop(topic).counts)
            if count > 1:
                said.text += f" It is over on {'both' if count == 2 else f'all {count}'} nodes."
            return said
        if problem and notice.state == "event":
            lasts = _CAPTURE_SECONDS if notice.kind == "capture" else _EVENT_SECONDS
            problem = problem if notice.time - problem.said.time < lasts else None
        problem = self._open[topic] = problem or _Problem(_said(node, notice))
        problem.seen[node] = notice.time
        if not problem.is_news(node, notice):
            if node not in (problem.said.hostname, *problem.said.also_on):
                problem.said.also_on.append(node)
            return None
        problem.said = _said(node, notice)
        problem.due = None if notice.seconds_left is None else notice.time + notice.seconds_left
        return problem.said

    def _ended(self, node: str, recovery: Notice) -> _Topic:
        """Returns the problem that it ends. A warning can lose its culprit before it is over."""
        own = _topic(recovery)
        seen = {t: p.seen[node] for t, p in self._open.items() if t[0] == own[0] and node in p.seen}
        return own if own in seen else min(seen, key=seen.__getitem__, default=own)

    def stand(self, node: str, notices: Iterable[Notice], now: float) -> None:
        """Notes the alerts that still hold on a node."""
        for notice in notices:
            if (problem := self._open.get(_topic(notice))) and node in problem.seen:
                problem.seen[node] = now

    def forget(self, now: float, dead: str | None = None) -> list[tuple[Said, Notice]]:
        """Returns the recoveries that waited only for a node that is dead, or has gone quiet."""
        recoveries = []
        for topic, problem in list(self._open.items()):
            lasts = _CAPTURE_SECONDS if problem.said.kind == "capture" else _GONE_SECONDS
            problem.seen = {
                n: at for n, at in problem.seen.items() if now - at < lasts and n != dead
            }
            if not problem.seen:
                del self._open[topic]
                if problem.recovery:
                    node, notice = problem.recovery
                    recoveries.append((replace(_said(node, notice), time=now), notice))
        return recoveries


def naming(node: str, notice: Notice) -> Notice:
    """Returns the notice with its node's name in front, unless its first line has it."""
    is_named = re.search(
        rf"(?:\b[Oo]n|[Nn]ode|pod) (?:\S+/)?{re.escape(node)}(?![\w-])", notice.text
    )
    return notice if is_named else replace(notice, text=f"On {node}: {notice.text}")


def each_once(alerts: Iterable[tuple[str, Notice]]) -> list[Notice]:
    """Returns the most urgent alert on each problem, of those that stand on these nodes."""

    def urgency(alert: tuple[str, Notice]) -> tuple[bool, float]:
        left = alert[1].seconds_left
        return alert[1].severity != "critical", math.inf if left is None else left

    by_topic: dict[_Topic, dict[str, Notice]] = {}
    for node, notice in sorted(alerts, key=urgency):
        by_topic.setdefault(_topic(notice), {}).setdefault(node, notice)
    notices = []
    for (node, notice), *others in (each.items() for each in by_topic.values()):
        also = [f"The same on {listed([name for name, _ in others])}."] if others else []
        notices.append(replace(naming(node, notice), details=(*notice.details, *also)))
    return notices


def line_of_code(*lines: str) -> str:
    """Returns the first `file.py:7` in a capture's words, without its folder, or ""."""
    found = _LINE_OF_CODE.search(" ".join(lines))
    return found[0] if found else ""


def _said(node: str, notice: Notice) -> Said:
    n = notice
    return Said(n.time, n.kind, n.text, list(n.details), n.state, n.group, n.pid, node)


def _topic(notice: Notice) -> _Topic:
    if CAUSES.get(notice.kind, "none") != "none":  # Who is blamed may differ from node to node.
        return (CAUSES[notice.kind],)
    line = line_of_code(*notice.lines) if notice.kind == "capture" else ""
    kind = _SAME.get(notice.kind, notice.kind)
    return kind, notice.group or "", notice.method or "", line
