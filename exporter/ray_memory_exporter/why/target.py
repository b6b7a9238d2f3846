"""Which process to look into."""

import difflib
import time
from collections.abc import Callable, Mapping, Sequence

from ray_memory_exporter.attribution.lookup import find
from ray_memory_exporter.attribution.owners import ADOPTING_ROLES
from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.why.gain import gain_of
from ray_memory_exporter.why.recording import Samples

_GLANCE_SECONDS, _GLANCE_INTERVAL = 5.0, 0.05
_MOST_NAMED = 8


def typical(members: Sequence[Identity], rates: Mapping[Identity, float]) -> Identity:
    """The one in the middle of those that grow, or of all if none does."""
    fastest = max(rates.get(member, 0) for member in members)
    growing = [member for member in members if rates.get(member, 0) >= fastest / 10]
    return sorted(growing, key=lambda member: rates.get(member, 0))[len(growing) // 2]


def meant_by(text: str, snapshot: Snapshot) -> list[Identity]:
    """Returns the processes of one group that `text` names in full. Case counts only in a tie."""
    everyone = snapshot.memory_by_process
    found = [each for each in everyone if each.labels.group == text]
    found = found or [each for each in everyone if each.labels.group.lower() == text.lower()]
    usages = () if found else [*snapshot.processes, *snapshot.without_series()]
    found = found or [each.identity for each in find(text, usages).whole]
    if len({each.labels.group for each in found}) > 1:
        one_each = {each.labels.group: each for each in found}.values()
        names = ", ".join(
            f"{each.key[0]} ({each.labels.group})" for each in [*one_each][:_MOST_NAMED]
        )
        raise UserError(
            f"{text!r:.80} fits several groups; give a group or a pid, such as: {names}"
        )
    return found


def not_found(text: str, to_suggest: Sequence[Identity]) -> UserError:
    known = sorted({each.labels.group for each in to_suggest})
    hint = "No Ray job is running here."
    if close := difflib.get_close_matches(text, known, 1):
        hint = f"Did you mean {close[0]}?"
    elif known:
        hint = f"There are: {', '.join(known[:_MOST_NAMED])}."
    if text.isidentifier():
        return UserError(f"no process on this node is in the group {text!r:.80}. {hint}")
    return UserError(
        f"{text!r:.80} is no process on this node: it may have ended, or be on another. {hint}"
    )


def of_jobs(processes: Sequence[Identity]) -> list[Identity]:
    return [each for each in processes if each.labels.role in ADOPTING_ROLES]


def glance_at_growth(
    processes: Sequence[Identity], sweep: Callable[[], Snapshot]
) -> dict[Identity, float]:
    """Returns bytes a second, for when no forecast has been watching them."""
    began = time.monotonic()
    series: dict[Identity, Samples] = {each: [] for each in processes}
    while (now := time.monotonic() - began) < _GLANCE_SECONDS:
        sizes = {who.key: held for who, held in sweep().memory_by_process.items()}
        for each, points in series.items():
            points.append((now, sizes.get(each.key, 0)))
        time.sleep(_GLANCE_INTERVAL)
    gains = {each: gain_of(points) for each, points in series.items()}
    # A rise that is not steady may be a temporary, so it counts for less.
    return {
        each: found.amount / _GLANCE_SECONDS / (1 if found.is_steady else 100)
        for each, found in gains.items()
    }
