"""The Dockerfile's steps without Docker: a stage is a folder, and the base image is this Python."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from harness.exporter import Exporter
from harness.sandbox import ROOT
from tests.deploy.deploying import DEPLOY, add_sidecar, example_cluster, output, pods_of, run

# The image's own folders, which the steps are made to find inside the stage's.
IMAGE_PATHS = re.compile(r"(?<![\w/])(/src|/opt|/run|/var/lib)\b")


def instructions():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    return [line.split(" ", 1) for line in text.splitlines() if line and not line.startswith("#")]


def copy(source, target):
    if source.is_dir():
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, target, symlinks=True, ignore=ignore, dirs_exist_ok=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def send_context(folder):
    first, *rest = re.findall(r"(?m)^[^#\n].*", (ROOT / ".dockerignore").read_text())
    assert first == "*"
    for pattern in (line[1:] for line in rest if line.startswith("!")):
        for path in ROOT.glob(pattern):
            copy(path, folder / path.relative_to(ROOT))


def build(scratch):
    """Returns the last stage's folder, environment, user and entry point."""
    context, root, built, tools = (scratch / name for name in ("context", "root", "built", "bin"))
    send_context(context)
    tools.mkdir()
    (tools / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (tools / "python").chmod(0o755)
    image = {}
    for name, text in instructions():
        text = IMAGE_PATHS.sub(rf"{root}\1", text)
        if name == "FROM":
            if root.exists():
                root.rename(built)
            root.mkdir()
            image = {"ENV": {"PATH": f"{tools}:/usr/bin:/bin"}, "WORKDIR": root}
        elif name == "WORKDIR":
            image[name] = Path(text)
            image[name].mkdir(parents=True)
        elif name == "COPY" and text.startswith("--from=build"):
            _, source, target = text.split()
            copy(built / Path(source).relative_to(root), Path(target))
        elif name == "COPY":
            *patterns, target = text.split()
            for pattern in patterns:
                sources = list(context.glob(pattern))
                assert sources, f"the context has no {pattern}"
                for source in sources:
                    inside = source.name if target.endswith("/") else ""
                    copy(source, image["WORKDIR"] / target / inside)
        elif name == "RUN":
            if os.geteuid():
                text = re.sub(r"-[og] \d+ ", "", text)  # Only root can give a folder away.
            # The machine's own environment says where pip finds packages.
            output("sh", "-c", text, cwd=image["WORKDIR"], env=os.environ | image["ENV"])
        elif name == "ENV":
            text = text.replace("$PATH", image["ENV"]["PATH"])
            image[name] |= dict(word.split("=", 1) for word in text.split())
        else:
            assert name in ("USER", "EXPOSE", "ENTRYPOINT")
            image[name] = text
    shutil.rmtree(built)
    shutil.rmtree(context)
    return root, image["ENV"], image["USER"], json.loads(image["ENTRYPOINT"])


@pytest.mark.extended
def test_the_image_serves_and_bundles_without_ray(sandbox):
    root, environment, user, entry_point = build(sandbox.dir)
    assert user == "1000:100"
    python = root / "opt/venv/bin/python"
    assert "No module named 'ray'" in run(python, "-Ic", "import ray").stderr
    output(python, "-Ic", "import bcrypt")
    assert (root / "var/lib/ray-memory-exporter").stat().st_mode & 0o770 == 0o770

    (sidecar,) = pods_of(example_cluster()["spec"])[0]["initContainers"]
    exporter = Exporter(sandbox, command=sidecar["command"], env=environment)
    assert exporter.scrape().value("memory_limit_bytes") > 0
    assert sandbox.http(exporter.port, "/runbooks/RayOomKill.md").status == 200
    sandbox.run(*entry_point, "bundle", "out", env=environment)
    assert len(list(sandbox.dir.glob("out/dashboards/*.json"))) == 3

    with_agent = yaml.safe_load(add_sidecar(example_cluster(), "--agent").stdout)
    copier = pods_of(with_agent["spec"])[0]["initContainers"][0]
    volume = root / copier["volumeMounts"][0]["mountPath"].lstrip("/")
    volume.mkdir(parents=True)
    for _ in range(2):  # Init containers run again when a pod's sandbox restarts.
        output(*(IMAGE_PATHS.sub(rf"{root}\1", word) for word in copier["command"]))
    assert [path.name for path in volume.glob("agent/boot/*.py")] == ["sitecustomize.py"]
