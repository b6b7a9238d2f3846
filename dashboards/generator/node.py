"""Who holds this node?"""

from collections.abc import Sequence

from grafana_foundation_sdk.builders import dashboard, stat, timeseries
from grafana_foundation_sdk.builders import table as builder
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models.dashboard import Panel

from dashboards.generator import common, links, style
from dashboards.generator import queries as q
from dashboards.generator.page import mark_events, page, scope_variable, variable
from dashboards.generator.panels import LIMIT, Line, chart, figure, unstacked
from dashboards.generator.style import properties
from dashboards.generator.tables import Label, Value, table

GREY_UNATTRIBUTED = ("unattributed", properties({"color": {"mode": "fixed", "fixedColor": "gray"}}))


def _metric(name: str) -> str:
    return q.metric(name, q.SCOPE)


def build() -> dashboard.Dashboard:
    board = page("node", "Who holds this node. With several selected, charts show their sum.", "6h")
    board.with_variable(scope_variable())
    board.with_variable(variable("gpu", "GPU", q.metric("gpu_memory_capacity_bytes", q.TARGET)))
    board.link(links.header("fleet")).link(links.header("actor", "instance", "scope"))
    mark_events(board, q.SCOPE)
    actors = common.processes(
        "Actors and other processes",
        "Every actor and driver, and each other process that is large or uses a GPU.",
        q.SCOPE,
        height=10,
    )
    rows: dict[str, Sequence[Builder[Panel]]] = {
        "": [*_figures(), _memory(), _forecast(), actors],
        "Peaks": [common.methods(q.SCOPE, width=12), common.headroom(width=12)],
        "GPUs": [_gpu()],
        "Object store and disks": [*_storage(), _disks()],
        "Tokens": _tokens(),
        "Alerts and failures": [
            common.alerts(width=24, height=6),
            _guard(),
            common.failures(q.SCOPE),
            common.blind_spots(),
        ],
    }
    for row, panels in rows.items():
        if row:
            board.with_row(dashboard.Row(row))
        for panel in panels:
            board.with_panel(panel)
    return board


def _figures() -> list[stat.Panel]:
    process = _metric("process_memory_bytes")
    return [
        common.time_left("Time left", q.SCOPE),
        common.fullness("Peak / kill threshold", q.SCOPE),
        figure(
            "Largest process",
            "The process that holds the most host memory, its children's included.",
            f"topk(1, {process})",
            style.BYTES,
            name="{{group}} ({{pid}})",
            empty="No large process",
        ),
        figure(
            "Fastest-growing process",
            "Its steady growth in an hour.",
            q.top_growers(1, "process_memory", q.SCOPE),
            style.BYTES,
            name="{{group}} ({{pid}})",
            empty="None grows",
        ),
        figure(
            "Fastest-growing group",
            "Its steady growth in an hour.",
            q.top_growers(1, "group_memory", q.SCOPE),
            style.BYTES,
            name="{{group}}",
            empty="None grows",
        ),
        common.kills(q.SCOPE),
    ]


def _memory() -> timeseries.Panel:
    peak = f"sum(max_over_time({_metric('memory_peak_bytes')}[$__rate_interval]))"
    return chart(
        "Host memory by group",
        "The groups add up to the usage that Ray's killer sees. `unattributed` is what no visible"
        " process holds: the kernel, tmpfs, other tenants. The peak is sampled every second.",
        "bytes",
        Line("{{group}}", f"sum by (group) ({_metric('group_memory_bytes')}) > 0"),
        Line("peak", peak, unstacked("text")),
        Line("kill threshold", f"sum({_metric('memory_kill_threshold_bytes')})", LIMIT),
        width=18,
        height=11,
        legend_beside=True,
        stacked=True,
    ).override_by_name(*GREY_UNATTRIBUTED)


def _forecast() -> timeseries.Panel:
    def left(name: str, matchers: str = "") -> str:
        series = q.metric(f"memory_{name}_timestamp_seconds", q.SCOPE + matchers)
        return f"min({q.seconds_until(series)})"

    grey = unstacked("gray", dashed=True)
    return chart(
        "The forecast",
        "The time left to the kill threshold, and its 80% range.",
        "s",
        Line("latest", left("exhaustion_range", ', bound="latest"'), grey),
        Line("time left", left("exhaustion"), unstacked("red", width=2)),
        Line("earliest", left("exhaustion_range", ', bound="earliest"'), grey),
        width=6,
        height=11,
        empty="No kill is in sight",
    )


def _guard() -> builder.Panel:
    def count(name: str) -> str:
        """A counter is born at 1, which `increase` would miss."""
        series = f"{_metric(f'guard_{name}_total')}[$__range]"
        rise = f"round(increase({series}))"
        return f"({rise} + 1 unless increase({series} offset $__range)) or {rise} > 0"

    refusals = f'label_replace({count("refusals")}, "action", "held_back", "", "")'
    gave_up = f'label_replace(1 * {_metric("guard_gave_up")} > 0, "action", "gave_up", "", "")'
    return table(
        "The guard",
        "What the guard did in the time range, and where it held back or has given up.",
        common.GROUP,
        Label("Act", "action"),
        Label("Reason", "reason"),
        Value("Count", f"{count('actions')} or {refusals} or {gave_up}", style.COUNT),
        common.INSTANCE,
        common.SCOPE,
        sort=["-Count"],
        width=24,
        height=6,
        empty="It did nothing, or is not switched on",
    )


def _gpu() -> timeseries.Panel:
    # No filter on the scope: the device is shared by all of them.
    device = f'{q.TARGET}, gpu=~"$gpu"'
    return (
        chart(
            "GPU $gpu by holder",
            "The groups add up to the device's used memory. `unattributed` is the driver's own"
            " share, and that of processes which the exporter cannot see.",
            "bytes",
            Line("{{group}}", f"sum by (group) ({q.metric('group_gpu_memory_bytes', device)})"),
            Line("capacity", f"sum({q.metric('gpu_memory_capacity_bytes', device)})", LIMIT),
            width=24,
            stacked=True,
            empty="No GPU in sight",
        )
        .override_by_name(*GREY_UNATTRIBUTED)
        .repeat("gpu")
        .repeat_direction("h")
        .max_per_row(4)
    )


def _storage() -> list[timeseries.Panel]:
    available, capacity, threshold = (
        q.metric(f"disk_{name}", q.TARGET)
        for name in ("available_bytes", "capacity_bytes", "threshold_ratio")
    )
    return [
        chart(
            "Object store",
            "Bytes in the object stores of this node's raylets. Ray spills before they are full.",
            "bytes",
            Line("used", f"sum({_metric('object_store_used_bytes')})"),
            Line("capacity", f"sum({_metric('object_store_capacity_bytes')})", LIMIT),
            width=8,
            stacked=True,
            empty="No raylet in sight",
        ),
        chart(
            "Spilled to disk",
            "The size of Ray's spill files on each disk.",
            "bytes",
            Line("{{device}}", f"sum by (device) ({_metric('spill_bytes')})"),
            width=8,
            stacked=True,
            empty="No spill directory in sight",
        ),
        chart(
            "Disk usage",
            "Blocks that are reserved for root count as used, so `df` may show less.",
            "percentunit",
            Line("{{device}}", f"max by (device) (1 - {available} / {capacity})"),
            Line("Ray's threshold", f"min({threshold})", LIMIT),
            width=8,
            empty="No Ray directory in sight",
        ).max(1),
    ]


def _disks() -> builder.Panel:
    capacity = q.metric("disk_capacity_bytes", q.TARGET)
    used = f"1 - {q.metric('disk_available_bytes', q.TARGET)} / {capacity}"
    return table(
        "Disks",
        "Each of Ray's directories, and each `output` that the job writes much to. Headroom is to"
        " Ray's disk threshold where Ray has a directory, and else to a full disk.",
        Label("Disk", "device"),
        Value("Time left", q.time_left("disk", q.TARGET), style.TIME_LEFT),
        Value("Growth / h", q.growth_per_hour("disk", q.TARGET), style.BYTES),
        Value("Headroom", q.disk_room(), style.ROOM),
        Value("Used", used, style.FULLNESS),
        Value("Capacity", q.nameless(capacity), style.BYTES),
        Label("Purpose", "purpose"),
        Label("Directory", "path", width=480),
        common.INSTANCE,
        info=f"{q.nameless(q.metric('disk_info', q.TARGET))}"
        f" and ignoring (path, purpose) {capacity}",
        sort=["Time left", "-Used"],
        width=24,
        height=6,
        empty="No Ray directory in sight",
    )


def _tokens() -> list[timeseries.Panel]:
    rate = f"rate({_metric('group_token_overflows_total')}[$__rate_interval])"
    return [
        chart(
            "Token overflows a minute",
            "Log lines which say that a prompt or a conversation did not fit the model's context.",
            "short",
            Line("{{group}}", f"60 * sum by (group) ({rate})"),
            width=12,
            empty="No worker's log is being read",
        ),
        chart(
            "Clip ratio",
            "The share of a step's prompts and responses that verl cut at the length limit.",
            "percentunit",
            Line(
                "{{group}} {{sequence}}",
                f"max by (group, sequence) ({_metric('group_token_clip_ratio')})",
            ),
            width=12,
            empty="No verl step line has been logged",
        ),
    ]
