"""In `run`'s watcher: answers agent/carry.py, and follows each job that it was told of."""

import base64
import functools
import json
import logging
import os
import pickle
import re
import secrets
import shlex
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray_memory_exporter.agent.plan import Plan, place
from ray_memory_exporter.ray.programs import describe
from ray_memory_exporter.run.cluster import parcel
from ray_memory_exporter.run.cluster.dashboard import Dashboard
from ray_memory_exporter.run.cluster.flags import runs_ray_job
from ray_memory_exporter.run.cluster.followers import (
    COLLECT_SECONDS,
    Follower,
    JobEnd,
    JoinedFollower,
    SubmittedFollower,
)
from ray_memory_exporter.run.cluster.lead import OUTPUT_BYTES
from ray_memory_exporter.run.messages import Ended
from ray_memory_exporter.run.watcher_start import Launch
from ray_memory_exporter.run.whole_job import WholeJob
from ray_memory_exporter.settings import Settings

log = logging.getLogger(__name__)

_MOST_SETTINGS_BYTES = 48 << 10  # Ray passes an environment on in one argument, of at most 128 KiB.
_Answer = tuple[dict[str, Any], bytes]


class Carrier:
    """Hands out plans, and follows their jobs. It calls `on_start` when it follows the first."""

    def __init__(self, launch: Launch, job: WholeJob, on_start: Callable[[], None]) -> None:
        self._launch, self._args, self._job, self._on_start = launch, launch.args, job, on_start
        self.askers: set[int] = set()  # the pids of the job's processes that have asked anything
        self._lock = threading.Lock()
        self._planned: set[str] = set()
        self._sessions: dict[str, tuple[Plan, str]] = {}  # with its outbox, by Ray's session
        self._joined: list[JoinedFollower] = []
        self._submitted: dict[str, SubmittedFollower] = {}  # by the plan's id
        self._unseen: dict[str, None] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._joined or self._submitted)

    def unseen(self) -> list[str]:
        """Returns a sentence for each reason why workers on unknown nodes are not watched."""
        reasons = [*self._unseen]
        for each in self._followers():
            reasons += filter(None, (each.unseen, *each.reader.unseen))
        is_partly = any(each.reader.index for each in self._followers())
        whose = "Some of the job's" if is_partly else "The job's"
        return [f"{whose} workers are not watched: {why}." for why in dict.fromkeys(reasons)]

    def collect(self, ended: Ended, output: bytes) -> list[str]:
        """Waits for the nodes' last reports. Returns what to say of jobs that may still run."""
        # The output goes to every node, which needs it only to explain a failure.
        has_failed = ended.status and not ended.was_asked
        text = output[-OUTPUT_BYTES:].decode(errors="replace") if has_failed else ""
        end = {"status": ended.status, "was_asked": ended.was_asked, "output": text}
        awaited: list[Follower] = [*self._joined]
        for joined in self._joined:
            joined.announce_the_end(end)
        running: list[str] = []
        deadline = time.monotonic() + COLLECT_SECONDS
        for each in list(self._submitted.values()):
            name = each.dashboard.submission
            logs = "ray", "job", "logs", "--follow", "--address", each.dashboard.url, name
            how = f"To follow it: ray-memory-exporter run -- {shlex.join(logs)}"
            try:
                if not each.has_ended() and not ended.was_asked:
                    each.wait_for_a_sign_of_life(deadline)
                if each.has_ended():
                    awaited.append(each)
                else:
                    running += f"Job {name} is still running.", how
            except OSError:
                running += f"Ray's dashboard does not answer. Job {name} may still be running.", how
        deadline = time.monotonic() + COLLECT_SECONDS
        for follower in awaited:
            if not follower.done.wait(deadline - time.monotonic()):
                follower.unseen = "their last reports did not come in time"
        return running

    def is_done(self) -> bool:
        return all(each.done.is_set() for each in self._followers())

    def is_cut_off(self, seconds: float) -> bool:
        """Whether a submitted job's dashboard has not answered for that long."""
        since = time.monotonic() - seconds
        return any(each.cut_off_at <= since for each in list(self._submitted.values()))

    def last_end(self) -> JobEnd | None:
        """Returns the end of the job that was submitted last."""
        return next((each.end for each in reversed(list(self._submitted.values()))), None)

    def _followers(self) -> list[Follower]:
        return [*self._joined, *list(self._submitted.values())]

    def start(self) -> None:
        def accept(listener: socket.socket) -> None:
            while True:
                line, _ = listener.accept()
                threading.Thread(target=self._converse, args=(line,), daemon=True).start()

        if listener := self._launch.carrier_socket:
            threading.Thread(target=accept, args=(listener,), name="carrier", daemon=True).start()

    def _converse(self, line: socket.socket) -> None:
        try:
            with line, line.makefile("rb") as lines:
                answer, content = self._answer(**json.loads(lines.readline()))
                line.sendall(json.dumps(answer).encode() + b"\n" + content)
        except Exception as error:
            log.debug("A request of the job failed", exc_info=True)
            self._unseen[f"the watchers could not be sent ({type(error).__name__})"] = None

    def _answer(self, request: str, pid: int, raylet: str | None, **facts: Any) -> _Answer:
        self.askers.add(pid)
        if raylet != os.environ.get("RAY_RAYLET_PID"):
            return {}, b""  # It runs within a Ray that the job started, which is watched whole.
        if request == "collect":
            for each in list(self._submitted.values()):
                if each.dashboard.submission == facts["submission"] and each.has_ended():
                    each.done.wait(COLLECT_SECONDS)
            return {}, b""
        with self._lock:
            if request == "prepare":
                return self._prepare(**facts)
            if request == "follow":
                return self._follow(**facts), b""
            if request == "joined":
                plan, outbox = self._sessions[facts["session"]]
                self._joined.append(JoinedFollower(outbox, plan.id, self._job))
                self._start(self._joined[-1])
            else:
                self._unseen[facts["why"]] = None
            return {}, b""

    @functools.cached_property
    def _parcel(self) -> parcel.Parcel:
        return parcel.pack(parcel.pure_files(parcel.WATCHERS_LIBRARIES))

    def _prepare(self, submission: str = "", entrypoint: str = "", session: str = "") -> _Answer:
        if session in self._sessions:
            plan, outbox = self._sessions[session]
        else:
            settings = base64.b64encode(pickle.dumps(self._for_nodes(), 4)).decode()
            home = place(), self._launch.job.supervisor, os.getpid()
            program = program_of(entrypoint) if submission else self._launch.job.program
            facts = secrets.token_hex(6), program, self._parcel.uri, settings, self._args.agent
            plan, outbox = Plan(*facts, *home, submission, socket.gethostname()), ""
            if len(plan.encode()) > _MOST_SETTINGS_BYTES:
                self._unseen["--config.file is too large to be sent to the nodes"] = None
                return {}, b""
            self._planned.add(plan.id)
            if session:
                os.mkdir(outbox := str(self._launch.folder / plan.id))
                self._sessions[session] = plan, outbox
        return {"plan": plan.encode(), "outbox": outbox}, self._parcel.content

    def _follow(
        self, plan_id: str, submission: str, entrypoint: str, dashboard: dict[str, Any]
    ) -> dict[str, Any]:
        """Starts to follow a job of this run's, or any watched one under `ray job logs`."""
        if plan_id not in self._planned and not runs_ray_job(self._args.job, "logs"):
            return {}
        if plan_id not in self._submitted:
            self._job.program = program_of(entrypoint)
            way = Dashboard(dashboard, submission, plan_id)
            is_own = plan_id in self._planned
            self._submitted[plan_id] = SubmittedFollower(way, plan_id, self._job, is_own)
            self._start(self._submitted[plan_id])
        return {"is_followed": True}

    def _start(self, follower: Follower) -> None:
        if len(self._followers()) == 1:
            self._on_start()
        follower.start()

    def _for_nodes(self) -> Settings:
        """Returns the settings without what is secret, or is this machine's business alone."""
        own, job = self._launch.settings, self._launch.job
        return Settings(
            file=replace(own.file, guard=None),
            collectors=own.collectors,
            max_processes=own.max_processes,
            captures=getattr(self._args, "capture", self._args.agent),
            guard=own.guard and replace(own.guard, hook=""),
            job=replace(job, supervisor=0, helpers=(), output_files={}, kernel_kills=None),
        )


def program_of(entrypoint: str) -> str:
    """Returns the name of the program that a job's shell command runs, and nothing after it."""
    try:
        words = shlex.split(entrypoint)
    except ValueError:
        return "job"
    runs = (
        at
        for at, word in enumerate(words)
        if re.fullmatch(r"(.*/)?python[\d.]*|[^-= ][^= ]*\.py", word)
        and words[at - 1 : at] not in (["--python"], ["-p"])  # as in `uv run --python python3.12`
    )
    first = next((at for at, word in enumerate(words) if "=" not in word), len(words))
    command = words[next(runs, first) :] or ["job"]
    return describe(os.path.basename(command[0]), command, {}).program
