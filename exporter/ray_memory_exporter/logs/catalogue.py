"""Reads `signatures.yaml`, whose head explains the format, and users' own patterns."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

import yaml

from ray_memory_exporter.support.errors import UserError

if sys.version_info >= (3, 11):
    from re import _parser as regex_parser  # type: ignore[attr-defined]
else:
    import sre_parse as regex_parser

Source = Literal["worker", "raylet.out", "raylet.err", "raylet.events"]
Level = Literal["kill", "error", "warning", "clue", "fact"]

_CALL = re.compile(
    r"""\braise [\w.]+\(|(?:^|\s\s)assert\s|\b(?:print|warn|log\w{0,9}\.\w+)\(\s*f?["']"""
)
_STRING_OR_COMMENT = re.compile(
    r"""(?:^|\s\s)(?:(?:el)?if |# |(?:[\w.]+ ?\+?= ?\(?)?f?["'](?!,))"""
)
_RAISED = re.compile(r"\w(?:Error|Exception)\)?: ")
_FIGURE_OR_KEY = re.compile(r"\d|^\w+[\"']?: ?[\"']?\w+$")
_TIME = re.compile(r"\d\d:\d\d:\d\d")
_FIELD = re.compile(r"\{([^{}]*)\}")
# Every repeat is bounded, so that no line can make a message expensive.
NUMBER = r"\d{1,20}(?:\.\d{1,20})?(?:e[-+]\d\d)?"
_UNIT = r"(?: ?(?:[KMGTP]i?B?|kB|bytes|B))?"
_GAPS = {"...": ".{0,300}?", "....": ".{0,2000}?"}
_OFTEN_ESCAPED = re.compile("[\n'\"<>]")
_SCALES = {"": 1, "gib": 1 << 30, "kib": 1 << 10, "percent": 0.01}
_SHORTEST_ANCHOR = 3


@dataclass(frozen=True)
class Message:
    """One wording, in the catalogue's template language."""

    template: str
    anchor: str = ""  # text that every match contains

    def regex(self, literal: Callable[[str], str] = re.escape, number: str = NUMBER) -> str:
        parts = _FIELD.split(self.template)
        return "".join(
            _field_regex(part, literal, number) if index % 2 else literal(part)
            for index, part in enumerate(parts)
        )

    def numbers(self, fields: Mapping[str, str]) -> dict[str, float]:
        """The numeric fields of a match, in bytes or as ratios."""
        values = {}
        for field in _FIELD.findall(self.template):
            name, _, kind = field.partition(":")
            if name in fields and kind == "size":
                values[name] = parse_size(fields[name])
            elif name in fields and kind in _SCALES:
                values[name] = round(float(fields[name]) * _SCALES[kind], 9)
        return values


@dataclass(frozen=True)
class Signature:
    name: str
    event: str = ""
    source: Source = "worker"
    cause: str = ""
    level: Level = "warning"
    counts: bool = True
    messages: tuple[Message, ...] = ()
    details: tuple[Message, ...] = ()
    each: Message | None = None
    unless: tuple[str, ...] = ()
    line: str = ""
    # A user's signature has a regular expression instead of messages.
    pattern: re.Pattern[str] | None = None
    pattern_anchor: str = ""


def _field_regex(field: str, literal: Callable[[str], str], number: str) -> str:
    if field in _GAPS:
        return _GAPS[field]
    if "|" in field:
        return f"(?:{'|'.join(literal(choice) for choice in field.split('|'))})"
    name, _, kind = field.partition(":")
    body = {
        "size": number + _UNIT,
        "word": r"\S{1,200}?",
        "text": ".{0,200}?",
        "end": r"(?!\d)",
    }.get(kind, number)
    return f"(?P<{name}>{body})" if name else f"(?:{body})"


def is_source_code(before: str, message: str) -> bool:
    """Whether a message stands in the code that would print it, as a traceback shows it."""
    if _RAISED.search(before):  # after the code, even if the paste has lost its line breaks
        return False
    if _CALL.search(before):
        return True
    # Programs print quoted text too, but only code has a message without its figures.
    quote = _STRING_OR_COMMENT.search(before)
    return bool(
        quote and not _FIGURE_OR_KEY.search(message) and not _TIME.search(before, quote.end())
    )


def parse_size(text: str) -> float:
    """Ray and PyTorch both mean powers of 1024, whether they write GB or GiB."""
    digits = text.rstrip("KMGTPikBbytes ")
    unit = text[len(digits) :].strip()[:1].upper()
    return float(digits) * (1 << 10 * (" KMGTP".find(unit) if unit not in ("", "B") else 0))


@functools.cache
def builtin_signatures() -> tuple[Signature, ...]:
    text = resources.files(__package__).joinpath("signatures.yaml").read_text("utf-8")
    causes = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    anchors = causes.pop("anchors")
    return tuple(
        _signature(cause, entry, anchors) for cause, entries in causes.items() for entry in entries
    )


def _signature(cause: str, entry: dict[str, Any], anchors: list[str]) -> Signature:
    converted: dict[str, Any] = {
        "messages": tuple(Message(text, _anchor(text, anchors)) for text in entry["messages"]),
        "details": tuple(Message(text) for text in entry.get("details", ())),
        "each": Message(entry["each"]) if "each" in entry else None,
        "unless": tuple(entry.get("unless", ())),
    }
    return Signature(cause=cause, **entry | converted)


def _anchor(template: str, listed: list[str]) -> str:
    """Returns text that every match of the template contains."""
    fixed_text = _FIELD.sub("\n", template)
    longest = max(_OFTEN_ESCAPED.split(fixed_text), key=len)
    return next((anchor for anchor in listed if anchor in fixed_text), longest)


def user_signature(event: str, pattern: str) -> Signature:
    """A regular expression from the config, to be searched for in each line of a worker's log."""
    try:
        compiled, parsed = re.compile(pattern), regex_parser.parse(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(
            f"the pattern {pattern!r} of event {event!r} is not a regular expression: {error}"
        ) from None
    if parsed.getwidth()[0] == 0:
        raise UserError(
            f"the pattern {pattern!r} of event {event!r} matches the empty string;"
            " make it match some text of the line"
        )
    anchor = "" if compiled.flags & re.IGNORECASE else max(_required_text(parsed), key=len)
    return Signature(
        name=event,
        event=event,
        pattern=compiled,
        pattern_anchor=anchor if len(anchor) >= _SHORTEST_ANCHOR else "",
    )


def _required_text(parsed: Any) -> list[str]:
    """The runs of plain characters that every match of a parsed expression contains."""
    runs = [""]
    for operation, argument in parsed:
        # U+FFFD stands for any invalid byte, so the raw line need not contain it.
        if operation is regex_parser.LITERAL and chr(argument).isprintable() and argument != 0xFFFD:
            runs[-1] += chr(argument)
            continue
        if operation is regex_parser.SUBPATTERN and not argument[1] & re.IGNORECASE:
            runs += _required_text(argument[3])
        runs.append("")
    return runs
