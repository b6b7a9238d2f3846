"""Runs `explain` in this process."""

import tempfile
from pathlib import Path

import yaml

from ray_memory_exporter.commands import explain as command

HERE = Path(__file__).parent
CASES = sorted((HERE / "cases").glob("*.log"))
MESSAGES = yaml.safe_load((HERE / "messages.yaml").read_text("utf-8"))


def case(name):
    return (HERE / "cases" / f"{name}.log").read_text("utf-8")


def explain(log):
    """The JSON verdict and the text for a path, or for the content of a file."""
    if not isinstance(log, Path):
        with tempfile.NamedTemporaryFile() as file:
            file.write(log.encode() if isinstance(log, str) else log)
            file.flush()
            return explain(Path(file.name))
    verdict = command.explain(str(log), warn=print)
    return verdict.death.as_json(), verdict.text()


def verdict_of(log):
    return explain(log)[0]
