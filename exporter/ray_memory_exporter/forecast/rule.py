"""The rule for a warning: warn when a climb's gain, times its reach, is more than the room left.

The more a climb has taken, the more it is likely to take. Its *reach* is how many times its gain
so far. That is longer for a climb that has outlasted a normal one, or that stays after each call
of a method. Each sign that it is something other than a leak shortens it. `risk` measures all
these, and `fitted` has the numbers.
"""

import math
from typing import NamedTuple


class Signs(NamedTuple):
    """Signs that a climb is no leak, each from 0 to 1; or the weight that each of them has."""

    familiar: float  # The node has been this full before, and survived.
    repeated: float  # So has this very holder, and for longer than a spike.
    sudden: float  # It has lasted only seconds, as a spike does.
    lumpy: float  # Much of it came at once, as a step does.
    fading: float  # It has just slowed down.
    unsteady: float  # It has fallen back on the way.
    shared: float  # It is short, and the work of several classes, as a job's start is.
    first_call: float  # It is short, and a first call that still runs has taken it.
    # Its processes are new, and hold little else, as when they load. And also:
    loading_together: float  # many processes grow
    loading_classes: float  # three or more classes grow
    loading_gpu: float  # it is on a GPU, which an engine fills on purpose


class Rule(NamedTuple):
    short_reach: float  # the most, for a climb that could all be a normal one
    long_reach: float  # and for one that has far outlasted it
    call_reach: float  # and for a short one that stayed after each of many calls
    trust: float  # The reach is halved when the weighted signs add up to this.
    weights: Signs
    # How far the 80% range of the time left extends to each side, in units of its doubt.
    earliest: float
    latest: float

    def most_reach(self, lasting: float, by_calls: float) -> float:
        """Returns the reach of a climb with no sign against it.

        `lasting` is how far it has outlasted a normal climb, and `by_calls` how much of it stayed
        after calls. Both go from 0 to 1.
        """
        short = self.short_reach ** (1 - by_calls) * self.call_reach**by_calls
        return float(short ** (1 - lasting) * self.long_reach**lasting)

    def reach(self, lasting: float, by_calls: float, signs: Signs) -> float:
        against = sum(weight * sign for weight, sign in zip(self.weights, signs, strict=True))
        return self.most_reach(lasting, by_calls) / (1 + math.exp(against - self.trust))
