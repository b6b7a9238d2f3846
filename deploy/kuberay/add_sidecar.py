#!/usr/bin/env python3
"""Prints a RayCluster, RayJob or RayService with sidecar-patch.yaml merged into each pod.

Kubernetes cannot merge lists in a custom resource, so `kubectl patch` would replace your own
containers and volumes. This keeps them. Run it again to change the image. It needs PyYAML.
"""

import argparse
import copy
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

Object = dict[str, Any]
User = tuple[int, int]

PATCH = Path(__file__).with_name("sidecar-patch.yaml")
_RAYS_IMAGES = re.compile(r"(^|/)(rayproject|anyscale)/ray(-ml|-llm)?([:@]|$)")
_RAYS_USER = (1000, 100)
_PORT = 20265
_GANG_LABELS = ("ray.io/gang-scheduling-enabled", "ray.io/scheduler-name", "volcano.sh/queue-name")
_AGENT, _AGENT_VOLUME = "ray-memory-agent", "/run/ray_memory_exporter"
_COPY_AGENT = f"cp -R /opt/venv/lib/*/site-packages/ray_memory_exporter/agent {_AGENT_VOLUME}"
# A shell sets it, since a variable in the manifest would hide the value that the image has.
_LOAD_AGENT = f'export PYTHONPATH="{_AGENT_VOLUME}/agent/boot${{PYTHONPATH:+:$PYTHONPATH}}"'


class Options(NamedTuple):
    image: str
    user: User | None
    agent: bool
    incidents_claim: str | None
    slack_secret: str | None
    scrape_from: str | None
    flags: list[str]


class BadInput(Exception):
    pass


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes reads y, n, 1e3 and 0o7 as booleans and numbers, which PyYAML does not.
        ambiguous = re.fullmatch(r"[yYnN]|[-+.\d].*", text)
        style = "|" if "\n" in text else '"' if ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


class _Loader(yaml.SafeLoader):
    pass


_Dumper.add_representer(str, _Dumper.represent_text)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@functools.cache  # so that each is said once, and not for each group
def _note(text: str) -> None:
    print(f"add_sidecar: {text}", file=sys.stderr)


def _clusters(value: Any, resource: Object | None = None) -> Iterator[tuple[Object, Object]]:
    """Each cluster's spec, with the resource that holds it."""
    if isinstance(value, list):
        for item in value:
            yield from _clusters(item, resource)
    elif isinstance(value, dict) and "headGroupSpec" in value:
        yield value, resource or {}
    elif isinstance(value, dict):
        for item in value.values():
            yield from _clusters(item, value if "kind" in value else resource)


def _items(parent: Object, key: str) -> list[Object]:
    items: list[Object] = parent.get(key) or []
    parent[key] = items
    return items


def _named(items: list[Object] | None, name: str) -> Object | None:
    return next((item for item in items or [] if item.get("name") == name), None)


def _rays_user(pod: Object, ray: Object, images_user: User | None) -> User:
    """What the manifest sets wins over the image's own user, as it does in Kubernetes."""
    context = (pod.get("securityContext") or {}) | (ray.get("securityContext") or {})
    if not images_user and _RAYS_IMAGES.search(ray.get("image", "")):
        images_user = _RAYS_USER
    default_uid, default_gid = images_user or (None, None)
    uid = context.get("runAsUser", default_uid)
    gid = context.get("runAsGroup", default_gid if uid == default_uid else 0 if uid == 0 else None)
    if uid is None or gid is None:
        raise BadInput(
            f"cannot tell which user and group {ray.get('image')} runs as; "
            "pass --user UID:GID, as `kubectl exec POD -- id` prints them"
        )
    return uid, gid


def _fit_user(sidecar: Object, ray: Object, user: User) -> None:
    context, rays = sidecar["securityContext"], ray.get("securityContext") or {}
    context["runAsUser"], context["runAsGroup"] = user
    if rays.get("privileged"):
        _note(
            f"{ray['name']} is privileged, so a sidecar may be refused its memory limit;"
            " the DaemonSet is not"
        )
    if user[0] == 0:
        # Root may look only into a process that has no capability which it lacks itself.
        del context["runAsNonRoot"], context["capabilities"]
        if "capabilities" in rays:
            context["capabilities"] = rays["capabilities"]


def _fit_environment(sidecar: Object, ray: Object, secret: str | None) -> None:
    has_gpus = any(
        name.startswith("nvidia.com/") and str(count) != "0"
        for name, count in ((ray.get("resources") or {}).get("limits") or {}).items()
    )
    fitted = []
    for variable in sidecar["env"]:
        if variable["name"] == "RAY_AUTH_TOKEN":
            rays = _named(ray.get("env"), "RAY_AUTH_TOKEN") or {}
            reference = (rays.get("valueFrom") or {}).get("secretKeyRef") or {"name": secret}
            variable["valueFrom"]["secretKeyRef"] |= reference
            if rays.get("value"):
                fitted.append(dict(rays))
            elif reference["name"]:
                fitted.append(variable)
        elif has_gpus or not variable["name"].startswith("NVIDIA_"):
            fitted.append(variable)
    sidecar["env"] = fitted


def _fit_address(sidecar: Object, ray: Object, cluster: Object, is_head: bool) -> None:
    """A worker asks the head's dashboard for actors' names, where that is sure to answer it."""
    sidecar["args"] = [flag for flag in sidecar["args"] if not flag.startswith("--ray.address=")]
    if is_head:
        return
    head = cluster["headGroupSpec"].get("rayStartParams") or {}
    auth = cluster.get("authOptions") or {}
    wants_token = auth.get("mode") == "token" or _named(ray.get("env"), "RAY_AUTH_MODE")
    if str(head.get("include-dashboard")).lower() == "false":
        obstacle = "the head has no dashboard"
    elif head.get("dashboard-host") in ("localhost", "127.0.0.1"):
        obstacle = "the head's dashboard listens on loopback"
    elif auth.get("enableK8sTokenAuth"):
        obstacle = "the sidecar has no Kubernetes token for the head"
    elif wants_token and not _named(sidecar["env"], "RAY_AUTH_TOKEN"):
        obstacle = "the token's Secret is not known; name it in authOptions.secretName"
    else:
        port = head.get("dashboard-port", 8265)
        _set_flag(sidecar, "--ray.address", f"http://$(FQ_RAY_IP):{port}")
        return
    _note(f"actors on workers are shown by class and pid, without their names, since {obstacle}")


def _set_flag(sidecar: Object, flag: str, value: str) -> None:
    others = [each for each in sidecar.get("args") or [] if not each.startswith(f"{flag}=")]
    sidecar["args"] = [*others, f"{flag}={value}"]


def _put(items: list[Object], item: Object) -> None:
    items[:] = [each for each in items if each.get("name") != item["name"]] + [item]


def _keep_incidents(pod: Object, sidecar: Object, claim: str) -> None:
    """Each pod writes to a folder of its own, which appears with its first incident."""
    name, folder = "ray-memory-incidents", "/mnt/ray-memory-incidents"
    _put(pod["volumes"], {"name": name, "persistentVolumeClaim": {"claimName": claim}})
    _put(sidecar["volumeMounts"], {"name": name, "mountPath": folder})
    pods_name = {"fieldRef": {"fieldPath": "metadata.name"}}
    _put(sidecar["env"], {"name": "POD_NAME", "valueFrom": pods_name})
    _set_flag(sidecar, "--history.directory", "/var/lib/ray-memory-exporter/history")
    _set_flag(sidecar, "--incidents.directory", f"{folder}/$(POD_NAME)")


def _post_to_slack(pod: Object, sidecar: Object, secret: str) -> None:
    name, folder = "ray-memory-slack", "/etc/ray-memory-slack"
    # Optional, or a missing Secret would keep Ray's pod from starting.
    _put(pod["volumes"], {"name": name, "secret": {"secretName": secret, "optional": True}})
    _put(sidecar["volumeMounts"], {"name": name, "mountPath": folder, "readOnly": True})
    _set_flag(sidecar, "--slack.webhook-file", f"{folder}/webhook-url")


def _copy_agent(pod: Object, sidecar: Object) -> None:
    """Adds an init container that copies the agent from the sidecar's image to Ray's container."""
    mount = {"name": _AGENT, "mountPath": _AGENT_VOLUME}
    copier = {"name": _AGENT, "command": ["sh", "-c", _COPY_AGENT], "volumeMounts": [mount]}
    for key in ("image", "imagePullPolicy", "resources", "securityContext"):
        if key in sidecar:
            copier[key] = copy.deepcopy(sidecar[key])
    others = [each for each in _items(pod, "initContainers") if each.get("name") != _AGENT]
    pod["initContainers"] = [copier, *others]
    _put(pod["volumes"], {"name": _AGENT, "emptyDir": {}})
    # Not read-only, so that Ray's Python compiles it once, and not for each worker.
    _put(pod["containers"][0]["volumeMounts"], dict(mount))


def _load_agent(template: Object, resource: Object) -> None:
    """Puts the agent on the PYTHONPATH of the command that starts Ray."""
    ray = template["spec"]["containers"][0]
    command, args = ray.get("command") or [], ray.get("args") or []
    text = " ".join([*command, *args])
    if _LOAD_AGENT in text:
        return
    annotations = ((o.get("metadata") or {}).get("annotations") or {} for o in (resource, template))
    is_own = any(
        str(each.get("ray.io/overwrite-container-cmd")).lower() == "true" for each in annotations
    )
    if not is_own and "ray start" not in text:
        # KubeRay joins these words into a line for bash, and adds `&& ray start`.
        ray["args"] = [*args, f"&& {_LOAD_AGENT}" if text else _LOAD_AGENT]
    elif command:
        ray["command"] = ["/bin/sh", "-c", f'{_LOAD_AGENT}; exec "$@"', "sh", *command]
    else:
        raise BadInput(
            f"--agent cannot tell what {ray['name']} runs; copy the ENTRYPOINT of"
            f" {ray.get('image')} into the container's `command`"
        )


def _fit_network_policy(cluster: Object, options: Options) -> None:
    if (policy := cluster.get("networkPolicy")) is None:
        return
    mode = policy.get("mode", "DenyAll")
    if mode != "DenyAllIngress" and options.slack_secret:
        _note(f"networkPolicy {mode} keeps the sidecars from Slack, unless egressRules allow it")
    if mode == "DenyAllEgress":
        return
    if not options.scrape_from:
        _note(f"networkPolicy {mode} closes port {_PORT}; open it with --scrape-from NAMESPACE")
        return
    for key in ("head", "worker"):
        policy[key] = policy.get(key) or {}
    # A worker group's own rules replace those of `worker`.
    for rules in (policy["head"], policy["worker"], *(policy.get("workerGroups") or [])):
        labels = {"kubernetes.io/metadata.name": options.scrape_from}
        rule = {
            "from": [{"namespaceSelector": {"matchLabels": labels}}],
            "ports": [{"protocol": "TCP", "port": _PORT}],
        }
        if rule not in _items(rules, "ingressRules"):
            rules["ingressRules"].append(rule)


def _share_rays_folder(ray: Object, sidecar: Object, patch: Object, temp_dir: str | None) -> None:
    """Ray's folder stays on the volume that it is on, if any."""
    (ours,) = patch["containers"][0]["volumeMounts"]
    folder = PurePosixPath(temp_dir or ours["mountPath"])
    mounts = _items(ray, "volumeMounts")
    if not any(folder.is_relative_to(mount["mountPath"]) for mount in mounts):
        taken = _named(mounts, ours["name"])
        mounts.append(
            {"name": "ray-memory-tmp" if taken else ours["name"], "mountPath": str(folder)}
        )
    above = (mount for mount in mounts if folder.is_relative_to(mount["mountPath"]))
    shared = max(above, key=lambda mount: len(mount["mountPath"]))
    sidecar["volumeMounts"][0] = shared | {"readOnly": True}
    patch["volumes"][0]["name"] = shared["name"]


def _is_gang(cluster: Object, resource: Object) -> bool:
    labels = (resource.get("metadata") or {}).get("labels") or {}
    scheduler = cluster["headGroupSpec"]["template"]["spec"].get("schedulerName")
    return any(label in labels for label in _GANG_LABELS) or scheduler in ("volcano", "yunikorn")


def _place(pod: Object, sidecar: Object, is_gang: bool) -> None:
    """In a gang it is an ordinary container, since KubeRay leaves native sidecars out of a gang's
    size. YuniKorn would then hold too little room for each pod, and give the gang up."""
    if is_gang and _named(pod.get("initContainers"), sidecar["name"]):
        pod["initContainers"].remove(sidecar)
        if not pod["initContainers"]:
            del pod["initContainers"]
    if not _earlier(pod, sidecar["name"]):
        _items(pod, "containers" if is_gang else "initContainers").append(sidecar)
    if is_gang:
        sidecar.pop("restartPolicy", None)


def _earlier(pod: Object, name: str) -> Object | None:
    return _named(pod.get("initContainers"), name) or _named(pod["containers"], name)


def _add_to_group(group: Object, cluster: Object, resource: Object, options: Options) -> None:
    # KubeRay makes up the name of a job's or a service's cluster.
    name = resource["metadata"].get("name") if resource.get("kind") == "RayCluster" else None
    patch = yaml.safe_load(PATCH.read_text(encoding="utf-8"))
    head, pod = cluster["headGroupSpec"], group["template"]["spec"]
    ray, (sidecar,) = pod["containers"][0], patch["initContainers"]
    if not pod.get("hostPID"):  # Kubernetes refuses the two together, and either will do.
        pod["shareProcessNamespace"] = patch["shareProcessNamespace"]
    _fit_user(sidecar, ray, _rays_user(pod, ray, options.user))
    _fit_environment(sidecar, ray, (cluster.get("authOptions") or {}).get("secretName") or name)
    _fit_address(sidecar, ray, cluster, group is head)
    # A worker with no folder of its own takes the head's.
    parameters = (head.get("rayStartParams") or {}) | (group.get("rayStartParams") or {})
    _share_rays_folder(ray, sidecar, patch, parameters.get("temp-dir"))
    if earlier := _earlier(pod, sidecar["name"]):
        if options.user:
            earlier["securityContext"] = sidecar["securityContext"]
        sidecar = earlier  # It may have been edited since, so it gets only what is asked for.
    _place(pod, sidecar, _is_gang(cluster, resource))
    sidecar["image"] = options.image
    volumes = _items(pod, "volumes")
    volumes += [volume for volume in patch["volumes"] if not _named(volumes, volume["name"])]
    if options.agent or _earlier(pod, _AGENT):
        _copy_agent(pod, sidecar)
        _load_agent(group["template"], resource)
    if options.incidents_claim:
        _keep_incidents(pod, sidecar, options.incidents_claim)
    if options.slack_secret:
        _post_to_slack(pod, sidecar, options.slack_secret)
    if new_flags := [flag for flag in options.flags if flag not in (sidecar.get("args") or [])]:
        sidecar["args"] = [*(sidecar.get("args") or []), *new_flags]


def _warn_of_restarts(cluster: Object, resource: Object) -> None:
    if (cluster.get("upgradeStrategy") or {}).get("type") == "Recreate":
        _note("upgradeStrategy is Recreate: applying this deletes every running pod, and its jobs")
    is_service = resource.get("kind") == "RayService"
    if is_service and (resource["spec"].get("upgradeStrategy") or {}).get("type") != "None":
        _note("applying this to a running RayService starts a second cluster, and ends the first")


def add_sidecar(manifest: bytes, options: Options) -> str:
    try:
        # Through JSON, so that groups which share a YAML anchor are patched apart.
        documents = json.loads(json.dumps([d for d in yaml.load_all(manifest, _Loader) if d]))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise BadInput(f"the manifest is not YAML: {' '.join(str(error).split())}") from None
    try:
        clusters = list(_clusters(documents))
        for cluster, resource in clusters:
            for group in (cluster["headGroupSpec"], *(cluster.get("workerGroupSpecs") or [])):
                _add_to_group(group, cluster, resource, options)
            _fit_network_policy(cluster, options)
            _warn_of_restarts(cluster, resource)
    except (LookupError, TypeError, AttributeError) as error:
        raise BadInput(f"a Ray cluster in the manifest is incomplete: {error!r}") from None
    if not clusters:
        raise BadInput("the manifest defines no Ray cluster: nothing in it has a headGroupSpec")
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


def _user(text: str) -> User:
    if not (match := re.fullmatch(r"([0-9]+):([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"must be two numbers such as 1000:100, not {text!r}")
    return int(match[1]), int(match[2])


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(f"must be the name of a Kubernetes object, not {text!r}")
    return text


def _flag(text: str) -> str:
    if not re.fullmatch(r"(--)?[a-z][-_.a-z]*(=.+)?", text):
        raise argparse.ArgumentTypeError(f"must be as in guard.restart=Env, not {text!r}")
    return f"--{text.removeprefix('--')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file", metavar="FILE", help="your manifest, or - for standard input")
    parser.add_argument("--image", required=True, help="your build of deploy/Dockerfile")
    parser.add_argument(
        "--user",
        type=_user,
        metavar="UID:GID",
        help="the user of your Ray image, where the manifest sets none and it is not Ray's own",
    )
    parser.add_argument(
        "--agent",
        action="store_true",
        help="load the agent into Ray's processes, for each call's memory and for `why`",
    )
    for flag, metavar, about in (
        ("--incidents-claim", "PVC", "keep incident files on this ReadWriteMany volume claim"),
        ("--slack-secret", "SECRET", "post to Slack directly, at this Secret's webhook-url"),
        ("--scrape-from", "NAMESPACE", "open the cluster's networkPolicy to Prometheus there"),
    ):
        parser.add_argument(flag, type=_name, metavar=metavar, help=about)
    parser.add_argument(
        "--flag",
        dest="flags",
        action="append",
        default=[],
        type=_flag,
        metavar="NAME=VALUE",
        help="a flag for the exporter, such as guard.restart=Env; repeatable",
    )
    args = parser.parse_args()
    options = Options(*(getattr(args, name) for name in Options._fields))
    try:
        manifest = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
        print(add_sidecar(manifest, options), end="")
    except OSError as error:
        sys.exit(f"add_sidecar: {error.filename}: {error.strerror}")
    except BadInput as error:
        sys.exit(f"add_sidecar: {error}")


if __name__ == "__main__":
    main()
