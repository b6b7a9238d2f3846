"""From the agent's walks and traces: the holders that grew, and the lines behind them."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

from ray_memory_exporter.why.finding import HoldingObject, Memory, Site
from ray_memory_exporter.why.gain import gain_of
from ray_memory_exporter.why.recording import (
    Answer,
    InsideRecording,
    Samples,
    Stack,
    as_stack,
)

_MEMORIES: dict[str, Memory] = {"host": "host", "gpu": "gpu", "store": "object_store"}
_LEAST_GAIN = 32 << 10
_LEAST_OPAQUE = 3
_LARGE_GRAPH, _ENDLESS_GRAPH = 50, 20_000  # nodes
_MOST_SHOWN = 5
_LEAST_SHOWN_SHARE = 0.02
_ELEMENTS = re.compile(r"(\[\*\])+")
_INSIDES = re.compile(r"\._\w+|\.queue|\[\*\]\(\)\.\w+")  # of a library's object or list of caches


@dataclass
class Suspect:
    """A path that grew steadily, with all that lies below it."""

    gains: dict[Memory, float]
    opaque: float  # the gain in objects that may own more than they show
    has_more_entries: bool
    never_fell: bool
    walks: list[Answer]  # what each walk that saw it said
    hides_most: bool = False

    @property
    def latest(self) -> Answer:
        return self.walks[-1]

    @property
    def gain(self) -> float:
        return sum(self.gains.values())

    def as_holder(self) -> HoldingObject:
        memory = max(self.gains, key=self.gains.__getitem__)
        path, entries = self.latest["path"], self.latest["entries"] or None
        return HoldingObject(path, self.latest["type"], round(self.gain), memory, entries)


def find_suspects(inside: InsideRecording) -> list[Suspect]:
    """Returns the paths that grew steadily. None lies below another, so their gains add up."""
    seen: dict[str, dict[int, Answer]] = defaultdict(dict)
    below: dict[str | None, dict[str, None]] = defaultdict(dict)
    for number, (_, holders) in enumerate(inside.walks):
        for holder in holders:
            seen[holder["path"]][number] = holder
            below[holder["parent"]][holder["path"]] = None

    def choose(path: str, is_root: bool, first_walk: int, scale: float) -> list[Suspect]:
        if path in inside.library_gains:  # It has been walked only since the second survey.
            first_walk = sum(time < inside.quiet_until for time, _ in inside.walks)
            late = gain_of(_series(inside, seen[path], first_walk, *_MEMORIES)).amount
            scale = 1 + min(20, max(0, inside.library_gains[path]) / max(late, 1))
        parts = [s for part in below[path] for s in choose(part, False, first_walk, scale)]
        whole = _suspect(inside, seen[path], first_walk, scale)
        if is_root:
            return parts or ([whole] if whole and path == "self" else [])
        if whole and (whole.has_more_entries or not _explain(parts, whole)):
            return [whole]
        walks = list(seen[path].values())
        if parts and all(_is_detail(part, walks[-1]) for part in parts):
            gains = {memory: sum(part.gains[memory] for part in parts) for memory in parts[0].gains}
            opaque = sum(part.opaque for part in parts)
            return [whole or Suspect(gains, opaque, False, parts[0].never_fell, walks)]
        return parts

    return [suspect for root in list(below[None]) for suspect in choose(root, True, 0, 1)]


def unmeasured_graph(inside: InsideRecording) -> HoldingObject | None:
    """Returns the tensor with the largest autograd graph that the walks could not size.

    After `total += loss` the graph moves under a walk, which loses its place, or is too long.
    """
    sizes: dict[tuple[str, str], set[float]] = defaultdict(set)
    for holder in (holder for _, holders in inside.walks for holder in holders):
        if holder["type"].endswith("Tensor") and holder["opaque"] >= _LARGE_GRAPH:
            sizes[holder["path"], holder["type"]].add(holder["opaque"])
    unsized = {name: max(n) for name, n in sizes.items() if len(n) > 2 or max(n) >= _ENDLESS_GRAPH}
    return HoldingObject(*max(unsized, key=unsized.__getitem__), 0, "gpu") if unsized else None


def _series(inside: InsideRecording, seen: dict[int, Answer], first: int, *names: str) -> Samples:
    return [
        (time, sum(seen[number][name] for name in names) if number in seen else 0)
        for number, (time, _) in enumerate(inside.walks)
        if number >= first
    ]


def _suspect(
    inside: InsideRecording, seen: dict[int, Answer], first: int, scale: float
) -> Suspect | None:
    def gain(name: str) -> float:
        return gain_of(_series(inside, seen, first, name)).steady_amount * scale

    walks = list(seen.values())
    gains = {memory: gain(name) for name, memory in _MEMORIES.items()}
    opaque, entries = gain("opaque"), gain("entries")
    if entries and not any(gains.values()):  # Its length is exact, and its size only an estimate.
        gains["host"] = entries * walks[-1]["host"] / max(entries, walks[-1]["entries"])
    if sum(gains.values()) < _LEAST_GAIN and opaque < _LEAST_OPAQUE:
        return None
    exact = _series(inside, seen, first, *(["entries"] if entries else _MEMORIES))
    never_fell = all(before[1] <= after[1] for before, after in pairwise(exact))
    return Suspect(gains, opaque, entries > 0, never_fell, walks)


def _explain(parts: list[Suspect], whole: Suspect) -> bool:
    """Whether the parts account for at least half of the whole's gain."""
    return (
        sum(part.gain for part in parts) >= whole.gain / 2
        and sum(part.opaque for part in parts) >= whole.opaque / 2
    )


def _is_detail(part: Suspect, whole: Answer) -> bool:
    """Whether a part is only the insides of a container, which is then the better name."""
    rest = part.latest["path"].removeprefix(whole["path"])
    if "()." in rest and part.latest["is_users"]:  # a variable of a hook or a callback
        return False
    return bool(_ELEMENTS.fullmatch(rest) or (not whole["is_users"] and _INSIDES.fullmatch(rest)))


def add_hidden_gain(suspects: list[Suspect], gain: float, memory: Memory = "host") -> None:
    """Shares out memory that no object declared among those that may own some."""
    opaque = sum(suspect.opaque for suspect in suspects)
    for suspect in suspects:
        share = gain * suspect.opaque / opaque
        suspect.hides_most = share > suspect.gain
        suspect.gains[memory] += share


def largest(suspects: list[Suspect]) -> list[Suspect]:
    ranked = sorted(suspects, key=lambda suspect: -suspect.gain)[:_MOST_SHOWN]
    return [suspect for suspect in ranked if suspect.gain >= _LEAST_SHOWN_SHARE * ranked[0].gain]


def sites_of(suspects: list[Suspect], inside: InsideRecording) -> list[Site]:
    """Returns the lines at which the suspects' new objects were made, or else were stored."""
    made: dict[Stack, float] = defaultdict(float)
    kept: dict[Stack, float] = defaultdict(float)
    traced = _traced_gains(inside)
    for suspect in suspects:
        sizes, opaque = Counter[Stack](), Counter[Stack]()
        for walk in suspect.walks:
            for frames, size, count in walk["sites"]:
                sizes[as_stack(frames)] += size
                opaque[as_stack(frames)] += count
        name = re.findall(r"\w+", suspect.latest["path"])[-1]
        stores = inside.stores.get(name, ())
        is_hidden = suspect.hides_most and opaque.total() > 0
        shares: dict[Stack, float] = dict(opaque if is_hidden else sizes)
        if not shares and not (stores and suspect.latest["entries"]) and suspect is suspects[0]:
            shares = traced  # a buffer that grows in place
        for stack, share in shares.items():
            made[stack] += suspect.gain * share / max(1, sum(shares.values()))
        for frame in () if shares else stores:
            kept[frame,] += suspect.gain / len(stores)
    sites = _by_line(made) + [replace(site, action="kept") for site in _by_line(kept)]
    return _largest_sites(sites)


def traced_sites(inside: InsideRecording, gain: float) -> list[Site]:
    """Returns the lines whose surviving objects grew, as shares of `gain`, whoever holds them."""
    gains = _traced_gains(inside)
    total = sum(gains.values())
    return _largest_sites(_by_line({stack: gain * each / total for stack, each in gains.items()}))


def traced_gain(inside: InsideRecording) -> float:
    return sum(_traced_gains(inside).values())


def _traced_gains(inside: InsideRecording) -> dict[Stack, float]:
    stacks = {stack for _, sizes in inside.sites for stack in sizes}
    gains = {
        stack: gain_of([(time, sizes.get(stack, 0)) for time, sizes in inside.sites])
        for stack in stacks
    }
    return {stack: each.amount for stack, each in gains.items() if each.is_steady}


def _by_line(gains: dict[Stack, float]) -> list[Site]:
    """Returns one site for each line, with the callers that brought it most."""
    sites: dict[tuple[str, int], Site] = {}
    for stack in sorted(gains, key=gains.__getitem__, reverse=True):
        file, line, function, _ = stack[0]
        callers = tuple(each.qualified_name for each in stack[1:] if each.function != function)
        site = sites.get((file, line)) or Site(file, line, function, 0, callers)
        sites[file, line] = replace(site, grew_bytes=site.grew_bytes + round(gains[stack]))
    return list(sites.values())


def _largest_sites(sites: list[Site]) -> list[Site]:
    ranked = sorted(sites, key=lambda site: -site.grew_bytes)[:_MOST_SHOWN]
    return [site for site in ranked if site.grew_bytes >= _LEAST_SHOWN_SHARE * ranked[0].grew_bytes]
