"""Which limit binds, Ray's arithmetic and the kernel's kills, on stand-in cgroup files."""

import base64
import json
import os
import shutil
import time

import pytest

from harness.clock import FakeClock
from harness.fixture_tree import GIB, TOTAL, FixtureTree, write
from harness.synthetic import append

SLURM = {
    1: ("4:memory:{}\n0::/", "/slurm/uid_1000/job_42"),
    2: ("0::{}", "/system.slice/slurmstepd.scope/job_42"),
}
UID = "0a1b2c3d-1111-2222-3333-444455556666"


@pytest.fixture
def tree(tmp_path):
    return FixtureTree(tmp_path)


def slurm_job(tree, version):
    line, job = SLURM[version]
    tree.cgroup(version, job.rpartition("/")[0], limit=900 * GIB)
    tree.cgroup(version, job, limit=64 * GIB, charged=32 * GIB)
    tree.cgroup(version, f"{job}/step_0", limit=64 * GIB, charged=8 * GIB)
    tree.cgroup(version, f"{job}/step_0/task_0")
    tree.raylet(cgroup=line.format(f"{job}/step_0/task_0"))
    return job


def test_without_ray_the_threshold_is_95_percent_of_the_host(tree):
    scrape = tree.scrape()
    assert scrape.value("memory_used_bytes", scope="host") == 100 * GIB
    assert scrape.value("memory_kill_threshold_bytes") == 1_509_681_011_353
    assert scrape.value("collector_success", collector="processes") == 1


@pytest.mark.parametrize(
    ("log", "env", "config", "threshold"),
    [
        ("", [], {}, 1_509_681_004_544),  # single precision: 6,809 bytes below the exact product
        ("", ["RAY_memory_usage_threshold=0.5"], {}, 740 * GIB),
        ("", ["RAY_memory_usage_threshold=0.5"], {"memory_usage_threshold": 0.25}, 370 * GIB),
        ("", [f"RAY_min_memory_free_bytes={GIB}"], {}, TOTAL - GIB),
        ("", ["RAY_memory_usage_threshold=nan"], {}, 1_509_681_004_544),
        ("MemoryMonitor initialized with usage threshold at 123 bytes\n", [], {}, 123),
        ("ThresholdMemoryMonitor disabled. Specify\n", [], {}, TOTAL),
    ],
)
def test_the_kill_threshold_is_logged_or_else_worked_out(tree, log, env, config, threshold):
    session = "session_2030-01-01_00-00-00_0_1"
    flags = (
        f"--log_dir=/{session}/logs",
        f"--config_list={base64.b64encode(json.dumps(config).encode()).decode()}",
    )
    tree.process(99, "gcs_server", "/ray/gcs_server", *flags)
    root = tree.process(100, "raylet", "raylet", f"--session_dir=/{session}", env=env) / "root"
    write(root / session / "logs/raylet.out", log)
    assert tree.scrape().value("memory_kill_threshold_bytes") == threshold


@pytest.mark.parametrize(
    ("version", "old", "used"),
    [(1, False, 20 * GIB), (2, False, 20 * GIB), (1, True, 24 * GIB - 4096), (2, True, 24 * GIB)],
)
def test_a_container_is_measured_as_its_ray_version_does(tree, version, old, used):
    root = tree.raylet(old=old, cgroup="0::/../ray")
    tree.cgroup(version, "/", 64 * GIB, 32 * GIB, mount=root / "sys/fs/cgroup")
    tree.cgroup(version, "/", GIB, GIB)  # the sidecar's own
    tree.process(7, "exporter", size=20 * GIB)
    scrape = tree.scrape()
    assert scrape.one("scope_info").labels["scope"] == "container"
    assert (scrape.value("memory_used_bytes"), scrape.value("memory_limit_bytes")) == (
        used,
        64 * GIB,
    )
    assert not scrape.all("group_memory_bytes", group="exporter")


@pytest.mark.parametrize("limit", [None, 2 * TOTAL])
def test_a_limit_that_does_not_bind_leaves_the_host(tree, limit):
    tree.cgroup(2, "/", limit, GIB, mount=tree.raylet() / "sys/fs/cgroup")
    assert tree.scrape().one("scope_info").labels["scope"] == "host"


def test_a_limit_that_does_not_bind_stays_so_while_the_machines_memory_cannot_be_read(tmp_path):
    tree = FixtureTree(tmp_path, clock := FakeClock())
    tree.cgroup(1, "/", 2 * TOTAL, GIB, mount=tree.raylet() / "sys/fs/cgroup")
    tree.scrape()
    (tree.proc / "meminfo").unlink()
    tree.scrape()
    clock.advance(10)
    assert tree.scrape().one("raylet_up").labels["scope"] == "host"


@pytest.mark.parametrize("version", [1, 2])
def test_slurms_limit_binds_although_ray_watches_the_host(tree, version):
    slurm_job(tree, version)
    scrape = tree.scrape()
    assert scrape.value("memory_used_bytes", scope="slurm:42") == 20 * GIB
    assert scrape.value("memory_kill_threshold_bytes", scope="slurm:42") == 64 * GIB
    assert scrape.value("memory_kill_threshold_bytes", scope="host") == 1_509_681_004_544
    assert scrape.value("group_memory_bytes", scope="host", group="slurm:42") == 20 * GIB
    assert scrape.one("raylet_up").labels["scope"] == "slurm:42"


@pytest.mark.parametrize(
    ("env", "scope"), [(["SLURM_JOB_ID=42"], "slurm:42"), ([], "slurm:s8VSM5Q2WYAV00")]
)
def test_a_job_whose_cgroup_bears_its_sluid_is_named_by_its_number(tree, env, scope):
    job = "/system.slice/gpu-7_slurmstepd.scope/s8VSM5Q2WYAV00"
    tree.cgroup(2, job, limit=64 * GIB)
    tree.cgroup(2, f"{job}/step_0")
    tree.raylet(cgroup=f"0::{job}/step_0", env=env)
    assert tree.scrape().one("raylet_up").labels["scope"] == scope


def test_a_changed_limit_is_followed_even_to_another_cgroup(tree):
    unit = "/system.slice/ray.service"
    tree.cgroup(2, "/system.slice", 100 * GIB, 8 * GIB)
    tree.raylet(cgroup=f"0::{unit}")
    for limit, scope, size in (
        (64 * GIB, f"cgroup:{unit}", 64 * GIB),
        (32 * GIB, f"cgroup:{unit}", 32 * GIB),
        (None, "cgroup:/system.slice", 100 * GIB),
    ):
        tree.cgroup(2, unit, limit, GIB)
        time.sleep(1.05)
        limits = {s.labels["scope"]: s.value for s in tree.scrape().all("memory_limit_bytes")}
        assert limits == {"host": TOTAL, scope: size}


@pytest.mark.parametrize("has_name", [True, False])
def test_a_daemonset_names_the_pod(tree, has_name):
    path = f"/../kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{'ab' * 32}.scope"
    root = tree.raylet(cgroup=f"0::{path}", inner_pid=9, env=["HOSTNAME=gpu-x1"])
    tree.cgroup(2, "/", 64 * GIB, GIB, mount=root / "sys/fs/cgroup")
    write(root / "run/secrets/kubernetes.io/serviceaccount/namespace", "research")
    (root / "var").mkdir()
    (root / "var/run").symlink_to("/run")
    log = f"/var/lib/kubelet/pods/{UID}/containers/ray-worker/1f /dev/termination-log"
    write(root.parent / "mountinfo", f"1 2 8:1 {log} rw - ext4 /dev/sda1 rw\n" * has_name)
    scope = f"pod:{UID}/{'ray-worker' if has_name else 'ab' * 6}"
    assert tree.scrape().all("scope_info", scope=scope, ray_pod="gpu-x1", ray_namespace="research")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("vanishes", [False, True])
def test_a_kernel_kill_counts_once_even_if_the_cgroup_then_vanishes(tree, version, vanishes):
    job = slurm_job(tree, version)
    assert tree.scrape().sum("events_total", event="kernel_oom_kill") == 0
    tree.kernel_kills(8)
    if version == 2:
        tree.cgroup(2, job.rpartition("/")[0], 900 * GIB, kills=1)
    else:
        tree.cgroup(1, f"{job}/step_0/task_0", kills=1)
    folder = tree.cgroup(version, job, 64 * GIB, 32 * GIB, kills=int(version == 2))
    if vanishes:
        tree.end(100)
        shutil.rmtree(folder)
    for scrape in (tree.scrape(), tree.scrape()):
        assert scrape.value("events_total", event="kernel_oom_kill", scope="slurm:42") == 1
        assert scrape.value("events_total", event="kernel_oom_kill", scope="host") == 0
        assert bool(scrape.all("memory_used_bytes", scope="slurm:42")) != vanishes


def test_a_kernel_kill_outside_every_cgroup_is_the_hosts(tree):
    tree.scrape()
    tree.kernel_kills(9)
    assert tree.scrape().value("events_total", event="kernel_oom_kill", scope="host") == 2


def test_the_figure_in_a_kill_message_is_a_peak_that_no_sample_saw(tree):
    log = tree.raylet() / "tmp/ray/session_100/logs/raylet.out"
    tree.scrape()
    append(
        log,
        b"Node memory usage above threshold, used: 1510000000000, "
        b"threshold_bytes: 1, total bytes: 2, threshold fraction: 0.95\n",
    )
    assert tree.scrape().value("memory_peak_bytes") == 1_510_000_000_000


def test_an_unreadable_file_costs_only_its_own_series(tree):
    tree.process(20, "good", size=100 * GIB)
    (tree.process(21, "exiting", size=100 * GIB) / "stat").unlink()
    write(tree.process(22, "garbled", size=100 * GIB) / "statm", "")
    assert [s.labels["group"] for s in tree.scrape().all("process_memory_bytes")] == ["good"]
    (tree.proc / "meminfo").unlink()
    scrape = tree.scrape()
    assert not scrape.all("memory_used_bytes")
    assert scrape.value("collector_success", collector="memory") == 0


def test_a_sidecar_that_started_before_ray_takes_back_the_host(tree):
    tree.scrape()
    tree.cgroup(2, "/", 64 * GIB, GIB, mount=tree.raylet() / "sys/fs/cgroup")
    assert 'scope="host"' not in tree.scrape().text


def test_an_unreadable_limit_is_reported_and_the_raylet_is_still_watched(tree):
    folder = tree.cgroup(2, "/", 64 * GIB, GIB, mount=tree.raylet() / "sys/fs/cgroup")
    (folder / "memory.max").unlink()
    (folder / "memory.max").mkdir()
    scrape = tree.scrape()
    assert scrape.value("raylet_up") == 1
    assert scrape.value("collector_success", collector="memory") == 0


def test_a_scope_that_two_pods_share_is_named_after_neither(tree):
    tree.cgroup(2, "/kubepods", 1000 * GIB, GIB)
    for pid in (100, 101):
        tree.cgroup(2, f"/kubepods/{pid}")
        pod = [f"HOSTNAME=pod-{pid}", "RAY_CLUSTER_NAMESPACE=research"]
        tree.raylet(pid, cgroup=f"0::/kubepods/{pid}", inner_pid=9, env=pod)
    assert tree.scrape().all("scope_info", scope="cgroup:/kubepods", ray_pod="", ray_namespace="")


def test_a_second_raylet_of_an_old_release_is_read_from_its_own_log(tree):
    root = tree.raylet(old=True, log="Raylet of id, aaaaaaaa started")
    write(root / "tmp/ray/session_100/logs/raylet.1.out", "Raylet of id, bbbbbbbb started")
    (root.parent / "fd").mkdir()
    (root.parent / "fd/1").symlink_to("/tmp/ray/session_100/logs/raylet.1.out")
    assert tree.scrape().one("raylet_up").labels["node_id"] == "bbbbbbbb"


@pytest.mark.parametrize(("last_words", "up"), [("received SIGTERM", None), ("", 0)])
def test_how_a_raylet_ended_is_not_changed_by_deleting_its_logs(tree, last_words, up):
    root = tree.raylet(log=last_words)
    tree.scrape()
    root.rename(tree.folder / "volume")
    tree.end(100)
    assert tree.scrape().get("raylet_up") == up
    shutil.rmtree(tree.folder / "volume")
    assert tree.scrape().get("raylet_up") == up


def test_a_slurm_jobs_exporter_says_nothing_of_another_job(tree):
    own, other = slurm_job(tree, 2), SLURM[2][1].replace("42", "43")
    tree.process(os.getpid(), "exporter", cgroup=f"0::{own}/step_1/task_0")
    assert {each.labels["scope"] for each in tree.scrape().all("scope_info")} == {
        "host",
        "slurm:42",
    }
    tree.cgroup(2, other, limit=8 * GIB, charged=GIB)
    tree.raylet(200, cgroup=f"0::{other}")
    tree.scrape()
    tree.kernel_kills(8)
    scrape = tree.scrape()
    assert scrape.one("memory_used_bytes").labels["scope"] == "slurm:42"
    assert scrape.one("raylet_up").labels["scope"] == "slurm:42"
    assert scrape.sum("events_total") == 0


def test_under_resource_isolation_the_scope_is_the_user_slice(tree):
    node = "/ray/ray-node_64"
    for path in ("/ray", node, f"{node}/system/leaf"):
        tree.cgroup(2, path)
    write(tree.cgroup(2, f"{node}/system") / "memory.stat", f"anon {9 * GIB}\nshmem {GIB}\n")
    user = tree.cgroup(2, f"{node}/user", charged=50 * GIB)
    write(user / "memory.stat", f"anon {20 * GIB}\nshmem {2 * GIB}\n")
    write(user / "memory.high", 60 * GIB)
    log = f"ThresholdMemoryMonitor initialized with usage threshold at {60 * GIB} bytes\n"
    tree.raylet(log=log, cgroup=f"0::{node}/system/leaf", size=GIB)
    scrape, scope = tree.scrape(), f"cgroup:{node}/user"
    assert scrape.value("memory_used_bytes", scope=scope) == 23 * GIB
    assert scrape.value("memory_kill_threshold_bytes", scope=scope) == 60 * GIB
    assert scrape.value("memory_kill_threshold_bytes", scope="host") > 1000 * GIB
    assert not scrape.all("group_memory_bytes", scope=scope, group="raylet")


@pytest.mark.parametrize(
    ("setting", "limit", "used", "total"),
    [("0", 64, 20, 64), ("1", 64, 22, 68), ("1", None, 103, 1496)],
)
def test_swap_counts_where_ray_counts_it(tree, setting, limit, used, total):
    with (tree.proc / "meminfo").open("a") as file:
        file.write(f"SwapTotal: {16 << 20} kB\nSwapFree: {13 << 20} kB\n")
    root = tree.raylet(env=[f"RAY_count_swap_in_memory_monitor={setting}"])
    files = tree.cgroup(2, "/", limit and limit * GIB, 32 * GIB, mount=root / "sys/fs/cgroup")
    write(files / "memory.swap.current", 2 * GIB)
    write(files / "memory.swap.max", 4 * GIB)
    scrape = tree.scrape()
    assert scrape.value("memory_used_bytes") == used * GIB
    assert scrape.value("memory_limit_bytes") // GIB == total
