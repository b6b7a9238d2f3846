"""Decides the `Death` of an incident.

It reads only the file's fields, so `explain` on the file gives the answer that was logged.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from ray_memory_exporter.attribution.group_sums import OBJECT_STORE, UNATTRIBUTED
from ray_memory_exporter.deaths import calls, gpu
from ray_memory_exporter.deaths.death import (
    CallPeak,
    Death,
    GpuLeak,
    MemoryUse,
    Party,
    method_in,
    shape_of,
)
from ray_memory_exporter.deaths.incident import (
    EARLIER_SECONDS,
    JUMP_SECONDS,
    ROUNDING_SECONDS,
    Allocation,
    GroupState,
    GrowthState,
    Incident,
    ProcessState,
    highest_before,
)
from ray_memory_exporter.forecast.blame import Culprit, blame
from ray_memory_exporter.model.events import CAUSES, UNEXPLAINED
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, ProcessLabels
from ray_memory_exporter.support.text import duration, size

_State = ProcessState | GroupState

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
_GPU_LEAK_SHARE = 0.1  # of a card. A smaller gain did not fill it.
_LEAKING_CALLS = 3  # Fewer can be a load, or a model that is moved on and off the card.
_MOSTLY = 0.75  # of a climb's time. A call that has run for this long holds the whole climb.
_TAKES_PART = 0.25  # of a peak. A rank or a grower with less than this is not named for it.


class _Gain(NamedTuple):
    bytes: float
    words: str  # such as "had taken 2 GiB within seconds"


def judge(incident: Incident) -> Death:
    event = incident.event
    cause = incident.job.cause if incident.job else CAUSES[event]
    victims = [party(each) for each in incident.victims if event != "disk_full_warning"]
    also = sorted({_resource(each) for each in (*other_trouble(incident), event)} - {cause, ""})
    if failed := incident.allocation if cause == "gpu_memory" else None:
        culprit, reason = gpu.neighbour(failed), gpu.reason(failed)
        method, leak = failed.method or None, _gpu_leak(incident, failed)
        return Death(cause, victims, culprit, also, None, method, failed, reason, leak)
    if CAUSES.get(event) not in ("host_memory", "commit_limit"):
        raisers = incident.victims[:1] if event == "gpu_oom" else ()
        method = incident.job.method if incident.job else next(map(calls.running, raisers), None)
        return Death(cause, victims, also=also, method=method)
    memory = memory_use(incident)
    culprit = memory.culprit if cause == "host_memory" else None
    return Death(cause, victims, culprit, also, memory, _method(incident, memory))


def _gpu_leak(incident: Incident, failed: Allocation) -> GpuLeak | None:
    """Returns who is to blame for what had piled up on that GPU, steadily or call after call."""
    least = _GPU_LEAK_SHARE * (failed.total_bytes or math.inf)
    leaks: dict[Identity, GpuLeak] = {}
    gains: dict[Culprit, float] = {}
    for process in incident.processes:
        who, is_asker = _identity(process), process.pid == failed.own.owner_pid
        for held in (each for each in process.gpu_memory if each.gpu == failed.gpu):
            # A leak that fills a card in seconds has no trend yet, but its calls show it.
            kept = sum(c.kept_bytes for m in held.methods for c in m.calls if not c.is_first)
            keeper = calls.keeper(held.methods, kept, _LEAKING_CALLS) if kept >= least else None
            # By its size alone, a neighbour that is loading would look like one that leaks.
            growth = held.growth if is_asker or keeper else None
            gained = growth.bytes if growth and growth.bytes >= least else 0
            if keeper or gained:
                trend = climb_words(growth) if growth and gained else ""
                leaks[who] = GpuLeak(replace(party(process), trend=trend), is_asker, keeper)
                gains[who] = max(kept, gained)
    return next((leaks[who] for who in blame(gains).growers), None)


def _method(incident: Incident, memory: MemoryUse) -> str | None:
    """Returns the call that took the last of the room or, failing that, the one that leaked."""
    if memory.peak or memory.keeper:
        return memory.peak.method if memory.peak else memory.keeper and memory.keeper[0]
    for each in (*_killed(incident), *incident.processes):
        if memory.shape == "grew" and memory.culprit and each.pid == memory.culprit.pid:
            return calls.running(each) or method_in(each.task_name)
    return None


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


def party(state: _State) -> Party:
    """Returns a process or a group as a verdict names it."""
    name = _NO_PROCESS.get(state.role, state.group)
    found = Party(
        None, name, state.memory_bytes, state.role, state.group, trend=_growth_words(state)
    )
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
        rank=state.rank,
    )


def _growth_words(state: _State) -> str:
    """Returns the words that follow its name, such as "was not growing"."""
    growth, notable = state.growth, max(_NOTABLE_BYTES, _NOTABLE_SHARE * (state.memory_bytes or 0))
    if state.jump_bytes >= max(notable, 2 * growth.bytes if growth and growth.climbing else 0):
        return f"had taken {size(state.jump_bytes)} within seconds"
    if state.memory_bytes is None:
        return "was too short-lived to have been watched"
    if growth is None:
        return "was not watched long enough to show growth"
    if growth.climbing:
        return climb_words(growth)
    if growth.bytes >= notable:
        span = _span(growth.seconds)
        return f"had grown by {size(growth.bytes)} in the last {span}, but not steadily"
    return "was not growing"


def climb_words(growth: GrowthState) -> str:
    units = ((3600, "an hour"), (60, "a minute"))
    seconds, unit = next((u for u in units if growth.seconds >= u[0] / 2), (1, "a second"))
    rate = size(growth.bytes_per_second * seconds)
    return f"had been growing {rate} {unit} for {_span(growth.seconds)}"


def _span(seconds: float) -> str:
    return duration(max(1, seconds))


def memory_use(incident: Incident) -> MemoryUse:
    """Returns who filled the memory.

    It blames a call's peak or growth, whichever weighs more, and then a store that holds most of
    the memory. Failing those, it only describes the sizes.
    """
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
        since = max(settled[suspect], incident.time - EARLIER_SECONDS)
        later = _gains_since(since, incident.time, states, notable)
    for who, gain in gains.items():
        if who in later:
            gains[who] = max(gain, later[who], key=lambda each: each.bytes)
        elif later and gain.bytes and who in settled:
            gains[who] = _Gain(0, f"had not grown for {_span(incident.time - settled[who])}")

    last = {
        who: call
        for who, state in states.items()
        if isinstance(state, ProcessState) and (call := calls.last_call(state, incident.time))
    }
    gains = _without_calls(gains, states, last, incident.time)
    parties = {who: replace(party(state), trend=gains[who].words) for who, state in states.items()}
    users = sorted((p for p in parties.values() if p.pid is not None), key=lambda p: -p.held)
    grown = _blamed({who: gain.bytes for who, gain in gains.items()}, parties, least)
    peak, weight = _largest_peak(last, parties, incident.time, least)
    if peak and weight >= sum(gains[who].bytes for who in grown):
        beside = [parties[who] for who in grown if gains[who].bytes >= _TAKES_PART * peak.rise]
        if not beside and peak.earlier and not peak.is_rising:
            lead = next(last[who] for who in last if parties[who] == peak.processes[0])
            taken = _since_it_fitted(lead, last, states, incident.time, least)
            beside = [replace(parties[who], trend=gain.words) for who, gain in taken]
        return MemoryUse("peak", users, used, peak.processes, beside, peak)
    if grown:
        memory = MemoryUse("grew", users, used, [parties[who] for who in grown], peak=peak)
        for who, state in states.items():
            if parties[who] == memory.culprit and isinstance(state, ProcessState):
                keeper, growth = calls.keeper(state.methods, gains[who].bytes), state.growth
                seconds = _MOSTLY * growth.seconds if growth and growth.climbing else 0
                is_in_repeats = calls.have_kept(state.methods, gains[who].bytes)
                within = None if is_in_repeats else calls.running(state, incident.time - seconds)
                return replace(memory, keeper=keeper, within=within)
        return memory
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


def _without_calls(
    gains: Mapping[Culprit, _Gain],
    states: Mapping[Culprit, _State],
    last: Mapping[Culprit, calls.LastCall],
    now: float,
) -> dict[Culprit, _Gain]:
    """Returns the gains, less what a last call has taken for now and what a first call loaded."""
    left = dict(gains)
    for who, state in states.items():
        if isinstance(state, ProcessState):
            growth, until = state.growth, now
            if who in last:
                growth, until = last[who].method.growth_before, last[who].call.began
                words = climb_words(growth) if growth else "was not growing between its calls"
                left[who] = _Gain(growth.bytes if growth else 0, words)
            since = until - (growth.seconds if growth and growth.climbing else JUMP_SECONDS)
            if (load := calls.loaded(state, since, until)) and left[who].bytes:
                rest = max(0, left[who].bytes - load)
                words = left[who].words if rest > load else f"had loaded {size(load)}"
                left[who] = _Gain(rest, words)
    for group in (who for who in states if isinstance(who, GroupLabels)):
        members = [who for who in states if isinstance(who, Identity) and who.group == group]
        before, after = (sum(each[who].bytes for who in members) for each in (gains, left))
        if before != after:  # Those of its processes that are not listed are taken to be alike.
            gained = max(after, gains[group].bytes * min(1, after / before) if before else 0)
            main = max(members, key=lambda who: left[who].bytes)
            words = gains[group].words if before / 2 < after < before else left[main].words
            left[group] = _Gain(gained, words)
    return left


def _largest_peak(
    last: Mapping[Culprit, calls.LastCall],
    parties: Mapping[Culprit, Party],
    now: float,
    least: float,
) -> tuple[CallPeak | None, float]:
    """Returns the calls that held most at the end, and what they weigh against a leak's gain."""
    ended = {who: each.rise for who, each in last.items() if calls.has_just_ended(each.call, now)}
    for rises in ({who: each.held for who, each in last.items()}, ended):
        first = next(iter(blame(rises).growers), None)
        if first is None:
            continue
        lead = last[first]
        ranks = [
            who
            for who in sorted(rises, key=lambda who: -rises[who])
            if (parties[who].group, last[who].method.method)
            == (parties[first].group, lead.method.method)
            and rises[who] >= _TAKES_PART * rises[first]
        ]
        listed = sum(rises[who] for who in ranks)
        rise = max(listed, lead.call.joint_rise_bytes if len(ranks) > 1 else 0)
        if rise >= least:
            peak = CallPeak(
                lead.method.method,
                [parties[who] for who in ranks],
                rise,
                rises[first],
                [call.rise_bytes for call in lead.earlier],
                lead.call.calls if lead.call.ended is None else 1,
                lead.method.overlaps,
            )
            return peak, sum(last[who].weight(rises[who]) for who in ranks) * rise / listed
    return None, 0


def _since_it_fitted(
    lead: calls.LastCall,
    last: Mapping[Culprit, calls.LastCall],
    states: Mapping[Culprit, _State],
    now: float,
    least: float,
) -> list[tuple[Culprit, _Gain]]:
    """Returns who has taken the room that a method's previous call had, the largest first."""
    idle = {who: state for who, state in states.items() if who not in last}
    gains = _gains_since(lead.earlier[-1].ended or now, now, idle, least)
    for who, each in last.items():  # Their sizes include a call, so compare the calls' starts.
        if each.earlier and (step := each.call.level_bytes - each.earlier[-1].level_bytes) >= least:
            gains[who] = _Gain(step, f"had taken {size(step)} between those calls")
    return sorted(gains.items(), key=lambda each: -each[1].bytes)


def _states(incident: Incident) -> dict[Culprit, _State]:
    """Returns the processes and groups. A victim's own figures are the later ones, and win."""
    processes = {(p.ray_session, p.pid): p for p in (*incident.processes, *_killed(incident))}
    states: dict[Culprit, _State] = {_identity(p): p for p in processes.values() if p.memory_bytes}
    for group in incident.groups:  # largest first
        states.setdefault(GroupLabels("", group.ray_session, group.role, group.group), group)
    return states


def _identity(process: ProcessState) -> Identity:
    """Returns a key by which `blame` can tell a process and its group."""
    names = process.ray_session, process.role, process.group, process.node_id, str(process.pid), ""
    return Identity((process.pid, 0.0), ProcessLabels("", *names))


def _killed(incident: Incident) -> Sequence[ProcessState]:
    """Returns the victims of the kill itself. Ray names each of its own, and the kernel none.

    One that started after the first kill, such as a victim's replacement, did not cause that.
    """
    by_ray, began = incident.event == "ray_oom_kill", incident.time + ROUNDING_SECONDS
    victims = (each for each in incident.victims if each.event == incident.event or not by_ray)
    return [each for each in victims if not each.history or each.history[0][0] <= began]


def _gains(incident: Incident, states: Mapping[Culprit, _State]) -> dict[Culprit, _Gain]:
    """Returns what each gained in a climb or a jump.

    They are amounts, not rates, since any process that has just started has a high rate.
    """
    gains, victims = {}, _killed(incident)
    for who, state in states.items():
        gain = state.gain
        # What a victim took between two sweeps was unattributed, but it is the victim's.
        if state.role == UNATTRIBUTED and any(each.memory_bytes is None for each in victims):
            gain = replace(state, jump_bytes=0).gain
        elif state.role == UNATTRIBUTED:
            gain = max(0, gain - sum(each.jump_bytes for each in victims))
        gains[who] = _Gain(gain, _growth_words(state))
    return gains


def _settled_at(state: _State) -> float | None:
    """Returns when it stopped growing, if it has since been flat for half of its climb's time."""
    if not state.history or state.memory_bytes is None:
        return None
    least = state.memory_bytes - _NOTABLE_SHARE * (state.gain or state.memory_bytes)
    flat = [time for time, _ in takewhile(lambda point: point[1] >= least, state.history[::-1])]
    whole = state.growth.seconds if state.growth and state.growth.climbing else 0
    return flat[-1] if flat and flat[0] - flat[-1] > max(JUMP_SECONDS, whole / 2) else None


def _gains_since(
    since: float, now: float, states: Mapping[Culprit, _State], least: float
) -> dict[Culprit, _Gain]:
    """Returns what each process, and the store, has taken since then, if at least `least`."""
    gains = {}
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
) -> list[Culprit]:
    """Returns whom the forecast's rule blames, of those who gained at least `least`."""
    grown = {who for who in gains if isinstance(who, GroupLabels) and gains[who] >= least}
    processes = [who for who in gains if isinstance(who, Identity)]
    counted: dict[Culprit, float] = {
        who: gains[who] for who in processes if gains[who] >= least or who.group in grown
    }
    for group in sorted(grown):  # A victim's last jump is only in Ray's message, not in its group.
        counted[group] = max(gains[group], sum(gains[p] for p in processes if p.group == group))
    members = {who: each.processes for who, each in parties.items() if isinstance(who, GroupLabels)}
    found = blame(counted, members=members)
    named: list[Culprit] = []
    for who in found.culprits:
        is_told = isinstance(who, Identity) or who in grown
        named += [who] if is_told else [each for each in found.growers if each.group == who]
    # Where a process shares the blame with the store or with outsiders, it is the one to mend.
    return sorted(named[:_MOST_NAMED], key=lambda who: parties[who].role in _NO_PROCESS)
