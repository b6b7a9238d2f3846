"""A `Death` in words, and how those are shown."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ray_memory_exporter.deaths.death import Death, Party
from ray_memory_exporter.deaths.incident import Incident, Named
from ray_memory_exporter.support.text import printable, size

Fact = tuple[str, str]  # label and text

MOST_NAMED = 3  # processes in one sentence

_LABEL_WIDTH = 11
_LONGEST_NAME = 60


@dataclass
class Verdict:
    death: Death
    headline: str
    shown_by: object = None  # the place in a log that proves it, as `str` gives it
    facts: list[Fact] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    gist: list[str] = field(default_factory=list)  # the sentences that `line` adds to the headline
    footnotes: list[Fact] = field(default_factory=list)  # shown after the advice

    @property
    def line(self) -> str:
        """Returns it as one line, for a log, a list or a chat message."""
        return printable(" ".join([self.headline, *self.gist]))

    def write_into(self, incident: Incident) -> None:
        """Puts its line and its culprit into the incident, for those who read only the file."""
        incident.verdict = self.line
        if (culprit := self.death.culprit) and culprit.pid is not None:
            incident.culprit = Named(culprit.pid, culprit.group)

    def text(self, width: int | None = None) -> str:
        """Returns all of it, wrapped to `width`. Nothing from a log can act on the terminal."""
        lines, previous = [_fill(self.headline, width), ""], ""
        proof = [("Shown by", str(self.shown_by))] if self.shown_by else []
        advice = [("Try", each) for each in self.advice]
        for label, text in (*proof, *self.facts, *advice, *self.footnotes):
            margin = (label if label != previous else "").ljust(_LABEL_WIDTH)
            lines.append(_fill(text, width, margin))
            previous = label
        return "\n".join(lines)


def _fill(text: str, width: int | None, margin: str = "") -> str:
    return textwrap.fill(
        printable(text),
        max(width, 40) if width else 1 << 20,
        initial_indent=margin,
        subsequent_indent=" " * (len(margin) + 2) if margin else "",
        break_long_words=False,
        break_on_hyphens=False,
    )


def who(party: Party, with_size: bool = True) -> str:
    """Returns `GenServer (pid 7, 1.50 GiB)`, or as much of that as is known."""
    name = party.name
    if not party.role:  # a command line from a log
        name = name.removeprefix("ray::").removesuffix(".__init__")
        if name.startswith("/"):
            program, space, arguments = name.partition(" ")
            name = program.rpartition("/")[2] + space + arguments
        if len(name) > _LONGEST_NAME:
            name = name[: _LONGEST_NAME - 3] + "..."
    facts = [f"rank {party.rank}"] if party.rank and name else []
    facts += [f"pid {party.pid}"] if party.pid is not None else []
    if party.processes > 1:
        facts.append(f"{party.processes} processes")
    if with_size and party.bytes is not None:
        facts.append(size(party.bytes))
    name = name or (facts.pop(0) if facts else "a process")
    return f"{name} ({', '.join(facts)})" if facts else name


def called(party: Party, method: str) -> str:
    """Returns `WorkerDict.save (rank 0, pid 7)`. A task has its function's name alone."""
    name = f"{party.group}.{method}" if party.group and party.role != "task" else method
    return who(replace(party, name=name) if method else party, with_size=False)


def several(parties: Sequence[Party], count: int = 0, most: int = MOST_NAMED) -> str:
    """Returns `A, B and 2 more`. `count` is how many there are, if not all are known."""
    names = [who(party) for party in parties[:most]]
    if (more := max(count, len(parties)) - len(names)) > 0:
        names.append(f"{more} more" if names else f"{more} workers" if more > 1 else "a worker")
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
