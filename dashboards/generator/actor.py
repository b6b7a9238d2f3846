"""Is it a leak or a peak?"""

from grafana_foundation_sdk.builders import dashboard, stat, timeseries

from dashboards.generator import common, links, style
from dashboards.generator import queries as q
from dashboards.generator.page import mark_events, page, scope_variable, variable
from dashboards.generator.panels import Line, chart, figure, unstacked
from dashboards.generator.style import Style

NO_PROCESS = "No such process now"
NO_SERIES = "This group has no process series in this time range"
FLOOR_WINDOW = "10m"
MOST_LINES, MOST_METHODS = 20, 8


def _metric(name: str) -> str:
    return q.metric(f"process_{name}", q.PROCESS)


MEMORY = _metric("memory_bytes")
PEERS = q.metric("process_memory_bytes", q.GROUP)
GROUP_MEMORY = q.metric("group_memory_bytes", q.GROUP)


def build() -> dashboard.Dashboard:
    board = page("actor", "Is it a leak or a peak? One actor against others of its class.", "6h")
    board.with_variable(scope_variable())
    board.with_variable(
        # No All: peers are of one class, and every process of a fleet would be costly to chart.
        variable(
            "group", "Group", q.metric("group_memory_bytes", q.SCOPE), all_value=None
        ).description("An actor's class, or the name of a program.")
    )
    board.with_variable(variable("pid", "Pid", PEERS))
    board.link(links.header("fleet")).link(links.header("node", "instance", "scope"))
    mark_events(board, q.SCOPE)
    members = common.processes(
        "The group's processes", "Choose a pid to chart that process.", q.GROUP, height=5
    )
    first_screen = *_figures(), common.warnings(q.SCOPE_OR_DEVICE, height=4), _floor(), _gpu()
    for panel in (*first_screen, members, *_host_memory(), _rises(), _retries(), *_other_signals()):
        board.with_panel(panel)
    return board


def _figures() -> list[stat.Panel]:
    return [
        figure(
            "Host memory",
            "What the process and its children hold. Of several, the largest.",
            f"topk(1, {MEMORY})",
            style.BYTES,
            name="{{group}} ({{pid}})",
            empty=NO_PROCESS,
        ),
        figure(
            "Growth / h",
            "Its steady growth: 0 if it is flat, cycles, or has finished loading. Of several, the"
            " steepest.",
            f"max({q.growth_per_hour('process_memory', q.PROCESS)})",
            style.BYTES,
            empty=NO_PROCESS,
        ),
        figure(
            "Its group's growth / h",
            "Near the process's own, it alone leaks. Far above, its peers do too.",
            f"sum({q.growth_per_hour('group_memory', q.GROUP)})",
            style.BYTES,
            empty="No such group now",
        ),
        figure(
            "Its group's overflows / min",
            "Log lines of the last 15 minutes which say that a sequence did not fit the context.",
            f"sum(increase({q.metric('group_token_overflows_total', q.GROUP)}[15m])) / 15",
            Style("short", 1),
            empty="No log is being read",
        ),
    ]


def _floor() -> timeseries.Panel:
    peak = f"max_over_time({_metric('memory_peak_bytes')}[$__rate_interval])"
    return chart(
        "Floor and peak",
        "A floor that keeps rising is a leak. Peaks over a level floor are steps or"
        " checkpoints. The floor is the lowest point of the last 10 minutes, and the peak is"
        " the highest that the exporter saw between scrapes. Children, such as an inference"
        " engine or data loaders, are part of its memory. Of several, the largest.",
        "bytes",
        Line("peak", f"max({peak})", unstacked("orange")),
        Line("memory", f"max({MEMORY})", unstacked("blue")),
        Line(
            "floor",
            f"max(min_over_time({MEMORY}[{FLOOR_WINDOW}]) and {MEMORY})",
            unstacked("green", width=3),
        ),
        Line("children", f"max({_metric('children_memory_bytes')})", unstacked("purple")),
        width=12,
        empty=NO_SERIES,
    )


def _host_memory() -> list[timeseries.Panel]:
    background = unstacked("gray") | {
        "custom.hideFrom": {"legend": True, "tooltip": False, "viz": False}
    }
    return [
        chart(
            "Against its peers",
            f"The {MOST_LINES} largest processes of the group on the selected instances are grey."
            " Select more instances to compare across nodes.",
            "bytes",
            Line("peer {{pid}}", f"topk({MOST_LINES}, {PEERS})", background),
            Line("median", f"quantile(0.5, {PEERS})", unstacked("text", dashed=True)),
            Line("pid {{pid}}", f"topk({MOST_LINES}, {MEMORY})", {"custom.lineWidth": 3}),
            width=8,
            empty=NO_SERIES,
        ),
        chart(
            "The whole group",
            "All of the group's processes, those too small for a series of their own included.",
            "bytes",
            Line("memory", f"sum({GROUP_MEMORY})", unstacked("blue")),
            Line(
                "floor",
                f"sum(min_over_time({GROUP_MEMORY}[{FLOOR_WINDOW}]) and {GROUP_MEMORY})",
                unstacked("green", width=3),
            ),
            width=8,
            empty="No such group in this time range",
        ),
        chart(
            "Processes in the group",
            "If this rises with the group's memory, workers are piling up.",
            "short",
            Line("processes", f"sum({q.metric('group_processes', q.GROUP)})"),
            width=8,
            empty="No such group in this time range",
        ).decimals(0),
    ]


def _rises() -> timeseries.Panel:
    def largest(name: str) -> str:
        rises = q.metric(f"method_{name}_rise_bytes", q.GROUP)
        return f"topk({MOST_METHODS}, max by (method) ({rises}))"

    return chart(
        "Rise by method",
        "The most that a recent call added, in any process of the group. A line that climbs is a"
        " peak that grows.",
        "bytes",
        Line("{{method}}", largest("memory")),
        Line("{{method}} (GPU)", largest("gpu_memory")),
        width=12,
        empty=common.NO_CALLS,
    )


def _gpu() -> timeseries.Panel:
    def summed(name: str) -> str:
        return f"sum({_metric(f'gpu_{name}_bytes')})"

    return chart(
        "GPU memory",
        "Tensors that keep rising are a leak. PyTorch reuses its cache, so that may grow. What"
        " the driver counts beyond both is outside PyTorch's allocator. Only the driver's"
        " figure is there without the agent.",
        "bytes",
        Line("tensors", summed("allocated")),
        Line("cache", f"{summed('reserved')} - {summed('allocated')}"),
        Line("the driver's figure", summed("memory"), unstacked("text", width=2)),
        width=12,
        stacked=True,
        empty="None, or the driver does not say",
    )


def _retries() -> timeseries.Panel:
    def count(counter: str) -> str:
        return f"sum(increase({counter}[$__rate_interval]))"

    errors = q.metric("events_total", f'{q.SCOPE}, event="gpu_oom"')
    return chart(
        "GPU retries and errors",
        "A retry is a near miss: the driver refused, and PyTorch flushed its cache. Errors are"
        " those of the whole scope, caught or not.",
        "short",
        Line(
            "retries", count(_metric("gpu_allocation_retries_total")), unstacked("orange", width=2)
        ),
        Line("out-of-memory errors", count(errors), unstacked("red", width=2)),
        width=12,
    ).decimals(0)


def _other_signals() -> list[timeseries.Panel]:
    rate = f"rate({_metric('token_overflows_total')}[$__rate_interval])"
    group_rate = f"rate({q.metric('group_token_overflows_total', q.GROUP)}[$__rate_interval])"
    clip_ratio = q.metric("group_token_clip_ratio", q.GROUP)
    return [
        chart(
            "Owned objects",
            "Objects that it put, or that its tasks returned, on whichever node they lie.",
            "bytes",
            Line("{{location}}", f"sum by (location) ({_metric('object_store_bytes')})"),
            width=8,
            stacked=True,
            empty="None, or Ray does not say",
        ),
        chart(
            "Token overflows a minute",
            "Log lines which say that a prompt or a conversation did not fit the model's context.",
            "short",
            Line("selected", f"60 * sum({rate})"),
            Line("whole group", f"60 * sum({group_rate})", unstacked("text", dashed=True)),
            width=8,
            empty="No log of this group is being read",
        ),
        chart(
            "Clip ratio",
            "The share of a step's prompts and responses that verl cut at the length limit.",
            "percentunit",
            Line("{{sequence}}", f"max by (sequence) ({clip_ratio})"),
            width=8,
            empty="This group logs no verl step line",
        ),
    ]
