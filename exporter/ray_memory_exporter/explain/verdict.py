"""What is concluded about a death, from a log or an incident alike, and how it is shown."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_memory_exporter.text import printable, size

Fact = tuple[str, str]  # label and text

_LABEL_WIDTH = 11
_LONGEST_NAME = 60


@dataclass(frozen=True)
class Party:
    """A process that had a part in a death or, with no pid, a group. Much may be unknown."""

    pid: int | None
    name: str = ""
    bytes: float | None = None
    # Only an incident knows the rest.
    role: str = ""
    group: str = ""
    processes: int = 1
    rise: float = 0  # how much of `bytes` it gained in a climb or a jump that lasted to the end
    trend: str = ""  # the words after its name, such as "was not growing"
    mostly_children: bool = False

    @property
    def held(self) -> float:
        return self.bytes or 0


@dataclass
class Verdict:
    cause: str
    headline: str
    facts: list[Fact] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    culprit: Party | None = None
    victims: Sequence[Party] = ()
    also: Sequence[str] = ()  # the other causes that show
    gist: list[str] = field(default_factory=list)  # the sentences that `line` adds to the headline
    footnotes: list[Fact] = field(default_factory=list)  # shown after the advice

    @property
    def line(self) -> str:
        """For a log, a list or a chat message."""
        return printable(" ".join([self.headline, *self.gist]))

    def as_json(self) -> dict[str, object]:
        victims = [victim.pid for victim in self.victims]
        return {
            "cause": self.cause,
            "culprit_pid": self.culprit.pid if self.culprit else None,
            "victim_pid": next(iter(victims), None),
            "victims": victims,
            "also": list(self.also),
        }

    def text(self, width: int | None = None) -> str:
        """Wrapped to `width`, if there is one. Nothing from a log can act on the terminal."""
        lines, previous = [_fill(self.headline, width), ""], ""
        for label, text in (*self.facts, *(("Try", each) for each in self.advice), *self.footnotes):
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
    """`GenServer (pid 7, 1.50 GiB)`, or as much of that as is known."""
    name = party.name
    if not party.role:  # a command line from a log
        name = name.removeprefix("ray::").removesuffix(".__init__")
        if name.startswith("/"):
            program, space, arguments = name.partition(" ")
            name = program.rpartition("/")[2] + space + arguments
        if len(name) > _LONGEST_NAME:
            name = name[: _LONGEST_NAME - 3] + "..."
    facts = [f"pid {party.pid}"] if party.pid is not None else []
    if party.processes > 1:
        facts.append(f"{party.processes} processes")
    if with_size and party.bytes is not None:
        facts.append(size(party.bytes))
    name = name or (facts.pop(0) if facts else "a process")
    return f"{name} ({', '.join(facts)})" if facts else name


def several(parties: Sequence[Party], count: int = 0, most: int = 3) -> str:
    """`count` is how many there are in all, if not all are known."""
    names = [who(party) for party in parties[:most]]
    if (more := max(count, len(parties)) - len(names)) > 0:
        names.append(f"{more} more" if names else f"{more} workers" if more > 1 else "a worker")
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
