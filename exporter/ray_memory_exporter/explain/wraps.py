"""Joins the pieces of lines that a terminal, a pager or an editor wrapped."""

import re
from collections import Counter
from itertools import pairwise

_NARROWEST = 8
_SLACK = 2  # spaces that may have been trimmed from the end of a piece
_TABLE_ROW = re.compile(r"(?:^|[)m] ) *\d{1,7}\s+\d+\.\d+(?:Gi?B)?(?:\s|$)")
_LINE_START = re.compile(
    r"(?:\x1b?\[[\d;]+m)?\((?:\w+ pid=|pid=\d+\) |raylet\)|autoscaler )|\[rank\d"
    r"|\[?\d{4}-\d\d-\d\d[ T]"
    r"|\[ *\d+\.\d{6}\]|\*\*\* SIG|(?:INFO|WARNING|ERROR|srun)\b|Traceback \(|  File \""
    r"|(?:ray|torch)\.[\w.]+Error|```"
)
_NEW_SENTENCE = re.compile(r"\S(?:[A-Z][a-z]|\t|  )|[.)\]][a-z]+[._]")
_ENDS_IN_PREFIX = re.compile(r"pid=\d+[^()]{0,60}\)(?:.{0,4}\[[\d;]{1,12}m){0,3}$")
_MASK_DIGITS = str.maketrans("123456789", "000000000")

Numbered = list[tuple[int, str]]


def unwrap(lines: Numbered) -> Numbered:
    """Returns the lines with their pieces joined, by a guess at the width of the terminal.

    A wrong guess costs little either way, because messages are matched without whitespace.
    """
    lengths = Counter(len(text) for _, text in lines)
    width, word_width = _width(lengths), _word_width(lengths)
    if width < _NARROWEST:
        return lines
    broken_between_words = sum(
        word_width - len(text) <= _first_word(following) and not _starts_anew(text, following)
        for (_, text), (_, following) in pairwise(lines)
        if word_width - 100 < len(text) < word_width
    )
    by_words = broken_between_words > max(1, lengths[width])
    # One line of some length is no pattern: every text has a longest line.
    doubtful = lengths[width] == 1 and not by_words
    joined: list[tuple[int, list[str]]] = []
    for row, text in lines:
        pieces = joined[-1][1] if joined else [""]
        glue = _glue(pieces, text, word_width if by_words else width, by_words)
        if glue is None or (doubtful and _NEW_SENTENCE.match(pieces[-1][-1:] + text)):
            joined.append((row, [text]))
        else:
            pieces[-1] += glue
            pieces.append(text)
    return [(row, "".join(pieces)) for row, pieces in joined]


def _width(lengths: Counter[int]) -> int:
    """Returns the width of hard wraps: the commonest length that only a few lines exceed."""
    best, best_score, longer = 0, 0, 0
    for length in sorted(lengths, reverse=True):
        score = lengths[length] - longer
        if score > best_score and length >= _NARROWEST:
            best, best_score = length, score
        longer += lengths[length]
    return best


def _word_width(lengths: Counter[int]) -> int:
    """Returns the width of wraps between words, which leave several lines just short of it."""
    for length in sorted(lengths, reverse=True)[:20]:
        if sum(lengths[length - short] for short in range(15)) >= 2:
            return length
    return 0


def _glue(pieces: list[str], text: str, width: int, by_words: bool) -> str | None:
    """Returns what joins this text to the pieces so far, or None if it starts a new line."""
    last = pieces[-1]
    room = width - len(last)
    if not 0 <= room <= (100 if by_words else _SLACK) or not last or not text.strip():
        return None
    if last.endswith(" " * (_SLACK + 1)) and (by_words or not text.startswith(" ")):
        return None  # padding
    if by_words and room > _first_word(text):
        return None
    if _TABLE_ROW.match(text) and (
        not last[-1].isdigit() or _TABLE_ROW.search("".join(pieces[:8])[:80])
    ):
        return None
    unfinished = last.endswith(" ") or _ENDS_IN_PREFIX.search("".join(pieces[-6:])[-80:])
    if not unfinished and _starts_anew(pieces[0], text):
        return None
    # Between words, only a word that is longer than a line is ever cut.
    cut_in_a_word = not by_words or len(last.rpartition(" ")[2]) + _first_word(text) > width
    return "" if cut_in_a_word and not room else " "


def _first_word(text: str) -> int:
    return len(text[:500].partition(" ")[0])


def _starts_anew(previous: str, text: str) -> bool:
    alike = previous[:8].translate(_MASK_DIGITS) == text[:8].translate(_MASK_DIGITS)
    return alike or bool(_LINE_START.match(text))
