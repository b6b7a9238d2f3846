"""Alerts on things that happened: kills, crashes, token overflows, and the guard giving up."""

from ray_memory_exporter.rules.messages import PERCENT, THIS_HOLDER, largest_holders, place, words
from ray_memory_exporter.rules.promql import (
    CONTESTED,
    GROUP,
    PROCESS,
    RAYLET,
    SCOPE,
    beyond,
    block,
    duration,
    lines,
    number,
    of_role,
    over,
    throughout,
)
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import Thresholds

_BEFORE_KILL_SECONDS = 120  # Two scrapes, at the longest interval that the rules are made for.


def alerts(t: Thresholds) -> list[Alert]:
    return [*_deaths(t), _guard(t), *_tokens(t)]


def _recent(event: str, t: Thresholds) -> str:
    """The event's time, while it is recent. A counter would miss a series that is born above 0."""
    series = f'raymem_last_event_timestamp_seconds{{event="{event}"}}'
    return lines(
        f"max without (event) ({over('max', series, t.event_seconds)})",
        f"> 0 > time() - {number(t.event_seconds)}",
    )


def _deaths(t: Thresholds) -> list[Alert]:
    gap, where = t.scrape_gap_seconds, place(t.event_seconds)
    holders = largest_holders(before_kill=min(gap, _BEFORE_KILL_SECONDS))
    return [
        Alert(
            "RayOomKill",
            SCOPE,
            "Ray killed a worker for memory",
            _recent("ray_oom_kill", t),
            (
                f"Ray killed a worker on {where} because memory ran out.",
                "The victim is often a bystander.",
                *holders,
            ),
        ),
        Alert(
            "RayKernelOomKill",
            SCOPE,
            "The kernel killed a process for memory",
            _recent("kernel_oom_kill", t),
            (
                f"The kernel killed a process on {where} because memory ran out.",
                "Ray reports this only as a worker that died.",
                *holders,
            ),
        ),
        Alert(
            "RayWorkerCrash",
            SCOPE,
            "A worker died unexpectedly, and its job was still running"
            f" {words(t.shutdown_seconds)} later",
            _crash_that_the_job_outlived(t),
            (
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
            RAYLET,
            "A raylet vanished without a clean stop, and its node was still scraped"
            f" {words(t.shutdown_seconds)} later",
            "raymem_raylet_up == 0",
            (
                """The raylet of node {{ printf "%.8s" $labels.node_id }}...""",
                f"on {where} vanished without a clean stop, and its workers with it.",
            ),
            "After a clean stop the series is absent, and in a scale-down the target goes too.",
            wait=t.shutdown_seconds,
            keep=gap,
        ),
    ]


def _crash_that_the_job_outlived(t: Thresholds) -> str:
    crash, job, count = _recent("worker_crash", t), "actor|driver", "raymem_group_processes"
    window, in_scope = t.event_seconds + t.scrape_gap_seconds, beyond(GROUP, SCOPE)
    starts = of_role("raymem_process_start_timestamp_seconds", job)
    lately = (over("max", series, window) for series in of_role(count, job))
    outlived = block(
        crash,
        f"> ignoring ({', '.join(CONTESTED)}) group_left () min without {beyond(PROCESS, SCOPE)}",
        f"  ({' or '.join(starts)})",
    )
    only_tasks = block(
        crash,
        f"and ignoring {in_scope}",
        f"  ({' or '.join(of_role(count, 'task'))}) > 0",
        f"unless ignoring {in_scope}",
        f"  ({' or '.join(lately)}) > 0",
    )
    return f"{outlived} or {only_tasks}"


def _guard(t: Thresholds) -> Alert:
    return Alert(
        "RayMemoryGuardGaveUp",
        ("scope", "group"),
        "The guard no longer restarts a leaking class",
        f"{over('last', 'raymem_guard_gave_up', t.scrape_gap_seconds)} == 1",
        (
            f"The guard on {place(t.scrape_gap_seconds)} no longer restarts {THIS_HOLDER},",
            "so nothing stands between its leak and a kill. The exporter's log says why.",
        ),
        dashboard="actor",
    )


def _tokens(t: Thresholds) -> list[Alert]:
    gap, window = t.scrape_gap_seconds, t.token_window_seconds
    overflows = f"raymem_group_token_overflows_total[{duration(window)}]"
    # One or two overflows are no rate, whatever the thresholds.
    least = max(t.token_overflows_per_minute, 3 * 60 / window)
    clipped = f">= {number(t.token_clip_ratio)}"
    # An extra log file is a group with no processes.
    ended = 'raymem_group_processes{role!="other", exported_role!="other"} == 0'
    return [
        Alert(
            "RayTokenOverflowRateHigh",
            GROUP,
            f"A group's token overflows average {t.token_overflows_per_minute:g} a minute over"
            f" {words(window)}",
            lines(
                f"60 * rate({overflows}) >= {number(least)}",
                f"unless {ended}",
            ),
            (
                f"{THIS_HOLDER} on {place(gap)}",
                'logs {{ printf "%.1f" $value }} token overflows a minute.',
                "Each one ends a trajectory or fails a request; none uses up memory.",
            ),
            dashboard="actor",
            wait=window / 3,
            keep=t.resolve_seconds,
        ),
        Alert(
            "RayTokenClipRatioHigh",
            (*GROUP, "sequence"),
            f"{100 * t.token_clip_ratio:g}% of a group's prompts or responses are cut short for"
            f" {words(window)}",
            lines(
                throughout("min", "raymem_group_token_clip_ratio", window, gap, clipped),
                f"unless ignoring (sequence) {ended}",
            ),
            (
                f"{THIS_HOLDER} on {place(gap)}",
                f"cuts at least {PERCENT} of its",
                "{{ $labels.sequence }}s at the length limit, step after step.",
            ),
            dashboard="actor",
            keep=t.resolve_seconds,
        ),
    ]
