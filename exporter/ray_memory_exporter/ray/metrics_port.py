"""The two figures wanted from Ray's own metrics: who owns objects, and how full the store is."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

MAX_BODY = 256 << 20  # It is read as a stream; about 20 kB of it is each worker's.
_MAX_LINE = 1 << 16
_MAX_OWNERS = 50_000
_SAMPLE = re.compile(rb"\nray_(owned_objects_size|object_store_used_memory)(\{.*\}|) (\S+)")
_WORKER = re.compile(rb'[{,]WorkerId="([0-9a-f]{1,64})"')
_STATE = re.compile(rb'[{,]State="(\w+)"')
# The third state, InMemory, is the worker's own heap, which is in its host memory already.
_LOCATIONS = {b"InPlasma": "memory", b"Spilled": "spilled"}


class PortReading(NamedTuple):
    is_ray: bool
    store_used: int | None
    owned: dict[str, dict[str, int]]  # by worker id and location


def parse(body: Iterable[bytes]) -> PortReading:
    """Picks out the few samples that are wanted, since parsing Ray's megabytes would be slow."""
    is_ray, store_used, rest = False, None, b"\n"
    owned: dict[str, dict[str, int]] = {}
    for piece in body:
        text = rest + piece
        end = max(0, text.rfind(b"\n"))
        rest = text[end:][-_MAX_LINE:]
        is_ray = is_ray or b"\n# TYPE " in text
        for name, labels, number in _SAMPLE.findall(text, 0, end):
            if not math.isfinite(value := float(number)) or value < 0:
                continue
            if name == b"object_store_used_memory":
                store_used = int(value)
                continue
            worker, state = _WORKER.search(labels), _STATE.search(labels)
            if worker and state and state[1] in _LOCATIONS and len(owned) < _MAX_OWNERS:
                sizes, location = owned.setdefault(worker[1].decode(), {}), _LOCATIONS[state[1]]
                sizes[location] = sizes.get(location, 0) + int(value)
    return PortReading(is_ray, store_used, owned)
