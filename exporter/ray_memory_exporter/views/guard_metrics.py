"""What the guard has done -> Prometheus. Without a guard there are none of these."""

from typing import TYPE_CHECKING

from ray_memory_exporter.views.metric_family import Family

if TYPE_CHECKING:
    from ray_memory_exporter.guard.reporter import GuardCounts

_CLASS = ("scope", "group")

# The guard's thread may add to the counts meanwhile, hence the copies.
GUARD_FAMILIES: "tuple[Family[GuardCounts], ...]" = (
    Family("raymem_guard_actions_total", None, (*_CLASS, "action"),
           "The guard's acts: relieve, hook, restart, or dry_run for one that it only announced.",
           lambda counts: dict(counts.actions).items()),
    Family("raymem_guard_refusals_total", None, (*_CLASS, "reason"),
           "Times that the guard declined to restart an actor.",
           lambda counts: dict(counts.refusals).items()),
    Family("raymem_guard_last_restart_timestamp_seconds", None, _CLASS,
           "When the guard last restarted an actor of a class. Absent until the first.",
           lambda counts: dict(counts.last_restart).items()),
    Family("raymem_guard_gave_up", None, _CLASS,
           "1 for a class that the guard no longer restarts, and otherwise absent.",
           lambda counts: {(g.scope, g.group): 1 for g in set(counts.given_up)}.items()),
)  # fmt: skip


def render(counts: "GuardCounts") -> str:
    return "".join(f"{line}\n" for family in GUARD_FAMILIES for line in family.lines(counts))
