"""Where the ledger of calls lies on its bulletin. The exporter reads it by this same file.

Each method has a name and a row, which is rewritten as its calls begin and end. A call that is
long or large is also written to a ring. The rest show only in their rows' totals, so that however
many there are, they take no room and the totals miss none.

Calls of one method that overlap are one *stretch*. Times are `time.monotonic()`.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

BULLETIN = "calls-1"
METHODS, ENTRIES = 128, 64
OTHER_METHODS = "(other)"
ROW_SIZE, NAME_SIZE, ENTRY_SIZE = 128, 160, 448
NAMES_AT = METHODS * ROW_SIZE
RING_AT = NAMES_AT + METHODS * NAME_SIZE
RANK_AT, RANK_SIZE = RING_AT + ENTRIES * ENTRY_SIZE, 32
SIZE = RANK_AT + RANK_SIZE

ROW = struct.Struct("<QQqqddqqq?16s")
# Rewriting a row is too costly for a run of tiny calls. They are tallied at its end: the `calls` of
# the row that this adds to, when the latest began, and how many starts and ends there have been.
TALLY_AT, TALLY = 104, struct.Struct("3d")
ENTRY = struct.Struct("<QHQqIddqqqq16s")


class Row(NamedTuple):
    entries: int  # written to the ring so far, by all methods
    calls: int  # in the stretches that have ended
    kept: int  # by all of those
    first_kept: int  # by the first of those
    began: float  # the latest stretch
    ended: float  # 0 while it runs
    level: int  # at which it began
    held: int  # what it has kept so far
    reading: int  # the process's size when this was written
    is_charged: bool  # whether it gets what the process gains from now on
    beside: bytes  # a bit for each row whose calls ran beside it


class Entry(NamedTuple):
    number: int
    row: int
    calls_before: int  # the row's totals
    kept_before: int
    calls: int
    began: float
    ended: float
    level: int
    kept: int
    record: int  # the process's highest size ever, if it reached that in this stretch; else 0
    faults: int  # of its thread
    beside: bytes
