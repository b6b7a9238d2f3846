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
        "": [
            *_figures(),
            common.warnings(q.SCOPE_OR_DEVICE, height=4),
            common.failures(q.SCOPE, height=4),
            common.gpu_errors(q.SCOPE, height=4),
            _resources(),
            _memory(),
            actors,
        ],
        "Peaks": [_methods(), _headroom()],
        "GPUs": [_gpu()],
        "Object store, disks and tokens": [*_storage(), _tokens(), _disks()],
        "Alerts and the guard": [common.alerts(), common.blind_spots(), _guard()],
    }
    for row, panels in rows.items():
        if row:
            board.with_row(dashboard.Row(row))
        for panel in panels:
            board.with_panel(panel)
    return board


def _figures() -> list[stat.Panel]:
    def lately(name: str) -> str:
        """A kill's link ends a minute after it, when the culprit may be dead."""
        return f"max_over_time({_metric(name)}[5m])"

    return [
        common.time_left("Time left", q.SCOPE),
        figure(
            "Largest process",
            "The most host memory that one held in the last 5 minutes, its children's included.",
            f"topk(1, {lately('process_memory_peak_bytes')})",
            style.BYTES,
            name="{{group}} ({{pid}})",
            empty="No large process",
        ),
        figure(
            "Top process growth / h",
            "The steepest steady growth of the last 5 minutes.",
            f"topk(1, 3600 * {lately('process_memory_growth_bytes_per_second')} > 0)",
            style.BYTES,
            name="{{group}} ({{pid}})",
            empty="None grows",
        ),
        figure(
            "Largest rise in a call",
            "The most host memory that a recent call added to its process.",
            f"topk(1, {_metric('method_memory_rise_bytes')})",
            style.BYTES,
            name="{{group}}.{{method}}",
            empty=common.NO_CALLS,
        ),
    ]


def _resources() -> builder.Panel:
    def device(name: str) -> str:
        return q.metric(f"{name}_bytes", q.TARGET)

    used = {
        "memory": f"{_metric('memory_used_bytes')} / {_metric('memory_kill_threshold_bytes')}",
        "gpu_memory": f"{device('gpu_memory_used')} / {device('gpu_memory_capacity')}",
        "disk": f"1 - {device('disk_available')} / {device('disk_capacity')}",
        "object_store": f"{_metric('object_store_used_bytes')}"
        f" / {_metric('object_store_capacity_bytes')}",
    }
    left = {
        of: f"{q.time_left(of, q.SCOPE_OR_DEVICE)} or 0 * ({share}) + {q.NEVER}"
        for of, share in used.items()
    }
    writer = f'label_replace({device("disk_burst")}, "holder", "$1", "writer", "(.*)")'
    holders = q.by_resource(
        memory=q.largest_holder("memory", q.SCOPE),
        gpu_memory=q.largest_holder("gpu", q.TARGET),
        disk=f"max without (writer) ({writer})",
        object_store=q.largest_holder("object_store", q.SCOPE),
    )
    return table(
        "What is full",
        "Memory is a share of the kill threshold. A GPU's usage includes PyTorch's cache. A disk's"
        " holder is the call that lately wrote most to it at a time.",
        Label("Resource", "what", width=170),
        Value("Used", q.by_resource(**used), style.FULLNESS),
        Value("Time left", q.by_resource(**left), style.TIME_LEFT),
        Label("Largest holder", "holder", width=200),
        Value("Holds", holders, style.BYTES),
        common.INSTANCE,
        sort=["Time left", "-Used"],
        width=12,
    )


def _methods() -> builder.Panel:
    host, gpu = (q.nameless(_metric(f"method_{of}_rise_bytes")) for of in ("memory", "gpu_memory"))
    return table(
        "Methods by rise",
        "The most that a recent call added to its process, above the level at which it began.",
        common.GROUP,
        Label("Method", "method"),
        Value("Host rise", f"{host} or 0 * {gpu}", style.BYTES),
        Value("GPU rise", gpu, style.BYTES),
        common.INSTANCE,
        common.SCOPE,
        sort=["-Host rise"],
        width=12,
        height=8,
        empty=common.NO_CALLS,
    )


def _headroom() -> timeseries.Panel:
    return chart(
        "Headroom",
        "What the job's worst known phase would leave to spare from today's level: to the kill"
        " threshold, and on each GPU. Below 0, that phase will not fit. Of several, the least.",
        "bytes",
        Line("host memory", f"min({_metric('memory_headroom_bytes')})", unstacked("blue", width=3)),
        Line("GPU {{gpu}}", f"min by (gpu) ({q.metric('gpu_memory_headroom_bytes', q.TARGET)})"),
        width=12,
        may_be_negative=True,
    )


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
        width=12,
        height=9,
        legend_beside=True,
        stacked=True,
    ).override_by_name(*GREY_UNATTRIBUTED)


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
            width=6,
            stacked=True,
            empty="No raylet in sight",
        ),
        chart(
            "Spilled to disk",
            "The size of Ray's spill files on each disk.",
            "bytes",
            Line("{{device}}", f"sum by (device) ({_metric('spill_bytes')})"),
            width=6,
            stacked=True,
            empty="No spill directory in sight",
        ),
        chart(
            "Disk usage",
            "Blocks that are reserved for root count as used, so `df` may show less.",
            "percentunit",
            Line("{{device}}", f"max by (device) (1 - {available} / {capacity})"),
            Line("Ray's threshold", f"min({threshold})", LIMIT),
            width=6,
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


def _tokens() -> timeseries.Panel:
    rate = f"rate({_metric('group_token_overflows_total')}[$__rate_interval])"
    return chart(
        "Token overflows a minute",
        "Log lines which say that a prompt or a conversation did not fit the model's context.",
        "short",
        Line("{{group}}", f"60 * sum by (group) ({rate})"),
        width=6,
        empty="No worker's log is being read",
    )
