"""The tree of paths that a walk fills in. It holds names and numbers, and none of the objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .layouts import Layout
from .user_code import Line

_LEVELS = 24
_LEVELS_IN_WIDE_CONTAINER = 4
_MOST_HOLDERS = 20_000
_LEAST_REPORTED = 16 << 10  # bytes
_MOST_REPORTED = 1000
_LONGEST_NAME = 80


class Holder:
    """All the objects at one path. `[*]` is any element of a container, so no key is ever shown."""

    __slots__ = (
        "entries", "gpu", "host", "is_users", "layout", "levels_left", "lookups", "opaque",
        "parent", "path", "sites", "store", "trail",
    )  # fmt: skip

    def __init__(self, path: str = "", parent: Holder | None = None, levels: int = 0) -> None:
        self.path, self.parent, self.levels_left = path, parent, levels
        self.layout: Layout | None = None
        self.is_users = False
        self.host = self.gpu = self.store = 0.0  # bytes
        self.entries = 0.0
        self.opaque = 0.0  # objects that may own more than was counted
        self.lookups = 0
        self.trail = 0  # to its first object
        self.sites: dict[tuple[Line, ...], list[float]] | None = None  # bytes and opaque objects

    @property
    def total(self) -> float:
        return self.host + self.gpu + self.store

    def limit_levels(self) -> None:
        self.levels_left = min(self.levels_left, _LEVELS_IN_WIDE_CONTAINER)


class Holders:
    def __init__(self) -> None:
        self._by_path: dict[str, Holder] = {}

    def root(self, path: str, is_users: bool) -> Holder:
        if path not in self._by_path:
            self._by_path[path] = Holder(path, None, _LEVELS)
            self._by_path[path].is_users = is_users
        return self._by_path[path]

    def part(self, parent: Holder, name: str, layout: Layout, weight: float) -> Holder:
        # The links of a chain and the branches of a tree count as entries of the first one.
        above = None if layout.container else parent
        while above is not None:
            if above.layout is layout and not layout.is_function:
                above.entries += weight
                return above
            above = above.parent
        path = parent.path + name[:_LONGEST_NAME]
        holder = self._by_path.get(path)
        if holder is None:
            if len(self._by_path) >= _MOST_HOLDERS and parent.parent is not None:
                return parent
            levels = 0 if layout.is_sealed else parent.levels_left - 1
            holder = self._by_path[path] = Holder(path, parent, levels)
            holder.layout, holder.is_users = layout, layout.is_users
        return holder

    def get(self, path: str) -> Holder | None:
        return self._by_path.get(path)

    def mark_as_users(self, paths: Iterable[str]) -> None:
        for path in paths:
            if holder := self._by_path.get(path):
                holder.is_users = True

    def notable(self, breathe: Callable[[], None]) -> list[Holder]:
        """The holders that matter, each with all that lies below it. Call it once."""
        found = []
        for holder in reversed(self._by_path.values()):
            breathe()
            if holder.total >= _LEAST_REPORTED or holder.opaque >= 2:
                found.append(holder)
            if (parent := holder.parent) is not None:
                parent.host += holder.host
                parent.gpu += holder.gpu
                parent.store += holder.store
                parent.opaque += holder.opaque
                for site, amounts in (holder.sites or {}).items():
                    add_site(parent, site, *amounts)
        found.reverse()
        found.sort(key=lambda holder: -holder.total - _LEAST_REPORTED * holder.opaque)
        return found[:_MOST_REPORTED]


def add_site(holder: Holder, site: tuple[Line, ...], size: float, opaque: float) -> None:
    if holder.sites is None:
        holder.sites = {}
    amounts = holder.sites.setdefault(site, [0, 0])
    amounts[0] += size
    amounts[1] += opaque


def as_json(holder: Holder) -> dict[str, Any]:
    sites = sorted((holder.sites or {}).items(), key=lambda item: (-item[1][0], -item[1][1]))
    return {
        "path": holder.path,
        "parent": holder.parent and holder.parent.path,
        "type": holder.layout.name[:_LONGEST_NAME] if holder.layout else "",
        "is_users": holder.is_users,
        **{
            name: round(getattr(holder, name))
            for name in ("host", "gpu", "store", "opaque", "entries")
        },
        "sites": [[site, *map(round, amounts)] for site, amounts in sites[:8]],
    }
