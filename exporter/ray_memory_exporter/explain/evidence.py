"""Streams logs and keeps, in bounded memory, the sightings that a verdict can rest on."""

import re
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import cast

from ray_memory_exporter.deaths.death import Party
from ray_memory_exporter.explain import context, lines, sightings
from ray_memory_exporter.explain.done import Done
from ray_memory_exporter.explain.inputs import Log
from ray_memory_exporter.explain.paste import Line, tidy
from ray_memory_exporter.explain.sightings import Sighting
from ray_memory_exporter.explain.squeezed import skim
from ray_memory_exporter.logs.catalogue import Signature
from ray_memory_exporter.model.events import UNEXPLAINED, Cause
from ray_memory_exporter.support.text import OWN_LINE

_BLOCK = 1 << 16
_TAIL_BLOCKS = 16  # the end of a log is always read closely, and so all of any paste
_READ_CLOSELY = 20  # sightings of an error or a warning, after which skimming only counts them
_KEPT = 500  # sightings of a signature, at each end
_HEAD_BLOCKS = 4  # in which a job prints its settings
_SAVE_REACH = 100  # lines, since a traceback can come between a save and the kill
_ACTOR_CLASS = re.compile(rb"^:actor_name:(\S{1,200})", re.MULTILINE)


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    part: int  # each file of a folder is a part, and so is each code block of a bug report
    step: int  # training steps logged before it

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else f"line {self.line}"


@dataclass(frozen=True)
class Finding:
    """A sighting with its place in the whole input."""

    sighting: Sighting
    place: Place
    order: int
    writer: Party | None
    save: Place | None  # the last line before it that shows a checkpoint being saved

    @property
    def name(self) -> str:
        return self.sighting.signature.name

    @property
    def cause(self) -> Cause:
        return cast(Cause, self.sighting.signature.cause)

    def __str__(self) -> str:
        return f"{self.place}: {self.sighting.excerpt}"


@dataclass(frozen=True)
class Quote:
    """A line, or an exception in one, that the catalogue does not have."""

    text: str
    place: Place
    writer: Party | None = None

    def __str__(self) -> str:
        return f"{self.text} ({self.place})"


def first(findings: Iterable[Finding], *names: str) -> Finding | None:
    """Returns the earliest finding of the first of these signatures that has one."""
    earliest: dict[str, Finding] = {}
    for finding in findings:
        earliest.setdefault(finding.name, finding)
    return next((earliest[name] for name in names if name in earliest), None)


def ended_in(findings: Iterable[Finding]) -> tuple[Party, ...]:
    """Returns each killed or dead process once, with whatever its several mentions tell."""
    processes: dict[int | None, Party] = {}
    for finding in findings:
        for process in finding.sighting.ended:
            known = processes.get(process.pid, process)
            size = process.bytes if known.bytes is None else known.bytes
            processes[process.pid] = Party(process.pid, known.name or process.name, size)
    return tuple(processes.values())


@dataclass(frozen=True)
class _Block:
    data: bytes
    first_line: int


class Evidence:
    """All that is kept of the logs that have been read."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by signature
        self.actor_classes: dict[int, str] = {}  # by pid, from the heads of workers' own logs
        self.done = Done()
        self.exceptions: deque[Quote] = deque(maxlen=_KEPT)  # since the last step
        # By its writer's pid, the last other line since that step that looks fatal; newest last.
        self.alarms: dict[int | None, Quote] = {}
        self.remark: Finding | None = None  # the first in which a person names a resource
        self._first: dict[str, list[Finding]] = {}
        self._last: dict[str, deque[Finding]] = {}
        self._order = self._part = self._steps = 0
        self._step_number = self._line_before = ""
        self._save: Place | None = None
        self._steps_at_end: dict[int, int] = {}

    def findings(self) -> list[Finding]:
        """Returns them in order. With nothing else, an exception that a person quotes counts."""
        kept = [*self._first.values(), *self._last.values()]
        if not kept and self.remark and context.is_quoted_exception(self.remark.sighting.before):
            return [self.remark]
        return sorted((finding for some in kept for finding in some), key=lambda f: f.order)

    def own_exceptions(self) -> list[Quote]:
        """Returns those since the last step that do not only pass on another error."""
        return [each for each in self.exceptions if not lines.is_echo(each.text)]

    def outlived(self, finding: Finding) -> bool:
        """Whether training went on. One later step may only be output that Ray held back."""
        return self._steps_at_end.get(finding.place.part, 0) - finding.place.step >= 2

    def read(self, log: Log, on_block: Callable[[], None] = lambda: None) -> None:
        """Skims a log, and reads line by line its end and any block with a message."""
        self._part += 1
        tail_blocks = 1 if log.name else _TAIL_BLOCKS
        waiting: deque[_Block] = deque()
        previous, previous_was_read = _Block(b"", 1), False
        order_at_start = self._order
        for number, block in enumerate(_blocks(log.chunks)):
            if number < _HEAD_BLOCKS and not log.pid:
                self.done.read(block.data)
            if log.pid and not waiting and (actor := _ACTOR_CLASS.search(block.data, 0, 1000)):
                self.actor_classes[log.pid] = actor[1].decode("utf-8", "replace")
            waiting.append(block)
            if len(waiting) > tail_blocks:
                current = waiting.popleft()
                seen = skim(previous.data, current.data, waiting[0].data)
                wanted = not all(self._has_enough(signature) for signature in seen)
                if wanted:
                    self._read_closely(log, previous, [current], waiting[0], previous_was_read)
                else:
                    self.counts.update({signature.name: n for signature, n in seen.items()})
                previous, previous_was_read = current, wanted
            on_block()
        # A folder can hold thousands of workers' logs, most of them with nothing to say.
        if waiting and (
            not log.name
            or self._order > order_at_start
            or skim(previous.data, waiting[0].data, b"")
        ):
            self._read_closely(log, previous, list(waiting), _Block(b"", 0), previous_was_read)

    def _has_enough(self, signature: Signature) -> bool:
        enough = _KEPT if signature.level == "kill" else _READ_CLOSELY
        return len(self._first.get(signature.name, ())) >= enough

    def _read_closely(
        self, log: Log, before: _Block, own: list[_Block], after: _Block, before_was_read: bool
    ) -> None:
        """Reads `own`; the blocks around it complete its tracebacks and tables."""
        blocks = [block for block in (before, *own, after) if block.data]
        texts = [block.data.decode("utf-8", "replace").removesuffix("\n") for block in blocks]
        first_rows = [0, *accumulate(text.count("\n") + 1 for text in texts)]
        start = first_rows[1] if before.data else 0
        end = first_rows[-2] if after.data else float("inf")
        passage = tidy("\n".join(texts))
        for block in own:
            self.done.read(block.data)
        on_line: dict[int, list[Sighting]] = {}
        for sighting in sightings.find(passage):
            on_line.setdefault(sighting.index, []).append(sighting)

        def place(line: Line) -> Place:
            index = min(bisect_right(first_rows, line.row), len(blocks)) - 1
            number = blocks[index].first_line + line.row - first_rows[index]
            return Place(log.name, number, self._part, self._steps)

        for index, line in enumerate(passage):
            found = on_line.get(index, [])
            if line.row >= end:
                break
            if line.row >= start:
                self._follow(line, place)
            else:  # a wrapped line can start before the block in which skimming saw its message
                found = [s for s in found if not (before_was_read or self._has_enough(s.signature))]
            for sighting in found:
                self._add(sighting, place(line), log)

    def _follow(self, line: Line, place: Callable[[Line], Place]) -> None:
        """Keeps track of steps, saves, exceptions and alarming lines."""
        text = line.text[:300]
        if text.lstrip().startswith(("```", "~~~")):
            self._part += 1
        elif OWN_LINE in text:
            return
        elif (step := lines.step_in(text)) and step != self._step_number:
            self._step_number = step
            self._steps += 1
            self._steps_at_end[self._part] = self._steps
            self.exceptions.clear()
            self.alarms.clear()
            self._save = None
            if len(self._steps_at_end) > 100_000:
                del self._steps_at_end[next(iter(self._steps_at_end))]
        elif exception := lines.exception_in(line.text, self._line_before):
            writer = Party(line.pid, line.writer) if line.pid else None
            self.exceptions.append(Quote(exception, place(line), writer))
        elif lines.is_alarming(text):
            self.alarms.pop(line.pid, None)
            self.alarms[line.pid] = Quote(lines.quoted(text), place(line))
            if len(self.alarms) > _KEPT:
                del self.alarms[next(iter(self.alarms))]
        self._line_before = text
        if (is_saving := lines.is_saving(text)) is not None:
            self._save = place(line) if is_saving else None

    def _add(self, sighting: Sighting, place: Place, log: Log) -> None:
        if sighting.is_remark:
            if not self.remark and sighting.signature.cause not in UNEXPLAINED:
                self.remark = Finding(sighting, place, 0, None, None)
            return
        self._order += 1
        name = sighting.signature.name
        writer = sighting.writer
        if not (writer and log.name.startswith("job-driver")):  # else a copy of a worker's line
            self.counts[name] += sighting.repeats
        if log.pid is not None and not writer:
            writer = Party(log.pid, self.actor_classes.get(log.pid, ""))
        save = self._save
        if save and (save.part != place.part or place.line - save.line > _SAVE_REACH):
            save = None
        finding = Finding(sighting, place, self._order, writer, save)
        first = self._first.setdefault(name, [])
        if len(first) < _KEPT:
            first.append(finding)
        else:
            self._last.setdefault(name, deque(maxlen=_KEPT)).append(finding)


def _blocks(chunks: Iterable[bytes]) -> Iterator[_Block]:
    """Blocks of whole lines, except that a line longer than a block is cut."""
    pending, line = b"", 1
    for chunk in chunks:
        pending += chunk
        while len(pending) >= 2 * _BLOCK:
            cut = pending.find(b"\n", _BLOCK, 2 * _BLOCK) + 1 or pending.rfind(b" ", _BLOCK) + 1
            data, pending = pending[: cut or _BLOCK], pending[cut or _BLOCK :]
            yield _Block(data, line)
            line += data.count(b"\n")
    if pending:
        yield _Block(pending, line)
