"""The shipped unit beside a job under `MemoryMax`, a limit that Ray cannot see."""

import json
import time
from pathlib import Path

from lab import guest
from lab.guest import MIB, check, one, sh

LIMIT_MIB = 1200
SCOPE, CGROUP = "cgroup:/system.slice/job.service", Path("/sys/fs/cgroup/system.slice/job.service")

exporter = guest.start_service()
job = guest.Job("job").start_as_unit(f"MemoryMax={LIMIT_MIB}M")


def kernel_kills():
    return guest.counters(CGROUP / "memory.events")["oom_kill"]


def kernel_kill():
    pid = job.ask("start_leaker")
    status = exporter.with_actors()
    guest.check_actor(status, pid, SCOPE)
    guest.check_sight(status, "owned_objects")
    scope, stat = one(status["scopes"], scope=SCOPE), guest.counters(CGROUP / "memory.stat")
    sizes = scope["limit_bytes"], scope["kill_threshold_bytes"]
    check(sizes == (LIMIT_MIB * MIB,) * 2, "the limit and the threshold are MemoryMax", sizes)
    held = stat["anon"] + stat["shmem"] + stat["kernel"]
    check(abs(scope["used_bytes"] - held) < 10 * MIB, "the usage is the kernel's", (scope, stat))

    job.ask("leak", mib=200)
    restarted = time.time()
    guest.start_service()
    job.ask("leak", mib=LIMIT_MIB)
    check(kernel_kills() == 1, "the kernel kills one process", kernel_kills())
    incident = exporter.incident("kernel_oom_kill")
    check(incident["scope"] == SCOPE, "the kill is in the job's scope", incident)
    guest.check_blames_leak(incident, pid)
    history = one(json.loads(Path(incident["file"]).read_text())["victims"], pid=pid)["history"]
    check(history[0][0] < restarted - 10, "its history outlasted the unit's restart", history)
    guest.save("explain.txt", sh(f"ray-memory-exporter explain {incident['file']}"))


def guarded():
    sh("install -D -t /etc/systemd/system/ray-memory-exporter.service.d deploy/systemd/guard.conf")
    guest.start_service("--guard.restart=Leaker --guard.assume-restartable=Leaker")
    pid = job.ask("start_leaker", restarts=-1)
    exporter.with_actors(pid=pid)
    error = job.ask("leak", mib=LIMIT_MIB)
    check(error is None and kernel_kills() == 1, "with the guard, the kernel kills no more", error)
    check(guest.matching(exporter.incident("guard_restart")["victims"], group="Leaker"), "it acted")


guest.run_parts(kernel_kill, guarded)
