import json
import subprocess

import pytest

from harness.exporter import COMMAND, Exporter
from harness.synthetic import SyntheticRaylet
from ray_memory_exporter import __version__


def run(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=60)


def test_version_and_help():
    assert run("--version").stdout == f"ray-memory-exporter {__version__}\n"
    words = "status", "explain", "demo", "bundle", "--no-collector.gpu", "--path.procfs"
    shown = run("--help").stdout
    assert [word for word in words if word not in shown] == []


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--no-such-flag", "--no-such-flag"),
        ("--max-processes=-1", "whole number"),
        ("--config.file=/no/such/file", "No such file"),
        ("--ray.token-file=/dev/null", "must hold a token"),
        ("--ray.address=ray://head:10001", "Ray's dashboard"),
        ("--path.procfs=/no/such/folder", "no procfs"),
        ("--web.listen-address=nonsense", "HOST:PORT"),
    ],
)
def test_bad_input_gives_one_line_and_a_failure(argument, cause):
    result = run("--web.listen-address=127.0.0.1:0", argument)
    assert result.returncode != 0
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_collector_that_is_off_publishes_nothing(sandbox):
    SyntheticRaylet(sandbox).add(3)
    flags = "--no-collector.disk", "--no-collector.logs", "--max-processes=2"
    scrape = Exporter(sandbox, *flags).until(lambda s: s.all("process_info"), "the actors")
    assert len(scrape.all("process_memory_bytes")) == 2 and scrape.value("omitted_processes") == 1
    assert "disk" not in scrape.text and "token_overflow" not in scrape.text
    for arguments in ((*flags, "status"), ("status", *flags)):
        report = json.loads(sandbox.run(*COMMAND, *arguments, "--json"))
        # The cap is on Prometheus's series alone, so the three actors and the raylet are all here.
        assert (len(report["processes"]), report["disks"]) == (4, [])
