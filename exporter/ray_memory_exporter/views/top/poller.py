"""Asks one node again and again, on a thread of its own, so that no node waits for another."""

import threading
import time

from ray_memory_exporter.support.http import Address
from ray_memory_exporter.support.text import duration
from ray_memory_exporter.views.status_client import Json, NoReport, NotListening, fetch_report
from ray_memory_exporter.views.top.summary import NodeSummary, summarize

REFRESH_SECONDS = 1.5
_STALE_SECONDS = 6.0  # Older figures are not shown.


class NodePoller:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.hostname = ""  # as last heard
        self.details: Json | None = None  # the whole report, while it is wanted
        self.has_tried = threading.Event()
        self._wants_details = self._is_of_a_job = False
        self._wake = threading.Event()
        self._summary: NodeSummary | None = None
        self._problem = "no answer yet"
        self._answered_at: float | None = None

    def start(self, repeat: bool) -> None:
        threading.Thread(target=self._repeat if repeat else self._ask, daemon=True).start()

    def want_details(self, wanted: bool) -> None:
        self._wants_details, self.details = wanted, None
        self._wake.set()

    @property
    def summary(self) -> NodeSummary:
        if self._answered_at is None:
            return NodeSummary("down", f"{self.address}: {self._problem}")
        age, summary = time.monotonic() - self._answered_at, self._summary
        if summary and age < _STALE_SECONDS:
            return summary
        return NodeSummary("down", f"{self.address}: {self._problem}, for {duration(age)}")

    def _repeat(self) -> None:
        while True:
            due = time.monotonic() + REFRESH_SECONDS
            self._wake.clear()
            self._ask()
            self._wake.wait(max(0.0, due - time.monotonic()))

    def _ask(self) -> None:
        is_whole = self._wants_details
        try:
            report = fetch_report(self.address, "?leaders" if is_whole else "?brief")
            self._is_of_a_job = bool(report.get("job"))
            self._summary, self.hostname = summarize(report), str(report["hostname"])
            self._problem, self._answered_at = "no answer", time.monotonic()
            self.details = report if is_whole and self._wants_details else None
        except NoReport as problem:
            self._summary, self.details, self._problem = None, None, str(problem)
            if self._is_of_a_job and isinstance(problem, NotListening):
                self._problem = "the job has ended"
        except (LookupError, TypeError, ValueError, AttributeError):
            self._summary, self.details, self._problem = None, None, "its report cannot be read"
        self.has_tried.set()
