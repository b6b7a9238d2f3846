"""The format of an incident file, as far as a reader relies on it. See docs/incidents.md."""

from typing import Any, NamedTuple

FORMAT = "ray-memory-exporter/incident"
VERSION = 1  # Raise it only for a change that an older reader would get wrong.
MAX_BYTES = 1 << 20


class _OrNull(NamedTuple):
    shape: Any


_SIZE = _OrNull(float)
_TREND = {
    "memory_bytes": _SIZE,
    "growth": _OrNull(
        {"bytes": float, "seconds": float, "bytes_per_second": float, "climbing": bool}
    ),
}
_GROUP = {"ray_session": str, "role": str, "group": str, **_TREND}
_PROCESS = {
    **_GROUP,
    "pid": int,
    "actor_id": str,
    "actor_name": str,
    "children_memory_bytes": _SIZE,
    "gpu_memory": [{"gpu": str, "bytes": float}],
}
_INCIDENT = {
    "event": str,
    "time": float,
    "last_time": float,
    "hostname": str,
    "event_counts": {str: int},
    "kernel_kill_counter": {"moved", "did_not_move", "unknown"},
    "victims": [{**_PROCESS, "event": str, "inferred": bool}],
    "omitted_victims": int,
    "vanished_raylets": [{"node_id": str}],
    "scope": {
        **dict.fromkeys(("scope", "ray_pod", "ray_namespace"), str),
        **dict.fromkeys(("peak_bytes", "limit_bytes", "kill_threshold_bytes"), _SIZE),
        **_TREND,
    },
    "processes": [_PROCESS],
    "groups": [{**_GROUP, "processes": int}],
    "gpus": [{"gpu": str, "used_bytes": float, "capacity_bytes": float}],
    "disks": [
        {
            **dict.fromkeys(("device", "path"), str),
            **dict.fromkeys(("available_bytes", "capacity_bytes", "threshold_ratio"), float),
            "spill_bytes": _SIZE,
        }
    ],
    "earlier_events": [{"event": str, "count": int}],
    "blind_spots": [{"collector": str, "reason": str}],
}


def is_number(value: object) -> bool:
    """Not NaN, nor too large to reckon with."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e20


def first_fault(value: Any, shape: Any = _INCIDENT, place: str = "") -> str | None:
    """The place of the first field that is missing or of the wrong kind. Others are ignored."""
    if isinstance(shape, _OrNull):
        return None if value is None else first_fault(value, shape.shape, place)
    if isinstance(shape, set):
        return None if isinstance(value, str) and value in shape else place
    if isinstance(shape, type):
        is_kind = shape is float or isinstance(value, shape)
        return None if is_kind and (shape not in (int, float) or is_number(value)) else place
    if not isinstance(value, type(shape)):
        return place
    if isinstance(shape, list):
        parts = [(item, shape[0], f"{place}[{index}]") for index, item in enumerate(value)]
    elif str in shape:
        parts = [(item, shape[str], place) for item in value.values()]
    else:
        parts = [(value.get(key, ...), shape[key], f"{place}.{key}".lstrip(".")) for key in shape]
    return next(filter(None, (first_fault(*part) for part in parts)), None)
