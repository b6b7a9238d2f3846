"""Where a process's GPU figures lie on its bulletin. The exporter reads it by this same file.

The counters and the last few failed allocations are JSON. Each method has a row: its name, then
its last calls that moved memory. Times are seconds since 1970.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

BULLETIN = "gpu-1"
# An exporter listens on abstract names that start so, and a process hands it the bulletin there.
INBOX = "ray-memory-gpu-inbox-1"

COUNTERS_SIZE = 4096
FAILURES, FAILURE_SIZE = 8, 4096
FAILURES_AT = COUNTERS_SIZE
METHODS, ENTRIES, NAME_SIZE, ENTRY_SIZE = 48, 16, 160, 64
ROWS_AT, ROW_SIZE = FAILURES_AT + FAILURES * FAILURE_SIZE, NAME_SIZE + ENTRIES * ENTRY_SIZE
SIZE = ROWS_AT + METHODS * ROW_SIZE

ENTRY = struct.Struct("<QHddqqq")


class Entry(NamedTuple):
    """What one call did on one device."""

    number: int  # by the order in which the process's entries were written
    device: int
    began: float
    ended: float  # 0 while it runs
    level: int
    rise: int
    kept: int  # by all of the method's calls so far, so that a lost entry loses none of it
