"""Every query, on a real Prometheus that scrapes the real exporter beside a real Ray job."""

import time

import pytest

from harness.cluster import Cluster
from harness.exporter import Exporter
from harness.grafana import BOARDS, View, variables
from harness.nvml import GIB, NOT_AVAILABLE, Device, NvmlStandIn
from harness.prometheus import Prometheus
from harness.sandbox import Sandbox
from ray_memory_exporter.bundle import rules
from tests.bundle import quick

pytestmark = [pytest.mark.ray, pytest.mark.extended]

# The job is too young to have a steady growth, and has no guard, and no PyTorch on its GPUs.
# test_figures.py covers these.
MAY_BE_EMPTY = (
    *("Fastest-growing", "Top ", "What will run out", "The guard", "Failed GPU allocations"),
    *("GPU memory: A", "GPU memory: B", "GPU retries and errors: A"),
    *("Rise by method: B", "Methods by rise: B"),
)
LEAKER = "Env `a.b` (it's)"
# A real memory kill would need the whole machine to itself.
KILL = (
    "node_manager.cc:1: Killing worker with task Type=ACTOR_CREATION_TASK, class_name=A\n"
    "Memory on the node (IP: 127.0.0.1, ID: 1) where the task (actor ID: 1, name=A.__init__,"
    " pid=99999, memory used=0.04GB) was running was 2.42GB / 23.54GB (0.102726), which exceeds"
    " the memory usage threshold of 0.1.\n"
)
BUSY = """
    import subprocess
    child = "import time; held = b'x' * (20 << 20); time.sleep(600)"
    held.append(subprocess.Popen([sys.executable, "-c", child]))
    held += [ray.put(b"x" * (30 * MIB)) for _ in range(4)]
    print("step:1 - response_length/clip_ratio:0.4 - prompt_length/clip_ratio:0.1")
"""


def start_prometheus(box, exporter):
    """The exporter is scraped twice: as a KubeRay pod, and as a node with no such labels."""
    jobs = {
        "kuberay": {"instance": "pod:1", "ray_io_cluster": "train"},
        "bare": {"instance": "box"},
    }
    always_full = {"memory_critical_ratio": 0.002, "memory_high_margin_ratio": 0.001}
    thresholds = quick.THRESHOLDS.replaced(token_window_seconds=5, **always_full)
    (box.dir / "rules.yml").write_text(rules.render(thresholds))
    address = f"127.0.0.1:{exporter.port}"
    scrape_configs = [
        {"job_name": job, "static_configs": [{"targets": [address], "labels": labels}]}
        for job, labels in jobs.items()
    ]
    return Prometheus(
        box, scrape_configs=scrape_configs, rule_files=[box.dir / "rules.yml"], interval="2s"
    )


@pytest.fixture(scope="module")
def job():
    with Sandbox() as box:
        nvml = NvmlStandIn(box.dir)
        cluster = Cluster(box, _system_config={"metrics_report_interval_ms": 1000})
        classes = {"leaker": LEAKER, "peer": LEAKER, "trainer": "Trainer", "victim": "Victim"}
        pids = {name: cluster.actor(name, kind)["pid"] for name, kind in classes.items()}
        nvml.set(
            Device("GPU-a", 9 * GIB, {pids["leaker"]: 8 * GIB}),
            Device("GPU-b", 9 * GIB, {pids["trainer"]: 4 * GIB, pids["peer"]: NOT_AVAILABLE}),
        )
        exporter = Exporter(box, env=nvml.env)
        cluster.in_actor("leaker", BUSY)
        prometheus = start_prometheus(box, exporter)
        box.kill(pids["victim"])
        with (cluster.logs / "raylet.out").open("a") as log:
            log.write(KILL)
        prometheus.wait_for("count(raymem_process_memory_bytes > 0) and count(up == 1) == 2")
        for step in range(1, 4):
            cluster.in_actor("leaker", "held.append(b'x' * (100 * MIB)); time.sleep(1)")
            cluster.in_actor("leaker", "print('Token overflow detected at step 23.')")
            series = f'raymem_process_memory_bytes{{pid="{pids["leaker"]}"}}'
            prometheus.wait_for(f"count({series} > {step} * 100 * 2^20) == 2")
        for awaited in (
            'raymem_process_object_store_bytes{location="spilled"} > 0',
            "raymem_object_store_used_bytes",
            'max by (job) (raymem_method_memory_rise_bytes{method="run"})',
            'raymem_last_event_timestamp_seconds{event="worker_crash"}',
            'ALERTS{alertname="RayOomKill"}',
            'ALERTS{alertname="RayTokenClipRatioHigh", alertstate="firing"}',
        ):
            prometheus.wait_for(f"count({awaited}) == 2")
        yield prometheus, {name: str(pid) for name, pid in pids.items()}


@pytest.mark.parametrize("name", BOARDS)
@pytest.mark.parametrize("selection", ["single", "multiple", "all", "no Kubernetes"])
def test_every_query_finds_data(job, name, selection):
    prometheus, pids = job
    leaker = {"scope": ["host"], "gpu": ["0"], "group": [LEAKER], "pid": [pids["leaker"]]}
    chosen = {
        "single": leaker | {"job": ["kuberay"], "ray_io_cluster": ["train"], "instance": ["pod:1"]},
        "multiple": {
            "job": ["kuberay", "bare"],
            "ray_io_cluster": ["train", "serve"],
            "instance": ["pod:1", "box"],
            "scope": ["host", "slurm:1"],
            "gpu": ["0", "1"],
            "group": [LEAKER, "Trainer"],
            "pid": [pids["leaker"], pids["trainer"]],
        },
        "all": {"group": [LEAKER]},
        "no Kubernetes": leaker | {"job": ["bare"], "instance": ["box"]},
    }[selection]
    unlabelled = {"variable ray_io_cluster"} if selection == "no Kubernetes" else set()
    empty = View(prometheus, name, chosen).empty()
    assert {query for query in empty if not query.startswith(MAY_BE_EMPTY)} == unlabelled


def test_the_links_of_real_alerts_select_what_they_are_about(job):
    prometheus, _ = job
    reached = set()
    for alert in prometheus.api("alerts")["alerts"]:
        view = View.of_link(prometheus, alert["annotations"]["dashboard_url"], time.time())
        assert set(view.chosen) <= set(variables(view.board))
        for name, (value,) in view.chosen.items():
            assert value == alert["labels"][name]
            assert value in view.options(name)
        reached.add(view.name)
    assert reached >= {"node", "actor"}
