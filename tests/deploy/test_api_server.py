"""The manifests on a real kube-apiserver. No kubelet or operator runs, so no pod does.

Custom resources get definitions that accept any spec, unless CRD_DIRECTORY names a folder that
holds KubeRay's and Prometheus Operator's own.
"""

import json
import os
import secrets
from pathlib import Path

import pytest
import yaml

from harness.prometheus import Prometheus
from harness.sandbox import Sandbox, wait_for
from harness.tools import program
from tests.deploy.deploying import (
    CHART,
    DEPLOY,
    WITH_IMAGE,
    add_sidecar,
    example_cluster,
    pods_of,
    render,
    tool,
    until_listening,
)

SERVER = "https://127.0.0.1:6443"
CUSTOM_KINDS = {
    "RayCluster": "ray.io/v1",
    "RayJob": "ray.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "AlertmanagerConfig": "monitoring.coreos.com/v1alpha1",
}


def open_definition(kind, api_version):
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def namespace(name, level):
    labels = {"pod-security.kubernetes.io/enforce": level}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def pod(name, spec, labels=None):
    metadata = {"name": name, "labels": labels or {}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class ApiServer:
    def __init__(self, sandbox):
        self.sandbox, self.token, home = sandbox, secrets.token_hex(), sandbox.dir
        self.authority = str(home / "certificates/apiserver.crt")
        (home / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        (home / ".kube").mkdir()
        config = {
            "clusters": [
                {
                    "name": "t",
                    "cluster": {"server": SERVER, "certificate-authority": self.authority},
                }
            ],
            "users": [{"name": "t", "user": {"token": self.token}}],
            "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
            "current-context": "t",
        }
        (home / ".kube/config").write_text(json.dumps(config))
        until_listening(sandbox, sandbox.start(tool("etcd"), f"--data-dir={home}/etcd"), 2379)
        key = home / "certificates/apiserver.key"  # The server makes it before it needs it.
        server = sandbox.start(
            tool("kube-apiserver"),
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
            f"--cert-dir={home}/certificates",
            f"--token-auth-file={home}/tokens",
            f"--service-account-issuer={SERVER}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        until_listening(sandbox, server, 6443)
        wait_for(lambda: self.kubectl("get", "--raw=/readyz").wait() == 0, "the API server", 120)

    def kubectl(self, *arguments, resources=()):
        if resources:
            path = self.sandbox.dir / f"{secrets.token_hex(4)}.yaml"
            path.write_text(yaml.safe_dump_all(resources))
            arguments += (f"--filename={path}",)
        return self.sandbox.start(tool("kubectl"), *arguments)

    def succeed(self, *arguments, resources=()):
        process = self.kubectl(*arguments, resources=resources)
        assert process.wait(120) == 0, process.output
        return process.output


@pytest.fixture(scope="module")
def api():
    with Sandbox() as sandbox:
        server = ApiServer(sandbox)
        resources = [namespace("ray", "baseline"), namespace("monitoring", "privileged")]
        if folder := os.environ.get("CRD_DIRECTORY"):
            server.succeed("create", f"--filename={os.path.abspath(folder)}")
        else:
            resources += [open_definition(*kind) for kind in CUSTOM_KINDS.items()]
        server.succeed("create", resources=resources)
        # `kubectl wait` fails on a definition that has no status yet.
        established = "wait", "--for=condition=Established", "crd", "--all"
        wait_for(lambda: server.kubectl(*established).wait() == 0, "the definitions")
        yield server


def test_the_cluster_and_a_patched_job_are_accepted(api):
    plain = example_cluster()["spec"]
    for spec in pods_of(plain):
        del spec["initContainers"]
    job = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": "job"}}
    job["spec"] = {"entrypoint": "python train.py", "rayClusterSpec": plain}
    (api.sandbox.dir / "job.yaml").write_text(add_sidecar(job, "--agent").stdout)
    files = f"--filename={DEPLOY}/kuberay/raycluster.yaml", "--filename=job.yaml"
    assert api.succeed("apply", "-n", "ray", "--validate=strict", *files).count("created") == 2


def test_the_sidecars_pods_pass_baseline_which_the_daemonsets_does_not(api):
    dry_run = "create", "-n", "ray", "--dry-run=server", "--validate=strict", "--output=json"
    with_agent = yaml.safe_load(add_sidecar(example_cluster(), "--agent").stdout)
    for spec in (*pods_of(example_cluster()["spec"]), *pods_of(with_agent["spec"])):
        created = json.loads(api.succeed(*dry_run, resources=[pod("ray", spec)]))
        assert created["status"]["qosClass"] == "Guaranteed"
    template = render(WITH_IMAGE)["DaemonSet"][0]["spec"]["template"]
    refused = api.kubectl(*dry_run, resources=[pod("exporter", template["spec"])])
    assert refused.wait() and 'violates PodSecurity "baseline' in refused.output


def test_the_chart_installs_and_upgrades_with_every_value_set(api):
    helm = tool("helm"), "upgrade", "--install", "ray-memory", CHART, "-n", "monitoring", WITH_IMAGE
    api.sandbox.run(*helm)
    expression = {"key": "gpu", "operator": "Exists"}
    required = {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}
    values = {
        "image": {"tag": "1", "pullSecrets": ["registry"]},
        "sidecar": {"namespaces": ["ray", "*"]},
        "dashboards": {"namespace": "ray"},
        "monitoringLabels": {"release": None, "team": "a"},
        "daemonset": {
            "runtimeClassName": "nvidia",
            "priorityClassName": "system-node-critical",
            "nodeSelector": {"gpu": "true"},
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}
            },
            "podAnnotations": {"a": "b"},
            "livenessProbe": None,
            "securityContext": {"appArmorProfile": None},
            "extraArgs": ["--config.file=/etc/exporter/config.yml"],
            "extraEnv": [{"name": "A", "value": "1"}],
            "extraVolumes": [{"name": "config", "configMap": {"name": "exporter"}}],
            "extraVolumeMounts": [{"name": "config", "mountPath": "/etc/exporter"}],
        },
    }
    (api.sandbox.dir / "values.json").write_text(json.dumps(values))
    assert "unknown field" not in api.sandbox.run(*helm, "--values=values.json")
    kinds = "daemonset,podmonitor,prometheusrule,alertmanagerconfig,configmap"
    ours = "--selector=app.kubernetes.io/name=ray-memory-exporter"
    items = json.loads(api.succeed("get", kinds, "-A", ours, "--output=json"))["items"]
    assert len(items) == 1 + 2 + 1 + 2 + 3
    spec = items[0]["spec"]["template"]["spec"]
    assert spec["runtimeClassName"] == "nvidia" and "livenessProbe" not in spec["containers"][0]
    assert spec["containers"][0]["args"][-1] == "--config.file=/etc/exporter/config.yml"
    assert "appArmorProfile" not in spec["containers"][0]["securityContext"]
    assert "release" not in items[1]["metadata"]["labels"]


def scrape_config(monitor, api):
    """What Prometheus Operator makes of a PodMonitor, as far as ours use it."""
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    wanted = {
        "label_" + name.translate(str.maketrans("./-", "___")): value
        for name, value in spec["selector"]["matchLabels"].items()
    } | {"container_port_name": endpoint["port"]}
    steps = [
        {"action": "keep", "source_labels": [f"__meta_kubernetes_pod_{name}"], "regex": value}
        for name, value in wanted.items()
    ]
    for step in endpoint["relabelings"]:
        steps.append({key.replace("Label", "_label"): value for key, value in step.items()})
    own = [monitor["metadata"]["namespace"]]
    discovery = {
        "role": "pod",
        "api_server": SERVER,
        "namespaces": {"names": spec.get("namespaceSelector", {}).get("matchNames", own)},
        "authorization": {"credentials": api.token},
        "tls_config": {"ca_file": api.authority},
    }
    return {
        "job_name": monitor["metadata"]["name"],
        "sample_limit": spec["sampleLimit"],
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": steps,
    }


def test_prometheus_discovers_the_pods_of_both_modes(api):
    if b"k8s.io/client-go" not in Path(program("prometheus")).read_bytes():
        pytest.skip("this Prometheus has no Kubernetes discovery, which Debian's build leaves out")
    chart = render(WITH_IMAGE, "--set=sidecar.namespaces={ray}")
    daemon = chart["DaemonSet"][0]["spec"]["template"]
    rays = {"ray.io/is-ray-node": "yes", "ray.io/cluster": "training"}
    for place, address, spec, labels in (
        ("ray", "127.0.0.2", pods_of(example_cluster()["spec"])[1], rays),
        ("monitoring", "127.0.0.3", daemon["spec"], daemon["metadata"]["labels"]),
    ):
        api.succeed("create", "-n", place, resources=[pod("a", spec | {"nodeName": "n1"}, labels)])
        status = f"--patch={json.dumps({'status': {'podIP': address}})}"
        api.succeed("patch", "-n", place, "pod/a", "--subresource=status", "--type=merge", status)
    configs = [scrape_config(monitor, api) for monitor in chart["PodMonitor"]]
    prometheus = Prometheus(api.sandbox, scrape_configs=configs)

    def both():
        targets = [each["labels"] for each in prometheus.api("targets")["activeTargets"]]
        return len(targets) >= 2 and sorted(targets, key=lambda labels: labels["instance"])

    common = {"job": "ray-memory-exporter", "node": "n1"}
    assert wait_for(both, "both targets") == [
        {"instance": "127.0.0.2:20265", "ray_io_cluster": "training", **common},
        {"instance": "127.0.0.3:20265", **common},
    ]
