"""Real Ray saves to a small tmpfs, which only the job's own mount namespace has."""

import json
import sys

import pytest

from harness.cluster import Cluster
from harness.exporter import COMMAND, MIB, Exporter
from harness.sandbox import wait_for

pytestmark = [pytest.mark.ray, pytest.mark.slow]

SAVE = 40 * MIB
WARNING = {"name": "warning_timestamp_seconds", "alertname": "RayDiskRunningOut"}
MOUNT = "mkdir runs && mount -t tmpfs -o size=140m tmpfs runs"
TRAINER = f"""
import contextlib, os, subprocess, traceback

@ray.remote(num_cpus=0)
class Trainer:
    def save_checkpoint(self, step, keep=100, in_child=False):
        try:
            if in_child:
                subprocess.run("head -c {SAVE} /dev/zero >runs/new", shell=True, check=True)
            else:
                with open("runs/new", "wb") as file:
                    file.write(bytes({SAVE}))
        except OSError:
            os.remove("runs/new")
            traceback.print_exc()
            raise
        os.rename("runs/new", f"runs/{{step}}")
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"runs/{{step - keep}}")

trainer = Trainer.remote()
"""


@pytest.mark.parametrize("in_child", [False, True])
def test_a_rotation_is_silent_and_kept_saves_are_warned_of_before_one_fails(sandbox, in_child):
    alone = "unshare", "--mount", "sh", "-c", f'{MOUNT} && exec "$@"', "sh"
    cluster, device = Cluster(sandbox, wrapper=alone), f"tmpfs:{sandbox.dir}/runs"
    exporter = Exporter(sandbox)
    cluster.run(TRAINER)
    quiet = exporter.until(lambda s: s.all("process_memory_bytes", group="Trainer"), "the actor")
    assert not quiet.all("disk_info", purpose="output")

    def save(step, keep=100):
        cluster.run(f"ray.get(trainer.save_checkpoint.remote({step}, {keep}, {in_child}))")
        return [exporter.scrape() for _ in range(5)]

    rotation = [scrape for step in range(5) for scrape in save(step, keep=2)]
    assert not any(scrape.all(**WARNING) for scrape in rotation)
    burst = rotation[-1].one("disk_burst_bytes", device=device)
    assert burst.labels["writer"].startswith("Trainer")
    assert burst.value == pytest.approx(SAVE, rel=0.05)
    assert rotation[-1].value("disk_available_bytes", device=device) == 60 * MIB
    assert not rotation[-1].all("disk_threshold_ratio", device=device)

    save(5)
    warned = exporter.until(lambda s: s.all(**WARNING, device=device), "the warning")
    spare = warned.value("warning_phase_spare_bytes", device=device)
    assert spare == pytest.approx(-20 * MIB, rel=0.1)
    assert warned.sum("events_total", event="disk_full") == 0

    # The child leaves its file, and no log tells of it. The actor logs, and deletes its file.
    cluster.run(f"ray.wait([trainer.save_checkpoint.remote(6, 100, {in_child})])")
    exporter.until(lambda s: s.sum("events_total", event="disk_full"), "the failure")
    (incident,) = exporter.report()["incidents"]
    assert f"{device} ({sandbox.dir}/runs) was" in incident["verdict"]
    assert "Trainer" in incident["verdict"] and "spill" not in incident["verdict"]


def test_under_run_a_job_that_dies_of_its_first_save_is_told_which_disk(sandbox):
    init = f"ray.init(num_cpus=0, include_dashboard=False, _temp_dir='{sandbox.dir}/ray')"
    saves = "ray.get(trainer.__ray_ready__.remote()); time.sleep(3)\n"
    saves += "ray.get(trainer.save_checkpoint.remote(0))"
    (sandbox.dir / "job.py").write_text(f"import ray, time\n{init}\n{TRAINER}\n{saves}")
    sandbox.run("sh", "-c", f"{MOUNT} && fallocate -l 110M runs/old")
    run = sandbox.start(*COMMAND, "run", "--report", "report.json", "--", sys.executable, "job.py")
    assert run.wait(120) == 1
    verdict = json.loads((sandbox.dir / "report.json").read_text())["verdict"]
    assert "A write failed on a full disk" in verdict, run.output
    assert f"({sandbox.dir}/runs)" in verdict and "30.0 MiB" in verdict, run.output
    assert "keep fewer checkpoints" in run.output


def test_under_run_a_save_whose_error_does_not_say_why_is_told_as_a_full_disk(sandbox):
    init = f"ray.init(num_cpus=0, include_dashboard=False, _temp_dir='{sandbox.dir}/ray')"
    saves = "for step in range(4):\n    time.sleep(6)\n"
    saves += "    while step == 3 and not os.path.exists('go'):\n        time.sleep(0.1)\n"
    saves += "    ray.get(trainer.save_checkpoint.remote(step, in_child=True))"
    quiet = TRAINER.replace(">runs/new", ">runs/new 2>/dev/null")
    (sandbox.dir / "job.py").write_text(f"import ray, time\n{init}\n{quiet}\n{saves}")
    sandbox.run("sh", "-c", MOUNT)
    run = sandbox.start(*COMMAND, "run", "--report", "report.json", "--", sys.executable, "job.py")
    # A warning takes two sweeps, which can be six seconds apart.
    wait_for(lambda: "The next call will not fit" in run.output, "the warning", 120)
    (sandbox.dir / "go").touch()
    assert run.wait(120) == 1
    verdict = json.loads((sandbox.dir / "report.json").read_text())["verdict"] or ""
    assert f"({sandbox.dir}/runs) was 100.0% full" in verdict and "Trainer" in verdict, run.output
    assert "wrote 40.0 MiB" in verdict, run.output
