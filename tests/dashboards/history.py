"""A made-up fleet's last 70 minutes, loaded into a real Prometheus.

It holds what a short run beside real Ray cannot: a forecast, an hour of history, a dead
exporter, and two clusters with the same addresses.
"""

import json
import subprocess
import time
from collections import defaultdict

from harness.prometheus import Prometheus
from harness.tools import program

GIB = 2**30
SECONDS, STEP = 4200, 15
# Yesterday, and within one of Prometheus's two-hour blocks.
END = (int(time.time()) // 7200 - 12) * 7200 + SECONDS
ODD = """a.b|c `d` 'e' \\x1b (f) $job [g]+ &h=/環"""


class History:
    def __init__(self):
        self._series = defaultdict(list)

    def add(self, name, labels, value, since=-SECONDS, until=0):
        """`value` is a number, or a function of the time in seconds, which ends at 0."""
        self._series[name].append((labels, value, since, until))

    def node(self, target, hostname, processes, scope="host", ray_pod="", gpus=1, until=0):
        """1,000 GiB of memory. `processes` are (group, pid, GiB at a time, time of its start)."""

        def add(name, labels, value, since=-SECONDS):
            self.add(f"raymem_{name}", target | labels, value, since, until)

        def total(members, base=0):
            return lambda t: GIB * (base + sum(f(t) for _, _, f, start in members if t >= start))

        def growth(members):
            return GIB * sum(getattr(f, "per_hour", 0) for _, _, f, _ in members) / 3600

        self.add("up", target, lambda t: int(t <= until))
        add("build_info", {"version": "1"}, 1)
        add("collector_success", {"collector": "memory"}, 1)
        pool = {"scope": scope}
        add("scope_info", pool | {"hostname": hostname, "ray_pod": ray_pod}, 1)
        add("memory_used_bytes", pool, total(processes, 10))
        add("memory_peak_bytes", pool, total(processes, 10))
        add("memory_growth_bytes_per_second", pool, growth(processes))
        if growth(processes):
            left = (950 * GIB - total(processes, 10)(0)) / growth(processes)
            add("memory_exhaustion_timestamp_seconds", pool, END + left)
            group, pid, size, _ = max(processes, key=lambda each: growth([each]))
            leak = pool | {"alertname": "RayProcessMemoryLeak", "group": group, "pid": str(pid)}
            add("warning_exhaustion_timestamp_seconds", leak, END + left)
            add("warning_held_bytes", leak, lambda t: GIB * size(t))
            add("warning_growth_bytes_per_second", leak, growth(processes))
            add("warning_hint_info", leak | {"hint": "A hint."}, 1)
        for most, name in sorted((f(0), f"{group} {pid}") for group, pid, f, _ in processes)[-1:]:
            holder = {"resource": "memory", "holder_kind": "process", "holder": name}
            add("largest_holder_bytes", pool | holder, GIB * most)
        add("memory_headroom_bytes", pool, lambda t: 930 * GIB - total(processes, 10)(t))
        add("memory_limit_bytes", pool, 1000 * GIB)
        add("memory_kill_threshold_bytes", pool, 950 * GIB)
        add(
            "group_memory_bytes", pool | {"role": "unattributed", "group": "unattributed"}, 10 * GIB
        )
        raylet = pool | {"ray_session": "s", "node_id": "n"}
        add("object_store_used_bytes", raylet, GIB)
        add("object_store_capacity_bytes", raylet, 8 * GIB)
        disk = {"device": "/dev/a"}
        add("spill_bytes", raylet | disk, GIB)
        add("disk_available_bytes", disk, lambda t: GIB * (250 - 10 * t / 3600))
        add("disk_growth_bytes_per_second", disk, 10 * GIB / 3600)
        add("disk_exhaustion_timestamp_seconds", disk, END + 20 * 3600)
        add("disk_capacity_bytes", disk, 1000 * GIB)
        add("disk_threshold_ratio", disk, 0.95)
        for purpose in ("spill", "log"):
            add("disk_info", disk | {"path": f"/{purpose}", "purpose": purpose}, 1)
        output = {"device": "nas:/runs"}
        add("disk_available_bytes", output, 400 * GIB)
        add("disk_growth_bytes_per_second", output, 0)
        add("disk_capacity_bytes", output, 10_000 * GIB)
        add("disk_info", output | {"path": "/runs", "purpose": "output"}, 1)
        devices = [{"gpu": str(number), "uuid": f"GPU-{number}"} for number in range(gpus)]
        for device in devices:
            add("gpu_memory_used_bytes", device, 30 * GIB)
            add("gpu_memory_growth_bytes_per_second", device, 0)
            add("gpu_memory_headroom_bytes", device, -5 * GIB)
            add("gpu_memory_capacity_bytes", device, 80 * GIB)
        for name in dict.fromkeys(group for group, *_ in processes):
            members = [process for process in processes if process[0] == name]
            group = pool | {"ray_session": "s", "role": "actor", "group": name}
            add("group_memory_bytes", group, total(members))
            add("group_memory_growth_bytes_per_second", group, growth(members))
            add("group_processes", group, len(members))
            add("group_token_overflows_total", group, lambda t: (t + SECONDS) // 60)
            for device in devices:
                add("group_gpu_memory_bytes", group | device, GIB)
            add("method_memory_rise_bytes", group | {"method": "save"}, 20 * GIB)
            add("method_memory_rise_bytes", group | {"method": "step"}, GIB)
            if devices:
                add("method_gpu_memory_rise_bytes", group | {"method": "step"}, 55 * GIB)
            for member in members:
                _, pid, _, start = member
                process = group | {"node_id": "n", "pid": str(pid), "actor_id": f"{pid}e10"}
                add("process_memory_bytes", process, total([member]), start)
                add("process_memory_growth_bytes_per_second", process, growth([member]), start)
                add("process_memory_peak_bytes", process, total([member]), start)
                add("process_start_timestamp_seconds", process, END + start, start)
                add("process_info", process | {"actor_name": f"name-{pid}"}, 1, start)
                add("process_token_overflows_total", process, 0, start)
                add("process_object_store_bytes", process | {"location": "memory"}, GIB, start)
                for device in devices[:1]:
                    add("process_gpu_memory_bytes", process | device, 2 * GIB, start)
                    add("process_gpu_memory_growth_bytes_per_second", process | device, 0, start)
                    add("process_gpu_allocated_bytes", process | device, GIB, start)
                    add("process_gpu_reserved_bytes", process | device, 1.5 * GIB, start)
                    retries = "process_gpu_allocation_retries_total"
                    add(retries, process | device, lambda t: 3 * (t > -600), start)

    def serve(self, sandbox):
        path = sandbox.dir / "history.txt"
        with path.open("w", encoding="utf-8") as out:
            for name, all_series in self._series.items():
                for labels, value, since, until in all_series:
                    pairs = (
                        f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in labels.items() if v
                    )
                    series = f"{name}{{{','.join(pairs)}}}"
                    for t in range(since, until + 1, STEP):
                        out.write(f"{series} {value(t) if callable(value) else value} {END + t}\n")
            out.write("# EOF\n")
        load = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "--quiet"]
        subprocess.run([*load, path, sandbox.dir / "prometheus-9090"], check=True)
        path.unlink()
        return Prometheus(sandbox)


def steady(gib, per_hour=0):
    def size(t):
        return gib + per_hour * t / 3600

    size.per_hour = per_hour
    return size


def sawtooth(t):
    return 20 + 30 * (t % 300) / 300


def small_fleet():
    history, old = History(), -SECONDS
    job = {"job": "ray"}
    leaking = job | {"instance": "10.0.0.1:20265", "ray_io_cluster": "train", "cluster": "east"}
    history.node(
        leaking,
        "gpu-7",
        [
            ("RemoteEnv", 70473, steady(200, per_hour=40), old),
            ("RemoteEnv", 70474, steady(10), old),
            ("RemoteEnv", 70475, steady(10), old),
            ("Trainer", 100, steady(520), old),
        ],
    )
    # Only a label that the dashboards do not know tells this node from the last.
    history.node(
        leaking | {"cluster": "west"}, "gpu-8", [("Trainer", 100, steady(800), old)], gpus=2
    )
    busy = job | {"instance": "10.0.0.2:20265", "ray_io_cluster": "serve"}
    history.node(
        busy,
        "gpu-9",
        [("Offloader", 1, sawtooth, old), ("Newborn", 2, steady(2, per_hour=2), -60)],
        scope="container",
        ray_pod="serve-worker-0",
    )
    bare = job | {"instance": "[::1]:20265"}
    odd = [(ODD, 1, steady(5), old), ("c", 2, steady(6), old), ("a.b", 3, steady(7), old)]
    history.node(bare, "box", odd, scope="cgroup:/a\\x2db.slice", gpus=0)
    history.node(job | {"instance": "dead:20265"}, "dead", [], until=-600)
    history.add("up", {"job": "another exporter", "instance": "elsewhere"}, 0)

    for event, at in (("ray_oom_kill", -900), ("kernel_oom_kill", -9000), ("worker_crash", -300)):
        labels = leaking | {"scope": "host", "event": event}
        history.add("raymem_events_total", labels, lambda t, at=at: 2 * (t >= at))
        history.add("raymem_last_event_timestamp_seconds", labels, END + at, max(at, old))
    for target in (leaking, leaking | {"cluster": "west"}):
        errors = target | {"scope": "host", "event": "gpu_oom"}
        history.add("raymem_events_total", errors, lambda t: int(t > -300))
    for caught, at in (("true", -9000), ("false", -300)):
        error = leaking | {"scope": "host", "caught": caught}
        history.add("raymem_last_gpu_error_timestamp_seconds", error, END + at, max(at, old))
        words = {"gpu": "0", "caller": "Trainer.step", "hint": "Too large."}
        history.add("raymem_last_gpu_error_request_bytes", error | words, 55 * GIB, max(at, old))
    peak = leaking | {"alertname": "RayGpuMemoryRunningOut", "gpu": "0", "uuid": "GPU-0"}
    for name, value in (("exhaustion_timestamp_seconds", END + 600), ("held_bytes", GIB)):
        history.add(f"raymem_warning_{name}", peak, value)
    for name, size in (("rise", 55), ("spare", -5)):
        history.add(
            f"raymem_warning_phase_{name}_bytes", peak | {"phase": "Trainer.step"}, size * GIB
        )
    born_at_one = busy | {"scope": "container", "event": "kernel_oom_kill"}
    history.add("raymem_events_total", born_at_one, 1, -120)
    history.add("raymem_last_event_timestamp_seconds", born_at_one, END - 130, -120)

    guarded = leaking | {"scope": "host", "group": "RemoteEnv"}
    actions, refusals = "raymem_guard_actions_total", "raymem_guard_refusals_total"
    history.add(actions, guarded | {"action": "restart"}, lambda t: 1 + (t > -300), -600)
    history.add(actions, guarded | {"action": "hook"}, lambda t: 5 + 3 * (t > -900))
    history.add(actions, guarded | {"action": "relieve"}, 7)
    history.add(refusals, guarded | {"reason": "no_restarts_left"}, 1, -300)
    history.add("raymem_guard_gave_up", guarded, 1, -300)

    for collector, success, reason in (("gpu", 0, "hung"), ("disk", 0, ""), ("logs", 1, "few")):
        history.add("raymem_collector_success", busy | {"collector": collector}, success)
        if reason:
            spot = busy | {"collector": collector, "reason": reason}
            history.add("raymem_blind_spot_info", spot, 1)
    firing = leaking | {"alertstate": "firing", "component": "ray-memory"}
    for labels in (
        {"alertname": "RayProcessMemoryLeak", "severity": "warning", "group": "RemoteEnv"},
        {"alertname": "RayOomKill", "severity": "critical"},
        {"alertname": "RayTokenClipRatioHigh", "severity": "info"},
        {"alertname": "RayMemoryHigh", "severity": "warning", "alertstate": "pending"},
    ):
        history.add("ALERTS", firing | labels, 1)
    return history
