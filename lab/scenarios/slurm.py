"""Two Slurm jobs on one node: one from ray.sbatch, and one with `run` as its step."""

import json
import time
from pathlib import Path

from lab import guest
from lab.guest import MIB, check, one, sh

BATCH_MIB, STEP_MIB = 1100, 1000
HOME = Path("/home/ray")


def sbatch(arguments):
    variables = " ".join(f"{name}={value}" for name, value in guest.RAY_ENVIRONMENT.items())
    user = f"setpriv --reuid=ray --regid=users --clear-groups env HOME={HOME} {variables}"
    return sh(f"cd {HOME} && {user} sbatch --parsable {arguments}").strip()


sh("systemctl start munge slurmctld slurmd")
sh(f"install -d -o ray {HOME}/ray-memory && cp deploy/slurm/run-exporter.sh {HOME}/ray-memory")
batch, step = guest.Job("batch"), guest.Job("step")
# The flags fit the file's request to the guest's one node, and let two jobs share it.
batch_id = sbatch(
    f"--nodes=1 --gpus-per-node=0 --exclusive=user --mem={BATCH_MIB}M"
    f' /lab/src/deploy/slurm/ray.sbatch python {guest.JOB} batch \'{{"address": "auto"}}\''
)
batch_scope, batch_pid = f"slurm:{batch_id}", batch.ask("start_leaker")
step_id = sbatch(
    f"--mem={STEP_MIB}M --wrap 'srun ray-memory-exporter run --report report.json"
    f" --web.listen-address 127.0.0.1:20266 -- python {guest.JOB} step'"
)
step_scope, step_pid = f"slurm:{step_id}", step.ask("start_leaker")
(target,) = json.loads((HOME / f"ray-memory/targets/slurm-{batch_id}-lab.json").read_text())
batch_exporter, step_exporter = (
    guest.Exporter(*target["targets"]),
    guest.Exporter("127.0.0.1:20266"),
)


def each_sees_its_own():
    for exporter, scope, limit, pid in (
        (batch_exporter, batch_scope, BATCH_MIB, batch_pid),
        (step_exporter, step_scope, STEP_MIB, step_pid),
    ):
        status = exporter.with_actors(scope=scope)
        guest.check_actor(status, pid, scope)
        guest.check_sight(status, "owned_objects")
        limits = {s["scope"]: s["limit_bytes"] // MIB for s in status["scopes"]}
        limits.pop("host", None)
        check(limits == {scope: limit}, f"{scope} has its limit, and no other job shows", limits)


def kill_in(job, exporter, scope, pid):
    job.ask("leak", mib=2 * BATCH_MIB)
    guest.check_blames_leak(exporter.incident("kernel_oom_kill", scope=scope), pid)
    time.sleep(15)


def check_only_own(exporter, scope):
    status = exporter.until(bool, "the aftermath")
    said = status["incidents"] + status["events"] + status["recent_notices"]
    others = [each for each in said if each["scope"] != scope]
    check(not others, f"the exporter of {scope} tells of no other job's kill", others)


def kills():
    kill_in(step, step_exporter, step_scope, step_pid)
    check_only_own(batch_exporter, batch_scope)
    kill_in(batch, batch_exporter, batch_scope, batch_pid)
    check_only_own(step_exporter, step_scope)


def ends():
    batch.end()
    step.end()
    guest.wait_for(lambda: not sh("squeue --noheader"), "both jobs' ends", 150)
    groups = json.loads((HOME / "report.json").read_text())["groups"]
    peak = one(groups, group="Leaker")["peak_bytes"]
    check(peak > 300 * MIB, "the report of `run` has the leaker's peak", peak)
    targets = list((HOME / "ray-memory/targets").iterdir())
    check(not targets, "the batch job has removed its target", targets)


guest.run_parts(each_sees_its_own, kills, ends)
