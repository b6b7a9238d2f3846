import pytest

from harness.made_up_node import GIB, Node
from ray_memory_exporter.readings import EventReading
from ray_memory_exporter.recent import MAX_POINTS, History


def test_a_day_fits_a_fixed_number_of_points_with_the_last_minutes_finest():
    node, history = Node(), History()
    node.worker(20, 0)
    for step in range(2000):
        node.change(20, anonymous=step * 30_000)
        history.record(snapshot := node.snapshot(after=30))
    past = history.past()
    assert len(past.times) == MAX_POINTS and past.times[-1] - past.times[0] > 10 * 3600
    assert past.times[-1] - past.times[-11] == pytest.approx(300)
    assert past.growth(snapshot.processes[0].labels) == pytest.approx(1000)


def test_an_ended_process_is_kept_for_five_minutes():
    node, history = Node(), History()
    node.worker(20, GIB)
    history.record(snapshot := node.snapshot())
    node.end(20)
    for after, points in ((290, [(snapshot.time, GIB)]), (20, [])):
        history.record(node.snapshot(after))
        assert history.past().points(snapshot.processes[0].labels) == points


def test_a_clock_set_back_keeps_the_points_in_order():
    node, history = Node(), History()
    for time in (5000, 5015, 1000, 1015):
        history.record(node.snapshot(time=time))
    assert history.past().times == [984, 999, 1000, 1015]


def test_overflows_cannot_push_a_kill_out_of_the_recent_events():
    node, history = Node(), History()
    worker = node.worker(20, GIB)
    history.record(node.snapshot(events=[EventReading("ray_oom_kill", 1, "host")]))
    for _ in range(500):
        history.record(
            node.snapshot(events=[EventReading("token_overflow", 1, "host", "s", worker)])
        )
    events = [(event.event, event.count) for event in history.past().events]
    assert events == [("ray_oom_kill", 1), ("token_overflow", 500)]
