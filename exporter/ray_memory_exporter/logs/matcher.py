"""Finds the catalogue's messages in blocks of log lines: one prefilter pass, then a confirm."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ahocorasick_rs import BytesAhoCorasick, Implementation, MatchKind

from ray_memory_exporter.logs.catalogue import Message, Signature, Source, is_source_code

_REPORTED_VALUES = ("used_bytes", "threshold_ratio")
# What Ray puts before a line that it copies to a driver. The original is counted in its own file.
_COPY_PREFIX = re.compile(
    r"\((?:(?:[^()]|\([^()]{0,80}\)){1,200} )?pid=\d+(?:, ip=[^()]{1,80})?\)|\(raylet\b"
)
_PREFIX_REACH = 4096  # a progress bar may come first
# vLLM's subprocesses write the same shape of prefix, but theirs are originals.
_VLLM_PREFIX = re.compile(
    r"\((?:EngineCore|APIServer|ApiServer|VllmWorker|Worker_[A-Z]{2,3}\d)[^()]{0,60} pid=\d+\)"
    r"|\([^()]{1,60} pid=\d+\)\x1b\[0;0m"
)
# `name:0.5`, `name:np.float64(0.5)`, `'name': 0.5` and a table's `name 0.5`.
_CLIP_RATIO = re.compile(
    r"(prompt|response)_length/clip_ratio[\"']?[:= ] {0,40}(?:[\w.]{1,20}\()?"
    r"(\d(?:\.\d{1,30})?(?:e-\d{1,3})?)(?![\d.])"
)


@dataclass(frozen=True)
class Hit:
    event: str
    count: int  # events; 0 for a line that only carries values or pids
    line: bytes
    values: Mapping[str, float] = field(default_factory=dict)
    pids: tuple[int, ...] = ()


class Matcher:
    """Holds no state between blocks, so one matcher serves every file of its source."""

    def __init__(self, signatures: Iterable[Signature], source: Source) -> None:
        live = [each for each in signatures if each.event and each.source == source]
        self._from_worker = source == "worker"
        self._wordings = [(each, message) for each in live for message in each.messages]
        self._user_patterns = [(each, each.pattern) for each in live if each.pattern]
        self._every_line = any(not each.pattern_anchor for each, _ in self._user_patterns)
        self._regexes: dict[str, re.Pattern[str]] = {}

        wordings_of: dict[str, list[int]] = {
            each.pattern_anchor: [] for each, _ in self._user_patterns if each.pattern_anchor
        }
        for index, (_, message) in enumerate(self._wordings):
            wordings_of.setdefault(message.anchor, []).append(index)
        self._wordings_of_anchor = list(wordings_of.values())
        anchors = [anchor.encode() for anchor in wordings_of]
        # Only leftmost matching gets the library's SIMD search, but it hides overlapping anchors.
        self._find_lines = BytesAhoCorasick(anchors, MatchKind.LeftmostFirst, Implementation.DFA)
        self._find_anchors = BytesAhoCorasick(anchors, MatchKind.Standard, Implementation.DFA)

    def scan(self, block: bytes) -> list[Hit]:
        """The hits in a block of whole lines, in order. At most one hit of a line has a count."""
        hits: list[Hit] = []
        for line in block.split(b"\n") if self._every_line else self._candidates(block):
            if line:
                hits += self._confirm(line.rstrip(b"\r"))
        return hits

    def _candidates(self, block: bytes) -> Iterator[bytes]:
        end = -1
        for _, start, _ in self._find_lines.find_matches_as_indexes(block):
            if start > end:
                end = block.find(b"\n", start)
                if end < 0:
                    end = len(block)
                yield block[block.rfind(b"\n", 0, start) + 1 : end]

    def _confirm(self, line: bytes) -> list[Hit]:
        text = line.decode("utf-8", "replace")
        found = self._find_anchors.find_matches_as_indexes(line, overlapping=True)
        indexes = sorted({i for anchor, _, _ in found for i in self._wordings_of_anchor[anchor]})
        wordings = [self._wordings[index] for index in indexes]
        return (self._worker_hits if self._from_worker else self._raylet_hits)(line, text, wordings)

    def _regex(self, message: Message) -> re.Pattern[str]:
        if message.template not in self._regexes:
            self._regexes[message.template] = re.compile(message.regex(_literal), re.ASCII)
        return self._regexes[message.template]

    def _search(self, signature: Signature, message: Message, text: str) -> re.Match[str] | None:
        match = self._regex(message).search(text)
        return None if match and any(word in text for word in signature.unless) else match

    def _worker_hits(
        self, line: bytes, text: str, wordings: list[tuple[Signature, Message]]
    ) -> list[Hit]:
        hits = []
        ratios = _clip_ratios(text) if "/clip_ratio" in text else {}
        if ratios and not _is_copy(text, text.index("/clip_ratio")):
            hits.append(Hit("clip_ratio", 0, line, ratios))
        event, end = self._first_event(text, wordings)
        if event and not _is_copy(text, end):
            hits.append(Hit(event, 1, line))
        return hits

    def _first_event(self, text: str, wordings: list[tuple[Signature, Message]]) -> tuple[str, int]:
        """The event that a line counts as, if any, and where its match ends."""
        for signature, message in wordings:
            if signature.counts and (match := self._search(signature, message, text)):
                if is_source_code(text[max(0, match.start() - 200) : match.start()], match[0]):
                    break
                return signature.event, match.end()
        for signature, pattern in self._user_patterns:
            if match := pattern.search(text):
                return signature.event, match.end()
        return "", 0

    def _raylet_hits(
        self, line: bytes, text: str, wordings: list[tuple[Signature, Message]]
    ) -> list[Hit]:
        """One hit, with what every fitting wording adds: some versions say it all on one line."""
        event, count = "", 0
        values: dict[str, float] = {}
        pids: list[int] = []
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
                victims = self._regex(signature.each or message).finditer(text, match.start())
                pids += (int(float(victim["pid"])) for victim in victims)
        return [Hit(event, count, line, values, tuple(dict.fromkeys(pids)))] if event else []


def _literal(text: str) -> str:
    """A message inside a `repr` or JSON has its quotes escaped."""
    return re.sub("['\"]", r"\\\\{0,3}\g<0>", re.escape(text))


def _is_copy(text: str, message_end: int) -> bool:
    if "x across cluster]" in text:
        return True
    if "pid=" not in text and "(raylet" not in text:
        return False
    prefix = _COPY_PREFIX.search(text, 0, min(message_end, _PREFIX_REACH))
    return prefix is not None and not _VLLM_PREFIX.match(text, prefix.start())


def _clip_ratios(text: str) -> dict[str, float]:
    ratios = {}
    for match in _CLIP_RATIO.finditer(text):
        before = text[max(0, match.start() - 1) : match.start()]
        # Not `filtered_response_length/...` or `val/response_length/...`: those are other figures.
        if before not in ("_", "/") and float(match[2]) <= 1:
            ratios[match[1]] = float(match[2])
    return ratios
