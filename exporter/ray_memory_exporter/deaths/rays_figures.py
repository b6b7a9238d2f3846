"""Reconciles what Ray's kill message says of a victim with what the sweeps saw."""

from dataclasses import replace

from ray_memory_exporter.deaths.death import method_in
from ray_memory_exporter.deaths.incident import (
    JUMP_SECONDS,
    CallState,
    MethodState,
    Victim,
    highest_before,
)
from ray_memory_exporter.deaths.last_readings import LastReadings
from ray_memory_exporter.model.readings import KilledWorker

_FILE_PAGES = 128 << 20  # of libraries and models, which one worker alone may have mapped


def with_rays_figures(victim: Victim, killed: KilledWorker, readings: LastReadings) -> Victim:
    """Returns the victim with the task and size in Ray's kill message.

    Ray measures a worker as it kills it, so its figure is newer than the last sweep's.
    """
    size, before = _own_memory(victim, killed.memory, readings), victim.memory_bytes or 0
    victim = replace(victim, task_name=killed.task)
    if size <= 1.1 * before:  # Ray rounds, and counts a little differently.
        return victim
    jump = size - (highest_before(victim.history, victim.time) or before)
    is_known = any(each.calls[-1].ended is None for each in victim.methods)
    if (method := method_in(killed.task)) and not is_known:  # a task too quick for any sweep
        added = size - before
        call = CallState(victim.time, None, before, added, added, added)
        growth = victim.growth if victim.growth and victim.growth.climbing else None
        victim.methods = [MethodState(method, [call], growth_before=growth)]
    return replace(victim, memory_bytes=size, jump_bytes=victim.jump_bytes + max(0, jump))


def _own_memory(victim: Victim, size: int, readings: LastReadings) -> int:
    """Returns Ray's figure for a victim, less the pages of the object store and of files.

    Ray counts those that only this worker has touched. So a jump that they could explain is
    believed only as far as the scope's peak, less the store and the others, leaves room for it.
    """
    history = victim.history or [(readings.last_sweep_time, 0)]
    recent = [(time, own) for time, own in history if time >= history[-1][0] - JUMP_SECONDS]
    held = readings.outside_the_store_at(time for time, _ in recent)
    others = [total - own for total, (_, own) in zip(held, recent, strict=True)]
    # Ray kills at the top of the others' small swings, which the last sweep may have missed.
    rest = min(max(others), others[-1] + _FILE_PAGES)
    peak, store, before = readings.peak() or 0, readings.store_size(), victim.memory_bytes or 0
    unexplained = size - store if size - store > before + _FILE_PAGES else 0
    return int(max(unexplained, min(size, max(before, peak - store - rest))))
