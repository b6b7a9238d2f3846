"""Reads lines that are in no catalogue: steps, saves, exceptions and a crash's last words."""

import re
from collections.abc import Sequence

from ray_memory_exporter.explain.paste import Line

_STEP = re.compile(
    r"\b(?:global_step|[Ss]tep|[Ii]teration)(?:['\"]?[:=] ?| {1,9}(?=\d+ ?/ *\d))(\d{1,9})\b"
    # A bare "step 2" is common in prose, so it counts only beside a figure of training.
    r"|\b(?i:step|iter|iteration|epoch) {1,9}(\d{1,9})\b(?=.*(?i:loss|reward)[:= ]+-?\d)"
)
_STATE = r"(?:checkpoint|ckpt|model|optim|state|weights|shard|pretrained)"
_SAVING = re.compile(
    rf"\b(?:saving|writing|dumping)\b.{{0,200}}{_STATE}|\bsaved \w{{0,20}}(?:model|optim|state)"
    r"|(?<!gradient.)(?<!activation.)\bcheckpointing (?:to|at|step|model)\b|about to be saved"
    r"|\b(?:checkpoint|ckpt) sav(?:e|ing)\b|\bsave (?:the )?(?:checkpoint|ckpt|model)\b"
    # A frame, a call or a timer, but not an option such as `save_model=True`.
    rf"|(?:, in \w{{0,60}}save\b|torch\.save\(|save_\w{{0,30}}{_STATE}\w{{0,30}}(?:\(|$| start))"
    r"|local_global_step_folder",
    re.IGNORECASE,
)
_SAVED = re.compile(
    r"\b(?:successfully saved|saved (?:the )?checkpoint|checkpoint (?:\S+ )?(?:saved|is ready)"
    r"|(?:finished|done) (?:sav|writ)ing)"
    r"|\bsav(?:e|ing)\w*(?: \w+)? (?:end|done|finished|complete)",
    re.IGNORECASE,
)
_EXCEPTION = re.compile(
    r"(?<![\w.(\['\"/=-])(?<!except )(?<!raise )(?:\w{1,60}\.){0,8}"
    r"(?:[A-Z]\w{0,60}Error|(?:[A-Z]\w{0,60})?Exception)(?:\(\w{1,80}\))?(: \S.*|:?$)"
)
# One that is not named like an error, such as `queue.Empty`, is known by following a traceback.
_OTHER_EXCEPTION = re.compile(
    r"(?:^|\] )((?:[a-z_]\w{0,60}\.){1,8}[A-Z]\w{0,60}(?<!Error)(?<!Warning)(?:: \S.*|$))"
)
_INDENTED = re.compile(r"^  |\]   ")
# Exceptions that only pass on another error, or a death.
_ECHO = re.compile(
    r"[\w.]*(?:EngineDead|ActorDied|ActorUnavailable|RayActor|RayTask|WorkerCrashed|OwnerDied"
    r"|NodeDied|ChildFailed|Cancelled)Error|.*(?:root cause|See stack trace|Executor failed"
    r"|Engine loop has died|died unexpectedly|exited unexpectedly|killed by signal|task may or may)"
)
_ROUTINE = re.compile(r"\b(?:DEBUG|INFO|WARN(?:ING)?)\b(?<!NCCL WARN)|Warning\b|\bwarnings\.warn")
# A traceback's frames and source, also behind a logger's prefix, and the frames of native stacks.
_STACK = re.compile(
    _INDENTED.pattern + r"|[@+[] *0x[0-9a-f]|\bframe #\d|most recent call|Stack trace:"
)
_ALARM = re.compile(
    r"(?<![/\w])(?:fatal|panic(?:ked)?|abort(?:ed|ing)?|killed|died|crash(?:ed)?|terminat(?:e|ed|ing)"
    r"|cancell?ed|critical|error|failed|failure|evicted|preempt\w*|core dumped)\b(?![/=]|:\d)",
    re.IGNORECASE,
)
_COMPLAINT = re.compile(
    r"error|fatal|fail|can ?not|can't|could ?n.t|unable|invalid|undefined|assert|corrupt|illegal"
    r"|double free|what\(\)|not found|no such|unsupported|mismatch|smashing|panic|exception",
    re.IGNORECASE,
)
# What any crash prints, whatever its reason.
_OF_ANY_CRASH = re.compile(
    r"\*\*\* (?:SIG|Abort|Stack)|Fatal Python error: (?:Abort|Seg|Bus|Ill|Float)|core dumped"
    r"|terminate called|Extension modules|Worker exit|[Tt]he actor |A worker died|received by PID"
    r"|with signal SIG|Error executing job|HYDRA_FULL_ERROR|RayTaskError|Exception raised from|```"
)
_WORDS_ABOVE, _WORDS_BELOW = 60, 8  # lines. Ray does not keep the order of different streams.
_LONG_ID = re.compile(r"\b([0-9a-f]{6})[0-9a-f]{18,}\b")
_LONGEST = 240


def step_in(text: str) -> str | None:
    """Returns the number of the training step that a line reports."""
    found = _STEP.search(text)
    return found[1] or found[2] if found else None


def is_saving(text: str) -> bool | None:
    """Returns whether a checkpoint is being saved, or None if the line does not say."""
    lowered = text.lower()
    if not any(word in lowered for word in ("sav", "checkpoint", "writing", "dumping", "_folder")):
        return None  # This is much quicker than the patterns.
    return False if _SAVED.search(text) else True if _SAVING.search(text) else None


def exception_in(text: str, line_before: str) -> str | None:
    """Returns the exception that ends a traceback, whichever logger's prefix it is behind."""
    if _INDENTED.search(line_before) and (found := _OTHER_EXCEPTION.search(text[:600])):
        return quoted(found[1])
    if "Error" not in text and "Exception" not in text:
        return None
    start = max(0, text.rfind('File "'))  # in case the line breaks are lost
    if not (found := _EXCEPTION.search(text, start)):
        return None
    before = text[start : found.start()]
    is_bare = len(found[1]) < 2  # as a name at the end of a sentence is
    if _ROUTINE.search(before) or (is_bare and before and not before.endswith("] ")):
        return None
    return quoted(found[0])


def is_echo(exception: str) -> bool:
    return bool(_ECHO.match(exception))


def is_alarming(text: str) -> bool:
    is_bare_prefix = len(text.rpartition("] ")[2].strip()) <= len("ERROR")
    return bool(_ALARM.search(text)) and not is_bare_prefix and not _STACK.search(text)


def last_words(lines: Sequence[Line], index: int) -> tuple[str, ...]:
    """Returns what a process said around the line of its crash that may be the reason.

    Of a line that several workers print, Ray shows one, so it may bear the pid of another.
    """
    crash = lines[index]
    near = range(max(0, index - _WORDS_ABOVE), min(len(lines), index + _WORDS_BELOW))
    said: list[tuple[int, str]] = []
    for at in near:
        line, text = lines[at], lines[at].text[:600]
        is_its_own = not crash.pid or line.pid == crash.pid or line.writer == crash.writer != ""
        if at < index and step_in(text):
            said.clear()
        elif not is_its_own or not text.strip() or _OF_ANY_CRASH.search(text):
            continue
        elif "what()" in text or not (_STACK.search(text) or _ROUTINE.search(text)):
            said.append((at, text))
    complaints = [(at, text) for at, text in said if _COMPLAINT.search(text)]
    nearest = sorted(complaints, key=lambda each: abs(each[0] - index))[:2]
    if not nearest and crash.pid:
        nearest = [(at, text) for at, text in said if index - 5 <= at < index][-1:]
    return tuple(dict.fromkeys(quoted(text) for _, text in sorted(nearest)))


def quoted(text: str, longest: int = _LONGEST) -> str:
    """Returns text from a log on one short line, with long ids shortened."""
    shown = " ".join(_LONG_ID.sub(r"\1..", text[: 4 * longest]).split())
    return shown if len(shown) <= longest else shown[:longest].rsplit(" ", 1)[0] + " ..."
