import copy
import os
import signal

import pytest
import yaml

from harness.clean_up import doomed
from harness.prometheus import Prometheus
from harness.sandbox import wait_for
from lab.kubernetes import as_kuberay_would
from tests.deploy.deploying import (
    DEPLOY,
    IMAGE,
    add_sidecar,
    documents,
    example_cluster,
    output,
    pods_of,
    processes,
    until_listening,
)


def cluster(ray=None, pod=None, **group):
    ray = {"name": "ray", "image": "rayproject/ray:2.47.1"} | (ray or {})
    spec = {"headGroupSpec": {"template": {"spec": {"containers": [ray]} | (pod or {})}, **group}}
    return {"kind": "RayCluster", "metadata": {"name": "mine"}, "spec": spec}


def patched(manifest, *flags):
    result = add_sidecar(manifest, *flags)
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)


def head_of(manifest, *flags):
    pod = pods_of(patched(manifest, *flags)["spec"])[0]
    return pod, pod["initContainers"][-1]


def names(items):
    return [item["name"] for item in items]


def test_the_example_is_a_plain_cluster_with_the_patch():
    plain = example_cluster()
    for pod in pods_of(plain["spec"]):
        del pod["shareProcessNamespace"], pod["initContainers"], pod["volumes"]
        del pod["containers"][0]["volumeMounts"]
    assert patched(plain) == example_cluster() == patched(example_cluster())


def test_the_sidecar_takes_nothing_from_ray_and_holds_nothing_up():
    for pod, has_gpu in zip(pods_of(example_cluster()["spec"]), (False, True), strict=True):
        (sidecar,) = pod["initContainers"]
        assert pod["shareProcessNamespace"] and sidecar["restartPolicy"] == "Always"
        assert not [key for key in sidecar if key.endswith("Probe") or key == "lifecycle"]
        assert sidecar["resources"]["requests"] == sidecar["resources"]["limits"]
        assert set(sidecar["resources"]["limits"]) == {"cpu", "memory"}
        assert sidecar["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert ("NVIDIA_VISIBLE_DEVICES" in names(sidecar["env"])) == has_gpu


@pytest.mark.parametrize("label", ["ray.io/gang-scheduling-enabled", "volcano.sh/queue-name"])
def test_in_a_gang_all_that_a_pod_requests_is_in_the_containers_that_kuberay_adds_up(label):
    labels = {"metadata": {"name": "mine", "labels": {label: "true"}}}
    gang = patched(cluster() | labels)
    assert gang == patched(gang) == patched(patched(cluster()) | labels)
    (pod,) = pods_of(gang["spec"])
    assert names(pod["containers"]) == ["ray", "ray-memory-exporter"]
    assert "initContainers" not in pod and "restartPolicy" not in pod["containers"][1]


def test_a_rayjob_keeps_what_it_had():
    mount = {"name": "scratch", "mountPath": "/tmp", "subPath": "mine"}
    own = {"initContainers": [{"name": "fetch"}], "volumes": [{"name": "scratch", "emptyDir": {}}]}
    spec = cluster({"volumeMounts": [mount]}, own)["spec"]
    job = {"kind": "RayJob", "spec": {"entrypoint": "python a.py", "rayClusterSpec": spec}}
    after = patched(job)["spec"]
    (pod,) = pods_of(after["rayClusterSpec"])
    assert after["entrypoint"] == "python a.py"
    assert pod["containers"] == pods_of(spec)[0]["containers"]
    assert names(pod["initContainers"]) == ["fetch", "ray-memory-exporter"]
    assert names(pod["volumes"]) == ["scratch", "ray-memory-state"]
    assert pod["initContainers"][1]["volumeMounts"][0] == mount | {"readOnly": True}
    # KubeRay makes up the name of a job's cluster, and so of its Secret.
    assert "RAY_AUTH_TOKEN" not in names(pod["initContainers"][1]["env"])


def test_other_documents_and_ambiguous_strings_pass_through():
    other = 'kind: ConfigMap\ndata: {a: "y", b: "1e3", c: "0o7", d: 2030-01-01T00:00:00Z}\n---\n'
    text = add_sidecar(other + yaml.safe_dump(cluster())).stdout
    assert [each["kind"] for each in documents(text)] == ["ConfigMap", "RayCluster"]
    assert all(f'"{value}"' in text for value in ("y", "1e3", "0o7", "2030-01-01T00:00:00Z"))


def test_rays_own_folder_and_secret_are_used():
    reference = {"name": "tokens", "key": "ray"}
    variable = {"name": "RAY_AUTH_TOKEN", "valueFrom": {"secretKeyRef": reference}}
    pod, sidecar = head_of(cluster({"env": [variable]}, rayStartParams={"temp-dir": "/var/r"}))
    assert pod["containers"][0]["volumeMounts"] == [{"name": "ray-logs", "mountPath": "/var/r"}]
    assert sidecar["volumeMounts"][0]["mountPath"] == "/var/r"
    assert sidecar["env"][1]["valueFrom"]["secretKeyRef"] == reference | {"optional": True}


@pytest.mark.parametrize(
    ("ray", "pod", "flags", "user"),
    [
        ({}, {}, [], (1000, 100)),
        ({}, {"securityContext": {"runAsGroup": 1000}}, [], (1000, 1000)),
        ({"securityContext": {"runAsUser": 7, "runAsGroup": 8}}, {}, [], (7, 8)),
        ({"securityContext": {"runAsUser": 0}}, {"securityContext": {"runAsUser": 5}}, [], (0, 0)),
        ({"image": "example.com/trainer"}, {}, ["--user=5:6"], (5, 6)),
        ({"securityContext": {"runAsUser": 7}}, {}, ["--user=7:0"], (7, 0)),
    ],
)
def test_the_sidecar_runs_as_ray_does(ray, pod, flags, user):
    context = head_of(cluster(ray, pod), *flags)[1]["securityContext"]
    assert (context["runAsUser"], context["runAsGroup"]) == user


def test_beside_root_it_has_exactly_rays_capabilities():
    capabilities = {"add": ["IPC_LOCK"]}
    manifest = cluster({"securityContext": {"capabilities": capabilities}})
    context = head_of(manifest, "--user=0:0")[1]["securityContext"]
    assert context["capabilities"] == capabilities and "runAsNonRoot" not in context


def test_a_second_run_changes_only_the_image():
    edited = patched(cluster())
    sidecar = pods_of(edited["spec"])[0]["initContainers"][0]
    sidecar["args"].append("--max-processes=0")
    expected = copy.deepcopy(edited)
    sidecar["image"] = IMAGE + "-old"
    assert patched(edited) == expected


def with_worker(kind="RayCluster", start=None, **fields):
    manifest = cluster(rayStartParams=start or {})
    spec = manifest["spec"]
    spec |= {"workerGroupSpecs": [cluster()["spec"]["headGroupSpec"]], **fields}
    return manifest if kind == "RayCluster" else {"kind": kind, "spec": {"rayClusterSpec": spec}}


@pytest.mark.parametrize(
    ("manifest", "port"),
    [
        (with_worker(), 8265),
        (with_worker(start={"dashboard-port": "9000"}), 9000),
        (with_worker(start={"include-dashboard": "false"}), None),
        (with_worker(start={"dashboard-host": "localhost"}), None),
        (with_worker(authOptions={"mode": "token", "enableK8sTokenAuth": True}), None),
        (with_worker("RayJob", authOptions={"mode": "token", "secretName": "s"}), 8265),
        (with_worker("RayJob", authOptions={"mode": "token"}), None),
    ],
)
def test_workers_ask_the_head_for_names_only_where_it_will_answer(manifest, port):
    result = add_sidecar(manifest)
    spec = yaml.safe_load(result.stdout)["spec"]
    head, worker = (
        [flag for flag in pod["initContainers"][0]["args"] if "ray.address" in flag]
        for pod in pods_of(spec.get("rayClusterSpec", spec))
    )
    assert not head
    assert worker == ([f"--ray.address=http://$(FQ_RAY_IP):{port}"] if port else [])
    assert ("without their names" in result.stderr) == (port is None)


def test_a_network_policy_is_opened_only_when_asked():
    own = {"from": [{"podSelector": {}}]}
    policy = {"workerGroups": [{"groupName": "gpu", "ingressRules": [own]}]}
    manifest = with_worker(networkPolicy=policy)
    unasked = add_sidecar(manifest)
    assert "closes port 20265" in unasked.stderr
    assert yaml.safe_load(unasked.stdout)["spec"]["networkPolicy"] == policy
    twice = patched(patched(manifest, "--scrape-from=mon"), "--scrape-from=mon")
    rule = {
        "from": [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "mon"}}}],
        "ports": [{"protocol": "TCP", "port": 20265}],
    }
    assert twice["spec"]["networkPolicy"] == {
        "head": {"ingressRules": [rule]},
        "worker": {"ingressRules": [rule]},
        "workerGroups": [{"groupName": "gpu", "ingressRules": [own, rule]}],
    }
    assert not add_sidecar(with_worker(networkPolicy={"mode": "DenyAllEgress"})).stderr


def test_it_warns_where_applying_the_result_would_end_running_work():
    assert not add_sidecar(with_worker()).stderr
    recreated = with_worker(upgradeStrategy={"type": "Recreate"})
    assert "deletes every running pod" in add_sidecar(recreated).stderr
    assert "starts a second cluster" in add_sidecar(with_worker("RayService")).stderr


def test_a_lasting_volume_and_slack_can_be_added_to_a_sidecar_later():
    flags = "--incidents-claim=kept", "--slack-secret=hook"
    later = patched(patched(cluster()), *flags)
    assert later == patched(cluster(), *flags) == patched(later, *flags)
    pod, sidecar = head_of(later)
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in sidecar["volumeMounts"]}
    paths = dict(flag.split("=") for flag in sidecar["args"])
    under = {flag: mounts[path.rpartition("/")[0]] for flag, path in paths.items()}
    assert under["--incidents.directory"]["persistentVolumeClaim"] == {"claimName": "kept"}
    assert paths["--incidents.directory"].endswith("/$(POD_NAME)")
    assert "POD_NAME" in names(sidecar["env"])
    assert "emptyDir" in under["--history.directory"]
    assert under["--slack.webhook-file"]["secret"] == {"secretName": "hook", "optional": True}


def test_the_plain_scrape_config_keeps_living_exporters_and_labels_them(sandbox):
    """Debian's Prometheus has no Kubernetes discovery, so it is given what that would find."""
    (job,) = yaml.safe_load((DEPLOY / "kuberay/scrape-config.yml").read_text())["scrape_configs"]
    del job["kubernetes_sd_configs"]
    (port,) = head_of(cluster())[1]["ports"]
    found = {
        "pod_container_port_name": port["name"],
        "pod_phase": "Running",
        "namespace": "ray",
        "pod_name": "w",
        "pod_node_name": "n1",
        "pod_label_ray_io_cluster": "mine",
    }
    pods = found, found | {"pod_container_port_name": "metrics"}, found | {"pod_phase": "Failed"}
    job["static_configs"] = [
        {
            "targets": [f"127.0.0.1:{number}"],
            "labels": {f"__meta_kubernetes_{name}": value for name, value in labels.items()},
        }
        for number, labels in enumerate(pods, 20265)
    ]
    prometheus = Prometheus(sandbox, scrape_configs=[job])
    (target,) = wait_for(lambda: prometheus.api("targets")["activeTargets"], "the target")
    assert target["labels"] == {
        "job": "ray-memory-exporter",
        "instance": "127.0.0.1:20265",
        "namespace": "ray",
        "pod": "w",
        "node": "n1",
        "ray_io_cluster": "mine",
    }


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("", "no Ray cluster"),
        ("a: [", "not YAML"),
        ("kind: RayJob\nspec: {clusterSelector: {a: b}}", "no Ray cluster"),
        ("spec: {headGroupSpec: {template: {spec: {containers: []}}}}", "incomplete"),
        (cluster({"image": "example.com/trainer"}), "--user UID:GID"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(manifest, cause):
    result = add_sidecar(manifest)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert cause in result.stderr


def test_the_sidecars_command_outlives_a_failed_start_and_ends_on_sigterm(sandbox):
    (sidecar,) = pods_of(example_cluster()["spec"])[0]["initContainers"]
    wrapper, *command = sidecar["command"]
    port = sidecar["ports"][0]["containerPort"]
    with sandbox.socket() as squatter:
        squatter.bind(("127.0.0.1", port))
        squatter.listen()
        flags = [flag.replace("/var/lib", str(sandbox.dir)) for flag in sidecar["args"]]
        container = sandbox.start(DEPLOY / f"{wrapper}.sh", *command, *flags)
        wait_for(lambda: "starting it again" in container.output, "the failure")
    assert "cannot listen" in container.output
    until_listening(sandbox, container, port)
    wait_for(lambda: not doomed(sandbox), "nothing that `pkill -f ray` would match", 10)
    container.kill(signal.SIGTERM)
    assert container.wait() == 0
    assert not processes(sandbox, "memory-exporter", f":{port}")
    assert list(sandbox.dir.glob("ray-memory-exporter/history/*.sqlite"))


def test_the_guard_is_a_flag_and_needs_no_privilege():
    flags = "--flag", "guard.restart=Env"
    (_, plain), (_, guarded) = head_of(cluster()), head_of(patched(cluster(), *flags), *flags)
    assert guarded == plain | {"args": [*plain["args"], "--guard.restart=Env"]}


BOOT = "/run/ray_memory_exporter/agent/boot"
SHOW = "printenv PYTHONPATH"
OWN_COMMAND = {"metadata": {"annotations": {"ray.io/overwrite-container-cmd": "true"}}}


@pytest.mark.parametrize(
    ("ray", "images", "expected"),
    [
        ({}, {}, BOOT),
        ({}, {"PYTHONPATH": "/my code:/b"}, f"{BOOT}:/my code:/b"),
        ({"command": ["export"], "args": ["PYTHONPATH=/late"]}, {}, f"{BOOT}:/late"),
    ],
)
def test_the_agent_goes_before_the_path_that_kuberays_command_would_get(ray, images, expected):
    pod, _ = head_of(cluster({"env": []} | ray), "--agent")
    (container,) = as_kuberay_would(pod, SHOW)["containers"]
    assert "PYTHONPATH" not in names(container["env"])
    environment = {"PATH": os.environ["PATH"]} | images
    assert output(*container["command"], env=environment).strip() == expected


@pytest.mark.parametrize(("line", "more"), [(SHOW, OWN_COMMAND), (f"{SHOW} # ray start", {})])
def test_the_agent_reaches_a_command_that_kuberay_leaves_alone(line, more):
    manifest = patched(cluster({"command": ["sh", "-c"], "args": [line]}) | more, "--agent")
    (ray,) = pods_of(manifest["spec"])[0]["containers"]
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": "/mine"}
    assert output(*ray["command"], *ray["args"], env=environment).strip() == f"{BOOT}:/mine"
    assert patched(manifest, "--agent") == manifest


def test_the_agent_is_refused_where_only_the_image_knows_the_command():
    result = add_sidecar(cluster({"args": ["--head"]}) | OWN_COMMAND, "--agent")
    assert (result.returncode, result.stdout) == (1, "")
    assert "ENTRYPOINT of rayproject/ray:2.47.1" in result.stderr


@pytest.mark.parametrize("labels", [{}, {"volcano.sh/queue-name": "q"}])
def test_the_agent_is_added_once_and_stays_on_the_sidecars_image(labels):
    plain = cluster() | {"metadata": {"name": "mine", "labels": labels}}
    once = patched(plain, "--agent")
    assert once == patched(once, "--agent") == patched(patched(plain), "--agent")
    (pod,) = pods_of(patched(once, "--image", "newer")["spec"])
    ours = [each for each in pod["initContainers"] + pod["containers"] if each["name"] != "ray"]
    assert names(ours) == ["ray-memory-agent", "ray-memory-exporter"]
    assert [each["image"] for each in ours] == ["newer", "newer"]
    assert ours[0]["securityContext"] == ours[1]["securityContext"]
