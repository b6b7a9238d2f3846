"""The pod of the chart's DaemonSet, beside two Ray pods that know nothing of it."""

import time

import yaml

from lab import guest, kubernetes
from lab.guest import MIB, check, one, sh

LIMITS_MIB = {"alpha": 900, "beta": 800}

kubernetes.start_kubelet()
chart = sh(
    "helm template lab deploy/helm/ray-memory-exporter --show-only templates/daemonset.yaml"
    f" --set image.repository={guest.EXPORTER_IMAGE},image.tag=latest"
)
daemon = kubernetes.Pod("exporter", "ray-memory", yaml.safe_load(chart)["spec"]["template"]["spec"])
exporter = daemon.exporter()
jobs, pods, scopes = {}, {}, {}
for name, limit in LIMITS_MIB.items():
    command = f"/opt/ray/bin/python {guest.JOB} {name}"
    spec = kubernetes.as_kuberay_would(kubernetes.ray_template(limit), command)
    jobs[name] = guest.Job(name)
    pods[name] = kubernetes.Pod(name, f"team-{name}", spec | {"restartPolicy": "Never"})


def a_scope_each():
    pids = {name: job.ask("start_leaker") for name, job in jobs.items()}
    status = exporter.with_actors(2)
    guest.check_sight(status, "owned_objects")
    for name, pod in pods.items():
        scope = one(status["scopes"], ray_pod=pod.name)
        seen = scope["ray_namespace"], scope["limit_bytes"] // MIB
        check(seen == (f"team-{name}", LIMITS_MIB[name]), f"{pod.name} has its own scope", scope)
        guest.check_actor(status, pids[name], scope["scope"])
        scopes[name] = scope["scope"]


def one_container_is_killed():
    jobs["beta"].ask("leak_in_driver")
    incident = exporter.incident("ray_oom_kill")  # Ray kills the actor first, in vain.
    check("the kernel then killed" in incident["verdict"], "the container's end is told", incident)
    check(incident["scope"] == scopes["beta"], "the kill is in that pod's scope", incident)
    check((incident["culprit"] or {}).get("group") == "job.py", "the driver is blamed", incident)
    check(pods["beta"].name in incident["verdict"], "the verdict names the pod", incident)
    time.sleep(30)
    incidents = exporter.until(bool, "the aftermath")["incidents"]
    others = [each for each in incidents if each["scope"] != scopes["beta"]]
    check(not others, "neither the node nor the other pod has an incident", others)


guest.run_parts(a_scope_each, one_container_is_killed)
