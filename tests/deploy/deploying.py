"""What the tests of deploy/ share."""

import importlib.util
import shutil
import subprocess
import sys

import pytest
import yaml

from harness.sandbox import ROOT, wait_for
from harness.tools import LOCAL

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "ray-memory-exporter"
IMAGE = "registry.example.com/ray-memory-exporter:0.3.0"
WITH_IMAGE = "--set=image.repository=registry.example.com/ray-memory-exporter"


def tool(name):
    """The path of a program. The test is skipped without it."""
    found = shutil.which(name) or shutil.which(name, path=LOCAL)
    if not found:
        source = "systemd" if name.startswith("systemd") else "scripts/fetch-kubernetes-tools.sh"
        pytest.skip(f"needs {name}, which comes with {source}")
    return found


def run(*argv, **options):
    return subprocess.run([str(word) for word in argv], capture_output=True, text=True, **options)


def output(*argv, **options):
    result = run(*argv, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def load_script(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def documents(text):
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [document for document in yaml.load_all(text, loader) if document]


def render(*flags, chart=CHART):
    """The chart's resources, by kind."""
    kinds = {}
    text = output(tool("helm"), "template", "ray-memory", chart, "-n", "monitoring", *flags)
    for resource in documents(text):
        kinds.setdefault(resource["kind"], []).append(resource)
    return kinds


def add_sidecar(manifest, *flags):
    text = manifest if isinstance(manifest, str) else yaml.safe_dump(manifest)
    script = DEPLOY / "kuberay" / "add_sidecar.py"
    return run(sys.executable, script, "--image", IMAGE, *flags, "-", input=text)


def example_cluster():
    return yaml.safe_load((DEPLOY / "kuberay" / "raycluster.yaml").read_text())


def pods_of(cluster_spec):
    groups = [cluster_spec["headGroupSpec"], *cluster_spec.get("workerGroupSpecs", [])]
    return [group["template"]["spec"] for group in groups]


def until_listening(sandbox, process, port):
    def ready():
        assert process.poll() is None, process.output
        return sandbox.listening(port)

    wait_for(ready, f"port {port}", interval=0.05)


def listeners(sandbox):
    """Every TCP address that is listened on in the sandbox, as /proc/net writes it."""
    tables = (sandbox.path(f"/proc/1/net/{name}") for name in ("tcp", "tcp6"))
    rows = (row.split() for t in tables if t.exists() for row in t.read_text().splitlines())
    return [row[1] for row in rows if row[3] == "0A"]


def on_loopback(address):
    return address.startswith("0100007F:")


def processes(sandbox, *words):
    """The sandbox's pids whose command line has each of these as a word."""
    found = []
    for folder in sandbox.path("/proc").glob("[0-9]*"):
        try:
            command = (folder / "cmdline").read_text().split("\0")
        except OSError:
            continue
        if set(words) <= set(command):
            found.append(int(folder.name))
    return sorted(found)
