"""The warnings of one resource and its time left: when they begin, change and end."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping

from ray_memory_exporter.forecast.climb import (
    MOST_WINDOWS,
    WINDOWS,
    Climb,
    find_peak_climb,
    has_stalled,
    is_slowing,
    levels_off,
)
from ray_memory_exporter.forecast.culprits import culprits, growers, suspect
from ray_memory_exporter.forecast.danger import LONG_REACH, Danger, dangers, horizon
from ray_memory_exporter.forecast.outlook import Alert, EarlyWarning, Exhaustion, Growth
from ray_memory_exporter.forecast.scene import Scene
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.forecast.time_left import exhaustion
from ray_memory_exporter.history.levels import Holder, Subject
from ray_memory_exporter.snapshot import GroupLabels, Identity

_LOOKS_PER_WINDOW = 6
_FREED = 0.4  # A warning ends when less than this share of the gain is still held.


class Watch:
    def __init__(self, settings: ForecastSettings, warnings: Iterable[EarlyWarning]) -> None:
        self._settings = settings
        self._standing = {warning.subject.holder: warning for warning in warnings}
        self._climbs: dict[Holder, Climb] = {}  # the last one seen, for each standing warning
        self._looked_at = [0.0] * len(WINDOWS)
        self._reviewed_at = self._review_after = 0.0
        self._stopped_since: float | None = None  # the start of the last climb that petered out
        self._estimate: tuple[float, Exhaustion] | None = None

    @property
    def warnings(self) -> Iterable[EarlyWarning]:
        return self._standing.values()

    @property
    def exhaustion(self) -> Exhaustion | None:
        return self._estimate[1] if self._estimate else None

    def update(self, scene: Scene) -> None:
        if any(self._standing) and not scene.level.groups:
            return  # The processes could not be read, which says nothing of any of them.
        before = list(self._standing)
        for holder, warning in list(self._standing.items()):
            if _is_freed(scene, warning):
                self._end(holder)
        for window in self._promising_windows(scene):
            for danger in dangers(scene, window, self._settings, self._warned_rates()):
                self._begin(scene, danger)
        is_due = not 0 <= scene.now - self._reviewed_at < self._review_after
        if self._standing and (is_due or list(self._standing) != before):
            self._review(scene)
        if before and not self._standing:
            self._estimate = None

    def foresee(self, scene: Scene, climbs: Mapping[Holder, Climb]) -> None:
        """Without a warning, the time left is still in sight if the total really climbs."""
        if self._standing:
            return
        before, self._estimate = self._estimate, None
        holders: list[Holder] = [g for g in scene.level.groups if not scene.stops_short(g)]
        if found := [climbs[holder] for holder in holders or [None] if holder in climbs]:
            main = max(found, key=lambda climb: climb.rate)
            estimate = exhaustion(scene, found, before)
            is_near = estimate.at - scene.now < horizon(scene, self._settings)
            if is_near and scene.trace().kept_between(main.since, scene.now) > main.gained / 3:
                self._estimate = scene.now, estimate

    def _warned_rates(self) -> dict[GroupLabels, float]:
        rates: dict[GroupLabels, float] = {}
        for holder, warning in self._standing.items():
            if group := holder.group if isinstance(holder, Identity) else holder:
                rates[group] = rates.get(group, 0.0) + warning.growth.bytes_per_second
        return rates

    def _least_further_gain(self, scene: Scene) -> float:
        """What a short climb must gain to matter beside the standing warnings.

        Near the threshold any small rise looks dangerous, but it is not what used up the room.
        """
        known = sum(warning.growth.gained for warning in self._standing.values())
        return max(scene.level.capacity / 8, known) if self._standing else 0.0

    def _promising_windows(self, scene: Scene) -> Iterator[float]:
        """Those whose turn it is, and in which the total rose enough for a climb to matter."""
        now, total, starts = scene.now, scene.ledger.total, scene.history.starts
        floors, first, settings = total.floors, total.first, self._settings
        if len(floors) < 3:
            return
        age, spacing = now - starts[first], (now - starts[-3]) / 2
        least = 2 * settings.leak_least_rise_ratio * scene.level.capacity
        short = settings.leak_normal_climb_seconds / MOST_WINDOWS
        further = self._least_further_gain(scene)
        for place, window in enumerate(WINDOWS):
            if window > age:
                return
            if (
                window < spacing / 2
                or 0 <= now - self._looked_at[place] < window / _LOOKS_PER_WINDOW
            ):
                continue
            self._looked_at[place] = now
            start = max(0, bisect_left(starts, now - (MOST_WINDOWS + 0.05) * window) - first)
            lowest = min(floors[start:])
            if window < short:
                risen = scene.level.used - lowest
                if risen > max(least, further, scene.room / (3 if window > 20 else 2)):
                    yield window
                continue
            middle = max(start + 1, bisect_left(starts, now - 1.05 * window) - first)
            if middle < len(floors):
                peak = max(total.peaks[middle:])
                risen = max(
                    min(floors[middle:]) - lowest,
                    (peak - max(total.peaks[start : (start + middle + 1) // 2])) / 2,
                )
                if risen > max(least, (scene.level.threshold - peak) / (1.5 * LONG_REACH)):
                    yield window

    def _begin(self, scene: Scene, danger: Danger) -> None:
        group, climb = danger
        kind = scene.level.resource.kind
        holders: list[Holder]
        is_short = climb.seconds < self._settings.leak_normal_climb_seconds
        is_small = is_short and climb.gained < self._least_further_gain(scene)
        if self._standing and (group is None or is_small):
            return
        # Other windows still see a climb that has petered out. It must pick up again to count.
        stopped = self._stopped_since
        if stopped is not None and not is_short and is_slowing(scene.trace(group), stopped):
            return
        if group is None:
            holders = [None]
            if kind == "gpu" and scene.level.groups:
                holders = [suspect(scene, climb.since) or _largest_rise(scene, climb)]
        else:
            named = growers(scene, group, climb) if kind == "gpu" else culprits(scene, group, climb)
            holders = [*named] or [group]
        for holder in holders:
            if holder not in self._standing:
                share = 1 / len(holders)
                growth = Growth(climb.rate * share, climb.since, climb.gained * share / 2)
                subject = Subject(scene.level.resource, holder)
                held = scene.held(holder) or 0
                warning = EarlyWarning(
                    _alert(subject), subject, scene.now, growth, held, None, climb.of_peaks
                )
                self._standing[holder] = warning
                self._climbs[holder] = climb._replace(rates=[rate * share for rate in climb.rates])

    def _end(self, holder: Holder) -> None:
        del self._standing[holder]
        self._climbs.pop(holder, None)

    def _review(self, scene: Scene) -> None:
        """Renews each warning's figures and the time left, and ends those whose reason has."""
        now, settings = scene.now, self._settings
        for holder, warning in list(self._standing.items()):
            trace, since = scene.trace(holder), warning.growth.since
            patience = settings.leak_normal_climb_seconds / 10, settings.leak_hold_seconds
            is_stalled = has_stalled(trace, since, patience, warning.of_peaks)
            if is_stalled or levels_off(trace, since, scene.room):
                self._end(holder)
                self._stopped_since = since
                continue
            climb = self._climbs[holder] = self._current_climb(scene, warning)
            settled = trace.kept_between(since, now - climb.window)
            self._standing[holder] = warning._replace(
                growth=Growth(climb.rate, since, max(warning.growth.gained, settled)),
                held=scene.held(holder) or 0,
                suspect=None if holder else suspect(scene, since),
            )
        if not self._standing:
            return
        estimate = exhaustion(scene, self._filling(scene), self._estimate)
        left = estimate.at - now
        lasted = now - min(warning.growth.since for warning in self._standing.values())
        if left > min(2 * horizon(scene, settings), 5 * LONG_REACH * lasted):
            self._standing, self._climbs = {}, {}
        self._estimate = now, estimate
        self._reviewed_at, self._review_after = now, min(left / 30, lasted / 30, 300.0)

    def _current_climb(self, scene: Scene, warning: EarlyWarning) -> Climb:
        """During a pause there is none, and the last one stands."""
        holder, (rate, since, gained) = warning.subject.holder, warning.growth
        window = (scene.now - since) / 4
        last = self._climbs.get(holder) or Climb(window, [rate] * 4, 0, since, gained)
        if warning.of_peaks:
            return find_peak_climb(scene.trace(holder), last.window) or last
        climb = scene.steady_climb(holder)
        # A short climb on top of a long one is often a cycle. If it matters, it is a danger itself.
        is_passing = climb and climb.window < last.window / 3 and scene.room > climb.gained
        return last if climb is None or is_passing else climb

    def _filling(self, scene: Scene) -> list[Climb]:
        """The warned climbs, and those of other groups that have lasted about as long."""
        named = {h: climb for h, climb in self._climbs.items() if h}
        if not named:
            return [self._climbs[None]]
        climbs = [c for h, c in named.items() if not (isinstance(h, Identity) and h.group in named)]
        main = max(climbs, key=lambda climb: climb.rate)
        for group in scene.level.groups.keys() - self._warned_rates().keys():
            floors = scene.series(group).floors
            if floors[-1] - min(floors) > main.gained / 8 and not scene.stops_short(group):
                climb = scene.steady_climb(group)
                if climb and climb.window > main.window / 3:
                    climbs.append(climb)
        return climbs


def _is_freed(scene: Scene, warning: EarlyWarning) -> bool:
    holder = warning.subject.holder
    if (held := scene.held(holder)) is None:
        return True
    series = scene.series(holder)
    first = max(0, bisect_left(scene.history.starts, warning.growth.since) - series.first)
    base = series.floors[min(first, len(series.floors) - 1)]
    return not warning.of_peaks and held - base < _FREED * warning.growth.gained


def _largest_rise(scene: Scene, climb: Climb) -> GroupLabels:
    return max(
        scene.level.groups, key=lambda g: scene.trace(g).kept_between(climb.since, scene.now)
    )


def _alert(subject: Subject) -> Alert:
    if subject.resource.kind == "gpu":
        return "RayGpuMemoryLeak"
    if subject.resource.kind == "disk":
        return "RayDiskRunningOut"
    if isinstance(subject.holder, Identity):
        return "RayProcessMemoryLeak"
    return "RayGroupMemoryLeak" if subject.holder else "RayMemoryRunningOut"
