"""What the exporter costs, beside process-exporter and mtail doing the same work in the same run.

python -m benchmarks.cost [workers] [logs] [idle-logs]

The workers are small processes with Ray's titles and log files, under a stand-in raylet. NVML is a
stand-in with 8 GPUs, so a real driver's cost comes on top. CPU time includes background sampling
and helper processes. A worker in phases takes 64 MiB for one second in three. While memory moves,
one takes 512 MiB in that way, and the rest change their size a little each second.
"""

import argparse
import random
import re
import threading
import time
from typing import NamedTuple

from benchmarks.meter import MB, Meter
from harness.exporter import Exporter
from harness.nvml import GIB, Device, NvmlStandIn
from harness.sandbox import Sandbox, wait_for
from harness.synthetic import OVERFLOW, SyntheticRaylet, append
from harness.tools import program
from ray_memory_exporter.logs.catalogue import builtin_signatures

INTERVAL = 15
# What Prometheus 2.42 sends.
HEADERS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5,*/*;q=0.1",
    "Accept-Encoding": "gzip",
}
PROCESS_EXPORTER_CONFIG = """
process_names:
  - name: "{{.Comm}}:{{.PID}}"
    cmdline: ["^ray::"]
"""
CHEAPEST_FLAGS = ("-threads=false", "-gather-smaps=false", "-children=false")


class Case(NamedTuple):
    workers: int
    busy: bool = False  # Each changes its size a little, every second.
    in_phases: int = 0  # so many of them take and give back `phase_mebibytes`, every three seconds
    phase_mebibytes: int = 0


CASES = {
    "100": Case(100),
    "100-phases": Case(100, in_phases=16, phase_mebibytes=64),
    "1000": Case(1000),
    "1000-busy": Case(1000, busy=True),
    "1000-moving": Case(1000, busy=True, in_phases=1, phase_mebibytes=512),
    "10000": Case(10_000),
}


def start_workers(sandbox, case):
    raylet = SyntheticRaylet(sandbox)
    added = raylet.add(case.workers - case.in_phases, busy=case.busy)
    return added + raylet.add(case.in_phases, "Trainer", phase_mebibytes=case.phase_mebibytes)


def start_peer(sandbox, port, *command):
    process = sandbox.start(*command)
    wait_for(lambda: sandbox.listening(port), f"{command[0]} to listen", 300)
    return process


def scrape_for(sandbox, targets, intervals):
    """For each (port, meter): CPU-seconds an interval, and the slowest scrape."""
    results = {}

    def watch(port, meter, delay):
        time.sleep(delay)
        sandbox.http(port, "/metrics", headers=HEADERS, timeout=120)  # warm up
        time.sleep(1)
        cpu, start, slowest = meter.cpu_seconds(), time.monotonic(), 0
        for number in range(1, intervals + 1):
            time.sleep(max(0, start + number * INTERVAL - 1 - time.monotonic()))
            asked = time.monotonic()
            sandbox.http(port, "/metrics", headers=HEADERS, timeout=120)
            slowest = max(slowest, time.monotonic() - asked)
        time.sleep(max(0, start + intervals * INTERVAL - time.monotonic()))
        results[port] = (meter.cpu_seconds() - cpu) / intervals, slowest

    # Staggered, so that one's scrape does not slow another's.
    threads = [
        threading.Thread(target=watch, args=(*target, 4 * at)) for at, target in enumerate(targets)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[port] for port, _ in targets]


def workers(names, intervals):
    print("| Workers | CPU ms / 15 s | process-exporter | Ratio | Resident MB | process-exporter "
          "| NVML helper MB | Body kB | process-exporter | Slowest scrape s |")  # fmt: skip
    print("|---" + "|--:" * 9 + "|")
    for name in names:
        with Sandbox() as sandbox:
            added = start_workers(sandbox, CASES[name])
            count = len(added)
            gpus = NvmlStandIn(sandbox.dir)
            gpus.set(*(Device(f"GPU-{n}", GIB, {added[n].pid: GIB}) for n in range(8)))
            (sandbox.dir / "peer.yml").write_text(PROCESS_EXPORTER_CONFIG)
            peer = start_peer(
                sandbox, 9256, program("prometheus-process-exporter"), *CHEAPEST_FLAGS,
                "-config.path=peer.yml", "-web.listen-address=127.0.0.1:9256",
            )  # fmt: skip
            time.sleep(5)
            exporter = Exporter(sandbox, env=gpus.env)
            all_seen = lambda s, count=count: s.sum("group_processes", role="actor") == count  # noqa: E731
            exporter.until(all_seen, "every worker")
            ours, theirs = Meter(exporter.process), Meter(peer)
            (cpu, slowest), (peer_cpu, _) = scrape_for(
                sandbox, [(exporter.port, ours), (9256, theirs)], intervals
            )
            body, peer_body = (
                sandbox.http(port, "/metrics", timeout=120).body for port in (exporter.port, 9256)
            )
            assert peer_body.count(b"\nnamedprocess_namegroup_num_procs{") == count
            resident, helper = ours.resident()
            print(
                f"| {name} | {cpu * 1e3:.0f} | {peer_cpu * 1e3:,.0f} "
                f"| {cpu / peer_cpu:.3f} | {resident / MB:.0f} | {theirs.resident()[0] / MB:.0f} "
                f"| {helper / MB:.0f} | {len(body) / 1e3:.0f} | {len(peer_body) / 1e3:,.0f} "
                f"| {slowest:.2f} |",
                flush=True,
            )


def training_log(size):
    """Lines in the shapes that verl, vLLM and tqdm write, with an overflow in every thousand."""
    draw, lines = random.Random(0), []
    shapes = (
        "INFO 03-14 12:{0:02d}:07 [metrics.py:455] Avg prompt throughput: {1:.1f} tokens/s, Avg "
        "generation throughput: {2:.1f} tokens/s, Running: {0} reqs, GPU KV cache usage: {0}.5%.\n",
        "2030-03-14 12:{0:02d}:07.123 | INFO | agent_flow:execute:88 - step {0} reward {1:.4f}\n",
        "Training Progress: {0}%|#####     | {0}/440 [1:02:03<55:01:02, {1:.2f}s/it]\n",
        "[rank{0}]: After update_actor, memory allocated (GB): {1:.2f}, reserved (GB): {2:.2f}\n",
        "<think>The user wants the total. Let me call the API with page_index={0}.</think>\n",
    )
    for number in range(10_000):
        text = draw.choice(shapes).format(
            draw.randrange(60), draw.random() * 900, draw.random() * 90
        )
        lines.append(OVERFLOW if number % 1000 == 0 else text.encode())
    block = b"".join(lines)
    return block * (size // len(block))


def start_mtail(sandbox, logs):
    """mtail gets a literal from each wording that the exporter counts in a worker's log."""
    live = (each for each in builtin_signatures() if each.event and each.source == "worker")
    longest = {
        max(re.findall(r"[\w ]+", re.sub(r"\{[^{}]*\}", "|", message.template)), key=len)
        for each in live
        for message in each.messages
    }
    rules = "".join(f"/{literal}/ {{\n  events++\n}}\n" for literal in sorted(longest))
    (sandbox.dir / "programs").mkdir()
    (sandbox.dir / "programs/events.mtail").write_text(f"counter events\n{rules}")
    flags = "-progs=programs", f"-logs={logs}", "-address=127.0.0.1", "-port=3903", "-logtostderr"
    return start_peer(sandbox, 3903, program("mtail"), *flags)


def logs():
    with Sandbox() as sandbox:
        raylet = SyntheticRaylet(sandbox)
        (worker,) = raylet.add()
        peer_log = sandbox.dir / "peer.log"
        peer_log.touch()
        exporter, peer = Exporter(sandbox), start_mtail(sandbox, peer_log)
        ours, theirs = Meter(exporter.process), Meter(peer)
        time.sleep(3)

        text, cpu = training_log(1_000_000_000), ours.cpu_seconds()
        append(worker.err, text)
        while exporter.scrape().value("events_total", event="token_overflow") < text.count(
            OVERFLOW
        ):
            time.sleep(5)
        rate = len(text) / MB / (ours.cpu_seconds() - cpu)

        text, cpu = training_log(30_000_000), theirs.cpu_seconds()
        append(peer_log, text)
        wanted = re.compile(rb"\nevents\{.*\} %d\n" % text.count(OVERFLOW))
        wait_for(lambda: wanted.search(sandbox.http(3903, "/metrics").body), "mtail", 300, 1)
        peer_rate = len(text) / MB / (theirs.cpu_seconds() - cpu)
    print(
        f"Logs: {rate:.0f} MB per CPU-second; mtail {peer_rate:.1f}; ratio {rate / peer_rate:.0f}"
    )


def idle_logs(intervals):
    with Sandbox() as sandbox:
        raylet = SyntheticRaylet(sandbox)
        added = raylet.add(5000)
        raylet.remove(added[100:])
        exporter, peer = Exporter(sandbox), start_mtail(sandbox, raylet.logs / "worker-*")
        ours, theirs = Meter(exporter.process), Meter(peer)
        time.sleep(45)  # Both finish their first look.
        (cpu, _), (peer_cpu, _) = scrape_for(
            sandbox, [(exporter.port, ours), (3903, theirs)], intervals
        )
        print(
            f"10,000 idle log files, 100 workers alive: {cpu / INTERVAL:.2%} of a core and "
            f"{ours.descriptors()} descriptors; mtail {peer_cpu / INTERVAL:.0%} and "
            f"{theirs.descriptors():,}; ratio {cpu / peer_cpu:.4f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ("workers", "logs", "idle-logs")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--workers", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--intervals", type=int, default=4, help="scrape intervals to average")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    chosen = args.parts or parts
    if "workers" in chosen:
        workers(args.workers, args.intervals)
    if "logs" in chosen:
        logs()
    if "idle-logs" in chosen:
        idle_logs(args.intervals)


if __name__ == "__main__":
    main()
