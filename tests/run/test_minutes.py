"""What takes minutes to show: four real Ray jobs side by side, each under its own `run`."""

import time
from types import SimpleNamespace

import pytest

from harness.exporter import MIB, Scrape
from harness.prometheus import Prometheus
from harness.run import Run, ray_job
from harness.sandbox import ROOT, Sandbox, wait_for
from harness.slack import Slack

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(900)]

PORT = 20400
LIMIT, GATE = "--memory-limit=1400MiB", "--max-growth=30MiB/min"
LEAK_RATE = 3 * MIB


@pytest.fixture(scope="module")
def jobs():
    with Sandbox() as sandbox, Slack(sandbox) as leaks_slack, Slack(sandbox) as quiet_slack:
        for name, slack in (("leaks", leaks_slack), ("quiet", quiet_slack)):
            (sandbox.dir / name).write_text(slack.url)

        def start(*behaviours, seconds, flags=()):
            run = Run(sandbox, ray_job(sandbox, *behaviours, seconds=seconds), GATE, *flags)
            run.wait_for("Token overflow")  # One cluster starts at a time.
            return run

        rules = [ROOT / "alerts/ray-memory.rules.yml"]
        prometheus = Prometheus(sandbox, [f"127.0.0.1:{PORT}"], rule_files=rules, interval="15s")
        flags = LIMIT, "--slack.webhook-file=quiet"
        healthy = start("Loader", "Sawtooth", "Sender", seconds=300, flags=flags)
        flags = LIMIT, "--slack.webhook-file=leaks", f"--web.listen-address=127.0.0.1:{PORT}"
        leak = start("Leaker", "Sender", seconds=280, flags=flags)
        began, scrape = time.monotonic(), Scrape(sandbox.http(PORT, "/metrics").body.decode())
        room = scrape.value("memory_kill_threshold_bytes", scope="job")
        room -= scrape.value("memory_used_bytes", scope="job")
        slow_leak = start("SlowLeaker", seconds=120)
        sawtooth = start("Sawtooth", "Spiker", seconds=120)
        query = 'ALERTS{alertstate="firing",alertname=~".*Leak"}'
        fired = wait_for(lambda: prometheus.query(query), "a leak alert", 300, 1)
        fired_after = time.monotonic() - began
        for run in (slow_leak, sawtooth, leak, healthy):
            run.wait(400)
            print(run.process.output)
        yield SimpleNamespace(**locals(), seconds_to_the_limit=room / LEAK_RATE)


def test_a_five_minute_leak_is_named_to_slack_with_a_third_of_the_time_left(jobs):
    pid = jobs.leak.wait_for(r"Leaker has pid (\d+)")[1]
    (message,) = jobs.leaks_slack.containing("reaches the kill threshold in")
    assert f"Leaker (pid {pid}" in message.text
    assert jobs.leaks_slack.messages[0] == message
    after = jobs.leaks_slack.request_times[0] - jobs.began
    print(f"Slack after {after:.0f} s of {jobs.seconds_to_the_limit:.0f}: {message.text}")
    assert 240 < jobs.seconds_to_the_limit < 360
    assert after < 2 / 3 * jobs.seconds_to_the_limit
    assert any(f"Leaker (pid {pid}" in line for line in jobs.leak.said)


def test_the_same_run_fires_a_shipped_rule_that_names_it(jobs):
    ((labels, _),) = jobs.fired
    print(f"{labels['alertname']} after {jobs.fired_after:.0f} s")
    assert (labels["alertname"], labels["scope"]) == ("RayProcessMemoryLeak", "job")
    assert labels["pid"] == jobs.leak.wait_for(r"Leaker has pid (\d+)")[1]


def test_a_healthy_job_of_the_same_length_sends_nothing(jobs):
    assert jobs.quiet_slack.messages == []
    assert jobs.healthy.report["notices"] == []


def test_the_gate_fails_leaks_and_passes_the_rest(jobs):
    runs = jobs.leak, jobs.slow_leak, jobs.sawtooth, jobs.healthy
    assert [run.wait() for run in runs] == [3, 3, 0, 0]


def test_growth_is_within_a_fifth_and_nothing_for_what_cycles_or_has_loaded(jobs):
    for run, name, rate in ((jobs.leak, "Leaker", LEAK_RATE), (jobs.slow_leak, "SlowLeaker", MIB)):
        growth = run.group(name)["growth_bytes_per_second"]
        print(f"{name}'s growth is off by {growth / rate - 1:+.1%}")
        assert growth == pytest.approx(rate, rel=0.2)
    for run, name in ((jobs.sawtooth, "Sawtooth"), (jobs.healthy, "Loader")):
        assert run.group(name)["growth_bytes_per_second"] == 0


def test_peaks_agree_with_the_kernels(jobs):
    for run, name in (
        (jobs.leak, "Leaker"),
        (jobs.healthy, "Loader"),
        (jobs.sawtooth, "Sawtooth"),
        (jobs.sawtooth, "Spiker"),
    ):
        kernels = int(run.wait_for(rf"\b{name} peaked at (\d+)")[1])
        print(f"{name}'s peak is off by {run.group(name)['peak_bytes'] / kernels - 1:+.1%}")
        assert run.group(name)["peak_bytes"] == pytest.approx(kernels, rel=0.05)
