"""Text for people: sizes, durations, and other processes' words made safe to show."""

import hashlib
import json
import re
from collections.abc import Sequence

MAX_LABEL_LENGTH = 120
OWN_LINE = "ray-memory-exporter: "  # starts each line that `run` prints among a job's output
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def decode(content: bytes) -> str:
    """A small file's text, whether it was saved as UTF-8 or, as PowerShell does, as UTF-16."""
    return content.decode(json.detect_encoding(content), "replace")


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on or could not encode, such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    code = ord(char)
    if 0xDC80 <= code <= 0xDCFF:  # surrogateescape's stand-in for a byte that is not UTF-8
        return f"\\x{code - 0xDC00:02x}"
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"


def label(raw: str | bytes) -> str:
    """A short, printable label value. Different inputs give different labels."""
    text = raw.decode("utf-8", "surrogateescape") if isinstance(raw, bytes) else raw
    shown = printable(text)
    if shown == text and len(shown) <= MAX_LABEL_LENGTH:
        return shown
    digest = hashlib.blake2s(text.encode("utf-8", "surrogatepass"), digest_size=4).hexdigest()
    return f"{shown[: MAX_LABEL_LENGTH - 9]}~{digest}"


def short_ids(text: str) -> str:
    """A cgroup's path holds a container's or a node's id, of which Docker shows 12 digits."""
    return re.sub(r"([0-9a-f]{12})[0-9a-f]{44,}", r"\1", text)


def size(count: float) -> str:
    """Bytes with three significant digits: `212 GiB`, `1.50 MiB`."""
    value, unit = float(count), 0
    while abs(value) >= 1023.5 and unit < len(_UNITS) - 1:
        value, unit = value / 1024, unit + 1
    decimals = 0 if unit == 0 or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{decimals}f} {_UNITS[unit]}"


def rate(bytes_per_second: float) -> str:
    """In the unit of time that makes the figure at least a few MiB."""
    if bytes_per_second * 60 >= 5 * 2**20:
        return f"{size(bytes_per_second * 60)} a minute"
    return f"{size(bytes_per_second * 3600)} an hour"


def duration(seconds: float) -> str:
    """A rough length of time: `40 s`, `12 min`, `5.2 h`, `3.0 days`."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def listed(names: Sequence[str], most: int = 3) -> str:
    """`a`, `a and b`, or `a, b, c and 5 more`."""
    names = [*names[:most], f"{len(names) - most} more"] if len(names) > most else names
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)
