import importlib.util
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from harness.clean_up import doomed, matching
from harness.cluster import MINIMAL, ray_python
from harness.exporter import Scrape
from harness.sandbox import wait_for
from tests.deploy.deploying import DEPLOY, load_script, processes, run

LAUNCH = DEPLOY / "ray" / "launch.py"
MODULES = (
    "ray_memory_exporter ahocorasick_rs inotify_simple prometheus_client psutil pynvml tornado yaml"
)
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0123456789abcdef"}


def packages(folder):
    """What `pip install --target` would write, from this environment."""
    folder.mkdir()
    for name in MODULES.split():
        origin = Path(importlib.util.find_spec(name).origin)
        if origin.name == "__init__.py":
            ignore = shutil.ignore_patterns("__pycache__", "test", "tests")
            shutil.copytree(origin.parent, folder / name, ignore=ignore)
        else:
            shutil.copy(origin, folder)
    return folder


class Nodes:
    """Real raylets, each in a pid namespace of its own, as on separate machines."""

    def __init__(self, sandbox, python, env=None):
        self.sandbox, self.python, self.env = sandbox, python, TOKEN | (env or {})
        self.file = sandbox.dir / "targets" / "ray.json"
        self._count = 0
        self.add("--head", "--include-dashboard=false", f"--temp-dir={sandbox.dir}/ray")

    def add(self, *flags):
        self._count += 1
        machine = "unshare", "--pid", "--fork", "--mount-proc"
        ports = 11000 + 1000 * self._count
        node = self.sandbox.start(
            *(*machine, "sh", "-c", '"$@" && echo UP && sleep 1000', "init"),
            *(Path(self.python).with_name("ray"), "start", "--num-cpus=0"),
            *(flags or ["--address=127.0.0.1:6379"]),
            "--object-store-memory=80000000",
            f"--min-worker-port={ports}",
            f"--max-worker-port={ports + 999}",
            "--dashboard-agent-listen-port=0",
            env=self.env,
        )
        wait_for(lambda: "\nUP\n" in node.output or node.poll() is not None, "a node", 180)
        assert node.poll() is None, node.output

    def launch(self, *flags):
        command = self.python, LAUNCH, self.file, "--address=127.0.0.1:6379", *flags
        return self.sandbox.start(*command, env=self.env)

    def ports(self):
        (group,) = json.loads(self.file.read_text()) if self.file.exists() else [{"targets": []}]
        return {int(target.rpartition(":")[2]) for target in group["targets"]}

    def until_targets(self, count, launcher):
        def reached():
            assert launcher.poll() is None, launcher.output
            return len(self.ports()) == count

        wait_for(reached, f"{count} targets", 200)
        return self.ports()

    def scrape(self, port):
        return Scrape(self.sandbox.http(port, "/metrics").body.decode())

    def exporters(self):
        return sorted(matching(self.sandbox, "-f", "^memory-exporter :"))


@pytest.mark.ray
@pytest.mark.extended
def test_every_node_gets_one_exporter_that_is_no_worker_of_ray(sandbox):
    nodes = Nodes(sandbox, ray_python(MINIMAL))
    nodes.add()
    shipped = f"--packages={packages(sandbox.dir / 'packages')}"
    launcher = nodes.launch(shipped, "--", "--no-collector.disk")
    first_two = nodes.until_targets(2, launcher)
    early_raylets = set(processes(sandbox, "--num_prestart_python_workers=0"))

    nodes.add()
    ports = nodes.until_targets(3, launcher)
    scrapes = [nodes.scrape(port) for port in ports]
    assert len({scrape.one("raylet_up").labels["node_id"] for scrape in scrapes}) == 3
    assert not any(scrape.sum("events_total") for scrape in scrapes)
    exporters = nodes.exporters()
    keepers = processes(sandbox, "memory-exporter", "keeper")
    assert len(exporters) == len(keepers) == 3
    assert not doomed(sandbox) & {*exporters, *keepers}
    assert not any(scrape.all("collector_success", collector="disk") for scrape in scrapes)

    # Nothing of the launcher's is left for Ray's killer, nor marked for the kernel's.
    def tasks():
        return sum(nodes.scrape(port).sum("group_processes", role="task") for port in ports)

    wait_for(lambda: tasks() == 0, "the end of the launcher's workers")
    scores = {sandbox.path(f"/proc/{pid}/oom_score_adj").read_text() for pid in (1, *exporters)}
    assert len(scores) == 1
    nice = [int(sandbox.path(f"/proc/{p}/stat").read_text().split()[18]) for p in (1, *exporters)]
    assert max(nice) == nice[0]

    # The exporters outlive the launcher, come back after a crash, and are not started twice.
    launcher.kill(signal.SIGKILL)
    sandbox.kill(exporters[0])
    nodes.file.unlink()
    launcher = nodes.launch()
    assert nodes.until_targets(3, launcher) == ports
    wait_for(lambda: all(map(sandbox.listening, ports)), "the exporter's return")
    assert len(nodes.exporters()) == 3 and set(exporters[1:]) < set(nodes.exporters())

    # A node that is scaled down leaves the file.
    (late,) = set(processes(sandbox, "--num_prestart_python_workers=0")) - early_raylets
    sandbox.kill(late, signal.SIGTERM)
    assert nodes.until_targets(2, launcher) == first_two

    launcher.kill(signal.SIGKILL)
    stop = nodes.launch("--stop")
    assert stop.wait(120) == 0, stop.output
    assert not nodes.ports() and not any(map(sandbox.listening, first_two))


def test_a_node_that_died_stays_until_it_has_alerted(tmp_path):
    targets = load_script(LAUNCH).Targets(tmp_path / "ray.json")
    targets.by_node = {"alive": "a:1", "stopped": "a:1", "died": "b:1"}
    nodes = {
        "alive": {"Alive": True},
        "stopped": {"Alive": False, "DeathReason": 1},
        "died": {"Alive": False, "DeathReason": 2},
    }
    for minutes, expected in ((0, ["a:1", "b:1"]), (12, ["a:1", "b:1"]), (14, ["a:1"])):
        targets.drop_ended(nodes, minutes * 60)
        targets.write()
        assert json.loads((tmp_path / "ray.json").read_text()) == [{"targets": expected}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ray.txt"], ".json"),
        (["mine.json"], "would be lost"),
        (["mine.json/ray.json"], "mine.json"),
        (["ray.json", "--packages=."], "pip install --target"),
    ],
)
def test_bad_input_gets_one_line_before_ray_is_touched(tmp_path, arguments, cause):
    (tmp_path / "mine.json").write_text('{"a": 1}')
    result = run(sys.executable, "-S", LAUNCH, *arguments, cwd=tmp_path)  # -S: Ray is out of reach
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and cause in result.stderr
    assert (tmp_path / "mine.json").read_text() == '{"a": 1}'
