"""One node's status report for a terminal, largest first."""

import heapq
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from ray_memory_exporter.model.readings import OUTPUT
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.kinds import ALERTS
from ray_memory_exporter.support.text import duration, size
from ray_memory_exporter.views.status_summary import Json, with_summary
from ray_memory_exporter.views.terminal import STYLES, fitted_table, line, percent, sparkline

_SMALLEST_ROW = 1 << 20
_RECENT_SECONDS = 3600.0
_MOST_METHODS, _MOST_LEADERS = 8, 3
_THE_REST = "`ray-memory-exporter status --json` lists them"


def node_view(report: Json, console: Console, max_rows: int = 25) -> Iterator[RenderableType]:
    report = with_summary(report)
    sections: list[Sequence[RenderableType]] = [
        list(_banner(report)),
        list(_nodes(report, console, max_rows)),
        *(list(_scope(scope, report, console, max_rows)) for scope in report["scopes"]),
        list(_methods(report, console)),
        [*_resources(report), *_overflows(report)],
        list(_incidents(report)),
        list(_blind_spots(report)),
    ]
    for section in filter(None, sections):
        yield from (Text(), *section)


def _trend(resource: Json, report: Json) -> str:
    """What follows a resource's figures: its growth, and the time left if a warning stands."""
    end = resource["exhaustion"]
    is_of_a_phase = any(alert.get("method") for alert in resource["alerts"])
    rate = (resource if is_of_a_phase else end or resource)["growth_bytes_per_second"]
    words = f"; grows {wording.rate(rate)}" if rate else ""
    if end:
        low, high = (duration(max(0, end[key] - report["time"])) for key in ("earliest", "latest"))
        words += f"; {end['time_left']} left ({low} to {high})"
    return words


def _resource_line(figures: str, resource: Json, report: Json) -> Text:
    return line(figures + _trend(resource, report), STYLES.get(resource["severity"], ""))


def banner_text(entry: Json, report: Json) -> str:
    """Returns a line of the banner, without its details."""
    if entry["time"] is None:
        return str(entry["title"])
    when = f"{entry['title']} {duration(max(0, report['time'] - entry['time']))} ago"
    if entry["verdict"]:
        return f"{when}. {entry['verdict']}"
    return f"{when}: {entry['text']}" if entry["text"] else when


def _banner(report: Json) -> Iterator[Text]:
    """Yields the banner and the latest capture. Blind spots have a section of their own."""
    for entry in report["banner"]:
        if entry["kind"] != "RayMemoryExporterBlind":
            alert = f"{entry['kind']}: " if entry["kind"] in ALERTS else ""
            yield line(alert + banner_text(entry, report), STYLES.get(entry["severity"], ""))
            yield from (line(f"  {detail}") for detail in entry["details"])
    for notice in [each for each in report["recent_notices"] if each["kind"] == "capture"][:1]:
        if (age := max(0, report["time"] - notice["time"])) < _RECENT_SECONDS:
            yield line(f"{notice['summary']}, {duration(age)} ago: {notice['text']}")
            yield from (line(f"  {detail}") for detail in notice["details"])


def _nodes(report: Json, console: Console, max_rows: int) -> Iterator[RenderableType]:
    """Yields the nodes of the job that this `run` has on a cluster."""
    if not (cluster := report.get("cluster")):
        return
    if not (nodes := cluster["nodes"]):
        yield line(no_node_yet(cluster))
        return
    yield line(f"{cluster['program']} runs on {len(nodes)} node{'s' * (len(nodes) > 1)}:")
    rows = []
    for node in nodes[:max_rows]:
        largest, age = node["largest"], node["age_seconds"]
        words = {"NODE": node["name"], **node_cells(node)} | {
            "LARGEST": f"{largest['group']} {size(largest['memory_bytes'])}" if largest else "",
            "SEEN": "" if age is None else f"{duration(age)} ago",
            "NOTE": f"{node['state']}: {node['note']}" if node["state"] != "watched" else "",
        }
        rows.append({head: line(w, STYLES.get(node["severity"], "")) for head, w in words.items()})
    names, optional = ("NODE", "GROWER", "LARGEST"), ("OF", "SEEN", "LARGEST")
    table = fitted_table(rows, console.width - 2, names, optional, rest="NOTE")
    yield Padding(table, (0, 0, 0, 2), expand=False)
    if len(nodes) > max_rows:
        yield line(f"  and {len(nodes) - max_rows} more; {_THE_REST}")


def no_node_yet(cluster: Json) -> str:
    return f"No node has reported on {cluster['program']} yet."


def node_cells(node: Json) -> dict[str, str]:
    """Returns the figures of one of a cluster's nodes, under the headings of `top`."""
    used, limit, left, grower = (
        node[key] for key in ("used_bytes", "limit_bytes", "seconds_left", "grower")
    )
    return {
        "MEM": percent(used, limit) if used and limit else "",
        "OF": size(limit) if limit else "",
        "LEFT": "" if left is None else duration(left),
        "PER MIN": f"+{size(60 * grower['growth_bytes_per_second'])}" if grower else "",
        "GROWER": grower["group"] if grower else "",
    }


def _scope(scope: Json, report: Json, console: Console, max_rows: int) -> Iterator[RenderableType]:
    used, limit, threshold = (scope[f"{key}_bytes"] for key in ("used", "limit", "kill_threshold"))
    pod = f" (pod {scope['ray_namespace']}/{scope['ray_pod']})" if scope["ray_pod"] else ""
    room = f"{size(threshold - used)} below" if used < threshold else "OVER"
    figures = (
        f"Memory of {scope['scope']}{pod}: {size(used)} of {size(limit)} "
        f"({percent(used, limit)}), {room} the kill threshold of {size(threshold)}"
    )
    yield _resource_line(figures, scope, report)
    yield from _worst_phase(scope)
    holders = sorted(_holders(scope["scope"], report), key=lambda row: -row["memory_bytes"])
    leaders = [row for amount in _AMOUNTS for row in _leading(holders, amount)]
    shown = [
        row
        for rank, row in enumerate(holders)
        if rank < max_rows or row["gpu_memory"] or row in leaders
    ]
    sessions = sorted({row["ray_session"] for row in holders} - {""})
    if rows := [_cells(row, report, sessions, console) for row in shown]:
        optional = "ROLE", "10 MIN", "OBJECTS", "ACTOR", "OVERFLOWS", "TENSORS"
        table = fitted_table(
            rows, console.width - 2, ("GROUP", "ACTOR"), optional, ("ROLE", "10 MIN")
        )
        yield Padding(table, (0, 0, 0, 2), expand=False)
    if len(shown) < len(holders):
        ids = set(map(id, shown))
        rest = sum(row["memory_bytes"] for row in holders if id(row) not in ids)
        more = sum(row.get("processes", 1) or 1 for row in holders if id(row) not in ids)
        yield line(f"  and {more} more, holding {size(rest)}; {_THE_REST}")
    for number, session in enumerate(sessions if len(sessions) > 1 else (), 1):
        yield line(f"  cluster {number} is {session}")


def _worst_phase(resource: Json) -> Iterator[Text]:
    """Yields the phase that leaves least. Under a warning, the banner has said what matters."""
    if not any(a["seconds_left"] is not None or a.get("method") for a in resource["alerts"]):
        for phase in resource.get("phases", ())[:1]:
            yield line(f"  {phase['text']}")


def _methods(report: Json, console: Console) -> Iterator[RenderableType]:
    def cell(rise: int | None) -> Text:
        return line(size(rise) if rise and rise >= _SMALLEST_ROW else "")

    rows = [
        {
            "RISE": cell(each["rise_bytes"]),
            "GPU RISE": cell(each["gpu_rise_bytes"]),
            "CALLS": line(max(1, each["calls"])),
            "METHOD": line(each["method"]),
            "GROUP": line(each["group"]),
        }
        for each in report.get("methods", ())
    ]
    if rows := [row for row in rows if row["RISE"] or row["GPU RISE"]]:
        yield line("The most that a recent call added to its process:")
        shown = rows[:_MOST_METHODS]
        table = fitted_table(shown, console.width - 2, ("METHOD", "GROUP"), ("CALLS",))
        yield Padding(table, (0, 0, 0, 2), expand=False)
        if len(shown) < len(rows):
            yield line(f"  and {len(rows) - len(shown)} more; {_THE_REST}")


def _growth(row: Json) -> int:
    return row["growth_bytes_per_second"] or 0


def _overflow_rate(row: Json) -> float:
    return row.get("token_overflows_per_second") or 0


def _object_growth(row: Json) -> int:
    return row.get("owned_object_growth_bytes_per_second") or 0


# The few rows that have most of one of these are shown, however small their processes are.
_AMOUNTS = _growth, _object_growth, _overflow_rate, lambda row: row["token_overflows"] or 0


def _leading(rows: Iterable[Json], amount: Callable[[Json], float]) -> list[Json]:
    return heapq.nlargest(_MOST_LEADERS, filter(amount, rows), amount)


def _group_key(row: Json) -> tuple[str, ...]:
    return row["scope"], row["ray_session"], row["role"], row["group"]


def _holders(scope: str, report: Json) -> Iterator[Json]:
    """Each process that matters by itself, and the rest of each group, so that the rows add up."""
    listed: dict[tuple[str, ...], list[Json]] = {}
    for process in report["processes"]:
        matters = process.get("has_series", True) or any(amount(process) for amount in _AMOUNTS)
        if process["scope"] == scope and (matters or process["gpu_memory"]):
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
            rest |= {"history_bytes": [], "token_overflows_per_second": None}
        if memory >= _SMALLEST_ROW or (
            not members and (group["gpu_memory"] or group["token_overflows"])
        ):
            yield group | rest


def _cells(row: Json, report: Json, sessions: Sequence[str], console: Console) -> dict[str, Text]:
    growth, objects = _growth(row), row.get("owned_object_bytes", {})
    tensors = sum(each.get("allocated_bytes") or 0 for each in row["gpu_memory"])
    count = row.get("processes", 0)  # of a group's row
    in_session = len(sessions) > 1 and row["ray_session"]
    cells = {
        "MEMORY": size(row["memory_bytes"]),
        "GROWTH/MIN": f"+{size(60 * growth)}" if growth else "",
        "10 MIN": sparkline(report["history_times"], row["history_bytes"], console),
        "GPU": size(sum(each["bytes"] for each in row["gpu_memory"])) if row["gpu_memory"] else "",
        "TENSORS": size(tensors) if tensors else "",
        "OBJECTS": size(sum(objects.values())) if any(objects.values()) else "",
        "OVERFLOWS": row["token_overflows"] or "",
        "PID (COUNT)": row.get("pid", f"({count})" if count else ""),
        "ROLE": row["role"],
        "GROUP": row["group"],
        "ACTOR": f"{row.get('actor_id', '')[:8]} {row.get('actor_name', '')}".strip(),
        "CLUSTER": sessions.index(row["ray_session"]) + 1 if in_session else "",
    }
    return {head: line(cell, "bold" if growth else "") for head, cell in cells.items()}


def _grower(resource: Json, verb: str) -> Iterator[Text]:
    if who := resource.get("grower"):
        rate = wording.rate(who["growth_bytes_per_second"])
        yield line(f"  {who['name']} {verb} {size(who['bytes'])}, and that grows {rate}", "bold")


def _overflows(report: Json) -> Iterator[Text]:
    """Yields the groups that log them now first, each with the process that logs most."""

    def order(row: Json) -> tuple[float, int]:
        return _overflow_rate(row), row["token_overflows"] or 0

    def figures(row: Json) -> str:
        text, last = f"{row['token_overflows']} in all", row.get("last_token_overflow_time")
        if rate := _overflow_rate(row):
            return f"{60 * rate:.0f} a minute, {text}"
        return f"{text}, the last {duration(max(0, report['time'] - last))} ago" if last else text

    groups = (each for each in report["groups"] if each["token_overflows"])
    for group in heapq.nlargest(_MOST_LEADERS, groups, order):
        yield line(f"Token overflows of {group['group']}: {figures(group)}")
        members = [each for each in report["processes"] if _group_key(each) == _group_key(group)]
        for each in heapq.nlargest(_MOST_LEADERS, members if len(members) > 1 else (), order):
            if each["token_overflows"]:
                yield line(f"  pid {each['pid']}: {figures(each)}")


def _resources(report: Json) -> Iterator[Text]:
    for gpu in report["gpus"]:
        used, capacity = gpu["used_bytes"], gpu["capacity_bytes"]
        figures = f"{size(used)} of {size(capacity)} ({percent(used, capacity)})"
        yield _resource_line(f"GPU {gpu['gpu']} {gpu['model']}: {figures}", gpu, report)
        if (tensors := gpu.get("allocated_bytes")) is not None:
            cache, retries = size(gpu["reserved_bytes"] - tensors), gpu["allocation_retries"]
            yield line(
                f"  PyTorch: {size(tensors)} of tensors, {cache} of cache; retries: {retries}"
            )
        yield from _worst_phase(gpu)
        yield from _grower(gpu, "holds")
    for raylet in report["raylets"]:
        name = f"raylet {raylet['node_id'][:8]}"
        if not raylet["up"]:
            continue
        used, capacity = raylet["object_store_used_bytes"], raylet["object_store_capacity_bytes"]
        figures = " of ".join("?" if each is None else size(each) for each in (used, capacity))
        store = raylet["object_store"]
        yield _resource_line(f"Object store of {name}: {figures}", store, report)
        yield from _grower(store, "owns")
        for device, spilled in raylet["spill_bytes"].items():
            if spilled:
                spill = raylet["spill"][device]
                yield _resource_line(f"  {size(spilled)} spilled to {device}", spill, report)
    for disk in report["disks"]:
        available, capacity = disk["available_bytes"], disk["capacity_bytes"]
        purposes = ", ".join(dict.fromkeys(path["purpose"] for path in disk["paths"]))
        figures = (
            f"Disk {disk['device']} ({purposes}): {percent(capacity - available, capacity)} full, "
            f"{size(available)} free"
        )
        if purposes != OUTPUT:
            figures += f"; Ray stops spilling at {100 * disk['threshold_ratio']:g}%"
        if writer := disk.get("writer"):
            figures += f"; {writer['name']} writes {size(writer['burst_bytes'])} at a time"
        yield _resource_line(figures, disk, report)


def _incidents(report: Json) -> Iterator[Text]:
    for latest in report["incidents"][:1]:
        age = duration(max(0, report["time"] - latest["time"]))
        yield line(f"Latest incident, {age} ago: {latest['verdict']}")
        if latest["file"]:
            yield line(f"  ray-memory-exporter explain {shlex.quote(latest['file'])}")


def _blind_spots(report: Json) -> Iterator[Text]:
    spots = sorted(report["blind_spots"], key=lambda spot: not spot["failure"])
    lines = {spot["cause"]: spot for spot in reversed(spots)}.values()
    if lines:
        yield line("Not seen:")
    for spot in reversed(lines):
        yield line(f"  {'!' if spot['failure'] else '-'} {spot['cause']} {spot['mend']}")
