"""What to request next time, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ray_memory_exporter.deaths.death import Death
from ray_memory_exporter.model.events import KILLS
from ray_memory_exporter.run.problems import line_of_code
from ray_memory_exporter.run.report import NodeReport, Report, Request
from ray_memory_exporter.support.text import duration, listed, rate, size

_SPARE = 0.15  # for the kernel's share, and for the difference between two runs
_WATCHER_BYTES = 64 << 20
_KILL_RATIO = 0.95
_NOTABLY = 1.02  # above the peak that was seen, for a foreseen one to take its place
_RISING, _AS_EXPECTED = 1.1, 1.25  # times its first call; times what its earlier calls foretold
_LEAST_FURTHER_CALLS = 3
_NOTABLY_OUTSIDE = 0.25  # of the job's peak
_WARM_UP_SECONDS = 600.0  # Ray's own processes grow a little at first, in every job.


@dataclass
class CutShort:
    """A call that was killed at its peak. Sizes are of all its processes on the node."""

    name: str
    rise: int  # that it had reached
    earlier: list[int]  # the rises of the calls that ended, oldest first

    @staticmethod
    def of(death: Death) -> "CutShort | None":
        if not (death.memory and death.memory.shape == "peak" and (peak := death.memory.peak)):
            return None
        first, together = peak.processes[0], peak.rise / peak.own_rise
        name = peak.method if first.role == "task" else f"{first.group}.{peak.method}"
        return CutShort(name, round(peak.rise), [round(each * together) for each in peak.earlier])

    @property
    def step(self) -> int:
        """By how much more each call had risen, or 0 if they were about alike."""
        rises = self.earlier
        is_rising = len(rises) > 1 and rises[-1] > _RISING * rises[0]
        return (rises[-1] - rises[0]) // (len(rises) - 1) if is_rising else 0

    @property
    def full_rise(self) -> int | None:
        """What it would have reached. None if it was already beyond all that came before."""
        expected = max(
            [*self.earlier, *(each + self.step for each in self.earlier[-1:])], default=0
        )
        return max(expected, self.rise) if self.rise <= _AS_EXPECTED * expected else None


def by_kind_of_node(
    requests: Sequence[tuple[NodeReport, Request | None]], several: bool
) -> list[Request]:
    """Returns the largest request of each kind of node, since Ray may swap their work."""
    kinds: dict[str, list[tuple[str, Request]]] = {}
    for node, request in requests:
        if request:
            kinds.setdefault(_kind(node) * several, []).append((node.node_id, request))
    largest = [
        replace(max((r for _, r in own), key=_bytes), kind=kind, nodes=len(dict(own)))
        for kind, own in kinds.items()
    ]
    return sorted(largest, key=_bytes, reverse=True)


def _bytes(request: Request) -> int:
    return request.memory_bytes


def _kind(node: NodeReport) -> str:
    """Returns a name like `worker node (8 GPUs, now 512 GiB)`. Rounding makes like nodes equal."""
    has = [f"{node.gpus} GPU{'s' * (node.gpus > 1)}"] * bool(node.gpus)
    has += [f"now {size(node.limit_bytes)}"] if node.limit_bytes else []
    return f"{'head' if node.is_head else 'worker'} node" + f" ({', '.join(has)})" * bool(has)


def what_to_request(
    report: Report, cut_short: CutShort | None = None, has_run_out: bool = False
) -> Request | None:
    """Returns the size of one node, or None where its report says nothing of what the job needs.

    `has_run_out` is for a death of memory that is in none of its events, as when the node vanished.
    """
    was_killed = has_run_out or any(kill in report.events for kill in KILLS)
    failed_early = report.exit_status and report.is_too_short and not was_killed
    if not report.peak_bytes or failed_early or report.workers_unseen:
        return None
    buffers = [each for each in report.groups if each.is_buffer]
    unfilled = sum(max(0, (each.buffer_bytes or 0) - each.peak_bytes) for each in buffers)
    peak, what = _peak(report)
    rising = None if was_killed else report.rising
    to_rise = min(round(rising.any_growth * report.work_seconds), peak) if rising else 0
    full_rise = cut_short and cut_short.full_rise
    if cut_short and full_rise:
        peak = report.peak_bytes + full_rise - cut_short.rise
        what = f"the {size(peak)} that the killed call of {cut_short.name} would have reached"
        further_calls = max(_LEAST_FURTHER_CALLS, len(cut_short.earlier))
        to_rise = cut_short.step * further_calls
    node = next(iter(report.nodes), NodeReport("", "", 0))
    # What filled a container beside the job will do so again. A whole machine may be shared.
    outside = (node.used_peak_bytes or 0) - report.peak_bytes - node.ray_bytes
    outside *= was_killed and outside > _NOTABLY_OUTSIDE * report.peak_bytes
    parts = {
        "more for full buffers": unfilled,
        "more for peaks that rise": to_rise,
        "for Ray and its object store": node.ray_bytes,
        "that was held outside the job's processes": outside * node.is_container,
    }
    more = [f"{size(count)} {why}" for why, count in parts.items() if count]
    needed = ((peak + sum(parts.values())) * (1 + _SPARE) + _WATCHER_BYTES) / _KILL_RATIO
    reasons = [
        f"{listed([what, *more], 5)}, plus {_SPARE:.0%} to spare and {size(_WATCHER_BYTES)} for"
        f" this watcher, stays below Ray's kill at {_KILL_RATIO:.0%}."
    ]
    if cut_short and full_rise and to_rise:
        reasons.append(
            f"Each call of {cut_short.name} takes {size(cut_short.step)} more than the last, so"
            f" this size lasts for {further_calls} more of them. Bound what it takes."
        )
    elif was_killed and not full_rise:
        needed *= 2
        stopped = f"the job was cut short at {size(report.peak_bytes)}"
        if report.exit_status == 0:
            stopped = f"kills held the job to {size(report.peak_bytes)}"
        if cut_short:
            stopped = f"a kill stopped {cut_short.name} at a rise of {size(cut_short.rise)}"
        reasons = [f"{stopped}, so its true need is not known. As a guess, the size is doubled."]
    if outside and not node.is_container:
        reasons.append(
            f"{size(outside)} of the machine was held outside the job's processes, by other"
            " programs or by files in /dev/shm. Add what of that belongs to the job."
        )
    said = {notice.kind for notice in report.notices}
    if "guard_restart" in said and "RayMemoryGuardGaveUp" not in said:
        reasons.append("The guard's restarts held the peak down, so keep the guard on.")
    roles = {group.role for group in report.groups}
    if (
        "driver" in roles
        and not node.ray_bytes
        and not any(group.group == "raylet" for group in report.groups)
    ):
        reasons.append("The cluster that it joined, with its object store, comes on top of that.")
    reasons += [
        f"{each.group} was still filling its buffer: add the rest of it, or give its size with"
        " --buffer CLASS=SIZE."
        for each in buffers
        if each.growth_bytes_per_second and not each.buffer_bytes
    ]
    is_warm = report.work_seconds > _WARM_UP_SECONDS
    leaking = [each for each in report.leaking if is_warm or each.role != "system"]
    growth = sum(each.growth_bytes_per_second for each in leaking)
    fastest = max(leaking, key=lambda each: each.growth_bytes_per_second, default=None)
    if fastest and not report.is_too_short:
        reasons.append(
            f"{fastest.group} was still growing, so any size will run out: add"
            f" {size(growth * 3600)} for each further hour, or {_remedy(report, fastest.group)}."
        )
    elif fastest:
        reasons.append(
            f"{fastest.group} was still growing {rate(growth)}, so a longer run may need more."
        )
    if (rising := report.rising) and not full_rise:
        room = f", and this size allows for {duration(to_rise / rising.any_growth)} more of that"
        reasons.append(
            f"The peaks of {report.what_grew(rising)} were still rising"
            f"{room if to_rise else ''}: add {size(rising.any_growth * 3600)} for each further"
            " hour, or bound what they take."
        )
    if report.spill_peak_bytes:
        reasons.append(
            f"The object store overflowed: leave {size(2 * report.spill_peak_bytes)} of disk, twice"
            f" what was spilled, or add {size(report.spill_peak_bytes)} to both"
            " object_store_memory and this request."
        )
    step = 1 << 30 if needed > 8 << 30 else 256 << 20
    return Request(math.ceil(needed / step) * step, reasons)


def _remedy(report: Report, group: str) -> str:
    captures = (each for each in report.notices if (each.kind, each.group) == ("capture", group))
    if lines := [line for each in captures if (line := line_of_code(each.text, *each.details))]:
        return f"mend the leak at {lines[-1]}"
    if report.is_on_a_cluster:  # `why` cannot reach it from here, but a warning brings a capture.
        return "run it with a --memory-limit that it will reach, and its line is shown"
    return "find the line with `ray-memory-exporter why` while it runs"


def _peak(report: Report) -> tuple[int, str]:
    """Returns the peak to size by, and its name. A rare phase can reach more than was ever seen."""
    worst = max(report.methods, key=lambda each: each.next_peak_bytes or 0, default=None)
    if worst and (peak := worst.next_peak_bytes or 0) > _NOTABLY * report.peak_bytes:
        return peak, f"the {size(peak)} that one more call of {worst.name} would reach"
    return report.peak_bytes, f"the peak of {size(report.peak_bytes)}"
