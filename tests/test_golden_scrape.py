"""One whole scrape of a made-up node. UPDATE_GOLDEN=1 rewrites the expected text."""

import os
import re
from pathlib import Path

from harness.fixture_tree import GIB, FixtureTree

GOLDEN = Path(__file__).with_name("golden") / "scrape.txt"
JOB = "/system.slice/slurmstepd.scope/job_42"
# These values come from the clock.
TIMED = re.compile(
    r"^(raymem_(?:collector_(?:duration|last)|last_event|forecast_t)\S+) \S+$", re.MULTILINE
)


def test_a_scrape_of_the_fixture_tree_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "gpu-7")
    tree, in_job = FixtureTree(tmp_path), f"0::{JOB}"
    tree.cgroup(2, JOB, limit=64 * GIB, charged=32 * GIB)
    tree.raylet(cgroup=in_job, size=GIB // 8)
    tree.process(200, "python", "python", "train.py", size=9 * GIB, cgroup=in_job)
    tree.process(300, "postgres", size=20 * GIB)
    tree.process(301, 'a"b\\c', size=GIB)
    tree.process(302, "cron", size=1 << 20)
    tree.scrape()
    tree.kernel_kills(8)
    text = TIMED.sub(r"\1 TIME", tree.scrape().text)
    text = re.sub(r'version="[^"]+"', 'version="VERSION"', text)
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert sorted(text.splitlines()) == sorted(GOLDEN.read_text().splitlines())
