"""Reads who held the memory: Ray's table of top users, the kernel's tasks, a pod's containers."""

import re
from dataclasses import dataclass
from itertools import islice

from ray_memory_exporter.deaths.death import Party
from ray_memory_exporter.explain.paste import Line

ROWS = 10  # of Ray's table

_GIB = 1 << 30
_PAGE = 4096  # the dump does not say; arm64 kernels may use larger pages
_REACH = 40  # lines, since other processes' output can come between the rows
_LONGEST = 6000  # characters
_ROW = re.compile(
    r"(?<![\w.=:/-])(\d{1,7})[\s|]{1,40}(\d{1,6}\.\d{1,3}(?:Gi?B)?|\d{1,6}Gi?B)(?=[\s,;|]|$)",
    re.ASCII,
)
_END = re.compile(r"Refer\s*to\s*the|In addition, |suggestions:")
# The same advice follows a table with its header, and Ray's summary of kills, which has no table.
_NOT_A_TABLE = re.compile(r"MEM\(GB\)|Workers killed on this node|killed due to memory pressure")
_KERNEL_ROW = re.compile(r"\[ *(\d{1,7})\]((?: +-?\d{1,15}){5,12}) +(\S.*)", re.ASCII)
# `kubectl describe` starts each of its own keys with a capital, and a container's name has none.
_CONTAINER = re.compile(r"^ *(?!terminated:|state:)([a-z0-9][-a-z0-9]{0,62}):$", re.MULTILINE)
_MEMORY_LIMIT = re.compile(r"Limits:\n(?: *[a-z][-\w./]*: .*\n){0,9}? *memory: +(\d+\w{0,2})")


@dataclass(frozen=True)
class Table:
    rows: tuple[Party, ...]  # largest first
    complete: bool = True  # false if larger users may be missing


def largest_first(rows: list[Party], complete: bool = True) -> Table | None:
    ordered = sorted(rows, key=lambda row: -(row.bytes or 0))
    return Table(tuple(ordered[:ROWS]), complete) if rows else None


def below_header(lines: list[Line], index: int, column: int) -> Table | None:
    """Returns Ray's table of top users, whose header ends at this line and column."""
    text = "\n".join(line.text[:_LONGEST] for line in lines[index + 1 : index + _REACH])
    text = f"{lines[index].text[column:]}\n{text}"[:_LONGEST]
    end = _END.search(text)
    # Without the closing text, whatever comes after the table may look like a row.
    return largest_first(
        _rows(text[: end.start()] if end else text, reach=_LONGEST if end else 300)
    )


def above_advice(lines: list[Line], index: int, column: int) -> Table | None:
    """Returns the rows that are left when the start of a message has been cut off."""
    above = [line.text[-1500:] for line in lines[max(0, index - _REACH) : index]]
    above.append(lines[index].text[max(0, column - 1500) : column])
    kept = [above.pop()]
    while any(_ROW.search(text) for text in above[-3:]):  # a row can take several lines
        kept.insert(0, above.pop())
    if any(_NOT_A_TABLE.search(text) for text in kept):
        return None
    return largest_first(_rows("\n".join(kept), reach=_LONGEST), complete=False)


def _rows(text: str, reach: int) -> list[Party]:
    found = list(islice(_ROW.finditer(text), 30))
    first_on_line = [
        match
        for index, match in enumerate(found)
        if index == 0 or "\n" in text[found[index - 1].end() : match.start()]
    ]
    one_row_a_line = 2 * len(first_on_line) > len(found)
    if one_row_a_line:
        found = first_on_line  # the rest are arguments of commands
    rows: list[Party] = []
    end = 0
    for match, following in zip(found, [*found[1:], None], strict=False):
        if match.start() - end > reach or len(rows) == ROWS:
            break
        end = match.end()
        size = float(match[2].rstrip("GiB")) * _GIB
        if rows and not one_row_a_line and size > (rows[0].bytes or 0):
            continue
        rest = text[end : following.start() if following else None]
        command = (rest.lstrip() if rest.lstrip().startswith("ray::") else rest).split("\n")[0]
        rows.append(Party(int(match[1]), command.strip(" \t,;|\"'")[:200], size))
    return rows


def kernel_dump(lines: list[Line], index: int) -> Table | None:
    rows = []
    for position in range(index + 1, min(len(lines), index + 5000)):
        row = _KERNEL_ROW.search(lines[position].text[:300])
        if not row or "total_vm" in lines[position].text:
            break
        _uid, _tgid, _total_vm, resident, *_ = row[2].split()
        rows.append(Party(int(row[1]), row[3], int(resident) * _PAGE))
    return largest_first(rows)


def described_container(lines: list[Line], index: int) -> dict[str, str]:
    """Returns the name and limit of the container that this line of `kubectl describe` is about."""
    above, below = (
        "\n".join(line.text[:300] for line in part)
        for part in (lines[max(0, index - _REACH) : index], lines[index : index + _REACH])
    )
    found = {}
    if "Reason:" in lines[index].text:
        if names := _CONTAINER.findall(above):
            found["container"] = names[-1]
        if limit := _MEMORY_LIMIT.search(_CONTAINER.split(below)[0]):
            found["limit"] = limit[1]
    return found
