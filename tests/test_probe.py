import threading

from harness.clock import FakeClock
from ray_memory_exporter.sources.probe import Probe


def run(probe, call):
    probe.start(call)
    probe.wait(until=float("inf"), patience=30)


def test_an_old_answer_is_dropped_once_a_scrape_has_waited_for_the_next():
    clock, release = FakeClock(), threading.Event()
    probe = Probe("it", clock, deadline=600, max_age=0.1)
    run(probe, lambda: "old")
    probe.start(release.wait)
    clock.advance(0.5)
    assert probe.value == "old"
    clock.advance(0.4)
    assert (probe.value, probe.problem.reason) == (None, "timeout")
    release.set()


def test_a_slow_call_rests_afterwards_unless_it_failed():
    clock = FakeClock()
    probe = Probe("it", clock, rest=10)
    run(probe, lambda: clock.advance(1) or open("/no/such/file"))  # noqa: SIM115
    assert "No such file" in str(probe.problem)
    run(probe, lambda: clock.advance(1) or "first")
    run(probe, lambda: "second")
    assert probe.value == "first"
    clock.advance(10)
    run(probe, lambda: "third")
    assert probe.value == "third"
