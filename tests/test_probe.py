import threading
import time

from ray_memory_exporter.probe import Probe


def run(probe, call):
    probe.start(call)
    probe.wait(time.monotonic() + 30, 30)


def test_an_old_answer_is_dropped_once_a_scrape_has_waited_for_the_next():
    probe, release = Probe("it", deadline=600, max_age=0.1), threading.Event()
    run(probe, lambda: "old")
    probe.start(release.wait)
    time.sleep(0.9)
    assert (probe.value, probe.problem.reason) == (None, "timeout")
    release.set()


def test_a_slow_call_rests_afterwards_unless_it_failed():
    probe = Probe("it", rest=1000)
    run(probe, lambda: time.sleep(0.05) or open("/no/such/file"))  # noqa: SIM115
    assert "No such file" in str(probe.problem)
    run(probe, lambda: time.sleep(0.05) or "first")
    run(probe, lambda: "second")
    assert probe.value == "first"
