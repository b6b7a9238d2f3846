"""The panels that appear on more than one dashboard."""

from grafana_foundation_sdk.builders import stat, timeseries
from grafana_foundation_sdk.builders import table as builder

from dashboards.generator import links, style
from dashboards.generator import queries as q
from dashboards.generator.panels import Line, chart, figure, unstacked
from dashboards.generator.style import Style
from dashboards.generator.tables import Label, Value, table

INSTANCE = Label("Instance", "instance", links.NODE)
SCOPE = Label("Scope", "scope", links.SCOPE)
GROUP = Label("Group", "group", links.GROUP)
PID = Label("Pid", "pid", links.PROCESS, width=90)

NO_CALLS = "No call has moved memory"
FORECAST = (
    "The exporter's forecast of when memory reaches the kill threshold, if its steady growth goes"
    " on. The alerts give the same figure."
)


def time_left(title: str, matchers: str) -> stat.Panel:
    return figure(title, FORECAST, f"min({q.time_left('memory', matchers)})", style.TIME_LEFT)


def fullness(title: str, matchers: str) -> stat.Panel:
    return figure(
        title,
        "The highest usage of the last 30 minutes. Killing starts at 100%.",
        f"max({q.memory_fullness(matchers)})",
        style.FULLNESS,
    )


def kills(matchers: str) -> stat.Panel:
    return figure(
        "Memory kills",
        "Processes that Ray or the kernel killed for memory in the time range.",
        q.or_zero(f"sum({q.events_in_range(matchers, q.KILLS)})"),
        style.TROUBLE,
    )


def methods(matchers: str, *, width: int) -> builder.Panel:
    host, gpu = (
        q.nameless(q.metric(f"method_{name}_rise_bytes", matchers))
        for name in ("memory", "gpu_memory")
    )
    return table(
        "Methods by rise",
        "The most that a recent call added to its process, above the level at which it began.",
        GROUP,
        Label("Method", "method"),
        Value("Host rise", f"{host} or 0 * {gpu}", style.BYTES),
        Value("GPU rise", gpu, style.BYTES),
        INSTANCE,
        SCOPE,
        sort=["-Host rise"],
        width=width,
        height=8,
        empty=NO_CALLS,
    )


def headroom(*, width: int) -> timeseries.Panel:
    gpus = q.metric("gpu_memory_headroom_bytes", q.TARGET)
    return chart(
        "Headroom",
        "What the job's worst known phase would leave to spare from today's level: to the kill"
        " threshold, and on each GPU. Below 0, that phase will not fit. Of several, the least.",
        "bytes",
        Line(
            "host memory",
            f"min({q.metric('memory_headroom_bytes', q.SCOPE)})",
            unstacked("blue", width=3),
        ),
        Line("GPU {{gpu}}", f"min by (gpu) ({gpus})"),
        width=width,
        may_be_negative=True,
    )


def _ranks(*names: str) -> Style:
    """0, 1 and 2 as words, in rising order of gravity."""
    words = tuple((rank, rank, name) for rank, name in enumerate(names))
    return Style("none", 0, "text", ((1, "orange"), (2, "red")), words)


def alerts(width: int, height: int) -> builder.Panel:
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
        width=width,
        height=height,
        empty="None is firing, or the rules are not loaded",
    )


def failures(matchers: str) -> builder.Panel:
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
        width=12,
        height=7,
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
