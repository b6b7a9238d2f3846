"""Which of the listed runs a command may ask."""

from ray_memory_exporter.run import registry


def test_a_run_in_another_container_is_passed_over_although_its_pid_and_start_match(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "private_folder", lambda create=True: tmp_path)
    with registry.listed("http://127.0.0.1:1", "train.py"):
        assert [job.command for job in registry.running()] == ["train.py"]
        monkeypatch.setattr(registry, "_pid_namespace", lambda: 1)
        assert registry.running() == []
