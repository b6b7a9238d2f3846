"""Finds the processes that a typed or pasted text means, for the page's filter and for `why`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ray_memory_exporter.model.snapshot import GroupLabels, MethodUsage, ProcessUsage

_LONGEST = 2000  # Ray puts who wrote a line at its start.
# A colour code, with its first character as it is, as a program spells it out, or lost.
_COLOUR = re.compile(r"(?:\x1b|\\x1b|\\033|\\u001b|\\e|\^\[|esc|[␛←\ufffd])?\[[\d;]*m(?<![\[]m)")
_PID = re.compile(r"(?:([\w.]+)\W{1,2})?\bpid[\"']?[\s=:]*(\d+)")
# A worker's log file; and a row of `top`, or of Ray's list of the largest processes.
_BARE_PID = re.compile(r"(?:worker|driver)-[-\da-f]+[-_](\d+)\.\w|^\s*(\d+)\s.*ray::")
_ID = re.compile(r"[\da-f]{32,}")  # A task's id ends in that of its actor.
_RANK = re.compile(r"\brank[\s=:]*(\d+)\b")
_TITLE = re.compile(r".*?ray::(idle)?(\S*)")
_WORD = re.compile(r"[^\s(),:=·…“”\"'`\[\]<>]+")
_SHORT_ID, _MOST_WORDS = 4, 12


class Found(NamedTuple):
    whole: list[ProcessUsage]  # named in full, or by an id
    in_part: list[ProcessUsage]  # as while someone is still typing


def find(
    text: str, processes: Sequence[ProcessUsage], methods: Sequence[MethodUsage] = ()
) -> Found:
    """A method's or a task's name finds the group that has run it."""
    text = _COLOUR.sub("", text[:_LONGEST].lower()).replace("\x1b[m", "").strip()
    if text and (named := [each for each in processes if _name(each) == text]):
        others = (each for each in processes if text != _name(each) and text in _name(each))
        return Found(named, list(others))
    ids = " ".join(_ID.findall(text))
    if actors := [p for p in processes if ids and p.labels.actor_id and p.labels.actor_id in ids]:
        return Found(actors, [])
    # Prefixes nest, so there can be several. Each is a pid and the word before it.
    pids = {pid: name for name, pid in _PID.findall(text)}
    if pids := pids or {a or b: "" for a, b in _BARE_PID.findall(text)}:
        return _by_pid(pids, text, processes)
    if title := _TITLE.match(text):
        words = "task" if title[1] else re.sub(r"\.\w*(\(\))?$|\+$", "", title[2])
        whole, in_part = _by_words(words, processes, methods)
        return Found(whole, [] if whole else in_part)
    return _by_words(text, processes, methods)


def _name(process: ProcessUsage) -> str:
    return process.info.actor_name.lower() if process.info else ""


def _by_pid(pids: dict[str, str], text: str, processes: Sequence[ProcessUsage]) -> Found:
    """Finds processes by pid, and by the class that the text gives with it.

    Another node, or another container, can have the same pid in another class.
    """
    classes = {each.labels.group.lower() for each in processes if each.labels.actor_id}
    whole = [
        each
        for each in processes
        if (name := pids.get(each.labels.pid)) is not None
        and (name not in classes or name == each.labels.group.lower())
    ]
    if not whole and text.startswith("pid") and text[-1].isdigit():
        return Found([], [each for each in processes if each.labels.pid.startswith((*pids,))])
    by_id = [each for each in whole if each.labels.actor_id and each.labels.actor_id[:8] in text]
    return Found(by_id or whole, [])


def _by_words(
    text: str, processes: Sequence[ProcessUsage], methods: Sequence[MethodUsage]
) -> Found:
    """Each word must fit. One with dots, such as `module.Class.method`, fits by any part."""
    ranks = set(_RANK.findall(text))
    words = [word for each in _WORD.findall(_RANK.sub(" ", text)) if (word := each.strip("."))]
    words = words[:_MOST_WORDS]
    ran: dict[tuple[str, ...], list[str]] = {}
    for each in methods:
        ran.setdefault(each.group, []).append(each.method)
    found = Found([], [])
    for process in processes:
        labels, rank = process.labels, process.info.rank if process.info else ""
        names = f"{labels.group} {_name(process)}".lower()
        called = ran.get(labels[: len(GroupLabels._fields)], ())
        about = " ".join((names, labels.role, labels.scope, "pid", labels.pid, *called)).lower()
        if ranks and rank not in ranks and not ranks & set(_RANK.findall(names)):
            continue
        is_whole, own = True, set(_WORD.findall(about))
        for word in words:
            is_id = labels.actor_id.startswith(word)
            is_dotted = "." in word and any(part in names.split() for part in word.split("."))
            is_short_id = is_id and len(word) >= _SHORT_ID and not word.isdigit()
            if not (word in own or is_dotted or is_short_id or (is_id and len(word) >= 8)):
                is_whole = False
                if not (is_id or word in about or (word == "rank" and rank)):
                    break
        else:
            (found.whole if is_whole else found.in_part).append(process)
    return found
