"""Notices as the text of a Slack message."""

import re
from collections.abc import Iterable, Sequence

from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.text import printable

# Slack reads these three as markup, so an actor named <!channel> would ping everyone.
ENTITIES = (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"))
BARE_MENTION = "(?i)@(channel|here|everyone)"  # A zero-width space after the @ disarms it.
MAX_CHARACTERS = 4000  # what Slack advises


def message_text(notices: Sequence[Notice]) -> str:
    return "\n\n".join(map(_paragraph, notices))


def notices_that_fit(notices: Iterable[Notice]) -> int:
    """How many, from the first on, make one message. One always does."""
    count = length = 0
    for notice in notices:
        length += len(_paragraph(notice)) + (2 if count else 0)
        if length > MAX_CHARACTERS:
            break
        count += 1
    return count


def _paragraph(notice: Notice) -> str:
    mark = "RESOLVED" if notice.state == "resolved" else notice.severity.upper()
    text = "\n".join(map(printable, (f"[{mark}] {notice.text}", *notice.details)))
    if notice.hostname not in text:
        text += f"\nOn {notice.hostname}."
    for character, entity in ENTITIES:
        text = text.replace(character, entity)
    text = re.sub(BARE_MENTION, "@\u200b\\1", text)
    if len(text) > MAX_CHARACTERS:  # The cut must not leave half an entity.
        text = re.sub("&[a-z]*$", "", text[: MAX_CHARACTERS - 1]) + "…"
    return text
