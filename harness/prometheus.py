"""Real Prometheus and Alertmanager servers in a sandbox, which ends them when it closes."""

import json
from urllib.parse import urlencode

import yaml

from harness.sandbox import wait_for
from harness.tools import program


class _Server:
    def __init__(self, sandbox, name, port, *flags, cwd=None):
        self.sandbox, self.port, self.address = sandbox, port, f"127.0.0.1:{port}"
        self.process = sandbox.start(
            program(name), f"--web.listen-address={self.address}", *flags, cwd=cwd
        )
        wait_for(self._ready, f"{name} to start", interval=0.05)

    def _ready(self):
        assert self.process.poll() is None, self.process.output
        return (
            self.sandbox.listening(self.port)
            and self.sandbox.http(self.port, "/-/ready").status == 200
        )


class Alertmanager(_Server):
    def __init__(self, sandbox, config, port=9093, cwd=None):
        super().__init__(
            sandbox,
            "alertmanager",
            port,
            f"--config.file={config}",
            f"--storage.path={sandbox.dir / f'alertmanager-{port}'}",
            "--cluster.listen-address=",
            cwd=cwd,
        )

    def post(self, alerts):
        """Hand over alerts as Prometheus does: dicts of `labels`, `annotations` and `endsAt`."""
        headers = {"Content-Type": "application/json"}
        reply = self.sandbox.http(self.port, "/api/v2/alerts", "POST", json.dumps(alerts), headers)
        assert reply.status == 200, reply.body

    def alerts(self):
        """Every active alert. `status.inhibitedBy` tells which are muted."""
        return json.loads(self.sandbox.http(self.port, "/api/v2/alerts").body)


class Prometheus(_Server):
    """Scrapes `targets` (`HOST:PORT`) as the job `ray-memory`, or else whole `scrape_configs`."""

    def __init__(
        self,
        sandbox,
        targets=(),
        *,
        scrape_configs=None,
        rule_files=(),
        alertmanager=None,
        interval="1s",
        port=9090,
    ):
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "rule_files": [str(path) for path in rule_files],
            "scrape_configs": scrape_configs
            or [{"job_name": "ray-memory", "static_configs": [{"targets": list(targets)}]}],
        }
        if alertmanager:
            receivers = [{"static_configs": [{"targets": [alertmanager.address]}]}]
            config["alerting"] = {"alertmanagers": receivers}
        path = sandbox.dir / f"prometheus-{port}.yml"
        path.write_text(yaml.safe_dump(config))
        storage = f"--storage.tsdb.path={sandbox.dir / f'prometheus-{port}'}"
        super().__init__(sandbox, "prometheus", port, f"--config.file={path}", storage)

    def api(self, endpoint, **parameters):
        """The `data` of a successful answer from /api/v1/ENDPOINT."""
        reply = self.sandbox.http(self.port, f"/api/v1/{endpoint}?{urlencode(parameters, True)}")
        assert reply.status == 200, f"{parameters}: {reply.body.decode()}"
        return json.loads(reply.body)["data"]

    def query(self, expression):
        """An instant vector, as a list of (labels, value)."""
        result = self.api("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def wait_for(self, expression, timeout=60):
        """The first result of `expression` that is not empty."""
        return wait_for(lambda: self.query(expression), f"a result of {expression}", timeout)
