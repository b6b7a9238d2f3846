import os
import re
import shutil
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.synthetic import append
from ray_memory_exporter.logs.matcher import Hit
from ray_memory_exporter.logs.tailer import BLOCK, Tail
from ray_memory_exporter.sources.files import Folder


def scan(block):
    """Finds the first `<number>` of each line."""
    found = (re.search(rb"<(\d+)>", line) for line in block.split(b"\n"))
    return [Hit("event", 1, match[1]) for match in found if match]


class Log:
    def __init__(self, folder):
        self.path, self.folder, self.tail = (
            folder / "app.log",
            Folder.open(str(folder)),
            Tail("app.log"),
        )
        self.path.touch()

    def backup(self, number):
        return self.path.with_name(f"app.log.{number}")

    def write(self, *numbers, to=None):
        append(to or self.path, b"".join(b"line <%d> \xff\xfe\n" % number for number in numbers))

    def shift_backups(self):
        for number in range(40, 0, -1):
            if self.backup(number).exists():
                self.backup(number).rename(self.backup(number + 1))

    def rename(self):
        self.shift_backups()
        self.path.rename(self.backup(1))
        self.path.touch()

    def copy_and_truncate(self):
        self.shift_backups()
        shutil.copy(self.path, self.backup(1))
        os.truncate(self.path, 0)

    def read(self, limit=1 << 30, **options):
        self.tail.read(self.folder, scan, hits := [], limit, **options)
        return [int(hit.line) for hit in hits]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def test_history_is_skipped(log):
    log.write(1)
    log.tail.skip_history(log.folder)
    log.write(2)
    assert (log.read(), log.read()) == ([2], [])


def test_a_line_split_across_writes_counts_once_when_it_is_whole(log):
    append(log.path, b"line <1")
    assert log.read() == []
    append(log.path, b"2> and")
    assert log.read() == []
    append(log.path, b" more\nlast <3>")
    assert (log.read(), log.read(final=True), log.read(final=True)) == ([12], [3], [])


@pytest.mark.parametrize("name", ["app.log.1", "app.log-20300101", "elsewhere"])
def test_late_writes_to_a_renamed_file_are_read(log, name):
    log.write(1)
    assert log.read() == [1]
    log.write(2)
    renamed = log.path.rename(log.path.with_name(name))
    assert log.read() == [2]
    log.write(3)
    log.write(4, to=renamed)
    assert sorted(log.read()) == [3, 4]
    log.write(5, to=renamed)
    assert log.read() == [5]


def test_a_truncated_file_that_has_regrown_past_the_old_offset_is_read_from_its_start(log):
    log.write(1, 2)
    log.read()
    os.truncate(log.path, 0)
    log.write(3, 4, 5)
    assert log.read() == [3, 4, 5]


def test_old_backups_are_not_news(log):
    log.write(1, to=log.backup(1))
    os.utime(log.backup(1), (0, 0))
    assert log.read() == []
    log.write(2)
    log.rename()
    assert log.read() == [2]


def test_a_deleted_file_is_not_held_open_and_its_successor_is_read(log):
    log.write(1)
    descriptors = len(os.listdir("/proc/self/fd"))
    log.read()
    assert len(os.listdir("/proc/self/fd")) == descriptors
    log.path.unlink()
    assert log.read() == []
    log.write(2, 3)
    assert log.read() == [2, 3]


@pytest.mark.parametrize("at", [0, BLOCK - 2, 3 * BLOCK + 1, 100_000_000])
def test_a_line_of_100_mb_counts_once_wherever_its_message_is(log, at):
    with log.path.open("wb") as file:
        file.seek(at)
        file.write(b"<1>")
        file.seek(100_000_010)
        file.write(b"<9>\n")
    log.write(2)
    tracemalloc.start()
    assert log.read() == [1, 2]
    assert tracemalloc.get_traced_memory()[1] < 1 << 20
    tracemalloc.stop()


def test_a_limited_read_reports_its_lag_and_loses_nothing(log):
    log.write(*range(30_000))
    first = log.read(limit=BLOCK)
    assert log.tail.lag == log.path.stat().st_size - log.tail.offset > 0
    assert first + log.read() == list(range(30_000))
    assert log.tail.lag == 0


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir, lambda path: os.symlink(__file__, path)])
def test_only_a_plain_file_is_read(log, plant):
    log.path.unlink()
    plant(log.path)
    with pytest.raises(OSError, match="not a plain file"):
        log.read()


@pytest.mark.parametrize("rotation", ["rename", "copy_and_truncate"])
@given(steps=st.lists(st.sampled_from(["write", "write", "read", "rotate"]), max_size=30))
def test_each_line_is_read_once_whatever_the_order(tmp_path_factory, rotation, steps):
    log, written, seen = Log(tmp_path_factory.mktemp("log")), 0, []
    for step in [*steps, "read"]:
        if step == "write":
            log.write(written := written + 1)
        elif step == "rotate":
            getattr(log, rotation)()
        else:
            seen += log.read()
    assert sorted(seen) == list(range(1, written + 1))
