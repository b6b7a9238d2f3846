import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from harness.sandbox import ROOT, wait_for
from harness.slack import Slack
from harness.tools import program
from tests.deploy.deploying import (
    DEPLOY,
    listeners,
    on_loopback,
    output,
    run,
    tool,
    until_listening,
)


def config(**variables):
    """The command, and an environment that holds only these variables."""
    compose = (
        tool("docker-compose"),
        "--env-file",
        os.devnull,
        "-f",
        DEPLOY / "compose/compose.yaml",
    )
    return (*compose, "config", "--format=json"), variables


@pytest.fixture(scope="module")
def services():
    command, env = config(GRAFANA_PASSWORD="chosen", SLACK_WEBHOOK_URL="http://127.0.0.1/")
    return json.loads(output(*command, env=env))["services"]


def test_there_is_no_default_password():
    command, env = config(GRAFANA_PASSWORD="")
    result = run(*command, env=env)
    assert result.returncode and "GRAFANA_PASSWORD" in result.stderr


def test_grafana_is_on_loopback_and_finds_its_dashboards_and_prometheus(services):
    grafana = services["grafana"]
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    mounts = {each["target"]: Path(each["source"]) for each in grafana["volumes"]}

    def provisioned(kind):
        return yaml.safe_load(
            next(mounts[f"/etc/grafana/provisioning/{kind}"].iterdir()).read_text()
        )

    folder = provisioned("dashboards")["providers"][0]["options"]["path"]
    assert mounts[folder] == ROOT / "dashboards"
    assert provisioned("datasources")["datasources"][0]["url"] == "http://localhost:9090"
    assert {service["network_mode"] for service in services.values()} == {"host"}


def test_the_services_commands_take_an_alert_to_slack_and_stay_on_loopback(services, sandbox):
    """Without Docker: this machine's programs, with the containers' paths moved to a folder."""

    def moved(text):
        return re.sub(r'(?<=[="])/(?=etc/|var/|prometheus$|alertmanager$)', f"{sandbox.dir}/", text)

    programs = {name: program(name) for name in ("prometheus", "alertmanager")}
    with Slack(sandbox) as slack:
        for name, path in (programs | {"exporter": "ray-memory-exporter"}).items():
            for mount in services[name]["volumes"]:
                target = Path(f"{sandbox.dir}{mount['target']}")
                target.parent.mkdir(parents=True, exist_ok=True)
                if mount["type"] == "bind":
                    shutil.copy(mount["source"], target)
                    text = re.sub(r"(wait|interval): (15|30)s", r"\1: 1s", target.read_text())
                    target.write_text(moved(text))
            for secret in services[name].get("secrets", []):
                Path(f"{sandbox.dir}{secret['target']}").write_text(slack.url)
            command = services[name]["command"]
            port = int(command[0].rpartition(":")[2])
            until_listening(sandbox, sandbox.start(path, *map(moved, command)), port)

        alert = json.dumps([{"labels": {"alertname": "RayMemoryTest"}}])
        sandbox.http(9093, "/api/v2/alerts", "POST", alert, {"Content-Type": "application/json"})
        slack.wait_for("RayMemoryTest")
        for path, sign in (
            ("query?query=raymem_build_info", b"ray-memory-exporter"),
            ("rules", b"RayOomKill"),
            ("alertmanagers", b"127.0.0.1:9093"),
        ):
            wait_for(lambda p=path, s=sign: s in sandbox.http(9090, f"/api/v1/{p}").body, path)
        assert len(listeners(sandbox)) == 4 and all(map(on_loopback, listeners(sandbox)))
