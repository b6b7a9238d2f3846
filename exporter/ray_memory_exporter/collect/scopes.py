"""Samples each scope once a second, for its peak and for the kernel's kills."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import CONTAINER, HOST, EventReading, ScopeReading
from ray_memory_exporter.ray.placement import Placement
from ray_memory_exporter.sources.cgroup import Cgroup
from ray_memory_exporter.sources.system import System, Usage
from ray_memory_exporter.support.peak import Peak

_LINGER_SECONDS = 30.0  # after its last raylet, for the kill that ended it
_SIDECAR_MEMORY_SECONDS = 3600.0
_FAST_MOVE = 0.005  # of the limit
_FAST_MOVE_FLOOR = 32 << 20


class Tenant(NamedTuple):
    """A live raylet's claim on a scope."""

    scope: str
    placement: Placement
    pid_namespace: str
    counts_active_cache: bool


class _Pool:
    def __init__(self) -> None:
        self.tenant: Tenant | None = None
        self.tenant_seen = 0.0
        self.pod = ("", "")
        self.usage: Usage | None = None
        self.peak = Peak()
        # The most and, negated, the least that sweeps have lately seen it hold.
        self.most_swept, self.least_swept = Peak(), Peak()
        self.extremes: tuple[int, int] | None = None
        self.fast_samples: deque[int] = deque(maxlen=1000)  # from the thread that samples calls
        self.kills: int | None = None
        self.parent_kills: int | None = None

    def has_left_its_range(self) -> bool:
        if self.usage is None:
            return False
        margin = max(_FAST_MOVE * self.usage.limit, _FAST_MOVE_FLOOR)
        low, high = -self.least_swept.value, self.most_swept.value
        return not low - margin <= self.usage.held <= high + margin


class Scopes:
    def __init__(
        self, system: System, events: deque[EventReading], kills: int | None = None
    ) -> None:
        """`kills` is the machine's count from which on the kernel's kills are news."""
        self._system, self._events = system, events
        self._machine: dict[str, _Pool] = {}
        self._cgroups: dict[str, _Pool] = {}
        self._host_tenants: list[Tenant] = []
        self._host_pod = ("", "")
        self._container_seen = self._neighbour_seen = float("-inf")
        self._counts_swap = False
        self._machine_kills = kills
        self._unclaimed_kills = 0
        self.problems: list[Blind] = []
        # The last one read. Without it, any cgroup's limit would seem to bind, however large.
        self.host_limit: int | None = None
        # Such a GPU, as GB10 is, takes the machine's memory, and no cgroup is charged for it. So
        # the machine can fill although the job keeps within its own limit.
        self.has_gpu_without_memory = False

    def _publishes_host(self) -> bool:
        """Whether the machine is a scope. It is not for a sidecar, nor one Slurm job of several.

        A sidecar stays one while Ray's container restarts.
        """
        is_sidecar = self._system.uptime() - self._container_seen < _SIDECAR_MEMORY_SECONDS
        is_one_of_several = self._has_neighbour() and bool(self._cgroups)
        return bool(self._host_tenants) or not (is_sidecar or is_one_of_several)

    def _has_neighbour(self) -> bool:
        return self._system.uptime() - self._neighbour_seen < _LINGER_SECONDS

    def assign(
        self, tenants: Sequence[Tenant], vacated: Iterable[str], has_neighbour: bool
    ) -> None:
        """Takes the raylets' scopes. `vacated` are those that one left, because a limit changed.

        A neighbour is another Slurm job than the exporter's own.
        """
        now = self._system.uptime()
        self._neighbour_seen = now if has_neighbour else self._neighbour_seen
        watching_host = (each.placement for each in tenants if not each.placement.watched_limit)
        self._counts_swap = any(each.settings.counts_swap for each in watching_host)
        self._host_tenants = [tenant for tenant in tenants if tenant.scope == HOST]
        if beside := [tenant for tenant in self._host_tenants if not tenant.pid_namespace]:
            self._host_pod = _common_pod(beside)  # for a sidecar in a pod that has no limit
        for name in vacated:
            self._cgroups.pop(name, None)
        for tenant in tenants:
            if tenant.scope != HOST:
                pool = self._cgroups.setdefault(tenant.scope, _Pool())
                pool.tenant, pool.tenant_seen = tenant, now
                pool.pod = _common_pod(each for each in tenants if each.scope == tenant.scope)
        for name, pool in list(self._cgroups.items()):
            if name == CONTAINER:
                self._container_seen = now
            elif now - pool.tenant_seen > _LINGER_SECONDS:
                del self._cgroups[name]

    def sample(self) -> None:
        now, self.problems = self._system.uptime(), []
        try:
            machine = self._machine_usage()
        except (OSError, KeyError) as error:
            machine, self.problems = {}, [Blind.reading("the machine's memory", error)]
        if HOST in machine:
            self.host_limit = machine[HOST].limit
        for name in {**self._machine, **machine}:
            _record(self._machine.setdefault(name, _Pool()), machine.get(name), now)
        kills = self._system.kernel_kills()
        if kills is not None:
            if self._machine_kills is not None:
                self._unclaimed_kills += kills - self._machine_kills
            self._machine_kills = kills
        for name, pool in list(self._cgroups.items()):
            self._sample_cgroup(name, pool, now)
        if self._unclaimed_kills > 0:
            if self._host_tenants or (self._publishes_host() and not self._has_neighbour()):
                self._events.append(EventReading("kernel_oom_kill", self._unclaimed_kills, HOST))
            self._unclaimed_kills = 0

    def _machine_usage(self) -> Mapping[str, Usage]:
        pools = self._system.memory()
        return (
            {name: each.with_swap() for name, each in pools.items()} if self._counts_swap else pools
        )

    def _sample_cgroup(self, name: str, pool: _Pool, now: float) -> None:
        assert pool.tenant and pool.tenant.placement.cgroup
        placement, cgroup = pool.tenant.placement, pool.tenant.placement.cgroup
        parent_kills = _kills([placement.parent_cgroup]) if placement.parent_cgroup else None
        new_kills = 0
        try:
            _record(pool, cgroup.usage(pool.tenant.counts_active_cache), now)
            kills = _kills(placement.kill_counters)
            if kills is not None:
                new_kills = 0 if pool.kills is None else max(0, kills - pool.kills)
                pool.kills = kills
        except ValueError:
            pass  # A file caught in mid-write, as only a stand-in's can be.
        except OSError as error:
            pool.usage = None
            if not _has_vanished(cgroup):
                self.problems.append(Blind.reading(cgroup.folder.path, error))
                return
            # Its counter went with it. A kill in its last second shows further up.
            del self._cgroups[name]
            new_kills = max(0, self._unclaimed_kills)
            if parent_kills is not None and pool.parent_kills is not None:
                new_kills = parent_kills - pool.parent_kills
        pool.parent_kills = parent_kills
        if new_kills > 0:
            self._events.append(EventReading("kernel_oom_kill", new_kills, name))
            # Can go below 0 for a moment, when the kill falls between the two readings.
            self._unclaimed_kills -= new_kills

    def usage_now(self, scope: str) -> int | None:
        """Reads a scope's usage afresh, or returns None. Any thread may call it."""
        pool = self._cgroups.get(scope)
        try:
            if pool and (tenant := pool.tenant) and tenant.placement.cgroup:
                usage = tenant.placement.cgroup.usage(tenant.counts_active_cache)
            else:
                usage = self._machine_usage().get(scope)
        except (OSError, KeyError, ValueError):
            return None
        return usage.used if usage else None

    def sample_extremes(self) -> None:
        """Samples each scope between the usual samples. Any thread may call it."""
        for name, pool in self._published().items():
            if (used := self.usage_now(name)) is not None:
                pool.fast_samples.append(used)

    def note_peak(self, scope: str, used: int) -> None:
        if pool := self._cgroups.get(scope) or self._machine.get(scope):
            pool.peak.add(self._system.uptime(), used)

    def _published(self) -> dict[str, _Pool]:
        has_host = self._publishes_host() or self.has_gpu_without_memory
        return (self._machine if has_host else {}) | self._cgroups

    def left_its_range(self) -> bool:
        """Whether any scope has moved to a level that no sweep of the last minute saw.

        A training job rises and falls all the time, and a sweep at each move would add nothing.
        """
        return any(pool.has_left_its_range() for pool in self._published().values())

    def read(self) -> list[ScopeReading]:
        readings, now = [], self._system.uptime()
        for name, pool in self._published().items():
            if pool.usage is None:
                continue
            while pool.fast_samples:
                _widen(pool, pool.fast_samples.pop(), now)
            pool.most_swept.add(now, pool.usage.held)
            pool.least_swept.add(now, -pool.usage.held)
            extremes, pool.extremes = pool.extremes, None
            figures = name, pool.usage.used, pool.peak.value, pool.usage.limit
            if pool.tenant and (cgroup := pool.tenant.placement.cgroup):
                namespace = pool.tenant.pid_namespace if cgroup.is_top else ""
                readings.append(ScopeReading(*figures, cgroup.path, namespace, *pool.pod, extremes))
            else:
                readings.append(ScopeReading(*figures, None, "", *self._host_pod, extremes))
        return readings


def _common_pod(tenants: Iterable[Tenant]) -> tuple[str, str]:
    """Returns the pod of a scope's raylets, or blanks if they are in several."""
    pods = {(each.placement.ray_pod, each.placement.ray_namespace) for each in tenants}
    return pods.pop() if len(pods) == 1 else ("", "")


def _record(pool: _Pool, usage: Usage | None, now: float) -> None:
    pool.usage = usage
    if usage:
        _widen(pool, usage.used, now)


def _widen(pool: _Pool, used: int, now: float) -> None:
    pool.peak.add(now, used)
    low, high = pool.extremes or (used, used)
    pool.extremes = min(low, used), max(high, used)


def _kills(cgroups: Iterable[Cgroup]) -> int | None:
    try:
        return sum(cgroup.kernel_kills() for cgroup in cgroups)
    except OSError:
        return None


def _has_vanished(cgroup: Cgroup) -> bool:
    try:
        cgroup.folder.stat("memory.stat")
    except OSError:
        return True
    return False
