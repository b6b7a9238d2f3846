"""The watcher's first steps. The job waits for these alone, and starts while the rest is imported.

Importing the exporter takes half a second. So the flags are checked here, and what would be gone by
then is noted here beforehand.
"""

import argparse
import contextlib
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from dataclasses import replace
from multiprocessing import parent_process
from pathlib import Path
from typing import IO, Any, NoReturn

from ray_memory_exporter.agent.triggers import CARRIER_VARIABLE, NO_AGENT_VARIABLE
from ray_memory_exporter.model.collect_settings import WatchedJob
from ray_memory_exporter.ray.programs import describe
from ray_memory_exporter.run import registry
from ray_memory_exporter.run.cluster.flags import local_flags, runs_ray_job
from ray_memory_exporter.run.descriptors import release_inherited
from ray_memory_exporter.run.job_output import output_files
from ray_memory_exporter.run.messages import (
    NOT_JUDGED,
    Carrying,
    Ended,
    Ready,
    Started,
    Staying,
    say,
)
from ray_memory_exporter.run.report import LEAST_UNSEEN_PEAK, VERSION, NodeReport, Report
from ray_memory_exporter.run.saving import ReportSaver
from ray_memory_exporter.settings import ANY_LOCAL_PORT, Settings, read_settings
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.sources.system import host_name
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.views.web.port import Port
from ray_memory_exporter.why.agent_client import BOOT_FOLDER, agent_environment

_BOOT_VARIABLE = "RAY_MEMORY_EXPORTER_BOOT"  # for ray_memory_exporter.pth
_POLL_SECONDS = 0.01
_SWITCH_SECONDS = 1e-4  # Else the thread that imports keeps Python for 5 ms after each system call.
_OUTPUT_BYTES = 256 << 10
_OUTSIDE_LINUX = (
    "Outside Linux, `why` cannot look into the job, its own output is not followed, and a peak"
    " between two readings is missed."
)


def watch(channel: Any, args: argparse.Namespace, helpers: tuple[int, ...]) -> NoReturn:
    """Is the watcher's `main`. It ends by os._exit, as a thread may be stuck in a driver."""
    status = 1
    try:
        with contextlib.ExitStack() as cleanup:
            status = _watch(Launch(channel, args, helpers, cleanup))
    except UserError as error:
        channel.send(error)
    except (EOFError, ConnectionError):
        status = 0  # The job never started.
    except Exception:
        say("The watcher failed:", *traceback.format_exc().splitlines())
    finally:
        os._exit(status)


def _watch(launch: "Launch") -> int:
    """Returns the status of --max-growth."""
    launch.start_job()
    _import_while_the_job_runs(launch)
    if launch.ended and launch.left_nothing_to_judge(launch.ended):
        return launch.report_briefly(launch.ended)
    from ray_memory_exporter.run.watcher import Watcher

    return Watcher(launch).run()


def _import_while_the_job_runs(launch: "Launch") -> None:
    """Returns when the exporter has been imported, or the job has ended."""
    importlib.import_module("ray_memory_exporter.run.page_files")  # Any end needs it.
    name = "ray_memory_exporter.run.watcher"
    thread = threading.Thread(target=importlib.import_module, args=(name,), daemon=True)
    with contextlib.suppress(EOFError, OSError):  # The supervisor was killed.
        if not launch.wait(0):
            thread.start()
        while thread.is_alive() and not launch.wait(_POLL_SECONDS):
            pass


def _check_guard(settings: Settings) -> None:
    if guard := settings.guard:
        from ray_memory_exporter.guard import hook, signals

        if guard.restart or guard.caps:
            signals.check_support(settings.procfs)
        if guard.hook:
            hook.Hook(guard.hook, guard.hook_timeout_seconds)


class Launch:
    """What is set up before the job starts, and the watcher's line to the supervisor.

    Building it raises `UserError` for any flag or file that the exporter would refuse.
    """

    started: Started
    folder: Path  # this run's own, if it has a `carrier_socket`

    def __init__(
        self,
        channel: Any,
        args: argparse.Namespace,
        helpers: tuple[int, ...],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._channel, self.args, self.cleanup = channel, args, cleanup
        self.ended: Ended | None = None
        self.carrier_socket: socket.socket | None = None  # where agent/carry.py asks
        self.saver = ReportSaver(args.report)
        self._outputs = output_files()
        # The agent leaves a fatal exception here, since a terminal or a pipe cannot be read back.
        self._traceback: IO[bytes] | None = None
        supervisor = parent_process()
        assert supervisor and supervisor.pid
        settings = read_settings(args, ANY_LOCAL_PORT)
        self.job = WatchedJob(
            describe(os.path.basename(args.job[0]), args.job, {}).program,
            supervisor.pid,
            (*helpers, os.getpid()),
            args.memory_limit,
            {each.path: each.start for each in self._outputs if os.path.exists(each.path)},
            Procfs(settings.procfs).kernel_kills(),
        )
        self.settings = replace(settings, job=self.job)
        self.local_flags = local_flags(args, settings)
        _check_guard(settings)
        self.port = Port(settings.listen_address, settings.web_config_file)
        self.webhook = None
        if settings.slack_webhook_file is not None:
            from ray_memory_exporter.views.slack import Webhook

            self.webhook = Webhook(settings.slack_webhook_file)

    def start_job(self) -> None:
        """Has the supervisor start the job."""
        url = self.port.local_url
        environment = {"RAY_MEMORY_EXPORTER_URL": url}
        if sys.platform != "linux":
            say(_OUTSIDE_LINUX)
        # The agent's folder also holds what sends the watchers along with a submitted job.
        submits = runs_ray_job(self.args.job, "submit") or runs_ray_job(self.args.job, "logs")
        has_agent = self.args.agent and sys.platform == "linux"
        if is_hooked := has_agent or (submits and sys.platform != "win32"):
            environment |= agent_environment(os.environ) | {_BOOT_VARIABLE: BOOT_FOLDER}
            environment |= {} if self.args.agent else {NO_AGENT_VARIABLE: "1"}
        try:
            self.folder = self.cleanup.enter_context(registry.listed(url, self.job.program))
            self._traceback = self.cleanup.enter_context((self.folder / "traceback").open("w+b"))
            environment["RAY_MEMORY_EXPORTER_LAST_WORDS"] = self._traceback.name
            if is_hooked:
                environment[CARRIER_VARIABLE] = path = str(self.folder / "carrier.sock")
                self.carrier_socket = socket.create_server(path, family=socket.AF_UNIX)
            if self.port.config and sys.platform != "win32":
                self.port.admit_owner_at(str(self.folder / registry.OWNERS_SOCKET))
        except OSError as error:
            say(f"`why` will not find this run: {error.filename}: {error.strerror}")
        self._channel.send(Ready(environment, url))
        self.started = self._channel.recv()
        release_inherited()

    def wait(self, seconds: float) -> Ended | None:
        """Returns the job's end, once it is known. Raises EOFError if the supervisor is gone."""
        if not self.ended and self._channel.poll(seconds):
            self.ended = self._channel.recv()
        return self.ended

    def tell(self, news: Carrying | Staying) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(news)
            os.kill(self.job.supervisor, signal.SIGCHLD)

    def last_output(self) -> bytes:
        tails = [each.tail(_OUTPUT_BYTES) for each in self._outputs]
        fatal = b""
        if self._traceback:
            self._traceback.seek(0)
            fatal = self._traceback.read(_OUTPUT_BYTES)
        return b"\n".join(tails if fatal in b"".join(tails) else [*tails, fatal])

    def left_nothing_to_judge(self, ended: Ended) -> bool:
        is_small = ended.largest_resident < LEAST_UNSEEN_PEAK
        return ended.status == 0 and is_small and not self.last_output().strip()

    def report_briefly(self, ended: Ended) -> int:
        """Reports a job that ended before any reading. Returns the status of --max-growth."""
        from ray_memory_exporter.run.report_text import closing_lines

        sys.setswitchinterval(_SWITCH_SECONDS)
        report = Report(VERSION, [], self.job.program, host_name(), self.started.time)
        report.ended, report.exit_status = ended.time, ended.status
        report.nodes = [NodeReport("", report.hostname, None)]
        report.memory_limit_bytes = self.job.memory_limit
        if self.args.max_growth is not None:
            report.gate = report.judge(self.args.max_growth)
        say(*closing_lines(report), *self.saver.save(report))
        return NOT_JUDGED if report.gate else 0
