"""Which readings are deaths. Those under `run` are in tests/run/test_whose_kill.py."""

from dataclasses import replace

from harness.made_up_node import GIB, Node
from ray_memory_exporter.model.readings import EventReading


def test_a_vanished_raylet_is_one_event_for_as_long_as_it_is_missed_and_has_no_counter():
    node = Node()
    assert node.snapshot().new_events == []
    node.raylets = [replace(node.raylets[0], up=False)]
    snapshots = [node.snapshot() for _ in range(20)]
    (event,) = (each for snapshot in snapshots for each in snapshot.new_events)
    assert (event.event, event.scope, event.node_id) == ("raylet_gone", "host", "n")
    assert "raylet_gone" not in [each.event for each in snapshots[-1].event_counts]


def test_a_worker_that_the_guard_ended_is_no_crash_but_the_next_with_its_pid_is():
    node = Node()
    node.worker(21, GIB)
    (victim,) = (each for each in node.snapshot().memory_by_process if each.labels.pid == "21")
    with node._assembler.deaths.expecting(victim):
        node.end(21)
    crash = EventReading("worker_crash", 2, "host", "s", node_id="n", pids=(21, 22))
    seen = [node.snapshot(events=[crash]).new_events[0] for _ in range(2)]
    assert [(each.count, each.pids) for each in seen] == [(1, (22,)), (2, (21, 22))]
