"""The process that watches the job: the whole exporter, a terminal, and the report."""

import argparse
import contextlib
import gc
import logging
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import psutil

from ray_memory_exporter.app import App
from ray_memory_exporter.deaths import recorder
from ray_memory_exporter.deaths.ending import OutputReader
from ray_memory_exporter.run.cluster.carrier import Carrier
from ray_memory_exporter.run.cluster.flags import runs_ray_job
from ray_memory_exporter.run.elsewhere import Elsewhere
from ray_memory_exporter.run.live_nodes import cluster_status
from ray_memory_exporter.run.messages import NOT_JUDGED, STILL_GROWING, Carrying, Ended, Staying
from ray_memory_exporter.run.node_update import IncidentNote, Journal
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.run.report_text import closing_lines
from ray_memory_exporter.run.terminal import Terminal
from ray_memory_exporter.run.watcher_start import Launch
from ray_memory_exporter.run.whole_job import HERE, WholeJob
from ray_memory_exporter.settings import log_level

_TICK_SECONDS = 1.0
_DYING_SECONDS = 8.0  # A driver takes a few seconds to end after its worker's death.
_SAVE_SECONDS = 60.0  # at most, so that a report is left if Slurm or the kernel kills everything
_LAST_SWEEP_SECONDS = 3.0
_CUT_OFF_SECONDS = 30.0  # A dashboard that is silent for less may only be busy.
_GATE_STATUSES = {"passed": 0, "growing": STILL_GROWING, "too_short": NOT_JUDGED}


class Watcher:
    """Watches a job that `launch` has started, until it ends."""

    def __init__(self, launch: Launch) -> None:
        args, program = launch.args, launch.job.program
        self._launch, self._max_growth = launch, args.max_growth
        self._terminal = Terminal()
        launch.cleanup.callback(self._terminal.drain)
        _log_to(self._terminal, args)
        self._app = App(launch.settings, port=launch.port, webhook=launch.webhook)
        empty = Report(VERSION, [], program=program, memory_limit_bytes=args.memory_limit)
        self._journal = Journal(self._app, replace(empty), launch.settings.file.buffers)
        self._job, self._news_lock = WholeJob(empty, self._app.incidents.save), threading.Lock()
        self._app.status.cluster = partial(cluster_status, self._job)
        self._journal.subscribe(self._take_news)
        self._job.notices.subscribe(self._terminal.show)
        if self._app.slack:
            self._job.notices.subscribe(self._app.slack.send)
        self._started, self._has_said_caveat, self._saved_at = launch.started, False, 0.0
        self._silent_head: IncidentNote | None = None
        self._carrier = Carrier(launch, self._job, self._on_following)
        self._elsewhere = Elsewhere(program, self._carrier)
        self._carrier.start()
        gc.freeze()
        gc.enable()

    def run(self) -> int:
        """Returns the status of --max-growth."""
        self._app.start()
        command = self._wait_for_the_end()
        self._app.monitor.sweep_now(_LAST_SWEEP_SECONDS)
        ended, death = self._gather_the_end(command)
        death = death or self._verdict_on_head(0)
        self._app.status.exit_status = ended.status
        self._app.stop()
        self._journal.tally.add_kernels_record(ended.largest_resident)
        report = self._report(ended, death)
        lines = closing_lines(report)
        if self._max_growth is not None and command.status == 0 and not report.gate:
            lines.append("--max-growth cannot judge a job that has not succeeded.")
        self._close(report, lines, death)
        return _GATE_STATUSES[report.gate.outcome] if report.gate else self._without_a_gate()

    def _close(self, report: Report, lines: list[str], verdict: IncidentNote | None) -> None:
        """Saves the report. Then says `lines`, the deaths that were held back, and the verdict."""
        page, *saved = self._launch.saver.save(report)
        self._terminal.say(*lines, *([] if verdict else [page]), *saved)
        self._terminal.show_deaths(but=verdict.path if verdict else None)
        if verdict:
            incident = f"Incident: {self._app.incidents.place_of(verdict.path)}"
            self._terminal.say(*filter(None, verdict.text.splitlines()), page, incident)

    def _verdict_on_head(self, patience: float) -> IncidentNote | None:
        """Returns the verdict on the head, for as long as its dashboard does not answer."""
        if not self._carrier.is_cut_off(0):
            self._silent_head = None
        elif not self._silent_head and self._carrier.is_cut_off(patience):
            self._silent_head = self._job.silent_head(time.time())
        return self._silent_head

    def _without_a_gate(self) -> int:
        return 0 if self._max_growth is None else NOT_JUDGED

    def _on_following(self) -> None:
        self._launch.tell(Carrying())
        self._terminal.say(*self._cluster_caveats())

    def _cluster_caveats(self) -> list[str]:
        left = self._launch.local_flags if self._carrier.is_in_use else []
        return [f"{flag} holds on this machine alone, and not on other nodes." for flag in left]

    def _take_news(self) -> None:
        """Passes on what this machine's own exporter knows, as one of the job's nodes."""
        with self._news_lock:
            self._job.update(HERE, self._journal.news(), time.time())

    def _gather_the_end(self, ended: Ended) -> tuple[Ended, IncidentNote | None]:
        """Returns how the job ended on all its nodes, and what killed it, if anything did."""
        carrier, text = self._carrier, self._launch.last_output()
        has_failed = ended.status and not ended.was_asked
        # At once, since this machine judges by how recent a death is, and the nodes take a while.
        is_own = has_failed and not ((submitted := carrier.last_end()) and submitted.status)
        read = self._judge_here(ended, text) if is_own else None
        if running := carrier.collect(ended, text):
            self._follow_in_background(running)
        # Neither a script nor `ray job logs` need end when and as the submitted job does.
        is_reader = runs_ray_job(self._launch.args.job, "logs")
        if (submitted := carrier.last_end()) and (submitted.status or running or is_reader):
            status = submitted.status if running or not ended.status else ended.status
            ended = Ended(status, submitted.time)
            if is_reader:
                self._started = self._started._replace(time=submitted.started)
            if not submitted.status or submitted.was_stopped:
                return ended, None
            if death := self._first_death(ended, _reader(submitted.output)):
                return ended, death
            read = self._judge_here(ended, submitted.output)  # No node may have been watched.
        elif running:
            return Ended(None, time.time()), None
        return ended, self._first_death(ended, read) if read else None

    def _first_death(self, ended: Ended, read: OutputReader) -> IncidentNote | None:
        assert ended.status
        return self._job.first_death(ended.status, read, ended.time)

    def _judge_here(self, ended: Ended, text: bytes) -> OutputReader:
        """Has this machine's recorder say what ended the job. Returns a reader of its output."""
        assert ended.status
        read = _reader(text)
        self._journal.update(self._app.recorder.finish(ended.status, self._started.pid, read))
        self._take_news()
        return read

    def _follow_in_background(self, running: list[str]) -> None:
        """Lets `run` end, and follows submitted jobs from the background until they have."""
        death = self._verdict_on_head(0)
        staying = (
            f"The watcher goes on in the background (pid {os.getpid()}), and completes the report"
            " when the job ends."
        )
        self._close(self._report(Ended(None, time.time()), death), [*running, staying], death)
        self._terminal.drain()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A pipe's reader must see it close.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        self._launch.saver.is_orphan = True
        self._launch.tell(Staying(self._without_a_gate()))
        while not self._carrier.is_done():
            time.sleep(_TICK_SECONDS)
            self._tick()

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
        self._job.tick(now)
        self._terminal.show_deaths(until=now - _DYING_SECONDS)
        if moment := self._app.monitor.latest:
            self._elsewhere.look(moment.snapshot, now - self._started.time)
        if not self._has_said_caveat and (text := self._elsewhere.caveat(now - self._started.time)):
            self._has_said_caveat = True
            self._terminal.say(text)
        death = self._verdict_on_head(_CUT_OFF_SECONDS)
        # Often at first, so that a job which is killed early has figures too.
        if now - self._saved_at > min(_SAVE_SECONDS, (now - self._started.time) / 2):
            self._saved_at = now
            self._launch.saver.save(self._report(Ended(None, now), death), is_last=False)

    def _report(self, ended: Ended, death: IncidentNote | None) -> Report:
        self._journal.update()
        self._take_news()
        report = self._job.report(self._started.time, ended.time, ended.status)
        report.caveats[:0] = self._cluster_caveats()
        self._elsewhere.amend(report)
        if self._app.slack and (undelivered := self._app.slack.undelivered()):
            report.caveats.append(
                f"{undelivered}. `ray-memory-exporter report` shows what was said."
            )
        if death:
            report.verdict = death.line
            report.incident = self._app.incidents.place_of(death.path)
        if self._max_growth is not None and ended.status == 0:
            report.gate = report.judge(self._max_growth)
        return report


def _reader(output: bytes) -> OutputReader:
    from ray_memory_exporter.explain.from_log import read_output  # slow to import

    return partial(read_output, output)


def _log_to(terminal: Terminal, args: argparse.Namespace) -> None:
    """Sends the log to the terminal, by default without what notices and the report will say."""
    logging.basicConfig(level=log_level(args, "warn"), format="%(message)s", handlers=[terminal])
    if not hasattr(args, "log.level"):
        logging.getLogger("ray_memory_exporter.monitor").setLevel(logging.ERROR)
        recorder.log.disabled = True
        slack = logging.getLogger("ray_memory_exporter.views.slack")
        slack.addFilter(lambda record: record.funcName != "stop")  # The report says it.
