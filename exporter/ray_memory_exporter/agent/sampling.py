"""Picks elements that stand for a whole container, in a time that does not depend on its size."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import chain, compress, islice
from typing import Any

_LONGEST_COPY = 1 << 15  # from each end; about a millisecond
_SIZED = frozenset(map(id, (list, dict, set, deque, bytes, bytearray, str)))
_OUTLIER = 256


def as_sequences(container: Any, base: Any) -> list[Any]:
    """Lists or tuples of its elements: one, or a dict's values and then its keys.

    Of a long dict, set or deque they have only the ends.
    """
    if base is list or base is tuple:
        return [container]
    if base is dict:
        return [_ends(dict.values(container)), _ends(dict.keys(container))]
    if base is deque:
        return [_ends(container, deque)]
    return [_copy(base.__iter__, container)]


def _ends(view: Any, base: Any = None) -> list[Any]:
    base = base or type(view)
    first = _copy(base.__iter__, view)
    rest = min(_LONGEST_COPY, base.__len__(view) - len(first))
    if rest > 0 and len(first) == _LONGEST_COPY:
        first += _copy(base.__reversed__, view, rest)[::-1]
    return first


def _copy(iterate: Any, container: Any, count: int = _LONGEST_COPY) -> list[Any]:
    # The iterator is made inside the call that drains it, so the job cannot get in between.
    return list(islice(chain.from_iterable(map(iterate, (container,))), count))


def first(elements: Any, count: int) -> Any:
    return _base(elements).__getitem__(elements, slice(count))


def sample(elements: Any, length: int, width: int) -> Iterator[tuple[Any, float]]:
    """Elements, each with the number that it stands for among the container's `length`."""
    base = _base(elements)
    at_hand = base.__len__(elements)
    for index, stride in picks(at_hand, width):
        # The older half also stands for a middle that was not copied.
        missing = 2 * (length - at_hand) / at_hand if index < at_hand // 2 else 0
        try:
            yield base.__getitem__(elements, index), stride * (1 + max(0, missing))
        except IndexError:  # It has shrunk.
            continue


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


def longest(sequence: Any) -> list[Any]:
    """The one built-in element that is far longer than the rest, which a sample would miss."""
    elements = first(sequence, 2 * _LONGEST_COPY)
    sized = list(compress(elements, map(_SIZED.__contains__, map(id, map(type, elements)))))
    lengths = list(map(len, sized))
    most = max(lengths, default=0)
    if most < _OUTLIER or most * len(elements) < 16 * sum(lengths):
        return []
    return [sized[lengths.index(most)]]
