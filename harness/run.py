"""The real `run` in a sandbox, and a real Ray job to give it."""

import itertools
import json
import re
import sys
from pathlib import Path

from harness.exporter import COMMAND
from harness.sandbox import wait_for

_RAY_JOB = Path(__file__).with_name("run_job.py")
_numbers = itertools.count()


def ray_job(sandbox, *behaviours, seconds, address="local"):
    """A command. Each behaviour is an actor class of run_job.py."""
    folder = sandbox.dir / f"ray{next(_numbers)}"
    return sys.executable, _RAY_JOB, address, folder, seconds, *behaviours


class Run:
    """The job's output and that of `run` go to one file, which `run` follows."""

    def __init__(self, sandbox, command, *flags, env=None):
        self._report = sandbox.dir / f"report-{next(_numbers)}.json"
        arguments = "run", f"--report={self._report}", *flags, "--", *command
        self.process = sandbox.start(*COMMAND, *arguments, env=env)

    def wait_for(self, pattern, timeout=180):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.process.output)
            assert match or not has_ended, self.process.output
            return match

        return wait_for(found, pattern, timeout)

    def wait(self, timeout=180):
        status = self.process.wait(timeout)
        assert "ray-memory-exporter: Traceback" not in self.process.output, self.process.output
        return status

    @property
    def said(self):
        """Its own lines."""
        return re.findall(r"(?m)^ray-memory-exporter: (.*)", self.process.output)

    @property
    def report(self):
        return json.loads(self._report.read_text())

    def group(self, name):
        (found,) = (each for each in self.report["groups"] if each["group"] == name)
        return found
