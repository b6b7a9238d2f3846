"""Installs the working tree as a user would, in an environment that has no Ray."""

import functools
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from harness.sandbox import ROOT

_scratch = tempfile.TemporaryDirectory(prefix="raymem-install-")


def _run(*argv, cwd=None):
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@functools.cache
def installed_from(source):
    """The path of the command, installed from a "wheel" or a "git" URL."""
    home = Path(_scratch.name) / source
    copy = home / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        _run(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, copy)
        (requirement,) = home.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            _run(*git, *command, cwd=copy)
        requirement = f"git+file://{copy}"
    venv.create(home / "venv", symlinks=True)
    python = home / "venv/bin/python"
    _run(sys.executable, "-m", "pip", "--python", python, "install", requirement)
    shutil.rmtree(copy)
    assert subprocess.run([python, "-c", "import ray"], capture_output=True).returncode
    return str(python.with_name("ray-memory-exporter"))
