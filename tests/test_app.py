"""The app as a part of another program, and the monitor's contract with its callers."""

import pytest

from harness.clock import FakeClock
from harness.exporter import Scrape
from ray_memory_exporter.collect.node import Node
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.outlook import EarlyWarning, Exhaustion, Growth, Outlook
from ray_memory_exporter.history.levels import Subject, memory_of
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.views.metrics import render
from tests.web.clients import after

EMBEDDED = """
import signal, socket, sys, threading, time, urllib.request
from ray_memory_exporter.app import App
from ray_memory_exporter.settings import Settings

class Hung:
    def start(self): pass
    def stop(self): threading.Event().wait()

app = App(Settings(collectors=frozenset({"memory"}), incidents_directory="incidents"))
app._parts.insert(0, Hung())
app.start()
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
assert b"raymem_build_info" in urllib.request.urlopen(f"http://{app.web.address}/metrics").read()
silent = socket.create_connection(("127.0.0.1", app.web.port), timeout=20)
app.stop(3)
assert socket.socket().connect_ex(("127.0.0.1", app.web.port))
assert not {"web", "monitor"} & {thread.name for thread in threading.enumerate()}
print(sorted({"rich", "numpy", "ray", "markdown_it"} & set(sys.modules)))
sys.exit()
"""


def test_it_starts_and_stops_beside_a_hung_part_and_imports_nothing_heavy(sandbox):
    process = sandbox.start(*after(EMBEDDED))
    assert (process.wait(), process.output) == (0, "[]\n")


SAYING = """
import sys
from ray_memory_exporter.app import App
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.settings import Settings

app = App(Settings(collectors=frozenset({"memory"}), history_directory="history"))
app.start()
app.monitor.sweep_now(30)
app.notices.publish(Notice(1.0, "capture", "It keeps objects."))
app.stop(30)
print(len(app.status.report(app.monitor.latest, "whole")["recent_notices"]))
sys.exit()
"""


def test_what_it_said_outlasts_a_restart(sandbox):
    assert [sandbox.run(*after(SAYING)) for _ in range(2)] == ["1\n", "2\n"]


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def monitor(clock):
    monitor = Monitor(Settings(collectors=frozenset({"memory"})), clock=clock)
    monitor.start()
    yield monitor
    monitor.stop(30)


def test_requests_share_a_sweep_for_half_a_second_but_the_last_one_is_fresh(monitor, clock):
    first = monitor.request().result(30)
    clock.advance(0.4)
    assert monitor.request().result(30) is first
    assert monitor.sweep_now(30).snapshot.time == clock.now()
    clock.advance(0.6)
    assert monitor.request().result(30).snapshot.time == clock.now()


def test_frequent_requests_do_not_put_off_each_seconds_work(monitor, clock, monkeypatch):
    ticks = []
    monitor.sweep_now(30)
    monkeypatch.setattr(Node, "tick", lambda _: ticks.append(clock.monotonic()))
    for _ in range(10):
        clock.advance(0.6)
        monitor.sweep_now(30)
        monitor.sweep_now(30)  # What follows the first of these has then been done.
    assert len(ticks) >= 5


def test_it_is_unhealthy_a_minute_after_its_last_tick(monitor, clock):
    monitor.stop(30)
    assert monitor.is_healthy
    clock.advance(61)
    assert not monitor.is_healthy


def test_a_fault_in_the_forecast_or_a_listener_costs_no_reading(monitor, monkeypatch, caplog):
    heard = []
    monkeypatch.setattr(Forecaster, "update", lambda *_, **__: 1 / 0)
    monitor.subscribe(lambda _: 1 / 0)
    monitor.subscribe(heard.append)
    moment = monitor.sweep_now(30)
    assert moment.snapshot.scopes and not moment.outlook.warnings and moment in heard
    assert "The forecast failed" in caplog.text


def test_a_fault_in_the_forecast_does_not_read_as_health(monitor, monkeypatch):
    subject = Subject(memory_of(monitor.sweep_now(30).snapshot.scopes[0].name))
    warning = EarlyWarning("RayMemoryRunningOut", subject, 1, Growth(1, 1, 1), 1)
    warned = Outlook(5.0, {}, {subject.resource: Exhaustion(9, 8, 10, 1)}, [warning])
    monkeypatch.setattr(Forecaster, "update", lambda *_, **__: warned)
    assert Scrape(render(*monitor.sweep_now(30))).value("collector_success", collector="forecast")
    monkeypatch.setattr(Forecaster, "update", lambda *_, **__: 1 / 0)
    scrape = Scrape(render(*monitor.sweep_now(30)))
    assert scrape.value("collector_success", collector="forecast") == 0
    assert scrape.value("blind_spot_info", reason="forecast_failed") == 1
    assert scrape.value("forecast_timestamp_seconds") == scrape.value("warning_timestamp_seconds")
    assert not scrape.all("memory_growth_bytes_per_second")
