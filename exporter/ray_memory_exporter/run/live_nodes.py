"""The job's nodes as they are now, for the live page, `status` and `top` of the submitter."""

import math

from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.node_update import NodeUpdate
from ray_memory_exporter.run.report import Curve
from ray_memory_exporter.run.whole_job import NodeNow, WholeJob
from ray_memory_exporter.views.status_summary import Json

_SEVERITIES = "critical", "warning", None
_EVENT_SECONDS = 900.0
_MOST_EVENTS = 6


def cluster_status(job: WholeJob, now: float) -> Json | None:
    """Returns the field `cluster` of /status.json, which a job on this machine alone lacks."""
    if not job.is_spread:
        return None
    nodes = job.nodes_now()
    rows = sorted((_row(each, now) for each in nodes), key=_worst_first)
    recent = [n for n in job.notices.recent() if n.state == "event"][-_MOST_EVENTS:]
    events = [each for each in reversed(recent) if now - each.time < _EVENT_SECONDS]
    return {
        "program": job.name,
        "is_only_submitter": not any(each.is_here for each in nodes),
        "nodes": rows,
        "notices": [each.to_json() for each in (*events, *job.standing())],
    }


def _row(each: NodeNow, now: float) -> Json:
    node, update = each.node, each.update
    standing: list[Notice] = update.standing if update and node.state == "watched" else []
    severities: set[str] = {notice.severity for notice in standing}
    severities |= {"dead": {"critical"}, "unwatched": {"warning"}}.get(node.state, set())
    curve = next((curve for curve in node.curves if curve.gpu is None and curve.times), None)
    classes = [(layer.bytes[-1], layer.group) for layer in curve.layers] if curve else []
    held, largest = max((each for each in classes if each[1]), default=(0, ""))
    grower = update.report.fastest if update else None
    ends = [notice.seconds_left for notice in standing if notice.seconds_left is not None]
    return {
        "name": each.name,
        "state": node.state,
        "note": node.note,
        "severity": next((name for name in _SEVERITIES if name in severities), None),
        "seconds_left": min(ends, default=None),
        "age_seconds": round(max(0.0, now - each.heard_at), 1) if update else None,
        **_usage(update, curve),
        "largest": {"group": largest, "memory_bytes": held} if held else None,
        "grower": grower
        and {"group": grower.group, "growth_bytes_per_second": grower.growth_bytes_per_second},
    }


def _usage(update: NodeUpdate | None, curve: Curve | None) -> Json:
    """Returns the node's use of its memory, or the job's of --memory-limit if that is fuller."""
    usages: list[tuple[int | None, int | None, int | None]] = []
    if update and update.state:
        scope = update.state.scope
        usages.append((scope.memory_bytes, scope.limit_bytes, scope.kill_threshold_bytes))
    if update and curve and (limit := update.report.memory_limit_bytes):
        usages.append((curve.used_bytes[-1], limit, curve.limit_bytes))
    usage = max(usages, key=lambda u: (u[0] or 0) / (u[2] or math.inf), default=(None,) * 3)
    return dict(zip(("used_bytes", "limit_bytes", "kill_threshold_bytes"), usage, strict=True))


def _worst_first(row: Json) -> tuple[int, float, float]:
    left = math.inf if row["seconds_left"] is None else row["seconds_left"]
    fullness = (row["used_bytes"] or 0) / (row["kill_threshold_bytes"] or math.inf)
    return _SEVERITIES.index(row["severity"]), left, -fullness
