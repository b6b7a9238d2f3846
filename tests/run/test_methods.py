"""What the report says of a job's calls: their table, the gate, and the size of the next run."""

import json
import random
from dataclasses import replace

import pytest

from harness.exporter import MIB
from harness.reported_job import GIB, ReportedJob
from ray_memory_exporter import cli
from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.report_text import closing_lines, method_rows

GROWING = [10 + n for n in range(10)]


def test_methods_come_largest_first_and_even_peaks_pass(tmp_path, capsys):
    job = ReportedJob().saving([10] * 6)
    job.call(job.saver, "[bold]step", 1)
    report = job.run_report(MIB)
    (tmp_path / "r.json").write_text(stored := report_files.to_json(report))
    fields = "group", "method", "calls", "rise_bytes", "gpu_rise_bytes"
    assert [[each[key] for key in fields] for each in json.loads(stored)["methods"]] == [
        ["Trainer", "save_checkpoint", 6, 10 * GIB, None],
        ["Trainer", "[bold]step", 1, GIB, None],
    ]
    assert (report.gate.outcome, report.request.memory_bytes) == ("passed", 61 * GIB)
    assert "  Trainer.save_checkpoint (6 calls) adds at most 10.0 GiB" in closing_lines(report)
    assert cli.main(["report", str(tmp_path / "r.json")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Trainer.[bold]step", "1", "1.00", "GiB"] in rows


def test_rising_peaks_fail_the_gate_by_name_and_the_size_lasts_a_run_twice_as_long():
    report = ReportedJob().saving(GROWING).run_report(MIB)
    assert report.methods[0].growth_bytes_per_call == pytest.approx(GIB, rel=0.1)
    assert report.gate.outcome == "growing" and report.judge(60 * MIB).outcome == "passed"
    assert "failed: the peaks of Trainer.save_checkpoint rose" in closing_lines(report)[-1]
    assert (40 + 29) * 1.15 < 0.95 * report.request.memory_bytes / GIB < (40 + 33) * 1.15
    assert "Trainer.save_checkpoint were still rising" in report.request.reasons[-1]


def test_the_rise_and_the_growth_in_a_line_are_both_those_of_one_rank():
    job = ReportedJob()
    ranks = [job.start("Trainer", 5, rank) for rank in range(4)]
    for n in range(8):
        job.call(ranks, "save", 5 + n, seconds=6, then=24)
    report = job.run_report(MIB)
    line = "(32 calls) adds at most 12.0 GiB in each of 4 processes, and 1.00 GiB more each time"
    assert f"  Trainer.save {line}" in closing_lines(report)
    assert method_rows(report)[1][2:4] == ("12.0 GiB", "+1.00 GiB")
    assert report.methods[0].growth_bytes_per_call == pytest.approx(4 * GIB)


@pytest.mark.parametrize("saves", [3, 4, 5, 6, 8])
def test_a_few_rising_peaks_do_not_pass(saves):
    assert ReportedJob().saving(GROWING[:saves]).run_report(MIB).gate.outcome != "passed"


def test_saves_of_random_sizes_pass():
    draws = [random.Random(seed) for seed in range(20)]
    jobs = (ReportedJob().saving([each.uniform(10, 14) for _ in range(8)]) for each in draws)
    assert {job.run_report(MIB).gate.outcome for job in jobs} == {"passed"}


def test_the_saves_of_a_declared_buffer_may_grow():
    assert ReportedJob([Buffer("Tr*")]).saving(GROWING).run_report(MIB).gate.outcome == "passed"


def test_a_rare_phase_is_sized_from_todays_floor_also_after_the_job_has_shut_down():
    job = ReportedJob().saving([20])
    job.sizes[job.saver] += 15
    job.wait(120)
    job.sizes = dict.fromkeys(job.sizes, 1)
    job.wait(10)
    report = job.run_report(MIB)
    assert (report.peak_bytes, report.methods[0].next_peak_bytes) == (60 * GIB, 75 * GIB)
    assert "75.0 GiB that one more call of Trainer.save_checkpoint" in report.request.reasons[0]


def test_a_job_that_is_read_in_a_peak_just_after_its_scope_is_not_sized_for_two():
    job = ReportedJob().saving([20] * 3)
    torn = replace(job.snapshot.job, used=60 * GIB)
    job.tally.add(replace(job.snapshot, job=torn), job.outlook)
    assert job.run_report(MIB).methods[0].next_peak_bytes == 60 * GIB


def test_a_call_that_never_ended_is_listed():
    job = ReportedJob().saving([])
    job.begin(job.saver, "save_checkpoint", 30, seconds=100)
    job.wait(4)
    (method,) = job.run_report(MIB).methods
    assert (method.calls, method.rise_bytes) == (1, 30 * GIB)


def test_a_gpu_has_its_tensors_apart_from_the_cache_and_its_retries():
    report = ReportedJob(on_gpu=True).saving([10] * 3).run_report(MIB)
    (gpu,) = report.gpus
    assert (gpu.allocated_peak_bytes, gpu.reserved_peak_bytes) == (50 * GIB, 60 * GIB)
    assert (gpu.allocation_retries, report.methods[0].gpu_rise_bytes) == (2, 10 * GIB)
    assert "tensors took up to 50.0 GiB" in " ".join(closing_lines(report))
