"""Ray's State API: actors' names, and who owns objects where the metrics port does not say."""

import json
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import urlencode

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.ray import http
from ray_memory_exporter.support.http import TIMEOUT_SECONDS
from ray_memory_exporter.support.text import label

_MAX_BODY = 8 << 20
_MAX_ROWS = 10_000  # Ray refuses more, and cannot page.
# A task's result up to this size stays in its owner's heap. An object id ends in a little-endian
# index, and those of `ray.put`, which always uses the store, start above the second figure.
_INLINE_BYTES, _FIRST_PUT_INDEX = 100 << 10, 100_000_000


class StateApi:
    def __init__(self, address: http.Address, tokens: Callable[[], Iterable[str]]) -> None:
        self._address, self._tokens = address, tokens

    def _list(
        self, kind: str, fields: tuple[str, ...], *filters: tuple[str, str, str]
    ) -> tuple[list[tuple[Any, ...]], bool]:
        """The wanted fields of each row, and whether those are all the rows."""
        names = ("filter_keys", "filter_predicates", "filter_values")
        query = [("limit", str(_MAX_ROWS)), ("timeout", str(int(TIMEOUT_SECONDS)))]
        query += [pair for each in filters for pair in zip(names, each, strict=True)]
        path = f"/api/v0/{kind}?{urlencode(query)}"
        body = b"".join(http.get(self._address, path, self._tokens(), _MAX_BODY))

        def shrink(row: dict[str, Any]) -> Any:
            return tuple(map(row.get, fields)) if fields[0] in row else row

        try:
            page = json.loads(body, object_hook=shrink)["data"]["result"]
            rows = [row for row in page["result"] if isinstance(row, tuple)]
            whole = page["num_after_truncation"] >= page["total"] or kind != "objects"
            return rows, whole and len(rows) >= page["num_filtered"] and not page.get(
                "partial_failure_warning"
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Blind("ray_api_failed", self._address, "it is not the State API's JSON") from None

    def has_node(self, node_id: str) -> bool:
        return (node_id,) in self._list("nodes", ("node_id",), ("node_id", "=", node_id))[0]

    def actor_names(self, *filters: tuple[str, str, str]) -> dict[str, str]:
        """Returns actors' names by their ids.

        Ray cuts the list at 10,000 actors, dead ones included. Only `=` on `actor_id`, `state` or
        `job_id` is applied before that.
        """
        rows, _ = self._list("actors", ("actor_id", "name"), *filters)
        return {str(actor_id): label(str(name or "")) for actor_id, name in rows}

    def owned_bytes(self, node_address: str) -> dict[int, int]:
        """Returns the bytes that each pid owns, whether in memory or spilled."""
        fields = ("object_id", "pid", "object_size", "task_status")
        rows, whole = self._list("objects", fields, ("ip", "=", node_address))
        if not whole:
            raise Blind("objects_truncated")
        owned: dict[int, int] = {}
        try:
            # Everyone who holds a reference is listed, but only the owner knows the task's state.
            for object_id, pid, size, status in set(rows):
                if status == "FINISHED" and size > 0 and _is_in_store(object_id, size):
                    owned[pid] = owned.get(pid, 0) + int(size)
        except (ValueError, TypeError, OverflowError):
            raise Blind("ray_api_failed", self._address, "it lists malformed objects") from None
        return owned


def _is_in_store(object_id: str, size: int) -> bool:
    index = int.from_bytes(bytes.fromhex(object_id[-8:]), "little")
    return size > _INLINE_BYTES or index > _FIRST_PUT_INDEX
