"""The psutil source beside real Ray on Linux, and the Windows source on a stand-in kernel."""

import ctypes
import os
import struct
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from harness.cluster import Cluster
from harness.exporter import MIB, Exporter, Scrape
from harness.synthetic import OVERFLOW, append
from ray_memory_exporter.attribution.assembler import Assembler
from ray_memory_exporter.collect.node import ONCE, Node
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.sources import files, portable
from ray_memory_exporter.sources.portable import Portable
from ray_memory_exporter.sources.system import mount_of
from ray_memory_exporter.sources.windows import Windows
from ray_memory_exporter.views import metrics

GIB = 1 << 30
THROUGH_PSUTIL = """
from ray_memory_exporter import cli, monitor
from ray_memory_exporter.sources.portable import Portable
monitor.local_system = lambda settings: Portable()
raise SystemExit(cli.main())
"""


@pytest.mark.ray
@pytest.mark.slow
def test_psutil_sees_the_actors_that_proc_does(sandbox):
    through_proc = Exporter(sandbox)
    through_psutil = Exporter(sandbox, command=(sys.executable, "-c", THROUGH_PSUTIL))
    cluster = Cluster(sandbox, env={"RAY_memory_usage_threshold": "0.99"})
    env, learner = cluster.actor("env", "Env"), cluster.actor("learner", "Learner")
    cluster.in_actor("env", f"held.append(b'x' * 64 * MIB); os.write(2, {OVERFLOW!r})")
    cluster.in_actor("learner", "held.append(ray.put(b'x' * 32 * MIB))")

    def has_it_all(scrape):
        return (
            len(scrape.all("process_info", role="actor")) == 2
            and scrape.get("process_token_overflows_total", pid=env["pid"]) == 1
            and scrape.sum("process_object_store_bytes", pid=learner["pid"]) >= 32 * MIB
        )

    found = through_psutil.until(has_it_all, "both actors through psutil")
    expected = through_proc.until(has_it_all, "both actors through /proc")
    assert found.one("process_info", **env).labels["group"] == "Env"
    for role in ("actor", "driver"):
        for name, tolerance in (("memory_bytes", 4 * MIB), ("start_timestamp_seconds", 1)):
            samples = expected.all(f"process_{name}", role=role)
            assert len(found.all(f"process_{name}", role=role)) == len(samples) > 0
            for sample in samples:
                value = found.value(f"process_{name}", **sample.labels)
                assert value == pytest.approx(sample.value, abs=tolerance)
    for name in ("memory_kill_threshold_bytes", "object_store_capacity_bytes", "raylet_up"):
        assert found.all(name) == expected.all(name) != []
    assert found.sum("disk_capacity_bytes") == expected.sum("disk_capacity_bytes") > 0
    assert found.blind_spots == expected.blind_spots


@pytest.mark.parametrize(("step", "counted"), [(3600, 3600), (-3600, 0)])
def test_uptime_counts_a_sleep_and_never_goes_back(monkeypatch, step, counted):
    clock = SimpleNamespace(time=lambda: 2e9, monotonic=lambda: 50.0)
    monkeypatch.setattr(portable, "time", clock)
    system = Portable()
    before = system.uptime()
    clock.time = lambda: 2e9 + step
    assert system.uptime() - before == pytest.approx(counted)


class StandInWindows:
    """Two system calls, with the fields at their offsets on 64-bit Windows, and psutil.Process."""

    def __init__(self):
        self.processes = {}
        self.charge, self.limit, self.status = 30 * GIB, 32 * GIB, 0
        self.ntdll = SimpleNamespace(NtQuerySystemInformation=self._list_processes)
        self.psapi = SimpleNamespace(GetPerformanceInfo=self._performance)
        self.add(0, 0, "")
        self.add(4, 0, "System", command=None)

    def add(self, pid, parent, name, command=(), private=MIB, commit=2 * MIB, **more):
        fields = {"created": time.time() - 30, "threads": 1, "environment": {}, "user": "me"}
        fields |= {"ports": [], "name": name, "command": command, "private": private}
        self.processes[pid] = SimpleNamespace(parent=parent, commit=commit, **fields | more)

    def _list_processes(self, kind, buffer, size, needed):
        assert kind == 5
        needed.contents.value = 512 * len(self.processes)
        if self.status or size < needed.contents.value:
            return ctypes.c_int32(self.status or 0xC0000004).value
        for number, (pid, each) in enumerate(self.processes.items(), 1):
            at, name = 512 * (number - 1), each.name.encode("utf-16-le")
            address = ctypes.addressof(buffer) + at + 256 if name else 0
            following = 512 if number < len(self.processes) else 0
            struct.pack_into("<IIq", buffer, at, following, each.threads, each.private)
            struct.pack_into("<q", buffer, at + 0x20, int((each.created + 11644473600) * 1e7))
            struct.pack_into("<H6xQ8xQQ", buffer, at + 0x38, len(name), address, pid, each.parent)
            struct.pack_into("<Q", buffer, at + 0x90, each.private + GIB)  # with shared pages
            struct.pack_into("<Q", buffer, at + 0xB8, each.commit)
            struct.pack_into("256s", buffer, at + 256, name)
        return 0

    def _performance(self, pointer, size):
        figures = struct.pack("<8xQQ56xQ16x", self.charge // 4096, self.limit // 4096, 4096)
        assert size == len(figures)
        ctypes.memmove(pointer, figures, size)
        return 1

    def open(self, pid=None):
        if pid is None:
            return SimpleNamespace(username=lambda: "me")
        if (each := self.processes.get(pid)) is None:
            raise psutil.NoSuchProcess(pid)
        if each.command is None:
            raise OSError(22, "Element not found")
        addresses = [SimpleNamespace(ip="0.0.0.0", port=port) for port in each.ports]
        sockets = [SimpleNamespace(status="LISTEN", laddr=address) for address in addresses]
        return SimpleNamespace(
            cmdline=lambda: list(each.command),
            environ=lambda: {name.upper(): value for name, value in each.environment.items()},
            username=lambda: each.user,
            net_connections=lambda kind: sockets,
        )


@pytest.fixture
def windows(monkeypatch):
    stand_in = StandInWindows()
    monkeypatch.setattr(portable, "psutil", SimpleNamespace(**vars(psutil)))
    monkeypatch.setattr(portable.psutil, "Process", stand_in.open)
    monkeypatch.setattr("ray_memory_exporter.sources.windows.psutil", portable.psutil)
    monkeypatch.setattr(files, "_HAS_DIR_FD", False)
    return stand_in


class RayOnWindows:
    """A driver, a raylet and an actor from a virtual environment, none of them with a title."""

    DRIVER, RAYLET, LAUNCHER, ACTOR = 104, 108, 120, 124
    ACTOR_ID = "ab" * 12 + "01000000"
    VENV = r"C:\Users\Zoë Q\venv"

    def __init__(self, windows, folder):
        self.logs = folder / "logs"
        (self.logs / "events").mkdir(parents=True)
        python, ray = rf"{self.VENV}\Scripts\python.exe", rf"{self.VENV}\Lib\site-packages\ray"
        node, driver, worker = "cd" * 28, "01000000" + "ff" * 24, "ef" * 28
        flags = f"--session_dir={folder}", f"--node_id={node}", f"--object_store_memory={4 * GIB}"
        raylet = rf"{ray}\core\src\ray\raylet\raylet.exe", *flags
        settings = {"RAY_local_fs_capacity_threshold": "0.8"}
        windows.add(self.DRIVER, 4, "python.exe", (python, r"D:\jobs\train.py"))
        windows.add(self.RAYLET, self.DRIVER, "raylet.exe", raylet, environment=settings)
        windows.add(112, self.RAYLET, "python.exe", (python, "-u", rf"{ray}\dashboard\agent.py"))
        command = python, rf"{ray}\_private\workers\default_worker.py"
        windows.add(self.LAUNCHER, self.RAYLET, "python.exe", command)
        windows.add(self.ACTOR, self.LAUNCHER, "python.exe", command, private=GIB, commit=20 * GIB)

        joined = f"Initializing worker at address: 127.0.0.1:1 node_id={node}\n"
        output = f"worker-{worker}-01000000-{self.ACTOR}"
        self.actors_log = self.logs / f"{output}.err"
        for name, text in {
            "debug_state.txt": (
                f"Node ID: {node}\n- pinned objects size: 1000\n- num bytes pending spill: 0\n"
            ),
            "raylet.out": "",
            "raylet.err": "",
            "events/event_RAYLET.log": "",
            f"python-core-driver-{driver}_{self.DRIVER}.log": joined,
            f"python-core-worker-{worker}_{self.ACTOR}.log": (
                f"{joined}Creating actor actor_id={self.ACTOR_ID}\n"
            ),
            f"{output}.out": ":actor_name:RolloutWorker\n",
            f"{output}.err": ":actor_name:RolloutWorker\n",
        }.items():
            (self.logs / name).write_text(text, newline="\r\n")
        collectors = Settings().collectors - {"gpu", "owned_objects"}
        self._node = Node(Settings(collectors=collectors), Windows(windows))
        self._assembler = Assembler(0, COUNTED_EVENTS)

    def scrape(self):
        return Scrape(metrics.render(self._assembler.assemble(self._node.sweep(ONCE))))


@pytest.fixture
def ray(windows, tmp_path):
    return RayOnWindows(windows, tmp_path)


def test_commit_is_a_scope_that_names_who_holds_it(ray):
    scrape = ray.scrape()
    assert scrape.value("memory_used_bytes", scope="commit") == 30 * GIB
    assert scrape.value("memory_limit_bytes", scope="commit") == 32 * GIB
    assert scrape.value("memory_kill_threshold_bytes", scope="commit") == int(0.95 * 32 * GIB)
    actor = {"role": "actor", "group": "RolloutWorker", "pid": ray.ACTOR, "actor_id": ray.ACTOR_ID}
    for scope, size in (("commit", 20 * GIB), ("host", GIB)):
        found = scrape.value("process_memory_bytes", scope=scope, **actor)
        assert found == pytest.approx(size, abs=2 * MIB)
    assert scrape.sum("group_memory_bytes", scope="commit") == 30 * GIB
    assert not scrape.blind_spots


def test_commit_has_every_memory_metric_that_alerts_and_dashboards_read(ray):
    scrape = ray.scrape()
    host, commit = (
        {s.name for s in scrape.samples if s.labels.get("scope") == scope}
        for scope in ("host", "commit")
    )
    # The rest are about the node, and would count twice.
    of_node = ("raylet", "object_store", "spill", "token_overflow")
    assert commit == {name for name in host if not any(word in name for word in of_node)}


def test_the_whole_object_store_is_committed_from_the_start(ray):
    scrape = ray.scrape()
    assert scrape.value("group_memory_bytes", scope="commit", role="object_store") == 4 * GIB
    assert scrape.value("group_memory_bytes", scope="host", role="object_store") == 1000


def test_a_launcher_is_part_of_its_worker(ray):
    scrape = ray.scrape()
    assert scrape.value("process_children_memory_bytes", scope="host", pid=ray.ACTOR) == MIB
    assert not scrape.all("group_processes", role="task")


def test_programs_and_settings_are_found_despite_backslashes_and_capitals(ray):
    scrape = ray.scrape()
    groups = {(s.labels["role"], s.labels["group"]) for s in scrape.all("group_processes")}
    assert {("driver", "train.py"), ("system", "raylet"), ("system", "dashboard_agent")} <= groups
    assert scrape.value("disk_threshold_ratio") == 0.8


def test_log_lines_count_once_in_two_scopes(ray):
    ray.scrape()
    append(ray.actors_log, OVERFLOW.replace(b"\n", b"\r\n"))
    scrape = ray.scrape()
    assert scrape.value("process_token_overflows_total", pid=ray.ACTOR) == 1
    assert scrape.sum("events_total", event="token_overflow") == 1


@pytest.mark.parametrize("fate", ["held open by a handle", "its pid reused"])
def test_an_ended_actor_has_no_series(ray, windows, fate):
    assert ray.scrape().all("process_memory_bytes", role="actor")
    if fate == "its pid reused":
        windows.add(ray.ACTOR, ray.LAUNCHER, "python.exe", created=time.time() + 1)
    else:
        windows.processes[ray.ACTOR].threads = 0
    assert not ray.scrape().all("process_memory_bytes", role="actor")


def test_a_failed_process_list_is_reported_and_commit_still_is(ray, windows):
    windows.status = 0xC000009A
    scrape = ray.scrape()
    assert scrape.value("collector_success", collector="processes") == 0
    assert scrape.value("memory_used_bytes", scope="commit") == 30 * GIB


def test_the_process_table_grows_to_fit(windows):
    for pid in range(8, 8000, 4):
        windows.add(pid, 4, "模型.exe")
    processes = Windows(windows).processes()
    assert processes.keys() == set(range(4, 8000, 4))
    assert processes[7996].name == "模型.exe"


def test_a_port_is_found_behind_a_launcher_and_has_its_owner(windows):
    windows.add(8, 4, "python.exe")
    windows.add(12, 8, "python.exe", ports=[8080])
    windows.add(16, 4, "python.exe", ports=[9090], user="someone else")
    system = Windows(windows)
    system.processes()
    assert system.listener(8080, [8], "") == ("127.0.0.1", 0, True)
    assert system.listener(9090, [8], "") is None
    assert system.listener(9090, [16], "").uid not in (0, os.geteuid())


@pytest.mark.parametrize("path", [r"D:\ray\spill", "d:/ray", "D:\\"])
def test_a_disk_is_named_by_its_drive(windows, path):
    assert mount_of(path, Windows(windows).mounts(None)).source == "D:"
