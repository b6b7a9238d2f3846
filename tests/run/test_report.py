"""The report: made from readings of a made-up node, then stored, read back and shown."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from harness.exporter import MIB
from harness.made_up_node import GIB, Node
from ray_memory_exporter import cli
from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.outlook import Outlook
from ray_memory_exporter.model.readings import EventReading, GpuReading, JobReading
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.report import VERSION, GroupReport, NodeReport, Report, Said
from ray_memory_exporter.run.report_text import findings
from ray_memory_exporter.run.sizing import CutShort, what_to_request
from ray_memory_exporter.run.tally import Tally

SAMPLE = Path(__file__).with_name("samples") / "version-1.json"
ENV, STRANGER = 20, 30


def report_of(mebibytes, seconds, buffers=(), restarts=(), kills=(), **more):
    """`mebibytes(t)` is what the actor holds, or None once it has ended."""
    node, tally = Node(), Tally(Report(VERSION, []), buffers)
    node.worker(ENV, 0)
    node.start(STRANGER, 1, 5 * GIB, "someone_else")
    for second in range(seconds):
        more["events"] = [EventReading("ray_oom_kill", 1, "host", pids=(ENV,))] * (second in kills)
        if second in restarts:
            tally.hear(Notice(node.now + 1e9, "guard_restart", "", group="Env"))
        if second in (*restarts, *kills):
            node.end(ENV)
            node.worker(ENV, 0)
        if (held := mebibytes(second)) is not None:
            node.change(ENV, anonymous=int((50 + held) * MIB))
        elif ENV in node.processes:
            node.end(ENV)
        own = {each.key for each in node.processes.values() if each.pid != STRANGER}
        tally.add(node.snapshot(1, job=JobReading("train.py", None, own), **more), Outlook(0))
    return tally.report()


@pytest.mark.parametrize(
    ("mebibytes", "seconds", "growth"),
    [
        pytest.param(lambda t: 2 * t, 120, 2, id="leak"),
        pytest.param(lambda t: 300 + t + 40 * (t % 10 > 6), 120, 1, id="leak under spikes"),
        pytest.param(lambda t: min(30 * t, 600) + t, 120, 1, id="load, then leak"),
        pytest.param(lambda t: 2 * min(t, 120), 140, 2, id="leak, then wait"),
        pytest.param(lambda t: 2 * t if t < 120 else 0, 132, 2, id="leak, then free"),
        pytest.param(lambda t: 2 * t if t < 120 else None, 200, 2, id="leak, then driver alone"),
        pytest.param(lambda t: 2 * t + 500 * (t > 120), 126, 2, id="leak, then save"),
        pytest.param(lambda t: 6000 if t < 120 else 2 * t, 400, 2, id="peak, then leak"),
        pytest.param(lambda t: 500 * (t > 120), 126, 0, id="flat, then save"),
        pytest.param(lambda t: min(10 * t, 700), 120, 0, id="load"),
        pytest.param(lambda t: 6 * (t % 20), 119, 0, id="short sawtooth"),
        pytest.param(lambda t: 4 * (t % 45), 130, 0, id="long sawtooth"),
        pytest.param(lambda t: 4 * (t % 60), 119, 0, id="two teeth"),
    ],
)
def test_growth_is_as_it_stood_before_the_ending(mebibytes, seconds, growth):
    report = report_of(mebibytes, seconds)
    (env,) = report.groups
    assert env.growth_bytes_per_second == pytest.approx(growth * MIB, rel=0.2)
    peak = max(mebibytes(second) or 0 for second in range(seconds))
    assert (env.group, env.peak_bytes) == ("Env", (50 + peak) * MIB)
    assert report.judge(0.5 * MIB).outcome == ("growing" if growth else "passed")


@pytest.mark.parametrize(("every", "seconds"), [(30, 120), (30, 135), (45, 120), (60, 200)])
def test_a_leak_in_a_few_steps_does_not_pass(every, seconds):
    report = report_of(lambda t: t // every * 200, seconds)
    report.gate = report.judge(0.5 * MIB)
    assert report.gate.outcome != "passed"
    assert "Env" in list(findings(report))[-1]
    assert report.judge(20 * MIB).outcome == "passed"


def test_peaks_that_rise_outside_any_call_fail_the_gate():
    report = report_of(lambda t: (300 + 2 * t) * (t % 15 > 12), 180)
    report.gate = report.judge(0.5 * MIB)
    assert report.groups[0].peak_growth_bytes_per_second == pytest.approx(2 * MIB, rel=0.2)
    assert "--max-growth failed: the peaks of Env rose" in list(findings(report))[-1]


@pytest.mark.parametrize("seed", range(12))
def test_peaks_of_random_heights_pass(seed):
    heights = [random.Random(f"{seed} {n}").uniform(200, 900) for n in range(20)]
    report = report_of(lambda t: heights[t // 12] * (t % 12 > 9), 100 + 10 * seed)
    assert report.judge(0.5 * MIB).outcome == "passed"


def test_a_job_whose_workers_were_never_seen_gets_no_pass_and_no_size():
    node, tally = Node(), Tally(Report(VERSION, []))
    driver = node.worker(ENV, 200 * MIB, role="driver", parent=1)
    job = JobReading("train.py", None, {node.processes[ENV].key}, [driver], {"s"})
    for _ in range(120):
        tally.add(node.snapshot(1, job=job), Outlook(0))
    report = tally.report()
    report.gate = report.judge(MIB)
    assert (report.gate.outcome, what_to_request(report)) == ("too_short", None)
    assert "none of its workers was seen" in list(findings(report))[-1]


def test_an_actor_that_is_flat_since_the_guard_restarted_it_has_no_growth():
    report = report_of(lambda t: 90 * t if t < 40 else 20, 120, restarts=[40])
    assert (report.fastest, len(what_to_request(report).reasons)) == (None, 1)


def test_the_load_after_a_kill_is_not_taken_for_the_leaks_rate():
    report = report_of(lambda t: 5 * t if t < 90 else 30 * (t - 90), 130, kills=[90])
    assert report.fastest.growth_bytes_per_second == pytest.approx(5 * MIB, rel=0.2)


@pytest.mark.parametrize("has_given_up", [False, True])
def test_keeping_the_guard_on_is_advised_only_if_it_held(has_given_up):
    report = report_of(lambda t: 20, 120)
    kinds = ["guard_restart", *["RayMemoryGuardGaveUp"] * has_given_up]
    report.notices = [Said(0, kind, "", [], "event", "Env", None) for kind in kinds]
    assert ("keep the guard on" in what_to_request(report).reasons[-1]) != has_given_up


@pytest.mark.parametrize("life", [15, 50])
@pytest.mark.parametrize("seconds", [152, 163, 195])
def test_a_leak_that_the_guard_keeps_restarting_is_growth(life, seconds):
    report = report_of(lambda t: 20 * (t % life), seconds, restarts=range(life, seconds, life))
    assert report.fastest.growth_bytes_per_second == pytest.approx(20 * MIB, rel=0.2)


@pytest.mark.parametrize(
    ("mebibytes", "kills", "outcome"),
    [
        pytest.param(lambda t: 20 * (t if t < 90 else t % 15), [90, 105], "growing", id="leak"),
        pytest.param(lambda t: 20 * t if t < 90 else 100, [90], "passed", id="cured"),
        pytest.param(lambda t: 100 if t < 110 else 0, [110], "passed", id="bystander"),
    ],
)
def test_a_leak_that_ray_keeps_killing_fails_the_gate(mebibytes, kills, outcome):
    assert report_of(mebibytes, 118, kills=kills).judge(0.5 * MIB).outcome == outcome


@pytest.mark.parametrize(
    ("size", "outcome", "gibibytes", "words"),
    [
        (None, "passed", 1, "still filling its buffer"),
        (4 * GIB, "passed", 5, "more for full buffers"),
        (300 * MIB, "growing", 1, "any size will run out"),
    ],
)
def test_a_declared_buffer_is_no_leak_until_it_outgrows_its_size(size, outcome, gibibytes, words):
    report = report_of(lambda t: 5 * t, 120, [Buffer("E*", size)])
    request = what_to_request(report)
    assert (report.judge(MIB).outcome, request.memory_bytes) == (outcome, gibibytes * GIB)
    assert words in " ".join(request.reasons)


def test_the_time_before_and_after_the_workers_is_no_work():
    report = report_of(lambda t: 5 * t if t < 40 else None, 200)
    assert report.judge(MIB).outcome == "too_short"


def test_gpu_peaks_are_kept_for_the_device_and_the_group():
    gpu = GpuReading("0", "GPU-a", "H100", "570", 30 * GIB, 80 * GIB, {ENV: 20 * GIB})
    report = report_of(lambda t: 0, 2, gpus=[gpu])
    assert (report.gpus[0].peak_bytes, report.groups[0].gpu_peak_bytes) == (30 * GIB, 20 * GIB)


def test_the_advice_leaves_the_peak_below_every_warning_and_says_when_no_size_will_do():
    report = Report(VERSION, [GroupReport("Env", GIB, 0)], peak_bytes=10 * GIB, work_seconds=600)
    request = what_to_request(report)
    assert (request.memory_bytes, len(request.reasons)) == (13 * GIB, 1)
    leaking = what_to_request(replace(report, groups=[GroupReport("Env", GIB, MIB)]))
    assert "will run out: add 3.52 GiB for each further hour" in leaking.reasons[1]
    warming_up = replace(report, groups=[GroupReport("gcs_server", 30 * MIB, MIB / 20, "system")])
    assert len(what_to_request(warming_up).reasons) == 1
    killed = what_to_request(replace(report, events={"ray_oom_kill": 1}, exit_status=1))
    assert (killed.memory_bytes, "guess" in killed.reasons[0]) == (25 * GIB, True)
    assert what_to_request(replace(report, exit_status=1, work_seconds=2)) is None


@pytest.fixture
def show(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return lambda *words: (cli.main(["report", *map(str, words)]), *capsys.readouterr())


def holds(new, old):
    """Whether it has all of the old, and at most more fields."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


def test_the_sample_of_version_1_is_read_whole(show):
    status, text, _ = show(SAMPLE, "--json")
    assert holds(json.loads(text), json.loads(SAMPLE.read_text()))
    status, text, _ = show(SAMPLE)
    assert status == 0
    assert all(words in text for words in ("Leaker", "Next time request", "--max-growth failed"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows_reads_the_same(show, tmp_path, encoding):
    (tmp_path / "r.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert show(tmp_path / "r.json") == show(SAMPLE)


def test_the_latest_is_shown_and_compared_and_names_stay_text(show):
    assert "each `run` leaves one" in show()[2]
    baseline = report_files.read(str(SAMPLE))
    report_files.keep(baseline)
    groups = [GroupReport("[bold]New\x1b[2J", 7 * GIB, 0.0)]
    report_files.keep(replace(baseline, groups=groups, started=baseline.started + 60))
    status, text, _ = show("--baseline", SAMPLE)
    assert status == 0
    rows = [line.split() for line in text.splitlines()]
    assert ["[bold]New\\x1b[2J", "7.00", "GiB", "-", "+7.00", "GiB"] in rows
    assert any(row[:2] == ["Leaker", "-"] for row in rows)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "not JSON"),
        ("[]", "lacks `version`"),
        ('{"version": 2, "groups": []}', "has version 2"),
        ('{"version": 1, "groups": [{"group": "Env"}]}', "peak_bytes"),
        ('{"version": 1, "groups": [], "peak_bytes": NaN}', "not JSON"),
        ('{"version": 1, "groups": [], "started": 1e300}', "damaged"),
        ('{"version": 1, "groups": [], "notices": [{}]}', "damaged"),
    ],
)
def test_a_bad_report_gets_one_line(show, tmp_path, content, words):
    (tmp_path / "r.json").write_text(content)
    status, text, complaint = show(tmp_path / "r.json")
    assert (status, text, len(complaint.splitlines())) == (1, "", 1)
    assert words in complaint


@pytest.mark.parametrize(
    ("earlier", "rise", "gibibytes", "words"),
    [
        ([4, 4, 4], 3, 14, "the 11.0 GiB that the killed call of Worker.save would have reached"),
        ([2, 3], 3, 18, "takes 1.00 GiB more than the last, so this size lasts for 3 more"),
        ([1, 1], 3, 25, "a kill stopped Worker.save at a rise of 3.00 GiB"),
        ([], 3, 25, "As a guess"),
    ],
)
def test_after_a_kill_in_a_peak_its_earlier_calls_give_the_size(earlier, rise, gibibytes, words):
    report = Report(VERSION, [], peak_bytes=10 * GIB, events={"ray_oom_kill": 1}, exit_status=1)
    call = CutShort("Worker.save", rise * GIB, [each * GIB for each in earlier])
    request = what_to_request(report, call)
    assert request.memory_bytes == gibibytes * GIB
    assert words in " ".join(request.reasons)


@pytest.mark.parametrize(("is_container", "gibibytes"), [(True, 20), (False, 13)])
def test_a_container_that_something_else_filled_is_not_advised_to_shrink(is_container, gibibytes):
    node = NodeReport("n", "far", 10 * GIB, is_container=is_container, used_peak_bytes=16 * GIB)
    report = Report(VERSION, [], peak_bytes=10 * GIB, events={"ray_oom_kill": 1}, nodes=[node])
    request = what_to_request(report, CutShort("Worker.save", GIB, [GIB]))
    assert request.memory_bytes == gibibytes * GIB
    assert "6.00 GiB" in " ".join(request.reasons)
