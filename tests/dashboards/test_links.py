"""From a real job's troubles to Slack, and from each message's link to a dashboard's first screen.

Ray, PyTorch's allocator, Prometheus and Alertmanager are real. The GPU, the cgroup's files and
Slack are stand-ins, and Grafana's library draws the tables.
"""

import os
import time

import pytest

from harness import cuda
from harness.container import Container
from harness.exporter import MIB, Exporter
from harness.grafana import FIRST_SCREEN, NODE_MODULES, View
from harness.prometheus import Alertmanager, Prometheus
from harness.sandbox import ROOT, Sandbox, wait_for
from harness.slack import Slack
from ray_memory_exporter import bundle
from ray_memory_exporter.why.agent_client import agent_environment
from tests.bundle import quick

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not NODE_MODULES.exists(), reason="`make setup` installs @grafana/data"),
]

LIMIT, ROOM = 8192 * MIB, 900 * MIB


def test_each_message_and_its_link_name_the_cause():
    heard = {}
    with Sandbox() as box, Container(box, LIMIT) as container, Slack(box) as slack:
        box.env |= cuda.stand_in(box.dir)
        files, pipe = box.dir / "bundle", box.dir / "pipe"
        thresholds = bundle.DEFAULTS.replaced(leak_normal_climb_seconds=30)
        settings = bundle.BundleSettings(thresholds, quick.TIMINGS)
        bundle.write(files, settings)
        settings.webhook_path(files).write_text(slack.url)
        exporter = Exporter(box, f"--config.file={files / bundle.EXPORTER_FILE}")
        os.mkfifo(pipe)
        command = cuda.PYTHON, ROOT / "harness/troubled_job.py", box.dir / "ray", pipe
        job = box.start(*command, env=agent_environment({}))
        wait_for(lambda: "ready" in job.output, "the job's start", 180)
        container.padding = int(0.95 * LIMIT) - container.held() - ROOM
        prometheus = Prometheus(
            box,
            [f"127.0.0.1:{exporter.port}"],
            rule_files=[files / bundle.RULES_FILE],
            alertmanager=Alertmanager(box, files / bundle.ALERTMANAGER_FILE),
            interval="2s",
        )
        prometheus.wait_for("raymem_process_gpu_allocated_bytes")

        def hear(*words):
            message = slack.wait_for(*words, timeout=120)
            heard[words[-1]] = message, time.time()

        with pipe.open("w", buffering=1) as orders:
            orders.write("\n")
            hear("RayGpuOutOfMemory", "caught")
            hear("RayGpuMemoryRunningOut")
            hear("RayMemoryRunningOut")
            orders.write("\n")
            hear("RayGpuOutOfMemory", "Engine")
            orders.write("\n")
            hear("RayProcessMemoryLeak")
            hear("RayOomKill")

        screens = {
            name: View.of_link(prometheus, message.attachment["title_link"], at).drawn(FIRST_SCREEN)
            for name, (message, at) in heard.items()
        }

    def row(name, table, column, value):
        (found,) = (each for each in screens[name][table] if each[column] == value)
        return found

    for name, colour, caught, call, size in (
        ("caught", "#439fe0", "true", "Trainer.find_batch_size", 120),
        ("Engine", "danger", "false", "Trainer.update_actor", 24),
    ):
        message, error = heard[name][0], row(name, "Failed GPU allocations", "Caught", caught)
        assert message.attachment["color"] == colour
        assert f"{error['Call']} asked GPU 0 for {size}GiB. {error['Why']}" in message.text
        assert (error["Call"].split()[0], error["Asked for"]) == (call, f"{size} GiB")
    card = row("RayGpuMemoryRunningOut", "What is full", "Resource", "GPU 0")
    assert (card["Largest holder"].split()[0], card["Holds"]) == ("Engine", "46.5 GiB")

    for name, call in (
        ("RayGpuMemoryRunningOut", "Trainer.update_actor"),
        ("RayMemoryRunningOut", "Trainer.save_checkpoint"),
    ):
        peak = row(name, "What will run out", "Warning", name)
        assert peak["Call"].startswith(call) and peak["Call"] in heard[name][0].text
        assert "-" not in (peak["Call adds"], peak["Next leaves"], peak["Time left"])

    leak = row("RayProcessMemoryLeak", "What will run out", "Warning", "RayProcessMemoryLeak")
    assert f"Env (pid {leak['Pid']}, " in heard["RayProcessMemoryLeak"][0].text
    assert "-" not in (leak["Holds"], leak["Growth / h"], leak["Time left"])
    assert row("RayOomKill", "Kills and failures", "Event", "ray_oom_kill")
    assert screens["RayOomKill"]["Top process growth / h"][0][0] == f"Env ({leak['Pid']})"
