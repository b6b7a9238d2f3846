"""Decides the `Death` of an incident.

It reads only the file's fields, so `explain` on the file gives the answer that was logged.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED
from ray_memory_exporter.deaths.death import Death, MemoryUse, Party, shape_of
from ray_memory_exporter.deaths.incident import GroupState, Incident, ProcessState
from ray_memory_exporter.deaths.last_readings import (
    EARLIER_SECONDS,
    JUMP_SECONDS,
    highest_before,
)
from ray_memory_exporter.forecast.blame import Culprit, blame
from ray_memory_exporter.model.events import CAUSES, UNEXPLAINED
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, ProcessLabels
from ray_memory_exporter.support.text import duration, size

State = ProcessState | GroupState

_NO_PROCESS = {
    UNATTRIBUTED: "Memory outside every visible process",
    OBJECT_STORE: "The object store",
}
# Events that are no cause of a death by themselves, but show trouble with a resource.
_TROUBLE = {
    "disk_full_warning": "disk",
    "object_store_full": "object_store",
    "shared_memory_full": "shared_memory",
    "token_overflow": "token_overflow",
}
_NEW_WORKER_BYTES = 64 << 20  # what any worker gains by starting
_LEAST_BLAMED = 0.1  # of the largest process's size: a smaller gain did not fill the node
_NOTABLE_BYTES, _NOTABLE_SHARE = 16 << 20, 0.02
_MOST_NAMED = 3


class _Gain(NamedTuple):
    bytes: float
    words: str  # such as "had taken 2 GiB within seconds"


def judge(incident: Incident) -> Death:
    event = incident.event
    cause = incident.job.cause if incident.job else CAUSES[event]
    victims = [party(each) for each in incident.victims if event != "disk_full_warning"]
    also = sorted({_resource(each) for each in (*other_trouble(incident), event)} - {cause, ""})
    if CAUSES.get(event) not in ("host_memory", "commit_limit"):
        return Death(cause, victims, also=also)
    memory = _memory_use(incident)
    return Death(cause, victims, memory.culprit if cause == "host_memory" else None, also, memory)


def other_trouble(incident: Incident) -> dict[str, int]:
    """Counts the events, in it or shortly before it, that were about another resource."""
    counts: Counter[str] = Counter()
    for each in incident.earlier_events:
        counts[each.event] += each.count
    counts |= Counter(incident.event_counts)
    own = _resource(incident.event)
    return {event: count for event, count in counts.items() if _resource(event) not in ("", own)}


def _resource(event: str) -> str:
    cause = _TROUBLE.get(event) or CAUSES.get(event, "none")
    return "" if cause in ("none", *UNEXPLAINED) else cause


def party(state: State) -> Party:
    name = _NO_PROCESS.get(state.role, state.group)
    found = Party(None, name, state.memory_bytes, state.role, state.group, trend=_trend(state))
    if isinstance(state, GroupState):
        return replace(found, processes=state.processes)
    if state.role in ("task", ""):
        name = state.task_name or ("a task worker" if state.role else name or "a worker")
    return replace(
        found,
        pid=state.pid,
        name=f'{name} "{state.actor_name}"' if state.actor_name else name,
        role=state.role or "task",
        mostly_children=(state.children_memory_bytes or 0) > found.held / 2,
        owned_bytes=state.owned_bytes,
    )


def _trend(state: State) -> str:
    growth, notable = state.growth, max(_NOTABLE_BYTES, _NOTABLE_SHARE * (state.memory_bytes or 0))
    if state.jump_bytes >= max(notable, 2 * growth.bytes if growth and growth.climbing else 0):
        return f"had taken {size(state.jump_bytes)} within seconds"
    if state.memory_bytes is None:
        return "was too short-lived to have been watched"
    if growth is None:
        return "was not watched long enough to show growth"
    span = _span(growth.seconds)
    if growth.climbing:
        units = ((3600, "an hour"), (60, "a minute"))
        seconds, unit = next((u for u in units if growth.seconds >= u[0] / 2), (1, "a second"))
        return f"had been growing {size(growth.bytes_per_second * seconds)} {unit} for {span}"
    if growth.bytes >= notable:
        return f"had grown by {size(growth.bytes)} in the last {span}, but not steadily"
    return "was not growing"


def _span(seconds: float) -> str:
    return duration(max(1, seconds))


def _memory_use(incident: Incident) -> MemoryUse:
    """Blames growth first, then a store that holds most of the memory. Else it gives the sizes."""
    states, used = _states(incident), incident.scope.peak_bytes
    sizes_of_processes = (s.memory_bytes for s in states.values() if isinstance(s, ProcessState))
    largest = max(filter(None, sizes_of_processes), default=0)
    least = max(_NEW_WORKER_BYTES, _LEAST_BLAMED * largest)
    gains = _gains(incident, states)

    # A load that had ended left room for the job. What was taken after it is what did not fit.
    settled = {who: time for who, state in states.items() if (time := _settled_at(state))}
    suspects = [who for who in states if gains[who].bytes >= least]
    suspects = suspects or [who for who in states if states[who].memory_bytes == largest]
    later: dict[Culprit, _Gain] = {}
    if (suspect := max(suspects, key=lambda who: gains[who].bytes, default=None)) in settled:
        notable = max(_NEW_WORKER_BYTES, _NOTABLE_SHARE * largest)
        later = _gains_since(settled[suspect], incident.time, states, notable)
    for who, gain in gains.items():
        if who in later:
            gains[who] = max(gain, later[who], key=lambda each: each.bytes)
        elif later and gain.bytes and who in settled:
            gains[who] = _Gain(0, f"had not grown for {_span(incident.time - settled[who])}")

    parties = {who: replace(party(state), trend=gains[who].words) for who, state in states.items()}
    users = sorted((p for p in parties.values() if p.pid is not None), key=lambda p: -p.held)
    if blamed := _blamed({who: gain.bytes for who, gain in gains.items()}, parties, least):
        return MemoryUse("grew", users, used, blamed)
    ranked = sorted(gains, key=lambda who: -gains[who].bytes)
    growers = [parties[who] for who in ranked if who in later or gains[who].bytes >= least]
    sizes: dict[Culprit, float] = {
        who: each.held
        for who, each in parties.items()
        if each.pid is None and each.role != UNATTRIBUTED
    }
    if (holder := blame(sizes).main) and parties[holder].role == OBJECT_STORE:
        return MemoryUse("store", users, used, [parties[holder]], growers)
    in_processes = sum(held for who, held in sizes.items() if parties[who].role != OBJECT_STORE)
    return MemoryUse(shape_of(users, used, in_processes), users, used, (), growers)


def _states(incident: Incident) -> dict[Culprit, State]:
    """Returns the processes and groups. A victim's own figures are the later ones, and win."""
    processes = {(p.ray_session, p.pid): p for p in (*incident.processes, *_measured(incident))}
    states: dict[Culprit, State] = {}
    for each in processes.values():
        if each.memory_bytes:
            names = each.ray_session, each.role, each.group, each.node_id, str(each.pid), ""
            states[Identity((each.pid, 0.0), ProcessLabels("", *names))] = each
    for group in incident.groups:  # largest first
        states.setdefault(GroupLabels("", group.ray_session, group.role, group.group), group)
    return states


def _measured(incident: Incident) -> Sequence[ProcessState]:
    """The victims of the kill itself. Ray names each of its own, and the kernel none."""
    by_ray = incident.event == "ray_oom_kill"
    return [each for each in incident.victims if each.event == incident.event or not by_ray]


def _gains(incident: Incident, states: Mapping[Culprit, State]) -> dict[Culprit, _Gain]:
    """Returns what each gained in a climb or a jump.

    Amounts, not rates: by its rate, any process that has just started would lead.
    """
    gains, victims = {}, _measured(incident)
    for who, state in states.items():
        rise = state.rise
        # What a victim took between two sweeps was unattributed, but it is the victim's.
        if state.role == UNATTRIBUTED and any(each.memory_bytes is None for each in victims):
            rise = replace(state, jump_bytes=0).rise
        elif state.role == UNATTRIBUTED:
            rise = max(0, rise - sum(each.jump_bytes for each in victims))
        gains[who] = _Gain(rise, _trend(state))
    return gains


def _settled_at(state: State) -> float | None:
    """Returns since when it had lain flat, if that was for longer than it had climbed."""
    if not state.history or state.memory_bytes is None:
        return None
    least = state.memory_bytes - _NOTABLE_SHARE * (state.rise or state.memory_bytes)
    flat = [time for time, _ in takewhile(lambda point: point[1] >= least, state.history[::-1])]
    whole = state.growth.seconds if state.growth and state.growth.climbing else 0
    return flat[-1] if flat and flat[0] - flat[-1] > max(JUMP_SECONDS, whole / 2) else None


def _gains_since(
    since: float, now: float, states: Mapping[Culprit, State], least: float
) -> dict[Culprit, _Gain]:
    """Returns what each process, and the store, has taken lately, if it is at least `least`."""
    gains, since = {}, max(since, now - EARLIER_SECONDS)
    for who, state in states.items():
        if isinstance(who, Identity) or state.role == OBJECT_STORE:
            before = highest_before(state.history, since)
            if before is None:  # What it held when first seen came with its start.
                before = state.history[0][1] if state.history else state.memory_bytes or 0
            taken = max((state.memory_bytes or 0) - before, state.jump_bytes - _NEW_WORKER_BYTES)
            if taken >= least:
                words = f"had taken {size(taken)} in the last {_span(now - since)}"
                gains[who] = _Gain(taken, words)
    return gains


def _blamed(
    gains: Mapping[Culprit, float], parties: Mapping[Culprit, Party], least: float
) -> list[Party]:
    """Returns whom the forecast's rule blames, of those who gained at least `least`."""
    grown = {who for who in gains if isinstance(who, GroupLabels) and gains[who] >= least}
    processes = [who for who in gains if isinstance(who, Identity)]
    counted: dict[Culprit, float] = {
        who: gains[who] for who in processes if gains[who] >= least or who.group in grown
    }
    for group in sorted(grown):  # Its own series lacks what only Ray's message shows of a victim.
        counted[group] = max(gains[group], sum(gains[p] for p in processes if p.group == group))
    members = {who: each.processes for who, each in parties.items() if isinstance(who, GroupLabels)}
    found = blame(counted, members=members)
    named: list[Culprit] = []
    for who in found.culprits:
        is_told = isinstance(who, Identity) or who in grown
        named += [who] if is_told else [each for each in found.growers if each.group == who]
    # Where a process shares the blame with the store or with outsiders, it is the one to mend.
    blamed = [parties[who] for who in named[:_MOST_NAMED]]
    return sorted(blamed, key=lambda each: each.role in _NO_PROCESS)
