"""Puts each allocator's figures on its card and with its owner, and each rise on its call."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ray_memory_exporter.attribution.calls import known_method
from ray_memory_exporter.attribution.owners import Owners
from ray_memory_exporter.model.gpu_readings import Allocator, Device, GpuCall, GpuProcess
from ray_memory_exporter.model.readings import GpuReading, Process, ProcessKey, Readings
from ray_memory_exporter.model.snapshot import Call, Change, GpuLabels, Identity

_WAITING_SECONDS = 60.0  # for the call that a rise belongs to
_CONTEXT = 1 << 30  # the most that CUDA itself takes for a process
_NOTHING = Allocator(0, 0)


def card_of(device: Device, pid: int, gpus: Sequence[GpuReading]) -> tuple[GpuLabels, int | None]:
    """The card that a process's device is, and what the driver says the process holds of it.

    A number in CUDA_VISIBLE_DEVICES comes last, since CUDA and NVML may count in different orders.
    """
    own = [gpu for gpu in gpus if pid in gpu.by_pid]
    found = (
        [gpu for gpu in gpus if device.uuid and gpu.uuid.endswith(device.uuid)]
        or [gpu for gpu in gpus if "-" in device.name and gpu.uuid.startswith(device.name)]
        or (own if len(own) == 1 else [gpu for gpu in gpus if gpu.gpu == device.name])
    )
    if not found:  # NVML does not know it: it is another maker's, say.
        return GpuLabels(device.name, device.uuid), None
    return GpuLabels(found[0].gpu, found[0].uuid), found[0].by_pid.get(pid)


@dataclass
class Sweep:
    """Whose each process was in one sweep."""

    readings: Readings
    owners: Owners
    identities: Iterable[Identity]

    @cached_property
    def _by_key(self) -> dict[ProcessKey, Identity]:
        return {each.key: each for each in self.identities}

    def living(self, pid: int) -> Process | None:
        process = self.readings.processes.get(pid)
        return process if process and process.anonymous else None

    def owner_of(self, pid: int) -> Identity | None:
        process = self.living(pid)
        return self._by_key.get(self.owners[process.key].key) if process else None


@dataclass
class _Tenancy:
    """One process on one card."""

    published: Allocator = _NOTHING
    held: int | None = None
    outside: int = 0  # what it held beside the allocator, when last nothing was asleep
    resident: Allocator = _NOTHING

    def see(self, published: Allocator, held: int | None) -> None:
        # The driver is not read in the same instant. So beyond private pools, which is where
        # engines sleep, a shortfall counts only once it has lasted.
        has_lasted = (published.reserved, held) == (self.published.reserved, self.held)
        most = max(published.private_pools, self.resident.asleep)
        self.resident = self.without_asleep(published, held, None if has_lasted else most)
        if held is not None and held >= published.reserved:
            self.outside = held - published.reserved
        self.published, self.held = published, held

    def without_asleep(self, of: Allocator, held: int | None, most: int | None = None) -> Allocator:
        if held is None or held >= of.reserved:
            return of
        shortfall = of.reserved - held
        asleep = max(shortfall, min(shortfall + self.outside, of.private_pools))
        if asleep < of.private_pools < asleep + _CONTEXT:  # What remains is no pool's.
            asleep = of.private_pools
        asleep = asleep if most is None else min(asleep, most)
        reserved, allocated = of.reserved - asleep, max(0, of.allocated - asleep)
        fragments, pools = (
            min(of.fragments, reserved - allocated),
            max(0, of.private_pools - asleep),
        )
        return Allocator(allocated, reserved, fragments, pools, asleep, of.retries, of.errors)


@dataclass
class _Owner:
    """A process and its children. Its counts outlast them, and a job that resets PyTorch's."""

    counts: dict[GpuLabels, tuple[int, int]] = field(default_factory=dict)  # retries and errors
    # The rises that no call has claimed yet, in order, by method, GPU and end: None while it runs.
    rises: dict[tuple[str, GpuLabels, float | None], GpuCall] = field(default_factory=dict)
    kept: dict[tuple[str, GpuLabels], int] = field(default_factory=dict)  # claimed, by method


class Allocators:
    def __init__(self) -> None:
        self._tenancies: dict[tuple[int, GpuLabels], _Tenancy] = {}
        self._owners: dict[ProcessKey, _Owner] = {}
        self._sweeps: list[Sweep] = []  # this one, then the one before
        self.by_owner: dict[Identity, dict[GpuLabels, Allocator]] = {}
        self.pinned: dict[Identity, int] = {}

    def last_sight(self, pid: int) -> Sweep | None:
        """A process that has failed is often gone by the next sweep."""
        return next((sweep for sweep in self._sweeps if sweep.living(pid)), None)

    def owner_of(self, pid: int) -> Identity | None:
        sweep = self.last_sight(pid)
        return sweep.owner_of(pid) if sweep else None

    def known_processes(self) -> dict[int, Process]:
        return {
            pid: p
            for sweep in self._sweeps[::-1]
            for pid in sweep.readings.processes
            if (p := sweep.living(pid))
        }

    def update(self, sweep: Sweep) -> None:
        readings = sweep.readings
        # A node without GPUs keeps no second table of its processes.
        self._sweeps = [sweep, *self._sweeps[:1]] if readings.gpus or readings.gpu_processes else []
        tenancies, self._tenancies = self._tenancies, {}
        owners, self._owners, self.by_owner, self.pinned = self._owners, {}, {}, {}
        for process in readings.gpu_processes:
            if not (identity := self.owner_of(process.pid)):
                continue
            owner = self._owners.setdefault(identity.key, owners.get(identity.key) or _Owner())
            self._take_rises(owner, identity, process, readings)
            for device, published in process.allocators.items():
                gpu, held = card_of(device, process.pid, readings.gpus)
                key = process.pid, gpu
                tenancy = self._tenancies[key] = tenancies.get(key) or _Tenancy()
                retries, errors = owner.counts.get(gpu, (0, 0))
                owner.counts[gpu] = (
                    retries + _increase(tenancy.published.retries, published.retries),
                    errors + _increase(tenancy.published.errors, published.errors),
                )
                if process.is_alive:
                    tenancy.see(published, held)
                    by_gpu = self.by_owner.setdefault(identity, {})
                    sizes = zip(by_gpu.get(gpu, _NOTHING), tenancy.resident, strict=True)
                    by_gpu[gpu] = Allocator(*map(sum, sizes))
                else:
                    tenancy.published = published
            if process.is_alive and process.pinned is not None:
                self.pinned[identity] = self.pinned.get(identity, 0) + process.pinned
        for identity, by_gpu in self.by_owner.items():
            for gpu, summed in by_gpu.items():
                retries, errors = self._owners[identity.key].counts[gpu]
                by_gpu[gpu] = summed._replace(retries=retries, errors=errors)

    def resident(
        self, pid: int, gpu: GpuLabels, held: int | None, published: Allocator | None = None
    ) -> Allocator | None:
        """Returns a process's figures, by default its latest, less what `held` shows is asleep."""
        tenancy = self._tenancies.get((pid, gpu))
        published = published or (tenancy.published if tenancy else None)
        return (tenancy or _Tenancy()).without_asleep(published, held) if published else None

    def _take_rises(
        self, owner: _Owner, identity: Identity, process: GpuProcess, readings: Readings
    ) -> None:
        recent = readings.time - _WAITING_SECONDS
        owner.rises = {k: c for k, c in owner.rises.items() if not c.ended or c.ended > recent}
        for call in process.calls:
            gpu, _ = card_of(call.device, process.pid, readings.gpus)
            method = known_method(call.method, identity)
            # A call's end can be overwritten unread. One that still runs is published again.
            owner.rises.pop((method, gpu, None), None)
            owner.rises[method, gpu, call.ended] = call

    def measured(self, calls: Sequence[Call]) -> Sequence[Call]:
        """The same calls with their `gpus`. What a child allocates meanwhile is not measured."""
        if not self._owners:
            return calls
        changes: list[dict[GpuLabels, Change]] = [{} for _ in calls]
        places: dict[tuple[ProcessKey, str], list[int]] = {}
        for place, call in enumerate(calls):
            places.setdefault((call.process.key, call.method), []).append(place)
        for (key, method), own in places.items():
            if owner := self._owners.get(key):
                self._claim(owner, key[0], method, {p: calls[p] for p in own}, changes)
        moved = [(call, c) for call, c in zip(calls, changes, strict=True) if c]
        return [
            call._replace(gpus={g: _joined(call, g, c, moved) for g, c in own.items()})
            for call, own in zip(calls, changes, strict=True)
        ]

    def _claim(
        self,
        owner: _Owner,
        pid: int,
        method: str,
        calls: Mapping[int, Call],
        changes: list[dict[GpuLabels, Change]],
    ) -> None:
        """Gives each of a method's rises to the call that it lies in, or else to the nearest."""
        counted = dict(owner.kept)  # Each rise has the total of all the method's calls until then.
        for key, rise in [(key, rise) for key, rise in owner.rises.items() if key[0] == method]:
            gpu, middle = key[1], (rise.began + (rise.ended or rise.began)) / 2
            place = min(calls, key=lambda each: _distance(calls[each], middle))
            if not rise.ended and calls[place].ended:
                continue  # It belongs to a call that has only just begun.
            kept, counted[method, gpu] = rise.kept - counted.get((method, gpu), 0), rise.kept
            if rise.ended and calls[place].ended:
                owner.kept[method, gpu] = owner.rises.pop(key).kept
            tenancy = self._tenancies.get((pid, gpu)) or _Tenancy()
            level = max(0, rise.level - tenancy.resident.asleep)
            so_far = changes[place].get(gpu) or Change(level, 0, 0, 0)
            most = max(so_far.rise, rise.rise)
            changes[place][gpu] = Change(so_far.level, most, so_far.kept + kept, most)
        for (holder, gpu), tenancy in self._tenancies.items():
            # A method that has never moved memory publishes nothing.
            for place in calls if holder == pid and (method, gpu) not in owner.kept else ():
                changes[place].setdefault(gpu, Change(tenancy.resident.allocated, 0, 0, 0))


def _increase(before: int, now: int) -> int:
    return now - before if now >= before else now


def _distance(call: Call, time: float) -> float:
    return max(0.0, call.began - time, time - (call.ended or time))


def _joined(
    call: Call, gpu: GpuLabels, change: Change, others: list[tuple[Call, dict[GpuLabels, Change]]]
) -> Change:
    """Adds to a change the rises of the same method in the group's other processes on the card."""
    middle = (call.began + (call.ended or call.began)) / 2
    rises = {
        other.process: changes[gpu].rise
        for other, changes in others
        if gpu in changes
        and (other.method, other.process.group) == (call.method, call.process.group)
        and not _distance(other, middle)
    }
    return change._replace(joint_rise=sum((rises | {call.process: change.rise}).values()))
