"""Who is blamed for real kills by Ray. The cgroup is a stand-in, so other load does not count."""

import json
import sys

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.exporter import COMMAND, MIB, Exporter
from harness.sandbox import wait_for

pytestmark = pytest.mark.ray

# Charges what the sandbox's processes hold, the largest mapping of the object store and, once the
# file "outside" exists, 1 GiB a minute.
ACCOUNTANT = """
import glob, os, time
def own(path):
    try:
        _, resident, shared, *_ = map(int, open(path).read().split())
        return (resident - shared) * os.sysconf("SC_PAGESIZE")
    except (OSError, ValueError):
        return 0
def store(path):
    try:
        return int(open(path).read().partition("RssShmem:")[2].split()[0]) << 10
    except (OSError, IndexError):
        return 0
while True:
    used = sum(map(own, glob.glob("/proc/[0-9]*/statm")))
    used += max(map(store, glob.glob("/proc/[0-9]*/status")))
    if os.path.exists("outside"):
        used += int((time.time() - os.path.getmtime("outside")) * 2**30 / 60)
    with open("/sys/fs/cgroup/new", "w") as file:
        print(used, file=file)
    os.replace("/sys/fs/cgroup/new", "/sys/fs/cgroup/memory.current")
    time.sleep(0.05)
"""


class Node:
    def __init__(self, sandbox, limit_mib, **options):
        steps = ["mount -t tmpfs tmpfs /sys/fs/cgroup", "cd /sys/fs/cgroup", 'test -z "$(ls)"']
        steps += [f"echo {limit_mib * MIB} > memory.max", "echo 0 > memory.current"]
        steps += ["printf 'inactive_file 0\\nactive_file 0\\n' > memory.stat"]
        sandbox.run("sh", "-c", " && ".join(steps))
        sandbox.start(sys.executable, "-c", ACCOUNTANT)
        self.sandbox, self.folder = sandbox, sandbox.dir / "incidents"
        self.cluster = Cluster(sandbox, **options)
        self.exporter = Exporter(sandbox, f"--incidents.directory={self.folder}")

    def hold(self, name, mib):
        pid = self.cluster.actor(name.lower(), name)["pid"]
        self.cluster.run(f"ray.get({name.lower()}.grow.remote({mib}))")
        self.exporter.scrape()
        return pid

    def verdicts(self):
        """On the kill's incident, and on Ray's own log."""
        wait_for(lambda: "Incident: Host memory" in self.exporter.process.output, "a kill", 120)
        self.exporter.scrape()
        explain = (*COMMAND, "explain")
        answer = json.loads(self.sandbox.run(*explain, "--json", self.folder))
        texts = [self.sandbox.run(*explain, path) for path in (self.folder, self.cluster.logs)]
        print(*texts, sep="\n")
        return answer, *texts


@pytest.mark.slow
def test_a_leaker_is_blamed_although_another_worker_died_just_before(sandbox):
    node = Node(sandbox, 2600)
    node.hold("Model", 400)
    sandbox.kill(node.hold("Unrelated", 1))
    leaker = node.hold("Leaker", 1)
    node.cluster.run("""
        try:
            while True:
                ray.get(leaker.run.remote("held.append(b'x' * 25 * MIB); time.sleep(0.4)"))
        except ray.exceptions.RayError:
            pass
    """)
    answer, told, _ = node.verdicts()
    assert (answer["cause"], answer["culprit_pid"]) == ("host_memory", leaker)
    assert "had been growing" in told


@pytest.mark.extended
def test_a_task_that_takes_its_memory_at_once_is_blamed(sandbox):
    node = Node(sandbox, 2000)
    model = node.hold("Model", 400)
    node.cluster.run("""
        @ray.remote(max_retries=0)
        def load_all():
            held = b"x" * 1200 * MIB
            time.sleep(60)
        waiting = load_all.remote()
    """)
    answer, told, _ = node.verdicts()
    assert answer["culprit_pid"] in set(answer["victims"]) - {model}
    assert f"load_all (pid {answer['culprit_pid']}, " in told
    assert "outside" not in told


@pytest.mark.slow
def test_memory_outside_ray_leaves_no_culprit_in_it(sandbox):
    node = Node(sandbox, 1900)
    node.hold("Actor", 100)  # A log cannot clear a largest process that holds over a tenth.
    node.cluster.run("busy = actor.step.remote(600)")
    (sandbox.dir / "outside").touch()
    answer, told, of_the_log = node.verdicts()
    assert (answer["cause"], answer["culprit_pid"]) == ("host_memory", None)
    assert "Memory outside every visible process" in told
    assert "bystander" in told
    assert "bystander" in of_the_log


@pytest.mark.slow
@pytest.mark.parametrize("version", [NEWEST, MINIMAL])
def test_results_that_the_driver_keeps_are_blamed_on_the_object_store(sandbox, version):
    node = Node(sandbox, 1900, version=version, object_store_memory=1500 * MIB)
    actor = node.hold("Producer", 1)
    node.cluster.run("""
        kept = []
        try:
            while True:
                kept.append(producer.run.remote("b'x' * 20 * MIB"))
                ray.wait(kept[-1:], fetch_local=False)
                ray.get(producer.who.remote())
                time.sleep(0.5)
        except ray.exceptions.RayError:
            pass
    """)
    answer, told, of_the_log = node.verdicts()
    assert (answer["culprit_pid"], answer["victims"]) == (None, [actor])
    assert "Grew       The object store" in told
    driver = node.cluster.run("__import__('os').getpid()")
    assert f"(pid {driver})" in told.partition("\nRefs")[2].partition("\n")[0]
    assert f"Look at what pid {actor} keeps" not in told
    if version == NEWEST:  # Older versions' kill message does not give the store's size.
        assert "Held by    The object store" in of_the_log
