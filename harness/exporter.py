"""The real exporter in a sandbox, and its scrapes."""

import itertools
import json
import sys
import time

from prometheus_client.parser import text_string_to_metric_families

from harness.sandbox import wait_for

MIB = 1 << 20
COMMAND = (sys.executable, "-m", "ray_memory_exporter")
# A scrape waits half a second for each reading, and then makes do with the last one. This one waits
# until a reading counts as hung, so that a busy machine cannot show a test an old figure.
_PATIENCE = """
from ray_memory_exporter import cli, monitor
monitor.SCRAPE = monitor.SCRAPE._replace(patience=3.0, last_patience=3.0, total=7.0)
raise SystemExit(cli.main())
"""
PATIENT_COMMAND = (sys.executable, "-c", _PATIENCE)
_ports = itertools.count(20300)


class Scrape:
    """Metric names are given without `raymem_`."""

    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]
        series = [(s.name, *sorted(s.labels.items())) for s in self.samples]
        assert len(series) == len(set(series)), "two series have equal labels"

    def all(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        names = (name, f"raymem_{name}")
        return [s for s in self.samples if s.name in names and wanted <= s.labels.items()]

    def one(self, name, **labels):
        found = self.all(name, **labels)
        assert len(found) == 1, f"{name} {labels}: {found or self.all(name)}"
        return found[0]

    def value(self, name, **labels):
        return self.one(name, **labels).value

    def get(self, name, **labels):
        """The value, or None where the series is absent."""
        return self.value(name, **labels) if self.all(name, **labels) else None

    def sum(self, name, **labels):
        return sum(sample.value for sample in self.all(name, **labels))

    @property
    def blind_spots(self):
        return {sample.labels["reason"] for sample in self.all("blind_spot_info")}


class Exporter:
    """`command` can put a wrapper, or another installation, in the exporter's place."""

    usual_command = COMMAND

    def __init__(self, sandbox, *flags, env=None, command=None, port=None):
        command = command or self.usual_command
        self.sandbox, self.port = sandbox, port or next(_ports)
        self._command, self._flags, self._env = command, flags, env
        address = f"--web.listen-address=127.0.0.1:{self.port}"
        self.process = sandbox.start(*command, address, *flags, env=env)
        wait_for(lambda: sandbox.listening(self.port) or self.process.poll() is not None, "a port")
        assert self.process.poll() is None, self.process.output
        self._scraped_at = 0
        self.scrape()

    def scrape(self):
        """A scrape with a sweep of its own: those within half a second would share one."""
        time.sleep(max(0, self._scraped_at + 0.55 - time.monotonic()))
        response = self.sandbox.http(self.port, "/metrics")
        self._scraped_at = time.monotonic()
        assert response.status == 200, self.process.output
        assert "Traceback" not in self.process.output, self.process.output
        return Scrape(response.body.decode())

    def until(self, condition, what, timeout=60):
        """The first scrape for which `condition` holds."""
        deadline = time.monotonic() + timeout
        while not condition(scrape := self.scrape()):
            samples = "\n".join(line for line in scrape.text.splitlines() if line[0] != "#")
            assert time.monotonic() < deadline, f"never saw {what}:\n{self.process.output}{samples}"
        return scrape

    def status(self):
        """What the `status` command prints, run with the same flags."""
        return self.sandbox.run(*self._command, "status", *self._flags, env=self._env)

    def report(self):
        return json.loads(self.sandbox.http(self.port, "/status.json").body)
