"""The job starts while the watcher is still being imported, and nothing of that time is lost."""

import sys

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
