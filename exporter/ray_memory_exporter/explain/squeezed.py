"""Matches the catalogue on text without whitespace or quotes, which pasting does not preserve."""

import functools
import re
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from ray_memory_exporter.explain.paste import Line
from ray_memory_exporter.logs.catalogue import NUMBER, Message, Signature, builtin_signatures
from ray_memory_exporter.logs.finder import Finder, finder

_DROPPED = " \t\n\r\f\v'\"`\\*<>"
_DROP = str.maketrans("", "", _DROPPED)
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)[ \t]+(?=\d)")
_KEPT = re.compile(f"[^{re.escape(_DROPPED)}]|{_BETWEEN_NUMBERS.pattern}")
_GAP = "\0"  # stays between two numbers on a line; a newline stays between two on different lines
# A line break may split a number, but it is crossed only if the message fails to match otherwise.
_WRAPPED_NUMBER = r"\d{1,20}(?:[\n\0]\d{1,20})??(?:\.\d{1,20}(?:[\n\0]\d{1,20})??)?(?:e[-+]\d\d)?"
_ESCAPED_SIGNS = re.compile(r"u00(?:3[ce]|2[27])|&(?:[gl]t|quot|apos|#39|#x27);")
_MOST_MATCHES = 500  # of one message, at each end of a passage
_SKIM_REACH = 500


def squeeze(text: str) -> str:
    return _BETWEEN_NUMBERS.sub(_GAP, text).translate(_DROP)


@functools.cache
def pattern(message: Message) -> re.Pattern[str]:
    number = NUMBER if message.template.startswith("{") else _WRAPPED_NUMBER
    return re.compile(message.regex(_literal, number), re.ASCII | re.DOTALL)


def _literal(text: str) -> str:
    return re.sub(r"(?<=\d)(?=\d)", r"\\n?", re.escape(squeeze(text)))


def fields(match: re.Match[str]) -> dict[str, str]:
    return {
        name: text.replace("\n", "").replace(_GAP, "") for name, text in match.groupdict().items()
    }


@functools.cache
def wordings() -> list[tuple[Signature, Message, str]]:
    """Returns each message that `explain` reads, in order, with its squeezed anchor."""
    return [
        (signature, message, squeeze(message.anchor))
        for signature in builtin_signatures()
        for message in signature.messages
        if signature.level != "fact"
    ]


class Squeezed:
    """Lines run together, with the way back from a position to a line and a column."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        pieces = [squeeze(line.text) for line in lines]
        last = 0
        for index, piece in enumerate(pieces):
            if index and piece[:1].isdigit() and pieces[last][-1:].isdigit():
                pieces[last] += "\n"
            last = index if piece else last
        self.text = "".join(pieces)
        self._columns: dict[int, array[int]] = {}
        self._starts = [0, *accumulate(map(len, pieces))]

    def matches(self) -> Iterator[tuple[Signature, Message, re.Match[str]]]:
        for signature, message, anchor in wordings():
            if anchor in self.text:
                found = list(pattern(message).finditer(self.text))
                if signature.cause != "token_overflow":  # the only messages that are counted
                    del found[_MOST_MATCHES:-_MOST_MATCHES]
                yield from ((signature, message, match) for match in found)

    def line_at(self, position: int) -> int:
        return min(bisect_right(self._starts, position), len(self.lines)) - 1

    def start_of(self, index: int) -> int:
        return self._starts[min(index, len(self.lines))]

    def locate(self, position: int) -> tuple[int, int]:
        index = self.line_at(position)
        text, wanted = self.lines[index].text, position - self._starts[index]
        if index not in self._columns:
            self._columns[index] = array("I", [kept.start() for kept in _KEPT.finditer(text)])
        columns = self._columns[index]
        return index, columns[wanted] if wanted < len(columns) else len(text)


def skim(before: bytes, block: bytes, after: bytes) -> Counter[Signature]:
    """Counts the messages in a block quickly and roughly, to tell whether it is worth reading."""
    dropped = _DROPPED.encode()
    head, body = before[-_SKIM_REACH:].translate(None, dropped), block.translate(None, dropped)
    text = head + body + after[:_SKIM_REACH].translate(None, dropped)
    find, candidates = _anchors()
    counts: Counter[Signature] = Counter()
    counted_to = 0
    for anchor, start, end in find(text):
        if start < counted_to or not len(head) <= start < len(head) + len(body):
            continue
        window_start = max(counted_to, start - _SKIM_REACH)
        left, right = (
            _ESCAPED_SIGNS.sub("", part.decode("utf-8", "replace"))
            for part in (text[window_start:start], text[start : end + _SKIM_REACH])
        )
        for signature, message in candidates[anchor]:
            match = pattern(message).search(left + right)
            if match and match.start() <= len(left) + end - start:
                counts[signature] += 1
                counted_to = start + len(right[: max(0, match.end() - len(left))].encode())
                break
    return counts


@functools.cache
def _anchors() -> tuple[Finder, list[list[tuple[Signature, Message]]]]:
    candidates: dict[str, list[tuple[Signature, Message]]] = {}
    for signature, message, anchor in wordings():
        if not signature.line:  # Its words alone are too common to make a block worth reading.
            candidates.setdefault(anchor, []).append((signature, message))
    return finder(candidates, overlapping=True), list(candidates.values())
