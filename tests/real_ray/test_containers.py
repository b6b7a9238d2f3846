"""A sidecar and a DaemonSet, rebuilt from namespaces around real Ray.

The cgroup files are stand-ins.
"""

import re
import shlex

import pytest

from harness.cluster import MINIMAL, Cluster
from harness.exporter import COMMAND, Exporter
from harness.nvml import GIB
from harness.sandbox import wait_for
from harness.synthetic import OVERFLOW
from harness.users import NEEDS_ROOT, as_user, open_to_all_users

pytestmark = pytest.mark.ray

CACHE = {"inactive_file": 300_000_000, "active_file": 200_000_000}


def cgroup_files(version, limit, charged):
    if version == 2:
        counters = "".join(f"{name} {size}\n" for name, size in CACHE.items())
        return {"memory.max": limit, "memory.current": charged, "memory.stat": counters}
    counters = "".join(f"total_{name} {size}\n" for name, size in CACHE.items())
    return {
        "memory/memory.limit_in_bytes": limit,
        "memory/memory.usage_in_bytes": charged,
        "memory/memory.stat": f"{counters}total_rss {charged // 2}\ntotal_cache {charged // 4}\n",
    }


def container(files, *unshare, user=None, private=None):
    """A command prefix: its own mounts, with a tmpfs over the machine's real cgroups."""
    steps = ["mount -t tmpfs tmpfs /sys/fs/cgroup", 'test -z "$(ls /sys/fs/cgroup)"']
    steps += ["mkdir /sys/fs/cgroup/memory"]
    steps += [
        f"echo {shlex.quote(str(text))} > /sys/fs/cgroup/{name}" for name, text in files.items()
    ]
    steps += [f"mkdir -p {private}", f"mount -t tmpfs tmpfs {private}"] if private else []
    script = " && ".join([*steps, 'exec "$@"'])
    return [
        "unshare",
        "--mount",
        *unshare,
        "sh",
        "-c",
        script,
        "sh",
        *(as_user(*user) if user else ()),
    ]


@NEEDS_ROOT
@pytest.mark.extended
def test_a_sidecar_reports_rays_container_and_says_when_its_gid_is_wrong(sandbox):
    open_to_all_users(sandbox)
    pod = {"RAY_CLOUD_INSTANCE_ID": "gpu-worker-x1", "RAY_CLUSTER_NAMESPACE": "research"}
    ray_container = container(cgroup_files(2, 4 * GIB, 2 * GIB), user=(1000, 100))
    cluster = Cluster(sandbox, wrapper=ray_container, env=pod)
    actor = cluster.actor("a", "Env")

    def sidecar(gid):
        own_limit = cgroup_files(2, 128 << 20, 600_000_000)
        return Exporter(sandbox, command=[*container(own_limit, user=(1000, gid)), *COMMAND])

    exporter = sidecar(100)
    cluster.in_actor("a", "held.append(ray.put(bytes(MIB)))")
    cluster.in_actor("a", f"print({OVERFLOW.decode()!r}, flush=True)")
    scrape = exporter.until(
        lambda s: s.all("process_object_store_bytes", **actor) and s.sum("events_total"), "all"
    )
    scope = scrape.one("scope_info").labels
    assert (scope["scope"], scope["ray_pod"], scope["ray_namespace"]) == (
        "container",
        *pod.values(),
    )
    assert scrape.value("memory_limit_bytes") == 4 * GIB
    assert scrape.value("memory_used_bytes") == 2 * GIB - sum(CACHE.values())
    assert scrape.value("memory_kill_threshold_bytes") == cluster.logged_threshold
    assert scrape.sum("group_memory_bytes") == scrape.value("memory_used_bytes")
    assert (
        scrape.value("process_token_overflows_total", scope="container", group="Env", **actor) == 1
    )
    assert scrape.sum("collector_success") == 8

    wrong = sidecar(1000)
    scrape = wrong.until(lambda s: s.all("process_memory_bytes", **actor), "the actor")
    assert {"wrong_gid", "limit_unreadable"} <= scrape.blind_spots
    assert not scrape.all("memory_limit_bytes", scope="container")
    assert scrape.value("memory_kill_threshold_bytes") > 4 * GIB  # It is not the host's threshold.
    assert "gid 100 and the exporter with gid 1000" in wrong.status()

    alone = Exporter(sandbox, command=["unshare", "--pid", "--fork", "--mount-proc", *COMMAND])
    assert "shareProcessNamespace" in alone.status()

    sandbox.run("mount", "-o", "remount,hidepid=2", "/proc")
    as_stranger = [*container({}, user=(1001, 1001)), *COMMAND]
    assert "hidepid" in sandbox.run(*as_stranger, "status")


@pytest.mark.slow
def test_a_sidecars_own_limit_is_not_rays_even_if_their_mounts_look_alike(sandbox):
    Cluster(sandbox, MINIMAL, wrapper=container(cgroup_files(2, 4 * GIB, GIB)), num_cpus=0)
    sidecar = Exporter(sandbox, command=[*container(cgroup_files(2, 128 << 20, 1)), *COMMAND])
    scrape = sidecar.until(lambda s: s.all("raylet_up"), "the raylet")
    assert scrape.value("memory_limit_bytes", scope="container") == 4 * GIB


@pytest.mark.extended
def test_a_daemonset_tells_apart_two_containers_whose_pids_collide(sandbox):
    exporter = Exporter(sandbox)
    pods = {}
    for name, version, limit in (("pod-a", 1, 4 * GIB), ("pod-b", 2, 6 * GIB)):
        files = cgroup_files(version, limit, GIB)
        wrapper = container(files, "--pid", "--fork", "--mount-proc", private=sandbox.dir / "ray")
        env = {"RAY_CLOUD_INSTANCE_ID": name, "RAY_CLUSTER_NAMESPACE": "research"}
        cluster = Cluster(sandbox, MINIMAL, wrapper=wrapper, env=env)
        # The next process in each container gets the same pid.
        cluster.actor("takes_the_idle_worker", "Other")
        cluster.run("open('/proc/sys/kernel/ns_last_pid', 'w').write('5000')")
        pods[name] = cluster, limit, cluster.actor("a", "Env")
    pods["pod-b"][0].run("ray.get(a.grow.remote(200))")

    scrape = exporter.until(lambda s: len(s.all("process_info", group="Env")) == 2, "both actors")
    for name, (cluster, limit, actor) in pods.items():
        scope = scrape.one("scope_info", ray_pod=name, ray_namespace="research").labels["scope"]
        assert scrape.value("memory_limit_bytes", scope=scope) == limit
        assert scrape.value("memory_kill_threshold_bytes", scope=scope) == pytest.approx(
            0.95 * limit
        )
        memory = scrape.value("process_memory_bytes", scope=scope, group="Env", **actor)
        assert (memory > 200 << 20) == (name == "pod-b")
        assert scrape.all(
            "process_info", scope=scope, role="driver", pid=1, ray_session=cluster.session
        )
        used = scrape.value("memory_used_bytes", scope=scope)
        assert scrape.value("group_memory_bytes", scope="host", role="other", group=scope) == used
    assert not scrape.all("group_memory_bytes", scope="host", role="actor")


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.extended), 2])
def test_usage_equals_what_a_real_raylet_computes_from_the_same_cgroup(sandbox, version):
    wrapper = container(cgroup_files(version, 4 * GIB, 4_000_000_123))
    env = {"RAY_memory_usage_threshold": "0.5"}
    cluster = Cluster(sandbox, MINIMAL, wrapper=wrapper, env=env, num_cpus=0)
    logged = wait_for(
        lambda: re.search(
            r"above threshold, used: (\d+)", (cluster.logs / "raylet.out").read_text()
        ),
        "the raylet's own figure",
    )
    scrape = Exporter(sandbox).until(lambda s: s.all("raylet_up"), "the raylet")
    assert scrape.value("memory_used_bytes", scope="container") == int(logged[1])
    assert scrape.value("memory_kill_threshold_bytes") == cluster.logged_threshold
