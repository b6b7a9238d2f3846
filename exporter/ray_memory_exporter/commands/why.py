"""`why`: look into one process, and say what grows there."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ray_memory_exporter.model.snapshot import Identity, ProcessLabels
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.ray.programs import describe
from ray_memory_exporter.run import registry
from ray_memory_exporter.settings import Settings, read_settings
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable
from ray_memory_exporter.support.units import parse_duration
from ray_memory_exporter.views import status_client, status_json
from ray_memory_exporter.why import peak, target, wording
from ray_memory_exporter.why.capture import capture
from ray_memory_exporter.why.finding import Finding

_SECONDS, _LEAST_SECONDS, _MOST_SECONDS = 30.0, 2, 3600
_LAST_SWEEP_SECONDS = 3.0
_MOST_LINES = 3  # of holders, and of sites


def _seconds(text: str) -> float:
    if not _LEAST_SECONDS <= (seconds := parse_duration(text)) <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(
            f"must be from {_LEAST_SECONDS} to {_MOST_SECONDS} seconds, not {text!r:.60}"
        )
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="PID|GROUP",
        help="a pid, an actor's class, name or id, or Ray's prefix of a log line "
        "(default: the fastest grower)",
    )
    parser.add_argument(
        "--seconds",
        type=_seconds,
        metavar="N",
        help=f"how long to watch (default: {_SECONDS:.0f}; not at all if its peak is warned of)",
    )
    parser.add_argument(
        "--collect",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="end with a garbage collection and a trim, which pause the process (default: on)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise UserError("why works on Linux only")
    logging.basicConfig(level=logging.ERROR)
    settings = replace(read_settings(args), collectors=frozenset({"memory", "processes"}))
    monitor = Monitor(settings)
    process = _choose(args.target, settings, monitor)
    known = peak.peaks([process], list(_reports()))
    if known and known[0].is_the_danger and args.seconds is None:
        finding = peak.as_finding(known[0])
    else:
        finding = _look_into(process, args, settings, monitor)
    time_left = _time_left(process) if finding.kind not in ("none", "peak") else None
    if args.json:
        seconds_left = time_left and time_left["seconds_left"]
        extras = {"seconds_left": seconds_left, "remedy": wording.remedy(finding)}
        print(json.dumps(finding.to_json() | extras, indent=2))
    else:
        left = f" The kill threshold is {time_left['time_left']} away." if time_left else ""
        print(wording.headline(finding) + left, *wording.details(finding, _MOST_LINES), sep="\n")
    return 0


def _look_into(
    process: Identity, args: argparse.Namespace, settings: Settings, monitor: Monitor
) -> Finding:
    """Meanwhile `monitor` measures its calls, in case no exporter has."""
    monitor.start()
    with _progress_bar(f"Watching {process.labels.group} (pid {process.labels.pid})") as on_tick:
        seconds = args.seconds or _SECONDS
        finding = capture(process, seconds, settings.procfs, on_tick, collect=args.collect)
    moment = monitor.sweep_now(_LAST_SWEEP_SECONDS)
    monitor.stop(_LAST_SWEEP_SECONDS)
    found = peak.peaks([process], list(_reports()))
    if moment and not found:
        past = monitor.history.past()
        own = status_json.report(moment.snapshot, past, moment.outlook, NoticeBoard(), brief=True)
        found = peak.peaks([process], [own])
    if not found:
        return finding
    return peak.with_peak(finding, found[0], has_growth=any(_forecast_rates([process]).values()))


def _choose(wanted: str | None, settings: Settings, monitor: Monitor) -> Identity:
    snapshot = monitor.read_once().snapshot
    processes = [each for each in snapshot.memory_by_process if each.key[0] != os.getpid()]
    if wanted is not None and wanted.isascii() and wanted.isdigit():
        return _by_pid(wanted, processes, settings.procfs)
    if not target.of_jobs(processes):
        _refuse_if_on_a_cluster()
    under_run = _under_run(processes, settings.procfs)
    of_jobs = list(dict.fromkeys([*target.of_jobs(processes), *under_run]))
    candidates = of_jobs if wanted is None else target.meant_by(wanted, snapshot)
    if wanted is not None and not candidates:  # Ray's dashboard is slow to ask, and has the names.
        with_names = replace(settings, collectors=settings.collectors | {"owned_objects"})
        candidates = target.meant_by(wanted, Monitor(with_names).read_once().snapshot)
        if not candidates:
            raise target.not_found(wanted, of_jobs)
    candidates = [each for each in candidates if each.key[0] != os.getpid()]
    if not candidates:
        raise UserError("no Ray job is running on this node; give the pid of a process")
    if len(candidates) == 1:
        return candidates[0]
    rates, found = _forecast_rates(candidates), peak.peaks(candidates, list(_reports()))
    if found and found[0].is_the_danger:
        return found[0].process
    if not any(rates.values()):
        rates = target.glance_at_growth(candidates, lambda: monitor.read_once().snapshot)
    if wanted is None:
        return max(candidates, key=lambda each: rates.get(each, 0))
    return target.typical(candidates, rates)


def _refuse_if_on_a_cluster() -> None:
    """All that is here of a submitted job is Ray's client, which is not worth a look."""
    for cluster in (each.get("cluster") for each in _reports()):
        if cluster and cluster["is_only_submitter"]:
            raise UserError(
                f"{cluster['program']} runs on other machines, and `why` looks only into this one."
                " `run` shows a leak's line by itself after a warning, and `status` shows who grows"
                " where. For a process here, give its pid."
            )


def _by_pid(pid: str, processes: list[Identity], procfs: str) -> Identity:
    """From outside a container, the pid that Ray prints is not the one that the kernel has."""
    workers = [each for each in target.of_jobs(processes) if each.labels.pid == pid]
    if local := [each for each in workers if str(each.key[0]) == pid]:
        return local[0]
    if len(workers) > 1:
        own = ", ".join(f"{each.key[0]} ({each.labels.group})" for each in workers)
        raise UserError(f"several containers have a pid {pid}; give one of: {own}")
    if found := workers or [each for each in processes if str(each.key[0]) == pid]:
        return found[0]
    source = Procfs(procfs)
    with contextlib.suppress(OSError, KeyError, ValueError):  # A worker's child has no series.
        child = source.processes()[int(pid)]
        program = describe(child.name, source.command(child.pid), {}).program
        return Identity(child.key, ProcessLabels("", "", "other", program, "", pid, ""))
    raise UserError(f"no process on this node has the pid {pid:.20}")


def _under_run(processes: list[Identity], procfs: str) -> list[Identity]:
    """The processes of jobs that use no Ray, known by the variable that `run` gives them."""
    source, found = Procfs(procfs), []
    for each in (each for each in processes if each.labels.role == "other"):
        with contextlib.suppress(OSError):
            if source.environment(each.key[0], (status_client.URL_VARIABLE,)):
                found.append(each)
    return found


def _reports() -> Iterator[dict[str, Any]]:
    """Of this user's runs and the node's exporter, which have watched for longer than `why`."""
    for address in registry.all_exporters():
        with contextlib.suppress(status_client.NoReport):
            yield status_client.fetch_report(address)


def _forecast_rates(processes: list[Identity]) -> dict[Identity, float]:
    rates: dict[tuple[int, str], float] = {}
    for row in (row for report in _reports() for row in report["processes"]):
        growths = (each["growth_bytes_per_second"] or 0 for each in (row, *row["gpu_memory"]))
        rates[row["pid"], row["group"]] = max(rates.get((row["pid"], row["group"]), 0), *growths)
    return {each: rates.get((int(each.labels.pid), each.labels.group), 0) for each in processes}


def _time_left(process: Identity) -> dict[str, Any] | None:
    """Returns the time left by the warnings that are about this process, if there are any."""
    labels, pid = process.labels, int(process.labels.pid)
    ends = [
        warning["exhaustion"]
        for report in _reports()
        for row in report["processes"]
        if (row["pid"], row["group"], row["ray_session"]) == (pid, labels.group, labels.ray_session)
        for warning in report["warnings"]
        if (warning["resource"], warning["scope"]) == ("memory", row["scope"])
        and warning["group"] == labels.group
        # Another job's class can have the same name, so a group's warning is about its growers.
        and (warning["pid"] == pid if warning["pid"] else row["growth_bytes_per_second"])
    ]
    return min(filter(None, ends), key=lambda end: end["seconds_left"], default=None)


@contextlib.contextmanager
def _progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Only on a terminal, and on standard error."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(printable(title), total=1)
        yield lambda done: bar.update(task, completed=done)
