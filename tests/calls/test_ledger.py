"""The agent's ledger, read back through its real bulletin. Sizes and times are made up."""

import math
import os
import random
import threading
from types import SimpleNamespace

import pytest

from harness.exporter import MIB
from ray_memory_exporter.agent import call_layout as layout
from ray_memory_exporter.agent import ledger, statm
from ray_memory_exporter.collect.calls.call_log import PublishedCalls
from ray_memory_exporter.sources.bulletin import open_bulletin


class Worker:
    def __init__(self, monkeypatch):
        self.now, self.size, self.record, self.faults = 1000.0, 100 * MIB, 500 * MIB, 0
        monkeypatch.setattr(ledger, "monotonic", lambda: self.now)
        monkeypatch.setattr(statm, "read", lambda: statm.Sizes(0, self.size, 0, 0))
        monkeypatch.setattr(ledger, "getrusage", self.usage)
        self.ledger = ledger.Ledger()
        self.descriptor = self.ledger._bulletin.descriptor
        self.watch(since=-math.inf)

    def usage(self, _):
        return SimpleNamespace(ru_minflt=self.faults, ru_maxrss=self.record >> 10)

    def watch(self, since):
        path = f"/proc/self/fd/{self.descriptor}"
        self.log = PublishedCalls(open_bulletin(path, layout.BULLETIN), since)

    def begin(self, name):
        self.ledger.note(("Actor", name), True)

    def end(self, name):
        self.ledger.note(("Actor", name), False)

    def work(self, seconds, mebibytes=0):
        self.now += seconds
        self.size += int(mebibytes * MIB)
        self.faults += int(abs(mebibytes) * 256)
        self.record = max(self.record, self.size)

    def call(self, name, seconds, mebibytes=0):
        self.begin(name)
        self.work(seconds, mebibytes)
        self.end(name)

    def sample(self, children=0):
        self.log.see(self.now, self.size, children * MIB)

    def ended(self):
        self.sample()
        return self.log.take_ended()


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def test_a_call_has_the_agents_ends_and_the_samples_peak(worker):
    worker.call("__init__", 2, 50)
    worker.begin("save")
    worker.work(0.1, 200)
    worker.sample()
    (running,) = worker.log.running.values()
    assert (running.ended, running.rise, running.kept) == (None, 200 * MIB, 200 * MIB)
    worker.work(0.2, -190)
    worker.end("save")
    built, saved = worker.ended()
    assert (built.name[1], built.is_first, built.kept) == ("__init__", True, 50 * MIB)
    assert (saved.level, saved.rise, saved.kept) == (150 * MIB, 200 * MIB, 10 * MIB)
    assert (saved.began, saved.ended, saved.overlaps) == (1002, worker.now, ())
    assert not worker.log.running


def test_what_children_add_counts_and_what_they_held_before_does_not(worker):
    worker.sample(children=300)
    worker.begin("convert")
    worker.work(1)
    worker.sample(children=380)
    worker.end("convert")
    worker.sample(children=300)
    (call,) = worker.log.take_ended()
    assert (call.level, call.rise, call.kept) == (400 * MIB, 80 * MIB, 0)


@pytest.mark.parametrize(("faults", "rise"), [(1, 600), (1 / 16, 0)], ids=["own", "mapped file"])
def test_a_record_that_no_sample_saw_counts_if_page_faults_bear_it_out(worker, faults, rise):
    worker.begin("sort")
    worker.work(0.06)
    worker.record, worker.faults = 700 * MIB, int(faults * 600 * 256)
    worker.end("sort")
    assert worker.ended()[0].rise == rise * MIB


@pytest.mark.parametrize("seconds", [0.001, 0.06], ids=["brief", "more than the ring holds"])
def test_many_calls_are_merged_and_their_totals_are_exact(worker, seconds):
    spans = []
    for _ in range(3):
        for _ in range(1000):
            worker.call("step", seconds, 0.125)
        spans += worker.ended()
    assert len(spans) <= 4
    assert [(span.calls, span.kept) for span in spans if span.is_first] == [(1, MIB // 8)]
    assert sum(span.calls for span in spans) == 3000
    assert sum(span.kept for span in spans) == worker.size - 100 * MIB
    assert max(span.rise for span in spans) == MIB // 8


@pytest.mark.parametrize(("mebibytes", "is_sampled"), [(1, False), (100, False), (100, True)])
def test_a_result_that_ray_frees_after_the_call_is_not_kept(worker, mebibytes, is_sampled):
    spans = []
    for number in range(6):
        worker.call("sample", 0.01, mebibytes)
        if is_sampled:
            worker.sample()
        worker.work(0.01, -mebibytes)
        if number % 2:
            worker.call("ping", 0.01)
            spans += worker.ended()
    assert {span.kept for span in spans} == {0}


def test_nor_is_that_of_a_workers_last_call(worker):
    worker.call("sample", 1, 100)
    worker.sample()
    worker.work(0.01, -90)
    worker.sample()
    assert [(span.rise, span.kept) for span in worker.ended()] == [(100 * MIB, 10 * MIB)]
    worker.call("sample", 1, 10)
    assert [span.kept for span in worker.ended()] == [10 * MIB]


def test_tiny_calls_take_few_readings_and_hide_no_growth(worker, monkeypatch):
    readings, read = [], statm.read
    monkeypatch.setattr(statm, "read", lambda: readings.append(1) or read())
    for _ in range(5000):
        worker.call("ping", 0.0001, 1 / 4096)
        worker.work(0.0004)
    worker.call("load", 0.002, 30)
    assert len(readings) < 100
    spans = worker.ended()
    assert sum(span.kept for span in spans) == worker.size - 100 * MIB
    assert max(span.kept for span in spans) == pytest.approx(30 * MIB, rel=0.01)


def test_a_long_call_among_tiny_ones_is_seen_and_each_is_counted(worker):
    spans = []
    for number in range(300):
        worker.begin("step")
        if number % 7 == 0:
            spans += worker.ended()
            assert len(worker.log.running) == 1
        if number == 150:
            worker.work(0.2, 80)
            worker.sample()
            worker.work(0.1, -80)
        worker.work(0.0001)
        worker.end("step")
        if number % 11 == 0:
            worker.call("ping", 0.0001)
            spans += worker.ended()
            assert not worker.log.running
    spans = [span for span in (*spans, *worker.ended()) if span.name[1] == "step"]
    assert sum(span.calls for span in spans) == 300
    assert [(span.calls, span.rise) for span in spans if span.rise] == [(1, 80 * MIB)]


def test_overlapping_calls_share_a_peak_and_split_what_stays(worker):
    worker.call("step", 0.1)
    worker.begin("load")
    worker.work(1, 100)
    worker.call("step", 1, 30)
    worker.sample()
    worker.end("load")
    *_, step, load = worker.ended()
    assert (load.rise, load.kept, load.overlaps) == (130 * MIB, 100 * MIB, ("step",))
    assert (step.rise, step.kept, step.overlaps) == (30 * MIB, 30 * MIB, ("load",))


def test_a_method_that_is_never_idle_still_reports(worker):
    worker.begin("serve")
    for _ in range(20):
        worker.call("serve", 1, 1)
    spans = worker.ended()
    assert sum(span.calls for span in spans) == 18
    assert all(span.overlaps == ("serve",) for span in spans)


def test_first_calls_load_and_later_ones_gain(worker):
    worker.call("__init__", 1, 400)
    worker.begin("step")
    worker.work(3, 50)
    assert worker.ledger.newest_first_call() == "step"
    assert worker.ledger.figures()["first_call_seconds"] == 3
    worker.end("step")
    worker.call("step", 1, 7)
    figures = worker.ledger.figures()
    assert (figures["loaded"], figures["gained"]) == (550 * MIB, 7 * MIB)


def test_a_restarted_exporter_repeats_nothing_and_knows_the_running_call(worker):
    for _ in range(100):
        worker.call("step", 0.01, 1)
        worker.call("sync", 1)
    worker.begin("save")
    worker.work(1, 40)
    worker.watch(since=worker.now)
    assert worker.ended() == []
    assert [(span.name[1], span.rise) for span in worker.log.running.values()] == [
        ("save", 40 * MIB)
    ]
    worker.end("save")
    worker.call("step", 0.01, 1)
    assert [(s.name[1], s.calls, s.is_first) for s in worker.ended()] == [
        ("save", 1, True),
        ("step", 1, False),
    ]


def test_a_rank_is_a_number(worker):
    for rank in "<b>", "3":
        worker.ledger.post_rank(rank)
        worker.call("step", 1)
        worker.ended()
    assert worker.log.rank == "3"


def test_names_are_bounded_and_stay_text(worker):
    worker.call("\x1b[2J" + "é" * 500, 0.1)
    for number in range(1000):
        worker.call(f"task{number}", 0.001)
    spans = worker.ended()
    assert sum(span.calls for span in spans) == 1001
    names = {span.name[1] for span in spans}
    assert len(names) == layout.METHODS
    assert layout.OTHER_METHODS in names
    assert all(name.isprintable() and len(name) <= 120 for name in names)


def test_threads_leave_no_call_uncounted_or_running(worker):
    def calls(name):
        for _ in range(3000):
            worker.call(name, 0)

    threads = [threading.Thread(target=calls, args=(name,)) for name in "aabb"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(span.calls for span in worker.ended()) == 12_000
    assert not worker.log.running


def test_a_fork_writes_nothing_in_its_parents_name(worker):
    worker.begin("save")
    if (child := os.fork()) == 0:
        worker.end("save")
        os._exit(os.path.exists(f"/proc/self/fd/{worker.descriptor}"))
    assert os.waitpid(child, 0)[1] == 0
    assert worker.ended() == []
    assert len(worker.log.running) == 1


def test_nothing_can_shrink_the_bulletin_under_the_job(worker):
    with pytest.raises(PermissionError):
        os.ftruncate(worker.descriptor, 0)


def test_a_job_that_takes_the_bulletins_descriptor_keeps_its_file_whole(worker, tmp_path):
    with open(tmp_path / "data", "wb") as file:
        os.dup2(file.fileno(), worker.descriptor)
    worker.call("save", 1)
    assert len(worker.ended()) == 1
    assert (tmp_path / "data").read_bytes() == b""
    assert open_bulletin(f"/proc/self/fd/{worker.descriptor}", layout.BULLETIN) is None
    os.close(worker.descriptor)


def test_nonsense_on_a_bulletin_does_no_harm(worker):
    draw, post = random.Random(1), worker.ledger._bulletin.post
    values = {
        "Q": (0, 1, 7, 1 << 49, (1 << 64) - 1),
        "q": (0, -5, 1 << 49, -(1 << 63)),
        "d": (0.0, 999.0, -1.0, math.nan, math.inf),
        "?": (True, False),
        "H": (0, 1, 60_000),
        "I": (0, 3),
    }

    def fields(shape):
        drawn = (draw.choice(values[each]) for each in shape.format[1:].removesuffix("16s"))
        return shape.pack(*drawn, draw.randbytes(16))

    for _ in range(2000):
        row = draw.randrange(3)
        post(layout.NAMES_AT + row * layout.NAME_SIZE, draw.randbytes(draw.randrange(20)))
        post(row * layout.ROW_SIZE, draw.choice([fields(layout.ROW), draw.randbytes(40)]))
        post(layout.RING_AT + draw.randrange(8) * layout.ENTRY_SIZE, fields(layout.ENTRY))
        for span in (*worker.ended(), *worker.log.running.values()):
            assert span.name[1].isprintable()
            assert span.rise >= 0
            assert math.isfinite(span.began)
