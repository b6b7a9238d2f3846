"""The way to each object of a walk, so that it can be let go of and found again.

A trail is a number. It stands for one step from an earlier trail: a key, an index, a link, or a
function of the earlier one's object. Only `at_hand` refers to the job's objects, and a walk
empties it before the job runs.
"""

from __future__ import annotations

import gc
import time
from array import array
from collections.abc import Callable
from typing import Any, Union

from . import sampling

Step = Union[str, int, Callable[[Any], Any]]
START = 0
_LOST = object()
_MOST_STEPS = 40_000  # Finding the end of a longer trail would be a long pause.
_MOST_SEARCHED, _MOST_ATTRIBUTES = 2000, 256


def link_to(obj: object) -> Step:
    """The step to `obj` from another of its class, as in a linked list.

    It goes by the address, so it still leads there once the job has put a new head on the list.
    """
    return -id(obj)


class Trails:
    def __init__(self) -> None:
        # Not an object for each trail: so many would set off the job's collector.
        self._parents = array("q", [START])
        self._steps: list[Step] = [""]
        self.at_hand: dict[int, Any] = {}
        self.seconds_finding = 0.0  # since the objects were last let go of

    def extend(self, parent: int, step: Step) -> int:
        self._parents.append(parent)
        self._steps.append(step)
        return len(self._steps) - 1

    def to(self, obj: object, parent: int, step: Step) -> int:
        """As `extend`, where the object at its end is already known."""
        trail = self.extend(parent, step)
        self.at_hand[trail] = obj
        return trail

    def find(self, trail: int) -> Any:
        """What is at its end now. Raises LookupError if the job has since removed that."""
        at_hand = self.at_hand
        if trail not in at_hand:
            began, missing = time.monotonic(), []
            while trail != START and trail not in at_hand:
                missing.append(trail)
                trail = self._parents[trail]
            obj, is_again = at_hand.get(trail), len(missing) > 1
            if len(missing) > _MOST_STEPS:
                raise LookupError
            for trail in reversed(missing):
                obj = at_hand[trail] = _follow(obj, self._steps[trail])
            self.seconds_finding += time.monotonic() - began if is_again else 0
        if at_hand[trail] is _LOST:
            raise LookupError
        return at_hand[trail]

    def let_go(self) -> None:
        self.at_hand.clear()
        self.seconds_finding = 0.0


def _follow(obj: Any, step: Step) -> Any:
    if obj is _LOST:
        return obj
    try:
        if isinstance(step, int):
            return sampling.element(obj, step) if step >= 0 else _linked(obj, -step)
        return obj[step] if isinstance(step, str) else step(obj)
    except Exception:
        return _LOST


def _linked(start: object, address: int) -> Any:
    cls, found = type(start), [start]
    for obj in found:
        for part in gc.get_referents(obj):
            if id(part) == address:
                return part
            is_its_dict = type(part) is dict and type(obj) is cls and len(part) <= _MOST_ATTRIBUTES
            if (is_its_dict or type(part) is cls) and len(found) < _MOST_SEARCHED:
                found.append(part)
    return _LOST
