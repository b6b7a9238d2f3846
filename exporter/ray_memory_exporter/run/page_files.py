"""Writes pages: beside a run's report, and where `report --html` says."""

import contextlib
import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ray_memory_exporter.run import page, report_files
from ray_memory_exporter.run.report import Report
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable
from ray_memory_exporter.views.web.single_file import START

if TYPE_CHECKING:  # Only a run that died pays for the import.
    from ray_memory_exporter.deaths.incident import Incident


def write_beside(report: Report, report_paths: Sequence[str]) -> str:
    """Writes the page beside each copy of the report that allows it. Returns the last such path."""
    content, written = page.of_run(report, _incident_of(report)).encode(), []
    for path in (each for each in report_paths if not report_files.is_stream(each)):
        with contextlib.suppress(OSError):
            # Nobody named this file, so it must not take the place of one of the user's.
            if _is_free_or_a_page(beside := Path(path.removesuffix(".json") + ".html")):
                report_files.write_whole(beside, content)
                written.append(str(beside))
    if written:
        return written[-1]
    if report.exit_status is None:
        raise OSError(errno.EACCES, "there is no place for it beside the report")
    return report_files.rescue(content, ".html")


def draw(source: str, out: str) -> None:
    """Writes the page of a report's or an incident's file to `out`; `-` is standard output."""
    text = report_files.read_text(source)
    try:
        if report_files.is_an_incident(text):
            content = page.of_incident(_parse_incident(text, source)).encode()
        else:
            report = report_files.parse(text, source)
            content = page.of_run(report, _incident_of(report)).encode()
    except (ArithmeticError, ValueError) as error:
        raise UserError(f"{source} is damaged: a figure is out of range ({error})") from None
    if out == "-":
        sys.stdout.buffer.write(content)
        return
    path = Path(os.path.abspath(os.path.expanduser(out)))
    try:
        if out.endswith(os.sep) or path.is_dir():
            raise UserError(f"cannot write --html {out}: it must name a file, not a folder")
        if path.exists() and path.samefile(source):
            raise UserError(f"cannot write --html {out}: that is the file to be drawn")
        if report_files.is_stream(str(path)):
            with path.open("ab") as stream:
                stream.write(content)
            return
        # `report --html run.json` is an easy slip.
        if path.suffix.lower() not in (".html", ".htm") and not _is_free_or_a_page(path):
            raise UserError(
                f"cannot write --html {out}: that file exists, and is no page. The order is"
                " `report FILE --html OUT`"
            )
        report_files.write_whole(path, content)
    except OSError as error:
        raise UserError(f"cannot write --html {out}: {error.strerror}") from None
    print(printable(f"Page: {path}"))


def _is_free_or_a_page(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return file.read(len(START)) in (b"", START.encode())


def _incident_of(report: Report) -> "Incident | None":
    """Returns the incident that the report names, if its file is still there."""
    if report.incident and os.path.isfile(report.incident):
        with contextlib.suppress(UserError):
            return _parse_incident(report_files.read_text(report.incident), report.incident)
    return None


def _parse_incident(text: str, name: str) -> "Incident":
    from ray_memory_exporter.deaths import incident_file

    return incident_file.parse(text.encode(errors="replace"), name)
