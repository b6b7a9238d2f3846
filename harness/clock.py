import random

from ray_memory_exporter.support.clock import Clock


class FakeClock(Clock):
    """Stands still until it is advanced or slept on. Its jitter is the same in every run."""

    def __init__(self, now=1_900_000_000.0):
        self._now, self._monotonic, self._cpu = now, 1000.0, 0.0
        self._random = random.Random(0)

    def advance(self, seconds, cpu=0.0):
        self._now += seconds
        self._monotonic += seconds
        self._cpu += cpu

    def now(self):
        return self._now

    def monotonic(self):
        return self._monotonic

    def thread_cpu(self):
        return self._cpu

    def sleep(self, seconds):
        self.advance(seconds)

    def jitter(self, low, high):
        return self._random.uniform(low, high)
