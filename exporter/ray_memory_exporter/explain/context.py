"""Judges a message by the words around it: who wrote it, and whether the program coped."""

import re

_PROGRAM = re.compile(
    r"\d\d:\d\d:\d\d|\b(?:INFO|WARN(?:ING)?|ERROR|FATAL)\b|\.(?:py|cc|cpp|rs):\d|^\[ *\d+\.\d+\]"
    r"|^\s*(?:[\w.]+(?:Error|Exception)|slurmstepd|Message|Last error)\b[^\s:]*:"
)
# How a thread names the next speaker, often with a time: `**ana** 2026-01-02 09:30:00:`.
_SPEAKER = re.compile(r"^.{0,60}\b(?:commented|wrote|said|replied)\b.{0,40}:(?!\d)")
_SUPPOSING = re.compile(
    r"\b(?:if|whether|maybe|perhaps|probably|possibly|might|would|guess|suspect|think|bet|grep"
    r"|(?:check|look(?:ed|ing)?|search(?:ed)?) (?:\w+ ){0,3}for|such as|like|for example|e\.g"
    r"|usually|once|(?:did|do|have|can|could) you|you(?:'d|'ll| will| should)|could be"
    r"|(?:last|another|other|different|previous) (?:time|week|month|year|project|cluster))\b"
    r"|\b(?:no|not|never|without|nothing|\w+n't)\b[\w ]{0,30}[`\"'(]*(?:[\w.]+Error: )?$",
    re.IGNORECASE,
)
_TALKING = re.compile(
    r"\b(?:I|[Ww]e|[Yy]ou|[Mm]y|[Oo]ur|[Mm]ine|means|says?|similar|[Ss]ame|seen|saw)\b|@\w"
)
_GOES_ON_TALKING = re.compile(
    r"\b(?:I|we|my|means|maybe|probably|usually)\b|[?\uff1f][\s`\"')]*$|^[^`]{0,100}` [a-z]"
)
_INTRODUCES_A_PASTE = re.compile(
    r"(?<!Error)[:\uff1a][\s`\"'*>]*(?:[\w.]+:\s*){0,4}(?:[\w']+ ){0,4}[\w.]*$"
)
_QUOTED_IN_A_SENTENCE = re.compile(r"[^\W\d] ?[ (][`\"][^`\"]{0,60}$")
_QUOTED_EXCEPTION = re.compile(r"[`\"][\w.]+Error(?:: [^`\"]{0,60})?$")
_SAMPLE = re.compile(r"\s*\[(?:prompt|response|ground_truth)\]")
_WARNED = re.compile(r"\b(?:WARN(?:ING)?|Warning|warning)\b")
_COPED = re.compile(r"\b(?:retrying|will retry|skipping|skipped|falling back)\b", re.IGNORECASE)
_RETRYING = re.compile(r"\b(?:retrying|will retry)\b", re.IGNORECASE)


def is_remark(before: str, after: str, prefixed: bool, has_figures: bool) -> bool:
    """Whether a person is talking about a line's first message, or a model is, not showing it."""
    if _SAMPLE.match(before):
        return True
    before = _SPEAKER.sub("", before)
    opens_a_code_block = before.count("```") % 2 == 1
    if prefixed or opens_a_code_block or _PROGRAM.search(before):
        return False
    if _is_supposed(before):
        return True
    # Nobody types a message out with its figures: they paste it.
    if has_figures or _INTRODUCES_A_PASTE.search(before):
        return False
    return bool(
        _TALKING.search(before)
        or _QUOTED_IN_A_SENTENCE.search(before)
        or _GOES_ON_TALKING.search(after[:200])
    )


def is_quoted_exception(before: str) -> bool:
    """Whether a remark quotes the message as an exception that its writer did get."""
    return bool(_QUOTED_EXCEPTION.search(before)) and not _is_supposed(before)


def _is_supposed(before: str) -> bool:
    this_sentence = re.split(r"[.!?] (?=[A-Z])", before)[-1]
    return bool(_SUPPOSING.search(this_sentence))


def was_handled(before: str, after: str, next_line: str) -> bool:
    """Whether an error was only reported, by a program that then tried again or went on."""
    before = re.split(r'Traceback|File "', before)[-1]  # in case the line breaks are lost
    # NCCL logs its fatal errors as WARN.
    if (_WARNED.search(before) and "NCCL" not in before) or _COPED.search(f"{before} {after}"):
        return True
    if "Truncating" in after and "Error" not in before:  # an exception may say why it does not
        return True
    return bool(_RETRYING.search(next_line)) and not _TALKING.search(next_line)
