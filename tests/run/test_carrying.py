"""What goes to a cluster's nodes, and what is refused. test_cluster.py has the real thing."""

import io
import json
import subprocess
import sys
import zipfile

import pytest

from harness.exporter import COMMAND
from ray_memory_exporter.agent import carry
from ray_memory_exporter.agent.plan import OWN_LINE, Plan
from ray_memory_exporter.run.cluster import parcel
from ray_memory_exporter.run.cluster.carrier import program_of
from ray_memory_exporter.support import text

PLAN = Plan("id", "train.py", "gcs://_ray_pkg_1.zip", "", True, "", 0, 0)


def test_a_watcher_needs_nothing_but_the_parcel(tmp_path):
    packed = parcel.pack(parcel.pure_files(parcel.WATCHERS_LIBRARIES))
    assert packed == parcel.pack(parcel.pure_files(parcel.WATCHERS_LIBRARIES))
    zipfile.ZipFile(io.BytesIO(packed.content)).extractall(tmp_path)
    assert not list(tmp_path.rglob("*.so"))
    modules = "run.cluster.node_watcher", "run.cluster.job_log", "explain.from_log"
    modules += "guard.runner", "why.automatic", "sources.nvml_helper"
    code = "import cattrs" + "".join(f", ray_memory_exporter.{each}" for each in modules)
    subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=tmp_path / "library", check=True)


def test_our_lines_in_a_log_are_known_by_the_same_mark_everywhere():
    assert OWN_LINE == text.OWN_LINE


@pytest.mark.parametrize(
    ("entrypoint", "program"),
    [
        ("python train.py --key secret", "train.py"),
        ("A=secret python3 -u -m verl.trainer.main_ppo a=b", "verl.trainer.main_ppo"),
        ("uv run --isolated src/my-train.py", "my-train.py"),
        ("TOKEN=secret bash go.sh", "bash"),
        ("python -c 'print(\"secret.py\")'", "python"),
        ("echo 'secret", "job"),
        ("", "job"),
    ],
)
def test_a_job_is_named_by_its_program_alone(entrypoint, program):
    assert program_of(entrypoint) == program


@pytest.mark.parametrize("flag", ["--guard.hook=/bin/true", "--path.procfs=/proc"])
def test_a_flag_that_cannot_hold_on_the_nodes_is_refused_at_the_start(sandbox, flag):
    run = sandbox.start(*COMMAND, "run", flag, "--", "touch", "job", "submit")
    assert run.wait() == 1 and f"{flag.partition('=')[0]} cannot hold" in run.output
    assert not (sandbox.dir / "submit").exists()


def test_an_actors_own_environment_keeps_the_parcel_unless_it_names_an_image(monkeypatch):
    class Environment(dict):
        def serialize(self):
            return json.dumps(self)

    def sent(**fields):
        return json.loads(Environment(fields).serialize())

    carry._hook_serialize(Environment)
    assert sent(py_modules=["own"]) == {"py_modules": ["own"]}
    monkeypatch.setattr(carry, "_plan", PLAN)
    assert sent(py_modules=["own"]) == {"py_modules": [PLAN.parcel, "own"]}
    assert sent(pip=["x"]) == {"pip": ["x"]}
    assert sent(image_uri="x") == {"image_uri": "x", "py_modules": None}
