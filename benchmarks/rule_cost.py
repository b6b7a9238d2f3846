"""What one evaluation of the rules costs a real Prometheus that watches a healthy fleet.

    python -m benchmarks.rule_cost [--nodes 100]

The server starts from a backfill of as much history as the rules read.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from harness.prometheus import Prometheus
from harness.sandbox import ROOT, Sandbox
from harness.tools import program
from ray_memory_exporter import __version__

RULES = ROOT / "alerts" / "ray-memory.rules.yml"
SCRAPE_SECONDS = 15  # in the backfill
GIB = 2**30
ROUNDS = 3
PAGE_PORT = 8000

# One node's series: name, labels without `instance`, value.
Node = list[tuple[str, dict[str, str], float]]


def node() -> Node:
    """12 groups, 60 processes of which 12 are large, 8 GPUs, one raylet and one disk."""
    host, started = {"scope": "host"}, time.time() - 86400
    raylet = {**host, "ray_session": "session_1", "node_id": "n1"}
    series: Node = [
        ("raymem_memory_used_bytes", host, 500 * GIB),
        ("raymem_memory_peak_bytes", host, 510 * GIB),
        ("raymem_memory_limit_bytes", host, 1000 * GIB),
        ("raymem_memory_kill_threshold_bytes", host, 950 * GIB),
        ("raymem_raylet_up", raylet, 1),
        ("raymem_object_store_used_bytes", raylet, 20 * GIB),
        ("raymem_object_store_capacity_bytes", raylet, 200 * GIB),
        ("raymem_spill_bytes", {**raylet, "device": "d"}, GIB),
        ("raymem_disk_available_bytes", {"device": "d"}, 2000 * GIB),
        ("raymem_disk_capacity_bytes", {"device": "d"}, 4000 * GIB),
        ("raymem_disk_threshold_ratio", {"device": "d"}, 0.95),
        ("raymem_collector_success", {"collector": "memory"}, 1),
        ("raymem_build_info", {"version": __version__}, 1),
        ("raymem_thresholds_info", {}, 1),
        ("raymem_forecast_timestamp_seconds", {}, started),
        ("raymem_spill_growth_bytes_per_second", {**raylet, "device": "d"}, 0),
    ]
    for k in range(60):
        group = {**host, "ray_session": "session_1", "role": "actor", "group": f"G{k % 12}"}
        process = {**group, "node_id": "n1", "pid": str(k), "actor_id": f"{k:032x}"}
        series.append(("raymem_process_memory_bytes", process, (35 if k < 12 else 1) * GIB))
        series.append(("raymem_process_start_timestamp_seconds", process, started))
        if k < 12:
            series.append(("raymem_group_memory_bytes", group, 39 * GIB))
            series.append(("raymem_group_processes", group, 5))
            series.append(("raymem_group_start_timestamp_seconds", group, started))
            series.append(("raymem_group_token_overflows_total", group, 0))
        if k < 8:
            gpu = {"gpu": str(k), "uuid": f"GPU-{k}"}
            series.append(("raymem_process_gpu_memory_bytes", process | gpu, 60 * GIB))
            series.append(("raymem_gpu_memory_used_bytes", gpu, 61 * GIB))
            series.append(("raymem_gpu_memory_capacity_bytes", gpu, 80 * GIB))
    return series


def _fleet(series: Node, nodes: int) -> Iterator[tuple[str, str, float]]:
    for name, labels, value in series:
        pairs = "".join(f',{key}="{text}"' for key, text in labels.items())
        for k in range(nodes):
            yield name, f'{name}{{instance="node-{k}",job="fleet"{pairs}}}', value


def _seconds(text: str) -> int:
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", text))


def _history_read(name: str, rules: str) -> int:
    """How far back any rule reads that metric."""
    selector = rf"(?<![\w:]){name}(?:{{[^}}]*}})?(?: \* time\(\)\))?"
    uses = re.findall(rf"{selector}(?:\[(\w+)[:\w]*\])?(?: offset (\w+))?", rules)
    around = max(map(_seconds, re.findall(r"(?m)^ *\)\[(\w+):", rules)), default=0)  # a subquery
    return max((_seconds(span) + _seconds(ago) for span, ago in uses), default=0) + around + 300


def _backfill(box: Sandbox, rules: str, series: Node, nodes: int) -> None:
    end, rng, text = int(time.time()), np.random.default_rng(0), box.dir / "history.txt"
    history = {name: _history_read(name, rules) for name, _, _ in series}
    with text.open("w") as out:
        for name, selector, value in _fleet(sorted(series, key=lambda one: one[0]), nodes):
            times = range(end - history[name], end, SCRAPE_SECONDS)
            # Constant values would be unfairly cheap to decode.
            noise = rng.integers(2**20, size=len(times)) * (value >= GIB)
            out.writelines(
                f"{selector} {value + n} {t}\n" for t, n in zip(times, noise.tolist(), strict=True)
            )
        out.write("# EOF\n")
    create = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics"]
    command = [*create, "--max-block-duration=500h", text, box.dir / "prometheus-9090"]
    subprocess.run(command, check=True, capture_output=True)
    text.unlink()


@contextmanager
def _server(rules: Path, nodes: int, interval: int) -> Iterator[Prometheus]:
    """Prometheus, scraping one page that holds the whole fleet."""
    with Sandbox() as box:
        _backfill(box, rules.read_text(), node(), nodes)
        page = "".join(f"{selector} {value}\n" for _, selector, value in _fleet(node(), nodes))
        (box.dir / "fleet.txt").write_text(page)
        box.start(sys.executable, "-m", "http.server", "--bind=127.0.0.1", PAGE_PORT)
        job = {"job_name": "fleet", "honor_labels": True, "metrics_path": "/fleet.txt"}
        job["static_configs"] = [{"targets": [f"127.0.0.1:{PAGE_PORT}"]}]
        server = Prometheus(box, scrape_configs=[job], rule_files=[rules], interval=f"{interval}s")
        server.wait_for("up == 1")
        time.sleep(interval)
        yield server


def _cpu_and_missed_evaluations(server: Prometheus) -> tuple[float, float]:
    page = server.sandbox.http(server.port, "/metrics").body.decode()
    (cpu,) = re.findall(r"^process_cpu_seconds_total (.*)", page, re.M)
    missed = re.findall(r"^prometheus_rule_group_iterations_missed_total.* (.*)", page, re.M)
    return float(cpu), sum(map(float, missed))


def measure(rules: Path, nodes: int) -> None:
    """Prints the server's CPU seconds for one evaluation of every group, and one scrape."""
    interval = 4 + nodes // 100
    with _server(rules, nodes, interval) as server:
        cpu, missed = _cpu_and_missed_evaluations(server)
        time.sleep(ROUNDS * interval)
        cpu_after, missed_after = _cpu_and_missed_evaluations(server)
        found = [rule for group in server.api("rules")["groups"] for rule in group["rules"]]
    if bad := [rule["name"] for rule in found if rule["health"] != "ok"]:
        sys.exit(f"these rules failed or never ran: {bad}")
    seconds = (cpu_after - cpu) / ROUNDS
    late = " (or more: it missed evaluations)" if missed_after > missed else ""
    print(f"{rules.name}: {len(found)} rules, {seconds:.3f} s of CPU at {nodes} nodes{late}")
    for rule in sorted(found, key=lambda rule: -rule["evaluationTime"])[:5]:
        print(f"  {rule['evaluationTime']:.3f} s  {rule['name']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=100)
    measure(RULES, parser.parse_args().nodes)


if __name__ == "__main__":
    main()
