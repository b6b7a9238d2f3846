"""The process that watches the job: the whole exporter, a terminal, and the report."""

import argparse
import contextlib
import gc
import logging
import socket
import sys
import time
from collections import deque
from dataclasses import replace

import psutil

from ray_memory_exporter.app import App
from ray_memory_exporter.deaths import recorder
from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.elsewhere import Elsewhere
from ray_memory_exporter.run.messages import (
    LISTEN_ADDRESS,
    NOT_JUDGED,
    STILL_GROWING,
    Ended,
)
from ray_memory_exporter.run.report import VERSION, Report, Said
from ray_memory_exporter.run.report_text import closing_lines
from ray_memory_exporter.run.sizing import what_to_request
from ray_memory_exporter.run.tally import Tally
from ray_memory_exporter.run.terminal import Terminal
from ray_memory_exporter.run.watcher_start import Launch
from ray_memory_exporter.settings import log_level, read_settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_DYING_SECONDS = 8.0  # A driver takes a few seconds to end after its worker's death.
_SAVE_SECONDS = 60.0  # at most, so that a report is left if Slurm or the kernel kills everything
_LAST_SWEEP_SECONDS = 3.0
_MOST_NOTICES = 200
_GATE_STATUSES = {"passed": 0, "growing": STILL_GROWING, "too_short": NOT_JUDGED}


class Watcher:
    """With a `listener`, the job has been started already, and was told that address."""

    def __init__(self, launch: Launch, listener: socket.socket | None) -> None:
        args, program = launch.args, launch.job.program
        self._launch, self._max_growth = launch, args.max_growth
        self._terminal = Terminal()
        launch.cleanup.callback(self._terminal.drain)
        _log_to(self._terminal, args)
        settings = replace(read_settings(args, LISTEN_ADDRESS), job=launch.job)
        self._app = App(settings, listener=listener)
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
        if not listener:
            web, is_locked = self._app.web, settings.web_config_file and sys.platform != "win32"
            launch.start_job(web.local_url, web.admit_owner_at if is_locked else None)
        self._started = launch.started
        gc.freeze()
        gc.enable()

    def run(self) -> int:
        """Returns the status of --max-growth."""
        self._app.start()
        ended = self._wait_for_the_end()
        self._app.monitor.sweep_now(_LAST_SWEEP_SECONDS)
        death = None
        if ended.status and not ended.was_asked:
            from ray_memory_exporter.explain.from_log import read_output  # slow to import

            output = read_output(self._launch.last_output(), self._app.recorder.survived())
            death = self._app.recorder.finish(ended.status, self._started.pid, output)
        if death and death.incident.event != "job_failed":  # That one has just been announced.
            self._app.announcer.hear(death, ended_the_job=True)
        self._app.status.exit_status = ended.status
        self._app.stop()
        self._tally.add_kernels_record(ended.largest_resident)
        report = self._report(ended, death)
        self._terminal.say(*closing_lines(report), *self._launch.saver.save(report))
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
            while not (ended := self._launch.wait(_TICK_SECONDS)):
                self._tick()
            return ended
        # The supervisor was killed. The job may well live on, and still be worth watching.
        self._launch.saver.is_orphan = True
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
            self._saved_at = now
            self._launch.saver.save_so_far(self._report(Ended(None, now), None))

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


def _log_to(terminal: Terminal, args: argparse.Namespace) -> None:
    """Unless --log.level asks for more, incidents come as notices and blind spots in the report."""
    logging.basicConfig(level=log_level(args, "warn"), format="%(message)s", handlers=[terminal])
    if not hasattr(args, "log.level"):
        logging.getLogger("ray_memory_exporter.monitor").setLevel(logging.ERROR)
        recorder.log.disabled = True
        slack = logging.getLogger("ray_memory_exporter.views.slack")
        slack.addFilter(lambda record: record.funcName != "stop")  # The report says it.
