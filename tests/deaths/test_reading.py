"""`explain` on incident files. A sample of each format version stays here, unchanged, for ever."""

import copy
import gzip
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.sandbox import ROOT
from ray_memory_exporter.cli import main
from ray_memory_exporter.deaths.incident import VERSION
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.support.errors import UserError
from tests.deaths.scenes import GIB, Scene, event, process, told

SAMPLES = Path(__file__).with_name("samples")
TEXT = (SAMPLES / "version-1.json").read_text()
ANSWER = {
    "cause": "host_memory",
    "culprit_pid": 146,
    "victim_pid": 241,
    "victims": [241, 146],
    "also": [],
    "method": None,
    "gpu_reason": None,
}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(content, *flags):
        path = tmp_path / "pasted"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["explain", str(path), *flags]), *capsys.readouterr()

    return run


def changed(**fields):
    return json.dumps(json.loads(TEXT) | fields)


def test_every_format_version_has_a_sample():
    names = {f"version-{number}.json" for number in range(1, VERSION + 1)}
    assert {path.name for path in SAMPLES.iterdir()} == names


def test_version_1_as_real_ray_left_it(explain):
    status, told, _ = explain(TEXT)
    assert status == 0
    assert told.startswith("Host memory ran out on node-1, at 5.73 GiB of 23.5 GiB (24%), over a")
    assert "RemoteEnv (pid 146, 1.18 GiB) had been growing 52.7 MiB a second for 21 s." in told
    assert "InferenceServer (pid 241, 39.5 MiB): a bystander." in told
    assert "Check RAY_memory_usage_threshold" in told


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(json.loads(TEXT), indent=40, sort_keys=True),
        changed(added_by_a_later_release={"a": 1}),
    ],
    ids=["plain", "gzip", "powershell", "reformatted", "new field"],
)
def test_the_json_has_the_contracts_fields(explain, content):
    status, told, _ = explain(content, "--json")
    assert (status, json.loads(told)) == (0, ANSWER)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT[:2000], "is a damaged incident file: its JSON breaks off at line"),
        (TEXT + TEXT, "holds more than one incident file"),
        (changed(format_version=2, victims=0), "format version 2, and this release reads up to 1"),
        (changed(format_version="1"), "format_version is missing or wrong"),
        (changed(victims=[{"pid": 1}]), "victims[0].memory_bytes is missing or wrong"),
        (changed(time=float("nan")), "time is missing or wrong"),
        (changed(event="other"), "event is missing or wrong"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_cannot_be_read_gives_one_clear_line(explain, content, words):
    status, told, error = explain(content, "--json")
    assert (status, told, error.count("\n")) == (1, "", 1)
    assert words in error


def test_text_from_the_file_stays_text(explain):
    hostile = TEXT.replace("RemoteEnv", r"\u001b[2J\n\ud800 CUDA out of memory. Tried to allocate")
    status, told, _ = explain(hostile)
    assert status == 0
    assert r"\x1b[2J\x0a\ud800" in told
    assert json.loads(explain(hostile, "--json")[1]) == ANSWER


def test_a_log_that_quotes_an_incident_is_read_as_a_log(explain):
    line = json.dumps({"log": TEXT[:80]})
    assert json.loads(explain(f"{line}\n{line}\n", "--json")[1])["cause"] == "none"


def test_of_a_folder_the_newest_is_explained_and_the_rest_listed(tmp_path, capsys):
    names = [f"incident-2026122{day}T000000Z-abcdef.json" for day in range(3)]
    crash = changed(event="worker_crash", verdict="A worker died. It was.", time=1.7e9)
    for name, content in zip(names, (crash, TEXT, "{"), strict=True):
        (tmp_path / name).write_text(content)
    assert main(["explain", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Host memory ran out on node-1")
    assert out.endswith(f"Earlier    {names[0]}: A worker died\n")
    assert f"skipped {names[2]}" in err


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*path, key)
        if isinstance(item, dict | list) and key != "history":
            yield from places(item, (*path, key))


SAMPLE = json.loads(TEXT)
ODD = [None, True, 0, -1, 1e-320, 1e19, 10**400, float("inf"), "", "x", [], [None], {}]


@settings(max_examples=300)
@given(
    st.sampled_from(list(CAUSES)),
    st.lists(st.tuples(st.sampled_from(list(places(SAMPLE))), st.sampled_from(ODD)), max_size=2),
)
def test_no_damage_gives_a_traceback(kind, damage):
    incident = copy.deepcopy(SAMPLE) | {"event": kind}
    for (*parents, last), value in sorted(damage, key=lambda each: -len(each[0])):
        inside = incident
        for key in parents:
            inside = inside[key]
        inside[last] = copy.deepcopy(value)
    try:
        checked = told(incident)
    except UserError as error:
        assert damage, error
    else:
        assert "\nTry " in checked.text()
        assert list(checked.death.as_json()) == list(ANSWER)


def test_the_manual_names_every_field_and_event():
    scene = Scene()
    for size in (1, 2):
        scene.step([process(7, "Env", size * GIB)])
    scene.step([], event("ray_oom_kill", 7))
    keys = {key for each in (SAMPLE, scene.only) for *_, key in places(each)}
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "formats.md").read_text()))
    assert {key for key in keys if isinstance(key, str)} | set(CAUSES) <= documented
