"""A node's state, banner and headlines, from the rest of its status report.

They are decided here alone. The page, `status` and `top` only draw them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ray_memory_exporter.model.events import CAUSES, KILLS, TITLES
from ray_memory_exporter.model.readings import JOB
from ray_memory_exporter.notices.kinds import ALERTS, EVENTS
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.support.text import size

Json = dict[str, Any]

_STATES = "critical", "warning", "ok"
_MOST_NAMES = 6
_OF_THE_MACHINE = (
    "scopes", "groups", "ended_groups", "processes", "gpus", "raylets", "disks", "blind_spots",
)  # fmt: skip
_SAME_MARK_SECONDS = 2.0


def summarized(report: Json) -> Json:
    """Returns the report with `state`, `banner`, and for each scope a `headline` and `marks`."""
    banner = [*_deaths(report), *_alerts(report), *_guard_acts(report), *_blindness(report)]
    return report | {
        "state": _state(banner),
        "banner": banner,
        "scopes": [
            each | {"headline": _headline(each), "marks": _marks(report, each["scope"])}
            for each in sorted(report["scopes"], key=lambda each: each["scope"] != JOB)
        ],
    }


def with_cluster(report: Json, cluster: Json) -> Json:
    """Returns a report whose banner is that of the job on all its nodes.

    A machine that only submitted the job has no part in it, so its own figures are left out.
    """
    banner = [
        _line(n, n["text"], details=n["details"], scope=None)
        if n["state"] == "firing"
        else _line(n, n["summary"], n["text"], details=n["details"], time=n["time"], scope=None)
        for n in cluster["notices"]
    ]
    if cluster["is_only_submitter"]:
        report = report | {key: [] for key in _OF_THE_MACHINE if key in report}
    else:
        banner += _blindness(report)
    return report | {"state": _state(banner), "banner": banner}


def _state(banner: Iterable[Json]) -> str:
    severities = {each["severity"] for each in banner}
    return next((each for each in _STATES if each in severities), "ok")


def with_summary(report: Json) -> Json:
    """Returns what an exporter sent. One of 0.2, as in a fleet being upgraded, sends no summary."""
    return report if report.get("state") in _STATES else summarized(report)


def _marks(report: Json, scope: str) -> list[Json]:
    """Returns the kills and the guard's restarts, oldest first. A job dies in its host's too."""
    told = [(each["event"], each) for each in (*report["incidents"], *report.get("events", ()))]
    told += [(each["kind"], each) for each in report.get("recent_notices", ())]
    marks: list[Json] = []
    for event, each in sorted(told, key=lambda pair: pair[1]["time"]):
        kind = "kill" if event in KILLS else "restart" if event == "guard_restart" else None
        is_here = scope == JOB or each.get("scope") in (scope, JOB, "")
        same = (mark["time"] for mark in reversed(marks) if mark["kind"] == kind)
        if kind and is_here and each["time"] - next(same, -math.inf) > _SAME_MARK_SECONDS:
            marks.append({"time": each["time"], "kind": kind, "title": TITLES[event]})
    return marks


def _headline(resource: Json) -> str:
    """A known phase may leave less room than the usage does now."""
    room = resource["kill_threshold_bytes"] - resource["used_bytes"]
    worst = [each for each in resource["alerts"] if each["severity"] == resource["severity"]]
    phase = next(iter(resource.get("phases", ())), None)
    if resource["severity"] != "critical":
        if phase and phase["spare_bytes"] < 0 and any(each.get("method") for each in worst):
            return f"The next {phase['method']} will not fit"
        if resource["exhaustion"]:
            return f"{resource['exhaustion']['time_left'].capitalize()} left"
    if worst:
        return str(worst[0]["summary"]).removesuffix(".")
    if phase and phase["spare_bytes"] < room:
        spare = phase["spare_bytes"]
        return f"{size(abs(spare))} {'to spare' if spare >= 0 else 'short'} in {phase['method']}"
    return f"{size(room)} to spare"


def _line(about: Json, title: str, text: str = "", **more: Any) -> Json:
    """Returns a line of the banner. One with a `time` happened then, and the others hold now."""
    kept = {key: about.get(key) for key in ("kind", "severity", "runbook", "scope")}
    blank: Json = {"details": [], "time": None, "incident": None, "cause": None, "verdict": None}
    return kept | {"title": title, "text": text} | blank | more


def _is_recent(report: Json, time: float) -> bool:
    seconds = report.get("thresholds", {}).get("event_seconds", LevelThresholds.event_seconds)
    return bool(report["time"] - time < seconds)


def _last_time(incident: Json) -> float:
    return float(incident.get("last_time") or incident["time"])


def _some(names: Iterable[str]) -> str:
    known = list(filter(None, names))
    more = f", and {len(known) - _MOST_NAMES} more" if len(known) > _MOST_NAMES else ""
    return ", ".join(known[:_MOST_NAMES]) + more


def _party(group: str | None, pids: Sequence[int | None]) -> str:
    numbers = _some(str(pid) for pid in pids if pid)
    numbers = numbers and f"{'pids' if len(pids) > 1 else 'pid'} {numbers}"
    return f"{group} ({numbers})" if group and numbers else group or numbers


def _by_event(rows: Iterable[Json]) -> Iterable[list[Json]]:
    """A crash loop makes many incidents, and gets one line."""
    same: dict[str, list[Json]] = {}
    for row in rows:
        same.setdefault(row["event"], []).append(row)
    return same.values()


def _deaths(report: Json) -> Iterator[Json]:
    """An event that starts incidents is told by them, since they know the victims' classes."""
    incidents = [each for each in report["incidents"] if _is_recent(report, _last_time(each))]
    for same in _by_event(incidents):
        latest, victims = same[0], [v for each in same for v in each.get("victims", ())]
        # The culprit comes first, so that its own death is never among the "more".
        victims.sort(key=lambda victim: victim["pid"] != (latest.get("culprit") or {}).get("pid"))
        by_class: dict[str, list[int | None]] = {}
        for victim in victims:
            by_class.setdefault(victim["group"], []).append(victim["pid"])
        yield _line(
            latest,
            latest["summary"],
            _some(_party(group, pids) for group, pids in by_class.items()),
            kind=latest["event"],
            time=_last_time(latest),
            incident=latest.get("name") or f"incident-{latest['time']}",
            cause=CAUSES.get(latest["event"]),
            verdict=latest["verdict"],
        )
    untold = (
        event
        for event in report.get("events", ())
        if event["severity"] != "info" and _is_recent(report, event["time"])
        if not (incidents and event["event"] in CAUSES)
    )
    for same in _by_event(untold):
        parties = _some(_party(each["group"], each["pids"]) for each in same)
        latest = same[0]
        yield _line(latest, latest["summary"], parties, kind=latest["event"], time=latest["time"])
    if all(each["event"] != "raylet_gone" for each in incidents):
        for raylet in (each for each in report["raylets"] if not each["up"]):
            kind, title = EVENTS["raylet_gone"], f"Raylet {raylet['node_id'][:8]} vanished"
            yield _line(kind._asdict(), title, kind=kind.name, scope=raylet["scope"])


def _alerts(report: Json) -> Iterator[Json]:
    """Yields those that colour a resource, soonest end first, and then the other notices."""
    alerts = [a for key in ("scopes", "gpus", "disks") for r in report[key] for a in r["alerts"]]
    alerts.sort(key=lambda each: math.inf if each["seconds_left"] is None else each["seconds_left"])
    told = {(each["kind"], each["scope"]) for each in alerts}
    alerts += [each for each in report["notices"] if (each["kind"], each["scope"]) not in told]
    return (_line(each, each["text"], details=each["details"]) for each in alerts)


def _guard_acts(report: Json) -> Iterator[Json]:
    """Yields its latest act of each kind. A restart is told by its incident, and ends the rest."""
    told, restarted = {"guard_restart"}, set()
    for notice in report.get("recent_notices", ()):
        kind, who = notice["kind"], (notice["group"], notice["pid"])
        if kind == "guard_restart":
            restarted.add(who)
        if kind in ("guard_relief", "guard_refusal") and who in restarted:
            continue
        if kind.startswith("guard_") and kind not in told and _is_recent(report, notice["time"]):
            told.add(kind)
            yield _line(notice, notice["summary"], notice["text"], time=notice["time"])


def _blindness(report: Json) -> Iterator[Json]:
    for spot in [each for each in report["blind_spots"] if each["failure"]][:1]:
        kind = ALERTS["RayMemoryExporterBlind"]
        yield _line(kind._asdict(), spot["cause"], kind=kind.name, details=[spot["mend"]])
