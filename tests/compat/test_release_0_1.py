"""What release 0.1 offered still works.

release-0.1.yaml was taken from that release's code and output, and is never edited to pass a test.
Its exporter wrote the files in incidents/: `worker_crash` and `raylet_gone` beside real Ray, and
the others from made-up readings.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.sandbox import ROOT
from harness.status_reports import ReportedNode, climbing
from ray_memory_exporter import rules
from ray_memory_exporter.cli import main
from ray_memory_exporter.config_loader import load_config
from ray_memory_exporter.incidents import incident
from ray_memory_exporter.incidents.store import Store
from ray_memory_exporter.rules.thresholds import Thresholds
from ray_memory_exporter.snapshot import Event
from ray_memory_exporter.views.metrics import ALL_FAMILIES
from ray_memory_exporter.views.web import tls
from tests.web.clients import Server

HERE = Path(__file__).parent
RELEASED = yaml.safe_load((HERE / "release-0.1.yaml").read_text())
INCIDENTS = sorted((HERE / "incidents").iterdir())


def shape(value, path=""):
    """Each field that is not null, with its type: `scopes[].used_bytes=number`."""
    if isinstance(value, dict):
        return {field for key, each in value.items() for field in shape(each, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for each in value for field in shape(each, f"{path}[]")}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return set() if value is None else {f"{path.lstrip('.')}={kind}"}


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
    assert set(RELEASED["flags"][command]) - set(shown) == set()


def test_config_keys_mean_the_same(tmp_path):
    (tmp_path / "config.yml").write_text(yaml.safe_dump(RELEASED["config"]))
    loaded = json.loads(json.dumps(dataclasses.asdict(load_config(str(tmp_path / "config.yml")))))
    assert RELEASED["config"].items() <= loaded.items()
    assert set(RELEASED["tls_keys"]) <= set(tls.KEYS)


def test_routes_answer_in_the_same_format(sandbox):
    server = Server(sandbox)
    answers = {path: server.get(path) for path in RELEASED["routes"]}
    assert {answer.status for answer in answers.values()} == {200}
    assert {p: each.headers["Content-Type"] for p, each in answers.items()} == RELEASED["routes"]


def test_metrics_keep_their_type_and_exactly_their_labels():
    now = {family.name: [family.kind, *sorted(family.labels)] for family in ALL_FAMILIES}
    assert {name: now.get(name) for name in RELEASED["metrics"]} == RELEASED["metrics"]


def test_alerts_keep_their_severity_and_exactly_their_labels():
    """tests/rules fires each alert, and checks that it has the labels that it declares."""
    declared = {each.name: each.labels for group in rules.groups().values() for each in group}
    written = {r["alert"]: r for g in yaml.safe_load(rules.render())["groups"] for r in g["rules"]}
    for name, (severity, *labels) in RELEASED["alerts"].items():
        assert sorted(declared[name]) == labels, name
        assert written[name]["labels"] == {"severity": severity, "component": "ray-memory"}, name
        assert set(RELEASED["annotations"]) <= set(written[name]["annotations"]), name


def test_bundle_takes_each_threshold_with_its_default_and_writes_each_file(printed, tmp_path):
    thresholds = RELEASED["thresholds"]
    assert {name: getattr(Thresholds(), name) for name in thresholds} == thresholds
    printed("bundle", tmp_path, *(f"--threshold={k}={v / 2}" for k, v in thresholds.items()))
    assert [name for name in RELEASED["bundle_files"] if not (tmp_path / name).is_file()] == []


def test_dashboards_keep_their_uids_and_the_variables_that_links_set():
    boards = (json.loads(path.read_text()) for path in (ROOT / "dashboards").glob("*.json"))
    now = {each["uid"]: {v["name"] for v in each["templating"]["list"]} for each in boards}
    for uid, variables in RELEASED["dashboards"].items():
        assert set(variables) <= now[uid]


def test_status_keeps_its_json_fields():
    events = [Event(1, "host", "ray_oom_kill", 1, pids=(99,))]
    node = ReportedNode([("Env", climbing(20, 1))], events={300: events})
    assert set(RELEASED["status_json"]) - shape(node.report()) == set()


def test_explain_keeps_its_json_fields(printed):
    cases = (ROOT / "tests/explain/cases").glob("*.log")
    answers = [json.loads(printed("explain", "--json", case)) for case in cases]
    assert set(RELEASED["explain_json"]) - shape(answers) == set()


@pytest.mark.parametrize("path", INCIDENTS, ids=lambda path: path.stem)
def test_an_incident_file_opens_whole_and_gives_the_same_answer(printed, tmp_path, path):
    stored = json.loads(path.read_text())
    rewritten = json.loads(incident.encode(incident.parse(path.read_bytes(), path.name)))
    assert shape(stored) - shape(rewritten) == set()
    answer, released = json.loads(printed("explain", "--json", path)), RELEASED["incidents"]
    assert {field: answer[field] for field in released[path.stem]} == released[path.stem]
    assert stored["hostname"] in printed("explain", path)

    file = shutil.copy(path, tmp_path / "incident-20260101T000000Z-abcdef.json")
    (listed,) = Store(str(tmp_path)).read_once(10)
    expected = {field: stored[field] for field in ("time", "event", "verdict")}
    assert (expected | {"file": str(file)}).items() <= listed.items()


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_functions_take_the_same_arguments(name):
    parameters, released = inspect.signature(pkgutil.resolve_name(name)), RELEASED["functions"]
    parameters.bind(*released[name])
    parameters.bind(**dict.fromkeys(released[name]))


def test_modules_still_run(tmp_path):
    def run(module, *arguments):
        command = sys.executable, "-m", f"ray_memory_exporter{module}", *arguments
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    assert run("", "--version").stdout.startswith("ray-memory-exporter ")
    assert run(".rules").stdout == rules.render()
    for folder in ("alerts", "dashboards"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "alerts/alertmanager.yml").unlink()
    run(".bundle")
    assert (tmp_path / "alerts/alertmanager.yml").is_file()
