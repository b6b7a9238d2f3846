"""Picks elements that stand for a whole container, in a time that does not depend on its size."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import compress, islice
from typing import Any

_LONGEST_COPY = 1 << 15  # from each end; about a millisecond
_SIZED = frozenset(map(id, (list, dict, set, deque, bytes, bytearray, str)))
_OUTLIER = 256


def values(container: Any) -> Any:
    """A list or tuple of its elements, or a dict's values. If long, perhaps only the ends."""
    cls = type(container)
    if issubclass(cls, (list, tuple)):
        return container
    if issubclass(cls, dict):
        return _ends(dict.values(container))
    if issubclass(cls, deque):
        return _ends(container, deque)
    return _copy((set if issubclass(cls, set) else frozenset).__iter__, container)


def keys(container: Any) -> list[Any]:
    return _ends(dict.keys(container))


def _ends(view: Any, base: Any = None) -> list[Any]:
    base = base or type(view)
    first = _copy(base.__iter__, view)
    rest = min(_LONGEST_COPY, base.__len__(view) - len(first))
    if rest > 0 and len(first) == _LONGEST_COPY:
        first += _copy(base.__reversed__, view, rest)[::-1]
    return first


def _copy(iterate: Any, container: Any, count: int = _LONGEST_COPY) -> list[Any]:
    return list(islice(iterate(container), count))


def first(elements: Any, count: int) -> Any:
    return _base(elements).__getitem__(elements, slice(count))


def element(elements: Any, index: int) -> Any:
    return _base(elements).__getitem__(elements, index)


def count(elements: Any) -> int:
    return _base(elements).__len__(elements)  # type: ignore[no-any-return]


def sample(at_hand: int, length: int, width: int) -> Iterator[tuple[int, float]]:
    """Indexes among those `at_hand`, each with the number that it stands for among all `length`."""
    for index, stride in picks(at_hand, width):
        # The older half also stands for a middle that was not copied.
        missing = 2 * (length - at_hand) / at_hand if index < at_hand // 2 else 0
        yield index, stride * (1 + max(0, missing))


def _base(elements: Any) -> Any:
    return list if issubclass(type(elements), list) else tuple


def picks(length: int, width: int) -> Iterator[tuple[int, int]]:
    """Indexes from the newest to the oldest, each with the number of elements that it stands for.

    The newest all stand for themselves, and the strides double toward the start. They are aligned,
    so a list that grows keeps most of its picks, and two estimates differ by what was added.
    """
    end, stride = length, 1
    run = max(1, width // 8)
    while end > 0:
        start = (
            0
            if end <= width * stride
            else max(0, (end - run * stride) // (2 * stride) * (2 * stride))
        )
        for block in range(end - stride, start - 1, -stride):
            # The same offset in each block would see only one half of alternating elements.
            yield block + (block * 2654435761 >> 16) % stride, stride
        end, stride = start, 2 * stride


def longest(sequence: Any) -> list[int]:
    """The index of a built-in element far longer than the rest, which a sample would miss."""
    elements = first(sequence, 2 * _LONGEST_COPY)
    is_sized = list(map(_SIZED.__contains__, map(id, map(type, elements))))
    lengths = list(map(len, compress(elements, is_sized)))
    most = max(lengths, default=0)
    if most < _OUTLIER or most * len(elements) < 16 * sum(lengths):
        return []
    return [next(islice(compress(range(len(elements)), is_sized), lengths.index(most), None))]
