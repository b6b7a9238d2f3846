"""What to request next time, and why."""

import math

from ray_memory_exporter.model.events import KILLS
from ray_memory_exporter.notices.wording import rate
from ray_memory_exporter.run.report import Report, Request
from ray_memory_exporter.support.text import duration, size

_SPARE = 0.15  # for the kernel's share, and for the difference between two runs
_WATCHER_BYTES = 64 << 20
_KILL_RATIO = 0.95
_NOTABLY = 1.02  # above the peak that was seen, for a foreseen one to take its place
_WARM_UP_SECONDS = 600.0  # Ray's own processes grow a little at first, in every job.


def what_to_request(report: Report) -> Request | None:
    """Returns None where the run says nothing of what the job needs."""
    was_killed = any(kill in report.events for kill in KILLS)
    failed_early = report.exit_status and report.is_too_short and not was_killed
    if not report.peak_bytes or failed_early or report.workers_unseen:
        return None
    buffers = [each for each in report.groups if each.is_buffer]
    unfilled = sum(max(0, (each.buffer_bytes or 0) - each.peak_bytes) for each in buffers)
    peak, what = _peak(report)
    rising = None if was_killed else report.rising
    to_rise = min(round(rising.any_growth * report.work_seconds), peak) if rising else 0
    what += f" and {size(unfilled)} more for full buffers" if unfilled else ""
    what += f" and {size(to_rise)} more for peaks that rise" if to_rise else ""
    needed = ((peak + unfilled + to_rise) * (1 + _SPARE) + _WATCHER_BYTES) / _KILL_RATIO
    reasons = [
        f"{what}, plus {_SPARE:.0%} to spare and {size(_WATCHER_BYTES)} for this watcher, stays"
        f" below Ray's kill at {_KILL_RATIO:.0%}."
    ]
    if was_killed:
        needed *= 2
        reasons = [
            f"a kill stopped its growth at {size(report.peak_bytes)}, so its true need is not"
            " known. This is a guess: twice the room."
        ]
    said = {notice.kind for notice in report.notices}
    if "guard_restart" in said and "RayMemoryGuardGaveUp" not in said:
        reasons.append("The guard's restarts held the peak down, so keep the guard on.")
    roles = {group.role for group in report.groups}
    if "driver" in roles and not any(group.group == "raylet" for group in report.groups):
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
            f"No size lasts for ever, since {fastest.group} was still growing: add"
            f" {size(growth * 3600)} for each further hour, or find the line with"
            " `ray-memory-exporter why` while it runs."
        )
    elif fastest:
        reasons.append(
            f"{fastest.group} was still growing {rate(growth)}, so a longer run may need more."
        )
    if rising := report.rising:
        method = report.rising_method(rising.group)
        room = f", and this size allows for {duration(to_rise / rising.any_growth)} more of that"
        reasons.append(
            f"The peaks of {method.name if method else rising.group} were still rising"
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


def _peak(report: Report) -> tuple[int, str]:
    """Returns the peak to size by, and its name. A rare phase can reach more than was ever seen."""
    worst = max(report.methods, key=lambda each: each.next_peak_bytes or 0, default=None)
    if worst and (peak := worst.next_peak_bytes or 0) > _NOTABLY * report.peak_bytes:
        return peak, f"the {size(peak)} that one more call of {worst.name} would reach"
    return report.peak_bytes, f"the peak of {size(report.peak_bytes)}"
