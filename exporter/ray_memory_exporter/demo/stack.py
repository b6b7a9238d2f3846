"""Starts the exporter, the Ray job, Alertmanager and Prometheus, all on loopback."""

import http.client
import json
import os
import secrets
import shutil
import site
import socket
import sys

import yaml

from ray_memory_exporter import bundle
from ray_memory_exporter.demo.job import READY_FILE
from ray_memory_exporter.demo.keeper import Keeper
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.views.status_json import Json

_DEFAULT_PORT = 20265
_PROGRAMS = {
    "Prometheus": ("prometheus",),
    "Alertmanager": ("alertmanager", "prometheus-alertmanager"),  # the second is Debian's name
}
# The node's own figures would drown a small leak, or raise alerts about somebody else's job.
_OF_THE_NODE = "raymem_(memory|gpu|events|last_event|collector)_.+"


def find_program(name: str) -> str | None:
    found = next(filter(None, map(shutil.which, _PROGRAMS[name])), None)
    return found and os.path.abspath(found)


def missing_programs() -> list[str]:
    return [name for name in _PROGRAMS if not find_program(name)]


def _free_address(preferred: int = 0) -> str:
    try:
        with socket.create_server(("127.0.0.1", preferred)) as probe:
            return f"127.0.0.1:{probe.getsockname()[1]}"
    except OSError as error:
        if not preferred:
            raise UserError(f"cannot listen on 127.0.0.1: {error.strerror}") from None
        return _free_address()


def environment(folder: str) -> dict[str, str]:
    """None of the user's own settings for Ray, which may name their cluster or its token."""
    inherited = {n: value for n, value in os.environ.items() if not n.upper().startswith("RAY_")}
    if "PYTHONPATH" in inherited:  # The processes start in another folder.
        paths = inherited["PYTHONPATH"].split(os.pathsep)
        inherited["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    return inherited | {
        "HOME": folder,
        "USERPROFILE": folder,
        "PYTHONUSERBASE": site.getuserbase(),  # Packages may lie under the real home.
        "TMPDIR": folder,
        "RAY_TMPDIR": folder,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it keeps Ray on loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_metrics_report_interval_ms": "2000",
        # On a large node, the numeric libraries' thread pools would outweigh the job.
        "OMP_NUM_THREADS": "1",
    }


def pretend_rules(ray_session: str, limit: int) -> Json:
    """The scope's figures, as if the job had a container of `limit` bytes to itself."""
    groups = f"raymem_group_memory_bytes{{ray_session={json.dumps(ray_session)}}}"
    used = "raymem_memory_used_bytes"
    records = {
        used: f"sum without (ray_session, role, group) ({groups})",
        "raymem_memory_peak_bytes": f"max_over_time({used}[1m])",
        "raymem_memory_limit_bytes": f"0 * {used} + {limit}",
        "raymem_memory_kill_threshold_bytes": f"0 * {used} + {int(0.95 * limit)}",
    }
    rules = [{"record": name, "expr": expression} for name, expression in records.items()]
    return {"groups": [{"name": "demo-container", "rules": rules}]}


def _scrape_config(exporter: str, ray_session: str) -> Json:
    return {
        "job_name": "ray-memory-exporter",
        "static_configs": [{"targets": [exporter]}],
        "metric_relabel_configs": [
            {"action": "drop", "source_labels": ["__name__"], "regex": _OF_THE_NODE},
            # The job's own series, and those that belong to no process and no Ray session.
            {
                "action": "keep",
                "source_labels": ["ray_session", "role"],
                "regex": f"{ray_session};.*|;",
            },
        ],
    }


class Stack:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._folder = keeper, keeper.folder
        self._environment = environment(str(keeper.folder))
        self.exporter = _free_address(_DEFAULT_PORT)

    def start_job_and_exporter(self) -> None:
        # Without this file in its home, Ray asks the clouds' metadata services where it runs,
        # even with usage statistics off.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        python = (sys.executable, "-m")
        job = (*python, "ray_memory_exporter.demo.job", str(self._folder))
        flags = f"--web.listen-address={self.exporter}", "--incidents.directory=incidents"
        self._keeper.start("exporter", (*python, "ray_memory_exporter", *flags), self._environment)
        self._keeper.start("job", job, self._environment)

    def ray_session(self) -> str | None:
        """None until the job's actors are up."""
        try:
            return str(json.loads((self._folder / READY_FILE).read_text())["ray_session"])
        except FileNotFoundError:
            return None

    def report(self) -> Json | None:
        """What the status page shows. Not through urllib, which would ask the user's proxy."""
        client = http.client.HTTPConnection(self.exporter, timeout=3)
        try:
            client.request("GET", "/status.json")
            return dict(json.loads(client.getresponse().read()))
        except (OSError, ValueError, http.client.HTTPException):
            return None
        finally:
            client.close()

    def start_alerting(self, ray_session: str, limit: int, slack_url: str) -> str:
        """Returns Prometheus's address."""
        files, alertmanager = self._folder / "bundle", _free_address()
        bundle.write(files, bundle.DEMO_SETTINGS)
        bundle.DEMO_SETTINGS.webhook_path(files).write_text(slack_url)
        (files / "demo.rules.yml").write_text(yaml.safe_dump(pretend_rules(ray_session, limit)))
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["demo.rules.yml", bundle.RULES_FILE],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [_scrape_config(self.exporter, ray_session)],
        }
        (files / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._serve(
            "Alertmanager",
            alertmanager,
            f"--config.file={files / bundle.ALERTMANAGER_FILE}",
            "--storage.path=alertmanager",
            "--cluster.listen-address=",
        )
        prometheus = _free_address()
        flags = f"--config.file={files / 'prometheus.yml'}", "--storage.tsdb.path=prometheus"
        self._serve("Prometheus", prometheus, *flags)
        return prometheus

    def _serve(self, name: str, address: str, *flags: str) -> None:
        command = find_program(name) or name, f"--web.listen-address={address}", *flags
        self._keeper.start(name, command, self._environment)
