"""What a running exporter answers about itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from ray_memory_exporter.deaths.store import Store
from ray_memory_exporter.monitor import Moment, Monitor
from ray_memory_exporter.notices.board import NoticeBoard
from ray_memory_exporter.support.peak import Peak
from ray_memory_exporter.views.status_json import Json, report
from ray_memory_exporter.views.status_processes import ProcessRows
from ray_memory_exporter.views.status_summary import with_cluster
from ray_memory_exporter.views.status_trends import Trends

Detail = Literal["whole", "leaders", "brief"]

_FILE_SECONDS = 1.0
_ENDING_SECONDS = 30.0


@dataclass
class Status:
    monitor: Monitor
    notices: NoticeBoard
    incidents: Store
    program: str | None  # of the job, under `run`
    exit_status: int | None = None  # of the job, once it has one
    cluster: Callable[[float], Json | None] | None = None  # the job's nodes at a time

    def __post_init__(self) -> None:
        self._largest = Peak(_ENDING_SECONDS)
        self._before_the_end: Moment | None = None
        if self.program is not None:
            self.monitor.subscribe(self._keep_if_running)

    def _keep_if_running(self, moment: Moment) -> None:
        used = moment.snapshot.job.used if moment.snapshot.job else 0
        if used >= 0.75 * self._largest.add(moment.snapshot.time, used):
            self._before_the_end = moment

    def report(self, moment: Moment, detail: Detail, has_ended: bool = False) -> Json:
        snapshot, outlook = moment
        past, incidents = self.monitor.history.past(), self.incidents.listing()
        brief, leaders = detail == "brief", detail == "leaders"
        job = {"program": self.program, "has_ended": has_ended, "exit_status": self.exit_status}
        fields = report(snapshot, past, outlook, self.notices, incidents, brief, leaders)
        if cluster := self.cluster(snapshot.time) if self.cluster else None:
            fields, job["program"] = with_cluster(fields, cluster), cluster["program"]
        return fields | {"cluster": cluster, "job": None if self.program is None else job}

    def last_report(self) -> Json | None:
        """For a page that is open when the job ends, with the incident that may have ended it.

        The last sweep finds nothing, so the sizes are those from before the job began to end.
        """
        self.incidents.flush(_FILE_SECONDS)
        if not (self._before_the_end and self.monitor.latest):
            return None
        snapshot, outlook = self._before_the_end
        snapshot = replace(snapshot, time=self.monitor.latest.snapshot.time)
        moment = Moment(snapshot, replace(outlook, warnings=(), exhaustion={}, phases={}))
        return self.report(moment, "leaders", has_ended=True)

    def found(self, moment: Moment, text: str, column: str, is_ascending: bool, rows: int) -> Json:
        snapshot, outlook = moment
        trends = Trends(snapshot, self.monitor.history.past(), outlook, self.notices.levels, False)
        return ProcessRows(snapshot, outlook, trends).found(text, column, is_ascending, rows)
