"""The current figures for an experiment tracker, such as `wandb.log(current_figures())`."""

import logging
import math
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ray_memory_exporter.run.registry import find_exporter
from ray_memory_exporter.views.status_client import Json, fetch_report

__all__ = ["current_figures"]

log = logging.getLogger(__name__)

_ASK_EVERY_SECONDS = 5.0
_MAX_AGE_SECONDS = 15.0
_WAIT_SECONDS = 1.0


def current_figures(address: str | None = None) -> dict[str, float]:
    """A running exporter's figures, with keys such as `raymem/memory/host/used_bytes`.

    `address` is a host or URL. By default it is `run`'s watcher, else this machine's exporter.

    It never raises, and may be called at every step: a thread does the asking. Only a call that
    finds no recent figures waits for that, a second at most, and none does while the exporter
    fails. With no answer the dict is empty, and the cause is logged once.
    """
    try:
        # A forked process has none of its parent's threads, so it starts anew.
        return _feeds.setdefault((os.getpid(), address), _Feed(address)).figures()
    except Exception:  # such as no room for another thread
        log.debug("No figures for the tracker", exc_info=True)
        return {}


class _Feed:
    def __init__(self, address: str | None) -> None:
        self._address = address
        self._thread: threading.Thread | None = None
        self._asked_at = -math.inf
        self._latest: tuple[float, dict[str, float]] = -math.inf, {}
        self._problem = ""  # of the last try

    def figures(self) -> dict[str, float]:
        is_asking = self._thread is not None and self._thread.is_alive()
        if not is_asking and time.monotonic() - self._asked_at >= _ASK_EVERY_SECONDS:
            self._asked_at = time.monotonic()
            thread = self._thread = threading.Thread(target=self._ask, daemon=True)
            thread.start()
            if not self._recent() and not self._problem:
                thread.join(_WAIT_SECONDS)
        return dict(self._recent())

    def _recent(self) -> dict[str, float]:
        answered_at, figures = self._latest
        return figures if time.monotonic() - answered_at < _MAX_AGE_SECONDS else {}

    def _ask(self) -> None:
        try:
            # Another job's `run` would give figures that are not this job's.
            address = find_exporter(self._address or None, or_a_run=False)
            figures = flatten(fetch_report(address, "?brief"))
            self._latest, self._problem = (time.monotonic(), figures), ""
        except Exception as error:
            if not self._problem:
                log.warning("ray-memory-exporter gave no figures for the tracker: %s", error)
            self._problem = repr(error)


_feeds: dict[tuple[int, str | None], _Feed] = {}


def flatten(report: Json) -> dict[str, float]:
    """Figures with one name, such as those of a class in two clusters, are added up."""
    totals: Counter[str] = Counter()
    for *path, value in _figures(report):
        if value is not None:
            # MLflow refuses other characters, and a slash would begin a section.
            words = (re.sub(r"[^A-Za-z0-9_-]+", "_", str(word)).strip("_") or "_" for word in path)
            totals["/".join(("raymem", *words))] += value
    return {name: float(total) for name, total in totals.items()}


def _figures(report: Json) -> Iterator[tuple[Any, ...]]:
    """Each is the parts of its name, then its value."""

    def resource(name: tuple[str, ...], fields: Json, *keys: str) -> Iterator[tuple[Any, ...]]:
        yield from ((*name, key, fields.get(key)) for key in (*keys, "growth_bytes_per_second"))
        yield *name, "seconds_left", (fields.get("exhaustion") or {}).get("seconds_left")

    for scope in report["scopes"]:
        sizes = "used_bytes", "peak_bytes", "kill_threshold_bytes", "headroom_bytes"
        yield from resource(("memory", scope["scope"]), scope, *sizes)
    # Windows has each process in a second scope, for its commit charge.
    for group in (each for each in report["groups"] if each["scope"] != "commit"):
        is_outsider = group["role"] == "other" and group["scope"] != "job"
        if group["role"] != "system" and not is_outsider:
            name = "group", group["group"]
            yield from resource(name, group, "memory_bytes")
            yield *name, "gpu_memory_bytes", sum(g["bytes"] for g in group["gpu_memory"]) or None
        yield "token_overflows", group["token_overflows"]
    for gpu in report["gpus"]:
        inside = "allocated_bytes", "reserved_bytes", "allocation_retries"
        yield from resource(("gpu", gpu["gpu"]), gpu, "used_bytes", "headroom_bytes", *inside)
    methods = {(each["group"], each["method"]): each for each in report.get("methods", ())[::-1]}
    for name, method in methods.items():  # Of one name in two clusters, the larger is kept.
        yield from (("method", *name, key, method[key]) for key in ("rise_bytes", "gpu_rise_bytes"))
    for raylet in report["raylets"]:
        yield "object_store", "used_bytes", raylet["object_store_used_bytes"]
        yield "object_store", "spill_bytes", sum(raylet["spill_bytes"].values())
    for disk in report["disks"]:
        yield from resource(("disk", disk["device"]), disk, "available_bytes")
    yield "warnings", len(report["warnings"])
