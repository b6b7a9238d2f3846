"""Time, sleep and chance. Parts that keep a schedule get a clock, which a test can replace."""

import random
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

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def jitter(self, low: float, high: float) -> float:
        """A random factor for a pause, which keeps a schedule out of step with a job's cycle."""
        return random.uniform(low, high)


SYSTEM_CLOCK = Clock()
