"""Runs the config's patterns in a process of its own: one regular expression that backtracks
would otherwise stop every thread of the exporter."""

import functools
from typing import Any

from ray_memory_exporter.helper_process import serve
from ray_memory_exporter.logs.catalogue import builtin_signatures, user_signature
from ray_memory_exporter.logs.matcher import Matcher

_DEADLINE = 2.0


@functools.lru_cache(maxsize=2)
def _matcher(patterns: tuple[tuple[str, str], ...]) -> Matcher:
    own = [user_signature(event, regex) for event, regex in patterns]
    return Matcher([*builtin_signatures(), *own], "worker")


def _answer(request: tuple[tuple[tuple[str, str], ...], bytes]) -> list[Any]:
    patterns, block = request
    return [(hit.event, hit.count, dict(hit.values)) for hit in _matcher(patterns).scan(block)]


if __name__ == "__main__":
    serve(_answer, _DEADLINE)
