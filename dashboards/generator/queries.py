"""The PromQL that several panels share. Growth and time left are the exporter's figures.

Joins and table columns say `ignoring` and `without`, never `on` and `by`, so that labels we know
nothing of still keep apart two clusters whose addresses are the same.
"""

TARGET = 'job=~"$job", ray_io_cluster=~"$ray_io_cluster", instance=~"$instance"'
# Grafana's default format escapes what a regular expression and a string need, but for a double
# quote. No format is safe for that and a backtick both.
SCOPE = TARGET + ', scope=~"$scope"'
SCOPE_OR_DEVICE = TARGET + ', scope=~"$scope|"'  # GPUs and disks have no scope.
GROUP = SCOPE + ', group=~"$group"'
PROCESS = GROUP + ', pid=~"$pid"'

_RAYLET = "ray_session, node_id"

WINDOW = "30m"  # The recent peak is the highest in this time: several training steps.
NEVER = 10**9  # The seconds left where the end is not in sight.

KILLS = "ray_oom_kill|kernel_oom_kill"
FAILURES = "worker_crash|gpu_oom|disk_full|object_store_full|shared_memory_full|commit_limit"


def metric(name: str, matchers: str) -> str:
    return f"raymem_{name}{{{matchers}}}"


def nameless(series: str) -> str:
    """Without `__name__`, which would keep a table's rows from merging."""
    return f"max without () ({series})"


def growth_per_hour(of: str, matchers: str) -> str:
    """`of` is the start of a metric's name, such as `process_memory` or `disk`."""
    return f"3600 * {metric(f'{of}_growth_bytes_per_second', matchers)}"


def seconds_until(timestamp: str) -> str:
    return f"clamp_min({timestamp} - time(), 0)"


def time_left(of: str, matchers: str) -> str:
    """Whatever has a forecast has a value, so that a table can be sorted by it."""
    return (
        f"{seconds_until(metric(f'{of}_exhaustion_timestamp_seconds', matchers))}"
        f" or 0 * {metric(f'{of}_growth_bytes_per_second', matchers)} + {NEVER}"
    )


# By the start of its metrics' names: what a resource is called, and the label that completes that.
RESOURCES = {
    "memory": ("Memory of", "scope"),
    "gpu_memory": ("GPU", "gpu"),
    "disk": ("Disk", "device"),
    "object_store": ("Object store of", "scope"),
}


def by_resource(**series: str) -> str:
    """Series of several resources as one vector, in which the label `what` tells them apart."""
    named = (
        f'label_replace({each}, "what", "{RESOURCES[of][0]} $1", "{RESOURCES[of][1]}", "(.*)")'
        for of, each in series.items()
    )
    return " or ".join(f"max without (scope, gpu, uuid, device, {_RAYLET}) ({n})" for n in named)


def _recent_peak(matchers: str) -> str:
    return f"max_over_time({metric('memory_peak_bytes', matchers)}[{WINDOW}])"


def memory_fullness(matchers: str) -> str:
    return f"{_recent_peak(matchers)} / {metric('memory_kill_threshold_bytes', matchers)}"


def memory_headroom(matchers: str) -> str:
    """An exporter of release 0.2 has none, so the room above its recent peak stands in."""
    room = f"{metric('memory_kill_threshold_bytes', matchers)} - {_recent_peak(matchers)}"
    return f"{nameless(metric('memory_headroom_bytes', matchers))} or {room}"


def gpu_headroom(matchers: str) -> str:
    headroom, capacity, used = (
        metric(f"gpu_memory_{name}_bytes", matchers) for name in ("headroom", "capacity", "used")
    )
    return f"{nameless(headroom)} or {capacity} - {used}"


def disk_room() -> str:
    """Only a disk that holds one of Ray's directories has a threshold."""
    reserve = f"(1 - {metric('disk_threshold_ratio', TARGET)})"
    available = metric("disk_available_bytes", TARGET)
    return f"{available} - {reserve} * {metric('disk_capacity_bytes', TARGET)} or 1 * {available}"


def largest_holder(resource: str, matchers: str) -> str:
    """The label `holder` names a process, or a group where that holds much more."""
    holders = metric("largest_holder_bytes", f'{matchers}, resource="{resource}"')
    largest = f"topk without (holder_kind, holder) (1, {holders})"
    return f"max without (resource, holder_kind) ({largest})"


def last_event(matchers: str, events: str) -> str:
    return metric("last_event_timestamp_seconds", f'{matchers}, event=~"{events}"')


def last_event_in_range(matchers: str, events: str) -> str:
    return f"max_over_time({last_event(matchers, events)}[$__range]) > time() - $__range_s"


def events_in_range(matchers: str, events: str) -> str:
    """The timestamp decides whether any happened: `increase` misses a counter born above 0."""
    counter = metric("events_total", f'{matchers}, event=~"{events}"')
    happened = last_event_in_range(matchers, events)
    return f"clamp_min(round(increase({counter}[$__range])), 1) and {happened}"


def exporters_down() -> str:
    """`up` alone would count other jobs' targets when every job is selected."""
    seen = f"last_over_time({metric('build_info', TARGET)}[$__range])"
    return f"up{{{TARGET}}} == 0 and ignoring (version) {seen}"


def firing(severity: str = ".+") -> str:
    return (
        f'ALERTS{{{TARGET}, alertstate="firing", component="ray-memory", severity=~"{severity}"}}'
    )


def or_zero(expression: str) -> str:
    """0 while an exporter is in sight, and still nothing when none is."""
    seen = f"last_over_time({metric('build_info', TARGET)}[$__range])"
    return f"{expression} or 0 * count({seen})"
