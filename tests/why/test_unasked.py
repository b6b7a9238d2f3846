"""Short captures that nobody asked for. benchmarks/agent_cost.py measures what they cost."""

import pytest

from harness.agent_jobs import job
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.agent_client import AgentClient
from ray_memory_exporter.why.diagnosis import diagnose
from ray_memory_exporter.why.recorder import CaptureRecorder

BUSY_LEAK = """import time
kept, began = [], time.monotonic()
print('ready')
while True:
    batch = [str(n) for n in range(2000)]
    while len(kept) < 100 * (time.monotonic() - began):
        kept.append(bytes(range(250)) * 400)
"""


def capture(process, seconds, on_tick):
    key = Procfs().processes()[process.pid].key
    recording = CaptureRecorder(key, seconds, "/proc", on_tick, is_automatic=True).record()
    found = diagnose(recording, process.pid, "job")
    assert (found.holders[0].path, found.sites[0].line) == ("__main__.kept", 7)
    return recording, found


@pytest.mark.extended
def test_a_busy_job_is_traced_only_in_bursts_and_still_gives_the_holder_and_the_line(tmp_path):
    with job(tmp_path, BUSY_LEAK) as process:
        recording, _ = capture(process, 4, lambda _: None)
    assert recording.inside.measures[-1][1]["was_cut"]


AS_IN_RAY_DATA = """import sys, types
data = sys.modules['ray.data'] = types.ModuleType('ray.data')
data.__file__ = '/site-packages/ray/data/__init__.py'
data._map_actor_context = types.SimpleNamespace(seen=[bytes(1 << 20)])
del data
print('ready'); input()
"""


def test_ray_datas_callable_is_walked_without_a_survey(tmp_path):
    with job(tmp_path, AS_IN_RAY_DATA) as process, AgentClient(process.pid, 60) as agent:
        agent.ask("begin")
        paths = [holder["path"] for holder in agent.ask("walk")["holders"]]
    assert "ray.data._map_actor_context.seen" in paths


@pytest.mark.extended
def test_what_was_seen_counts_when_the_process_is_killed_before_any_tracing(tmp_path):
    with job(tmp_path, BUSY_LEAK) as process:
        recording, found = capture(process, 8, lambda done: done > 0.35 and process.kill())
    assert not recording.inside.quiet_until
    assert found.notes == ["The process ended while it was watched."]
