"""How full things are right now, in words: the backstop behind the forecast's warnings."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple

from ray_memory_exporter.attribution.group_sums import UNATTRIBUTED
from ray_memory_exporter.forecast.blame import grower
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.history.levels import Level, Resource, Subject, object_levels, objects_of
from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.condition import Condition, notice_of
from ray_memory_exporter.notices.leaks import spill_bytes
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.support.text import size

# A group is named beside the largest process only if it holds this many times as much.
_NOTABLE_GROUP = 1.2


class JudgedLevels(NamedTuple):
    """What the last sweep's levels came to. Views show this, and judge nothing again."""

    thresholds: LevelThresholds = LevelThresholds()
    crossed: Mapping[Resource, Condition] = {}  # however briefly


class FullByDesign:
    """Finds the GPUs that were already nearly full long ago: the job has lived with that."""

    def __init__(self, thresholds: LevelThresholds) -> None:
        self._thresholds = thresholds
        self._full_at: dict[Resource, deque[float]] = {}  # at most one time in each minute

    def gpus(self, snapshot: Snapshot) -> Iterator[Resource]:
        t, now = self._thresholds, snapshot.time
        for gpu in snapshot.gpus:
            times = self._full_at.setdefault(resource := Resource("gpu", gpu.labels), deque())
            is_due = not times or now - times[-1] >= 60
            if is_due and gpu.used >= t.gpu_high_ratio * gpu.capacity:
                times.append(now)
            while times and now - times[0] > t.gpu_by_design_seconds + t.gpu_was_full_seconds:
                times.popleft()
            if times and now - times[0] >= t.gpu_by_design_seconds:
                yield resource


class Largest(NamedTuple):
    kind: Literal["process", "group", "owner"]
    name: str
    size: int


def level_conditions(
    snapshot: Snapshot, levels: Sequence[Level], outlook: Outlook, t: LevelThresholds
) -> dict[Resource, Condition]:
    """The condition of each resource that is over one of its thresholds."""
    return {
        level.resource: condition
        for level in levels
        for condition in _of_level(level, snapshot, outlook, t)
    }


def largest_holders(level: Level, snapshot: Snapshot) -> Iterator[Largest]:
    """The largest process, and the largest group where that says more; for a store, the owner."""
    if level.resource.kind == "object_store":
        if any((owned := owners(level.resource, snapshot).processes).values()):
            owner = max(owned, key=owned.__getitem__)
            yield Largest("owner", wording.process_name(owner), owned[owner])
    elif level.resource.kind in ("memory", "gpu"):
        process, most = max(_processes(level, snapshot), key=itemgetter(1), default=(None, 0))
        if process:
            yield Largest("process", wording.process_name(process), most)
        group, held = max(level.groups.items(), key=itemgetter(1), default=(None, 0))
        if group and held > _NOTABLE_GROUP * most:
            unseen = " (outside every visible process)" if group.role == UNATTRIBUTED else ""
            yield Largest("group", group.group + unseen, held)


def owners(store: Resource, snapshot: Snapshot) -> Level:
    """Returns what the processes beside an object store or a spill folder own."""
    own = objects_of(store.labels[0])
    return next((each for each in object_levels(snapshot) if each.resource == own), Level(own, 0))


def _processes(level: Level, snapshot: Snapshot) -> Iterable[tuple[Identity, int]]:
    """With those of the scopes within it, such as the job of `run --memory-limit`."""
    if level.resource.kind != "memory" or len(snapshot.scopes) == 1:
        return level.processes.items()
    (own,) = level.resource.labels
    scopes = {own, *(name for name, around in snapshot.scopes_around().items() if around == own)}
    return (each for each in snapshot.memory_by_process.items() if each[0].labels.scope in scopes)


def _holders(level: Level, snapshot: Snapshot, outlook: Outlook) -> list[str]:
    """The largest may be flat, so whoever grows comes first."""
    lines = [
        f"The largest {each.kind} is {each.name} with {size(each.size)}."
        for each in largest_holders(level, snapshot)
    ]
    is_store = level.resource.kind == "object_store"
    found = grower(owners(level.resource, snapshot) if is_store else level, outlook)
    # A scope within it, such as the job of `run --memory-limit`, names nobody.
    if found and wording.holder_name(found[0]) not in snapshot.scopes_around():
        name, rate = wording.holder_name(found[0]), wording.rate(found[1])
        lines.insert(
            0, f"The objects of {name} grow {rate}." if is_store else f"{name} grows {rate}."
        )
    return lines


def _of_level(
    level: Level, snapshot: Snapshot, outlook: Outlook, t: LevelThresholds
) -> Iterator[Condition]:
    kind, used, capacity = level.resource.kind, level.used, level.capacity
    if kind == "spill":
        yield from _spilling(level, snapshot, outlook, t)
    elif not capacity:
        return
    elif kind == "memory":
        yield from _memory(level, snapshot, outlook, t)
    elif kind == "gpu" and used >= t.gpu_high_ratio * capacity:
        holders = _holders(level, snapshot, outlook)
        yield _full(level, snapshot, "RayGpuMemoryHigh", holders, t.gpu_high_for_seconds, t)
    elif kind == "disk" and not wording.is_rays_disk(level.resource, snapshot):
        return  # Its share says nothing: the last percent of a shared disk can last for months.
    elif kind == "disk" and used >= min(t.disk_critical_ratio * capacity, level.threshold):
        details = _disk_details(level, snapshot, outlook)
        yield _full(level, snapshot, "RayDiskCritical", details, t.disk_critical_for_seconds, t)
    elif kind == "object_store" and used >= t.object_store_full_ratio * capacity:
        owner = _holders(level, snapshot, outlook)
        yield _full(level, snapshot, "RayObjectStoreFull", owner, t.object_store_for_seconds, t)


def _memory(
    level: Level, snapshot: Snapshot, outlook: Outlook, t: LevelThresholds
) -> Iterator[Condition]:
    limit, peak = level.capacity, max(level.used, *(level.extremes or (0,)))
    critical = min(t.memory_critical_ratio * limit, level.threshold)
    if peak >= critical - t.memory_high_margin_ratio * limit:
        alert = "RayMemoryCritical" if peak >= critical else "RayMemoryHigh"
        details = [f"The kill threshold is {wording.percent(level.threshold / limit)}."]
        largest = max((held for _, held in _processes(level, snapshot)), default=0)
        if peak - level.used <= min(0.1 * peak, largest / 2):
            details += _holders(level, snapshot, outlook)
        else:  # Whoever made the peak no longer holds it.
            details.append(f"It has since fallen to {wording.percent(level.used / limit)}.")
        yield _full(level._replace(used=peak), snapshot, alert, details, 0, t)


def _full(
    level: Level,
    snapshot: Snapshot,
    alert: str,
    details: Sequence[str],
    wait: float,
    t: LevelThresholds,
) -> Condition:
    kind, labels = level.resource
    name = wording.capitalized(wording.resource_name(level.resource, snapshot))
    text = f"{name} is at {wording.percent(level.used / level.capacity)} of {size(level.capacity)}."
    scope = labels[0] if kind in ("memory", "object_store") else ""
    return Condition(
        ("full", kind, *labels),
        notice_of(snapshot, alert, text, details, scope=scope),
        f"{name} has room again{', or is full by design' if kind == 'gpu' else ''}.",
        wait,
        t.resolve_seconds,
        covers=[("filling", kind, *labels)] if kind == "disk" else (),
    )


def _disk_details(level: Level, snapshot: Snapshot, outlook: Outlook) -> list[str]:
    details = [
        f"Above {wording.percent(level.threshold / level.capacity)}, tasks fail if Ray must spill."
    ]
    if growth := outlook.rate(Subject(level.resource)):
        details.append(f"It fills by {wording.rate(growth)}.")
    if writer := snapshot.writers.get(level.resource.labels[0]):
        details.append(f"{writer.name} writes {size(writer.size)} to it at a time.")
    if spilled := spill_bytes(level.resource, snapshot):
        details.append(f"Ray's spill files hold {size(spilled)}.")
    return details


def _spilling(
    level: Level, snapshot: Snapshot, outlook: Outlook, t: LevelThresholds
) -> Iterator[Condition]:
    growth = outlook.rate(Subject(level.resource))
    if growth >= t.spill_bytes_per_second:
        scope, *_, device = level.resource.labels
        ray = f"Ray on {wording.place(scope, snapshot)}"
        text = f"{ray} spills {wording.rate(growth)} to {device}."
        store = Level(Resource("object_store", level.resource.labels[:-1]), 0)
        owner = _holders(store, snapshot, outlook)
        yield Condition(
            ("spilling", *level.resource.labels),
            notice_of(snapshot, "RayObjectStoreSpilling", text, owner, scope=scope),
            f"{ray} no longer spills fast.",
            t.object_store_for_seconds,
            t.resolve_seconds,
        )
