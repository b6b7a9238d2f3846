"""What the user docs of release 0.2 promise still exists, and stored incidents still open.

Release 0.1 wrote the files in incidents/: `worker_crash` and `raylet_gone` beside real Ray, and
the others from made-up readings.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from harness.sandbox import ROOT
from harness.status_reports import ReportedNode, climbing
from ray_memory_exporter.bundle.thresholds import DEFAULTS
from ray_memory_exporter.cli import main
from ray_memory_exporter.deaths import incident_file
from ray_memory_exporter.deaths.store import Store
from ray_memory_exporter.model.snapshot import Event
from ray_memory_exporter.settings import ConfigFile
from ray_memory_exporter.views.metrics import ALL_FAMILIES
from ray_memory_exporter.views.web import tls
from scripts import doc_tables
from tests.test_docs import page, table
from tests.web.clients import Server

HERE = Path(__file__).parent
RELEASED = yaml.safe_load((HERE / "release-0.2.yaml").read_text())
ANSWERS = yaml.safe_load((HERE / "incident-answers.yaml").read_text())
G = "scope, ray_session, role, group"
P = f"{G}, node_id, pid, actor_id"
LABEL_SETS = {"G": G, "P": P, "W": f"alertname, {P}, gpu, uuid, device"}


def labels(text):
    return set(re.findall(r"\w+", re.sub("[GPW]", lambda letter: LABEL_SETS[letter[0]], text)))


def fields(value, path=""):
    """(path, key) for each key of each object: ("scopes.exhaustion", "time")."""
    if isinstance(value, list):
        return {field for each in value for field in fields(each, path)}
    if isinstance(value, dict):
        inner = (fields(each, f"{path}.{key}".lstrip(".")) for key, each in value.items())
        return {(path, key) for key in value}.union(*inner)
    return set()


def promised(name):
    return {(path, key) for path, keys in RELEASED[name].items() for key in keys.split()}


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        try:
            assert main([str(each) for each in arguments]) == 0
        except SystemExit as end:
            assert end.code == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_and_flags_are_in_the_help(printed, command):
    assert command in printed("--help")
    shown = re.findall(r"--[\w.-]*\w", printed(*command.split(), "--help"))
    assert set(RELEASED["flags"][command].split()) - set(shown) == set()


def test_config_keys_exist():
    now = {key.strip("`") for key, *_ in doc_tables.keys_of(ConfigFile)}
    assert set(RELEASED["config_keys"].split()) - now == set()
    assert set(RELEASED["tls_keys"].split()) <= set(tls.KEYS)


def test_routes_answer_in_the_same_format(sandbox):
    server = Server(sandbox)
    answers = {path: server.get(path) for path in RELEASED["routes"]}
    assert {answer.status for answer in answers.values()} == {200}
    assert {p: each.headers["Content-Type"] for p, each in answers.items()} == RELEASED["routes"]


def test_metrics_keep_exactly_their_labels():
    now = {family.name: set(family.labels) for family in ALL_FAMILIES}
    for name, own in RELEASED["metrics"].items():
        assert now[name] == labels(own), name


def test_alerts_keep_their_severity_and_exactly_their_labels():
    """tests/rules fires each alert, and checks it against this table of the manual."""
    now = {row[0].strip("`"): f"{row[1]}, {row[2]}" for row in table(page("alerts.md"), "Alert")}
    for name, own in RELEASED["alerts"].items():
        assert labels(now[name]) == labels(own), name


def test_bundle_takes_each_threshold_with_its_default_and_writes_each_file(printed, tmp_path):
    thresholds = RELEASED["thresholds"]
    assert thresholds.items() <= DEFAULTS.by_name().items()
    printed("bundle", tmp_path, *(f"--threshold={k}={v / 2}" for k, v in thresholds.items()))
    assert [n for n in RELEASED["bundle_files"].split() if not (tmp_path / n).is_file()] == []


def test_dashboards_keep_their_uids_and_the_variables_that_links_set():
    boards = (json.loads(path.read_text()) for path in (ROOT / "dashboards").glob("*.json"))
    now = {(each["uid"], v["name"]) for each in boards for v in each["templating"]["list"]}
    assert promised("dashboards") - now == set()


def test_status_and_explain_keep_their_json_fields(printed):
    events = [Event(1, "host", "ray_oom_kill", 1, pids=(99,))]
    node = ReportedNode([("Env", climbing(65, 30))], events={300: events})
    assert promised("status_json") - fields(node.report()) == set()
    answer = printed("explain", "--json", ROOT / "tests/explain/cases/env-actor-leak.log")
    assert promised("explain_json") - fields(json.loads(answer)) == set()


@pytest.mark.parametrize("name", ANSWERS)
def test_an_incident_file_opens_whole_and_gives_the_same_answer(printed, tmp_path, name):
    path = HERE / "incidents" / f"{name}.json"
    stored = json.loads(path.read_text())
    rewritten = json.loads(incident_file.encode(incident_file.parse(path.read_bytes(), path.name)))
    assert fields(stored) - fields(rewritten) == set()
    assert ANSWERS[name].items() <= json.loads(printed("explain", "--json", path)).items()
    assert stored["hostname"] in printed("explain", path)

    file = shutil.copy(path, tmp_path / "incident-20260101T000000Z-abcdef.json")
    (listed,) = Store(str(tmp_path)).read_once(10)
    expected = {field: stored[field] for field in ("time", "event", "verdict")}
    assert (expected | {"file": str(file)}).items() <= listed.items()
