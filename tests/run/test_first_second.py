"""The job starts while the watcher is still being imported, and nothing of that time is lost."""

import sys

import pytest

from harness.run import Run

ASKS_AT_ONCE = """
import os, urllib.request
print(urllib.request.urlopen(os.environ["RAY_MEMORY_EXPORTER_URL"] + "/metrics").status)
"""


def test_a_job_that_ends_at_once_has_a_report_and_no_pass(sandbox):
    run = Run(sandbox, ("true",), "--max-growth=1MiB/min")
    assert run.wait() == 4
    assert (run.report["program"], run.report["exit_status"]) == ("true", 0)
    assert run.report["gate"]["outcome"] == "too_short"


def test_the_page_that_is_named_answers_a_job_that_asks_at_once(sandbox):
    run = Run(sandbox, (sys.executable, "-c", ASKS_AT_ONCE))
    assert run.wait() == 0
    assert run.said[0].startswith("Live page: http://127.0.0.1:")
    assert "\n200\n" in run.process.output


def test_a_peak_counts(sandbox):
    run = Run(sandbox, (sys.executable, "-S", "-c", "b'x' * (100 << 20)"))
    assert run.wait() == 0
    assert run.report["peak_bytes"] > 100 << 20


def test_a_line_of_output_counts(sandbox):
    line = (
        "ValueError: This model's maximum context length is 4096 tokens. However, you requested"
        " 5000 tokens (4000 in the messages, 1000 in the completion)."
    )
    run = Run(sandbox, ("echo", line))
    assert run.wait() == 0
    assert run.report["events"] == {"token_overflow": 1}


HOLDS_THE_IMPORT_UNTIL_THE_JOB_RUNS = """
import os, sys, time
class Finder:
    def find_spec(self, name, *_):
        while name == "ray_memory_exporter.monitor" and not os.path.exists("started"):
            time.sleep(0.01)
sys.meta_path.insert(0, Finder())
"""


@pytest.mark.extended
def test_no_flag_makes_the_job_wait_for_the_exporter(sandbox):
    (sandbox.dir / "sitecustomize.py").write_text(HOLDS_THE_IMPORT_UNTIL_THE_JOB_RUNS)
    (sandbox.dir / "hook").write_text("http://127.0.0.1:9/")
    (sandbox.dir / "config.yml").write_text("patterns: [{event: oops, regex: oops}]")
    (sandbox.dir / "web.yml").write_text("http_server_config: {headers: {X-Frame-Options: deny}}")
    flags = "--slack.webhook-file=hook", "--config.file=config.yml", "--web.config.file=web.yml"
    flags += "--web.listen-address=127.0.0.1:20500", "--guard.restart=*", "--guard.hook=true"
    job = "sh", "-c", "touch started; echo oops"
    run = Run(sandbox, job, *flags, env={"PYTHONPATH": sandbox.dir})
    assert run.wait(30) == 0
    assert run.said[0] == "Live page: http://127.0.0.1:20500"
    assert run.report["events"] == {"oops": 1}
