"""A real Ray cluster in a sandbox, under a driver that the test controls."""

import itertools
import json
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from harness.sandbox import ROOT, wait_for

NEWEST, MINIMAL, OLDER_DEFAULT = "newest", "2.47.1-minimal", "2.47.1-default"
DRIVER = Path(__file__).with_name("ray_driver.py")
_ports = itertools.count(21000)


def ray_python(version):
    """RAY_PYTHON puts any other installation of Ray in the place of the minimal one.

    Ray 2.6.3 also needs `async_timeout`, `pydantic<2`, `numpy<2` and `setuptools<80`.
    """
    if version == NEWEST:
        return sys.executable
    if version == MINIMAL and "RAY_PYTHON" in os.environ:
        return os.environ["RAY_PYTHON"]
    python = ROOT / ".tools" / f"ray-{version}" / "bin" / "python"
    if not python.exists():
        pytest.fail(f"Ray {version} is not installed; `make setup` installs it", pytrace=False)
    return str(python)


class Cluster:
    """`options` go to `ray.init`, and `wrapper` goes before the driver's command."""

    def __init__(self, sandbox, version=NEWEST, env=None, wrapper=(), **options):
        self.sandbox, self._port = sandbox, next(_ports)
        if options.setdefault("address", "local") == "local":
            options = {
                "num_cpus": 1,
                "object_store_memory": 100 << 20,
                "include_dashboard": False,
                "_temp_dir": str(sandbox.dir / "ray"),
            } | options
        command = ray_python(version), DRIVER, self._port, json.dumps(options)
        self.driver = sandbox.start(*wrapper, *command, env=env)
        started = lambda: sandbox.listening(self._port) or self.driver.poll() is not None  # noqa: E731
        wait_for(started, "Ray to start", 180)
        assert self.driver.poll() is None, self.driver.output
        self.session_dir = Path(self.run("context['session_dir']"))
        self.session, self.logs = self.session_dir.name, self.session_dir / "logs"
        self.node_id = self.run("ray.get_runtime_context().get_node_id()")

    def run(self, code, timeout=180):
        """Run code in the driver, and return its last expression's value. See ray_driver.py."""
        with self.sandbox.connect(self._port, timeout) as client, client.makefile("rw") as channel:
            channel.write(json.dumps(textwrap.dedent(code)) + "\n")
            channel.flush()
            answer = json.loads(channel.readline())
        assert "error" not in answer, answer["error"]
        return answer["value"]

    def actor(self, variable, class_name, **options):
        """Start an actor, known in the driver as `variable`. Returns its pid and ids."""
        return self.run(
            f"{variable} = actor({class_name!r}, **{options!r})\nray.get({variable}.who.remote())"
        )

    def in_actor(self, variable, code):
        """Run code in an actor. What it puts in `held` stays."""
        return self.run(f"ray.get({variable}.run.remote({textwrap.dedent(code)!r}))")

    @property
    def raylet_pid(self):
        return int(re.search(r" I (\d+) ", (self.logs / "raylet.out").read_text())[1])

    @property
    def logged_threshold(self):
        text = (self.logs / "raylet.out").read_text()
        return int(re.search(r"usage threshold at (\d+) bytes", text)[1])
