"""A job that saves to a made-up disk, under the real bursts, attribution, history and forecast."""

import random

import pytest

from ray_memory_exporter.attribution.writes import Writers
from ray_memory_exporter.collect.bursts import MAX_DISKS, Bursts, Space, Writes
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.readings import OUTPUT, Disk
from ray_memory_exporter.model.snapshot import Call, Identity, ProcessLabels, Snapshot
from ray_memory_exporter.notices.leaks import warning_notice
from ray_memory_exporter.notices.levels import level_conditions
from ray_memory_exporter.notices.thresholds import LevelThresholds

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
SAVE = 10 * GIB
CHECKPOINTS, OTHER = 1, 2
TRAINER = Identity((7, 1.0), ProcessLabels("host", "s", "actor", "Trainer", "n", "7", "a"))


class Node:
    """It is swept every 15 s, and looked at each second while a burst goes on."""

    def __init__(self, room, capacity=TIB, method="save", is_rays=False, churn=0):
        self.capacity, self.used = capacity, {CHECKPOINTS: capacity - int(room), OTHER: 0}
        self.method, self.is_rays, self.churn = method, is_rays, churn
        self.now, self.written, self.in_files, self.calls, self.files = 0, 0, 0, [], []
        self.bursts, self.writers, self.history = Bursts(), Writers(), History()
        self.forecaster = Forecaster(self.history, ForecastSettings())
        self.told, self.failed, self.noise = [], [], random.Random(1)
        self.wait(60)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.used[CHECKPOINTS] += self.noise.randint(-self.churn, self.churn)
            is_busy = any(each.is_being_written for each in self.bursts.targets.values())
            if is_busy or self.now % 15 == 0:
                self.look()
            if self.now % 15 == 0:
                self.sweep()
        return self

    def look(self):
        spaces = {
            device: Space(used, self.capacity - used, not self.churn, used >= self.capacity)
            for device, used in self.used.items()
        }
        wrote = Writes({TRAINER.key: self.written}, {CHECKPOINTS: self.in_files})
        self.failed += self.bursts.update(self.now, spaces, {"Trainer": wrote})
        self.written = self.in_files = 0

    def sweep(self):
        paths = (("/tmp/ray", "spill"),) * self.is_rays + (("/runs", OUTPUT),)
        sizes = self.capacity, 0.95 if self.is_rays else 1.0, paths
        disks = [
            Disk(f"disk{device}", self.capacity - self.used[device], *sizes, each.take_bursts())
            for device, each in self.bursts.targets.items()
        ]
        calls, self.calls = self.calls, []
        self.snapshot = Snapshot(
            *(self.now, "gpu-7", [], [], [], [], [], [], disks, [], [], 0, 0, [], []),
            memory_by_process={TRAINER: GIB},
            writes=self.writers.update(disks, [TRAINER], calls),
            writers=dict(self.writers.largest),
        )
        self.levels = levels(self.snapshot)
        self.history.record(self.now, self.levels)
        self.outlook = self.forecaster.update(self.now, self.levels)
        self.told += [warning_notice(w, self.snapshot, self.outlook) for w in self.outlook.warnings]

    def write(self, size=SAVE, seconds=0, to=CHECKPOINTS):
        """With no `seconds`, its file is never seen open. With no `to`, it goes to a socket."""
        began = self.now + 0.1
        for _ in range(max(1, seconds)):
            part = min(size // max(1, seconds), self.capacity - self.used.get(to, 0))
            self.written += part
            self.in_files += part * bool(seconds)
            if to:
                self.used[to] += part
            self.wait(min(1, seconds))
        if self.method:
            self.calls.append(Call(TRAINER, self.method, began, self.now + 0.2, None))
        return self

    def save(self, times=1, keep=1000, seconds=0, delay=0, period=300, delete_first=False):
        for _ in range(times):
            self.used[CHECKPOINTS] -= SAVE * (delete_first and len(self.files) >= keep)
            self.write(seconds=seconds).files.append(SAVE)
            self.wait(delay)
            self.used[CHECKPOINTS] -= SAVE * (not delete_first and len(self.files) > keep)
            self.wait(period + self.noise.randrange(15))
        return self

    def other_user_takes(self, size):
        self.used[CHECKPOINTS] += int(size)
        return self.wait(120)

    @property
    def warning(self):
        return self.told[-1].text if self.outlook.warnings else None


@pytest.mark.parametrize("method", ["save_checkpoint", "train", ""])
@pytest.mark.parametrize("seconds", [0, 20])
@pytest.mark.parametrize("capacity", [64 * GIB, 4096 * TIB])
def test_it_is_warned_of_before_the_save_that_does_not_fit(method, seconds, capacity):
    node = Node(3.5 * SAVE, capacity, method).save(2, seconds=seconds)
    assert not node.told
    node.save(seconds=seconds)
    name = "Trainer.save_checkpoint" if method == "save_checkpoint" else "Trainer"
    assert node.warning == (
        f"Disk disk1 (/runs) on gpu-7 is short of room. {name} (pid 7) adds 10.0 GiB."
        " The next call will not fit: it is 5.00 GiB short."
    )
    assert {notice.kind for notice in node.told} == {"RayDiskRunningOut"}
    assert "spill" not in str(node.told)


@pytest.mark.parametrize("capacity", [TIB, 4096 * TIB])
def test_a_long_run_of_kept_saves_is_warned_of_well_ahead(capacity):
    node = Node(30.5 * SAVE, capacity).save(22)
    assert "It will be full in" in node.warning
    assert "Trainer.save (pid 7) writes 10.0 GiB to it at a time." in node.told[-1].details
    assert node.told[-1].seconds_left == pytest.approx(8 * 307, rel=0.3)
    assert "spill" not in str(node.told)


@pytest.mark.parametrize("method", ["save", ""])
@pytest.mark.parametrize(
    "how", [{}, {"seconds": 20}, {"seconds": 3, "delay": 4}, {"period": 2}, {"period": 40}]
)
def test_a_rotation_that_fits_is_healthy(method, how):
    node = Node(3.3 * SAVE, 64 * GIB, method).save(30, keep=2, **how)
    assert node.snapshot.writers["disk1"].process == TRAINER
    assert not node.told


def test_a_rotation_that_deletes_late_is_learnt():
    node = Node(3.3 * SAVE).save(4, keep=2, delay=60)
    node.told.clear()
    assert not node.save(10, keep=2, delay=60).told


def test_a_rotation_that_deletes_first_needs_no_room():
    node = Node(2.3 * SAVE).save(8, keep=2, delete_first=True)
    node.told.clear()
    assert not node.save(10, keep=2, delete_first=True).told


def test_a_rotation_stops_fitting_when_others_take_its_room_and_fits_when_they_free_it():
    node = Node(5 * SAVE).save(20, keep=2).other_user_takes(2.5 * SAVE)
    assert "The next call will not fit: it is 5.00 GiB short." in node.warning
    assert not node.other_user_takes(-2.5 * SAVE).warning


def test_a_huge_busy_filesystem_at_96_percent_with_room_for_a_thousand_is_silent():
    node = Node(1000 * SAVE, 25_000 * SAVE, churn=GIB).save(40, seconds=20)
    assert (list(node.bursts.targets), node.told) == ([CHECKPOINTS], [])
    assert level_conditions(node.snapshot, node.levels, node.outlook, LevelThresholds()) == {}


def test_on_rays_own_disk_a_save_may_pass_rays_threshold():
    node = Node(2.2 * SAVE, 100 * GIB, is_rays=True).save(6, keep=1)
    assert not node.told
    assert "it is 2.00 GiB short" in node.other_user_takes(0.4 * SAVE).warning


@pytest.mark.parametrize("method", ["__init__", "download_checkpoint", ""])
def test_one_download_is_not_expected_again(method):
    node = Node(15 * SAVE, method=method).write(10 * SAVE, seconds=50).wait(600)
    node.method = ""
    assert not node.save(8, keep=2).told


def test_one_save_is_enough_where_its_call_is_named_so():
    assert "will not fit" in Node(1.5 * SAVE).save().warning


def test_uploads_and_other_users_writes_find_no_disk():
    node = Node(TIB / 2)
    for _ in range(5):
        node.write(to=None).wait(60).other_user_takes(SAVE)
    assert not node.bursts.targets


def test_a_write_that_fills_the_disk_is_told_once_and_anothers_is_not():
    assert Node(1.5 * SAVE).save(3).failed == [TRAINER.key]
    assert Node(1.5 * SAVE).save().other_user_takes(SAVE / 2).failed == []


@pytest.mark.parametrize("earlier_saves", [0, 2])
def test_a_failed_write_is_placed_after_its_file_was_deleted(earlier_saves):
    node = Node((earlier_saves + 0.5) * SAVE).save(earlier_saves).write()
    node.used[CHECKPOINTS] -= SAVE // 2
    node.look()
    assert node.bursts.find_full(node.now) == CHECKPOINTS


def test_no_disk_is_blamed_for_a_failure_while_all_have_room():
    node = Node(5 * SAVE).save(2)
    assert node.bursts.find_full(node.now) is None


def test_the_disks_that_are_watched_are_bounded():
    node = Node(TIB)
    node.used |= dict.fromkeys(range(10, 30), 0)
    for device in range(10, 30):
        node.wait(30).write(to=device)
    assert sorted(node.wait(30).bursts.targets) == list(range(30 - MAX_DISKS, 30))


def test_one_endless_burst_remembers_only_some_of_its_writers_and_all_that_they_wrote():
    bursts = Bursts()
    for second in range(1000):
        writes = {f"Writer{second}": Writes({(second, 0.0): GIB})}
        bursts.update(second, {CHECKPOINTS: Space(second * GIB, TIB)}, writes)
    disk = bursts.targets[CHECKPOINTS]
    assert [each.rise for each in disk.take_bursts()] == [999 * GIB]
    assert len(disk.tally.by_writer) == len(bursts._last_target) == 256
