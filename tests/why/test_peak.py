"""`why` on an actor whose memory is a call's peak."""

import json
from dataclasses import replace

import pytest

from harness.reported_job import GIB, ReportedJob
from ray_memory_exporter import cli
from ray_memory_exporter.commands import why
from ray_memory_exporter.monitor import Moment
from ray_memory_exporter.why import peak, wording
from ray_memory_exporter.why.finding import Finding


def test_a_peak_that_is_warned_of_is_named_and_nothing_is_traced(monkeypatch, capsys):
    job = ReportedJob().saving(range(30, 50, 2))
    monkeypatch.setattr(why, "_reports", lambda: [job.report()])
    monkeypatch.setattr(why.Monitor, "read_once", lambda _: Moment(job.snapshot, job.outlook))
    monkeypatch.setattr(why, "capture", None)
    assert cli.main(["why"]) == 0
    headline, kind, advice = capsys.readouterr().out.splitlines()
    assert headline.startswith("Trainer.save_checkpoint (rank 0) adds 48.0 GiB, and 2.00 GiB more")
    assert "peak" in kind and "in pieces" in advice
    assert cli.main(["why", "Trainer", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["pid"], found["kind"], found["method"]) == (
        100,
        "peak",
        "Trainer.save_checkpoint",
    )


def test_the_rank_that_does_not_save_has_no_peak():
    job = ReportedJob().saving([30] * 3)
    assert [len(peak.peaks([each], [job.report()])) for each in job.sizes] == [1, 0]


@pytest.mark.parametrize(
    ("seen", "has_growth", "kind"),
    [
        ({}, False, "peak"),
        ({}, True, "retained"),
        ({"method": "Trainer.step"}, False, "retained"),
        ({"grew_bytes": 60 * GIB}, False, "retained"),
        ({"seconds": 300}, False, "retained"),
        ({"kind": "none"}, False, "none"),
    ],
)
def test_only_growth_that_was_that_one_call_is_no_leak(seen, has_growth, kind):
    job = ReportedJob().saving([30] * 3)
    (known,) = peak.peaks([job.saver], [job.report()])
    finding = Finding(100, "Trainer", 5, 20 * GIB, "retained", method="Trainer.save_checkpoint")
    finding = peak.with_peak(replace(finding, **seen), known, has_growth)
    assert finding.kind == kind
    said = " ".join([wording.headline(finding), *wording.details(finding, 1)])
    assert ("save_checkpoint (rank 0) adds" in said) == (not has_growth)
