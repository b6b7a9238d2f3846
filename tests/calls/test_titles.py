"""Calls as titles show them. Each sample is a method, or None between calls, and a size in MiB."""

import pytest

from harness.exporter import MIB
from ray_memory_exporter.collect.calls.call_log import TitledCalls
from ray_memory_exporter.ray.titles import MainThread, call_in_title


@pytest.mark.parametrize(
    ("samples", "calls"),
    [
        pytest.param([("save", 150), ("save", 300), (None, 110)], [("save", 200, 10)], id="alone"),
        pytest.param(
            [("save", 300), ("save", 300), ("step", 100), (None, 100)],
            [("save", 200, 0), ("step", 0, 0)],
            id="a fall belongs to the call that ended",
        ),
        pytest.param(
            [("load", 200), ("wait", 300), (None, 300)],
            [("load", 200, 200), ("wait", 0, 0)],
            id="so does the last of a climb",
        ),
        pytest.param(
            [("step", 110), ("save", 180), ("save", 200), (None, 110)],
            [("step", 10, 10), ("save", 90, 0)],
            id="unless the next call goes on climbing",
        ),
        pytest.param(
            [("step", 110), ("load", 180), ("load", 200), (None, 200)],
            [("step", 10, 10), ("load", 90, 90)],
            id="and keeps it",
        ),
        pytest.param(
            [("step", 110), ("save", 200), ("save", 200), (None, 110)],
            [("step", 10, 10), ("save", 90, 0)],
            id="or gives it back",
        ),
        pytest.param(
            [("step", 110), ("save", 200), (None, 110)],
            [("step", 10, 10), ("save", 90, 0)],
            id="even after one sample",
        ),
        pytest.param(
            [("load", 200), ("wait", 1100), ("wait", 1102), (None, 1102)],
            [("load", 992, 992), ("wait", 10, 10)],
            id="a small step takes over only a little of a climb",
        ),
        pytest.param(
            [("load", 300), ("offload", 500), ("offload", 400), ("offload", 200), (None, 100)],
            [("load", 400, 400), ("offload", 0, -400)],
            id="a call that frees takes over none",
        ),
        pytest.param(
            [("load", 300), ("offload", 500), (None, 100)],
            [("load", 400, 400), ("offload", 0, -400)],
            id="however brief it is",
        ),
        pytest.param(
            [("sync", 500), ("sync", 500), ("save", 160), ("save", 200), (None, 100)],
            [("sync", 400, 0), ("save", 100, 0)],
            id="a climb that began as the call before gave back",
        ),
        pytest.param(
            [("step", 200), ("step", 200), ("save", 250), ("save", 400), (None, 100)],
            [("step", 100, 0), ("save", 300, 0)],
            id="even if no sample saw the fall",
        ),
        pytest.param(
            [("sample", 300), (None, 300), (None, 110)],
            [("sample", 200, 10)],
            id="a result is freed after its call",
        ),
        pytest.param(
            [("load", 500), ("load", 500), ("offload", 400), ("offload", 200), (None, 100)],
            [("load", 400, 300), ("offload", 0, -300)],
            id="freeing is no rise",
        ),
        pytest.param(
            [("step", 200), ("step", 105), ("step", 205), ("step", 110), (None, 110)],
            [("step", 100, 5), ("step", 100, 5)],
            id="one title for calls in a row",
        ),
        pytest.param(
            [("step", 300), ("step", 600), ("step", 300), ("step", 700), (None, 100)],
            [("step", 600, 0)],
            id="one call with two spikes",
        ),
    ],
)
def test_rise_and_kept(samples, calls):
    log = TitledCalls(100 * MIB)
    for time, (method, size) in enumerate(samples):
        log.see(time, method and ("Actor", method), size * MIB)
    assert [(s.name[1], s.rise / MIB, s.kept / MIB) for s in log.take_ended()] == calls


def test_a_loop_of_many_calls_between_sweeps_charges_none_with_the_next_ones_spike():
    log, level = TitledCalls(100 * MIB), 100
    for time in range(0, 80, 4):
        level += 10
        for step, (method, size) in enumerate([("step", 0), ("save", 90), ("save", 90), (None, 0)]):
            log.see(time + step, method and ("Actor", method), (level + size) * MIB)
    assert {(s.name[1], s.rise / MIB) for s in log.take_ended()} == {("step", 10), ("save", 90)}


def test_merged_calls_keep_the_peak_of_one_whose_climb_was_not_taken_over():
    log = TitledCalls(100 * MIB)
    samples = [("load", 110), (None, 100)] * 7 + [("load", 110), ("wait", 400), (None, 400)]
    samples += [("load", 410), ("save", 600), ("save", 700), (None, 410)]
    for time, (method, size) in enumerate(samples):
        log.see(time, method and ("Actor", method), size * MIB)
    assert max(s.rise for s in log.take_ended() if s.name[1] == "load") == 300 * MIB


@pytest.mark.parametrize(
    ("title", "name"),
    [
        (b"ray::Worker.save\0\0\0", ("Worker", "save")),
        (b"ray::Worker.save()  ", ("Worker", "save")),
        (b"ray::decode", ("", "decode")),
        (b"ray::Read->MapBatches(a.b)", ("", "Read->MapBatches(a.b)")),
        (b"ray::MapWorker(Map(a.b)).submit", ("MapWorker(Map(a.b))", "submit")),
        (b"ray::IDLE\0", None),
        (b"python\0ray::save", None),
    ],
)
def test_what_a_title_names(title, name):
    assert call_in_title(title) == name


def waiting(switches):
    return {"wchan": b"futex_do_wait", "status": b"\nvoluntary_ctxt_switches:\t%d\n" % switches}


def stat(ticks):
    return b"7 (ray::x) R 1 1 1 0 -1 0 0 0 0 0 %d 0 0 0 20" % ticks


@pytest.mark.parametrize(
    ("owner", "readings", "runs_the_calls"),
    [
        ("Env", [{"comm": b"ray::Env.save\n"}], True),
        ("Env", [{"comm": b"ray::Env\n"}], False),
        ("WorkerDict", [{"wchan": b"hrtimer_nanosleep"}], True),
        (
            "WorkerDict",
            [{"wchan": b"0", "stat": stat(50)}, {"wchan": b"0", "stat": stat(66)}],
            True,
        ),
        ("WorkerDict", [{"wchan": b"0", "stat": stat(50)}] * 3, False),
        ("WorkerDict", [{"wchan": b"ep_poll"}], False),
        ("WorkerDict", [waiting(40), waiting(74)], False),
        ("WorkerDict", [waiting(40), waiting(40)], True),
        ("WorkerDict", [{"wchan": b"", "stat": b""}], False),
    ],
)
def test_titles_are_trusted_only_where_the_main_thread_runs_the_calls(
    owner, readings, runs_the_calls
):
    files = {}
    thread = MainThread(files.__getitem__)
    for number, reading in enumerate(readings):
        files.update(reading)
        thread.observe(f"ray::{owner}.save\0".encode(), 0.17 * number)
    assert thread.runs_the_calls == runs_the_calls
