import errno
import json
import os
import subprocess
import sys
import threading

import pytest

from harness.sandbox import wait_for
from ray_memory_exporter.cli import main
from ray_memory_exporter.deaths import store
from ray_memory_exporter.deaths.store import MAX_FILES, Store
from ray_memory_exporter.settings import default_directory
from tests.deaths.scenes import Scene, event


def started(directory):
    kept = Store(str(directory))
    kept.start()
    return kept, Scene(save=kept.save)


def newest_file(kept, scene):
    def found():
        return next((e["file"] for e in kept.listing() if e["time"] == scene.now), None)

    return wait_for(found, "the file", interval=0.005)


def crash(kept, scene):
    scene.step([], event("worker_crash", 7), seconds=1000)
    return newest_file(kept, scene)


def test_the_folder_is_made_when_needed_and_only_its_own_oldest_files_go(tmp_path):
    folder = tmp_path / "a" / "b"
    kept, scene = started(folder)
    assert (kept.read_once(10), os.listdir(tmp_path)) == ([], [])
    paths = [crash(kept, scene)]
    (folder / "incident-notes.json").write_text("mine")
    abandoned = folder / ".incident-20200101T000000Z-abcdef.json.part"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    paths += [crash(kept, scene) for _ in range(MAX_FILES + 2)]
    assert sorted(map(str, folder.iterdir())) == [*paths[3:], str(folder / "incident-notes.json")]
    assert [entry["file"] for entry in kept.listing()] == paths[:-21:-1]
    assert Store(str(folder)).read_once(10) == kept.listing()


def test_a_crash_loop_does_not_push_out_a_memory_kill(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILES", 4)
    kept, scene = started(tmp_path)
    scene.step([], event("ray_oom_kill", 7))
    kill = newest_file(kept, scene)
    crashes = [crash(kept, scene) for _ in range(6)]
    assert sorted(map(str, tmp_path.iterdir())) == [kill, *crashes[-3:]]


def test_a_hung_disk_holds_up_neither_the_verdict_nor_the_list(tmp_path, monkeypatch, caplog):
    answers = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: answers.wait(60))
    kept, scene = started(tmp_path)
    for pid in (7, 8):
        scene.step([], event("worker_crash", pid))
    (entry,) = wait_for(kept.listing, "the list")
    assert (entry["file"], list(tmp_path.glob("incident*"))) == ("", [])
    assert caplog.messages[-1].startswith(f"Incident, updated: {entry['verdict']}\n")
    assert not kept.flush(0.01)
    answers.set()
    assert kept.flush(30)
    (path,) = tmp_path.glob("incident*")
    assert len(json.loads(path.read_text())["victims"]) == 2


def test_a_full_disk_costs_the_file_only_until_it_has_room(sandbox, monkeypatch, caplog):
    monkeypatch.setattr(store, "_RETRY_SECONDS", 0.05)
    sandbox.run("sh", "-c", "mkdir disk && mount -t tmpfs -o size=64k tmpfs disk")
    disk = sandbox.path(sandbox.dir / "disk")
    (disk / "spilled").write_bytes(bytes(64 << 10))
    kept, scene = started(disk)
    scene.step([], event("worker_crash", 7))
    wait_for(lambda: "No space left on device" in caplog.text, "the warning")
    assert "Incident: A worker died" in caplog.text
    (disk / "spilled").unlink()
    path = newest_file(kept, scene)
    assert list(map(str, disk.iterdir())) == [path]
    assert caplog.text.count("Cannot write") == 1


def test_incidents_wait_out_a_long_fault_and_a_stop_tries_once_more(tmp_path):
    (folder := tmp_path / "incidents").touch()
    kept, scene = started(folder)
    for event_name in ("ray_oom_kill", *["worker_crash"] * (MAX_FILES + 5)):
        scene.step([], event(event_name, 7), seconds=1000)
    assert not kept.flush(30)
    assert [spot.reason for spot in kept.blind_spots()] == ["incidents_not_saved"]
    folder.unlink()
    assert kept.flush(30) and not kept.blind_spots()
    events = [json.loads(path.read_text())["event"] for path in sorted(folder.iterdir())]
    assert events == ["ray_oom_kill", *["worker_crash"] * (MAX_FILES - 1)]


def test_a_flush_does_not_settle_for_a_try_that_began_before_it(tmp_path, monkeypatch):
    kept, scene = started(tmp_path)
    writing, flushing, sync = threading.Event(), threading.Event(), os.fsync

    def failing_once_a_flush_waits(descriptor):
        if writing.is_set():
            return sync(descriptor)
        writing.set()
        flushing.wait(30)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", failing_once_a_flush_waits)
    scene.step([], event("worker_crash", 7))
    assert writing.wait(30)
    threading.Timer(0.1, flushing.set).start()
    assert kept.flush(30)
    assert len(list(tmp_path.glob("incident*"))) == 1


def test_an_unsaved_incident_is_reported_though_a_later_one_was_saved(tmp_path, monkeypatch):
    kept, replace = Store(str(tmp_path)), os.replace
    scene = Scene(save=kept.save)
    for _ in range(2):
        scene.step([], event("worker_crash", 7), seconds=1000)
    first = []

    def refusing_the_first(partial, path):
        first.append(path)
        if path == first[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(partial, path)

    monkeypatch.setattr(os, "replace", refusing_the_first)
    kept.start()
    assert not kept.flush(30)
    assert len(list(tmp_path.glob("incident*"))) == 1
    assert [spot.reason for spot in kept.blind_spots()] == ["incidents_not_saved"]


def test_files_that_cannot_be_read_just_now_are_not_pruned_and_are_listed_later(
    tmp_path, monkeypatch
):
    kept, scene = started(tmp_path)
    paths = [crash(kept, scene) for _ in range(3)]
    monkeypatch.setattr(store, "MAX_FILES", 2)
    monkeypatch.setattr(store, "_RETRY_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(store, "parse_summary", lambda *_: os.close(-1))
        paths.append(crash(kept, scene))
        again, _ = started(tmp_path)
        assert again.read_once(10) == []
    assert sorted(map(str, tmp_path.iterdir())) == paths
    wait_for(lambda: len(again.listing()) == 4, "the list", 10)


def test_one_file_that_cannot_be_read_at_the_start_is_listed_later(tmp_path, monkeypatch):
    kept, scene = started(tmp_path)
    crash(kept, scene)
    crash(kept, scene)
    failures, parse = [OSError()], store.parse_summary

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return parse(*arguments)

    monkeypatch.setattr(store, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(store, "parse_summary", failing_once)
    again, _ = started(tmp_path)
    wait_for(lambda: len(again.listing()) == 2, "both")


def test_an_unusable_folder_is_reported_before_any_death(tmp_path, caplog):
    (tmp_path / "file").touch()
    started(tmp_path / "file" / "incidents")
    wait_for(lambda: "file is not a writable folder" in caplog.text, "the warning")


def test_status_lists_the_newest_first_and_skips_what_it_cannot_read(tmp_path):
    kept, scene = started(tmp_path)
    older, newer = crash(kept, scene), crash(kept, scene)
    for number, content in enumerate(["{", "[]", '{"event": 1}', "[" * 100_000]):
        (tmp_path / f"incident-20990101T000000Z-00000{number}.json").write_text(content)
    os.mkfifo(tmp_path / "incident-20990101T000000Z-ffffff.json")

    def status(*flags):
        command = sys.executable, "-m", "ray_memory_exporter", "status", *flags
        quiet = "--no-collector.owned_objects", "--no-collector.logs"
        return subprocess.run([*command, *quiet], capture_output=True, text=True)

    listed = json.loads(status(f"--incidents.directory={tmp_path}", "--json").stdout)["incidents"]
    assert [entry["file"] for entry in listed] == [newer, older]
    assert list(listed[0])[:4] == ["file", "time", "event", "verdict"]
    table = status(f"--incidents.directory={tmp_path}").stdout
    assert f"ago: {listed[0]['verdict']}\n  ray-memory-exporter explain {newer}\n" in table
    assert "must not be empty" in status("--incidents.directory=").stderr


@pytest.mark.parametrize(
    ("state", "expected"),
    [("/state", "/state"), ("", "/home/a/.local/state"), ("relative", "/home/a/.local/state")],
)
def test_the_default_folder(monkeypatch, state, expected):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_STATE_HOME", state)
    assert default_directory() == f"{expected}/ray-memory-exporter/incidents"


def test_a_new_run_lists_only_its_own_job(tmp_path):
    crash(*started(tmp_path))
    kept = Store(str(tmp_path), is_for_one_job=True)
    kept.start()
    scene = Scene(save=kept.save)
    scene.step(seconds=5)
    own = crash(kept, scene)
    assert [entry["file"] for entry in kept.listing()] == [own]


@pytest.mark.parametrize(("others", "incidents"), [((7,), 1), ((7, 8), 1), ((8,), 2)])
def test_a_kill_that_a_server_and_run_both_saw_is_one_incident(tmp_path, capsys, others, incidents):
    server = Store(str(tmp_path))
    run = Store(str(tmp_path), is_for_one_job=True)
    for kept, late, scope, victims in ((run, 3, "job", others), (server, 1, "host", (7,))):
        kept.start()
        scene = Scene(save=kept.save)
        scene.step([], event("ray_oom_kill", *victims, scope=scope), seconds=late)
        assert kept.flush(10)
    listed = Store(str(tmp_path)).read_once(10)
    assert len(listed) == len(server.listing()) == incidents
    assert sorted(each["pid"] for one in listed for each in one["victims"]) == sorted({7, *others})
    assert main(["explain", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("Host memory ran out") == incidents
