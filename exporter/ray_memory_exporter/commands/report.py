"""`report`: shows what a run left, compares two, or draws one as a page."""

import argparse
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

from ray_memory_exporter.run import page_files, report_files, report_text
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="(default: the latest run's)")
    parser.add_argument("--baseline", metavar="FILE", help="an earlier report to compare it with")
    parser.add_argument("--json", action="store_true", help="print the report as it is stored")
    parser.add_argument(
        "--html", metavar="OUT", help="write one page to share; FILE may also be an incident"
    )


def run(args: argparse.Namespace) -> int:
    path = args.file
    if path is None and not (path := next(map(str, report_files.kept()), None)):
        raise UserError(f"no report in {report_files.folder()}; each `run` leaves one there")
    if args.html is not None:
        if args.json or args.baseline:
            raise UserError("--html draws one report, so it cannot go with --json or --baseline")
        page_files.draw(path, args.html)
        return 0
    report = report_files.read(path)
    baseline = None if args.baseline is None else report_files.read(args.baseline)
    if args.json:
        if baseline:
            raise UserError("--json prints one report, so it cannot go with --baseline")
        print(report_files.to_json(report), end="")
        return 0
    _print([f"{report_text.when_and_where(report)}: {report_text.headline(report)}"])
    if baseline:
        _print(
            [f"Baseline, {report_text.when_and_where(baseline)}: {report_text.headline(baseline)}"]
        )
        _print_table(report_text.comparison_rows(report, baseline))
    elif report.groups:
        _print_table(report_text.group_rows(report))
        if len(rows := report_text.method_rows(report)) > 1:
            _print_table(rows, after_a_table=True)
        if report.is_on_a_cluster:
            _print_table(report_text.node_rows(report), after_a_table=True)
    _print(report_text.findings(report))
    if report.notices and not baseline:
        _print(
            ["", "What was said, and how long after the start:", *report_text.notice_lines(report)]
        )
    if report.verdict:
        _print(["", report.verdict, f"Incident: {report.incident}"])
    return 0


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def _print_table(rows: Sequence[Sequence[str]], after_a_table: bool = False) -> None:
    """Without the columns that are empty."""
    name, *figures = (column for column in zip(*rows, strict=True) if any(column[1:]))
    columns = (Column(column[0], justify="right", no_wrap=True) for column in figures)
    table = Table(Column(name[0], overflow="fold"), *columns, box=None, pad_edge=False)
    for row in zip(name[1:], *(column[1:] for column in figures), strict=True):
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(
        *[""] * (not after_a_table), table, ""
    )
