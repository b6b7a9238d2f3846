"""--report holds this run, whole, whichever of the processes of `run` are killed and whenever."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from harness.clean_up import matching
from harness.exporter import COMMAND
from harness.sandbox import wait_for
from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.report import VERSION, Report
from ray_memory_exporter.run.saving import ReportSaver

PREVIOUS = report_files.to_json(Report(VERSION, [], "previous", exit_status=0))


@pytest.fixture
def file(sandbox):
    (sandbox.dir / "report.json").write_text(PREVIOUS)
    return sandbox.dir / "report.json"


def start(sandbox, *flags, job=("sh", "-c", "echo job $$; exec sleep 600"), env=None):
    return sandbox.start(*COMMAND, "run", "--report=report.json", *flags, "--", *job, env=env)


def job_of(run):
    return int(wait_for(lambda: re.search(r"job (\d+)\n", run.output), "the job")[1])


def wait_for_figures(file):
    """Waits until the watcher knows of the job, which can print before the watcher is told."""
    wait_for(lambda: json.loads(file.read_text())["peak_bytes"], "figures", 30)


def ending(file):
    report = report_files.read(str(file))
    return report.program, report.exit_status


def test_killed_before_the_job_starts(sandbox, file):
    os.mkfifo(sandbox.dir / "never")
    start(sandbox, "--slack.webhook-file=never")
    wait_for(lambda: matching(sandbox, "-f", "exporter watcher"), "the watcher")
    assert ending(file) == ("sh", None)


def test_killed_with_all_its_processes_it_leaves_the_figures_so_far(sandbox, file):
    job = job_of(start(sandbox))
    assert ending(file) == ("sh", None)
    wait_for_figures(file)
    for pid in (*matching(sandbox, "-f", "exporter (run|watcher)"), job):
        sandbox.kill(pid)
    assert ending(file) == ("sh", None)


def test_with_the_watcher_killed_it_still_gets_the_jobs_status(sandbox, file):
    run = start(sandbox)
    job = job_of(run)
    sandbox.kill(*matching(sandbox, "-f", "exporter watcher"))
    sandbox.kill(job, signal.SIGTERM)
    assert run.wait() == -signal.SIGTERM
    assert ending(file) == ("sh", -signal.SIGTERM)
    assert "did not finish" in json.loads(file.read_text())["caveats"][0]


def test_the_watcher_of_a_killed_run_leaves_the_next_runs_report_alone(sandbox, file):
    first = start(sandbox)
    job = job_of(first)
    wait_for_figures(file)
    first.kill()
    assert start(sandbox, job=["false"]).wait() == 1
    sandbox.kill(job)
    wait_for(lambda: "Report: " in first.output, "the first run's end")
    assert ending(file) == ("false", 1)


def test_a_bad_flag_leaves_the_file_as_it_was_and_a_missing_program_does_not(sandbox, file):
    modified = file.stat().st_mtime_ns
    assert start(sandbox, "--config.file=missing").wait() == 1
    assert (file.read_text(), file.stat().st_mtime_ns) == (PREVIOUS, modified)
    assert start(sandbox, job=["missing"]).wait() == 127
    assert ending(file) == ("missing", 127)


def test_a_write_that_fails_leaves_the_last_whole_report_and_a_link_stays_one(
    tmp_path, monkeypatch
):
    (link := tmp_path / "link").symlink_to("report")
    report_files.ClaimedFile(str(link), "mine")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    monkeypatch.setattr(report_files, "keep", lambda _: None)
    said = ReportSaver(str(link)).save(Report(VERSION, []), is_last=False)
    assert said[1].startswith("Cannot write --report")
    assert link.is_symlink() and ending(link) == ("mine", None)
    assert sorted(os.listdir(tmp_path)) == ["link", "report"]


def test_with_no_folder_to_write_to_the_report_and_the_incident_are_still_kept(sandbox, file):
    env = {"XDG_STATE_HOME": file, "TMPDIR": sandbox.dir}
    run = sandbox.start(*COMMAND, "run", "--", "sh", "-c", "kill -ABRT $$", env=env)
    run.wait()
    report = report_files.read(run.output.partition("Report: ")[2].split()[0])
    assert run.output.endswith(f"Incident: {report.incident}\n")
    assert json.loads(Path(report.incident).read_text())["event"] == "job_failed"
