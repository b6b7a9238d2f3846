"""Whom the guard may restart. Pure."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from ray_memory_exporter.actions.guard.policy import RestartPolicy
from ray_memory_exporter.actions.guard.settings import GuardSettings
from ray_memory_exporter.forecast.outlook import Growth, Rush
from ray_memory_exporter.snapshot import GroupLabels, Identity, Snapshot

Reason = Literal[
    "someone_else",
    "no_max_restarts",
    "no_restarts_left",
    "no_max_task_retries",
    "no_retries_left",
    "owns_actors",
    "cannot_tell",
    "other_guard",
    "cannot_signal",
]

# A class that has gained less than this has no leak that is worth its state.
LEAST_GAIN = 64 << 20
# Ray's libraries keep their own state in these actors.
_RAYS_OWN_ACTORS = frozenset(
    {
        *("JobSupervisor", "ServeController", "ProxyActor"),
        *("TrainController", "TrainStateActor", "SynchronizationActor"),
        *("_StatsActor", "ActorLocationTracker", "AutoscalingRequester"),
        "_AutoscalingCoordinatorActor",
    }
)


class Target(NamedTuple):
    process: Identity
    held: int
    excess: float  # what it has leaked, or holds past its cap
    growth: Growth | None = None
    cap: int | None = None


class Refusal(NamedTuple):
    reason: Reason
    about: Identity | GroupLabels | None  # None if it is not known who took the memory
    scope: str = ""


class Decision(NamedTuple):
    target: Target | None
    refusals: list[Refusal]


def leakers(
    snapshot: Snapshot,
    rush: Rush,
    unexplained: float,
    is_suspect: Callable[[Identity], bool],
    fresh_sizes: Mapping[str, float],
) -> list[Target]:
    """The suspects whose growth is the cause, the one that has leaked most first.

    `fresh_sizes` has, by actor id, what an earlier life held before it leaked. Up to that size a
    new life is only loading.
    """
    growers = {
        who: growth
        for who, growth in rush.growers.items()
        if isinstance(who, Identity) and who in snapshot.memory_by_process and is_suspect(who)
    }
    causes = _causes(rush, unexplained, growers)
    targets = []
    for who, growth in growers.items():
        if who.group in causes:
            held = snapshot.memory_by_process[who]
            leaked = min(growth.gained, held - fresh_sizes.get(who.labels.actor_id, 0))
            targets.append(Target(who, held, max(1.0, leaked), growth))
    targets.sort(key=lambda target: -target.excess)
    return [target for target in targets if target.excess >= targets[0].excess / 2]


def _causes(
    rush: Rush, unexplained: float, suspects: Mapping[Identity, Growth]
) -> set[GroupLabels]:
    """Together the suspects' classes must have half of all the growth, by rate or by gain.

    They must also have gained more than others have just taken without a climb.
    """
    rates: dict[GroupLabels, float] = defaultdict(float)
    gains: dict[GroupLabels, float] = defaultdict(float)
    for who, growth in suspects.items():
        rates[who.group] += growth.bytes_per_second
        gains[who.group] += growth.gained
    least = max(LEAST_GAIN, unexplained + sum(rush.risers.values()))
    groups = [group for group, gained in gains.items() if gained >= least]
    all_gained = sum(growth.gained for growth in rush.growers.values())
    return _leading(groups, rates, rush.bytes_per_second) | _leading(groups, gains, all_gained)


def _leading(
    groups: Collection[GroupLabels], amounts: Mapping[GroupLabels, float], total: float
) -> set[GroupLabels]:
    if sum(amounts[group] for group in groups) < total / 2:
        return set()
    return {group for group in groups if amounts[group] >= max(amounts.values()) / 2}


def over_cap(snapshot: Snapshot, settings: GuardSettings) -> list[Target]:
    """The one that is furthest past its cap first."""
    targets = []
    for who, held in snapshot.memory_by_process.items() if settings.caps else ():
        passed = (cap for cap in settings.caps if held > cap.size)
        if sizes := [cap.size for cap in passed if may_restart(who, snapshot, [cap.group])]:
            targets.append(Target(who, held, held - min(sizes), cap=min(sizes)))
    return sorted(targets, key=lambda target: -target.excess)


def may_restart(process: Identity, snapshot: Snapshot, globs: Iterable[str]) -> bool:
    """Whether it is one of the job's own actors, and of such a class."""
    labels = process.labels
    return (
        labels.role == "actor"
        and labels.group not in _RAYS_OWN_ACTORS
        and is_of_the_job(process, snapshot)
        and any(fnmatchcase(labels.group, glob) for glob in globs)
    )


def is_of_the_job(process: Identity, snapshot: Snapshot) -> bool:
    """Under `run`, other people's jobs on the node are not the guard's to touch."""
    is_ours = snapshot.job is None or process.key in snapshot.job.processes
    return is_ours and process.labels.role in ("actor", "task", "driver")


def decide(
    targets: Iterable[Target],
    settings: GuardSettings,
    policies: Mapping[Identity, RestartPolicy | None],
    given_up: Collection[GroupLabels],
) -> Decision:
    """The first target that will come back. A policy is None where the agent could not tell."""
    chosen, refusals = None, []
    for target in targets:
        process = target.process
        if process.group in given_up or process not in policies:  # It has yet to answer.
            continue
        if reason := objection(process, policies[process], settings):
            refusals.append(Refusal(reason, process))
        else:
            chosen = chosen or target
    return Decision(chosen, refusals)


def objection(
    process: Identity, policy: RestartPolicy | None, settings: GuardSettings
) -> Reason | None:
    if policy is None:
        labels = process.labels  # With no actor id, only its title suggests that it is an actor.
        is_vouched = any(fnmatchcase(labels.group, glob) for glob in settings.assume_restartable)
        return None if is_vouched and labels.actor_id else "cannot_tell"
    if not policy.restarts_left:
        return "no_restarts_left" if policy.max_restarts else "no_max_restarts"
    if not policy.max_task_retries:
        return "no_max_task_retries"
    # One long call may have been under way at each restart so far.
    if 0 < policy.max_task_retries <= policy.restarts_used:
        return "no_retries_left"
    return "owns_actors" if policy.owned_actors else None
