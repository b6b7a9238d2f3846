import random

import pytest

from ray_memory_exporter.history.levels import Level, Subject, memory_of
from ray_memory_exporter.history.timeline import MAX_ENDED, History
from ray_memory_exporter.model.snapshot import Event, Identity, ProcessLabels

MEMORY = memory_of("host")


def process(pid):
    return Identity((pid, 0.0), ProcessLabels("host", "s", "actor", "A", "n", str(pid), ""))


def test_three_days_are_thinned_to_two_without_losing_a_floor_or_a_peak():
    history, rng, readings = History(), random.Random(0), []
    for time in range(0, 3 * 86400, 20):
        used, late = rng.randrange(10**6), {process(1): time} if time > 200_000 else {}
        history.record(time, [Level(MEMORY, used, processes=late, extremes=(used - 5, used + 5))])
        readings.append((time, used))
    past = history.past()
    assert len(past.ends) < 250 and 48 * 3600 < past.ends[-1] - past.starts[0] < 52 * 3600
    for start, (end, floor, peak) in zip(past.starts, past.points(Subject(MEMORY)), strict=True):
        inside = [used for time, used in readings[start // 20 : end // 20 + 1]]
        assert (floor, peak) == (min(inside) - 5, max(inside) + 5)
    late = past.points(Subject(MEMORY, process(1)))
    assert late[0].floor == 200_020 and all(point.peak == point.time for point in late)


@pytest.mark.parametrize(("after", "kept"), [(400, MAX_ENDED), (1200, 0)])
def test_the_largest_ended_processes_are_kept_for_some_minutes(after, kept):
    history = History()
    history.record(0, [Level(MEMORY, 1, processes={process(n): n for n in range(2000)})])
    for time in range(10, after, 10):
        history.record(time, [Level(MEMORY, 1)])
    pids = {subject.holder.key[0] for subject in history.past().series if subject.holder}
    assert pids == set(range(2000 - kept, 2000))


def test_a_clock_set_back_keeps_the_intervals_in_order():
    history = History()
    for time in (5000, 5015, 1000, 1015):
        history.record(time, [Level(MEMORY, 1)])
    assert history.past().ends == [984, 999, 1000, 1015]


def test_overflows_cannot_push_a_kill_out_of_the_recent_events():
    history = History()
    history.record(0, [], [Event(0, "host", "ray_oom_kill", 1)])
    for time in range(1, 501):
        history.record(time, [], [Event(time, "host", "token_overflow", 1, group="A", pids=(7,))])
    events = [(event.event, event.count) for event in history.past().events]
    assert events == [("ray_oom_kill", 1), ("token_overflow", 500)]
