"""One thing worth saying. Every view shows these same words."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from ray_memory_exporter.notices.kinds import KINDS, Severity

# An alert is firing until it is resolved. An event just happened.
State = Literal["firing", "resolved", "event"]


@dataclass(frozen=True)
class Notice:
    time: float
    kind: str  # a name in `KINDS`
    text: str  # a sentence or two that can stand alone
    details: tuple[str, ...] = ()  # further lines
    state: State = "event"
    hostname: str = ""
    scope: str = ""
    group: str | None = None
    pid: int | None = None  # as Ray prints it
    actor_id: str | None = None
    seconds_left: float | None = None
    method: str | None = None  # of a phase that will not fit

    @property
    def severity(self) -> Severity:
        return "info" if self.state == "resolved" else KINDS[self.kind].severity

    @property
    def lines(self) -> tuple[str, ...]:
        return self.text, *self.details

    def to_json(self) -> dict[str, object]:
        """What the page, the report and the guard's hook receive."""
        kind = KINDS[self.kind]
        return asdict(self) | {
            "details": list(self.details),
            "severity": self.severity,
            "summary": kind.summary,
            "runbook": kind.runbook or None,
        }


def stored_notices(stored: Iterable[Mapping[str, Any]]) -> list[Notice]:
    """Returns the notices whose `to_json()` was kept, less any that is damaged or unknown."""
    notices = []
    for each in stored:
        with contextlib.suppress(LookupError, TypeError):
            own = {field.name: each[field.name] for field in fields(Notice) if field.name in each}
            if own["kind"] in KINDS:
                own["details"] = tuple(own["details"])
                notices.append(Notice(**own))
    return notices
