"""Whether a process's memory is a call's peak, by the phases in exporters' status reports. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ray_memory_exporter.model.snapshot import Identity
from ray_memory_exporter.why.finding import Finding

Json = dict[str, Any]

_LEAST_CALLS = 3  # With fewer in a capture, the way up to one peak can pass for growth.
_MARGIN = 1.25  # The next call may add more than the last.


class OwnPhase(NamedTuple):
    process: Identity
    phase: Json  # with its `memory`, "host" or "gpu"
    is_the_danger: bool  # A warning names it, and none names a leak.


def peaks(processes: Sequence[Identity], reports: Sequence[Json]) -> list[OwnPhase]:
    """Returns the phases of these processes: the danger first, and then the largest."""
    found = [peak for report in reports for peak in _peaks(processes, report)]
    return sorted(found, key=lambda each: (not each.is_the_danger, -each.phase["rise_bytes"]))


def _peaks(processes: Sequence[Identity], report: Json) -> Iterator[OwnPhase]:
    places = ("scopes", "host"), ("gpus", "gpu")
    for resource, memory in ((each, where) for key, where in places for each in report[key]):
        warned = {each.get("method") for each in resource["alerts"] if _is_forecast(each)}
        for phase in resource.get("phases", ()):
            whose = phase["ray_session"], phase["group"]
            members = [p for p in processes if (p.labels.ray_session, p.labels.group) == whose]
            own = [each for each in members if each.labels.pid == str(phase["pid"])]
            # One rank of several may be the only one that saves.
            for process in (own or (members if phase["processes"] > 1 else []))[:1]:
                yield OwnPhase(process, phase | {"memory": memory}, warned == {phase["method"]})


def _is_forecast(alert: Json) -> bool:
    return bool(alert.get("method")) or alert["seconds_left"] is not None


def as_finding(peak: OwnPhase) -> Finding:
    """Returns the answer for a process that need not be looked into."""
    labels = peak.process.labels
    return _of_kind_peak(Finding(int(labels.pid), labels.group, 0.0, 0, "none"), peak)


def with_peak(finding: Finding, peak: OwnPhase, has_growth: bool) -> Finding:
    """Returns a capture's finding with the phase. `has_growth` is the forecast's opinion."""
    phase = peak.phase
    is_rare = (phase["period_seconds"] or finding.seconds) * _LEAST_CALLS > finding.seconds
    was_that_call = (
        finding.kind not in ("none", "loading")
        and (finding.method or "").rpartition(".")[2] == phase["method"]
        and finding.memory == phase["memory"]
        and finding.grew_bytes <= _MARGIN * phase["rise_bytes"]
    )
    if was_that_call and is_rare and not has_growth:
        return _of_kind_peak(finding, peak)
    # Beside a leak that the forecast bears out, a phase that is no danger would only distract.
    is_a_leak = has_growth and finding.kind != "none" and not peak.is_the_danger
    return finding if is_a_leak else replace(finding, phase=phase)


def _of_kind_peak(finding: Finding, peak: OwnPhase) -> Finding:
    phase = peak.phase
    method = phase["method"] if phase["role"] == "task" else f"{phase['group']}.{phase['method']}"
    return replace(finding, kind="peak", memory=phase["memory"], method=method, phase=phase)
