"""Plain Python processes with the agent loaded, for tests that need no Ray."""

import contextlib
import os
import subprocess
import sys
import textwrap

from ray_memory_exporter.actions.agent_client import agent_environment

# AGENT_PYTHON runs the jobs on another interpreter. It needs no package.
PYTHON = os.environ.get("AGENT_PYTHON", sys.executable)


def with_agent(**variables):
    environment = {**os.environ, **variables}
    return environment | agent_environment(environment)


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
