"""The reference pages stay in step with the code."""

import re

import pytest

from harness.sandbox import ROOT
from ray_memory_exporter.model import blind_spots
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.settings import load_config
from scripts import doc_tables

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def page(name):
    return (ROOT / "docs" / name).read_text()


def table(text, heading):
    """The cells of the rows in the first table whose head starts with `heading`."""
    lines = text[text.index(f"| {heading} |") :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def test_each_event_is_documented():
    assert {row[0].strip("`") for row in table(page("metrics.md"), "Event")} == set(COUNTED_EVENTS)


def test_each_blind_spot_is_documented_with_whether_it_is_a_failure():
    rows = table(page("troubleshooting.md"), "Reason")
    documented = {name: bool(row[1]) for row in rows for name in re.findall(r"\w+", row[0])}
    assert documented == {
        reason: blind_spots.Blind(reason, "", "").spot("").failure for reason in blind_spots.REASONS
    }


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_generated_tables_are_current(path):
    text = path.read_text()
    assert doc_tables.fill(text) == text, "run make generate"


def test_the_example_config_loads(tmp_path):
    (tmp_path / "c.yml").write_text(page("configuration.md").split("```yaml")[1].split("```")[0])
    assert all(vars(load_config(str(tmp_path / "c.yml"))).values())


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
