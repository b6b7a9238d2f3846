"""Writes an incident as a file, and reads one back: whole, or the summary that lists show."""

import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray_memory_exporter.deaths.incident import FORMAT, VERSION, Incident, Named
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.model.readings import JOB
from ray_memory_exporter.support.errors import UserError

MAX_BYTES = 1 << 20
_LAST_DATE = 2**33
_SEEN_APART_SECONDS = 20.0  # Two exporters notice one event at most a sweep apart.

T = TypeVar("T")


@dataclass
class ScopeName:
    scope: str


@dataclass
class ListedVictim(Named):
    ray_session: str = ""


@dataclass
class Summary:
    """What a list of incidents shows. Every format version has the fields without a default."""

    format: str
    verdict: str
    event: str
    time: float
    last_time: float = 0.0
    hostname: str = ""
    scope: ScopeName | None = None
    culprit: Named | None = None
    victims: list[ListedVictim] = field(default_factory=list)

    def is_same_as(self, other: "Summary") -> bool:
        """Whether both are records of one incident, as a server and `run` each write."""
        is_alike = (self.hostname, self.event) == (other.hostname, other.event)
        if not is_alike or self.event == "job_failed":  # Only its own `run` records that.
            return False
        ends = (max(each.time, each.last_time) for each in (self, other))
        if max(self.time, other.time) - min(ends) > _SEEN_APART_SECONDS:
            return False
        ours, theirs = ({(v.ray_session, v.pid) for v in each.victims} for each in (self, other))
        if ours or theirs:
            return bool(ours & theirs)
        scopes = {each.scope.scope for each in (self, other) if each.scope}
        return len(scopes - {JOB}) <= 1


def summary_of(incident: Incident) -> Summary:
    return Summary(
        FORMAT,
        incident.verdict,
        incident.event,
        incident.time,
        incident.last_time,
        incident.hostname,
        ScopeName(incident.scope.scope),
        incident.culprit,
        [ListedVictim(v.pid, v.group, v.event, v.ray_session) for v in incident.victims],
    )


def encode(incident: Incident) -> bytes:
    """Returns the file's content, with one field a line so that `head` shows the verdict."""
    lines = (
        f'"{each.name}": '
        + json.dumps(
            getattr(incident, each.name), ensure_ascii=False, separators=(",", ":"), default=vars
        )
        for each in dataclasses.fields(incident)
    )
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode("utf-8", "replace")


def parse(content: bytes, name: str) -> Incident:
    """Returns the incident in a file, or raises a `UserError` that names the file and its fault."""
    fields = _json(content, name)
    version = fields.get("format_version")
    if type(version) is not int or not 1 <= version < 1 << 31:
        raise _damaged(name, "format_version is missing or wrong")
    if version > VERSION:
        raise UserError(
            f"{name} is an incident file of format version {version}, and this release reads up"
            f' to {VERSION}; upgrade ray-memory-exporter, or read the file\'s "verdict" field'
        )
    incident = _structure(fields, Incident, name)
    if incident.event not in CAUSES and not incident.job:
        raise _damaged(name, "event is missing or wrong")
    if not 0 <= incident.time < _LAST_DATE:
        raise _damaged(name, "time is missing or wrong")
    return incident


def parse_summary(content: bytes, name: str) -> Summary:
    return _structure(_json(content, name), Summary, name)


def _damaged(name: str, fault: str) -> UserError:
    return UserError(f"{name} is a damaged incident file: {fault}")


def _json(content: bytes, name: str) -> dict[str, Any]:
    try:
        fields = json.loads(content.decode("utf-8", "replace"))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            raise UserError(f"{name} holds more than one incident file; name just one") from None
        raise _damaged(name, f"its JSON breaks off at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise _damaged(name, "its JSON cannot be read") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise _damaged(name, "format is missing or wrong")
    return fields


def _structure(fields: dict[str, Any], kind: type[T], name: str) -> T:
    import cattrs  # Only a reader pays for it.

    try:
        return _converter()(fields, kind)  # type: ignore[no-any-return]
    except cattrs.BaseValidationError as error:
        place = cattrs.transform_error(error)[0].rpartition("$")[2].lstrip(".")
        raise _damaged(name, f"{place} is missing or wrong") from None


@functools.cache
def _converter() -> Callable[[Any, type], Any]:
    import cattrs

    converter = cattrs.Converter()
    for kind in (str, bool, int, float):
        converter.register_structure_hook(kind, _strictly)
    return converter.structure


def _strictly(value: Any, kind: type) -> Any:
    """Converts a JSON value. cattrs by itself would make text of null, and accept NaN."""
    is_number = type(value) in (int, float) and abs(value) < 1e20
    if not (is_number if kind in (int, float) else isinstance(value, kind)):
        raise ValueError(value)
    return kind(value)
