"""Which movements of memory earn a sweep between two scrapes."""

from collections import deque

import pytest

from ray_memory_exporter.collect.scopes import Scopes
from ray_memory_exporter.model.readings import HOST
from ray_memory_exporter.sources.system import Usage

GIB = 1 << 30


class Machine:
    """A system whose memory and time the test sets."""

    def __init__(self):
        self.held, self.seconds = 0, 0
        self.scopes = Scopes(self, deque())

    def uptime(self):
        return self.seconds

    def memory(self):
        return {HOST: Usage(self.held, 100 * GIB, self.held)}

    def kernel_kills(self):
        return 0

    def sweeps(self, gibibytes):
        """Returns how many sweeps these readings, a second apart, ask for beyond the scrapes."""
        count = 0
        for size in gibibytes:
            self.held, self.seconds = size * GIB, self.seconds + 1
            self.scopes.sample()
            is_asked = self.scopes.left_its_range()
            count += is_asked
            if is_asked or self.seconds % 15 == 0:
                self.scopes.read()
        return count


@pytest.fixture
def machine():
    machine = Machine()
    machine.sweeps([10] * 120)
    return machine


def test_a_fast_leak_is_swept_at_each_reading(machine):
    assert machine.sweeps(range(11, 41)) == 30


def test_a_job_that_goes_through_phases_earns_at_most_two_sweeps_a_minute(machine):
    assert 1 <= machine.sweeps([10, 10, 30, 20, 10, 10, 10] * 43) <= 10


def test_a_phase_that_goes_higher_than_the_others_is_swept_at_once(machine):
    machine.sweeps([10, 30] * 10)
    assert machine.sweeps([30]) == 0
    assert machine.sweeps([31]) == 1


def test_a_fall_below_the_range_is_swept_at_once(machine):
    assert machine.sweeps([9]) == 1
