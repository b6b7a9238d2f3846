"""Undoes what happens to a log on its way into a file or a bug report."""

import html
import json
import re
from dataclasses import dataclass

from ray_memory_exporter.explain.wraps import Numbered, unwrap

_LONGEST_LINE = 16_000
_JSON_TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload", "line")
_TIMESTAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:?\d\d)"
# Markdown's quotes, container runtimes, Compose, kubectl, pytest, and boxes around tracebacks.
_MARGIN = re.compile(
    rf"(?: {{0,8}}(?:>|&gt;) ?|{_TIMESTAMP} (?:std(?:out|err) [FP] )?|[\w.@-]{{0,100}} {{1,20}}\| "
    r"|\[pod/\S{1,200}\] |E {3}|│ ?){1,8}"
)
_LINE_NUMBER = re.compile(r" {0,8}L?(\d{1,9})([.:)→|] ?| ?\| ?|[ \t]|$)")
_TABLE_ROW = re.compile(r" *\d+\s+\d+\.\d+(?:Gi?B)?(?:\s|$)")
_ESC = r"(?:\x1b|\^\[|#033|\\+(?:033|x1[bB]|u001[bB]|e)|\ufffd|␛|←|<0x1b>|ESC)"
_COLOUR = re.compile(
    rf"{_ESC}\[[\d;?]{{0,40}}[A-Za-z]|\[\d{{1,3}}(?:;\d{{1,3}}){{0,9}}m"
    r"|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)"
)
_ESCAPE = re.compile(r"""\\{1,8}(?:u([0-9a-fA-F]{4})|([nrt"'/_*\[\]()#<>]))""")
_WINDOWS_PATH = re.compile(r"\b[A-Z]:\\[A-Za-z]{2}")
_ENTITY = re.compile(r"&(?:amp;)*(?:[a-z]{2,6}|#\d{1,5}|#x[0-9a-fA-F]{1,4});")
_AUTOMATIC_LINK = re.compile(r"\[([^][]{1,300})\]\(https?://[^()\s]{1,300}\)")
_PID = r"pid=(\d{1,7})(?:, ip=[^()]{1,80})?\)"
_PREFIX = re.compile(
    rf"\s*(?:\((?:((?:[^()]|\([^()]{{0,80}}\)){{1,200}}?) )?{_PID}"
    rf"|\((?:raylet|autoscaler|gcs_server)[^()]{{0,80}}\)|\[rank ?\d+\]:|{_TIMESTAMP} ) ?"
)
# A progress bar does not end its line, so another process's line can start in the middle of it.
_PREFIX_WITHIN = re.compile(rf"\([A-Za-z_][^() ]{{0,100}} {_PID}")
_REPEATED = re.compile(r" ?\[repeated (\d{1,9})x across cluster\](?: \(Ray deduplicates.*)?")
_LOOKALIKES = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None, "\xad": None}
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\u2013\u2014", "-")
)


@dataclass(frozen=True, slots=True)
class Line:
    row: int  # where it starts in the text that was given, from 0
    text: str
    prefixed: bool = False  # so a program wrote it, not a person
    writer: str = ""
    pid: int | None = None
    repeats: int = 1


def tidy(text: str) -> list[Line]:
    """Returns the lines as their programs wrote them.

    Margins, JSON, escapes and wraps can have been added in any order, so each is undone repeatedly.
    """
    lines = [(row, line.removesuffix("\r")) for row, line in enumerate(text.split("\n"))]
    if "\n" not in text.rstrip("\n"):
        lines = list(enumerate(text.split("\r")))
    lines = _without_margins(
        _from_json(_without_margins(lines, keep_wrapped=True)), keep_wrapped=True
    )
    lines = _without_margins(_from_json(_without_margins(unwrap(lines))), keep_wrapped=True)
    plain = [(row, piece) for row, line in lines for piece in _plain(line)]
    if plain != lines:
        plain = unwrap(_without_margins(plain, keep_wrapped=True))
    plain = [(row, piece) for row, line in _without_margins(plain) for piece in _plain(line)]
    return [found for row, line in plain for found in _split_prefixes(row, line.rstrip())]


def _without_margins(lines: Numbered, keep_wrapped: bool = False) -> Numbered:
    """Removes line numbers, quote marks and container prefixes from the start of each line.

    With `keep_wrapped`, a margin stays if the next line has none. That line may be the rest of a
    wrapped one, which `unwrap` can tell only while the first piece has its full width.
    """
    for _ in range(2):
        numbered, lines = lines, _without_line_numbers(lines)
        margins = [_MARGIN.match(text) for _, text in lines]
        for index, margin in enumerate(margins):
            if not margin:
                continue
            wrapped = index + 1 < len(lines) and lines[index + 1][1].strip("`~ ")
            if not (keep_wrapped and wrapped and not margins[index + 1]):
                lines[index] = (lines[index][0], margin.string[margin.end() :])
        if lines == numbered:
            break
    return lines


def _without_line_numbers(lines: Numbered) -> Numbered:
    """Removes numbers that count up from line to line, unless they are the pids of a table."""
    found = {
        (index, int(match[1]), match[2].strip()): match.end()
        for index, (_, text) in enumerate(lines)
        if (match := _LINE_NUMBER.match(text))
    }
    no_rows = {key for key in found if not _TABLE_ROW.match(lines[key[0]][1])}
    in_a_run = {
        (index, number, mark)
        for index, number, mark in found
        if {(index + 1, number + 1, mark), (index - 1, number - 1, mark)} & no_rows
    }
    # Numbered lines with others between them were wrapped afterwards: that is undone first.
    numbers = {(number, mark) for _, number, mark in no_rows}
    apart = sum((number + 1, mark) in numbers for _, number, mark in no_rows - in_a_run)
    result = list(lines)
    if apart <= max(1, len(in_a_run) / 10):
        for key in in_a_run:
            row, text = lines[key[0]]
            result[key[0]] = (row, text[found[key] :])
    return result


def _from_json(lines: Numbered) -> Numbered:
    """Takes the text out of JSON records, and joins those that a container runtime has split."""
    result: Numbered = []
    unfinished = False
    for row, text in lines:
        found = _json_text(text) if text.lstrip()[:1] in ("{", '"') else None
        if found is None:
            result.append((row, text))
            unfinished = False
            continue
        pieces = [(row, piece.removesuffix("\r")) for piece in found.removesuffix("\n").split("\n")]
        if unfinished:
            pieces[0] = (result[-1][0], result.pop()[1] + pieces[0][1])
        result += pieces
        unfinished = len(found) >= 16_000 and not found.endswith("\n") and len(pieces[-1][1]) < 1e5
    return result


def _json_text(text: str) -> str | None:
    try:
        plain = html.unescape(text) if "{&quot;" in text else text
        value = json.loads(plain.strip().rstrip(","), strict=False)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, str):  # a notebook's output; without the newline it may be source code
        return value if value.endswith("\n") else None
    if not isinstance(value, dict):
        return None
    texts = [value[key] for key in _JSON_TEXT_KEYS if isinstance(value.get(key), str)]
    # Kubernetes puts its evidence beside the message.
    return texts[0] if texts and "reason" not in value else None


def _plain(text: str) -> list[str]:
    """Removes colour codes and escapes. An escaped newline makes two lines."""
    if "&" in text:
        text = _ENTITY.sub(lambda match: html.unescape(html.unescape(match[0])), text)
    if not text.isascii():
        text = text.translate(_LOOKALIKES)
    if "\\" in text and not _WINDOWS_PATH.search(text):
        text = _ESCAPE.sub(_unescape, text)
    if "](http" in text:
        text = _AUTOMATIC_LINK.sub(r"\1", text)
    if "[" in text or "\x1b" in text:
        text = _COLOUR.sub("", text)
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _unescape(match: re.Match[str]) -> str:
    if match[1]:
        return chr(int(match[1], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(match[2], match[2])


def _split_prefixes(row: int, text: str) -> list[Line]:
    """Parts Ray's prefixes from a line's text, and splits a line that has several writers."""
    lines: list[Line] = []
    start = 0
    while start < len(text) or not lines:
        first, writer, pid = start, "", None
        while prefix := _PREFIX.match(text, start):
            start = prefix.end()
            if "(" in prefix[0]:  # the innermost one wrote the line
                writer, pid = prefix[1] or "", int(prefix[2]) if prefix[2] else None
        end = min(len(text), start + _LONGEST_LINE)
        if end < len(text):
            end = max(text.rfind(" ", start, end), end - 1000)
        if text.find(" pid=", start, end) >= 0 and (
            within := _PREFIX_WITHIN.search(text, start + 1, end)
        ):
            end = within.start()
        body, repeats = text[start:end], 1
        if "[repeated " in body and (repeated := _REPEATED.search(body)):
            body, repeats = body[: repeated.start()] + body[repeated.end() :], int(repeated[1])
        lines.append(Line(row, body, start > first, writer, pid, repeats))
        start = end
    return lines
