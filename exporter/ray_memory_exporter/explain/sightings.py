"""Finds the catalogue's messages in a passage of a log, with their figures and their processes."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field

from ray_memory_exporter.deaths.death import Party
from ray_memory_exporter.explain import context, tables
from ray_memory_exporter.explain.lines import last_words, quoted
from ray_memory_exporter.explain.paste import Line
from ray_memory_exporter.explain.squeezed import Squeezed, fields, pattern, squeeze
from ray_memory_exporter.explain.tables import Table
from ray_memory_exporter.logs.catalogue import Level, Message, Signature, is_source_code

CRASHES = ("fatal_signal", "bus_error", "failed_check")  # A process ended itself.

_DETAIL_REACH = 700  # characters
_LIST_REACH = 2500  # for details that follow a list of processes
_TRACEBACK_REACH = 300  # lines from `ray::Class.method() (pid=N` down to the error
_ECHO_REACH = 60  # lines from an error down to the exception that reports it
_EXCERPT_LENGTH = 200
_RAISER = re.compile(
    r"(?:ray::|RayTaskError(?:\(\w{1,80}\))?:(?!ray::))((?:(?!ray::).){1,150}?)"
    r"\(pid=(\d[\d\n]{0,7})[,)]"
)
_TASK_NAME = re.compile(r".*name=(.{1,200}?),(?:requiredresources|pid=)", re.DOTALL)
_CONSIDERED = Message("pid={pid}, actual memory used={bytes:gib}GB")
_FIGURES = re.compile(r"\d")
_LEAD_IN = re.compile(r"\b[\w.]+Error: .{0,50}$|\b(?:This|The) (?:model's|node|input).*$|\S*$")
_OF_A_DEATH = re.compile(r"(?:Died|Actor|Unavailable|Crashed|Dead)Error\):$")
_BREAKS_OFF = re.compile(r"(?:Error:[^.]{0,80}|\.py:\d+\]|^)$")
_FRAME = re.compile(r'File "[^"]{1,300}", line \d+, in (\w+)')


@dataclass(frozen=True)
class Sighting:
    """One message of the catalogue in a passage, with what stands around it."""

    signature: Signature
    level: Level
    index: int  # of its line in the passage
    excerpt: str
    before: str  # the text on its line that leads up to it
    last_words: tuple[str, ...] = ()  # of a process that crashed
    is_remark: bool = False  # somebody talks of the message, which is no evidence
    repeats: int = 1
    numbers: dict[str, float] = field(default_factory=dict)
    words: dict[str, str] = field(default_factory=dict)
    ended: tuple[Party, ...] = ()
    table: Table | None = None
    raiser: Party | None = None  # named by the innermost RayTaskError around it
    writer: Party | None = None  # named by its line's prefix
    functions: tuple[str, ...] = ()  # of the traceback above it


def find(lines: list[Line]) -> list[Sighting]:
    """Returns the catalogue's messages in these lines, in the order of the text."""
    passage = _Passage(lines)
    found = []
    claimed = bytearray(len(passage.squeezed.text) + 1)
    for signature, message, match in passage.matches:
        # One kill is told in many overlapping parts, but an error has one meaning: the first.
        exclusive = signature.level in ("error", "warning")
        if exclusive and claimed.find(1, match.start(), match.end()) >= 0:
            continue
        if sighting := passage.sighting(signature, message, match):
            found.append((match.start(), sighting))
            if exclusive:
                claimed[match.start() : match.end()] = b"\1" * len(match[0])
    return [sighting for _, sighting in sorted(found, key=lambda pair: pair[0])]


class _Passage:
    def __init__(self, lines: list[Line]) -> None:
        self.lines, self.squeezed = lines, Squeezed(lines)
        self.matches = [
            (signature, message, match)
            for signature, message, match in self.squeezed.matches()
            if re.search(signature.line, lines[self.squeezed.line_at(match.start())].text[:1000])
        ]
        on_line: dict[int, list[re.Match[str]]] = {}
        for _, _, match in self.matches:
            on_line.setdefault(self.squeezed.line_at(match.start()), []).append(match)
        self._remarks = {index for index, found in on_line.items() if self._is_remark(found)}
        raisers = list(_RAISER.finditer(self.squeezed.text))
        self._raiser_positions = [match.start() for match in raisers]
        self._raisers = [
            Party(int(match[2].replace("\n", "")), match[1].removesuffix("()")) for match in raisers
        ]

    def _around(self, match: re.Match[str]) -> tuple[int, int, str, str]:
        index, column = self.squeezed.locate(match.start())
        text = self.lines[index].text
        return index, column, text[max(0, column - 300) : column], text[column : column + 600]

    def _is_remark(self, on_line: list[re.Match[str]]) -> bool:
        index, _, before, after = self._around(min(on_line, key=lambda match: match.start()))
        has_figures = any(_FIGURES.search(text) for match in on_line for text in match.groups())
        return context.is_remark(before, after, self.lines[index].prefixed, has_figures)

    def sighting(
        self, signature: Signature, message: Message, match: re.Match[str]
    ) -> Sighting | None:
        index, column, before, after = self._around(match)
        line = self.lines[index]
        words = fields(match)
        numbers = message.numbers(words)
        if (
            numbers.get("victims") == 0
            or self._is_ruled_out(signature, match)
            or is_source_code(before, match[0])
        ):
            return None
        for detail in signature.details:
            if extra := self._detail(detail, message, match):
                numbers, words = detail.numbers(extra) | numbers, extra | words
        if signature.name == "kubernetes_oom":
            words |= tables.described_container(self.lines, index)
        level = signature.level
        following = self.lines[index + 1].text[:300] if index + 1 < len(self.lines) else ""
        if level == "error" and context.was_handled(before, after, following):
            level = "warning"
        return Sighting(
            signature=signature,
            level=level,
            index=index,
            excerpt=_excerpt(line.text, column),
            before=before,
            last_words=last_words(self.lines, index) if signature.name in CRASHES else (),
            is_remark=index in self._remarks,
            repeats=line.repeats,
            numbers=numbers,
            words=words,
            ended=self._ended(signature, match, numbers, words),
            table=self._table(signature, message, match, index, column),
            raiser=self._raiser(match.start(), index),
            writer=self._writer(index),
            functions=self._functions(index) if level == "error" else (),
        )

    def _is_ruled_out(self, signature: Signature, match: re.Match[str]) -> bool:
        if not signature.unless:
            return False
        line_start = self.squeezed.start_of(self.squeezed.line_at(match.start()))
        line_end = self.squeezed.start_of(self.squeezed.line_at(match.end() - 1) + 1)
        start = max(line_start, match.start() - _DETAIL_REACH)
        end = min(max(line_end, match.end() + 20), match.end() + _DETAIL_REACH)
        return any(squeeze(text) in self.squeezed.text[start:end] for text in signature.unless)

    def _end_of_details(self, message: Message, match: re.Match[str], reach: int) -> int:
        """Returns where to stop looking for details: at `reach`, or at the message's next use."""
        limit = match.end() + reach
        again = pattern(message).search(self.squeezed.text, match.end(), limit)
        return again.start() if again else limit

    def _detail(self, detail: Message, message: Message, match: re.Match[str]) -> dict[str, str]:
        is_far = "store_bytes" in detail.template or "Tried to allocate" in message.template
        end = self._end_of_details(message, match, _LIST_REACH if is_far else _DETAIL_REACH)
        found = pattern(detail).search(self.squeezed.text, match.start(), end)
        return fields(found) if found else {}

    def _ended(
        self,
        signature: Signature,
        match: re.Match[str],
        numbers: dict[str, float],
        words: dict[str, str],
    ) -> tuple[Party, ...]:
        if signature.name == "ray_victim_list" and signature.each:
            return tuple(self._workers(signature.each, match.end()))
        if "pid" not in numbers:
            return ()
        name = words.get("name", "")
        if signature.name == "ray_victim":
            name = self._task_name(match.start("pid"))
        size = numbers["bytes"] + numbers.get("shared_bytes", 0) if "bytes" in numbers else None
        return (Party(int(numbers["pid"]), name, size),)

    def _workers(self, each: Message, start: int) -> list[Party]:
        """Returns the entries of one of Ray's lists of workers."""
        workers: list[Party] = []
        text = self.squeezed.text
        while (entry := pattern(each).search(text, start, start + 2000)) and len(workers) < 1000:
            if "Toseemoreinformation" in text[start : entry.start()]:
                break
            numbers = each.numbers(fields(entry))
            name = self._task_name(entry.start("pid"))
            workers.append(Party(int(numbers["pid"]), name, numbers["bytes"]))
            start = entry.end()
        return workers

    def _task_name(self, pid_position: int) -> str:
        text = self.squeezed.text[max(0, pid_position - 1500) : pid_position]
        found = _TASK_NAME.match(text.rpartition("memoryused=")[2])
        return found[1].replace("\n", "").replace("\0", " ") if found else ""

    def _table(
        self, signature: Signature, message: Message, match: re.Match[str], index: int, column: int
    ) -> Table | None:
        if signature.name == "ray_top_users":
            index, column = self.squeezed.locate(match.end() - 1)
            return tables.below_header(self.lines, index, column + 1)
        if signature.name == "ray_kill_advice":
            return tables.above_advice(self.lines, index, column)
        if signature.name == "kernel_task_dump":
            return tables.kernel_dump(self.lines, index)
        if signature.name == "ray_considered":
            return tables.largest_first(self._workers(_CONSIDERED, match.end()), complete=False)
        if signature.name == "torch_allocation" and signature.each:
            end = self._end_of_details(message, match, _LIST_REACH)
            entries = pattern(signature.each).finditer(self.squeezed.text, match.end(), end)
            holders = (signature.each.numbers(fields(entry)) for entry in entries)
            return tables.largest_first([Party(int(h["pid"]), "", h["bytes"]) for h in holders])
        return None

    def _raiser(self, position: int, index: int) -> Party | None:
        """Returns the process in the nearest RayTaskError above, or else the innermost below."""
        following = bisect_right(self._raiser_positions, position)
        if following:
            above = self.squeezed.line_at(self._raiser_positions[following - 1])
            if index - above <= _TRACEBACK_REACH:
                return self._raisers[following - 1]
        last = bisect_right(self._raiser_positions, self.squeezed.start_of(index + _ECHO_REACH))
        if last <= following:
            return None
        start = self._raiser_positions[last - 1]
        # A caller that only hears of a death is not where the error was raised.
        is_caller = _OF_A_DEATH.search(self.squeezed.text[max(0, start - 30) : start])
        return None if is_caller and self._writer(index) else self._raisers[last - 1]

    def _writer(self, index: int) -> Party | None:
        line = self.lines[index]
        # A wrap that was not recognised leaves the prefix on the line above.
        if index and not line.prefixed and _BREAKS_OFF.search(self.lines[index - 1].text[-100:]):
            line = self.lines[index - 1]
        return None if line.pid is None else Party(line.pid, line.writer)

    def _functions(self, index: int) -> tuple[str, ...]:
        above = self.lines[max(0, index - 60) : index]
        frames = (_FRAME.search(line.text, 0, 400) for line in above if "File " in line.text)
        return tuple(frame[1] for frame in frames if frame)


def _excerpt(text: str, column: int) -> str:
    """Returns the message at a column, from its exception's name or a few words before it."""
    start = 0
    if column > 45:
        nearby = text[max(0, column - 90) : column]
        lead = _LEAD_IN.search(nearby)
        start = column - len(lead[0]) if lead else column
    shown = quoted(text[start:], _EXCERPT_LENGTH)
    return f"... {shown}" if start else shown
