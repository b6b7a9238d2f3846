"""What one line of `top` says of a node, and how bad that is."""

import math
from dataclasses import dataclass, field

from ray_memory_exporter.support.text import duration, size
from ray_memory_exporter.views.status_summary import Json, with_summary
from ray_memory_exporter.views.status_table import banner_text, no_node_yet, node_cells
from ray_memory_exporter.views.terminal import percent

STATES = ("critical", "warning", "down", "ok")  # worst first


@dataclass(frozen=True)
class NodeSummary:
    state: str
    note: str
    cells: dict[str, str] = field(default_factory=dict)  # by heading
    times: tuple[float, ...] = ()
    peaks: tuple[int | None, ...] = ()  # of the grower, or else of the scope
    seconds_left: float = math.inf
    fullness: float = 0.0

    @property
    def rank(self) -> tuple[int, float, float]:
        return STATES.index(self.state), self.seconds_left, -self.fullness


def summarize(report: Json) -> NodeSummary:
    """Of several scopes, the one nearest to its end speaks for the node."""
    report = with_summary(report)
    if cluster := report.get("cluster"):  # Its worst node speaks for the job.
        if not (worst := next(iter(cluster["nodes"]), None)):
            return NodeSummary("ok", no_node_yet(cluster))
        left = math.inf if worst["seconds_left"] is None else worst["seconds_left"]
        name = f"{worst['name']} (worst of {len(cluster['nodes'])})"
        cells = node_cells(worst) | {"NODE": name}
        return NodeSummary(report["state"], _note(report), cells, seconds_left=left)
    scope = min(report["scopes"], key=lambda s: (_left(s), -_fullness(s)), default=None)
    gpus = [(gpu["used_bytes"], gpu["capacity_bytes"]) for gpu in report["gpus"]]
    disks = [
        (d["capacity_bytes"] - d["available_bytes"], d["capacity_bytes"]) for d in report["disks"]
    ]
    spilled = sum(sum(raylet["spill_bytes"].values()) for raylet in report["raylets"])
    spare = scope.get("headroom_bytes") if scope else None
    cells = {
        "MEM": percent(scope["used_bytes"], scope["limit_bytes"]) if scope else "",
        "OF": size(scope["limit_bytes"]) if scope else "",
        "SPARE": size(spare) if spare is not None else "",
        "GPU": _fullest(gpus),
        "DISK": _fullest(disks),
        "SPILL": size(spilled) if spilled else "",
    }
    fullness = _fullness(scope) if scope else 0.0

    resources: list[tuple[str, Json]] = [("", scope or {"alerts": []})]
    resources += [("GPU ", gpu) for gpu in report["gpus"]] + [("disk ", d) for d in report["disks"]]
    label, soonest = min(resources, key=lambda each: _left(each[1]))
    if end := soonest.get("exhaustion"):
        cells["LEFT"] = label + duration(end["seconds_left"])
    # With no end in sight, whoever grows is named, also on a GPU or in the object store.
    stores = [("store ", raylet["object_store"]) for raylet in report["raylets"]]
    growing = [("", soonest)] if end else [*resources, *stores]
    where, grower = next(((at, r["grower"]) for at, r in growing if r.get("grower")), ("", None))
    if grower:
        cells["GROWER"], cells["PID"] = grower["group"], str(grower["pid"] or "")
        cells["PER MIN"] = f"{where}+{size(60 * grower['growth_bytes_per_second'])}"
    phases = soonest.get("phases")
    state, note = report["state"], _note(report) or (phases[0]["text"] if phases else "")
    peaks = (soonest.get("grower") or soonest).get("history_bytes", ())
    times = tuple(map(float, report["history_times"]))
    return NodeSummary(state, note, cells, times, tuple(peaks), _left(soonest), fullness)


def _left(resource: Json) -> float:
    end = resource.get("exhaustion")
    return float(end["seconds_left"]) if end else math.inf


def _fullness(scope: Json) -> float:
    """Returns the share of the threshold that is in use, at the worst phase if any is known."""
    threshold, spare = scope["kill_threshold_bytes"], scope.get("headroom_bytes")
    used = scope["used_bytes"] if spare is None else threshold - spare
    return float(used / (threshold or math.inf))


def _fullest(usages: list[tuple[int, int]]) -> str:
    return percent(*max(usages, key=lambda each: each[0] / (each[1] or 1))) if usages else ""


def _note(report: Json) -> str:
    """Returns the banner's first line among those that give the node its state."""
    first = next((each for each in report["banner"] if each["severity"] == report["state"]), None)
    return banner_text(first, report) if first else ""
