"""What the whole rule file costs a real Prometheus server that watches a fleet of healthy nodes.

The rules read up to 17 hours of history, their own records included. So a first, short run learns
which series they record, and the timed run starts from a backfill of all of them.
"""

import json
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np

from benchmarks.leaks.promtool import RULES, seconds
from benchmarks.leaks.score import table
from benchmarks.leaks.series import EVAL, STEP

GIB = 2**30
ROUNDS = 5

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


def _history_read(name: str, rules: str) -> int:
    """How far back any rule reads that metric."""
    uses = re.findall(rf"(?<![\w:]){name}(?:{{[^}}]*}})?(?:\[(\w+)\])?(?: offset (\w+))?", rules)
    return max((seconds(span) + seconds(ago) for span, ago in uses), default=0) + 300


def _backfill(promtool: str, series: Node, nodes: int, folder: Path) -> None:
    rules, end, rng = RULES.read_text(), int(time.time()), np.random.default_rng(0)
    history = {name: _history_read(name, rules) for name, _, _ in series}
    text = folder / "history.txt"
    with text.open("w") as out:
        for name, selector, value in _fleet(sorted(series, key=lambda one: one[0]), nodes):
            # A record that no rule scans costs the same however sparse it is.
            step = STEP if ":" not in name else EVAL if f"{name}[" in rules else 4 * EVAL
            times = range(end - history[name], end, step)
            # Constant values would be unfairly cheap to decode.
            noise = rng.integers(2**20, size=len(times)) * (value >= GIB)
            out.writelines(
                f"{selector} {value + n} {t}\n" for t, n in zip(times, noise.tolist(), strict=True)
            )
        out.write("# EOF\n")
    create = [promtool, "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=500h"]
    subprocess.run([*create, text, folder / "data"], check=True, capture_output=True)
    text.unlink()


@contextmanager
def _server(prometheus: str, nodes: int, interval: int, folder: Path) -> Iterator[int]:
    """Prometheus on loopback, scraping one page that holds the whole fleet. Yields its port."""
    page = "".join(f"{selector} {value}\n" for _, selector, value in _fleet(node(), nodes)).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_: object) -> None:
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as fleet, socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
        spare.close()
        targets = [{"targets": [f"127.0.0.1:{fleet.server_port}"]}]
        config = {
            "global": {"scrape_interval": f"{interval}s", "evaluation_interval": f"{interval}s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [
                {"job_name": "fleet", "honor_labels": True, "static_configs": targets}
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        threading.Thread(target=fleet.serve_forever, daemon=True).start()
        flags = [
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        with subprocess.Popen([prometheus, *flags], stderr=subprocess.DEVNULL) as process:
            try:
                time.sleep(8 + 2 * interval)  # Prometheus looks for targets every five seconds
                yield port
            finally:
                process.terminate()
                fleet.shutdown()


def _get(port: int, endpoint: str, **parameters: str) -> Any:
    url = f"http://127.0.0.1:{port}/api/v1/{endpoint}?{urlencode(parameters)}"
    with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
        return json.load(reply)["data"]


def _recorded(port: int) -> list[dict[str, Any]]:
    return _get(port, "query", query='{__name__=~".+:raymem_.+",job="fleet"}')["result"]


def _cpu_and_evaluations(port: int) -> tuple[float, float]:
    """The server's CPU seconds, and how often it has evaluated its heaviest group."""
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        page = reply.read().decode()
    (cpu,) = re.findall(r"^process_cpu_seconds_total (.*)", page, re.M)
    count = r'^prometheus_rule_group_iterations(|_missed)_total{.*;ray-memory-leaks"} (.*)'
    iterations = dict(re.findall(count, page, re.M))
    return float(cpu), float(iterations[""]) - float(iterations["_missed"])


def _cpu_per_evaluation(port: int, interval: int) -> float:
    """CPU time, since wall time says little on a busy machine. It includes one scrape."""
    before = _cpu_and_evaluations(port)
    time.sleep(ROUNDS * interval)
    after = _cpu_and_evaluations(port)
    groups = _get(port, "rules")["groups"]
    if bad := [rule["name"] for g in groups for rule in g["rules"] if rule["health"] != "ok"]:
        raise RuntimeError(f"these rules failed or never ran: {bad}")
    return (after[0] - before[0]) / (after[1] - before[1])


def measure(prometheus: str, promtool: str, fleets: list[int]) -> str:
    with tempfile.TemporaryDirectory() as name:
        _backfill(promtool, node(), 1, Path(name))
        with _server(prometheus, 1, 3, Path(name)) as port:
            records: Node = [
                (labels.pop("__name__"), labels, float(found["value"][1]))
                for found in _recorded(port)
                for labels in [
                    {k: v for k, v in found["metric"].items() if k not in ("instance", "job")}
                ]
            ]
    rows = []
    for nodes in fleets:
        interval = 3 + nodes // 10
        with tempfile.TemporaryDirectory() as name:
            _backfill(promtool, node() + records, nodes, Path(name))
            with _server(prometheus, nodes, interval, Path(name)) as port:
                cpu = _cpu_per_evaluation(port, interval)
                added = len(_recorded(port))
        rows.append([str(nodes), f"{1000 * cpu:.0f} ms", str(added)])
    return table(["nodes", "CPU for one evaluation", "series added"], rows)
