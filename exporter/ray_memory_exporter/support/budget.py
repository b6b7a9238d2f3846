"""A limit on the CPU time that one kind of work may take."""

from ray_memory_exporter.support.clock import Clock


class Budget:
    """A `share` of one core. Up to `most` seconds can be saved up, and it starts with `first`."""

    def __init__(self, clock: Clock, share: float, most: float, first: float) -> None:
        self._clock, self._share, self._most = clock, share, most
        self._empty_at = clock.monotonic() - first / share

    @property
    def is_left(self) -> bool:
        return self._clock.monotonic() > self._empty_at

    def spend(self, seconds: float) -> None:
        saved_since = max(self._empty_at, self._clock.monotonic() - self._most / self._share)
        self._empty_at = saved_since + seconds / self._share
