"""Plain Python processes with the agent loaded, for tests that need no Ray."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from ray_memory_exporter.why.agent_client import agent_environment

# AGENT_PYTHON runs the jobs on another interpreter. Only test_unnoticed.py needs Ray in it.
PYTHON = os.environ.get("AGENT_PYTHON", sys.executable)


# A job with these variables has a running agent, though it uses neither Ray nor CUDA.
STARTED = agent_environment({"PYTHONPATH": str(Path(__file__).with_name("agent_at_start"))})


def as_under_run(**variables):
    """An environment in which the agent waits for Ray or CUDA."""
    environment = {**os.environ, **variables}
    return environment | agent_environment(environment)


def with_agent(**variables):
    return {**os.environ, **variables, **STARTED}


@contextlib.contextmanager
def job(folder, code, env=None, python=PYTHON):
    """Runs `code` as job.py, and waits for its first line of output."""
    script = folder / "job.py"
    script.write_text(textwrap.dedent(code))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [python, "-u", script], env=env or with_agent(), text=True, **pipes
    ) as process:
        try:
            process.first_line = process.stdout.readline().strip()
            assert process.first_line, process.stderr.read()
            yield process
        finally:
            process.kill()


def prompt(process, line=""):
    """Send the job a line, and return its next one."""
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()
