import re

import pytest
import yaml

from ray_memory_exporter.bundle import rules
from ray_memory_exporter.cli import COMMANDS
from ray_memory_exporter.support import shipped

RUNBOOKS = sorted(shipped.folder("runbooks").iterdir())


def test_alerts_and_runbooks_match_one_to_one():
    linked = {
        rule["alert"]: rule["annotations"]["runbook_url"]
        for group in yaml.safe_load(rules.render(runbook_url="https://wiki/ray"))["groups"]
        for rule in group["rules"]
        if "alert" in rule
    }
    assert linked == {path.stem: f"https://wiki/ray/{path.name}" for path in RUNBOOKS}


@pytest.mark.parametrize("path", RUNBOOKS, ids=lambda path: path.stem)
def test_a_runbook_has_its_four_parts_and_reads_as_plain_text(path):
    text = path.read_text(encoding="ascii")
    assert re.findall(r"(?m)^#+ (.*)\n\n(?=.)", text) == [
        path.stem,
        "Meaning",
        "Impact",
        "Diagnosis",
        "Mitigation",
    ]
    assert max(map(len, text.splitlines())) <= 105
    assert set(re.findall(r"\w+\.md", text)) <= {other.name for other in RUNBOOKS}


@pytest.mark.parametrize("path", RUNBOOKS, ids=lambda path: path.stem)
def test_a_runbook_needs_only_a_terminal(path):
    text = path.read_text(encoding="ascii")
    diagnosis = text.split("## Diagnosis")[1].split("## Mitigation")[0]
    assert re.search(r"`(ray-memory-exporter|curl|grep) ", diagnosis)
    assert not re.search(r"(?i)dashboard|grafana", diagnosis)
    assert set(re.findall(r"ray-memory-exporter ([a-z-]+)", text)) <= set(COMMANDS)
