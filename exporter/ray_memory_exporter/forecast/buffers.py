"""Classes that the user says fill a bounded buffer, which sizes alone cannot tell from a leak."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ray_memory_exporter.support.units import Glob, Size


@dataclass(frozen=True)
class Buffer:
    SHORTHAND = "group"

    # The class that fills it, which may be a glob. An item may also be as for `--buffer`.
    group: Glob
    # The most that the class holds on one node when it is full. Past that, its growth is a leak.
    size: Size | None = None


def filling(buffers: Iterable[Buffer], group: str, held: float) -> Buffer | None:
    """Returns the buffer that a group is said to fill, unless the group has outgrown it."""
    buffer = next((each for each in buffers if fnmatchcase(group, each.group)), None)
    return buffer if buffer and (buffer.size is None or held <= buffer.size) else None
