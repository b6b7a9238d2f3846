"""The time. Parts that keep a schedule are given a clock, so that a test can move it."""

import time


class Clock:
    def now(self) -> float:
        """Seconds since 1970. It can jump, so it is for timestamps only."""
        return time.time()

    def monotonic(self) -> float:
        """For measuring how long something takes."""
        return time.monotonic()

    def thread_cpu(self) -> float:
        """The CPU time that the calling thread has used."""
        return time.thread_time()


SYSTEM_CLOCK = Clock()
