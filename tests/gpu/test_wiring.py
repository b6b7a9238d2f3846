"""From the agent to a scrape, with a mock in PyTorch's place. `make test-cuda` has the real one."""

import json
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.exporter import Exporter
from harness.sandbox import wait_for
from ray_memory_exporter.agent import gpu_layout as layout
from ray_memory_exporter.agent.bulletin import Bulletin
from ray_memory_exporter.sources.bulletin import open_bulletin
from ray_memory_exporter.sources.gpu_bulletins import GpuBulletin
from ray_memory_exporter.why.agent_client import agent_environment

# Ascend's names. Its allocator's lock is out of sight, so only the job's own thread may read.
MOCK = """
import os, sys, time, types
def module(name, **contents):
    sys.modules[name] = made = types.ModuleType(name)
    vars(made).update(contents)
    return made
def figure(size):
    return dict.fromkeys(("all", "large_pool"), dict(current=size, peak=size, allocated=size))
def stats(index):
    readers.add(sys._getframe().f_back.f_back.f_code.co_name)
    sizes = dict(allocated_bytes=5, reserved_bytes=7, inactive_split_bytes=1, allocation=1)
    return {k: figure(index * n) for k, n in sizes.items()} | dict(num_alloc_retries=3, num_ooms=0)
observers, readers = [], set()
module("torch._C", _accelerator_getDeviceStats=stats, _current_graph_task_id=lambda: -1)
module("torch_npu._C", _npu_attach_out_of_memory_observer=observers.append)
properties = lambda index: types.SimpleNamespace(total_memory=100)
npu = module("torch_npu.npu", _queued_calls=[], device_count=lambda: 2)
npu.get_device_properties = properties
import colorsys
for start, _ in npu._queued_calls:
    start()
fail = lambda: observers[0](1, 50, 100, 10)
"""


def mock_job(sandbox, code):
    env = agent_environment({}) | {"ASCEND_RT_VISIBLE_DEVICES": "6,4"}
    return sandbox.start(sys.executable, "-c", MOCK + textwrap.dedent(code), env=env)


def test_counters_and_errors_reach_a_scrape_even_from_a_process_that_dies_at_once(sandbox):
    exporter = Exporter(sandbox)
    mock_job(sandbox, "fail()\nos._exit(1)").wait()
    exporter.until(lambda s: s.sum("events_total", event="gpu_oom") == 1, "the error")

    code = """
        for _ in range(20):
            fail()
        while not os.path.exists("stop"):
            time.sleep(0.05)
        print(sorted(readers))
    """
    job = mock_job(sandbox, code)
    scrape = exporter.until(lambda s: s.all("process_gpu_allocated_bytes"), "its counters")
    names = "allocated_bytes", "reserved_bytes", "allocation_retries_total"
    assert [scrape.value(f"process_gpu_{n}", pid=job.pid, gpu=4) for n in names] == [5, 7, 3]
    (sandbox.dir / "stop").touch()
    wait_for(lambda: job.poll() is not None, "its end")
    assert job.output.strip() == "['_record']"
    exporter.until(lambda s: s.sum("events_total", event="gpu_oom") == 21, "each error")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=6),
    max_leaves=12,
)
DEVICE = [0, "uuid", "0", [1, 2, 0, 0, 0, 0]]
FAILURE = {
    **dict.fromkeys(("number", "time", "pid", "request", "free", "total"), 1),
    **dict.fromkeys(("rank", "actor", "method", "line"), "a\nb"),
    **dict.fromkeys(("is_in_backward", "limit", "has_expandable_segments", "was_caught")),
    "ancestors": [1],
    "device": DEVICE,
    "holders": [[1, 2]],
}


@pytest.fixture(scope="module")
def board():
    return Bulletin(layout.BULLETIN, layout.SIZE)


def read(board, counters, failure):
    board.post(0, json.dumps(counters).encode())
    board.post(layout.FAILURES_AT + layout.FAILURE_SIZE, json.dumps(failure).encode())
    opened = open_bulletin(f"/proc/self/fd/{board.descriptor}", layout.BULLETIN)
    return GpuBulletin(opened, since=0).read(1, is_alive=True)


@given(st.integers(0, 5), st.sampled_from(sorted(FAILURE)), JSON)
def test_whatever_a_process_publishes_is_read_as_sizes_and_plain_text(board, place, field, junk):
    counters = [[DEVICE], None, 1, 1, 1]
    assert len(read(board, counters, FAILURE).failures) == 1
    counters[place : place + 1] = [junk] * (place < 5)
    found = read(board, counters, FAILURE | {field: junk})
    assert all(type(n) is int and n >= 0 for each in found.allocators.values() for n in each)
    assert all((each.method + each.line + each.actor).isprintable() for each in found.failures)
