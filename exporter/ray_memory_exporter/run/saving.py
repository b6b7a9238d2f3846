"""Where a run's report goes: the user's folder, the file of --report, or else a temporary file.

Its page goes beside it.
"""

import contextlib

from ray_memory_exporter.run import report_files
from ray_memory_exporter.run.report import Report


class ReportSaver:
    """Building it raises `UserError` if the file of --report cannot be opened."""

    def __init__(self, chosen: str | None) -> None:
        self._chosen = None if chosen is None else report_files.ChosenFile(chosen)
        self.is_orphan = False  # The supervisor was killed, and the job lives on.

    def save_so_far(self, report: Report) -> None:
        chosen = kept = None
        with contextlib.suppress(OSError):
            chosen = self._write_chosen(report, is_last=False)
        with contextlib.suppress(OSError):
            kept = report_files.keep(report)
        _save_page(report, kept, chosen)

    def save(self, report: Report) -> list[str]:
        """Saves the last report and its page, and returns what to say: first of the page."""
        lines, kept, chosen = [], None, None
        try:
            kept = report_files.keep(report)
        except OSError as error:
            lines.append(f"Cannot keep the report in {report_files.folder()}: {error.strerror}")
        try:
            if chosen := self._write_chosen(report, is_last=True):
                lines = []
        except OSError as error:
            assert self._chosen
            lines.append(f"Cannot write --report {self._chosen.path}: {error.strerror}")
        with contextlib.suppress(OSError):
            kept = kept or (None if chosen else report_files.rescue(report))
            lines.append(f"Report: {chosen or kept}")
        return [_save_page(report, kept, chosen), *lines]

    def _write_chosen(self, report: Report, is_last: bool) -> str | None:
        """Returns the path of --report, if that was given and is still this run's."""
        # Whoever killed `run` may have started it again, while this job and its watcher live on.
        if not self._chosen or (self.is_orphan and self._chosen.is_of_a_later_run(report.started)):
            return None
        self._chosen.write(report, is_last)
        return self._chosen.path


def _save_page(report: Report, *report_paths: str | None) -> str:
    """Returns what to say of it."""
    from ray_memory_exporter.run import page_files  # The job's start does not wait for this.

    try:
        return f"Page: {page_files.write_beside(report, [each for each in report_paths if each])}"
    except Exception as error:  # Whatever it is, it must not cost the verdict or the gate's status.
        return f"Cannot write the run's page: {getattr(error, 'strerror', None) or repr(error)}"
