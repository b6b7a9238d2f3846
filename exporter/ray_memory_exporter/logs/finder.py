"""Finds any of several fixed texts in a block of bytes.

ahocorasick-rs does so in one fast pass. On a Python that is newer than its wheels it is not
installed, since building it needs Rust, and a pass for each text takes its place.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

try:
    import ahocorasick_rs
except ImportError:
    ahocorasick_rs = None  # type: ignore[assignment]

Match = tuple[int, int, int]
"""Which text it is, where it starts, and where it ends."""
Finder = Callable[[bytes], list[Match]]


def finder(wanted: Iterable[str], overlapping: bool = False) -> Finder:
    """Unless `overlapping`, which is slower, a match hides those that start within it."""
    texts = [text.encode() for text in wanted]
    if ahocorasick_rs is None:
        return partial(_find_in_turn, texts, overlapping)
    kinds = ahocorasick_rs.MatchKind
    kind = kinds.Standard if overlapping else kinds.LeftmostLongest
    automaton = ahocorasick_rs.BytesAhoCorasick(texts, kind, ahocorasick_rs.Implementation.DFA)
    return partial(automaton.find_matches_as_indexes, overlapping=overlapping)


def _find_in_turn(texts: Sequence[bytes], overlapping: bool, block: bytes) -> list[Match]:
    found = []
    for index, text in enumerate(texts):
        start = -1
        while (start := block.find(text, start + 1)) >= 0:
            found.append((index, start, start + len(text)))
    kept: list[Match] = []
    for match in sorted(found, key=lambda each: (each[1], -each[2])):
        if overlapping or not kept or match[1] >= kept[-1][2]:
            kept.append(match)
    return kept
