"""Whatever bytes `/proc` and Ray's files hold, a sweep ends with a valid scrape."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.fixture_tree import GIB, FixtureTree

LOGS = "proc/100/root/tmp/ray/session_100/logs"
RAYS_FILES = {
    "raylet.out": b"Raylet of id, abcdef12 started\nMemoryMonitor initialized with usage threshold "
    b"at 9 bytes, total system memory bytes: 10\nCurrent usage: 0.1 / 0.2 GB\n- bytes restored: 5\n"
    b"Node memory usage above threshold, used: 12, threshold_bytes: 1, total bytes: 2\n",
    "raylet.err": b"/tmp is over 95% full, available space: 1 GB; capacity: 2 GB. Object "
    b"creation will fail if spilling is required.\n",
    "debug_state.txt": b"Node ID: 64\n- pinned objects size: 3\n- num bytes pending spill: 4\n",
    "python-core-worker-ab_101.log": b"Creating actor: 0123456789abcdef\n",
    "worker-ab-01000000-101.out": b":actor_name:Env\nstep:1 - prompt_length/clip_ratio:0.5\n",
}
TARGETS = [
    *(f"{LOGS}/{name}" for name in RAYS_FILES),
    *(f"proc/{pid}/{name}" for pid in (100, 101) for name in ("stat", "statm", "status", "cgroup")),
    *(f"proc/100/{name}" for name in ("cmdline", "environ", "mountinfo")),
    *(
        f"proc/100/root/sys/fs/cgroup/memory.{name}"
        for name in ("max", "current", "stat", "events")
    ),
    *("proc/meminfo", "proc/vmstat", "proc/stat"),
]


def sweep_with_damage(folder, target, at, length, replacement):
    tree = FixtureTree(folder)
    tree.cgroup(2, "/", 64 * GIB, GIB, mount=tree.raylet() / "sys/fs/cgroup")
    stat = tree.process(101, "ray::Env", size=GIB) / "stat"
    stat.write_text(stat.read_text().replace("S 1 ", "S 100 "))
    mount = "1 2 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
    (tree.proc / "100/mountinfo").write_text(mount)
    for name in RAYS_FILES:
        (folder / LOGS / name).write_bytes(b"")
    tree.scrape()
    for name, content in RAYS_FILES.items():
        (folder / LOGS / name).write_bytes(content)
    content = (folder / target).read_bytes()
    at %= len(content) + 1
    (folder / target).write_bytes(content[:at] + replacement + content[at + length :])
    running = tree.scrape()
    tree.restart_exporter()
    return running, tree.scrape()


@pytest.fixture(autouse=True, scope="module")
def unexpected_errors():
    errors = []
    handler = logging.Handler(logging.ERROR)
    handler.emit = errors.append
    logging.getLogger("ray_memory_exporter").addHandler(handler)
    yield errors
    logging.getLogger("ray_memory_exporter").removeHandler(handler)


def test_the_undamaged_tree_reaches_every_parser(tmp_path):
    running, _ = sweep_with_damage(tmp_path, TARGETS[0], 0, 0, b"")
    assert running.value("group_token_clip_ratio", group="Env", scope="container") == 0.5
    assert running.value("memory_kill_threshold_bytes") == 9
    assert running.value("events_total", event="disk_full_warning") == 1


pieces = st.one_of(st.binary(max_size=8), st.sampled_from([b"9" * 400, b"-", b"\n", b" ", b"."]))


@settings(max_examples=150)
@given(st.sampled_from(TARGETS), st.integers(0, 300), st.sampled_from([0, 1, 5, 999]), pieces)
def test_damage_never_fails_a_sweep(tmp_path_factory, unexpected_errors, target, at, length, piece):
    for scrape in sweep_with_damage(tmp_path_factory.mktemp("tree"), target, at, length, piece):
        assert scrape.all("build_info")
    assert not unexpected_errors
