"""Finds, in the user's bytecode, the lines that add to a container of a given name.

What an actor is sent was made by Ray, in no line of the user's. The line that keeps it is theirs.
It also stands in where the line that makes the objects did not run while it was traced.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterable
from types import CodeType

from .user_code import Line

_ADDING_METHODS = frozenset({
    "add", "append", "appendleft", "extend", "heappush", "insert", "put", "put_nowait",
    "setdefault", "update", "write",
})  # fmt: skip
_ASSIGNMENTS = ("STORE_ATTR", "STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")


class Stores:
    def __init__(self, breathe: Callable[[], None]) -> None:
        self._breathe = breathe
        self._known: dict[tuple[int, str], tuple[list[Line], list[Line]]] = {}

    def lines(self, name: str, codes: Iterable[CodeType]) -> list[Line]:
        """Returns the lines that add to `name` or else those that assign it after `__init__`."""
        adding, assigning = [], []
        for code in codes:
            self._breathe()
            if name in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars):
                if (key := (id(code), name)) not in self._known:
                    self._known[key] = _search(name, code)
                adding += self._known[key][0]
                assigning += self._known[key][1]
        return adding or assigning


def _search(name: str, code: CodeType) -> tuple[list[Line], list[Line]]:
    adding, assigning = [], []
    for line, instructions in _by_line(code).items():
        if any(_mentions(each, name) for each in instructions) and any(map(_adds, instructions)):
            adding.append((code.co_filename, line))
        if code.co_name not in ("__init__", "<module>") and any(
            each.opname in _ASSIGNMENTS and each.argval == name for each in instructions
        ):
            assigning.append((code.co_filename, line))
    return adding, assigning


def _by_line(code: CodeType) -> dict[int, list[dis.Instruction]]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    lines: dict[int, list[dis.Instruction]] = {}
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        lines.setdefault(line, []).append(instruction)
    return lines


def _mentions(instruction: dis.Instruction, name: str) -> bool:
    if "LOAD" not in instruction.opname or "CONST" in instruction.opname:
        return False
    loaded = instruction.argval  # Newer Pythons load two variables at once.
    return name in (loaded if type(loaded) is tuple else (loaded,))


def _adds(instruction: dis.Instruction) -> bool:
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return instruction.argval in _ADDING_METHODS
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr in ("+=", "|=")
    return instruction.opname in ("STORE_SUBSCR", "INPLACE_ADD", "INPLACE_OR")
