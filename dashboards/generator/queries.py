"""The PromQL that several panels share. None of it reads a recording rule.

Joins and table columns say `ignoring` and `without`, never `on` and `by`, so that labels we know
nothing of still keep apart two clusters whose addresses are the same.
"""

TARGET = 'job=~"$job", ray_io_cluster=~"$ray_io_cluster", instance=~"$instance"'
# These values come from users' programs. Grafana's default format does not escape a double quote,
# so they go into raw strings, where escaping for the regular expression is all that they need.
SCOPE = TARGET + ", scope=~`${scope:regex}`"
GROUP = SCOPE + ", group=~`${group:regex}`"
PROCESS = GROUP + ', pid=~"$pid"'

GROUP_LABELS = "ray_session, role, group"
PROCESS_LABELS = "node_id, pid, actor_id"

WINDOW = "30m"  # Growth is fitted over this: several training steps.
HORIZON = 48 * 3600  # Forecasts further off than this are not shown.
NOISE = 2**20  # A smaller gain does not make a grower.

KILLS = "ray_oom_kill|kernel_oom_kill"
FAILURES = "worker_crash|gpu_oom|disk_full|object_store_full|shared_memory_full|commit_limit"


def metric(name: str, matchers: str) -> str:
    return f"raymem_{name}{{{matchers}}}"


def nameless(series: str) -> str:
    """Without `__name__`, which would keep a table's rows from merging."""
    return f"max without () ({series})"


def growth_per_hour(series: str) -> str:
    return f"3600 * deriv({series}[{WINDOW}]) and {series}"


def top_gains(count: int, series: str) -> str:
    """The rise of the fitted line over the time that the series has existed in the window.

    Ranking by slope would put every process that started a few seconds ago above the leaker.
    """
    gain = f"2 * (predict_linear({series}[{WINDOW}], 0) - avg_over_time({series}[{WINDOW}]))"
    return f"topk({count}, {gain} > {NOISE} and {series})"


def time_left(room: str, slope: str) -> str:
    """Seconds, and `HORIZON` where nothing grows, so that every row has a value to sort by."""
    return (
        f"clamp_max(clamp_min({room}, 0) / clamp_min({slope}, 1e-9), {HORIZON})"
        f" or 0 * ({room}) + {HORIZON}"
    )


def _recent_peak(matchers: str) -> str:
    return f"max_over_time({metric('memory_peak_bytes', matchers)}[{WINDOW}])"


def memory_room(matchers: str) -> str:
    return f"{metric('memory_kill_threshold_bytes', matchers)} - {_recent_peak(matchers)}"


def memory_fullness(matchers: str) -> str:
    return f"{_recent_peak(matchers)} / {metric('memory_kill_threshold_bytes', matchers)}"


def memory_time_left(matchers: str) -> str:
    slope = f"deriv({metric('memory_used_bytes', matchers)}[{WINDOW}])"
    return time_left(memory_room(matchers), slope)


def disk_room() -> str:
    reserve = f"(1 - {metric('disk_threshold_ratio', TARGET)})"
    capacity = metric("disk_capacity_bytes", TARGET)
    return f"{metric('disk_available_bytes', TARGET)} - {reserve} * {capacity}"


def disk_time_left() -> str:
    return time_left(disk_room(), f"-deriv({metric('disk_available_bytes', TARGET)}[{WINDOW}])")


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
