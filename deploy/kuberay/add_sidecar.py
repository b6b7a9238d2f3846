#!/usr/bin/env python3
"""Prints a RayCluster, RayJob or RayService with sidecar-patch.yaml merged into each pod.

Kubernetes cannot merge lists in a custom resource, so `kubectl patch` would replace your own
containers and volumes. This keeps them. Run it again to change the image. It needs PyYAML.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

Object = dict[str, Any]
User = tuple[int, int]

PATCH = Path(__file__).with_name("sidecar-patch.yaml")
_RAYS_IMAGES = re.compile(r"(^|/)(rayproject|anyscale)/ray(-ml|-llm)?([:@]|$)")
_RAYS_USER = (1000, 100)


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


def _clusters(value: Any, name: str | None = None) -> Iterator[tuple[Object, str | None]]:
    """Each cluster's spec, with the cluster's name where KubeRay does not make one up."""
    if isinstance(value, list):
        for item in value:
            yield from _clusters(item)
    elif isinstance(value, dict) and "headGroupSpec" in value:
        yield value, name
    elif isinstance(value, dict):
        name = value["metadata"].get("name") if value.get("kind") == "RayCluster" else None
        for item in value.values():
            yield from _clusters(item, name)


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
        print(
            f"add_sidecar: {ray['name']} is privileged, so a sidecar may be refused its memory "
            "limit; the DaemonSet is not",
            file=sys.stderr,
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
            if reference["name"]:
                fitted.append(variable)
        elif has_gpus or not variable["name"].startswith("NVIDIA_"):
            fitted.append(variable)
    sidecar["env"] = fitted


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


def _add_to_group(
    group: Object, image: str, user: User | None, secret: str | None, temp_dir: str | None
) -> None:
    patch = yaml.safe_load(PATCH.read_text(encoding="utf-8"))
    pod = group["template"]["spec"]
    ray, (sidecar,) = pod["containers"][0], patch["initContainers"]
    if not pod.get("hostPID"):  # Kubernetes refuses the two together, and either will do.
        pod["shareProcessNamespace"] = patch["shareProcessNamespace"]
    sidecar["image"] = image
    _fit_user(sidecar, ray, _rays_user(pod, ray, user))
    _fit_environment(sidecar, ray, secret)
    _share_rays_folder(ray, sidecar, patch, temp_dir)
    if earlier := _named(pod.get("initContainers"), sidecar["name"]):
        earlier["image"] = image  # The rest may have been edited since.
        if user:
            earlier["securityContext"] = sidecar["securityContext"]
    else:
        _items(pod, "initContainers").append(sidecar)
    volumes = _items(pod, "volumes")
    volumes += [volume for volume in patch["volumes"] if not _named(volumes, volume["name"])]


def add_sidecar(manifest: bytes, image: str, user: User | None) -> str:
    try:
        # Through JSON, so that groups which share a YAML anchor are patched apart.
        documents = json.loads(json.dumps([d for d in yaml.load_all(manifest, _Loader) if d]))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise BadInput(f"the manifest is not YAML: {' '.join(str(error).split())}") from None
    try:
        clusters = list(_clusters(documents))
        for cluster, name in clusters:
            secret = (cluster.get("authOptions") or {}).get("secretName") or name
            head = cluster["headGroupSpec"]
            for group in (head, *(cluster.get("workerGroupSpecs") or [])):
                # A worker with no folder of its own takes the head's.
                parameters = (head.get("rayStartParams") or {}) | (
                    group.get("rayStartParams") or {}
                )
                _add_to_group(group, image, user, secret, parameters.get("temp-dir"))
    except (LookupError, TypeError, AttributeError) as error:
        raise BadInput(f"a Ray cluster in the manifest is incomplete: {error!r}") from None
    if not clusters:
        raise BadInput("the manifest defines no Ray cluster: nothing in it has a headGroupSpec")
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


def _user(text: str) -> User:
    if not (match := re.fullmatch(r"([0-9]+):([0-9]+)", text)):
        raise argparse.ArgumentTypeError(f"must be two numbers such as 1000:100, not {text!r}")
    return int(match[1]), int(match[2])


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
    args = parser.parse_args()
    try:
        manifest = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
        print(add_sidecar(manifest, args.image, args.user), end="")
    except OSError as error:
        sys.exit(f"add_sidecar: {error.filename}: {error.strerror}")
    except BadInput as error:
        sys.exit(f"add_sidecar: {error}")


if __name__ == "__main__":
    main()
