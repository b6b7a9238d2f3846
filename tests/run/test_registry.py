"""Which of the listed runs a command may ask, and what is left of them."""

import json

from ray_memory_exporter.run import registry


def test_a_run_in_another_container_is_passed_over_although_its_pid_and_start_match(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "private_folder", lambda create=True: tmp_path)
    with registry.listed("http://127.0.0.1:1", "train.py"):
        assert [job.command for job in registry.running()] == ["train.py"]
        monkeypatch.setattr(registry, "_pid_namespace", lambda: 1)
        assert registry.running() == []


def test_a_run_removes_its_own_files_and_those_of_killed_runs_only(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "private_folder", lambda create=True: tmp_path)
    (tmp_path / "run-killed").mkdir()
    (tmp_path / "run-killed" / "traceback").touch()
    killed = {"url": "", "pid": 2**22 + 1, "started": 0, "command": ""}
    (tmp_path / "run-killed.json").write_text(json.dumps(killed))
    with registry.listed("", "first") as first:
        with registry.listed("", "second") as second:
            (second / "traceback").touch()
        assert set(tmp_path.iterdir()) == {first, first.with_suffix(".json")}
    assert not list(tmp_path.iterdir())
