"""A Ray pod under a real kubelet, with the sidecar that add_sidecar.py writes."""

import json
import linecache
import subprocess
import time
from pathlib import Path

import yaml

from lab import guest, kubernetes
from lab.guest import MIB, check, one, sh

LIMIT_MIB, OBJECT_MIB, SAVE_MIB, CHECKPOINT_MIB = 1500, 20, 200, 40
RAY, SIDECAR = "ray-head", "ray-memory-exporter"
RAY_START = (
    "export PATH=/opt/ray-default/bin:$PATH; ray get-auth-token --generate >/dev/null;"
    f" ray start --head --block --num-cpus=0 --object-store-memory={80 * MIB}"
    " --include-dashboard=false"
)


def pod_with_sidecar():
    template = kubernetes.ray_template(LIMIT_MIB)
    small = {"medium": "Memory", "sizeLimit": f"{int(2.5 * CHECKPOINT_MIB)}Mi"}
    template["volumes"].append({"name": "runs", "emptyDir": small})
    template["containers"][0]["volumeMounts"].append({"name": "runs", "mountPath": "/runs"})
    cluster = {"headGroupSpec": {"template": {"spec": template}}}
    Path("/run/job.json").write_text(
        json.dumps({"kind": "RayJob", "spec": {"rayClusterSpec": cluster}})
    )
    written = sh(
        "/usr/bin/python deploy/kuberay/add_sidecar.py /run/job.json"
        f" --image {guest.EXPORTER_IMAGE} --agent --flag guard.restart=Leaker"
    )
    spec = yaml.safe_load(written)["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    return kubernetes.Pod("training", "ray", kubernetes.as_kuberay_would(spec, RAY_START))


def submit(starts):
    """Starts a driver in Ray's container, once Ray has started that many times."""
    guest.wait_for(lambda: pod.log(RAY).count("Ray runtime started") == starts, "Ray's start", 180)
    driver = "/opt/ray-default/bin/python", guest.JOB, job.name, '{"address": "auto"}'
    command = pod.exec_command(RAY, *driver)
    subprocess.Popen(f"{command} >>/results/driver.log 2>&1", shell=True)


kubernetes.start_kubelet()
job, pod = guest.Job("training"), pod_with_sidecar()
exporter = pod.exporter()
submit(starts=1)


def agent():
    python = job.ask("start_saver")
    check(not python["has_package"], "Ray's image lacks the package", python)
    is_kept = "/lab/src/lab/site" in python["path"] and python["is_customized"]
    check(is_kept, "the image's PYTHONPATH and sitecustomize are kept", python)
    exporter.until(lambda status: guest.matching(status["processes"], group="Saver"), "the saver")
    for _ in range(2):
        job.ask("save", mib=SAVE_MIB)
    series = {"name": "raymem_method_memory_rise_bytes", "group": "Saver", "method": "save"}
    rise = guest.wait_for(lambda: exporter.metric(**series), "a method's rise") / MIB
    check(abs(rise / SAVE_MIB - 1) < 0.15, f"an async call of {SAVE_MIB} MiB shows as {rise:.0f}")
    job.ask("kill", actor="saver")


def checkpoints():
    """The volume is mounted in Ray's container alone."""
    job.ask("start_saver")
    exporter.until(lambda status: guest.matching(status["processes"], group="Saver"), "the saver")
    for step in range(2):
        time.sleep(10)
        job.ask("save_checkpoint", path=f"/runs/{step}", mib=CHECKPOINT_MIB)
    spare = {"name": "raymem_warning_phase_spare_bytes", "alertname": "RayDiskRunningOut"}
    short = -guest.wait_for(lambda: exporter.metric(**spare), "the disk's warning") / MIB
    check(round(short) == CHECKPOINT_MIB // 2, "it warns that the next save will not fit", short)
    error = job.ask("save_checkpoint", path="/runs/2", mib=CHECKPOINT_MIB)
    verdict = exporter.incident("disk_full")["verdict"]
    is_told = "(/runs) was 100.0% full" in verdict and "Saver.save_checkpoint" in verdict
    check(error and is_told, "when it fails, the verdict names the volume and the writer", error)
    job.ask("kill", actor="saver")
    sh(pod.exec_command(RAY, "sh", "-c", "rm /runs/*"))


def why():
    pid = job.ask("start_leaker")
    exporter.with_actors(pid=pid)
    job.tell("leak", mib=320)
    asked = "ray-memory-exporter", "why", "Leaker", "--seconds=8", "--json"
    found = json.loads(sh(pod.exec_command(SIDECAR, *asked)))
    job.answer()
    job.ask("kill", actor="leaker")
    named = [each["path"] for each in found["holders"][:1]] == ["self.history"]
    check(named, "`why` names the holder", found)
    site = found["sites"][0]
    line = linecache.getline(site["file"], site["line"])
    check("self.history.append" in line, f"and line {site['line']} of {site['file']}", found)


def figures():
    keeper, pid = job.ask("start_keeper", mib=OBJECT_MIB), job.ask("start_leaker")
    status = exporter.with_actors()
    guest.check_actor(status, pid, "container")
    scopes = [(s["scope"], s["ray_pod"], s["limit_bytes"] // MIB) for s in status["scopes"]]
    check(
        scopes == [("container", pod.name, LIMIT_MIB)], "the one scope is Ray's container", scopes
    )

    def owned(status):
        return sum(one(status["processes"], pid=keeper)["owned_object_bytes"].values())

    status = exporter.until(owned, "an object's owner")
    check(owned(status) // MIB == OBJECT_MIB, "the object counts for its owner", owned(status))
    guest.check_sight(status)


def container_kill():
    job.ask("leak_in_driver")
    job.end()
    incident = exporter.incident("ray_oom_kill")  # Ray kills the two actors first, in vain.
    check("the kernel then killed" in incident["verdict"], "the container's end is told", incident)
    check((incident["culprit"] or {}).get("group") == "job.py", "the driver is blamed", incident)
    ended = guest.wait_for(lambda: pod.container(RAY)["lastState"].get("terminated"), "its end")
    check(ended["reason"] == "OOMKilled", "the kubelet agrees that it ran out of memory", ended)
    check(incident["verdict"][:40] in pod.log(SIDECAR), "the verdict is in the pod's log")
    submit(starts=2)


def rays_kill():
    time.sleep(100)  # or it would be a part of the same incident
    pid = job.ask("start_leaker")
    exporter.with_actors()
    guest.check_rays_threshold(job, exporter, "container")
    guest.check_blames_leak(exporter.incident("ray_oom_kill"), pid)


def guard():
    pid = job.ask("start_leaker", restarts=-1)
    exporter.with_actors(pid=pid)
    error = job.ask("leak", mib=1000)
    check(error is None, "with max_restarts, the guard saves the job", error)
    exporter.incident("guard_restart")


def clean_deletion():
    job.end()  # While a job has actors, Ray drains for the whole grace period.
    time.sleep(10)
    # The kubelet removes a pod's logs with it, but an open file stays readable.
    with next(Path("/var/log/pods").glob(f"*/{SIDECAR}/0.log")).open() as log:
        guest.save("sidecar.log", log.read())
        sh("cp -r /var/lib/kubelet/pods/*/volumes /var/log/pods /results")
        began = time.monotonic()
        pod.delete()
        guest.wait_for(lambda: "ray-memory-exp" not in sh("ps -eo comm"), "the pod's end")
        last_words = log.read()
    guest.save("sidecar-last-words.log", last_words)
    check(time.monotonic() - began < 30, "the pod ends within its grace period")
    check(
        not any(word in last_words for word in ("WARN", "ERROR")), "it raises nothing", last_words
    )


guest.run_parts(agent, checkpoints, why, figures, container_kill, rays_kill, guard, clean_deletion)
