"""Turns each new reading, with the history behind it, into an Outlook."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ray_memory_exporter.forecast.climb import Climb
from ray_memory_exporter.forecast.outlook import EarlyWarning, Growth, Outlook, Rush
from ray_memory_exporter.forecast.rush import find_rush
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.trend import LEAST_GAIN
from ray_memory_exporter.forecast.watch import Watch
from ray_memory_exporter.history.levels import Holder, Level, Resource, Subject
from ray_memory_exporter.history.timeline import History

_WARNED_KINDS = ("memory", "gpu", "disk")
_GROWTH_SECONDS = 4.0  # Growth is worked out again at most this often.
_UNREAD_SECONDS = 300.0  # A warning outlasts this long a failure to read its resource.
_OVERFLOW_SECONDS = 900.0


class Forecaster:
    """`warnings` are those that stood before a restart."""

    def __init__(
        self, history: History, settings: ForecastSettings, warnings: Sequence[EarlyWarning] = ()
    ) -> None:
        self._history, self._settings = history, settings
        self._restored = list(warnings)
        self._watches: dict[Resource, Watch] = {}
        self._read_at: dict[Resource, float] = {}
        self._growth: dict[Resource, dict[Holder, Growth]] = {}
        self._grown_at = 0.0
        # The size at which each holder was last found not to grow.
        self._still_at: dict[Resource, dict[Holder, int]] = {}

    def warn(self, now: float, level: Level, boot_time: float = 0.0) -> Watch:
        """The warnings alone, for one resource. `update` raises exactly the same ones."""
        return self._warn(Scene(self._history, level, now, boot_time))

    def update(
        self, now: float, levels: Sequence[Level], boot_time: float, with_rushes: bool = False
    ) -> Outlook:
        """Call it after the history has recorded those levels."""
        is_due = not 0 <= now - self._grown_at < _GROWTH_SECONDS
        if is_due:
            self._grown_at = now
        scenes = {each.resource: Scene(self._history, each, now, boot_time) for each in levels}
        growth: dict[Subject, Growth] = {}
        rushes: dict[Resource, Rush] = {}
        for resource, scene in scenes.items():
            watch = self._warn(scene)
            if is_due:
                self._growth[resource] = self._find_growth(scene, watch)
            # A warning's growth stands through a pause, as its time left does.
            warned = {warning.subject.holder: warning.growth for warning in watch.warnings}
            for holder, each in (self._growth.get(resource, {}) | warned).items():
                if scene.held(holder) is not None:
                    growth[Subject(resource, holder)] = each
            if with_rushes and resource.kind == "memory":
                rate = watch.exhaustion.bytes_per_second if watch.exhaustion else 0.0
                if rush := find_rush(scene, scenes, rate, bool(watch.warnings)):
                    rushes[resource] = rush
        self._forget_unread(now)
        ends = {r: watch.exhaustion for r, watch in self._watches.items() if watch.exhaustion}
        warnings = [warning for resource in ends for warning in self._watches[resource].warnings]
        return Outlook(now, growth, ends, warnings, rushes)

    def _find_growth(self, scene: Scene, watch: Watch) -> dict[Holder, Growth]:
        if scene.level.resource.kind == "overflows":
            return dict(_overflow_rates(scene))
        climbs = dict(self._steady_climbs(scene))
        if scene.level.threshold:
            watch.foresee(scene, climbs)
        return {holder: climb.growth for holder, climb in climbs.items()}

    def _warn(self, scene: Scene) -> Watch:
        resource = scene.level.resource
        self._read_at[resource] = scene.now
        if (watch := self._watches.get(resource)) is None:
            restored = [each for each in self._restored if each.subject.resource == resource]
            self._restored = [each for each in self._restored if each not in restored]
            watch = self._watches[resource] = Watch(self._settings, restored)
        if resource.kind in _WARNED_KINDS and scene.level.threshold:
            watch.update(scene)
        return watch

    def _steady_climbs(self, scene: Scene) -> Iterator[tuple[Holder, Climb]]:
        """Most processes are idle, and are not looked at again until they have moved."""
        level = scene.level
        before = self._still_at.get(level.resource, {})
        still_at = self._still_at[level.resource] = {}
        for holder, size in ((None, level.used), *level.groups.items(), *level.processes.items()):
            if (was := before.get(holder)) is not None and abs(size - was) < LEAST_GAIN / 8:
                still_at[holder] = was
            elif size - min(scene.series(holder).floors) >= LEAST_GAIN and (
                climb := scene.steady_climb(holder)
            ):
                yield holder, climb
            else:
                still_at[holder] = size

    def _forget_unread(self, now: float) -> None:
        for resource, read_at in list(self._read_at.items()):
            is_scope_gone = resource.kind == "memory" and now - read_at > 10
            if is_scope_gone or abs(now - read_at) > _UNREAD_SECONDS:
                for kept in (self._read_at, self._watches, self._growth, self._still_at):
                    kept.pop(resource, None)


def _overflow_rates(scene: Scene) -> Iterator[tuple[Holder, Growth]]:
    """A count only ever rises, so its plain rate will do. It starts again with the exporter."""
    for holder in (None, *scene.level.groups) if scene.level.used else ():
        trace = scene.trace(holder)
        first = trace.index(scene.now - _OVERFLOW_SECONDS)
        counts = trace.peaks[first - 1 :] if first else [0.0, *trace.peaks]
        gained = sum(max(0.0, late - early) for early, late in pairwise(counts))
        if gained:
            since = min(trace.starts[first], scene.now - 60)
            yield holder, Growth(gained / (scene.now - since), since, gained)
