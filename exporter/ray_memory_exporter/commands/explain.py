"""`ray-memory-exporter explain`: says why a run died, from its log."""

import argparse
import itertools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from ray_memory_exporter.deaths import incident_file
from ray_memory_exporter.deaths.incident_verdict import verdict_on
from ray_memory_exporter.deaths.store import each_once, incident_files, read_summaries
from ray_memory_exporter.deaths.verdict import Verdict
from ray_memory_exporter.explain import from_log
from ray_memory_exporter.explain.evidence import Evidence
from ray_memory_exporter.explain.inputs import Input
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import size

_PROGRESS_INTERVAL = 0.25
_WIDEST = 100
_INCIDENT = re.compile(rb'\s*\{.*"format"\s*:\s*"ray-memory-exporter\\?/incident"', re.DOTALL)
_LARGEST_INCIDENT = 8 * incident_file.MAX_BYTES  # It may have been indented since.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        nargs="?",
        default="-",
        metavar="FILE",
        help="a log, a pasted bug report, a gzip file, a Ray session folder, an incident file or"
        " their folder; - or nothing for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.input == "-" and sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D on an empty line.", file=sys.stderr)
    warnings: list[str] = []
    try:
        verdict = explain(args.input, warnings.append)
    finally:
        for warning in warnings:
            print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        print(json.dumps(verdict.death.as_json()))
        return 0
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else None
    text = verdict.text(width)
    encoding = sys.stdout.encoding or "utf-8"  # a Windows console or LANG=C cannot show it all
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def explain(argument: str, warn: Callable[[str], None]) -> Verdict:
    if paths := incident_files(argument):
        return _newest_incident(paths, warn)
    source, evidence = Input(argument, warn), Evidence()
    progress = _Progress(source)
    try:
        for log in source.logs():
            head = next(log.chunks, b"")
            chunks = itertools.chain([head], log.chunks)
            if not log.name and _INCIDENT.match(head):
                return _incident(chunks, source.name)
            evidence.read(replace(log, chunks=chunks), progress.show)
    finally:
        progress.clear()
    return from_log.verdict_on(evidence)


def _incident(chunks: Iterator[bytes], name: str) -> Verdict:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > _LARGEST_INCIDENT:
            raise UserError(f"{name} is too large to be one incident file")
    return verdict_on(incident_file.parse(bytes(content), name))


def _newest_incident(paths: list[str], warn: Callable[[str], None]) -> Verdict:
    summaries = read_summaries(paths)
    newest, *earlier = each_once(summaries) or paths[-1:]
    verdict = explain(newest, warn)
    verdict.facts.append(("File", newest))
    verdict.footnotes = [
        ("Earlier", f"{os.path.basename(path)}: {summaries[path].verdict.partition('. ')[0]}")
        for path in earlier
    ]
    for path in sorted(set(paths) - {newest, *summaries}):
        warn(f"skipped {os.path.basename(path)}, which cannot be read")
    return verdict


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
