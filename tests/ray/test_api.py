"""What is said of a metrics port that nobody serves."""

from types import SimpleNamespace

import pytest

from harness.clock import FakeClock
from ray_memory_exporter.model.readings import Process
from ray_memory_exporter.ray.api import Question, RayApi
from ray_memory_exporter.ray.flags import raylet_flags


@pytest.mark.parametrize(
    ("agent", "age", "reasons"),
    [
        ("agent.py", 3, []),
        ("agent.py", 300, ["minimal_ray"]),
        ("agent.py --minimal", 3, ["minimal_ray"]),
    ],
)
def test_a_full_ray_that_is_starting_is_not_called_minimal(agent, age, reasons):
    command = "--session_dir=/s", "--metrics_export_port=1", f"--dashboard_agent_command={agent}"
    system = SimpleNamespace(uptime=lambda: 100 + age, listener=lambda *_: None)
    api = RayApi(system, raylet_flags(command), None, None, FakeClock())
    raylet = Process((7, 100.0), 1, "raylet", 0, 7)
    answer = api.ask(Question(raylet, "node", "/", [], [], []))
    assert [each.reason for each in answer.problems] == reasons
