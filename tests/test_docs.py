"""The manual stays in step with the code, and its links resolve."""

import re
from typing import get_args

import pytest

from harness.sandbox import ROOT
from ray_memory_exporter import cli
from ray_memory_exporter.guard.policy import Objection
from ray_memory_exporter.model import blind_spots
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.settings import ConfigFile, load_config
from scripts import doc_tables

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
NAMING_PAGES = [
    "alerts",
    "benchmarks",
    "dashboards",
    "deploy",
    "exporter",
    "harness",
    "lab",
    "scripts",
]


def page(name):
    return (ROOT / "docs" / name).read_text()


def table(text, heading):
    """The cells of the rows in the first table whose head starts with `heading`."""
    lines = text[text.index(f"| {heading} |") :].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def names(text):
    return re.findall(r"`(\w+)`", text)


def anchors(path):
    """The ids that GitHub gives a page's headings."""
    prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(link, source):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors(target))


def test_each_event_is_documented():
    rows = table(page("metrics.md"), "Event")
    assert {name for row in rows for name in names(row[0])} == set(COUNTED_EVENTS)


def test_each_blind_spot_is_documented_with_whether_it_is_a_failure():
    rows = table(page("troubleshooting.md"), "What is missing")
    documented = {name: name in names(row[1]) for row in rows for name in names(" ".join(row))}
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


def test_each_config_key_and_refusal_of_the_guard_is_documented():
    keys = {key.strip("`").rpartition(".")[2] for key, *_ in doc_tables.keys_of(ConfigFile)}
    assert keys <= set(re.findall(r"(\w+)`", page("configuration.md") + page("alerts.md")))
    assert set(get_args(Objection)) <= set(names(page("guard.md")))


def test_each_flag_of_the_server_is_documented():
    text = page("configuration.md").replace("[no-]", "") + page("guard.md")
    flags = {name for each in cli.build_parser([])._actions for name in each.option_strings[:1]}
    missing = {flag for flag in flags if flag not in text and "collector." not in flag}
    assert missing - {"--version"} == set()


def test_links_lead_to_a_file_and_a_heading():
    broken = [
        (path.name, link)
        for path in (*PAGES, *(ROOT / "alerts/runbooks").glob("*.md"))
        for link in re.findall(r"\]\((?!https?:)([^)]+)", path.read_text())
        if not resolves(link, path)
    ]
    assert broken == []


def test_pages_that_code_and_deployment_files_name_exist():
    named = [
        (str(path.relative_to(ROOT)), link)
        for folder in NAMING_PAGES
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and path.suffix != ".pyc"
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text("latin-1"))
    ]
    assert named
    assert [each for each in named if not resolves(each[1], ROOT / "README.md")] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [path.name for path in PAGES[2:] if f"(docs/{path.name}" not in readme] == []
