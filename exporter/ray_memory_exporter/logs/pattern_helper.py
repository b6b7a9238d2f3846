"""Runs the config's patterns in a process of its own: one regular expression that backtracks
would otherwise stop every thread of the exporter."""

import functools
import signal
import sys
import time
from typing import Any

from ray_memory_exporter.logs.catalogue import builtin_signatures, user_signature
from ray_memory_exporter.logs.matcher import Matcher
from ray_memory_exporter.support.helper_process import serve

# CPU time, so that a busy node cannot make a good pattern look slow. Windows has no such timer.
_CPU_DEADLINE = 2.0
_DEADLINE = 15.0 if sys.platform == "win32" else 300.0


@functools.lru_cache(maxsize=2)
def _matcher(patterns: tuple[tuple[str, str], ...]) -> Matcher:
    own = [user_signature(event, regex) for event, regex in patterns]
    return Matcher([*builtin_signatures(), *own], "worker")


def _answer(request: tuple[tuple[tuple[str, str], ...], bytes]) -> tuple[list[Any], float]:
    """The hits in a block, and the CPU-seconds that finding them took."""
    patterns, block = request
    matcher, started = _matcher(patterns), time.process_time()
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, _CPU_DEADLINE)  # Its signal ends the process.
    hits = [(hit.event, hit.count, dict(hit.values)) for hit in matcher.scan(block)]
    return hits, time.process_time() - started


if __name__ == "__main__":
    serve("patterns", _answer, _DEADLINE)
