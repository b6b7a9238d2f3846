"""Pure: which scopes near their threshold, whom the guard may restart, and when it gives up.

Every rate, gain and peak here is the forecast's.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from ray_memory_exporter.forecast.blame import Culprit, blame
from ray_memory_exporter.forecast.outlook import Growth, Outlook, Rush
from ray_memory_exporter.forecast.rush import near_enough
from ray_memory_exporter.guard.policy import ActorState, Library, Objection, objection
from ray_memory_exporter.history.levels import Resource, memory_of
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.settings import Cap, GuardSettings
from ray_memory_exporter.support.text import duration

# The margin below the threshold is this much time at the rate of growth, one step of the growth,
# and these shares of the job's own swing and of what has leaked.
_MARGIN_SECONDS, _MARGIN_OF_SWING, _MARGIN_OF_GAIN = 1.0, 0.15, 0.02
# A load may rightly come very near the threshold. Only within this time of it, and at most this
# share, is it taken not to fit.
_BRINK_SECONDS, _BRINK_SHARE = 0.5, 0.005
_SWEEP_MOVE = 0.01  # of the room that is left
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
# A loop is this many restarts of one actor within this many seconds.
_LOOPS = ((6, 60.0), (20, 600.0))
# A cap that is reached this often lies below a load, perhaps one on a thread of the actor's own.
_CAP_LOOP = 6, 300.0
_MOST_ACTORS = 1000
_MOST_IN_VAIN = 2  # restarts in a row after which the memory did not come back
_MOST_IN_FIRST_CALL = 3  # restarts in a row of an actor that had not got through its first call


@dataclass(frozen=True)
class Threat:
    """A scope that is nearing its kill threshold.

    In its methods, `age` is the time since the forecast saw it, and `usage` is the scope's now.
    """

    scope: str
    threshold: int
    rush: Rush
    members: Mapping[GroupLabels, int]  # how many processes each group has

    @property
    def culprit(self) -> Culprit | None:
        """Who took most of the memory, Ray's or not. None if nobody stands out."""
        taken = {who: growth.gained for who, growth in self.rush.growers.items()}
        for who, risen in self.rush.risers.items():
            taken[who] = taken.get(who, 0.0) + risen
        return blame(taken, members=self.members).main

    @property
    def resource(self) -> Resource:
        return memory_of(self.scope)

    @property
    def gained(self) -> float:
        return sum(growth.gained for growth in self.rush.growers.values())

    @property
    def margin(self) -> float:
        """The room at which a restart is due."""
        rush, most = self.rush, near_enough(self.threshold)
        wanted = _MARGIN_SECONDS * rush.bytes_per_second + rush.step
        wanted += _MARGIN_OF_SWING * rush.swing + _MARGIN_OF_GAIN * self.gained
        return min(max(wanted, most / 3), most)

    @property
    def brink(self) -> float:
        """The room at which even an actor that seems to be loading is restarted."""
        wanted = _BRINK_SECONDS * self.rush.bytes_per_second + self.rush.step
        return min(wanted, _BRINK_SHARE * self.threshold)

    def room(self, usage: int, age: float) -> float:
        """Returns the room that the job's next peak will leave, be it a cycle's or a phase's."""
        rush = self.rush
        peak = min(rush.peak + rush.bytes_per_second * age, usage + rush.swing)
        leak_rate = sum(growth.bytes_per_second for growth in rush.growers.values())
        return self.threshold - max(usage, peak, rush.phase_peak + leak_rate * age)

    def unexplained(self, usage: int, age: float) -> float:
        """Returns the usage that neither the growers nor the job's own peaks account for."""
        rush = self.rush
        peak = max(rush.peak, rush.phase_peak)
        return max(0.0, usage - peak - rush.step - 2 * rush.bytes_per_second * age)


def find_threats(snapshot: Snapshot, outlook: Outlook) -> Iterator[Threat]:
    for scope in snapshot.scopes:
        if rush := outlook.rushes.get(memory_of(scope.name)):
            members = {group.labels: group.processes for group in snapshot.groups}
            yield Threat(scope.name, scope.kill_threshold, rush, members)


def is_worth_a_sweep(
    snapshot: Snapshot, outlook: Outlook, usage: Callable[[str], int | None], caps: Iterable[Cap]
) -> bool:
    """Whether usage has moved or is near the threshold, so that the usual sweeps are too rare."""
    least_cap = min((cap.size for cap in caps), default=math.inf)
    for scope in snapshot.scopes:
        used = usage(scope.name) or 0
        if abs(used - scope.used) > _SWEEP_MOVE * min(scope.kill_threshold - used, least_cap):
            return True
    return any(
        max(each.rush.peak, each.rush.phase_peak) + 4 * each.margin > each.threshold
        for each in find_threats(snapshot, outlook)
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
    """Returns the suspects whose growth is the cause, the one that has leaked most first.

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
    """Returns the suspects' classes that have half of all the growth, by rate or by gain.

    Each must also have gained more than others have just taken without a climb.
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
    """Returns the actors that hold over half of their cap, the furthest past it first."""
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
    """Whether it is a worker or driver and, under `run`, one of that job's own."""
    is_ours = snapshot.job is None or process.key in snapshot.job.processes
    return is_ours and process.labels.role in ("actor", "task", "driver")


def decide(
    targets: Iterable[Target],
    settings: GuardSettings,
    states: Mapping[Identity, ActorState],
    given_up: Collection[GroupLabels],
) -> Decision:
    """Returns the first target that would come back after a restart, and why others would not."""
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


@dataclass
class _Lives:
    """What the earlier lives of one actor have shown."""

    size_before_leak: float = 0.0
    in_first_call: int = 0  # how many in a row were ended there


class RestartRecord:
    """The guard's restarts so far, and when they are reason to give up on a class."""

    def __init__(self) -> None:
        self._restarts: deque[tuple[float, GroupLabels, str]] = deque()
        self._in_vain: Counter[GroupLabels] = Counter()
        self._actors: dict[str, _Lives] = {}  # by actor id, the latest restarted last
        self.given_up: set[GroupLabels] = set()

    def add(self, target: Target, now: float, is_replaced: bool) -> None:
        """An actor that `is_replaced` comes back under another id, as a Serve replica does."""
        actor_id = target.process.labels.actor_id
        lives = self._actors[actor_id] = self._actors.pop(actor_id, _Lives())
        lives.in_first_call = lives.in_first_call + 1 if target.in_first_call else 0
        if target.growth:
            size = target.held - target.growth.gained
            lives.size_before_leak = min(size, lives.size_before_leak or size)
        if len(self._actors) > _MOST_ACTORS:
            del self._actors[next(iter(self._actors))]
        self._restarts.append((now, target.process.group, "" if is_replaced else actor_id))
        while self._restarts[0][0] < now - _LOOPS[-1][1]:
            self._restarts.popleft()

    def size_before_leak(self, process: Identity) -> float:
        """Returns what an earlier life held before it leaked, or 0. A new one loads as much."""
        return self._actors.get(process.labels.actor_id, _Lives()).size_before_leak

    def loop(self, target: Target, now: float, members: int) -> str | None:
        """Returns why one more restart of this actor would be a loop, if it would."""
        process = target.process
        actor_id = process.labels.actor_id
        lives = self._actors.get(actor_id, _Lives())
        if target.in_first_call and lives.in_first_call >= _MOST_IN_FIRST_CALL:
            return (
                f"one of its actors ran out of memory {_MOST_IN_FIRST_CALL + 1} times in one call."
                " Give it more memory, or split that call into shorter ones"
            )
        # Replaced actors cannot be told apart, so their restarts are shared among the members.
        shares = {actor_id: 1.0, "": 1 / members}
        for most, seconds in (*_LOOPS, _CAP_LOOP) if target.cap else _LOOPS:
            recent = (each for each in self._restarts if now - each[0] <= seconds)
            if (
                sum(shares.get(id_, 0) for _, group, id_ in recent if group == process.group)
                >= most
            ):
                why = f"one of its actors was restarted {most} times in {duration(seconds)}"
                return f"{why}. Raise its cap" if target.cap else why
        return None

    def is_in_vain(self, group: GroupLabels, memory_came_back: bool) -> bool:
        """Notes how a restart turned out, and tells whether restarts do not help."""
        self._in_vain[group] = 0 if memory_came_back else self._in_vain[group] + 1
        return self._in_vain[group] >= _MOST_IN_VAIN
