"""Calls of every kind on real Ray. The truth is the size that each one allocates.

Each holds its memory for several samples, even on a busy machine. test_watch.py and test_titles.py
have the briefest calls, on a clock that load cannot delay.
"""

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.exporter import MIB, Exporter
from harness.sandbox import Sandbox
from ray_memory_exporter.why.agent_client import agent_environment

pytestmark = pytest.mark.ray

ACTORS = f"""
import asyncio, ctypes, mmap, subprocess
__name__ = "__main__"

HOLD = 0.8

def spike(mebibytes):
    held = b"x" * (mebibytes * MIB)
    ctypes.PyDLL(None).usleep(int(HOLD * 1e6))  # It keeps the GIL.

class Sync:
    def record(self): spike(200)
    def save(self): spike(100)
    def pin(self):
        with mmap.mmap(-1, 150 * MIB) as shared:
            for at in range(0, len(shared), 4096): shared[at] = 1
            time.sleep(HOLD)
    def convert(self):
        code = "import time; x = b'x' * (110 << 20); time.sleep(%f)" % HOLD
        subprocess.run([sys.executable, "-Sc", code])
    def fork(self):
        os.waitpid(os.fork() or os._exit(spike(80) or 0), 0)
    def copy(self, stop):
        data = bytearray(b"x") * (120 * MIB)
        if not (writer := os.fork()):
            data[::4096] = bytes(len(data) // 4096)  # It copies each page, and its size stays.
            while not os.path.exists(stop): time.sleep(0.05)
            os._exit(0)
        os.waitpid(writer, 0)
    def share(self):
        ray.put(bytes(60 * MIB))
        time.sleep(HOLD)
    def stream(self):
        yield 1
        spike(70)
        yield 2

class Async:
    async def save(self):
        held = b"x" * (120 * MIB)
        await asyncio.sleep(HOLD)
    async def ping(self): pass

def start(name, base, has_agent=False, **options):
    environment = {{"env_vars": {agent_environment({})!r}}} if has_agent else None
    kind = ray.remote(type(name, (base,), {{}}))
    return kind.options(num_cpus=0, runtime_env=environment, **options).remote()

def save_beside_pings(actor):
    saving = actor.save.remote()
    while not ray.wait([saving], timeout=0.05)[0]:
        ray.get(actor.ping.remote())
"""


def rises(exporter):
    found = exporter.scrape().all("method_memory_rise_bytes")
    return {(each.labels["group"], each.labels["method"]): each.value / MIB for each in found}


def measure(version, start, *steps):
    with Sandbox() as sandbox:
        cluster, exporter = Cluster(sandbox, version), Exporter(sandbox)
        cluster.run(
            f"{ACTORS}\nactors = {start}\nray.get([a.__ray_ready__.remote() for a in actors])"
        )
        for step in steps:
            exporter.scrape()
            cluster.run(step)
        found = rises(exporter)
        print(found)
        return found


@pytest.mark.parametrize("version", [NEWEST, pytest.param(MINIMAL, marks=pytest.mark.extended)])
def test_a_spike_below_a_record_is_measured_with_and_without_the_agent(version):
    found = measure(
        version,
        "start('Agent', Sync, True), start('WithoutAgent', Sync), start('Loop', Async, True)",
        "for a in actors[:2]: ray.get(a.record.remote()), ray.get(a.save.remote())",
        "save_beside_pings(actors[2])",
    )
    for group in "Agent", "WithoutAgent":
        assert found[group, "record"] == pytest.approx(200, rel=0.15)
        assert found[group, "save"] == pytest.approx(100, rel=0.15)
    assert found["Loop", "save"] == pytest.approx(120, rel=0.15)
    assert found["Loop", "ping"] < 10


@pytest.mark.extended
@pytest.mark.parametrize("version", [NEWEST, MINIMAL])
def test_tasks_generators_and_threads_are_measured_and_no_title_is_guessed_from(version):
    found = measure(
        version,
        """(start('Agent', Sync, True), start('Bare', Sync),
            start('Threads', Sync, True, max_concurrency=2),
            start('ThreadsWithout', Sync, max_concurrency=2), start('BareLoop', Async))""",
        "for a in actors[:2]: [ray.get(each) for each in a.stream.remote()]",
        "for a in actors[2:4]: ray.get([a.save.remote(), a.save.remote()])",
        "save_beside_pings(actors[4])",
        # Without the agent, a call is measured exactly only in a worker that was seen at rest.
        "ray.get(ray.remote(lambda: None).remote()); time.sleep(0.5)",
        "ray.get(ray.remote(spike).remote(90))",
    )
    assert found["Agent", "stream"] == pytest.approx(70, rel=0.15)
    assert found["Bare", "stream"] == pytest.approx(70, rel=0.15)
    assert 85 < found["Threads", "save"] < 230  # The two may or may not hold theirs at once.
    assert found["worker", "spike"] == pytest.approx(90, rel=0.15)
    assert {method for group, method in found if group in ("ThreadsWithout", "BareLoop")} <= {
        "__init__"
    }


@pytest.mark.extended
def test_children_forks_and_shared_memory_count_and_the_object_store_does_not():
    methods = {"pin": 150, "convert": 110, "fork": 80, "share": 0}
    found = measure(
        NEWEST,
        "start('Agent', Sync, True), start('Bare', Sync)",
        *(f"for a in actors: ray.get(a.{each}.remote()); time.sleep(0.2)" for each in methods),
        "stop = os.path.abspath('stop'); calls = [a.copy.remote(stop) for a in actors]",
        "time.sleep(1.5)",
        "time.sleep(0.5); open(stop, 'w').close(); ray.get(calls)",
    )
    for group in "Agent", "Bare":
        assert found[group, "copy"] == pytest.approx(240, rel=0.15)
        for method, truth in methods.items():
            assert found.get((group, method), 0) == pytest.approx(truth, abs=12), (group, method)
