"""What goes to a cluster's nodes, and what is refused. test_cluster.py has the real thing."""

import io
import subprocess
import sys
import zipfile

import pytest

from harness.cluster import MINIMAL, NEWEST, ray_python
from harness.exporter import COMMAND
from harness.sandbox import ROOT
from ray_memory_exporter.agent.plan import OWN_LINE
from ray_memory_exporter.run.cluster import parcel
from ray_memory_exporter.run.cluster.carrier import program_of
from ray_memory_exporter.support import text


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
        ("uv run --python /usr/bin/python3 --with secret.whl train.py", "train.py"),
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


OWN_ENVIRONMENTS = """
import json, ray
from ray.runtime_env import RuntimeEnv
from ray_memory_exporter.agent import own_environments, plan
from ray._private import auto_init_hook
auto_init_hook.enable_auto_connect = False
ray.remote_function.RemoteFunction._remote = auto_init_hook.wrap_auto_init(lambda _, **kw: kw)
def task(**fields):
    return ray.remote(runtime_env=fields)(lambda: 0)
def sent(task):
    info = json.loads(task.remote()["serialized_runtime_env_info"])
    return json.loads(info["serializedRuntimeEnv"])
ours, own = "gcs://_ray_pkg_1.zip", "gcs://_ray_pkg_2.zip"
before_init = [
    task(py_modules=[own]),
    task().options(runtime_env={"image_uri": "x"}),
    task(env_vars={"A": "1"}),
]
own_environments.start(plan.Plan("id", "", ours, "", True, "", 0, 0), None)
expected = [
    {"py_modules": [ours, own]}, {"image_uri": "x", "py_modules": None}, {"env_vars": {"A": "1"}}
]
assert list(map(sent, before_init)) == expected
assert sent(task(py_modules=[own])) == expected[0]
assert json.loads(RuntimeEnv(py_modules=[own]).serialize()) == expected[0]  # as for an actor
own_environments.stop()
assert sent(before_init[0]) == {"py_modules": [own]}
"""


@pytest.mark.extended
@pytest.mark.parametrize("version", [NEWEST, MINIMAL])
def test_an_own_environment_keeps_the_parcel_unless_it_names_an_image(sandbox, version):
    path = {"PYTHONPATH": ROOT / "exporter"}
    sandbox.run(ray_python(version), "-c", OWN_ENVIRONMENTS, env=path)
