"""This process stands for a worker, and its folder for a network mount whose room is made up."""

import os
import threading
from collections import deque
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from harness.clock import FakeClock
from harness.sandbox import wait_for
from ray_memory_exporter.collect.outputs import Outputs
from ray_memory_exporter.model.readings import Process, Worker
from ray_memory_exporter.sources import disk
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.sources.system import Mount, mount_of

MIB = 1 << 20
SELF = Process((os.getpid(), 1.0), 0, "python", 0, os.getpid())


class Node:
    def __init__(self, folder, monkeypatch):
        system, self.clock = Procfs(), FakeClock()
        mount_id = mount_of(str(folder), system.mounts(None)).mount_id
        mounts = [Mount(str(folder), "nas:/runs", "nfs4", mount_id=mount_id)]
        self.raylet = Mock(process=SELF, ended_at=None, placement=SimpleNamespace(mounts=mounts))
        self.outputs = Outputs(system, "/proc", deque(), self.clock)
        self.answers, self.asked, self.counts = threading.Event(), 0, Mock(wraps=disk.bytes_written)
        self.answers.set()
        monkeypatch.setattr(os, "statvfs", self.statvfs)
        monkeypatch.setattr(disk, "bytes_written", self.counts)
        self.free = 500_000
        self.sweep()

    def statvfs(self, _):
        self.asked += 1
        self.answers.wait()
        return os.statvfs_result((4096, 4096, 10**6, self.free, self.free, 0, 0, 0, 0, 255))

    def sweep(self):
        self.clock.advance(15)
        workers = {SELF.key: Worker("w", "actor", SELF.pid, SELF.key, "Trainer")}
        self.outputs.start([self.raylet], {SELF.pid: SELF}, workers, 0.0)
        wait_for(lambda: not self.outputs.probes[0].busy, "the look", interval=0.01)
        return [each for _, each in self.outputs.disks()]

    @property
    def problems(self):
        return [each.reason for each in self.outputs.problems() if each]


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = Node(tmp_path, monkeypatch)
    yield node
    node.answers.set()


def test_on_a_quiet_node_no_process_is_read_and_nothing_runs_between_sweeps(node):
    node.counts.reset_mock()
    assert node.sweep() == node.sweep() == []
    asked = node.asked
    node.clock.advance(1)
    node.outputs.tick()
    assert (node.counts.call_count, node.outputs.probes[0].busy, node.asked) == (0, False, asked)


def test_a_hung_mount_that_the_job_does_not_use_is_asked_once_and_is_no_problem(node):
    node.answers.clear()
    asked = node.asked
    assert node.sweep() == node.sweep() == node.sweep() == []
    assert (node.asked, node.problems) == (asked + 1, [])


def test_an_open_file_finds_its_mount_among_others_writes_and_a_hang_is_then_told(node, tmp_path):
    with (tmp_path / "new").open("wb", buffering=0) as file:
        file.write(bytes(8 * MIB))
        node.free += 100_000  # Somebody else has deleted more than that.
        (found,) = node.sweep()
    assert (found.device, found.paths) == ("nas:/runs", ((str(tmp_path), "output"),))
    assert [(each.writer, each.rise) for each in found.bursts] == [(SELF.key, 8 * MIB)]
    node.answers.clear()
    node.sweep()
    assert (node.sweep(), node.problems) == ([], ["timeout"])
    node.answers.set()
    wait_for(node.sweep, "the mount's return")


def test_only_mounts_that_can_hold_a_jobs_files_are_looked_at():
    kept = [("/", "overlay"), ("/runs", "lustre"), ("/dev/shm", "tmpfs"), ("/devel", "xfs")]
    others = [("/runs", "ext4"), ("/net", "autofs"), ("/sys/fs/cgroup", "tmpfs"), ("/c", "overlay")]
    mounts = [Mount(point, "x", kind) for point, kind in (*others, *kept)]
    mounts.append(Mount("/snap", "x", "squashfs", options="ro,errors=continue"))
    assert {(each.point, each.filesystem) for each in disk.writable_mounts(mounts)} == set(kept)
