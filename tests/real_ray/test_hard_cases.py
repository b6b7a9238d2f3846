"""Forks, orphans, pinned memory and changing identities, on one real cluster."""

from types import SimpleNamespace

import pytest

from harness.cluster import Cluster
from harness.exporter import MIB, Exporter
from harness.nvml import GIB, Device, NvmlStandIn
from harness.sandbox import Sandbox, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.extended]

FORK_EIGHT = """
pipes = []
for _ in range(8):
    theirs, ours = os.pipe()
    if os.fork() == 0:
        while size := os.read(theirs, 16):
            held.append(b"y" * (int(size) * MIB))
        os._exit(0)
    pipes.append(ours)
"""
HOLD = "import os, time; held = b'x' * ({} << 20); print(os.getpid(), flush=True); time.sleep(600)"
PIN = """
import mmap
held.append(mmap.mmap(-1, 512 * MIB))  # shared and anonymous, as CUDA's pinned memory is
for _ in range(512):
    held[-1].write(b"p" * MIB)
"""
MAP_FILE = """
import mmap
with open("{}/weights", "w+b") as file:
    file.truncate(400 * MIB)
    held.append(mmap.mmap(file.fileno(), 0))
for _ in range(150):
    held[-1].write(b"p" * MIB)
"""
READ = "import numpy; held.append(ray.get(refs[0])); int(held[-1][::4096].sum())"


@pytest.fixture(scope="module")
def shared_node():
    with Sandbox() as sandbox:
        gpus = NvmlStandIn(sandbox.dir)
        exporter = Exporter(sandbox, env=gpus.env)
        cluster = Cluster(sandbox, object_store_memory=700 * MIB, include_dashboard=True)
        yield SimpleNamespace(sandbox=sandbox, gpus=gpus, exporter=exporter, cluster=cluster)


@pytest.fixture
def node(shared_node):
    shared_node.cluster.run("a = b = c = None")  # which ends the last test's actors
    return shared_node


def mebibytes(scrape, pid, name="process_memory_bytes"):
    return (scrape.get(name, pid=pid) or 0) / MIB


def test_forks_count_inherited_pages_once_and_their_leaks_in_full(node):
    pid = node.cluster.actor("a", "Loader")["pid"]
    node.cluster.run("ray.get(a.grow.remote(1024))")
    node.cluster.in_actor("a", FORK_EIGHT)
    forked = node.exporter.until(lambda s: s.all("process_children_memory_bytes", pid=pid), "forks")
    assert 0.9 * 1024 < mebibytes(forked, pid) < 1.25 * 1024
    assert forked.value("group_processes", group="Loader") == 1

    node.cluster.in_actor("a", "os.write(pipes[3], b'500')")
    leaked = node.exporter.until(
        lambda s: mebibytes(s, pid) > mebibytes(forked, pid) + 490, "a leak"
    )
    late = Exporter(node.sandbox)  # It never saw the children before the leak.
    for scrape in (leaked, late.until(lambda s: mebibytes(s, pid), "the actor")):
        # Each of the eight has also copied a few MiB, which only a spot check finds.
        assert 470 < mebibytes(scrape, pid) - mebibytes(forked, pid) < 550
        assert 490 < mebibytes(scrape, pid, "process_children_memory_bytes") < 550
    late.process.kill()


def test_a_subprocess_tree_rolls_up_and_an_orphan_is_never_lost(node):
    pid = node.cluster.actor("a", "Engine")["pid"]
    base = mebibytes(node.exporter.until(lambda s: mebibytes(s, pid), "the actor"), pid)
    grandchild = node.cluster.in_actor("a", f"""
        import subprocess
        def launch(shell, size):
            command = ["sh", "-c", shell, sys.executable, {HOLD!r}.format(size)]
            child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
            return child, int(child.stdout.readline())
        shell, grandchild = launch('"$0" -c "$1" & wait', 200)
        grandchild
    """)  # fmt: skip
    node.gpus.set(Device("GPU-a", 9 * GIB, {pid: GIB, grandchild: 7 * GIB}))
    for _ in ("under its shell", "orphaned"):
        scrape = node.exporter.scrape()
        assert mebibytes(scrape, pid) - base == pytest.approx(200, abs=20)
        assert scrape.value("process_gpu_memory_bytes", pid=pid) == 8 * GIB
        node.cluster.in_actor("a", "shell.kill(); shell.wait()")
    node.gpus.set()

    daemon = node.cluster.in_actor("a", """launch('"$0" -c "$1" &', 400)[1]""")
    scrape = node.exporter.scrape()
    if own := scrape.all("process_memory_bytes", pid=daemon):  # No sweep saw it with its parent.
        assert own[0].labels["ray_session"] == node.cluster.session
        assert own[0].value / MIB == pytest.approx(400, abs=20)
    else:
        assert mebibytes(scrape, pid) - base == pytest.approx(600, abs=40)
    late = Exporter(node.sandbox)
    orphan = late.until(lambda s: s.all("process_info", pid=daemon), "it").one(
        "process_info", pid=daemon
    )
    assert (orphan.labels["role"], orphan.labels["ray_session"]) == ("other", node.cluster.session)
    for each in (daemon, grandchild, late.process.pid):
        node.sandbox.kill(each)


def test_a_mapped_file_on_any_tmpfs_counts(node):
    node.sandbox.run("sh", "-c", "mkdir scratch && mount -t tmpfs tmpfs scratch")
    pid = node.cluster.actor("a", "Mapper")["pid"]
    before = mebibytes(node.exporter.until(lambda s: mebibytes(s, pid), "the actor"), pid)
    node.cluster.in_actor("a", MAP_FILE.format(node.sandbox.dir / "scratch"))
    assert mebibytes(node.exporter.scrape(), pid) - before == pytest.approx(150, abs=5)


def test_pinned_memory_counts_and_objects_that_are_read_do_not(node):
    pids = [node.cluster.actor(name, "Trainer")["pid"] for name in "abc"]
    for name in "abc":
        node.cluster.in_actor(name, "import numpy")
    node.cluster.run("import numpy; big = [ray.put(numpy.ones(512 * MIB, 'uint8'))]")
    before = node.exporter.until(lambda s: all(mebibytes(s, pid) for pid in pids), "the actors")
    for name, code in (("a", PIN), ("b", READ), ("c", READ), ("c", PIN)):
        node.cluster.run(f"ray.get({name}.run.remote({code!r}, refs=big))")
    after = node.exporter.scrape()
    added = [mebibytes(after, pid) - mebibytes(before, pid) for pid in pids]
    assert added == pytest.approx([512, 0, 512], abs=25)
    assert after.value("group_memory_bytes", role="object_store") / MIB == pytest.approx(
        512, abs=25
    )
    node.cluster.run("del big")


def test_a_task_a_driver_and_another_tenant_are_named_for_what_they_are(node):
    size = int(node.exporter.scrape().value("memory_limit_bytes") / 100 / MIB) + 50
    task = node.cluster.run(f"""
        def hoard():
            import builtins
            builtins.hoard = b"x" * ({size} * MIB)
            return os.getpid()
        hoarded = b"x" * ({size} * MIB)
        ray.get(ray.remote(hoard).remote())
    """)  # fmt: skip
    (node.sandbox.dir / "tenant.py").write_text(HOLD.format(size))
    tenant = node.sandbox.start("python", "tenant.py", "--password=hunter2")
    wait_for(lambda: tenant.output, "the tenant")
    scrape = node.exporter.scrape()
    for pid, role, group in (
        (task, "task", "worker"),
        (node.cluster.driver.pid, "driver", "ray_driver.py"),
        (tenant.pid, "other", "tenant.py"),
    ):
        assert scrape.value("process_memory_bytes", pid=pid, role=role, group=group) > size * MIB
    assert "hunter2" not in scrape.text + str(node.exporter.report())
    tenant.kill()
    node.cluster.run("del hoarded")

    # The idle worker is then reused for an actor, whose series starts afresh.
    actor = node.cluster.actor("a", "Recycled")
    scrape = node.exporter.scrape()
    series = scrape.one("process_memory_bytes", pid=actor["pid"]).labels
    assert (series["group"], series["actor_id"]) == ("Recycled", actor["actor_id"])
    if actor["pid"] != task:
        node.sandbox.kill(task)


def test_async_renamed_and_restarted_actors_keep_their_class_and_id(node):
    first = node.cluster.run("""
        @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
        class Server:
            def __repr__(self):
                return "something else"
            async def who(self):
                return {"pid": os.getpid(), "actor_id": ray.get_runtime_context().get_actor_id()}
            async def serve(self):
                import asyncio
                await asyncio.sleep(600)
        a = Server.options(name="alice", runtime_env={"env_vars": {"RANK": "3"}}).remote()
        a.serve.options(name="renamed").remote()
        ray.get(a.who.remote())
    """)  # fmt: skip
    wanted = {"group": "Server", "actor_name": "alice", "rank": "3", "ray_job": "01000000"}
    node.exporter.until(lambda s: s.all("process_info", **first, **wanted), "its name and rank")

    node.sandbox.kill(first["pid"])
    second = node.cluster.run("ray.get(a.who.remote())")
    assert second["actor_id"] == first["actor_id"] and second["pid"] != first["pid"]
    scrape = node.exporter.until(lambda s: s.all("process_info", **second, **wanted), "its restart")
    assert not scrape.all("process_memory_bytes", pid=first["pid"])


@pytest.mark.slow  # It reads the whole machine's memory.
def test_a_spike_between_two_scrapes_shows_in_both_peaks(node):
    pid = node.cluster.actor("a", "Spiky")["pid"]
    exporter = Exporter(node.sandbox)  # whose peaks have seen nothing yet
    before = exporter.until(lambda s: mebibytes(s, pid), "the actor")
    node.cluster.in_actor("a", "spike = b'x' * (1024 * MIB); time.sleep(3); del spike")
    after = exporter.scrape()
    assert mebibytes(after, pid) < 200
    assert mebibytes(after, pid, "process_memory_peak_bytes") > 1024
    assert after.value("memory_peak_bytes") - before.value("memory_used_bytes") > 512 * MIB
    exporter.process.kill()


@pytest.mark.slow  # It reads the whole machine's memory.
def test_files_in_tmpfs_are_unattributed(node):
    before = node.exporter.until(lambda s: not s.all("process_info", role="actor"), "no actor")
    node.sandbox.run(
        "sh", "-c", "mkdir ram && mount -t tmpfs tmpfs ram && fallocate -l 2G ram/file"
    )
    after = node.exporter.scrape()
    node.sandbox.run("umount", "ram")
    # The kernel keeps some free pages out of MemAvailable, so usage can rise by less than 2 GiB.
    used = after.value("memory_used_bytes") - before.value("memory_used_bytes")
    first, last = (s.value("group_memory_bytes", role="unattributed") for s in (before, after))
    assert used > GIB
    assert last - first == pytest.approx(used, rel=0.05)
