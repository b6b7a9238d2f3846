"""Finds, in the user's bytecode, the lines that add to a container of a given name.

What an actor is sent was made by Ray, in no line of the user's. The line that keeps it is theirs.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable
from types import CodeType

from .user_code import Line

_ADDING_METHODS = frozenset({
    "add", "append", "appendleft", "extend", "heappush", "insert", "put", "put_nowait",
    "setdefault", "update", "write",
})  # fmt: skip


def lines_that_add(name: str, codes: Iterable[CodeType]) -> list[Line]:
    return [
        (code.co_filename, line)
        for code in codes
        if name in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars)
        for line, instructions in _by_line(code).items()
        if any(_mentions(each, name) for each in instructions) and any(map(_adds, instructions))
    ]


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
