import os
import re
import shlex
import sys

import pytest

from harness.exporter import Exporter
from harness.synthetic import SyntheticRaylet
from tests.deploy.deploying import DEPLOY, output, run, tool

UNIT = DEPLOY / "systemd" / "ray-memory-exporter.service"
INSTALLED = "/opt/ray-memory-exporter/bin"


def setting(name):
    return re.search(rf"(?m)^{name}=(.*)", UNIT.read_text().replace("\\\n", ""))[1]


def test_systemd_finds_nothing_to_say(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace(INSTALLED, os.path.dirname(sys.executable)))
    result = run(tool("systemd-analyze"), "verify", unit)
    # A misspelt key is only a warning.
    assert result.returncode == 0 and UNIT.name not in result.stdout + result.stderr, result


def test_systemd_rates_it_ok():
    report = output(tool("systemd-analyze"), "security", "--offline=true", UNIT)
    assert re.search(r"Overall exposure level .* (OK|SAFE)", report), report


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to run as another user")
def test_its_user_and_capabilities_read_a_raylet_of_root(sandbox):
    """No systemd runs here, so setpriv gives the exporter what the unit would."""
    (worker,) = SyntheticRaylet(sandbox).add(actor_class="Trainer", mebibytes=20)
    granted = setting("AmbientCapabilities").lower().replace("cap_", "+").replace(" ", ",")
    user = "setpriv", "--reuid=61234", "--regid=61234", "--clear-groups", "--no-new-privs"
    rights = [f"--{kind}=-all,{granted}" for kind in ("inh-caps", "ambient-caps", "bounding-set")]
    command = setting("ExecStart").replace(INSTALLED, os.path.dirname(sys.executable))
    command = shlex.split(command.replace("$ARGS", "").replace("/var/lib", str(sandbox.dir)))
    exporter = Exporter(sandbox, command=(*user, *rights, *command))
    scrape = exporter.until(
        lambda s: s.all("process_memory_bytes", actor_id=worker.actor_id), "the actor"
    )
    assert not scrape.blind_spots & {"wrong_uid", "no_ptrace_access", "logs_unreadable"}
    assert scrape.value("collector_success", collector="memory") == 1
