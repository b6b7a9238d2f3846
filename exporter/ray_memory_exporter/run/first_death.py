"""Picks the death that ended a job from those of all its nodes. The others are its echoes.

When one rank dies, the others time out in NCCL, callers get ActorDiedError, and the driver's end
takes the rest. Each node sees only its own part of that.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ray_memory_exporter.deaths.ending import JobOutput
from ray_memory_exporter.model.events import UNEXPLAINED
from ray_memory_exporter.run.node_update import IncidentNote

# Clocks differ, and the news of a cause can follow that of its effect. Within this time, the order
# of two deaths says less than their kinds.
_TOGETHER_SECONDS = 30.0
_ECHO_SECONDS = 60.0
# How long before the job's end a death can have caused it: where the output shows nothing, where it
# shows such a death, and where ranks waited out a timeout, which is 30 minutes in Gloo.
_UNTOLD_SECONDS, _TOLD_SECONDS, _TIMEOUT_SECONDS = 30.0, 180.0, 2100.0


class Candidate(NamedTuple):
    note: IncidentNote
    node: str  # its key
    ahead: float  # seconds by which its node's clock is ahead
    is_judged: bool  # Its watcher saw the job's end as it happened, and has had its say.
    had_driver: bool

    @property
    def time(self) -> float:
        return self.note.time - self.ahead


def first_death(candidates: Iterable[Candidate], output: JobOutput, end: float) -> Candidate | None:
    fatal = [c for c in candidates if c.note.ended_the_job or _may_have_ended(c, output, end)]
    seen = [each for each in fatal if each.note.event != "job_failed"]
    if not seen:  # Only the output tells, and it is the driver's.
        return max(fatal, key=lambda each: (each.had_driver, not each.is_judged), default=None)
    # Of a node's deaths of one cause, its watcher knows best. Else the job survived the earlier.
    latest: dict[tuple[str, str], Candidate] = {}
    for each in sorted(seen, key=lambda each: (each.note.ended_the_job, each.time)):
        latest[each.node, each.note.cause] = each
    chain = sorted(latest.values(), key=lambda each: each.time)
    # A death that was followed by a long quiet was survived, unless the others hung in that time.
    for place in range(len(chain) - 1, 0, -1) if not output.has_timed_out else ():
        quiet_since = max(each.note.last_time - each.ahead for each in chain[:place])
        if chain[place].time - quiet_since > _ECHO_SECONDS:
            chain = chain[place:]
            break
    together = (each for each in chain if each.time - chain[0].time <= _TOGETHER_SECONDS)
    return min(together, key=lambda each: (_vagueness(each.note), each.time))


def _may_have_ended(candidate: Candidate, output: JobOutput, end: float) -> bool:
    cause, shown = candidate.note.cause, output.verdict.death.cause
    age = end - (candidate.note.last_time - candidate.ahead)
    if cause == "none" or shown not in (cause, "none", *UNEXPLAINED):
        return False
    if output.has_timed_out and not candidate.note.took_only_tasks:
        return age < _TIMEOUT_SECONDS
    if candidate.is_judged or (output.has_bug and shown == "none"):
        return False
    # An output that ends in its own error can still show a kill that the job went on after.
    return age < (_UNTOLD_SECONDS if shown == "none" or output.has_own_error else _TOLD_SECONDS)


def _vagueness(note: IncidentNote) -> int:
    """A lack of memory explains a node's death, which explains a worker's."""
    return {"node_died": 1, "worker_died": 2}.get(note.cause, 0)
