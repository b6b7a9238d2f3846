"""Alerts on things that happened: kills, crashes and token overflows."""

from ray_memory_exporter.rules.levels import largest_holders
from ray_memory_exporter.rules.messages import PERCENT, describe, place
from ray_memory_exporter.rules.promql import (
    GROUP,
    GROUP_AND_PROCESS,
    block,
    duration,
    lines,
    number,
    over,
    throughout,
)
from ray_memory_exporter.rules.rule import Alert, Group
from ray_memory_exporter.rules.thresholds import Thresholds


def group(t: Thresholds) -> Group:
    return Group("ray-memory-events", [*_deaths(t), *_tokens(t)])


def _recent(event: str, t: Thresholds) -> str:
    """The event's time, while it is recent. A counter would miss a series that is born above 0."""
    series = f'raymem_last_event_timestamp_seconds{{event="{event}"}}'
    return lines(
        f"max without (event) ({over('max', series, t.event_seconds)})",
        f"> 0 > time() - {number(t.event_seconds)}",
    )


def _deaths(t: Thresholds) -> list[Alert]:
    gap = t.scrape_gap_seconds
    # For as long as the alert fires, the holders are those from before the kill.
    where, holders = place(t.event_seconds), largest_holders(t.event_seconds + gap)
    job = '{role=~"actor|driver"}'
    return [
        Alert(
            "RayOomKill",
            "critical",
            _recent("ray_oom_kill", t),
            "Ray killed a worker because memory ran out.",
            describe(
                f"Ray killed a worker on {where} because memory ran out.",
                "The victim is often a bystander.",
                *holders,
            ),
        ),
        Alert(
            "RayKernelOomKill",
            "critical",
            _recent("kernel_oom_kill", t),
            "The kernel killed a process because memory ran out.",
            describe(
                f"The kernel killed a process on {where} because memory ran out.",
                "Ray reports this only as a worker that died.",
                *holders,
            ),
        ),
        Alert(
            "RayWorkerCrash",
            "warning",
            lines(
                block(
                    _recent("worker_crash", t),
                    f"> min without ({GROUP_AND_PROCESS})"
                    f" (raymem_process_start_timestamp_seconds{job})",
                ),
                "or "
                + block(
                    _recent("worker_crash", t),
                    f'and ignoring ({GROUP}) raymem_group_processes{{role="task"}} > 0',
                    f"unless ignoring ({GROUP})"
                    f" {over('max', f'raymem_group_processes{job}', t.event_seconds + gap)} > 0",
                ),
            ),
            "A Ray worker died unexpectedly while its job was running.",
            describe(
                f"A Ray worker on {where} died unexpectedly, and the job went on.",
                "Run `ray-memory-exporter explain` on the job's log to learn why.",
            ),
            "Good runs often end with a worker's death. So an actor or driver from before the "
            "crash must outlive it or, on a node that runs only tasks, a task worker.",
            wait=t.shutdown_seconds,
            keep=gap,
        ),
        Alert(
            "RayletGone",
            "critical",
            "raymem_raylet_up == 0",
            "A raylet vanished without a clean stop.",
            describe(
                """The raylet of node {{ printf "%.8s" $labels.node_id }}...""",
                f"on {where} vanished without a clean stop, and its workers with it.",
            ),
            "After a clean stop the series is absent, and in a scale-down the target goes too.",
            wait=t.shutdown_seconds,
            keep=gap,
        ),
    ]


def _tokens(t: Thresholds) -> list[Alert]:
    where, window = place(t.scrape_gap_seconds), t.token_window_seconds
    overflows = f"raymem_group_token_overflows_total[{duration(window)}]"
    ended = 'raymem_group_processes{role!="other"} == 0'  # an extra log file has no processes
    return [
        Alert(
            "RayTokenOverflowRateHigh",
            "warning",
            lines(
                f"60 * rate({overflows}) >= {number(t.token_overflows_per_minute)}",
                f"and increase({overflows}) >= 3",
                f"unless {ended}",
            ),
            "Sequences keep overflowing the model's context.",
            describe(
                f"{{{{ $labels.group }}}} on {where} logs",
                '{{ printf "%.1f" $value }} token overflows a minute.',
                "Each one ends a trajectory or fails a request; none uses up memory.",
            ),
            "The second line keeps one overflow from counting as a rate, whatever the thresholds.",
            dashboard="actor",
            wait=window / 3,
            keep=t.resolve_seconds,
        ),
        Alert(
            "RayTokenClipRatioHigh",
            "info",
            lines(
                throughout("min", "raymem_group_token_clip_ratio", window, t.scrape_gap_seconds)
                + f" >= {number(t.token_clip_ratio)}",
                f"unless ignoring (sequence) {ended}",
            ),
            "Many sequences are cut at the length limit.",
            describe(
                f"{{{{ $labels.group }}}} on {where} cuts at least {PERCENT} of its",
                "{{ $labels.sequence }}s at the length limit, step after step.",
            ),
            dashboard="actor",
            keep=t.resolve_seconds,
        ),
    ]
