"""What a run's page says, and its files. tests/web/test_summary_page.py opens it in a browser."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.clean_up import matching
from harness.exporter import COMMAND, MIB
from harness.reported_job import ReportedJob
from harness.sandbox import ROOT, wait_for
from ray_memory_exporter import cli
from ray_memory_exporter.run import page, report_files
from ray_memory_exporter.run.report import VERSION, NodeReport, Report, Said
from ray_memory_exporter.run.saving import ReportSaver
from tests.run.long_report import cluster_report

REPORT = ROOT / "tests/run/samples/version-1.json"
INCIDENT = ROOT / "tests/deaths/samples/version-1.json"
SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


def summary_in(html):
    return json.loads(re.search(r'id="summary">(.*?)</script>', html)[1])


def drawn(source):
    assert cli.main(["report", str(source), "--html", "page.html"]) == 0
    return summary_in(Path("page.html").read_text())


def finished(rises, **fields):
    report = ReportedJob().saving(rises).run_report(MIB)
    return replace(report, **{"exit_status": 0, "gate": None, **fields})


@pytest.mark.parametrize(
    ("rises", "fields", "severity", "headline"),
    [
        ([10] * 6, {}, None, "Next time request 61.0 GiB."),
        (range(10, 20), {}, "warning", "The peaks of Trainer.save_checkpoint rose "),
        (range(10, 20), {"exit_status": -2}, "warning", "The peaks of Trainer.save_checkpoint"),
        ([10] * 6, {"exit_status": 2}, "warning", "The job failed, and no lack of memory"),
        ([10] * 6, {"exit_status": None}, "warning", "Its end was not seen"),
        ([10] * 6, {"verdict": "It ran out. Of memory."}, "critical", "It ran out."),
        ([10] * 6, {"notices": [Said(0, "ray_oom_kill", "It ran out.")]}, "warning", "It ran out."),
    ],
)
def test_the_worst_that_is_known_comes_first(rises, fields, severity, headline):
    summary = summary_in(page.of_run(finished(rises, **fields)))
    assert summary["severity"] == severity and summary["headline"].startswith(headline)
    assert summary["methods"][0]["method"] == "save_checkpoint"


def test_a_report_of_release_0_2_shows_its_leak_and_says_what_it_lacks():
    summary = drawn(REPORT)
    assert summary["headline"] == "Leaker was still growing 182 MiB a minute."
    assert ["Made at", "run_job.py:26 in step"] in summary["leaks"][0]["lines"]
    assert "no memory over time" in summary["lacks"][0] and "methods" in summary["lacks"][1]


def test_an_old_report_of_a_death_takes_its_chart_and_advice_from_the_incident():
    old = json.loads(REPORT.read_text()) | {"verdict": "It ran out.", "incident": str(INCIDENT)}
    Path("old.json").write_text(json.dumps(old))
    summary = drawn("old.json")
    assert summary["advice"][0] == "Look at what pid 146 keeps."
    assert "RemoteEnv" in [each["group"] for each in summary["nodes"][0]["curves"][0]["layers"]]
    Path("old.json").write_text(json.dumps(old | {"incident": "gone.json"}))
    summary = drawn("old.json")
    assert summary["headline"] == "It ran out." and "incident's file" in summary["lacks"][0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("source", [REPORT, INCIDENT], ids=["report", "incident"])
def test_a_file_as_windows_saves_it_gives_the_same_page(source, encoding):
    Path("saved.json").write_text(source.read_text(), encoding, newline="\r\n")
    assert drawn("saved.json") == drawn(source)


def test_a_week_on_100_nodes_is_small_enough_to_attach():
    html = page.of_run(cluster_report(100))
    assert len(html.encode()) < 400_000 and len(summary_in(html)["nodes"]) == 100


def test_no_secret_in_a_report_or_an_incident_reaches_the_page():
    incident = json.loads(INCIDENT.read_text())
    holder = {"path": f"self.cache['{SECRET}']", "type": "dict"}
    site = {"file": f"/home/{SECRET}/env.py", "line": 7, "function": "step"}
    incident["captures"] = [{"pid": 146, "holders": [holder], "sites": [site], "notes": [SECRET]}]
    incident["victims"][0]["command"] = incident["log_line"] = f"train.py {SECRET}"
    incident["disks"][0]["path"] = incident["blind_spots"][0]["reason"] = SECRET
    Path(f"{SECRET}.json").write_text(json.dumps(incident))
    report = finished([10], verdict=f"ValueError: {SECRET}", incident=f"{SECRET}.json")
    report.caveats = [f"No answer from https://hooks.slack.com/services/T0/B0/{SECRET}."]
    report.nodes.append(NodeReport("", "far", None, "unwatched", f"Bearer {SECRET} was refused"))
    report.notices = [
        Said(0, "capture", "It grew.", [f'Held by   self.users["{SECRET}"].log (list)']),
        Said(0, "job_failed", f"It had HF_TOKEN={SECRET}", [f"Incident: /home/{SECRET}/1.json"]),
    ]
    Path("report.json").write_text(report_files.to_json(report))
    lines = dict(drawn("report.json")["leaks"][0]["lines"])
    assert lines == {"Line": "env.py:7, in step", "Kept in": "self.cache['…'], a dict"}
    assert SECRET not in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("in.json --html in.json", "that is the file to be drawn"),
        ("in.json --html link.html", "that is the file to be drawn"),
        ("in.json --html notes.txt", "that file exists, and is no page"),
        ("in.json --html .", "not a folder"),
        ("in.json --html missing/page.html", "No such file"),
        ("in.json --html page.html --json", "cannot go with"),
        ("notes.txt --html page.html", "it is not JSON"),
        ("cut.json --html page.html", "damaged incident file: its JSON breaks off"),
        ("missing.json --html page.html", "cannot read missing.json"),
        ("--html in.json", "no report in"),
        ("cut.json", "is an incident"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(arguments, words, capsys):
    Path("in.json").write_text(REPORT.read_text())
    Path("link.html").symlink_to("in.json")
    Path("notes.txt").write_text("mine")
    Path("cut.json").write_text(INCIDENT.read_text()[:500])
    before = {path: path.read_text() for path in Path().iterdir()}
    assert cli.main(["report", *arguments.split()]) == 1
    assert words in capsys.readouterr().err
    assert {path: path.read_text() for path in Path().iterdir()} == before


def test_the_page_lies_beside_the_report_unless_that_name_is_the_users(tmp_path):
    report = Report(VERSION, [], "first", exit_status=0)
    for program in ("first", "second"):
        saved = ReportSaver("mine.json").save(replace(report, program=program))
        assert saved[0] == f"Page: {tmp_path}/mine.html"
        assert summary_in(Path("mine.html").read_text())["program"] == program
    Path("mine.html").write_text("my own")
    kept = ReportSaver("mine.json").save(report)[0].removeprefix("Page: ")
    assert Path("mine.html").read_text() == "my own"
    assert kept == str(report_files.kept()[0].with_suffix(".html"))


def test_old_pages_go_with_their_reports(monkeypatch):
    monkeypatch.setattr(report_files, "MOST_KEPT", 2)
    for day in range(4):
        ReportSaver(None).save(Report(VERSION, [], started=86400 * day, exit_status=0))
    names = sorted(os.listdir(report_files.folder()))
    assert [Path(name).suffix for name in names] == [".html", ".json"] * 2


def test_a_fault_in_the_page_does_not_cost_the_report(monkeypatch):
    monkeypatch.setattr(page, "of_run", lambda *_: 1 / 0)
    saved = ReportSaver(None).save(Report(VERSION, [], exit_status=0))
    assert saved[0].startswith("Cannot write the run's page: ZeroDivisionError")
    assert saved[1:] == [f"Report: {report_files.kept()[0]}"]


def test_a_death_names_its_page_last_and_the_page_has_no_argument_or_output(sandbox):
    error = f"RuntimeError: CUDA error: out of memory, with {SECRET}"
    code = f"import sys, time; time.sleep(1); sys.exit({error!r})"
    job = sys.executable, "-c", code, f"--password={SECRET}", SECRET
    run = sandbox.start(*COMMAND, "run", "--", *job, env={"HF_TOKEN": SECRET})
    assert run.wait() == 1
    html = Path(re.search(r"Page: (.*)\n.*Incident: .*\n\Z", run.output)[1]).read_text()
    assert "GPU memory ran out" in summary_in(html)["headline"] and SECRET not in html


def test_a_run_that_is_killed_outright_has_left_its_chart(sandbox):
    sandbox.start(*COMMAND, "run", "--report=r.json", "--", "sleep", "600")
    left = sandbox.dir / "r.html"

    def has_a_chart():
        return left.exists() and any(n["curves"] for n in summary_in(left.read_text())["nodes"])

    wait_for(has_a_chart, "a page with a chart")
    for pid in matching(sandbox, "-f", "exporter (run|watcher)"):
        sandbox.kill(pid)
    summary = drawn(sandbox.dir / "r.json")
    assert summary["headline"].startswith("Its end was not seen")
    assert "sleep" in [each["group"] for each in summary["nodes"][0]["curves"][0]["layers"]]
