import re
import threading

import pytest

from harness.stand_in_nodes import StandInNodes
from harness.status_reports import GIB, ReportedNode, climbing, steady
from ray_memory_exporter import trackers
from ray_memory_exporter.trackers import current_figures
from ray_memory_exporter.views.status_client import URL_VARIABLE

ACTORS = [("Trainer", steady(40)), ("<my/Env>", climbing(25, 30))]


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setattr(trackers, "_feeds", {})
    with StandInNodes() as nodes:
        yield nodes


def test_the_figures_are_flat_and_one_request_serves_many_steps(nodes, monkeypatch):
    monkeypatch.setattr(trackers, "_WAIT_SECONDS", 30)  # for a busy test machine
    node = nodes.add_reported(ReportedNode(ACTORS))
    monkeypatch.setenv(URL_VARIABLE, f"http://{node.address}")
    figures = current_figures()
    assert all(current_figures() == figures for _ in range(1000)) and len(node.asked_at) == 1
    assert all(re.fullmatch(r"raymem/[\w/-]+", k) and type(v) is float for k, v in figures.items())
    expected = {
        "memory/host/used_bytes": 65 * GIB,
        "memory/host/seconds_left": 3600,
        "group/Trainer/growth_bytes_per_second": 0,
        "group/my_Env/growth_bytes_per_second": 30 * GIB / 3600,
        "gpu/0/used_bytes": 50 * GIB,
        "object_store/spill_bytes": GIB,
        "token_overflows": 3,
        "warnings": 1,
    }
    assert {key: figures[f"raymem/{key}"] for key in expected} == pytest.approx(expected, rel=0.1)


def test_no_fault_reaches_the_loop_and_each_is_logged_once(nodes, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_ASK_EVERY_SECONDS", 0)
    monkeypatch.setattr(trackers, "_WAIT_SECONDS", 30)
    addresses = nodes.refusing(), nodes.add([1]).address, "not an address", 20265
    for address in addresses:
        assert [current_figures(address) for _ in range(20)] == [{}] * 20
    assert len(caplog.records) == len(addresses)


def test_a_hung_exporter_costs_one_short_wait(nodes, monkeypatch):
    waits = []
    monkeypatch.setattr(trackers, "_ASK_EVERY_SECONDS", 0)
    address = nodes.hung()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "join", lambda _, seconds: waits.append(seconds))
        assert [current_figures(address) for _ in range(100)] == [{}] * 100
    assert waits == [1]
