"""The process that watches the job: the whole exporter, a terminal, and the report."""

import argparse
import contextlib
import logging
import os
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from multiprocessing import parent_process
from typing import Any, NoReturn

import psutil

from ray_memory_exporter.app import App
from ray_memory_exporter.deaths import recorder
from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.model.collect_settings import WatchedJob
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.ray.programs import describe
from ray_memory_exporter.run import registry, report_files
from ray_memory_exporter.run.descriptors import release_inherited
from ray_memory_exporter.run.elsewhere import Elsewhere
from ray_memory_exporter.run.job_output import output_files
from ray_memory_exporter.run.messages import (
    LISTEN_ADDRESS,
    NOT_JUDGED,
    STILL_GROWING,
    Ended,
    Ready,
    Started,
)
from ray_memory_exporter.run.report import VERSION, Report, Said
from ray_memory_exporter.run.report_text import closing_lines
from ray_memory_exporter.run.sizing import what_to_request
from ray_memory_exporter.run.tally import Tally
from ray_memory_exporter.run.terminal import Terminal
from ray_memory_exporter.settings import log_level, read_settings
from ray_memory_exporter.support.errors import UserError

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_DYING_SECONDS = 8.0  # A driver takes a few seconds to end after its worker's death.
_SAVE_SECONDS = 60.0  # at most, so that a report is left if Slurm or the kernel kills everything
_LAST_SWEEP_SECONDS = 3.0
_MOST_NOTICES = 200
_OUTPUT_BYTES = 256 << 10
_OUTSIDE_LINUX = (
    "Outside Linux, `why` cannot look into the job, its own output is not followed, and a peak"
    " between two readings is missed."
)
_GATE_STATUSES = {"passed": 0, "growing": STILL_GROWING, "too_short": NOT_JUDGED}


def watch(channel: Any, args: argparse.Namespace, helpers: tuple[int, ...]) -> NoReturn:
    """It ends with os._exit, since a thread may be stuck in a driver or on a filesystem."""
    status = 1
    try:
        with contextlib.ExitStack() as cleanup:
            status = _Watcher(channel, args, helpers, cleanup).run()
    except UserError as error:
        channel.send(error)
    except (EOFError, ConnectionError):
        status = 0  # The job never started.
    except Exception:
        log.exception("The watcher failed")
    finally:
        os._exit(status)


class _Watcher:
    def __init__(
        self,
        channel: Any,
        args: argparse.Namespace,
        helpers: tuple[int, ...],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._channel, self._max_growth = channel, args.max_growth
        self._terminal = Terminal()
        cleanup.callback(self._terminal.drain)
        _log_to(self._terminal, args)
        self._outputs = output_files()
        self._chosen = None if args.report is None else report_files.ChosenFile(args.report)
        program = describe(os.path.basename(args.job[0]), args.job, {}).program
        supervisor = parent_process()
        assert supervisor and supervisor.pid
        starts = {each.path: each.start for each in self._outputs if os.path.exists(each.path)}
        job = WatchedJob(
            program, supervisor.pid, (*helpers, os.getpid()), args.memory_limit, starts
        )
        settings = replace(read_settings(args, LISTEN_ADDRESS), job=job)
        self._app = App(settings)
        self._tally = Tally(
            Report(VERSION, [], program=program, memory_limit_bytes=args.memory_limit),
            settings.file.buffers,
        )
        self._elsewhere, self._has_said_caveat, self._saved_at = Elsewhere(program), False, 0.0
        self._notices: deque[Notice] = deque(maxlen=_MOST_NOTICES)
        self._app.notices.subscribe(self._notices.append)
        self._app.notices.subscribe(self._terminal.show)
        self._app.notices.subscribe(self._tally.hear)
        self._app.monitor.subscribe(lambda moment: self._tally.add(*moment))

        self._is_orphan = False

        url = self._app.web.local_url
        self._environment = {"RAY_MEMORY_EXPORTER_URL": url}
        if sys.platform != "linux":
            self._terminal.say(_OUTSIDE_LINUX)
        elif args.agent:
            from ray_memory_exporter.why.agent_client import agent_environment

            self._environment |= agent_environment(os.environ)
        # The agent leaves a fatal exception here, since a terminal or a pipe cannot be read back.
        self._traceback = None
        try:
            socket_path = cleanup.enter_context(registry.listed(url, program))
            self._traceback = cleanup.enter_context(
                tempfile.NamedTemporaryFile(dir=registry.private_folder())  # noqa: SIM115
            )
            self._environment["RAY_MEMORY_EXPORTER_LAST_WORDS"] = self._traceback.name
            if hasattr(args, "web.config.file") and sys.platform != "win32":
                self._app.web.admit_owner_at(socket_path)
        except OSError as error:
            log.warning("`why` will not find this run: %s: %s", error.filename, error.strerror)

    def run(self) -> int:
        """Returns the status of --max-growth."""
        self._channel.send(Ready(self._environment))
        self._started: Started = self._channel.recv()
        release_inherited()
        self._app.start()
        ended = self._wait_for_the_end()
        self._app.monitor.sweep_now(_LAST_SWEEP_SECONDS)
        death = None
        if ended.status and not ended.was_asked:
            from ray_memory_exporter.explain.from_log import read_output  # slow to import

            output = read_output(self._last_output(), self._app.recorder.survived())
            death = self._app.recorder.finish(ended.status, self._started.pid, output)
        if death and death.incident.event != "job_failed":  # That one has just been announced.
            self._app.announcer.hear(death, ended_the_job=True)
        self._app.stop()
        self._tally.add_kernels_record(ended.largest_resident)
        report = self._report(ended, death)
        self._terminal.say(*closing_lines(report), *self._save(report))
        self._terminal.show_deaths(but=death)
        if death:
            verdict = filter(None, death.verdict.text().splitlines())
            self._terminal.say(*verdict, f"Incident: {report.incident}")
        return _GATE_STATUSES[report.gate.outcome] if report.gate else 0

    def _wait_for_the_end(self) -> Ended:
        job = None
        with contextlib.suppress(psutil.Error):
            job = psutil.Process(self._started.pid)
        with contextlib.suppress(EOFError, OSError):
            while not self._channel.poll(_TICK_SECONDS):
                self._tick()
            ended: Ended = self._channel.recv()
            return ended
        # The supervisor was killed. The job may well live on, and still be worth watching.
        self._is_orphan = True
        with contextlib.suppress(psutil.Error):
            while job and job.is_running() and job.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_TICK_SECONDS)
                self._tick()
        return Ended(None, time.time())

    def _tick(self) -> None:
        now = time.time()
        self._terminal.show_deaths(until=now - _DYING_SECONDS)
        if moment := self._app.monitor.latest:
            self._elsewhere.look(moment.snapshot, now - self._started.time)
        if not self._has_said_caveat and (text := self._elsewhere.caveat(now - self._started.time)):
            self._has_said_caveat = True
            self._terminal.say(text)
        # Often at first, so that a job which is killed early has figures too.
        if now - self._saved_at > min(_SAVE_SECONDS, (now - self._started.time) / 2):
            self._saved_at, report = now, self._report(Ended(None, now), None)
            with contextlib.suppress(OSError):
                self._write_chosen(report, is_last=False)
            with contextlib.suppress(OSError):
                report_files.keep(report)

    def _last_output(self) -> bytes:
        tails = [each.tail(_OUTPUT_BYTES) for each in self._outputs]
        traceback = self._traceback.read(_OUTPUT_BYTES) if self._traceback else b""
        return b"\n".join(tails if traceback in b"".join(tails) else [*tails, traceback])

    def _report(self, ended: Ended, death: Recorded | None) -> Report:
        report = self._tally.report()
        report.started, report.ended = self._started.time, ended.time
        report.exit_status = ended.status
        report.notices = [
            Said(n.time, n.kind, n.text, list(n.details), n.state, n.group, n.pid)
            for n in self._notices.copy()
        ]
        if caveat := self._elsewhere.caveat():
            report.caveats.insert(0, caveat)
            report.workers_unseen |= not report.has_workers
        if self._app.slack and (undelivered := self._app.slack.undelivered()):
            report.caveats.append(
                f"{undelivered}. `ray-memory-exporter report` shows what was said."
            )
        report.request = what_to_request(report)
        if death:
            report.verdict = death.verdict.line
            report.incident = self._app.incidents.place_of(death.path)
        if self._max_growth is not None and ended.status == 0:
            report.gate = report.judge(self._max_growth)
        return report

    def _save(self, report: Report) -> list[str]:
        """Returns what to say of it."""
        lines, path = [], None
        try:
            path = report_files.keep(report)
        except OSError as error:
            lines.append(f"Cannot keep the report in {report_files.folder()}: {error.strerror}")
        try:
            if chosen := self._write_chosen(report, is_last=True):
                lines, path = [], chosen
        except OSError as error:
            assert self._chosen
            lines.append(f"Cannot write --report {self._chosen.path}: {error.strerror}")
        with contextlib.suppress(OSError):
            lines.append(f"Report: {path or report_files.rescue(report)}")
        return lines

    def _write_chosen(self, report: Report, is_last: bool) -> str | None:
        """Returns the path of --report, if that was given and is still this run's."""
        # Whoever killed `run` may have started it again, while this job and its watcher live on.
        if not self._chosen or (self._is_orphan and self._chosen.is_of_a_later_run(report.started)):
            return None
        self._chosen.write(report, is_last)
        return self._chosen.path


def _log_to(terminal: Terminal, args: argparse.Namespace) -> None:
    """Unless --log.level asks for more, incidents come as notices and blind spots in the report."""
    logging.basicConfig(level=log_level(args, "warn"), format="%(message)s", handlers=[terminal])
    if not hasattr(args, "log.level"):
        logging.getLogger("ray_memory_exporter.monitor").setLevel(logging.ERROR)
        recorder.log.disabled = True
        slack = logging.getLogger("ray_memory_exporter.views.slack")
        slack.addFilter(lambda record: record.funcName != "stop")  # The report says it.
