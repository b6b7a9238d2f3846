"""Decides what the page of a run or an incident says. views/web/page/summary.js draws it.

People attach the page to bug reports. So nothing is copied whole: it takes only figures, names
and the exporter's own sentences, and strikes from those whatever looks like a secret.
"""

import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ray_memory_exporter import __version__
from ray_memory_exporter.model.events import FAILURES, is_orderly_end
from ray_memory_exporter.notices.kinds import ALERTS, KINDS
from ray_memory_exporter.run import report_text
from ray_memory_exporter.run.report import (
    LEAST_RISE,
    Curve,
    GpuReport,
    Mark,
    NodeReport,
    Report,
    Said,
)
from ray_memory_exporter.support.text import printable, rate, size
from ray_memory_exporter.views.web.single_file import single_file

if TYPE_CHECKING:  # Only a run that died pays for the import.
    from ray_memory_exporter.deaths.incident import Incident

Json = dict[str, Any]

_MOST = {"methods": 10, "groups": 10, "gpus": 8, "notices": 40}
_MOST_LEAKS, _LONGEST_TEXT = 2, 1500
_MIB = 1 << 20
_LABEL_WIDTH = 10  # in the lines of a capture
_LEAK_FACTS = "Line", "Kept in"  # of a verdict
_CODE = ["Made at", "Kept at", "Held by", "Pinned by", "Busy at", *_LEAK_FACTS]
_FOLDER = re.compile(r"^[^[]*[/\\]")
_SECRETS = re.compile(
    r"""(?ix)
      (?<=://)\S*[^\s.,;:)]                                   # a URL, such as a webhook's
    | (?<=\[['"])[^\]]*(?=['"]\])                             # a dictionary's key
    | (?:(?<=token=)|(?<=key=)|(?<=secret=)|(?<=password=)|(?<=bearer\ ))\S+
    """
)


@dataclass
class _Answer:
    """The top of the page."""

    headline: str
    severity: str | None = None
    reasons: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    blamed: str | None = None  # a group
    facts: list[tuple[str, str]] = field(default_factory=list)
    told: list[str] = field(default_factory=list)  # findings that it has put in other words


def of_run(report: Report, incident: "Incident | None" = None) -> str:
    """Returns the page. `incident` is the one that the report names, if it could be read."""
    lacks = []
    if report.verdict and not incident:
        lacks.append("The incident's file is not here, so its advice and details are missing.")
    is_old = bool(report.groups and not report.nodes)
    if incident:
        report = replace(report, nodes=_with_the_death(report, incident))
    if not any(_is_whole(curve) for node in report.nodes for curve in node.curves):
        why = "release 0.2 did not keep it" if is_old else "too few readings were taken"
        lacks.append(f"This report has no memory over time: {why}.")
    if report.groups and not report.methods and report.has_workers:
        lacks.append("It has no figures for methods: no call was measured.")
    answer = _death(incident) if incident else _answer(report)
    on_top = {answer.headline, *answer.reasons, *answer.advice, *answer.told}
    findings = report_text.findings(replace(report, gpus=[]))  # The GPUs have their own card.
    own = {
        "program": report.program,
        "outcome": report_text.headline(report),
        "findings": [line for line in findings if line not in on_top],
        "lacks": lacks,
    }
    return _page(report, answer, own)


def _with_the_death(report: Report, incident: "Incident") -> list[NodeReport]:
    """Returns the nodes, with the death marked on the first. Its curves may end before it."""
    from ray_memory_exporter.run.incident_figures import figures_of

    first, *others = report.nodes or figures_of(incident).nodes
    # A notice has the time by the report's clock, and the incident by its node's.
    times = [each.time for each in report.notices if each.kind == incident.event]
    mark = Mark(times[-1] if times else incident.time, incident.event)
    is_on_gpu = incident.event == "gpu_oom" and any(each.gpu for each in first.curves)
    curves = [
        replace(each, marks=[*each.marks, mark])
        if bool(each.gpu) == is_on_gpu and mark.kind not in (m.kind for m in each.marks)
        else each
        for each in first.curves
    ]
    return [replace(first, curves=curves), *others]


def of_incident(incident: "Incident") -> str:
    from ray_memory_exporter.run.incident_figures import figures_of

    report, lacks = figures_of(incident), []
    if not report.nodes[0].curves:
        lacks.append("This file has too few readings for a chart.")
    elif incident.event == "gpu_oom" and report.nodes[0].curves[-1].gpu is None:
        lacks.append("This file has no GPU memory over time.")
    if not report.methods:
        lacks.append("It has no figures for methods: no call was measured.")
    own = {"program": "Incident", "outcome": "", "findings": [], "lacks": lacks}
    return _page(report, _death(incident), own)


def _page(report: Report, answer: _Answer, own: Json) -> str:
    rows = {
        "methods": _methods(report),
        "groups": _groups(report, answer.blamed),
        "gpus": [_gpu(each) for each in sorted(report.gpus, key=_room_left)],
        "notices": [_notice(each) for each in reversed(report.notices)],
    }
    hosts = [node.hostname for node in report.nodes] or [report.hostname]
    summary = _safe(
        {
            **vars(answer),
            **own,
            "facts": [each for each in answer.facts if each[0] not in _LEAK_FACTS],
            "place": f"on {len(hosts)} nodes" if hosts[1:] else hosts[0] and f"on {hosts[0]}",
            "time": report.started,
            "version": f"ray-memory-exporter {__version__}",
            "leaks": _leaks(report, answer),
            "nodes": [_node(each, report.name_of(each)) for each in report.nodes],
            **{name: rows[name][: _MOST[name]] for name in rows},
            "omitted": {name: len(rows[name]) - _MOST[name] for name in rows},
        }
    )
    words = [summary["outcome"], summary["headline"], *summary["reasons"], *summary["advice"]]
    words += [f"{label}: {text}" for leak in summary["leaks"] for label, text in leak["lines"]]
    words.append("The charts and tables need a browser that runs this file's script.")
    title = f"{summary['program']}: {summary['headline']}"
    return single_file(title, "\n\n".join(filter(None, words)), summary)


def _safe(value: Any) -> Any:
    """Returns it with no secret in any text, and no character that could reorder or hide others."""
    if isinstance(value, str):
        return printable(_SECRETS.sub("…", value[:_LONGEST_TEXT]))
    if isinstance(value, dict):
        return {key: _safe(each) for key, each in value.items()}
    return [_safe(each) for each in value] if isinstance(value, list | tuple) else value


def _death(incident: "Incident") -> _Answer:
    from ray_memory_exporter.deaths.incident_verdict import verdict_on

    verdict = verdict_on(incident)
    culprit, memory = verdict.death.culprit, verdict.death.memory
    blamed = memory.blamed[0] if memory and memory.blamed else culprit
    return _Answer(
        verdict.headline,
        "warning" if verdict.death.cause == "none" else "critical",
        verdict.gist,
        verdict.advice,
        blamed.group if blamed else None,
        [fact for fact in verdict.facts if fact[1] not in verdict.gist],
    )


def _answer(report: Report) -> _Answer:
    """Returns the worst that is known of a run without an incident, or else the size to request."""
    if report.verdict:
        return _split(report.verdict, "critical")
    status, (grower, growth) = report.exit_status, _growth(report)
    sizing = report_text.request_lines(report)
    if failure := next((each for each in report.notices[::-1] if each.kind in FAILURES), None):
        answer = _split(failure.text, "critical" if status is None else "warning")
        answer.reasons += ["That did not end the job."] * (status is not None)
    elif status is None:
        answer = _Answer("Its end was not seen: it still runs, or was killed outright.", "warning")
        answer.reasons = [each.text for each in report.notices if each.state == "firing"][-1:]
    elif not is_orderly_end(status):
        answer = _Answer("The job failed, and no lack of memory was seen.", "warning")
        answer.reasons = ["Look for the reason in its own output."]
    elif growth:
        answer = _Answer(growth, "warning", advice=sizing)
    elif sizing:
        what, _, why = sizing[0].partition(": ")
        answer = _Answer(f"{what}.", None, [why[:1].upper() + why[1:], *sizing[1:]], told=sizing)
    else:
        answer = _Answer("There is too little to judge its memory by.")
    answer.blamed = (failure and failure.group) or grower
    more = [growth, report_text.gate_line(report), *report.caveats * report.workers_unseen]
    answer.reasons += [each for each in more if each and each != answer.headline]
    if report.gate and report.gate.outcome != "passed":
        answer.severity = answer.severity or "warning"
    return answer


def _growth(report: Report) -> tuple[str | None, str]:
    """Returns the job's class whose floor or peaks grew fastest, and a sentence on it."""
    if report.is_too_short or (report.gate and report.gate.outcome == "passed"):
        return None, ""
    # Ray's own processes grow a little in every job, and the sizing says if that matters.
    own = replace(report, groups=[each for each in report.groups if each.role != "system"])
    if not (group := own.grower):
        return None, ""
    name = report.what_grew(group)
    what = f"The peaks of {name} rose" if group.peaks_rise else f"{name} was still growing"
    return group.group, f"{what} {rate(group.any_growth)}{report_text.where_it_grew(group)}."


def _split(verdict: str, severity: str) -> _Answer:
    headline, stop, rest = verdict.partition(". ")
    return _Answer(headline + stop.strip(), severity, [rest] * bool(rest))


def _leaks(report: Report, answer: _Answer) -> list[Json]:
    """Returns the latest look into each class that found a line or a holder, the blamed first."""
    found = {}
    for notice in report.notices:
        lines = [(each[:_LABEL_WIDTH].strip(), each[_LABEL_WIDTH:]) for each in notice.details]
        if notice.kind == "capture" and any(label in _CODE for label, _ in lines):
            found[notice.group] = {"text": notice.text, "lines": lines, "code": _CODE}
    # A file's folder can name its user, or a project that is not public.
    lines = [(label, _FOLDER.sub("", text)) for label, text in answer.facts if label in _LEAK_FACTS]
    if lines and answer.blamed not in found:
        found[answer.blamed] = {"text": "", "lines": lines, "code": _CODE}
    ranked = sorted(found, key=lambda group: group != answer.blamed)
    return [found[group] for group in ranked[:_MOST_LEAKS]]


def _node(node: NodeReport, name: str) -> Json:
    marks = [_mark(mark) for curve in node.curves for mark in curve.marks]
    worst = max(marks, key=lambda mark: mark["kind"] == "kill", default=None)
    trouble = {"dead": "Died", "unwatched": "Not watched"}.get(node.state)
    is_critical = node.state == "dead" or (worst and worst["kind"] == "kill")
    return {
        "name": name + " (head)" * node.is_head,
        "peak_bytes": node.peak_bytes,
        "trouble": trouble or (worst and worst["title"]),
        "severity": "critical" if is_critical else "warning" if trouble or worst else None,
        "note": node.note,
        "curves": [_curve(each) for each in sorted(node.curves, key=_urgency) if _is_whole(each)],
    }


def _is_whole(curve: Curve) -> bool:
    lengths = {len(curve.used_bytes), *(len(layer.bytes) for layer in curve.layers)}
    return len(curve.times) > 1 and lengths == {len(curve.times)}


def _urgency(curve: Curve) -> int:
    """Returns its place in the order. A GPU is first only if worse happened there."""
    kinds = {_mark(mark)["kind"] for mark in curve.marks}
    return -(4 * ("kill" in kinds) + 2 * bool(kinds) + (curve.gpu is None))


def _curve(curve: Curve) -> Json:
    """Returns it with sizes in rounded MiB, since they are most of the file."""

    def mebibytes(sizes: list[int]) -> list[float]:
        return [round(each / _MIB, None if each > 100 * _MIB else 2) for each in sizes]

    return {
        "gpu": curve.gpu,
        "limit_bytes": curve.limit_bytes,
        "times": curve.times,
        "used": mebibytes(curve.used_bytes),
        "layers": [
            {"group": each.group, "role": each.role, "sizes": mebibytes(each.bytes)}
            for each in curve.layers
            if any(each.bytes)
        ],
        "marks": [_mark(each) for each in curve.marks],
    }


def _mark(mark: Mark) -> Json:
    if mark.kind in ALERTS:
        return {"time": mark.time, "kind": "warning", "title": "Warned"}
    kind = "restart" if mark.kind == "guard_restart" else "kill"
    return {"time": mark.time, "kind": kind, "title": _title(mark.kind)}


def _title(kind: str) -> str:
    return KINDS[kind].summary if kind in KINDS and kind not in ALERTS else kind


def _methods(report: Report) -> list[Json]:
    return [
        {
            "method": each.method,
            "group": "" if each.is_task else each.group,
            "calls": each.calls,
            "rise_bytes": each.rise_bytes if (each.rise_bytes or 0) >= LEAST_RISE else None,
            "growth_bytes": each.growth_of_one,
            "gpu_rise_bytes": each.gpu_rise_bytes,
            "gpu_growth": each.gpu_growth_bytes_per_call,
        }
        for each in report.methods
        if each.largest_rise >= LEAST_RISE
    ]


def _groups(report: Report, blamed: str | None) -> list[Json]:
    """Returns a row for each class: the blamed first, and Ray's own processes last."""
    fields = "group", "role", "processes", "peak_bytes", "gpu_peak_bytes", "token_overflows"
    return [
        {name: getattr(each, name) for name in fields} | {"growth": each.growth_bytes_per_second}
        for each in sorted(report.groups, key=lambda g: (g.group != blamed, g.role == "system"))
    ]


def _room_left(gpu: GpuReport) -> int:
    return gpu.capacity_bytes - gpu.peak_bytes


def _gpu(gpu: GpuReport) -> Json:
    details = {
        "Tensors {}": gpu.allocated_peak_bytes,
        "with PyTorch's cache {}": gpu.reserved_peak_bytes,
        "least headroom {}": gpu.headroom_bytes,
    }
    parts = [form.format(size(count)) for form, count in details.items() if count]
    parts += [f"near misses {gpu.allocation_retries}"] * bool(gpu.allocation_retries)
    return {
        "name": f"GPU {gpu.gpu} on {gpu.hostname}".removesuffix(" on "),
        "model": gpu.model,
        "peak_bytes": gpu.peak_bytes,
        "capacity_bytes": gpu.capacity_bytes,
        "detail": " · ".join(parts),
    }


def _notice(said: Said) -> Json:
    """Returns its row. Only a capture keeps its details: others repeat advice or name files."""
    is_over = said.state == "resolved" or said.kind not in KINDS
    return {
        "time": said.time,
        "severity": "info" if is_over else KINDS[said.kind].severity,
        "title": _title(said.kind) + " resolved" * (said.state == "resolved"),
        "text": said.text,
        "lines": said.details if said.kind == "capture" else [],
    }
