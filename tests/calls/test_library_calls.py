"""The calls that Data, Serve, Tune and Train make bear the names that their users know."""

from pathlib import Path

import pytest

from harness.exporter import MIB, Exporter
from harness.workload import PYTHON
from ray_memory_exporter.why.agent_client import agent_environment

pytestmark = [pytest.mark.ray, pytest.mark.libraries]

DATA = {("worker", "MapBatches(decode)"), ("MapWorker(MapBatches(Embed))", "MapBatches(Embed)")}


@pytest.mark.parametrize(
    ("library", "has_agent", "names"),
    [
        ("data", True, DATA),
        ("data", False, DATA),
        ("serve", True, {("ServeReplica:shop:Model", "predict")}),
        ("tune", True, {("ImplicitFunc", "objective")}),
        ("train", True, {("RayTrainWorker", "fit_model")}),
    ],
)
def test_a_users_spike_is_shown_under_the_users_name(sandbox, library, has_agent, names):
    exporter, folder, rises = Exporter(sandbox), sandbox.dir / "ray", {}
    script = Path(__file__).with_name("library_job.py")
    job = sandbox.start(PYTHON, script, library, folder, env=has_agent and agent_environment({}))

    def is_done(scrape):
        assert job.poll() is None, job.output
        for each in scrape.all("method_memory_rise_bytes"):
            rises[each.labels["group"], each.labels["method"]] = each.value / MIB
        return (folder / "done").exists()

    exporter.until(is_done, f"the end of {library}", timeout=120)
    print(rises)
    assert names <= rises.keys()
    assert all(100 < rises[name] < 250 for name in names)  # A first call also imports.
