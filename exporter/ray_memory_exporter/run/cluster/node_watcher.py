"""Watches the job on one node. It opens no port: its courier is at both ends of its pipes.

It reads JSON lines, and writes a line for each update and an empty one after the last.
"""

import base64
import json
import logging
import os
import pickle
import queue
import shutil
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from typing import Any

from ray_memory_exporter.agent.plan import Plan, ThisNode
from ray_memory_exporter.app import App
from ray_memory_exporter.deaths.recorder import Recorded
from ray_memory_exporter.run.node_update import Journal, NodeUpdate, encode
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.support.process_title import set_title

_TICK_SECONDS = 0.5
_LEAST_SECONDS, _SECONDS_PER_NODE = 5.0, 0.3  # between updates, so that one reader can keep up
_REST = 100  # times as long as an update took to make
_LAST_SWEEP_SECONDS = 3.0


class NodeWatcher:
    def __init__(self, plan: Plan, here: ThisNode) -> None:
        self._folder = plan.folder(here.session)
        self._ray_jobs: set[tuple[str, str]] = set()
        self._session = os.path.basename(here.session)
        self._look_for_ray_jobs()
        settings: Settings = pickle.loads(base64.b64decode(plan.settings))
        assert settings.job
        job = replace(
            settings.job,
            program=plan.program,
            supervisor=here.job_supervisor,
            output_files={here.job_log: 0} if here.job_log else {},
            ray_jobs=self._ray_jobs,
        )
        self._app = App(replace(settings, job=job, incidents_directory=self._folder), serves=False)
        report = Report(VERSION, [], program=job.program, memory_limit_bytes=job.memory_limit)
        self._journal = Journal(self._app, report, settings.file.buffers)
        self._messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._has_news = False

    def run(self) -> None:
        self._journal.subscribe(lambda: setattr(self, "_has_news", True))
        threading.Thread(target=self._listen, daemon=True).start()
        self._app.start()
        self._app.monitor.sweep_now(_LAST_SWEEP_SECONDS)
        end = self._follow_the_job()
        self._look_for_ray_jobs()
        self._app.monitor.sweep_now(_LAST_SWEEP_SECONDS)
        death = self._death(end)
        self._app.stop()
        _send(self._journal.update(death))
        print(flush=True)

    def _listen(self) -> None:
        for line in sys.stdin:
            self._messages.put(json.loads(line))
        # Without a courier, nobody would hear of anything, or clear up.
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(1)

    def _follow_the_job(self) -> dict[str, Any]:
        """Returns the job's end, as the lead courier tells it."""
        due, nodes = 0.0, 1
        while True:
            self._look_for_ray_jobs()
            has_news, self._has_news = self._has_news, False
            if time.monotonic() >= due:
                began = time.thread_time()
                _send(self._journal.update())
                rest = _REST * (time.thread_time() - began)
                due = time.monotonic() + max(_LEAST_SECONDS, _SECONDS_PER_NODE * nodes, rest)
            elif has_news:
                _send(self._journal.news())
            try:
                message = self._messages.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if "end" in message:
                return dict(message["end"])
            nodes = message["nodes"]

    def _look_for_ray_jobs(self) -> None:
        names = (each for each in os.listdir(self._folder) if each.startswith("job-"))
        self._ray_jobs.update((self._session, each.removeprefix("job-")) for each in names)

    def _death(self, end: dict[str, Any]) -> Recorded | None:
        if not end["status"] or end["was_asked"]:
            return None
        from ray_memory_exporter.explain.from_log import read_output  # slow to import

        read = partial(read_output, end["output"].encode(errors="replace"))
        return self._app.recorder.finish(end["status"], 0, read)


def _send(update: NodeUpdate) -> None:
    print(encode(update), flush=True)


def main() -> None:
    set_title("node-watcher")
    logging.disable()  # All that matters is in the updates, and the log would grow without bound.
    start = json.loads(sys.stdin.readline())
    plan, here = Plan.decode(start["plan"]), ThisNode(*start["here"])
    voice = None
    if here.job_log:
        from ray_memory_exporter.run.cluster.job_log import speak_in_the_log

        voice = threading.Thread(target=speak_in_the_log, args=(plan, here), daemon=True)
        voice.start()
    NodeWatcher(plan, here).run()
    if voice:
        voice.join()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    os._exit(0)  # An ordinary exit could wait for ever for a thread that is stuck in a driver.
