"""The options that change the arithmetic of Ray's killer: resource isolation, and counting swap."""

from lab import guest
from lab.guest import MIB, check, one, sh

# Ray wants more than one core for resource isolation, unless it is told otherwise.
SMALL_RESERVE = "RAY_DEFAULT_MIN_SYSTEM_RESERVED_CPU_CORES=0.1"
ISOLATION = {"enable_resource_isolation": True, "system_reserved_cpu": 0.2}

exporter = guest.start_service()
sh("systemctl start docker")


def leak_until_killed(job, is_isolated=True):
    pid = job.ask("start_leaker")
    status = exporter.with_actors()
    guest.check_sight(status, "owned_objects")
    scope = one(status["processes"], group="Leaker")["scope"]
    used = one(status["scopes"], scope=scope)["used_bytes"]
    parts = sum(group["memory_bytes"] for group in guest.matching(status["groups"], scope=scope))
    # Isolation moves the running driver here, but its pages stay charged to its old cgroup.
    moved = guest.matching(status["groups"], scope=scope, role="driver") if is_isolated else []
    uncharged = sum(group["memory_bytes"] for group in moved)
    adds_up = -5 * MIB < parts - used < uncharged + 5 * MIB
    check(adds_up, f"the groups of {scope} add up", (parts, used, uncharged))
    try:
        guest.check_rays_threshold(job, exporter, scope)
        guest.check_blames_leak(exporter.incident("ray_oom_kill", scope=scope), pid)
    finally:
        job.end()


def isolation_on_the_host():
    reserved = (guest.counters("/proc/meminfo")["MemTotal"] << 10) - 700 * MIB
    job = guest.Job("isolated").start_as_unit(
        "Delegate=yes",
        f"Environment={SMALL_RESERVE}",
        cgroup_path="/sys/fs/cgroup/system.slice/isolated.service",
        system_reserved_memory=reserved,
        **ISOLATION,
    )
    leak_until_killed(job)


def isolation_in_a_container():
    flags = "--privileged", "--memory=1300m", f"--env={SMALL_RESERVE}"
    job = guest.Job("privileged")
    leak_until_killed(job.start_in_docker(*flags, system_reserved_memory=600 * MIB, **ISOLATION))


def counted_swap():
    sh("fallocate -l 1G /swap && chmod 600 /swap && mkswap /swap && swapon /swap")
    flags = "--memory=800m", "--memory-swap=1100m", "--env=RAY_count_swap_in_memory_monitor=1"
    leak_until_killed(guest.Job("swapping").start_in_docker(*flags), is_isolated=False)


guest.run_parts(isolation_on_the_host, isolation_in_a_container, counted_swap)
