"""The schedule of one capture."""

import math
from collections.abc import Callable

from ray_memory_exporter.model.readings import ProcessKey
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock
from ray_memory_exporter.why.agent_client import AgentClient, AgentError, NotLoaded
from ray_memory_exporter.why.busy_lines import sample_busy_lines
from ray_memory_exporter.why.finding import NoAgentReason
from ray_memory_exporter.why.outside import OutsideWatch
from ray_memory_exporter.why.recording import (
    Answer,
    InsideRecording,
    Recording,
    as_stack,
)

_ANSWER_SECONDS = 60.0  # A survey on a busy machine, or a collection, can take this long.
_GREETING_SECONDS = 15.0
_TURN_SECONDS = 120.0
_MEASURES, _WALKS = 200, 16  # in one capture
_LONGEST_SILENCE = 5.0  # The agent ends a look whose asker says nothing for long.
_REST_PER_WALK = 1.5  # times as long as the walk took, in which the job has the process to itself
_LEAST_TRACED = 0.4  # of the time, however long the second survey takes
_LEAST_WALKS = 4  # in each half
# An automatic capture keeps to its time instead.
_SURVEY_SHARE, _SHORT_SURVEY_SHARE, _SHORT = 0.2, 0.12, 10.0  # of that time, for each survey
_REST_PER_AUTOMATIC_WALK = 0.5  # The agent rests within these too.
_GRACE_SECONDS = 0.7  # for an answer that is due at its end
_SET_BY_RUN = "RAY_MEMORY_EXPORTER_URL"


class Abandoned(Exception):
    """The capture was given up, and left the process as it was."""


class Displaced(Abandoned):
    """Someone else wants to look into the process."""


class CaptureRecorder:
    """`on_tick` is given the share that is done, many times a second. It may raise `Abandoned`.

    An `is_automatic` capture needs the agent, gives way to any other, and slows the job less. It
    ends after `seconds` in all, with what it has seen by then.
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
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._key, self._seconds, self._procfs, self._on_tick = key, seconds, procfs, on_tick
        self._collect, self._is_automatic, self._clock = collect, is_automatic, clock
        self._began = self._clock.monotonic()
        self._deadline = self._survey_seconds = math.inf

    def record(self) -> Recording:
        self._began, greeting = self._clock.monotonic(), _GREETING_SECONDS
        if self._is_automatic:
            share = _SURVEY_SHARE if self._seconds > _SHORT else _SHORT_SURVEY_SHARE
            self._deadline, self._survey_seconds = (
                self._began + self._seconds,
                share * self._seconds,
            )
            greeting = min(greeting, self._seconds)
        try:
            with AgentClient(self._key[0], greeting, self._procfs) as agent:
                return self._record_with(agent, InsideRecording(can_walk=self._begin(agent)))
        except AgentError as problem:
            if self._is_automatic:
                raise
            return self._record_without_agent(problem)

    def _ask(self, agent: AgentClient, request: str, seconds: float = math.inf) -> Answer:
        left = max(0, self._deadline - self._clock.monotonic())
        agent.set_timeout(min(_ANSWER_SECONDS, left + _GRACE_SECONDS))
        return agent.ask(request, min(seconds, left) if self._is_automatic else None)

    def _elapsed(self) -> float:
        return self._clock.monotonic() - self._began

    def _watch_outside(self) -> OutsideWatch:
        self._began = self._clock.monotonic()
        self._seconds = max(0.1, min(self._seconds, self._deadline - self._began))
        return OutsideWatch(self._key, self._procfs, self._seconds, self._elapsed)

    def _begin(self, agent: AgentClient) -> bool:
        """Waits for its turn. Returns whether the agent can look for holders."""
        while (answer := self._ask(agent, "begin"))["is_busy"]:
            if self._is_automatic:
                raise Displaced
            if self._elapsed() > _TURN_SECONDS:
                raise AgentError("is busy with another capture")
            self._on_tick(0)
            self._clock.sleep(0.2)
        return bool(answer.get("can_walk", True))

    def _record_without_agent(self, problem: AgentError) -> Recording:
        is_absent = isinstance(problem, NotLoaded)
        reason = _why_not_loaded(self._key[0], self._procfs) if is_absent else "no_answer"
        with (
            sample_busy_lines(self._key[0], self._seconds) as lines,
            self._watch_outside() as watch,
        ):
            self._wait_out(watch)
        watch.recording.busy_lines = lines
        return Recording(self._elapsed(), watch.recording, None, str(problem), reason)

    def _wait_out(self, watch: OutsideWatch) -> None:
        while self._elapsed() < self._seconds and not watch.recording.has_ended:
            self._on_tick(self._elapsed() / self._seconds)
            self._clock.sleep(0.1)

    def _record_with(self, agent: AgentClient, inside: InsideRecording) -> Recording:
        problem = ""
        # The first survey comes before the watch, so that the agent's own memory is no growth.
        self._ask(agent, "survey", self._survey_seconds)
        self._ask(agent, "walk")
        with self._watch_outside() as watch:
            try:
                self._follow_both_halves(agent, inside)
                watch.stop()
                seconds = self._elapsed()
                if self._collect:
                    agent.ask("stop_tracing")
                    inside.relief = agent.relieve()
                    inside.after_relief = agent.ask("measure")
            except AgentError as error:  # What was seen until then still counts.
                problem = str(error)
                self._wait_out(watch)
                seconds = self._elapsed()
        return Recording(seconds, watch.recording, inside, problem)

    def _follow_both_halves(self, agent: AgentClient, inside: InsideRecording) -> None:
        survey_seconds = self._survey_seconds if self._is_automatic else 0
        self._follow(agent, inside, (self._seconds - survey_seconds) / 2, is_traced=False)
        inside.quiet_until = self._elapsed()
        inside.library_gains = self._ask(agent, "survey", self._survey_seconds).get("grown", {})
        inside.is_traced_by_job = not self._ask(agent, "trace").get("is_ours", True)
        least = 0 if self._is_automatic else self._elapsed() + _LEAST_TRACED * self._seconds
        self._follow(agent, inside, max(self._seconds, least), is_traced=True)

    def _follow(
        self, agent: AgentClient, inside: InsideRecording, until: float, is_traced: bool
    ) -> None:
        walks, walk_at = 0, 0.0
        least_walks = 0 if self._is_automatic else _LEAST_WALKS
        while (now := self._elapsed()) < until or walks < least_walks:
            self._on_tick(min(1.0, now / self._seconds))
            answer = self._ask(agent, "measure")
            if answer.get("is_late"):
                return
            if answer.pop("is_wanted") and self._is_automatic:
                raise Displaced
            inside.measures.append((self._elapsed(), answer))
            if now >= walk_at:
                self._walk(agent, inside, is_traced)
                walks, took = walks + 1, self._elapsed() - now
                # Walks in step with the job's cycle would see that cycle as a slow climb.
                gap = self._seconds / _WALKS * self._clock.jitter(0.6, 1.4)
                rest = _REST_PER_AUTOMATIC_WALK if self._is_automatic else _REST_PER_WALK
                walk_at = now + max(gap, (1 + rest) * took)
            self._clock.sleep(min(self._seconds / _MEASURES, _LONGEST_SILENCE))

    def _walk(self, agent: AgentClient, inside: InsideRecording, is_traced: bool) -> None:
        began = self._elapsed()
        if (holders := self._ask(agent, "walk").get("holders")) is not None:
            inside.walks.append((began, holders))
        if is_traced and (sites := self._ask(agent, "sites").get("sites")) is not None:
            inside.sites.append((self._elapsed(), {as_stack(s): size for s, size in sites}))
        # After each walk, since the process may not live to the end.
        for name, lines in self._ask(agent, "stores").get("lines", {}).items():
            inside.stores[name] = as_stack(lines)


def _why_not_loaded(pid: int, procfs: str) -> NoAgentReason:
    """Returns why a process has no agent, as its environment shows."""
    try:
        variables = Procfs(procfs).environment(pid, ("PYTHONPATH", _SET_BY_RUN))
    except OSError:
        return "not_installed"
    if "ray_memory_exporter/agent/boot" in variables.get("PYTHONPATH", ""):
        return "not_started"
    return "left_out" if _SET_BY_RUN in variables else "not_installed"
