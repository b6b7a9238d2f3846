"""The Slurm scripts, with stand-ins for squeue, srun and scontrol. The rest is real."""

import json
import os
import shutil
import signal

import pytest

from harness.clean_up import doomed
from harness.cluster import MINIMAL, ray_python
from harness.sandbox import wait_for
from harness.slack import Slack
from harness.tools import program
from tests.deploy.deploying import DEPLOY, listeners, on_loopback, processes, run, until_listening

SLURM = DEPLOY / "slurm"


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


def job(number):
    # The sandbox has no name server, and bash takes HOSTNAME from the environment.
    return {"SLURM_JOB_ID": number, "SLURMD_NODENAME": "gpu-1", "HOSTNAME": "localhost"}


def port_of(directory, number):
    path = directory / f"targets/slurm-{number}-gpu-1.json"
    wait_for(path.exists, path.name, interval=0.05)
    ((target,),) = (group["targets"] for group in json.loads(path.read_text()))
    return int(target.removeprefix("localhost:"))


def test_two_jobs_on_one_node_are_scraped_and_a_test_alert_reaches_slack(sandbox):
    directory = sandbox.dir / "my monitoring"
    (scratch := sandbox.dir / "scratch").mkdir()
    script, local = SLURM / "run-exporter.sh", {"TMPDIR": scratch}
    jobs = [sandbox.start(script, directory, env=job(n) | local) for n in (7, 8)]
    ports = [port_of(directory, number) for number in (7, 8)]
    assert ports[0] != ports[1]
    wait_for(lambda: not doomed(sandbox), "nothing that `pkill -f ray` would match", 10)
    (killed := directory / "targets/slurm-6-gpu-1.json").write_text("[]")
    stand_in(sandbox.dir, "squeue", r"printf '7 RUNNING\n8 RUNNING\n'")
    # Only the waits differ from what a user runs.
    for name in ("prometheus", "alertmanager"):
        shorten = r"""sed -i -E 's/(wait|interval): (15|30)s/\1: 1s/g' "${flag#*=}" """
        loop = f"for flag; do [[ $flag != --config.file=* ]] || {shorten}; done"
        stand_in(sandbox.dir, name, f'{loop}\nexec "{program(name)}" "$@"')

    with Slack(sandbox) as slack:
        (directory / "slack-webhook-url").write_text(slack.url + "\n")
        path = {"PATH": f"{sandbox.dir}:{sandbox.env['PATH']}"}
        before = listeners(sandbox)
        monitoring = sandbox.start(SLURM / "monitoring.sh", directory.name, env=path)
        for port in (9090, 9093):
            until_listening(sandbox, monitoring, port)
        alert = json.dumps([{"labels": {"alertname": "RayMemoryTest"}}])
        sandbox.http(9093, "/api/v2/alerts", "POST", alert, {"Content-Type": "application/json"})
        slack.wait_for("RayMemoryTest")

        # A crashed exporter comes back on its port.
        (first,) = processes(sandbox, "memory-exporter", f":{ports[0]}")
        sandbox.kill(first)

        def scraped():
            body = sandbox.http(9090, "/api/v1/query?query=raymem_scope_info").body
            return all(word in body for word in (b"slurm-7", b"slurm-8", b'"hostname":"gpu-1"'))

        wait_for(scraped, "both jobs in Prometheus")
        wait_for(lambda: sandbox.listening(ports[0]), "the exporter's return")
        assert b"RayOomKill" in sandbox.http(9090, "/api/v1/rules").body
        assert all(map(on_loopback, set(listeners(sandbox)) - set(before)))
    assert not killed.exists()

    for process in (jobs[0], monitoring):
        process.kill(signal.SIGTERM)
        assert process.wait() == 0, process.output
    wait_for(lambda: not sandbox.listening(ports[0]), "the exporter's end")
    assert not sandbox.listening(9090) and not sandbox.listening(9093)
    assert os.listdir(directory / "targets") == ["slurm-8-gpu-1.json"]
    assert [any(folder.glob("history-*")) for folder in scratch.iterdir()] == [True]


@pytest.mark.parametrize(
    ("squeue", "kept"),
    [
        (r"printf '1 PENDING\n12 SUSPENDED\n345 RUNNING\n'", ["12"]),
        ("true", []),
        ("exit 1", ["1", "12", "34"]),
        ("[[ -n $SQUEUE_PARTITION ]] || echo 34 RUNNING", ["34"]),
    ],
)
def test_only_jobs_known_to_have_ended_are_dropped(tmp_path, squeue, kept):
    (targets := tmp_path / "targets").mkdir()
    for name in ("slurm-1-gpu-1", "slurm-12-gpu-1", "slurm-34-gpu-1", "mine"):
        (targets / f"{name}.json").touch()
    stand_in(tmp_path, "squeue", squeue)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SQUEUE_PARTITION": "debug"}
    run(SLURM / "drop-ended-jobs.sh", tmp_path, env=env)
    assert sorted(os.listdir(targets)) == ["mine.json", *(f"slurm-{n}-gpu-1.json" for n in kept)]


@pytest.mark.parametrize(
    ("command", "env", "cause"),
    [
        (["run-exporter.sh", "d"], {}, "SLURM_JOB_ID"),
        (["run-exporter.sh", "d", "--no-such-flag"], job(1), "did not start"),
        (["monitoring.sh"], {}, "usage"),
        (["monitoring.sh", "d"], {}, "d/slack-webhook-url"),
    ],
)
def test_bad_input_is_named(sandbox, command, env, cause):
    process = sandbox.start(SLURM / command[0], *command[1:], env=env)
    assert process.wait() == 1 and cause in process.output
    assert not list(sandbox.dir.glob("d/targets/*"))


@pytest.mark.ray
@pytest.mark.extended
def test_the_example_job_runs_ray_beside_the_exporter_and_keeps_its_exit_status(sandbox):
    directory = sandbox.dir / "ray-memory"
    directory.mkdir()
    shutil.copy(SLURM / "run-exporter.sh", directory)
    stand_in(sandbox.dir, "scontrol", "echo 127.0.0.1")
    small = f"--num-cpus=0 --object-store-memory=80000000 --temp-dir={sandbox.dir}/r"
    small += " --include-dashboard=false"
    stand_in(
        sandbox.dir,
        "srun",
        f'while [[ $1 == --* ]]; do shift; done\n[[ $1 != ray ]] || exec "$@" {small}\nexec "$@"',
    )
    env = job(9) | {"SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_NODELIST": "gpu-1", "RAY_MEMORY_LINGER": 0}
    env["PATH"] = f"{sandbox.dir}:{os.path.dirname(ray_python(MINIMAL))}:{sandbox.env['PATH']}"
    work = "touch began; until [ -e finish ]; do sleep 0.1; done; exit 3"
    batch = sandbox.start("bash", SLURM / "ray.sbatch", "sh", "-c", work, env=env)
    wait_for(lambda: (sandbox.dir / "began").exists() or batch.poll() is not None, "Ray", 240)
    assert batch.poll() is None, batch.output
    port = port_of(directory, 9)
    wait_for(lambda: b"raymem_raylet_up{" in sandbox.http(port, "/metrics").body, "the raylet")
    (sandbox.dir / "finish").touch()
    assert batch.wait() == 3
    assert not os.listdir(directory / "targets")
