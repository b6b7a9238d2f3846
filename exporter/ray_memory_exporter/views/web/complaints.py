"""Warnings that clients can cause, and so must not be able to flood the log with."""

import asyncio
import logging

from ray_memory_exporter.support.text import printable

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60.0
_quiet_until: dict[str, float] = {}


def complain(template: str, *details: object, exc_info: bool = False) -> None:
    """Logs each template at most once a minute, with its details cut short and escaped."""
    now = asyncio.get_running_loop().time()
    if now >= _quiet_until.get(template, now):
        _quiet_until[template] = now + _QUIET_SECONDS
        shown = (printable(str(detail)[:200]) for detail in details)
        log.warning(template, *shown, exc_info=exc_info)
