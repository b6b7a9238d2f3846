"""What all the followed logs share: the matchers, a CPU budget and a count of bytes."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ray_memory_exporter.logs.catalogue import Source, builtin_signatures
from ray_memory_exporter.logs.matcher import Hit, Matcher
from ray_memory_exporter.logs.tailer import Scan, Tail
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.collect_settings import Pattern
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.support.budget import Budget
from ray_memory_exporter.support.clock import Clock
from ray_memory_exporter.support.helper_process import HelperEnded, HelperProcess

K = TypeVar("K")

_CPU_SHARE = 0.1  # of one core
_MAX_BURST = 0.25  # CPU-seconds
_TURN_BYTES = 256 << 10  # so that one flooded file cannot starve the others


class Job(NamedTuple):
    folder: Folder
    tail: Tail
    source: Source
    final: bool = False
    stands_in_for: tuple[Source, ...] = ()  # other logs, whose messages count in this one


def lag_of(jobs: Mapping[K, Job]) -> int:
    """Bytes that wait in the jobs which a read has left over."""
    return sum(job.tail.behind(job.folder) for job in jobs.values())


class Scanner:
    def __init__(self, patterns: Sequence[Pattern], clock: Clock) -> None:
        self._clock = clock
        self._patterns = tuple((each.event, each.regex) for each in patterns)  # plain, for marshal
        self._matchers: dict[tuple[Source, ...], Matcher] = {}
        self._helper = HelperProcess("ray_memory_exporter.logs.pattern_helper")
        self._helper_lock = threading.Lock()
        self._helper_seconds = 0.0
        self._budget = Budget(clock, _CPU_SHARE, most=_MAX_BURST, first=_MAX_BURST)
        self.bytes_read = 0
        self.problems: list[Blind] = []

    def read(self, jobs: dict[K, Job]) -> Iterator[tuple[K, list[Hit] | OSError]]:
        """Read files in turn while the budget lasts. What stays in `jobs` is still to be read."""
        spent = self._spent()
        # A raylet's logs get one turn whatever the budget, so that a kill is never kept waiting.
        urgent = [key for key, job in jobs.items() if job.source != "worker"]
        while urgent or (jobs and self._budget.is_left):
            key = urgent.pop() if urgent else next(iter(jobs))
            job = jobs.pop(key)
            hits: list[Hit] = []
            try:
                size = job.tail.read(job.folder, self._scan_for(job), hits, _TURN_BYTES, job.final)
            except OSError as error:
                yield key, hits  # Their lines will not be read again.
                yield key, error
                continue
            if job.tail.lag:
                jobs[key] = job
            self.bytes_read += size
            yield key, hits
            spent, before = self._spent(), spent
            self._budget.spend(spent - before)

    def _spent(self) -> float:
        return self._clock.thread_cpu() + self._helper_seconds

    def _scan_for(self, job: Job) -> Scan:
        if job.source == "worker" and self._patterns:
            return self._scan_in_helper
        return self._matcher(job.source, *job.stands_in_for).scan

    def _matcher(self, *sources: Source) -> Matcher:
        if sources not in self._matchers:
            self._matchers[sources] = Matcher(builtin_signatures(), *sources)
        return self._matchers[sources]

    def _scan_in_helper(self, block: bytes) -> list[Hit]:
        with self._helper_lock:
            if (hits := self._ask(self._patterns, block)) is not None:
                return hits
            for pattern in self._patterns:
                if self._ask((pattern,), block) is None:
                    self._switch_off(pattern)
            hits = self._ask(self._patterns, block)
            if hits is None:  # Slow only together.
                for pattern in self._patterns:
                    self._switch_off(pattern)
            return self._matcher("worker").scan(block) if hits is None else hits

    def _ask(self, patterns: Sequence[tuple[str, str]], block: bytes) -> list[Hit] | None:
        try:
            found, seconds = self._helper.ask((patterns, block))
        except HelperEnded:
            return None
        self._helper_seconds += seconds
        return [Hit(event, count, b"", values) for event, count, values in found]

    def _switch_off(self, pattern: tuple[str, str]) -> None:
        self._patterns = tuple(each for each in self._patterns if each != pattern)
        self.problems.append(Blind("pattern_too_slow", repr(pattern[1])))
