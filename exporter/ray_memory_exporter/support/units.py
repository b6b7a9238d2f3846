"""Sizes, rates, durations and classes as people type them. Each parser suits argparse's `type=`.

`text.py` writes them.
"""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping
from typing import NewType

# A bare letter is binary, as for Docker, Slurm and systemd.
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
_QUANTITY = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)")
_LEAST_BARE_SIZE = 1 << 20  # A smaller number with no unit is a slip, such as 64 for 64GiB.

Size = NewType("Size", int)
"""Bytes in a setting, which a user writes as text such as 8GiB."""
Glob = NewType("Glob", str)
"""A class's name in a setting, which may have wildcards."""


def parse_glob(text: str) -> Glob:
    if "," in text:
        raise ArgumentTypeError(f"takes one class or glob, not {text!r:.60}; give each by itself")
    if not text.strip():
        raise ArgumentTypeError("must not be empty")
    return Glob(text.strip())


def _quantity(text: str, units: Mapping[str, int]) -> float | None:
    match = _QUANTITY.fullmatch(text.strip().lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_size(text: str) -> int:
    """Bytes, more than 0: `2GiB`, `1800 MiB`, `1.5G`, `2Gi`, `2GB` or `2147483648`."""
    bare = _quantity(text, {"": 1}) or 0
    size = round(bare if bare >= _LEAST_BARE_SIZE else _quantity(text, _BYTES) or 0)
    if not size:
        raise ArgumentTypeError(
            f"must be a size above 0 with a unit, such as 2GiB or 1800MiB, not {text!r:.60}"
        )
    return size


def parse_rate(text: str) -> float:
    """Bytes a second: `30MiB/min`, `1 GiB/h` or `5MB/10s`."""
    amount, _, period = text.partition("/")
    size = _quantity(amount, _BYTES)
    seconds = _quantity(period, _SECONDS) or _SECONDS.get(period.strip().lower())
    if size is None or not seconds:
        raise ArgumentTypeError(
            f"must be a size and a time, such as 30MiB/min or 1GiB/h, not {text!r:.60}"
        )
    return size / seconds


def parse_duration(text: str) -> float:
    """Seconds: `90`, `90s`, `30m`, `30 min`, `1.5h` or `2d`."""
    seconds = _quantity(text, _SECONDS | {"": 1})
    if seconds is None:
        raise ArgumentTypeError(f"must be seconds, or a time such as 30m or 12h, not {text!r:.60}")
    return seconds


def parse_threshold(name: str, text: str) -> float:
    """A number whose name ends in its unit, as in the config file and for `bundle`."""
    is_time = name.endswith("_seconds")
    try:
        value = float(text)
    except ValueError:
        value = parse_duration(text) if is_time else math.nan
    if is_time:
        fits, wanted = 1 <= value <= 30 * 86400, "from 1 second to 30 days"
    elif name.endswith(("_ratio", "_threshold")):
        fits, wanted = 0 < value <= 1, "a number above 0 and up to 1, such as 0.95"
    else:
        fits, wanted = 0 < value < math.inf, "a finite number above 0"
    if not fits:
        raise ArgumentTypeError(f"must be {wanted}, not {text!r:.60}")
    return value
