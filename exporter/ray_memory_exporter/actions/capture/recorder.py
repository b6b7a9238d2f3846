"""The schedule of one capture."""

import random
import time
from collections.abc import Callable

from ray_memory_exporter.actions.agent_client import AgentClient, AgentError
from ray_memory_exporter.actions.capture.busy_lines import sample_busy_lines
from ray_memory_exporter.actions.capture.outside import OutsideWatch
from ray_memory_exporter.actions.capture.recording import InsideRecording, Recording, as_stack
from ray_memory_exporter.readings import ProcessKey

_ANSWER_SECONDS = 60.0  # A survey on a busy machine, or a collection, can take this long.
_GREETING_SECONDS = 15.0
_TURN_SECONDS = 120.0
_MEASURES, _WALKS = 200, 16  # in one capture
_LONGEST_SILENCE = 5.0  # The agent ends a look whose asker says nothing for long.
_REST_PER_WALK = 1.5  # times as long as the walk took, in which the job has the process to itself
_LEAST_TRACED = 0.4  # of the time, however long the second survey takes
_LEAST_WALKS = 4  # in each half


class Abandoned(Exception):
    """The capture was given up, and left the process as it was."""


class Displaced(Abandoned):
    """Someone else wants to look into the process."""


class CaptureRecorder:
    """`on_tick` is given the share that is done, many times a second. It may raise `Abandoned`.

    An `is_automatic` capture needs the agent, and gives way to any other.
    """

    def __init__(
        self,
        key: ProcessKey,
        seconds: float,
        procfs: str,
        on_tick: Callable[[float], None],
        *,
        collect: bool = False,
        is_automatic: bool = False,
    ) -> None:
        self._key, self._seconds, self._procfs, self._on_tick = key, seconds, procfs, on_tick
        self._collect, self._is_automatic = collect, is_automatic
        self._began = time.monotonic()

    def record(self) -> Recording:
        try:
            with AgentClient(self._key[0], _GREETING_SECONDS, self._procfs) as agent:
                agent.set_timeout(_ANSWER_SECONDS)
                self._wait_for_turn(agent)
                return self._record_with(agent)
        except AgentError as problem:
            if self._is_automatic:
                raise
            return self._record_without_agent(str(problem))

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _watch_outside(self) -> OutsideWatch:
        self._began = time.monotonic()
        return OutsideWatch(self._key, self._procfs, self._seconds, self._elapsed)

    def _wait_for_turn(self, agent: AgentClient) -> None:
        while agent.ask("begin")["is_busy"]:
            if self._is_automatic:
                raise Displaced
            if self._elapsed() > _TURN_SECONDS:
                raise AgentError("is busy with another capture")
            self._on_tick(0)
            time.sleep(0.2)

    def _record_without_agent(self, problem: str) -> Recording:
        with (
            sample_busy_lines(self._key[0], self._seconds) as lines,
            self._watch_outside() as watch,
        ):
            self._wait_out(watch)
        watch.recording.busy_lines = lines
        return Recording(self._elapsed(), watch.recording, agent_problem=problem)

    def _wait_out(self, watch: OutsideWatch) -> None:
        while self._elapsed() < self._seconds and not watch.recording.has_ended:
            self._on_tick(self._elapsed() / self._seconds)
            time.sleep(0.1)

    def _record_with(self, agent: AgentClient) -> Recording:
        inside, problem = InsideRecording(), ""
        # The first survey comes before the watch, so that the agent's own memory is no growth.
        agent.ask("survey")
        agent.ask("walk")
        seconds = self._seconds
        with self._watch_outside() as watch:
            try:
                self._follow(agent, inside, seconds / 2, is_traced=False)
                inside.quiet_until = self._elapsed()
                inside.library_gains = agent.ask("survey")["grown"]
                inside.is_traced_by_job = not agent.ask("trace")["is_ours"]
                until = max(seconds, self._elapsed() + _LEAST_TRACED * seconds)
                self._follow(agent, inside, until, is_traced=True)
                watch.stop()
                seconds = self._elapsed()
                self._finish(agent, inside)
            except AgentError as error:  # What was seen until then still counts.
                problem = str(error)
                self._wait_out(watch)
                seconds = self._elapsed()
        return Recording(seconds, watch.recording, inside, problem)

    def _follow(
        self, agent: AgentClient, inside: InsideRecording, until: float, is_traced: bool
    ) -> None:
        walks, walk_at = 0, 0.0
        while (now := self._elapsed()) < until or walks < _LEAST_WALKS:
            self._on_tick(min(1.0, now / self._seconds))
            answer = agent.ask("measure")
            if answer.pop("is_wanted") and self._is_automatic:
                raise Displaced
            inside.measures.append((self._elapsed(), answer))
            if now >= walk_at:
                self._walk(agent, inside, is_traced)
                walks, took = walks + 1, self._elapsed() - now
                # Walks in step with the job's cycle would see that cycle as a slow climb.
                gap = self._seconds / _WALKS * random.uniform(0.6, 1.4)
                walk_at = now + max(gap, (1 + _REST_PER_WALK) * took)
            time.sleep(min(self._seconds / _MEASURES, _LONGEST_SILENCE))

    def _walk(self, agent: AgentClient, inside: InsideRecording, is_traced: bool) -> None:
        inside.walks.append((self._elapsed(), agent.ask("walk")["holders"]))
        if is_traced and (sites := agent.ask("sites").get("sites")) is not None:
            inside.sites.append((self._elapsed(), {as_stack(s): size for s, size in sites}))

    def _finish(self, agent: AgentClient, inside: InsideRecording) -> None:
        agent.ask("stop_tracing")
        stores = agent.ask("stores")["lines"]
        inside.stores = {name: as_stack(lines) for name, lines in stores.items()}
        if self._collect:
            inside.relief = agent.relieve()
            inside.after_relief = agent.ask("measure")
