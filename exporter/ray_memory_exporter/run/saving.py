"""Where a run's report goes: the user's folder, the file of --report, or else a temporary file."""

import contextlib

from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.report import Report


class ReportSaver:
    """Building it raises `UserError` if the file of --report cannot be opened."""

    def __init__(self, chosen: str | None) -> None:
        self._chosen = None if chosen is None else report_files.ChosenFile(chosen)
        self.is_orphan = False  # The supervisor was killed, and the job lives on.

    def save_so_far(self, report: Report) -> None:
        with contextlib.suppress(OSError):
            self._write_chosen(report, is_last=False)
        with contextlib.suppress(OSError):
            report_files.keep(report)

    def save(self, report: Report) -> list[str]:
        """Saves the last report, and returns what to say of it."""
        lines, path = [], None
        try:
            path = report_files.keep(report)
        except OSError as error:
            lines.append(f"Cannot keep the report in {report_files.folder()}: {error.strerror}")
        try:
            if chosen := self._write_chosen(report, is_last=True):
                lines, path = [], chosen
        except OSError as error:
            assert self._chosen
            lines.append(f"Cannot write --report {self._chosen.path}: {error.strerror}")
        with contextlib.suppress(OSError):
            lines.append(f"Report: {path or report_files.rescue(report)}")
        return lines

    def _write_chosen(self, report: Report, is_last: bool) -> str | None:
        """Returns the path of --report, if that was given and is still this run's."""
        # Whoever killed `run` may have started it again, while this job and its watcher live on.
        if not self._chosen or (self.is_orphan and self._chosen.is_of_a_later_run(report.started)):
            return None
        self._chosen.write(report, is_last)
        return self._chosen.path
