"""Where a run's report goes: the user's folder, the file of --report, or else a temporary file.

Its page goes beside it.
"""

import contextlib
from typing import TextIO

from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.report import Report
from ray_memory_exporter.support.errors import UserError


class ReportSaver:
    """Building it raises `UserError` if the file of --report cannot be opened."""

    def __init__(self, chosen: str | None) -> None:
        self._chosen = None if chosen is None else report_files.chosen_path(chosen)
        self._stream: TextIO | None = None  # a pipe or a device, which takes the last report only
        if self._chosen and report_files.is_stream(self._chosen):
            try:
                self._stream = open(self._chosen, "a")  # noqa: SIM115
            except OSError as error:
                raise UserError(f"cannot write --report {chosen}: {error.strerror}") from None
        self.is_orphan = False  # `run` has ended or was killed, and the job lives on.

    def save(self, report: Report, is_last: bool = True) -> list[str]:
        """Saves the report and its page, and returns what to say: first of the page."""
        from ray_memory_exporter.run import page_files  # The job's start does not wait for this.

        lines, kept, chosen = [], None, None
        try:
            kept = report_files.keep(report)
        except OSError as error:
            lines.append(f"Cannot keep the report in {report_files.folder()}: {error.strerror}")
        try:
            if chosen := self._write_chosen(report, is_last):
                lines = []
        except OSError as error:
            lines.append(f"Cannot write --report {self._chosen}: {error.strerror}")
        with contextlib.suppress(OSError):
            if is_last and not (kept or chosen):
                kept = report_files.rescue(report_files.to_json(report).encode(), ".json")
            lines.append(f"Report: {chosen or kept}")
        try:
            page = f"Page: {page_files.write_beside(report, [*filter(None, (kept, chosen))])}"
        except Exception as error:  # It must not cost the verdict or the gate's status.
            page = f"Cannot write the run's page: {getattr(error, 'strerror', None) or repr(error)}"
        return [page, *lines]

    def _write_chosen(self, report: Report, is_last: bool) -> str | None:
        """Returns the path of --report, if that was given and is still this run's."""
        if self._stream:
            if is_last and not self._stream.closed:
                with self._stream:
                    self._stream.write(report_files.to_json(report))
        elif self._chosen:
            with contextlib.suppress(UserError):  # `run` may have been started again meanwhile.
                if self.is_orphan and report_files.read(self._chosen).started > report.started:
                    return None
            report_files.write_whole(self._chosen, report_files.to_json(report).encode())
        return self._chosen
