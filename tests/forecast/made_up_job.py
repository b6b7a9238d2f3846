"""A node whose processes follow functions of time, under the real history and forecast."""

import random

from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import Level, Subject, memory_of
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, ProcessLabels

MIB, GIB, MINUTE, HOUR = 1 << 20, 1 << 30, 60, 3600
MEMORY = memory_of("host")
REST = GroupLabels("host", "", "unattributed", "unattributed")


def ramp(rate, start=0, stop=float("inf"), base=70 * MIB):
    return lambda t: base + rate * (min(max(t, start), stop) - start)


def sawtooth(height, period, base=70 * MIB):
    return lambda t: base + height * (t / period % 1)


class Job:
    """Readings come about `spacing` seconds apart, never in step with a cycle."""

    def __init__(self, limit, spacing=15, seed=0, rest=0, settings=None, buffers=()):
        self.limit, self.spacing, self.rest, self.now = limit, spacing, rest, 0.0
        self.settings, self.ceilings = settings or ForecastSettings(), {}
        self.history, self.sizes, self.outlooks = History(), {}, []
        self.with_rushes, self.readings = False, []  # as `replay` takes them
        self.forecaster = Forecaster(self.history, self.settings, buffers=buffers)
        self._random, self._pids = random.Random(seed), iter(range(100, 10**6))

    def start(self, group, size, role="actor"):
        """`size` is a function of the process's age."""
        pid = next(self._pids)
        process = Identity(
            (pid, self.now), ProcessLabels("host", "s", role, group, "n", str(pid), "")
        )
        self.sizes[process] = size
        return process

    def end(self, process):
        del self.sizes[process]

    def restart_exporter(self):
        self.history = History(self.history.past())
        self.forecaster = Forecaster(self.history, self.settings, self.outlook.warnings)

    def read(self, events=()):
        self.now += self.spacing * self._random.uniform(0.8, 1.2)
        sizes = {p: int(size(self.now - p.key[1])) for p, size in self.sizes.items()}
        groups = {REST: self.rest}
        for process, size in sizes.items():
            groups[process.group] = groups.get(process.group, 0) + size
        self.used, threshold = sum(groups.values()), int(0.95 * self.limit)
        level = Level(MEMORY, self.used, self.limit, threshold, groups, sizes, None, self.ceilings)
        rows = [(who.key[0], who.labels.group, size) for who, size in sizes.items()]
        self.readings.append((self.now, self.limit, threshold, self.used, rows))
        self.history.record(self.now, [level], events)
        self.outlooks.append(
            self.forecaster.update(self.now, [level], with_rushes=self.with_rushes)
        )
        return self.outlook

    def run(self, seconds, until=lambda outlook: False):
        """Stops early at the kill threshold."""
        end = self.now + seconds
        while not until(self.read()) and self.now < end and self.used < 0.95 * self.limit:
            pass
        return self.outlook

    @property
    def outlook(self):
        return self.outlooks[-1]

    def rate(self, holder):
        return self.outlook.rate(Subject(MEMORY, holder))

    @property
    def told(self):
        """Each warning that ever began, as (time, alert, holder)."""
        began = {(w.began, w.alert, w.subject.holder) for o in self.outlooks for w in o.warnings}
        return sorted(began, key=lambda each: each[0])
