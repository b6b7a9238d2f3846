"""The history on disk. A sample of each format version stays here, unchanged, for ever."""

import os
import random
import shutil
import signal
import sqlite3
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.clock import FakeClock
from harness.exporter import Exporter
from harness.sandbox import ROOT, wait_for
from ray_memory_exporter.forecast.outlook import EarlyWarning, Growth, stored_warnings
from ray_memory_exporter.history import store
from ray_memory_exporter.history.levels import Level, Subject, memory_of
from ray_memory_exporter.history.store import HistoryStore
from ray_memory_exporter.history.store_file import VERSION, StoreFile
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import Event, Identity, ProcessLabels
from ray_memory_exporter.notices.notice import Notice, stored_notices

MIB, HOST = 1 << 20, memory_of("host")
BOOT = 1_790_000_000.0
SAMPLES = Path(__file__).with_name("samples")
KILL = Event(BOOT + 5, "host", "ray_oom_kill", 1, "session", "node", "", (7,))


def worker(pid):
    return Identity(
        (pid, 1.5), ProcessLabels("host", "session", "actor", "Env", "n", str(pid), "a")
    )


WARNING = EarlyWarning("RayProcessMemoryLeak", Subject(HOST, worker(1)), BOOT, Growth(1, 2, 3), 4)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(store, "_DYING_SECONDS", 0)


class Life:
    """An exporter's history and its store, from a start to a kill."""

    def __init__(self, folder, name="node:20265", boot=BOOT):
        self.clock, self.boot = FakeClock(), boot
        self.store = HistoryStore(str(folder), *name.split(":"), self.clock)
        self.loaded = self.store.load(boot)
        self.history = History(self.loaded.past)
        self.store.follow(self.history.past)
        self.now = self.history.ends[-1] if self.history.ends else boot

    def record(self, sizes, seconds=1, events=(), warnings=()):
        self.now += seconds
        processes = {worker(pid): size for pid, size in sizes.items()}
        groups = {worker(1).group: sum(sizes.values())}
        level = Level(HOST, sum(sizes.values()), groups=groups, processes=processes)
        self.history.record(self.now, [level], events)
        snapshot = SimpleNamespace(boot_time=self.boot, new_events=events)
        self.store.note(snapshot, [each._asdict() for each in warnings])

    def leak(self, readings=40):
        for second in range(readings):
            self.record({1: second * MIB}, events=[KILL] * (second == 5), warnings=[WARNING])
            if second % 10 == 9:
                self.store.save()
        return self

    def kill(self):
        self.store._close()

    @property
    def problems(self):
        return [(spot.reason, spot.cause) for spot in self.store.blind_spots()]


def last_size(past, pid=1):
    return past.points(Subject(HOST, worker(pid)))[-1].peak


def test_every_format_version_has_a_sample_that_opens_whole(tmp_path):
    for version in range(1, VERSION + 1):
        shutil.copy(
            SAMPLES / f"version-{version}.sqlite", tmp_path / f"history-a_{version}-1.sqlite"
        )
        past, warnings, *_ = Life(tmp_path, f"a:{version}").loaded
        assert (last_size(past), past.events, stored_warnings(warnings)) == (
            39 * MIB,
            [KILL],
            [WARNING],
        )
        assert len(past.series) == 3


def test_what_was_said_comes_back_also_after_a_reboot(tmp_path):
    life, said = Life(tmp_path), [Notice(BOOT, "capture", "It keeps objects.", ("env.py:7",))]
    unknown = {"kind": "of a later release"}
    life.store.follow(life.history.past, lambda: [*(each.to_json() for each in said), unknown])
    life.leak(20)
    said.append(Notice(BOOT + 20, "guard_restart", "Restarted.", scope="host", pid=1))
    life.leak(20).kill()
    assert stored_notices(Life(tmp_path, boot=BOOT + 900).store.earlier_notices) == said


@pytest.mark.parametrize("seed", range(4))
def test_floors_and_peaks_come_back_through_thinning_churn_and_restarts(tmp_path, seed):
    rng, life, truth, alive = random.Random(seed), Life(tmp_path), {}, {1, 2}
    for step in range(1500):
        if rng.random() < 0.1:
            alive = {1, *rng.sample(sorted(alive), len(alive) // 2), step + 3}
        sizes = {pid: rng.randrange(1000) * MIB for pid in alive if pid == 1 or rng.random() < 0.9}
        life.record(sizes, rng.choice([0.3, 1, 15]))
        truth[life.now] = sizes
        if step % 7 == 0:
            life.store.save()
        if step % 490 == 0:
            life.kill()
            before, life = life.history.past(), Life(tmp_path)
            past = life.loaded.past
            assert list(past.starts) == sorted(past.starts)
            for subject in before.series:
                old, new = before.points(subject), past.points(subject)
                assert max(p.peak for p in new) == max(p.peak for p in old)
                assert min(p.floor for p in new) == min(p.floor for p in old)
            for time, floor, peak in past.points(Subject(HOST, worker(1))):
                assert floor <= truth[time][1] <= peak
    assert life.problems == []


def test_a_save_writes_only_what_is_new_and_the_file_stays_bounded(tmp_path):
    rng, life, sizes = random.Random(1), Life(tmp_path), []
    for step in range(1500):
        life.record({pid + step // 3: rng.randrange(1 << 18) << 12 for pid in range(30)}, 150)
        if step % 2:
            life.store.save()
            sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert max(sizes[375:]) < 1.2 * max(sizes[:375]) < 400_000
    assert life.history.ends[-1] - life.history.starts[0] > 48 * 3600


def test_after_a_reboot_no_process_or_warning_comes_back(tmp_path):
    Life(tmp_path).leak().kill()
    past, warnings, *_ = Life(tmp_path, boot=BOOT + 100).loaded
    assert {subject.holder for subject in past.series} == {None, worker(1).group}
    assert (warnings, past.events) == ((), [KILL])


def test_exporters_share_a_folder_and_each_finds_its_own(tmp_path):
    names = ["a:20265", "a:0", "a:0", "b:20265"]
    lives = [Life(tmp_path, name).leak(10 * (n + 1)) for n, name in enumerate(names)]
    assert len(list(tmp_path.glob("*.sqlite"))) == 4
    for n, name in enumerate(names):
        lives[n].kill()
        lives[n] = Life(tmp_path, name)
        assert last_size(lives[n].loaded.past) == (10 * n + 9) * MIB


def test_on_another_port_it_reads_on_from_its_hosts_last_exporter(tmp_path):
    Life(tmp_path, "a:1").leak().kill()
    assert last_size(Life(tmp_path, "a:2").loaded.past) == 39 * MIB
    assert not Life(tmp_path, "a-b:2").loaded.past.ends


def test_a_newer_format_is_left_as_it_is_however_old(tmp_path):
    path = tmp_path / "history-node_20265-1.sqlite"
    sqlite3.connect(path).executescript("CREATE TABLE other (x); PRAGMA user_version = 2").close()
    os.utime(path, (0, 0))
    content = path.read_bytes()
    Life(tmp_path).leak().kill()
    assert last_size(Life(tmp_path).loaded.past) == 39 * MIB
    assert path.read_bytes() == content


def test_what_other_exporters_left_is_removed_oldest_first(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_ABANDONED_BYTES", 250)
    now = tmp_path.stat().st_mtime
    hours = {"history-live-1": 0, "history-a-1": 1, "history-b-1": 2, "history-c-1": 3, "mine": 99}
    for name, age in hours.items():
        (path := tmp_path / f"{name}.sqlite").write_bytes(bytes(100))
        os.utime(path, (0, now - age * 3600))
    Life(tmp_path)
    left = {path.stem for path in tmp_path.glob("*.sqlite")}
    assert left == {*hours, "history-node_20265-1"} - {"history-c-1"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"not a database" * 100,
        lambda content: content[: len(content) // 2],
        lambda content: content[:-900] + bytes(900),
        lambda content: content[:100] + bytes(len(content)),
    ],
)
@pytest.mark.parametrize("while_running", [False, True])
def test_a_damaged_file_is_begun_again_and_says_so(tmp_path, damage, while_running):
    life = Life(tmp_path).leak()
    (path,) = tmp_path.glob("*.sqlite")
    if not while_running:
        life.kill()
    path.write_bytes(damage(path.read_bytes()))
    os.utime(path, (0, 1))
    life = (life if while_running else Life(tmp_path)).leak(20)
    assert [reason for reason, _ in life.problems] == ["history_damaged"]
    assert (tmp_path / f"history-damaged-{path.name}").exists()
    life.clock.advance(3601)
    assert life.problems == []
    life.kill()
    assert last_size(Life(tmp_path).loaded.past) == 19 * MIB


def test_a_folder_that_is_removed_comes_back(tmp_path):
    life = Life(tmp_path / "a").leak()
    shutil.rmtree(tmp_path / "a")
    life.leak(10).kill()
    assert Life(tmp_path / "a").loaded.past.ends == life.history.ends


def fill_a_disk(disk):
    life = Life(disk / "history").leak()
    assert "Read-only file system" in life.problems[0][1]
    os.system(f"mount -o remount,rw {disk}; cat /dev/zero > {disk}/spilled")
    assert "full" in life.leak().problems[0][1], life.problems
    (disk / "spilled").unlink()
    assert life.leak(10).problems == []


def test_a_full_or_read_only_disk_costs_only_the_saves_until_it_is_mended(sandbox):
    sandbox.run("sh", "-c", "mkdir disk && mount -t tmpfs -o size=128k,ro tmpfs disk")
    code = f"from tests.history.test_store import *; fill_a_disk(Path('{sandbox.dir}/disk'))"
    sandbox.run(sys.executable, "-c", code, cwd=ROOT)  # where the mount can be seen


def assert_both_survive(folder, earlier, later):
    """The first life leaked for 40 s. The second began without that, and leaked for 20."""
    later.kill()
    past = Life(folder).loaded.past
    sizes = [point.peak // MIB for point in past.points(Subject(HOST, worker(1)))]
    assert (past.starts[0], past.ends[-1]) == (earlier.history.starts[0], later.now)
    assert (max(sizes), sizes[-1], list(past.ends)) == (39, 19, sorted(past.ends))
    assert KILL in past.events


@pytest.mark.parametrize("fault", ["unreadable", "hung", "locked", "locked, then failing"])
def test_a_fault_at_the_start_costs_neither_the_history_before_nor_that_since(
    tmp_path, monkeypatch, fault
):
    earlier, mended, read = Life(tmp_path).leak(), threading.Event(), StoreFile.read

    def faulty(file):
        if fault == "hung":
            mended.wait(60)
        if fault == "unreadable" and not mended.is_set():
            raise OSError("disk I/O error")
        return read(file)

    if "locked" not in fault:
        earlier.kill()
    with monkeypatch.context() as patch:
        patch.setattr(StoreFile, "read", faulty)
        patch.setattr(store, "LOAD_SECONDS", 0.05 if fault == "hung" else 60)
        later = Life(tmp_path)
        assert not later.loaded.past.ends
        later.now = earlier.now + 100
        earlier.kill()
        mended.set()
        later.store.save()
    if "failing" in fault:
        later.kill()  # It opens a file again, and now the first is free.
    assert_both_survive(tmp_path, earlier, later.leak(20))


def start_read_only(disk):
    earlier = Life(disk).leak()
    earlier.kill()
    os.system(f"mount -o remount,ro {disk}")
    later = Life(disk)
    assert (last_size(later.loaded.past), stored_warnings(later.loaded.warnings)) == (
        39 * MIB,
        [WARNING],
    )
    assert [reason for reason, _ in later.leak(10).problems] == ["history_not_saved"]
    os.system(f"mount -o remount,rw {disk}")
    assert_both_survive(disk, earlier, later.leak(20))


def test_a_folder_that_is_read_only_at_the_start_is_read_and_later_added_to(sandbox):
    sandbox.run("sh", "-c", "mkdir disk && mount -t tmpfs tmpfs disk")
    code = f"from tests.history.test_store import *; start_read_only(Path('{sandbox.dir}/disk'))"
    sandbox.run(sys.executable, "-c", code, cwd=ROOT)


def test_a_hung_disk_delays_neither_the_start_nor_a_sweep(tmp_path, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(StoreFile, "read", lambda _: answers.wait(60) and store.Saved())
    monkeypatch.setattr(store, "LOAD_SECONDS", 0.05)
    life = Life(tmp_path)
    life.record({1: MIB})
    assert "does not answer" in life.problems[0][1]
    answers.set()
    wait_for(lambda: not life.problems, "its recovery")


def test_the_exporter_has_its_history_after_a_stop_and_names_a_folder_that_fails(sandbox):
    def start(*flags):
        exporter = Exporter(sandbox, *flags)
        return exporter, exporter.scrape()

    exporter, _ = start()
    first = exporter.report()["time"]
    exporter.process.kill(signal.SIGTERM)
    exporter.process.wait()
    (path,) = (sandbox.dir / ".local/state/ray-memory-exporter/history").glob("*.sqlite")
    assert StoreFile(str(path), 5).read().past.starts[0] <= first

    (sandbox.dir / "file").touch()
    exporter, scrape = start(f"--incidents.directory={sandbox.dir}/file")
    assert scrape.value("blind_spot_info", collector="history", reason="history_not_saved") == 1
    assert "history_not_saved" in str(exporter.report()["blind_spots"])
    assert "file/.history (Not a directory)" in exporter.process.output
