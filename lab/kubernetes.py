"""A kubelet, and pods as KubeRay's operator would make them."""

import json
import shlex
import uuid
from pathlib import Path

from lab import guest
from lab.guest import sh

MANIFESTS = Path("/run/pods")


def start_kubelet():
    MANIFESTS.mkdir()
    sh("systemctl start containerd")
    sh("systemd-run --unit=kubelet kubelet --config=/etc/kubernetes/kubelet.yaml")


def ray_template(limit_mib):
    """What a user writes in a RayJob. Ray's image is Python's, with the guest's own copy of Ray."""
    folders = {f"folder-{number}": path for number, path in enumerate(guest.SHARED_FOLDERS)}
    ray = {
        "name": "ray-head",
        "image": "localhost/ray:lab",
        "resources": {"limits": {"memory": f"{limit_mib}Mi"}},
        "securityContext": {"runAsUser": 1000, "runAsGroup": 100},
        "env": [{"name": k, "value": v} for k, v in guest.RAY_ENVIRONMENT.items()],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
    }
    ray["env"].append({"name": "HOME", "value": "/tmp"})
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    return {"containers": [ray], "volumes": volumes}


def as_kuberay_would(spec, command):
    """The operator's part: the command, two variables, and shared memory."""
    ray = spec["containers"][0]
    own = " ".join([*ray.pop("command", ()), *ray.pop("args", ())])
    ray["command"] = ["/bin/bash", "-c", "--", f"{own and own + ' && '}ulimit -n 65536; {command}"]
    for name, field in (("RAY_CLOUD_INSTANCE_ID", "name"), ("RAY_CLUSTER_NAMESPACE", "namespace")):
        source = {"fieldRef": {"fieldPath": f"metadata.{field}"}}
        ray["env"].append({"name": name, "valueFrom": source})
    ray["volumeMounts"].append({"name": "shared-mem", "mountPath": "/dev/shm"})
    spec["volumes"].append({"name": "shared-mem", "emptyDir": {"medium": "Memory"}})
    return spec


class Pod:
    def __init__(self, name, namespace, spec):
        self.name = f"{name}-lab"  # The kubelet adds its node's name.
        self._manifest = MANIFESTS / f"{name}.json"
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            container["imagePullPolicy"] = "Never"
        metadata = {"name": name, "namespace": namespace}
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        self._manifest.write_text(json.dumps(manifest))

    def status(self):
        pods = guest.get_json("http://127.0.0.1:10255/pods")["items"] or []
        return next((pod["status"] for pod in pods if pod["metadata"]["name"] == self.name), {})

    def container(self, name):
        status = self.status()
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next(iter(guest.matching(containers, name=name)), {"state": {}})

    def exporter(self):
        address = guest.wait_for(lambda: self.status().get("podIP"), f"the address of {self.name}")
        exporter = guest.Exporter(f"{address}:20265")
        guest.wait_for(exporter.status, f"the first answer of {self.name}")
        return exporter

    def exec_command(self, container, *command):
        """A shell command that does what `kubectl exec` would."""
        guest.wait_for(lambda: "running" in self.container(container)["state"], container)
        identifier = self.container(container)["containerID"].removeprefix("containerd://")
        runner = f"ctr --namespace k8s.io tasks exec --exec-id {uuid.uuid4().hex} {identifier}"
        return f"{runner} {shlex.join(command)}"

    def log(self, container):
        files = Path("/var/log/pods").glob(f"*_{self.name}_*/{container}/*.log")
        return "".join(file.read_text() for file in sorted(files))

    def delete(self):
        self._manifest.unlink()
