"""Which nodes are in danger?"""

from grafana_foundation_sdk.builders import dashboard, stat
from grafana_foundation_sdk.builders import table as builder

from dashboards.generator import common, links, style
from dashboards.generator import queries as q
from dashboards.generator.page import mark_events, page
from dashboards.generator.panels import LIMIT, Line, chart, figure
from dashboards.generator.tables import Label, Value, table

TOP = 10


def _metric(name: str) -> str:
    return q.metric(name, q.TARGET)


def build() -> dashboard.Dashboard:
    board = page("fleet", "Which nodes are in danger, and who is filling them.", "3h")
    board.link(links.header("node", "instance"))
    mark_events(board, q.TARGET)
    peaks = f"max_over_time({_metric('memory_peak_bytes')}[$__rate_interval])"
    threshold = _metric("memory_kill_threshold_bytes")
    for panel in (
        *_figures(),
        common.warnings(q.TARGET, height=5),
        _nodes(),
        common.failures(q.TARGET, height=5),
        common.gpu_errors(q.TARGET, height=5),
        _growers("processes", "process", common.GROUP, common.PID),
        _growers("groups", "group", common.GROUP, Label("Role", "role", width=100)),
        chart(
            "The fullest nodes",
            f"Peak memory as a share of the kill threshold, for the {TOP} fullest at each moment.",
            "percentunit",
            Line("{{instance}} {{scope}}", f"topk({TOP}, {peaks} / {threshold})"),
            Line("kill threshold", f"group({threshold})", LIMIT),
            width=24,
            legend_beside=True,
        ),
        common.alerts(),
        common.blind_spots(),
    ):
        board.with_panel(panel)
    return board


def _figures() -> list[stat.Panel]:
    failing = f"{_metric('collector_success')} == 0"
    return [
        common.time_left("Least time left", q.TARGET),
        figure(
            "Alerts firing",
            "Warnings and critical ones. It is also 0 where Prometheus has not loaded the rules.",
            q.or_zero(f"count({q.firing('warning|critical')})"),
            style.TROUBLE,
        ),
        figure(
            "Memory kills",
            "Processes that Ray or the kernel killed for memory in the time range.",
            q.or_zero(f"sum({q.events_in_range(q.TARGET, q.KILLS)})"),
            style.TROUBLE,
        ),
        figure(
            "Blind or down",
            "Exporters that cannot be scraped, or of which a collector fails.",
            q.or_zero(f"count(group without (collector) ({failing}) or {q.exporters_down()})"),
            style.TROUBLE,
        ),
    ]


def _nodes() -> builder.Panel:
    def each_scope(of_machine: str) -> str:
        """GPUs and disks have no scope, so each of a machine's rows gets the same figure."""
        return f"{of_machine} + ignoring (scope) group_right () 0 * {_metric('memory_limit_bytes')}"

    def tightest(of: str, labels: str) -> str:
        return each_scope(f"min without ({labels}) ({q.time_left(of, q.TARGET)})")

    # The pod's name where there is one, else the host's.
    names = f'label_replace({_metric("scope_info")}, "hostname", "$1", "ray_pod", "(.+)")'
    gpu_room = q.gpu_headroom(q.TARGET)
    return table(
        "Nodes by time left",
        f"{common.FORECAST} GPU and disk figures are those of the machine's tightest device.",
        Label("Node", "hostname", links.SCOPE),
        Value("Time left", q.time_left("memory", q.TARGET), style.TIME_LEFT),
        Value("Peak / kill threshold", q.memory_fullness(q.TARGET), style.FULLNESS),
        Value("Memory headroom", q.memory_headroom(q.TARGET), style.ROOM),
        Value("Growth / h", q.growth_per_hour("memory", q.TARGET), style.BYTES),
        Label("Largest holder", "holder", width=260),
        Value("Holds", q.largest_holder("memory", q.TARGET), style.BYTES),
        Value("GPU headroom", each_scope(f"min without (gpu, uuid) ({gpu_room})"), style.ROOM),
        Value("GPU time left", tightest("gpu_memory", "gpu, uuid"), style.TIME_LEFT),
        Value("Disk headroom", each_scope(f"min without (device) ({q.disk_room()})"), style.ROOM),
        Value("Disk time left", tightest("disk", "device"), style.TIME_LEFT),
        Label("Ray cluster", "ray_io_cluster"),
        common.INSTANCE,
        common.SCOPE,
        info=f"max without (ray_pod, ray_namespace) ({names})"
        f" and ignoring (hostname) {_metric('memory_kill_threshold_bytes')}",
        sort=["Time left", "-Peak / kill threshold"],
        width=24,
    )


def _growers(what: str, level: str, *names: Label) -> builder.Panel:
    top = f"topk({TOP}, {q.growth_per_hour(f'{level}_memory', q.TARGET)} > 0)"
    return table(
        f"Fastest-growing {what}",
        f"The {TOP} {what} whose host memory grows fastest, and steadily. A leak that is spread"
        " over many workers shows best among the groups.",
        *names,
        Value("Growth / h", top, style.BYTES),
        Value(
            "Host memory", f"{q.nameless(_metric(f'{level}_memory_bytes'))} and {top}", style.BYTES
        ),
        common.INSTANCE,
        common.SCOPE,
        sort=["-Growth / h"],
        width=12,
        empty="Nothing grows steadily",
    )
