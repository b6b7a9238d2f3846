"""Turns each new reading, with the history behind it, into an Outlook."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.fitted import RULE
from ray_memory_exporter.forecast.headroom import Headroom
from ray_memory_exporter.forecast.outlook import (
    EarlyWarning,
    Exhaustion,
    Growth,
    Outlook,
    Phase,
    Rush,
)
from ray_memory_exporter.forecast.rule import Rule
from ray_memory_exporter.forecast.rush import find_rush
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.sums import of_spill, with_sums
from ray_memory_exporter.forecast.trend import LEAST_GAIN
from ray_memory_exporter.forecast.watch import LeakWatch
from ray_memory_exporter.history.levels import Holder, Level, Resource, Subject, objects_of
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import Identity

_GROWTH_SECONDS = 4.0  # Growth is worked out again at most this often.
_UNREAD_SECONDS = 300.0  # A warning outlasts this long a failure to read its resource.
_STILL = LEAST_GAIN // 8


@dataclass
class ResourceForecast:
    """What is kept of one resource from one reading to the next."""

    watch: LeakWatch
    headroom: Headroom
    read_at: float = 0.0
    used: int = 0
    growth: dict[Holder, Growth] = field(default_factory=dict)
    # The size at which each holder was last found not to grow.
    still_at: dict[Holder, int] = field(default_factory=dict)

    @property
    def warnings(self) -> list[EarlyWarning]:
        """Its warnings. A phase's warning replaces any leak's warning that names nobody."""
        warnings = _without_unproven_leaks(list(self.watch.warnings), self.used)
        if (of_phase := self.headroom.warning) is None:
            return warnings
        return [*(each for each in warnings if each.subject.holder), of_phase]

    @property
    def exhaustion(self) -> Exhaustion | None:
        """When its floor's growth will fill it, or a phase will not fit if that is sooner."""
        of_floor, of_phase = self.watch.exhaustion, self.headroom.exhaustion
        if of_floor and of_phase and of_phase.bytes_per_second:
            return min(of_floor, of_phase)
        return of_floor or of_phase


class Forecaster:
    """Forecasts every resource. `warnings` are those that stood before a restart."""

    def __init__(
        self,
        history: History,
        settings: ForecastSettings,
        warnings: Sequence[EarlyWarning] = (),
        buffers: Sequence[Buffer] = (),
        rule: Rule = RULE,
    ) -> None:
        self._history, self._settings, self._buffers, self._rule = history, settings, buffers, rule
        self._restored = list(warnings)
        self._known: dict[Resource, ResourceForecast] = {}
        self._grown_at = 0.0

    def warn(self, now: float, level: Level) -> ResourceForecast:
        """Returns the warnings alone, for one resource. `update` raises exactly the same ones."""
        return self._warn(Scene(self._history, level, now, self._buffers))

    def update(self, now: float, levels: Sequence[Level], *, with_rushes: bool = False) -> Outlook:
        """Returns the outlook, after the history has recorded those levels."""
        is_due = not 0 <= now - self._grown_at < _GROWTH_SECONDS
        if is_due:
            self._grown_at = now
        growth: dict[Subject, Growth] = {}
        rushes: dict[Resource, Rush] = {}
        for level in levels:
            resource = level.resource
            scene = Scene(self._history, level, now, self._buffers, levels)
            known = self._warn(scene)
            if is_due and resource.kind not in ("overflows", "gpu_cache"):  # No view shows those.
                known.growth = dict(_growth(scene, known))
            # A warning's growth stands through a pause, as its time left does.
            warned = {warning.subject.holder: warning.growth for warning in known.watch.warnings}
            held = {h: g for h, g in (known.growth | warned).items() if scene.held(h) is not None}
            growth |= {Subject(resource, h): g for h, g in with_sums(scene, held).items()}
            if with_rushes and resource.kind == "memory":
                steady = sum(
                    g.bytes_per_second for h, g in known.growth.items() if h in scene.level.groups
                )
                if rush := find_rush(scene, steady, known.headroom.phases, bool(warned)):
                    rushes[resource] = rush
        for level in (each for each in levels if each.resource.kind == "spill"):
            spill, owned = Subject(level.resource), Subject(objects_of(level.resource.labels[0]))
            if spill in growth or owned not in growth:
                continue
            if spilled := of_spill(Scene(self._history, level, now).trace(), growth[owned]):
                growth[spill] = spilled
        self.forget(
            r for r, known in self._known.items() if abs(now - known.read_at) > _UNREAD_SECONDS
        )
        ends = {r: end for r, known in self._known.items() if (end := known.exhaustion)}
        # A full object store spills, and kills nothing. So it has a time left, but no warning.
        warnings = [w for r in ends if r.kind != "object_store" for w in self._known[r].warnings]
        rooms = {x.resource: self._known[x.resource].headroom for x in levels if x.threshold}
        return Outlook(
            now,
            growth,
            ends,
            _soonest(warnings, ends),
            rushes,
            headroom={resource: room.spare for resource, room in rooms.items()},
            phases={resource: room.phases for resource, room in rooms.items() if room.phases},
            overflows=self._history.overflows(),
        )

    def forget(self, resources: Iterable[Resource]) -> None:
        """Drops the warnings of resources that are gone, and not merely unread."""
        for resource in list(resources):
            self._known.pop(resource, None)

    def _warn(self, scene: Scene) -> ResourceForecast:
        resource = scene.level.resource
        if (known := self._known.get(resource)) is None:
            restored = [each for each in self._restored if each.subject.resource == resource]
            self._restored = [each for each in self._restored if each not in restored]
            watch = LeakWatch(
                self._settings, self._rule, (each for each in restored if not each.phase)
            )
            headroom = Headroom(self._settings, next((w for w in restored if w.phase), None))
            known = self._known[resource] = ResourceForecast(watch, headroom)
        known.read_at, known.used = scene.now, scene.level.used
        if scene.level.threshold:
            known.watch.update(scene, known.headroom.phases)
            is_floors = any(not each.of_peaks for each in known.watch.warnings)
            known.headroom.update(scene, known.watch.exhaustion if is_floors else None)
        return known


def _without_unproven_leaks(warnings: list[EarlyWarning], used: int) -> list[EarlyWarning]:
    """Joins the growths that may be a GPU's caches into one warning, which blames nobody."""
    unproven = [each for each in warnings if each.alert == "RayGpuMemoryRunningOut"]
    if not unproven:
        return warnings
    # One from before a restart is already joined, and gives way to its parts.
    parts = [each for each in unproven if each.subject.holder] or unproven
    fastest = max(parts, key=lambda each: each.growth.bytes_per_second)
    resource, holder = fastest.subject
    rates, starts, gains = zip(*(each.growth for each in parts), strict=True)
    joined = fastest._replace(
        subject=Subject(resource),
        began=min(each.began for each in unproven),
        growth=Growth(sum(rates), min(starts), sum(gains)),
        held=used,
        suspect=holder if isinstance(holder, Identity) else fastest.suspect,
    )
    return [*(each for each in warnings if each not in unproven), joined]


def _soonest(warnings: list[EarlyWarning], ends: dict[Resource, Exhaustion]) -> list[EarlyWarning]:
    """Returns the warnings, keeping only the sooner where one cause fills two nested scopes."""

    def is_outrun(warning: EarlyWarning) -> bool:
        resource, holder = warning.subject
        same = (w.subject.resource for w in warnings if w.subject.holder == holder)
        return any(r.kind == resource.kind == "memory" and ends[r] < ends[resource] for r in same)

    def has_less_elsewhere(phase: Phase) -> bool:
        others = (w.phase for w in warnings if w.phase and w.subject.resource.kind == "memory")
        return any(each[:2] == phase[:2] and each.spare < phase.spare for each in others)

    return [
        each
        for each in warnings
        if not (each.subject.holder and is_outrun(each))
        and not (
            each.phase and each.subject.resource.kind == "memory" and has_less_elsewhere(each.phase)
        )
    ]


def _growth(scene: Scene, known: ResourceForecast) -> Iterator[tuple[Holder, Growth]]:
    """Yields the growth of each holder that grows. One that lies still is not looked at again."""
    level, before, known.still_at = scene.level, known.still_at, {}
    for holder, size in ((None, level.used), *level.groups.items(), *level.processes.items()):
        if (was := before.get(holder)) is not None and abs(size - was) < _STILL:
            known.still_at[holder] = was
        elif size - min(scene.series(holder).floors) >= LEAST_GAIN and (
            climb := scene.steady_climb(holder)
        ):
            yield holder, climb.growth
        else:
            known.still_at[holder] = size
