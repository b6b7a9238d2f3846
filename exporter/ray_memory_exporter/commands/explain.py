"""`ray-memory-exporter explain`: says why a run died, from its log."""

import argparse
import json
import shutil
import sys
import time
from dataclasses import replace

from ray_memory_exporter.explain import report
from ray_memory_exporter.explain.evidence import Evidence
from ray_memory_exporter.explain.inputs import Input
from ray_memory_exporter.explain.verdict import decide
from ray_memory_exporter.incidents import reading
from ray_memory_exporter.text import size

_PROGRESS_INTERVAL = 0.25
_WIDEST = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        nargs="?",
        default="-",
        metavar="FILE",
        help="a log, a pasted bug report, a gzip file, a Ray session folder or an incident file;"
        " - or nothing for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.input == "-" and sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D on an empty line.", file=sys.stderr)
    warnings: list[str] = []
    source, evidence = Input(args.input, warnings.append), Evidence()
    progress, incident = _Progress(source), None
    try:
        for log in source.logs():
            if not log.name:  # a single input
                incident, chunks = reading.recognise(log.chunks, source.name)
                log = replace(log, chunks=chunks)
            evidence.read(log, progress.show)
    finally:
        progress.clear()
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)
    verdict = decide(evidence)
    if args.json:
        print(json.dumps(reading.as_json(incident) if incident else verdict.as_json()))
        return 0
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else None
    paragraphs = reading.paragraphs(incident) if incident else report.paragraphs(verdict, evidence)
    text = report.render(paragraphs, width)
    encoding = sys.stdout.encoding or "utf-8"  # a Windows console or LANG=C cannot show it all
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


class _Progress:
    """One line on a terminal, rewritten in place, for inputs that take a while."""

    def __init__(self, source: Input) -> None:
        self._source = source
        self._on_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + _PROGRESS_INTERVAL
        self._length = 0

    def show(self) -> None:
        if not self._on_terminal or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _PROGRESS_INTERVAL
        done, total = self._source.bytes_read, self._source.size
        share = f" of {size(total)} ({done / total:.0%})" if total >= done > 0 else ""
        self._write(f"Read {size(done)}{share}")

    def clear(self) -> None:
        if self._length:
            self._write("")

    def _write(self, text: str) -> None:
        print(text.ljust(self._length), end="\r", file=sys.stderr, flush=True)
        self._length = len(text)
