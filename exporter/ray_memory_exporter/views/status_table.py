"""The status report as text for a terminal, largest first."""

import shlex
from collections.abc import Iterator, Sequence

from ray_memory_exporter.text import duration, size
from ray_memory_exporter.views.status_json import Json

_NAME_WIDTH = 32
_SMALLEST_ROW = 1 << 20


def render(report: Json, max_rows: int = 25) -> str:
    sections = [[f"Node {report['hostname']}"]]
    sections += [list(_scope(scope, report, max_rows)) for scope in report["scopes"]]
    sections += [list(_resources(report)), list(_incidents(report)), list(_blind_spots(report))]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.0f}%" if whole else "?"


def _scope(scope: Json, report: Json, max_rows: int) -> Iterator[str]:
    used, limit, threshold = (
        scope["used_bytes"],
        scope["limit_bytes"],
        scope["kill_threshold_bytes"],
    )
    pod = f" (pod {scope['ray_namespace']}/{scope['ray_pod']})" if scope["ray_pod"] else ""
    room = f"{size(threshold - used)} below" if used < threshold else "OVER"
    yield (
        f"Memory of {scope['scope']}{pod}: {size(used)} of {size(limit)} "
        f"({_percent(used, limit)}), {room} the kill threshold of {size(threshold)}"
    )
    holders = sorted(_holders(scope["scope"], report), key=lambda row: -row["memory_bytes"])
    shown = [row for rank, row in enumerate(holders) if rank < max_rows or row["gpu_memory"]]
    sessions = sorted({row["ray_session"] for row in holders} - {""})
    rows = [_cells(row, sessions) for row in shown]
    yield from _columns(rows, left=("ROLE", "GROUP", "ACTOR", "CLUSTER"))
    if len(shown) < len(holders):
        rest = sum(row["memory_bytes"] for row in holders) - sum(r["memory_bytes"] for r in shown)
        yield f"  and {len(holders) - len(shown)} more, holding {size(rest)}; --json lists them"
    for number, session in enumerate(sessions if len(sessions) > 1 else (), 1):
        yield f"  cluster {number} is {session}"


def _group_key(row: Json) -> tuple[str, ...]:
    return row["scope"], row["ray_session"], row["role"], row["group"]


def _holders(scope: str, report: Json) -> Iterator[Json]:
    """Each process that has a series, and what is left of each group, so that the rows add up."""
    listed: dict[tuple[str, ...], list[Json]] = {}
    for process in report["processes"]:
        if process["scope"] == scope:
            listed.setdefault(_group_key(process), []).append(process)
            yield process
    for group in report["groups"]:
        members = listed.get(_group_key(group), [])
        memory = (group["memory_bytes"] or 0) - sum(each["memory_bytes"] for each in members)
        rest = {"memory_bytes": memory, "processes": group["processes"] - len(members)}
        if group["scope"] != scope:
            continue
        if members:
            rest |= {"gpu_memory": [], "token_overflows": None, "growth_bytes_per_second": None}
        if memory >= _SMALLEST_ROW or (
            not members and (group["gpu_memory"] or group["token_overflows"])
        ):
            yield group | rest


def _cells(row: Json, sessions: Sequence[str]) -> dict[str, str]:
    growth = (row["growth_bytes_per_second"] or 0) * 60
    objects = row.get("owned_object_bytes", {})
    count = row.get("processes", 0)  # of a group's row
    in_session = len(sessions) > 1 and row["ray_session"]
    return {
        "MEMORY": size(row["memory_bytes"]),
        "GROWTH/MIN": f"{'+' if growth > 0 else ''}{size(growth)}"
        if abs(growth) >= 1 << 20
        else "",
        "GPU": size(sum(each["bytes"] for each in row["gpu_memory"])) if row["gpu_memory"] else "",
        "OBJECTS": size(sum(objects.values())) if any(objects.values()) else "",
        "OVERFLOWS": str(row["token_overflows"] or ""),
        "PID (COUNT)": str(row.get("pid", f"({count})" if count else "")),
        "ROLE": row["role"],
        "GROUP": _cut(row["group"]),
        "ACTOR": _cut(f"{row.get('actor_id', '')[:8]} {row.get('actor_name', '')}".strip()),
        "CLUSTER": str(sessions.index(row["ray_session"]) + 1) if in_session else "",
    }


def _cut(name: str) -> str:
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."


def _columns(rows: Sequence[dict[str, str]], left: Sequence[str]) -> Iterator[str]:
    """Empty columns are left out."""
    heads = [head for head in (rows[0] if rows else ()) if any(row[head] for row in rows)]
    table = [{head: head for head in heads}, *rows] if rows else []
    widths = {head: max(len(row[head]) for row in table) for head in heads}
    for row in table:
        cells = (row[h].ljust(widths[h]) if h in left else row[h].rjust(widths[h]) for h in heads)
        yield f"  {'  '.join(cells)}".rstrip()


def _resources(report: Json) -> Iterator[str]:
    for gpu in report["gpus"]:
        used, capacity = gpu["used_bytes"], gpu["capacity_bytes"]
        share = _percent(used, capacity)
        yield f"GPU {gpu['gpu']} {gpu['model']}: {size(used)} of {size(capacity)} ({share})"
    for raylet in report["raylets"]:
        name = f"raylet {raylet['node_id'][:8]}"
        if not raylet["up"]:
            yield f"The {name} has VANISHED without a clean stop"
            continue
        used, capacity = raylet["object_store_used_bytes"], raylet["object_store_capacity_bytes"]
        figures = " of ".join("?" if each is None else size(each) for each in (used, capacity))
        spilled = raylet["spill_bytes"].values()
        yield f"Object store of {name}: {figures}" + (
            f", {size(sum(spilled))} spilled" if spilled else ""
        )
    for disk in report["disks"]:
        available, capacity = disk["available_bytes"], disk["capacity_bytes"]
        purposes = ", ".join(dict.fromkeys(path["purpose"] for path in disk["paths"]))
        yield (
            f"Disk {disk['device']} ({purposes}): {_percent(capacity - available, capacity)} full, "
            f"{size(available)} free; Ray stops spilling at {100 * disk['threshold_ratio']:g}%"
        )


def _incidents(report: Json) -> Iterator[str]:
    for latest in report["incidents"][:1]:
        age = duration(max(0, report["time"] - latest["time"]))
        yield f"Latest incident, {age} ago: {latest['verdict']}"
        if latest["file"]:
            yield f"  ray-memory-exporter explain {shlex.quote(latest['file'])}"


def _blind_spots(report: Json) -> Iterator[str]:
    spots = sorted(report["blind_spots"], key=lambda spot: not spot["failure"])
    lines = {spot["cause"]: spot for spot in reversed(spots)}.values()
    if lines:
        yield "Not seen:"
    for spot in reversed(lines):
        yield f"  {'!' if spot['failure'] else '-'} {spot['cause']} {spot['mend']}"
