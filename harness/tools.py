"""Finds the outside programs that tests and benchmarks run."""

import shutil
from pathlib import Path

import pytest

LOCAL = Path(__file__).resolve().parents[1] / ".tools" / "bin"

# Program -> the Debian package that has it. Debian also renames some programs after their package.
PACKAGES = {
    "promtool": "prometheus",
    "alertmanager": "prometheus-alertmanager",
    "amtool": "prometheus-alertmanager",
    "process-exporter": "prometheus-process-exporter",
}


def program(name):
    """The path of a program, from PATH or else from .tools/bin. A missing one fails the test."""
    for folders in (None, LOCAL):
        for spelling in (name, f"prometheus-{name}"):
            if found := shutil.which(spelling, path=folders):
                return str(Path(found).absolute())
    package = PACKAGES.get(name, name)
    pytest.fail(
        f"{name} is not installed: put it on PATH, or run scripts/fetch-tools.sh {package}",
        pytrace=False,
    )
