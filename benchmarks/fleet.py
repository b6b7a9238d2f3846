"""A real Prometheus, with the shipped rules, scraping 100 simulated nodes.

python -m benchmarks.fleet [ACTORS_A_NODE ...]
"""

import http.server
import random
import sys
import threading
import time
from dataclasses import replace

from benchmarks.meter import MB, Meter
from harness.grafana import View
from harness.made_up_node import GIB, Node
from harness.prometheus import Prometheus
from harness.sandbox import ROOT, Sandbox
from ray_memory_exporter.model.readings import Disk, GpuReading
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.views.metrics import render

NODES, GPUS, CLASSES, OTHER_GROUPS, PORT, SECONDS = 100, 8, 4, 12, 20265, 180
DISK = Disk("/dev/nvme0n1", 500 * GIB, 1000 * GIB, 0.95, (("/tmp/ray", "spill"),))


def simulated_node(actors):
    """Gives the body of a scrape, made by the exporter's own attribution and rendering."""
    node = Node(events=COUNTED_EVENTS)
    workers = [node.worker(1000 + n, 0, f"Class{n % CLASSES}") for n in range(actors)]
    for n in range(OTHER_GROUPS):
        node.start(100 + n, 1, 50 << 20, f"program{n}")
    owned = {worker.worker_id: {"memory": GIB, "spilled": 0} for worker in workers}
    node.raylets = [
        replace(node.raylets[0], owned_objects=owned, store_used=GIB, store_capacity=9 * GIB)
    ]
    gpus = [
        GpuReading(str(n), f"GPU-{n}", "", "", 41 * GIB, 80 * GIB, {1000 + n: 40 * GIB})
        for n in range(GPUS)
    ]

    def scrape():
        for worker in workers:
            node.change(worker.ray_pid, anonymous=int(50 * GIB / actors * random.uniform(0.99, 1)))
        return render(node.snapshot(gpus=gpus, disks=[DISK])).encode()

    return scrape


def serve(sandbox, nodes):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = nodes[self.path.strip("/")]()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = http.server.HTTPServer(("127.0.0.1", PORT), Handler, bind_and_activate=False)
    server.socket = sandbox.socket()
    server.socket.bind(server.server_address)
    server.socket.listen(NODES)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def measure(actors):
    with Sandbox() as sandbox:
        nodes = {f"node{number}": simulated_node(actors) for number in range(NODES)}
        serve(sandbox, nodes)
        targets = [
            {
                "targets": [f"127.0.0.1:{PORT}"],
                "labels": {"instance": name, "__metrics_path__": f"/{name}"},
            }
            for name in nodes
        ]
        prometheus = Prometheus(
            sandbox,
            scrape_configs=[{"job_name": "ray-memory-exporter", "static_configs": targets}],
            rule_files=[ROOT / "alerts/ray-memory.rules.yml"],
            interval="15s",
        )
        time.sleep(SECONDS)
        assert prometheus.query("sum(up)")[0][1] == NODES
        scraped = prometheus.query("sum(scrape_samples_scraped)")[0][1]
        series = prometheus.api("status/tsdb")["headStats"]["numSeries"]
        groups = prometheus.api("rules")["groups"]
        assert all(rule["health"] == "ok" for group in groups for rule in group["rules"])
        view = View(prometheus, "fleet", {}, time.time(), 3600, 15)
        timings = [view.ask(target)["stats"]["timings"] for _, target in view.targets()]
        print(
            f"| {actors} | {scraped:,.0f} | {series:,} "
            f"| {Meter(prometheus.process).resident()[0] / MB:.0f} "
            f"| {sum(group['evaluationTime'] for group in groups):.2f} "
            f"| {sum(timing['evalTotalTime'] for timing in timings):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    print("| Actors a node | Series scraped | In all | Resident MB | Rules s | Fleet dashboard s |")
    print("|--:" * 6 + "|")
    for count in map(int, sys.argv[1:] or (16, 250)):
        measure(count)
