"""Whom the guard may restart. Pure."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from ray_memory_exporter.forecast.blame import blame
from ray_memory_exporter.forecast.outlook import Growth, Rush
from ray_memory_exporter.guard.policy import ActorState, Library, Objection, objection
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.settings import GuardSettings

Reason = Objection | Literal["someone_else", "other_guard", "cannot_signal"]

# A class that has gained less than this has no leak that is worth its state.
LEAST_GAIN = 64 << 20
# Ray's libraries keep their own state in these actors. An agent knows any such actor by its
# module, so the names matter only where there is none.
_RAYS_OWN_ACTORS = frozenset(
    {
        *("JobSupervisor", "ServeController", "ProxyActor"),
        *("TrainController", "TrainStateActor", "SynchronizationActor"),
        *("_StatsActor", "ActorLocationTracker", "AutoscalingRequester"),
        *("_AutoscalingCoordinatorActor", "HashShuffleAggregator", "PreemptionWatcher"),
        *("_WandbLoggingActor", "_QueueActor"),
    }
)


class Target(NamedTuple):
    process: Identity
    held: int
    excess: float  # what it has leaked, or holds past its cap
    growth: Growth | None = None
    cap: int = 0  # where that is the reason
    in_first_call: bool = False  # That call has taken the memory, and is still under way.


class Refusal(NamedTuple):
    reason: Reason
    about: Identity | GroupLabels | None  # None if it is not known who took the memory
    scope: str = ""
    library: Library = ""


class Decision(NamedTuple):
    target: Target | None
    refusals: list[Refusal]


def leakers(
    snapshot: Snapshot,
    rush: Rush,
    unexplained: float,
    is_suspect: Callable[[Identity], bool],
    loaded: Callable[[Identity], float],
) -> list[Target]:
    """The suspects whose growth is the cause, the one that has leaked most first.

    `loaded` gives what a new life of an actor would take again at once, which is no leak.
    """
    sizes, growers = snapshot.memory_by_process, {}
    for who, growth in rush.growers.items():
        if isinstance(who, Identity) and who in sizes and is_suspect(who):
            leaked = min(growth.gained, sizes[who] - loaded(who))
            if leaked > 0:
                growers[who] = growth._replace(gained=leaked)
    causes = _causes(rush, unexplained, growers)
    targets = [
        Target(who, sizes[who], leak.gained, rush.growers[who])
        for who, leak in growers.items()
        if who.group in causes
    ]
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
    named = blame({group: amounts[group] for group in groups}, total).culprits
    # A restart costs an actor its state, so it takes a clearer case than a warning does.
    return {group for group in groups if group in named and sum(named.values()) >= total / 2}


def near_cap(snapshot: Snapshot, settings: GuardSettings) -> list[Target]:
    """The actors that hold over half of their cap, the one that is furthest past it first."""
    targets = []
    for who, held in snapshot.memory_by_process.items() if settings.caps else ():
        near = (cap for cap in settings.caps if held > cap.size / 2)
        if sizes := [cap.size for cap in near if may_restart(who, snapshot, [cap.group])]:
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
    states: Mapping[Identity, ActorState],
    given_up: Collection[GroupLabels],
) -> Decision:
    """The first target that will come back, and why others would not."""
    chosen, refusals = None, []
    for target in targets:
        process = target.process
        if process.group in given_up or process not in states:  # It has yet to answer.
            continue
        if refusal := refusal_of(process, states[process], settings):
            refusals.append(refusal)
        else:
            chosen = chosen or target
    return Decision(chosen, refusals)


def refusal_of(process: Identity, state: ActorState, settings: GuardSettings) -> Refusal | None:
    labels, policy = process.labels, state.policy
    is_vouched = any(fnmatchcase(labels.group, glob) for glob in settings.assume_restartable)
    # With no actor id and no agent, only its title suggests that it is an actor.
    reason = objection(policy, is_vouched and bool(labels.actor_id or policy))
    return Refusal(reason, process, library=policy.library if policy else "") if reason else None
