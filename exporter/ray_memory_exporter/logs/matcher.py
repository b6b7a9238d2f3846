"""Finds the catalogue's messages in blocks of log lines: one prefilter pass, then a confirm."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ray_memory_exporter.logs.catalogue import Message, Signature, Source, is_source_code
from ray_memory_exporter.logs.finder import finder
from ray_memory_exporter.model.readings import KilledWorker
from ray_memory_exporter.support.text import OWN_LINE, label

_REPORTED_VALUES = ("used_bytes", "threshold_ratio")
# What Ray puts before a line that it copies to a driver. The original is counted in its own file.
_COPY_PREFIX = re.compile(
    r"\((?:(?:[^()]|\([^()]{0,80}\)){1,200} )?pid=\d+(?:, ip=[^()]{1,80})?\)|\(raylet\b"
)
_STEP_LINES_TRIED = 16
_PREFIX_REACH = 4096  # a progress bar may come first
# vLLM's subprocesses write the same shape of prefix, but theirs are originals.
_VLLM_PREFIX = re.compile(
    r"\((?:EngineCore|APIServer|ApiServer|VllmWorker|Worker_[A-Z]{2,3}\d)[^()]{0,60} pid=\d+\)"
    r"|\([^()]{1,60} pid=\d+\)\x1b\[0;0m"
)
# `name:0.5`, `name:np.float64(0.5)`, `'name': 0.5` and a table's `name 0.5`.
_CLIP_RATIO = re.compile(
    r"_length/clip_ratio[\"']?[:= ] {0,40}(?:[\w.]{1,20}\()?"
    r"(\d(?:\.\d{1,30})?(?:e-\d{1,3})?)(?![\d.])"
)
# Not `filtered_response_length/...` or `val/response_length/...`: those are other figures.
_SEQUENCE = re.compile(r"(?<![_/])(?:prompt|response)$")


@dataclass(frozen=True)
class Hit:
    event: str
    count: int  # events; 0 for a line that only carries values or pids
    line: bytes
    values: Mapping[str, float] = field(default_factory=dict)
    pids: tuple[int, ...] = ()
    killed: tuple[KilledWorker, ...] = ()


class Matcher:
    """Holds no state between blocks, so one matcher serves every file of its source."""

    def __init__(
        self, signatures: Iterable[Signature], source: Source, *stands_in_for: Source
    ) -> None:
        sources = source, *stands_in_for
        live = [each for each in signatures if each.event and each.source in sources]
        # The event log has a kill's victims, but not the line of raylet.out that counts them.
        self._counts_victims = "raylet.out" in stands_in_for
        self._from_worker = source == "worker"
        self._wordings = [(each, message) for each in live for message in each.messages]
        self._user_patterns = [(each, each.pattern) for each in live if each.pattern]
        self._regexes: dict[str, re.Pattern[str]] = {}

        wordings_of: dict[str, list[int]] = {}
        for index, (_, message) in enumerate(self._wordings):
            wordings_of.setdefault(message.anchor, []).append(index)
        self._wordings_of_anchor = list(wordings_of.values())
        gauges = {message.anchor for each, message in self._wordings if each.level == "fact"}
        self._gauge_anchors = {i for i, anchor in enumerate(wordings_of) if anchor in gauges}
        # Only leftmost matching gets the library's SIMD search, but it hides overlapping anchors.
        self._find_lines = finder(wordings_of)
        self._find_anchors = finder(wordings_of, overlapping=True)

        user_anchors = {each.pattern_anchor for each, _ in self._user_patterns}
        self._every_line = "" in user_anchors
        self._find_user_lines = (
            finder(user_anchors) if user_anchors and not self._every_line else None
        )

    def scan(self, block: bytes) -> list[Hit]:
        """The hits in a block of whole lines, in order, and then its latest clip ratios.

        At most one hit of a line has a count.
        """
        found = self._find_lines(block)
        starts = [start for anchor, start, _ in found if anchor not in self._gauge_anchors]
        # A trainer's log is mostly step lines, and a gauge needs only the last of them.
        steps = [start for anchor, start, _ in found if anchor in self._gauge_anchors]
        if self._find_user_lines:
            found = self._find_user_lines(block)
            starts = sorted(starts + [start for _, start, _ in found])
        lines = block.split(b"\n") if self._every_line else _lines_at(block, starts)
        hits = [hit for line in lines if line and (hit := self._confirm(line.rstrip(b"\r")))]
        return hits + _latest_clip_ratios(list(_lines_at(block, steps[-_STEP_LINES_TRIED:])))

    def _confirm(self, line: bytes) -> Hit | None:
        text = line.decode("utf-8", "replace")
        found = self._find_anchors(line)
        indexes = sorted({i for anchor, _, _ in found for i in self._wordings_of_anchor[anchor]})
        wordings = [self._wordings[index] for index in indexes]
        if not self._from_worker:
            return self._raylet_hit(line, text, wordings)
        event, end, values = self._first_event(text, wordings)
        return Hit(event, 1, line, values) if event and not _is_copy(text, end) else None

    def _regex(self, message: Message) -> re.Pattern[str]:
        if message.template not in self._regexes:
            self._regexes[message.template] = re.compile(message.regex(_literal), re.ASCII)
        return self._regexes[message.template]

    def _search(self, signature: Signature, message: Message, text: str) -> re.Match[str] | None:
        match = self._regex(message).search(text)
        return None if match and any(word in text for word in signature.unless) else match

    def _first_event(
        self, text: str, wordings: list[tuple[Signature, Message]]
    ) -> tuple[str, int, dict[str, float]]:
        """The event that a line counts as, if any, where its match ends, and the size asked for."""
        for signature, message in wordings:
            if signature.counts and (match := self._search(signature, message, text)):
                if is_source_code(text[max(0, match.start() - 200) : match.start()], match[0]):
                    break
                asked = message.numbers(match.groupdict()).get("asked_bytes")
                return signature.event, match.end(), {"asked_bytes": asked} if asked else {}
        for signature, pattern in self._user_patterns:
            if match := pattern.search(text):
                return signature.event, match.end(), {}
        return "", 0, {}

    def _raylet_hit(
        self, line: bytes, text: str, wordings: list[tuple[Signature, Message]]
    ) -> Hit | None:
        """Merges all wordings on a line into one hit, since some Rays put a whole kill on one."""
        event, count = "", 0
        values: dict[str, float] = {}
        pids: list[int] = []
        killed: list[KilledWorker] = []
        for signature, message in wordings:
            match = self._search(signature, message, text)
            if not match or event not in ("", signature.event):
                continue
            event = signature.event
            numbers = message.numbers(match.groupdict())
            if signature.counts and not count:
                count = int(numbers.get("victims", 1))
            values = {name: numbers[name] for name in _REPORTED_VALUES if name in numbers} | values
            if "pid" in numbers or signature.each:
                wording = signature.each or message
                for victim in self._regex(wording).finditer(text, match.start()):
                    figures = wording.numbers(victim.groupdict())
                    pids.append(int(figures["pid"]))
                    if "bytes" in figures:
                        task = _task_before(text, victim.start("pid"))
                        killed.append(KilledWorker(pids[-1], task, int(figures["bytes"])))
        if not event:
            return None
        if self._counts_victims and not count:
            count = len(set(pids))
        return Hit(event, count, line, values, tuple(dict.fromkeys(pids)), tuple(killed))


def _task_before(text: str, pid_position: int) -> str:
    _, found, rest = text[max(0, pid_position - 1500) : pid_position].rpartition("name=")
    return label(rest.partition(", ")[0].removesuffix(".__init__")) if found else ""


def _lines_at(block: bytes, positions: list[int]) -> Iterator[bytes]:
    end = -1
    for position in positions:
        if position > end:
            end = block.find(b"\n", position)
            if end < 0:
                end = len(block)
            yield block[block.rfind(b"\n", 0, position) + 1 : end]


def _literal(text: str) -> str:
    """A message inside a `repr` or JSON has its quotes escaped."""
    return re.sub("['\"]", r"\\\\{0,3}\g<0>", re.escape(text))


def _is_copy(text: str, message_end: int) -> bool:
    if "x across cluster]" in text or OWN_LINE in text[:message_end]:
        return True
    if "pid=" not in text and "(raylet" not in text:
        return False
    prefix = _COPY_PREFIX.search(text, 0, min(message_end, _PREFIX_REACH))
    return prefix is not None and not _VLLM_PREFIX.match(text, prefix.start())


def _latest_clip_ratios(lines: list[bytes]) -> list[Hit]:
    ratios: dict[str, float] = {}
    latest = b""
    for line in reversed(lines):
        text = line.decode("utf-8", "replace")
        for match in _CLIP_RATIO.finditer(text):
            sequence = _SEQUENCE.search(text, max(0, match.start() - 8), match.start())
            if sequence and float(match[1]) <= 1 and not _is_copy(text, match.start()):
                ratios.setdefault(sequence[0], float(match[1]))
                latest = latest or line
        if len(ratios) == 2:
            break
    return [Hit("clip_ratio", 0, latest.rstrip(b"\r"), ratios)] if ratios else []
