"""Writes what is said of a submitted job into its log, for whoever reads that instead of `run`."""

import contextlib
import json
import os
import time
from collections import deque
from functools import partial

from ray_memory_exporter.agent.plan import Plan, ThisNode
from ray_memory_exporter.notices.deaths import incident_line
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.cluster.lead import END
from ray_memory_exporter.run.cluster.outbox import OutboxReader, read_from
from ray_memory_exporter.run.messages import own_lines
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.run.report_text import closing_lines
from ray_memory_exporter.run.whole_job import WholeJob

_POLL_SECONDS = 0.3
# Ray quotes a failed job's last ten lines, which must be its own traceback and not our news of it.
_HOLD_SECONDS, _MOST_HELD = 8.0, 60.0


def speak_in_the_log(plan: Plan, here: ThisNode) -> None:
    """Returns when the job has ended, and its last lines are written."""

    def write(*lines: str) -> None:
        with contextlib.suppress(OSError), open(here.job_log, "a", errors="replace") as log:
            log.write(own_lines(lines))

    def show_waiting() -> None:
        while waiting:
            notice = waiting.popleft()[1]
            details = (each for each in notice.details if not each.startswith(incident_line("")))
            write(notice.text, *(f"  {each}" for each in details))  # Only `run` keeps incidents.

    waiting: deque[tuple[float, Notice]] = deque()
    job, started = WholeJob(Report(VERSION, [], plan.program), lambda name, _: name), time.time()
    job.notices.subscribe(lambda notice: waiting.append((time.monotonic(), notice)))
    read = read_from(here.outbox)
    reader = OutboxReader(read, plan.id, job)
    while not reader.is_complete and (os.path.isdir(here.outbox) or not reader.index):
        time.sleep(_POLL_SECONDS)
        reader.poll()
        job.tick(time.time())
        now = time.monotonic()
        if waiting and (now - waiting[-1][0] > _HOLD_SECONDS or now - waiting[0][0] > _MOST_HELD):
            show_waiting()
    show_waiting()
    if not (end := json.loads(read(END) or "{}")):
        return
    verdict: list[str] = []
    if end["status"] and not end["was_asked"]:
        from ray_memory_exporter.explain.from_log import read_output  # slow to import

        output = partial(read_output, end["output"].encode(errors="replace"))
        if death := job.first_death(end["status"], output, end["time"]):
            verdict = [line for line in death.text.splitlines() if line]
    write(*closing_lines(job.report(started, end["time"], end["status"])), *verdict)
