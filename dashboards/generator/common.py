"""The panels that appear on more than one dashboard."""

from grafana_foundation_sdk.builders import stat
from grafana_foundation_sdk.builders import table as builder

from dashboards.generator import links, style
from dashboards.generator import queries as q
from dashboards.generator.panels import figure
from dashboards.generator.style import Style
from dashboards.generator.tables import Label, Value, table

INSTANCE = Label("Instance", "instance", links.NODE)
SCOPE = Label("Scope", "scope", links.SCOPE)
GROUP = Label("Group", "group", links.GROUP)
PID = Label("Pid", "pid", links.PROCESS, width=90)

NO_CALLS = "No call has moved memory"
FORECAST = "The exporter's forecast, as in the alerts. There is one only while a warning stands."


def time_left(title: str, matchers: str) -> stat.Panel:
    left = q.by_resource(
        memory=q.time_left("memory", matchers),
        **{of: q.time_left(of, q.TARGET) for of in ("gpu_memory", "disk")},
    )
    soonest = f"bottomk(1, ({left}) < {q.NEVER}) or min({left}) == {q.NEVER}"
    return figure(
        title,
        f"Until host memory, a GPU or a disk runs out. {FORECAST}",
        f'label_replace({soonest}, "what", "Memory, GPUs and disks", "what", "")',
        style.TIME_LEFT,
        name="{{what}}",
    )


def warnings(matchers: str, *, height: int) -> builder.Panel:
    """Who, how much and how long, for each leak and running-out alert."""

    def warning(name: str) -> str:
        return q.metric(f"warning_{name}", matchers)

    hints, rise = warning("hint_info"), warning("phase_rise_bytes")
    of_no_phase = f"unless ignoring (phase, hint) {rise}"
    return table(
        "What will run out",
        "The exporter's warnings. A leak has a group or a process, with what it holds and its"
        " growth. A peak has a call, with what it adds and what the next one will leave.",
        Label("Warning", "alertname", width=210),
        Value(
            "Time left", q.seconds_until(warning("exhaustion_timestamp_seconds")), style.TIME_LEFT
        ),
        GROUP,
        PID,
        Label("Call", "phase", width=280),
        Label("GPU", "gpu", width=70),
        Label("Disk", "device"),
        Value("Holds", f"{q.nameless(warning('held_bytes'))} {of_no_phase}", style.BYTES),
        Value(
            "Growth / h", f"3600 * {warning('growth_bytes_per_second')} {of_no_phase}", style.BYTES
        ),
        Value("Call adds", q.nameless(rise), style.BYTES),
        Value("Next leaves", q.nameless(warning("phase_spare_bytes")), style.ROOM),
        INSTANCE,
        SCOPE,
        Label("Note", "hint"),
        info=f"{q.nameless(hints)} {of_no_phase}",
        sort=["Time left"],
        width=24,
        height=height,
        empty="No warning stands",
    )


def _ranks(*names: str) -> Style:
    """0, 1 and 2 as words, in rising order of gravity."""
    words = tuple((rank, rank, name) for rank, name in enumerate(names))
    return Style("none", 0, "text", ((1, "orange"), (2, "red")), words)


def alerts() -> builder.Panel:
    ranked = f"2 * {q.firing('critical')} or 1 * {q.firing('warning')} or 0 * {q.firing()}"
    return table(
        "Firing alerts",
        "This project's alerts, where Prometheus has loaded its rules. Muted ones are included.",
        Value("Severity", ranked, _ranks("info", "warning", "critical")),
        Label("Alert", "alertname", width=220),
        INSTANCE,
        Label("Group", "group"),
        Label("Pid", "pid", width=90),
        Label("GPU", "gpu", width=70),
        Label("Disk", "device"),
        sort=["-Severity"],
        width=12,
        height=7,
        empty="None is firing, or the rules are not loaded",
    )


def failures(matchers: str, *, height: int) -> builder.Panel:
    events = f"{q.KILLS}|{q.FAILURES}"
    last = f"1000 * ({q.last_event_in_range(matchers, events)})"
    return table(
        "Kills and failures",
        "Kills, crashes and out-of-space errors in the time range.",
        Value("Last", last, Style("dateTimeFromNow")),
        Label("Event", "event"),
        Value("Count", q.events_in_range(matchers, events), style.COUNT),
        INSTANCE,
        SCOPE,
        sort=["-Last"],
        width=8,
        height=height,
        empty="None in this time range",
    )


def gpu_errors(matchers: str, *, height: int) -> builder.Panel:
    last = q.metric("last_gpu_error_timestamp_seconds", matchers)
    last = f"(max_over_time({last}[$__range]) > time() - $__range_s)"
    request, apart = (
        q.metric("last_gpu_error_request_bytes", matchers),
        "ignoring (gpu, caller, hint)",
    )
    # The second part is for an exporter that ended with its job.
    request = q.nameless(f"{request} or {apart} last_over_time({request}[$__range])")
    return table(
        "Failed GPU allocations",
        "The last one that the job caught, did not, or still may. Only the agent knows the call.",
        Value("Last", f"1000 * {last}", Style("dateTimeFromNow")),
        Label("Call", "caller", width=260),
        Label("GPU", "gpu", width=70),
        Value("Asked for", f"{request} and {apart} {last}", style.BYTES),
        Label("Caught", "caught", width=90),
        INSTANCE,
        Label("Why", "hint", width=480),
        SCOPE,
        sort=["-Last"],
        width=16,
        height=height,
        empty="None in this time range",
    )


def blind_spots() -> builder.Panel:
    spots = q.metric("blind_spot_info", q.TARGET)
    failing = f"{q.metric('collector_success', q.TARGET)} == 0"
    ranked = (
        f"2 + ({q.exporters_down()})"
        f" or (1 * {spots} and ignoring (reason) {failing})"
        f" or (1 + ({failing}) unless ignoring (reason) {spots})"
        f" or 0 * {spots}"
    )
    return table(
        "What the exporters cannot see",
        "An empty panel means nothing where its collector is listed here. On the node,"
        " `ray-memory-exporter status` says how to mend it.",
        Value("State", ranked, _ranks("limited", "failing", "exporter down")),
        INSTANCE,
        Label("Collector", "collector"),
        Label("Reason", "reason"),
        sort=["-State"],
        width=12,
        height=7,
        empty="No blind spot is reported",
    )


def processes(title: str, description: str, matchers: str, *, height: int) -> builder.Panel:
    """All five signals for each process."""

    def metric(name: str) -> str:
        return q.metric(f"process_{name}", matchers)

    memory = metric("memory_bytes")
    gpu_growth = q.growth_per_hour("process_gpu_memory", matchers)
    overflows = f"round(increase({metric('token_overflows_total')}[$__range])) and {memory}"
    return table(
        title,
        f"{description} Growth is 0 for what is flat, cycles or has finished loading. Overflows"
        " are counted over the time range. A dash means that there is no figure, which is not"
        " the same as 0.",
        GROUP,
        PID,
        Value("Host memory", q.nameless(memory), style.BYTES),
        Value("Growth / h", q.growth_per_hour("process_memory", matchers), style.BYTES),
        Value("GPU memory", f"sum without (gpu, uuid) ({metric('gpu_memory_bytes')})", style.BYTES),
        Value("GPU growth / h", f"sum without (gpu, uuid) ({gpu_growth})", style.BYTES),
        Value(
            "Owned objects",
            f"sum without (location) ({metric('object_store_bytes')})",
            style.BYTES,
        ),
        Value("Overflows", overflows, style.COUNT),
        Value("Age", f"time() - {metric('start_timestamp_seconds')}", style.DURATION),
        Label("Role", "role", width=80),
        Label("Name", "actor_name"),
        Label("Rank", "rank", width=80),
        Label("Actor id", "actor_id"),
        Label("Ray session", "ray_session"),
        INSTANCE,
        SCOPE,
        info=q.nameless(metric("info")),
        sort=["-Host memory"],
        width=24,
        height=height,
        empty="No actor, driver or large process",
    )
