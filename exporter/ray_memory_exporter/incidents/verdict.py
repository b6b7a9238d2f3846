"""Judges an incident's JSON: who is to blame, and how to say it in one line."""

from collections.abc import Sequence
from typing import NamedTuple

from ray_memory_exporter.incidents.evidence import Json
from ray_memory_exporter.incidents.growth import is_notable
from ray_memory_exporter.text import duration, printable, size

_LEAST_RISE = 0.1  # of the largest process: less did not fill the node
_ALIKE = 0.5
_MOST_OUTLIERS = 2
_LOW_THRESHOLD = 0.85
KERNEL_COUNTER = {
    "moved": "The kernel's kill counter moved.",
    "did_not_move": "The kernel's kill counter did not move.",
    "unknown": "Whether the kernel killed is unknown: its counter could not be read.",
}
_NO_PROCESS = {
    "unattributed": "Memory outside every visible process",
    "object_store": "The object store",
}


class Blame(NamedTuple):
    growers: list[Json]  # processes whose growth stands out
    group: Json | None  # one that grew by more than they did
    largest: Json | None

    @property
    def culprit(self) -> Json | None:
        return self.growers[0] if self.growers else self.largest


def held(subject: Json) -> float:
    return float(subject["memory_bytes"] or 0)


def _rise(subject: Json) -> float:
    growth = subject["growth"]
    return float(growth["bytes"]) if growth and growth["climbing"] else 0


def blame(incident: Json) -> Blame:
    """Growth is judged by its amount: by its rate, any process that has just started would win."""
    largest = max(incident["processes"], key=held, default=None)
    least = max(1, _LEAST_RISE * held(largest) if largest else 0)
    ranked = sorted(incident["processes"], key=_rise, reverse=True)
    growers = [p for p in ranked if _rise(p) >= max(least, _ALIKE * _rise(ranked[0]))]
    group = max(incident["groups"], key=_rise, default=None)
    if len(growers) > _MOST_OUTLIERS and group and group["group"] == growers[0]["group"]:
        growers = []
    growers = growers[:_MOST_OUTLIERS]
    if group and _rise(group) < max(least, 1.5 * sum(map(_rise, growers))):
        group = None
    return Blame(growers, group, largest)


def is_same(one: Json, other: Json) -> bool:
    return all(one[key] == other[key] for key in ("ray_session", "pid"))


def is_bystander(victim: Json, blamed: Blame) -> bool:
    if not blamed.culprit or any(is_same(victim, each) for each in blamed.growers):
        return False
    if victim["memory_bytes"] is None:  # It may have grown between two sweeps.
        return bool(blamed.growers)
    return held(victim) < _ALIKE * held(blamed.culprit)


def who(subject: Json, with_size: bool = True) -> str:
    """`RemoteEnv "env-3" (pid 7, 1.50 GiB)`, or as much of that as is known."""
    name = _NO_PROCESS.get(subject["role"], subject["group"]) or "a worker"
    facts = []
    if "pid" in subject:
        name = "a task worker" if subject["role"] == "task" else name
        name += f' "{subject["actor_name"]}"' if subject["actor_name"] else ""
        facts.append(f"pid {subject['pid']}")
    elif subject["processes"] > 1:
        facts.append(f"{subject['processes']} processes")
    if with_size and subject["memory_bytes"] is not None:
        facts.append(size(subject["memory_bytes"]))
    return f"{name} ({', '.join(facts)})" if facts else name


def several(subjects: Sequence[Json], count: int = 0, most: int = 2) -> str:
    names = [who(subject) for subject in subjects[:most]]
    if (more := max(count, len(subjects)) - len(names)) > 0:
        names.append(f"{more} more" if names else f"{more} workers" if more > 1 else "a worker")
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def trend(subject: Json) -> str:
    """What follows its name."""
    growth = subject["growth"]
    if growth is None:
        return "was not watched long enough to show growth"
    span = duration(max(1, growth["seconds"]))
    if growth["climbing"]:
        units = ((3600, "an hour"), (60, "a minute"))
        seconds, unit = next((u for u in units if growth["seconds"] >= u[0] / 2), (1, "a second"))
        return f"had been growing {size(growth['bytes_per_second'] * seconds)} {unit} for {span}"
    if growth["bytes"] > 0 and is_notable(growth["bytes"], held(subject)):
        return f"had grown by {size(growth['bytes'])} in the last {span}, but not steadily"
    return "was not growing"


def where(incident: Json) -> str:
    scope, host = incident["scope"], incident["hostname"]
    if scope["ray_pod"]:
        return f"in pod {scope['ray_namespace']}/{scope['ray_pod']}".replace(" /", " ")
    is_machine = scope["scope"] in ("host", "commit")
    return f"on {host}" if is_machine else f"in {scope['scope']} on {host}"


def usage(incident: Json) -> str:
    scope = incident["scope"]
    if scope["peak_bytes"] is None or not scope["limit_bytes"]:
        return "an unknown level"
    share = scope["peak_bytes"] / scope["limit_bytes"]
    return f"{size(scope['peak_bytes'])} of {size(scope['limit_bytes'])} ({share:.0%})"


def is_set_low(incident: Json) -> bool:
    threshold, limit = (incident["scope"][key] for key in ("kill_threshold_bytes", "limit_bytes"))
    return bool(threshold and limit and threshold < _LOW_THRESHOLD * limit)


def causes(blamed: Blame) -> list[str]:
    """Sentences on who filled the memory."""
    if named := [*blamed.growers, *filter(None, [blamed.group])]:
        return [f"{who(each)} {trend(each)}." for each in named]
    if blamed.largest:
        return [f"The largest process, {who(blamed.largest)}, {trend(blamed.largest)}."]
    return ["No process was large enough to have been watched."]


def fullest_disk(incident: Json) -> Json | None:
    """The one that is nearest to Ray's threshold, or furthest over it."""
    disks: list[Json] = [disk for disk in incident["disks"] if disk["capacity_bytes"] > 0]
    return max(disks, key=lambda disk: fullness(disk) - disk["threshold_ratio"], default=None)


def fullness(disk: Json) -> float:
    return float(1 - disk["available_bytes"] / disk["capacity_bytes"])


def disk_state(disk: Json) -> str:
    spilled = disk["spill_bytes"]
    return (
        f"{disk['device']} ({disk['path']}) was {fullness(disk):.1%} full, with"
        f" {size(disk['available_bytes'])} free"
        + ("." if spilled is None else f"; spill files held {size(spilled)}.")
    )


def gpu_states(incident: Json) -> list[str]:
    """Of the GPUs that the first victim used, the fullest first; else of the fullest."""
    own = {each["gpu"] for victim in incident["victims"][:1] for each in victim["gpu_memory"]}
    gpus = sorted(incident["gpus"], key=lambda gpu: gpu["capacity_bytes"] - gpu["used_bytes"])
    states = []
    for gpu in [gpu for gpu in gpus if gpu["gpu"] in own] or gpus[:1]:
        holders = [
            (each["bytes"], who(process, with_size=False))
            for process in incident["processes"]
            for each in process["gpu_memory"]
            if each["gpu"] == gpu["gpu"]
        ]
        states.append(
            f"GPU {gpu['gpu']} had {size(gpu['used_bytes'])} of {size(gpu['capacity_bytes'])}"
            " in use" + (f"; {max(holders)[1]} held {size(max(holders)[0])}." if holders else ".")
        )
    return states


def _ray_kill(incident: Json) -> list[str]:
    blamed = blame(incident)
    killed = [victim for victim in incident["victims"] if victim["event"] == "ray_oom_kill"]
    count = max(len(killed), incident["event_counts"].get("ray_oom_kill", 0), 1)
    innocent = sum(is_bystander(victim, blamed) for victim in killed)
    note = ""
    if innocent == count:
        note = ", all bystanders" if count > 1 else ", a bystander"
    elif innocent:
        note = f", {innocent} of them {'bystanders' if innocent > 1 else 'a bystander'}"
    threshold = incident["scope"]["kill_threshold_bytes"]
    low = f", over a kill threshold of only {size(threshold)}" if is_set_low(incident) else ""
    return [
        f"Host memory ran out {where(incident)}, at {usage(incident)}{low}.",
        *causes(blamed),
        f"Ray killed {several(killed, count)}{note}.",
    ]


def _kernel_kill(incident: Json) -> list[str]:
    victims, count = incident["victims"], incident["event_counts"].get("kernel_oom_kill", 1)
    killed = f"{count} processes" if count > 1 else "a process"
    if victims:
        verb = "vanished" if victims[0]["inferred"] else "died"
        victim = f"{several(victims)} {verb} at that moment."
    else:
        victim = "None of the processes watched ended, so it may have been outside Ray."
    return [
        f"The kernel killed {killed} {where(incident)} for lack of memory, at {usage(incident)}.",
        victim,
        *causes(blame(incident)),
    ]


def _crash(incident: Json) -> list[str]:
    victims = incident["victims"]
    count = max(incident["event_counts"].get("worker_crash", 0), 1)
    if not victims or victims[0]["memory_bytes"] is None:
        last = "was too small or too short-lived to have been watched"
    else:
        last = trend(victims[0])
    return [
        f"{f'{count} workers' if count > 1 else 'A worker'} died {where(incident)}"
        + (f": {several(victims, count)}." if victims else "."),
        f"{'The first' if count > 1 else 'It'} {last}.",
        KERNEL_COUNTER[incident["kernel_kill_counter"]],
        f"Memory had peaked at {usage(incident)}.",
    ]


def _raylet_gone(incident: Json) -> list[str]:
    nodes = ", ".join(raylet["node_id"][:8] for raylet in incident["vanished_raylets"][:3])
    return [
        f"The raylet of node {nodes} {where(incident)} vanished without a clean stop.",
        KERNEL_COUNTER[incident["kernel_kill_counter"]],
        f"Memory had peaked at {usage(incident)}.",
    ]


def _failure(incident: Json) -> list[str]:
    event, place = incident["event"], where(incident)
    raisers = [victim for victim in incident["victims"] if victim["event"] == event]
    place += f", in {who(raisers[0], with_size=False)}" if raisers else ""
    if event == "gpu_oom":
        return [f"GPU memory ran out {place}.", *gpu_states(incident)[:1]]
    if event == "commit_limit":
        return [f"Windows reached its commit limit {place}.", *causes(blame(incident))]
    disk = fullest_disk(incident)
    return [
        f"A write failed on a full disk {place}."
        if event == "disk_full"
        else f"A disk {place} is over Ray's threshold, so spilling to it would fail.",
        *([disk_state(disk)] if disk else []),
    ]


def sentences(incident: Json) -> list[str]:
    """The first is the headline."""
    tell = {
        "ray_oom_kill": _ray_kill,
        "kernel_oom_kill": _kernel_kill,
        "worker_crash": _crash,
        "raylet_gone": _raylet_gone,
    }
    return tell.get(incident["event"], _failure)(incident)


def one_line(incident: Json) -> str:
    return printable(" ".join(sentences(incident)))
