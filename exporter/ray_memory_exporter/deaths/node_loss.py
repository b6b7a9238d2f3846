"""The verdict on a node that vanished with its watcher, from the last readings that it sent."""

import re
from typing import Any

from ray_memory_exporter.deaths import memory_verdict
from ray_memory_exporter.deaths.death import Death
from ray_memory_exporter.deaths.episode import file_name
from ray_memory_exporter.deaths.incident import (
    Incident,
    NodeLoss,
    NodeState,
    ScopeState,
    VanishedRaylet,
)
from ray_memory_exporter.deaths.judge import memory_use
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.support.text import duration, size

_AT_THE_LIMIT = 0.97  # of the kill threshold
_NEAR = 0.9
_WAS_ASKED = re.compile(r"(?i)drain|SIGTERM|idle|(?<!un)expected.termination")
# Ray's reason for any node that falls silent lists preemption among its guesses.
_WAS_PREEMPTED = re.compile(r"(?i)preempt(?!ed node, etc)")
_MANAGER = "`kubectl describe pod`, `sacct -j JOB`, or your cloud's record of preemptions"


def incident_of_loss(
    node_id: str, name: str, last: NodeState | None, time: float, loss: NodeLoss
) -> tuple[str, Incident]:
    """Returns a file's name and its incident. `time` is that of the `last` readings."""
    sizes = "memory_bytes", "peak_bytes", "limit_bytes", "kill_threshold_bytes"
    unknown: dict[str, Any] = dict.fromkeys(sizes)
    scope = ScopeState(scope="host", ray_pod="", ray_namespace="", growth=None, **unknown)
    incident = Incident(
        event="raylet_gone",
        time=round(time, 1),
        last_time=round(time, 1),
        hostname=name,
        event_counts={"raylet_gone": 1},
        vanished_raylets=[VanishedRaylet(node_id)],
        node_loss=loss,
        **vars(last or NodeState.of(scope)),
    )
    tell(incident, loss).write_into(incident)
    return file_name(time), incident


def tell(incident: Incident, loss: NodeLoss) -> Verdict:
    """Returns the verdict. It blames memory only if that was reaching the limit."""
    node, scope = f"Node {incident.hostname}", incident.scope
    peak, limit = scope.peak_bytes, scope.limit_bytes
    died = "died" if loss.is_certain else "stopped answering"
    said = [("Ray says", loss.reason)] if loss.reason else []
    if peak is None or not limit:
        advice = f"Ask its manager: {_MANAGER}."
        headline = f"{node} {died}, and no reading of it had arrived."
        return Verdict(Death("node_died"), headline, facts=said, advice=[advice])
    usage = f"{size(peak)} of {size(limit)} ({peak / limit:.0%})"
    rate = scope.growth.bytes_per_second if scope.growth and scope.growth.climbing else 0
    # It was not heard of again, so it died before its next update was due.
    reach = max(peak, (scope.memory_bytes or 0) + rate * loss.seconds_between_updates)
    share = reach / (scope.kill_threshold_bytes or limit)
    was_preempted = bool(_WAS_PREEMPTED.search(loss.reason))
    was_taken = was_preempted or bool(_WAS_ASKED.search(loss.reason))
    silence = duration(loss.silent_seconds)
    heard = f"Its last reading came {silence} before Ray gave it up."
    if not loss.is_certain:
        heard = "It may have died, or only the connection to its dashboard is lost."
    if share >= _AT_THE_LIMIT and not was_taken:
        memory = memory_use(incident)
        holders = memory_verdict.holders(memory)
        state = f"{'climbing to' if rate else 'at'} the limit, at {usage}"
        return Verdict(
            Death("host_memory", culprit=memory.culprit, memory=memory),
            f"{node} {died} with its memory {state}, so it most likely ran out.",
            facts=[*holders, *said, ("Note", heard)],
            advice=[
                *memory_verdict.advice(memory),
                "To be sure, look for OOMKilled in `kubectl describe pod`, OUT_OF_MEMORY in"
                " `sacct -j JOB`, or a kill in that machine's `dmesg -T`.",
            ],
            gist=[text for _, text in holders],
        )
    how = "was preempted" if was_preempted else "was shut down" if was_taken else died
    gist = f"Its memory was at {usage}"
    if was_taken:
        gist += "."
    elif share < _NEAR:
        gist += ", so only a sudden peak could have filled it."
    else:
        gist += ", so a small peak could have filled it."
    return Verdict(
        Death("node_died"),
        f"{node} {how}{'' if was_taken else ', with no resource shown at fault'}.",
        facts=[("Memory", gist), *said, ("Note", heard)],
        advice=[f"Ask its manager why: {_MANAGER}."],
        gist=[gist],
    )
