"""Series that put names into the alerts' messages, so that the rules need no logic for that.

Figures are values and never labels, so a series changes only when a name does.
"""

from collections.abc import Iterator

from ray_memory_exporter.history.levels import levels
from ray_memory_exporter.model.snapshot import GpuError, Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.levels import largest_holders
from ray_memory_exporter.views.metric_family import Family, Row


def _places(snapshot: Snapshot) -> Iterator[Row]:
    yield ("", snapshot.hostname), 1
    for scope in (*snapshot.scopes, *snapshot.ended_scopes):
        yield (scope.name, wording.place(scope.name, snapshot)), 1


def _largest(snapshot: Snapshot) -> Iterator[Row]:
    for level in levels(snapshot):
        kind, (first, *_) = level.resource
        scope, gpu = ("", first) if kind == "gpu" else (first, "")
        for largest in largest_holders(level, snapshot):
            yield (kind, scope, gpu, largest.kind, largest.name), largest.size


def _gpu_errors(snapshot: Snapshot) -> Iterator[tuple[tuple[str, str], GpuError]]:
    for count in snapshot.event_counts:
        for was_caught, error in count.gpu_errors.items():
            yield (count.scope, "unknown" if was_caught is None else str(was_caught).lower()), error


def _requests(snapshot: Snapshot) -> Iterator[Row]:
    for labels, (_, failed) in _gpu_errors(snapshot):
        if failed:
            yield (*labels, failed.gpu.gpu, *wording.caller_and_reason(failed)), failed.request


ALERT_FAMILIES: tuple[Family[Snapshot], ...] = (
    Family("raymem_place_info", None, ("scope", "place"),
           "Always 1. What messages call a scope or, with no scope, the machine.",
           _places),
    Family("raymem_largest_holder_bytes", None,
           ("resource", "scope", "gpu", "holder_kind", "holder"),
           "What the largest holder has of a scope's memory, a GPU or an object store.",
           _largest),
    Family("raymem_last_gpu_error_timestamp_seconds", None, ("scope", "caught"),
           "When a GPU allocation last failed, by whether the job caught the error.",
           lambda s: ((labels, error.time) for labels, error in _gpu_errors(s))),
    Family("raymem_last_gpu_error_request_bytes", None,
           ("scope", "caught", "gpu", "caller", "hint"),
           "Size of the last GPU allocation that failed. Needs the agent.",
           _requests),
)  # fmt: skip

THRESHOLDS_FAMILY: Family[tuple[str, str]] = Family(
    "raymem_thresholds_info",
    None,
    ("alerts", "forecast"),
    "Always 1. The thresholds that the config file changes, by section.",
    lambda changed: [(changed, 1)],
)
