"""The forecast's warnings, in words."""

from collections.abc import Iterator
from dataclasses import replace

from ray_memory_exporter.forecast.outlook import EarlyWarning, Outlook, Phase
from ray_memory_exporter.history.levels import Resource
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot
from ray_memory_exporter.notices import wording
from ray_memory_exporter.notices.condition import Condition, Topic, notice_of
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.notices.phases import phase_name, phase_pace, phase_text
from ray_memory_exporter.support.text import duration, size

# A warning that names nobody waits for a name, for this share of its time left and at most this.
_NAME_WAIT_SHARE, _NAME_WAIT_SECONDS = 0.1, 300.0
_SETTLE_SECONDS = 30.0


def leak_conditions(snapshot: Snapshot, outlook: Outlook) -> Iterator[Condition]:
    """Those that name a process come first, and those that name nobody last."""
    for warning in sorted(outlook.warnings, key=lambda each: _vagueness(each, snapshot)):
        resource, holder = warning.subject
        notice = warning_notice(warning, snapshot, outlook)
        whole = _whole(resource, holder, snapshot)
        if warning.phase:
            yield _phase_condition(warning, warning.phase, notice, snapshot)
            continue
        named = _named(warning, snapshot)
        culprit = named or warning.suspect
        covers = [
            whole,
            *_around(resource, snapshot),
            *([_of(resource, culprit)] if culprit else []),
        ]
        wait = 0.0
        if not named and resource.kind == "memory":
            wait = min(_NAME_WAIT_SHARE * (notice.seconds_left or 0), _NAME_WAIT_SECONDS)
        yield Condition(
            _of(resource, named) if named else whole,
            notice,
            f"{_subject(warning, snapshot)} no longer grows toward the limit.",
            wait,
            _SETTLE_SECONDS,
            covers,
            warning.began,
            holder if isinstance(holder, Identity) else None,
        )


def _phase_condition(
    warning: EarlyWarning, phase: Phase, notice: Notice, snapshot: Snapshot
) -> Condition:
    """It is said when it begins, and again when the very next call will not fit."""
    resource = warning.subject.resource
    topic = ("phase", resource.kind, *resource.labels, *phase.process.group, phase.method)
    covers = [topic, _whole(resource, None, snapshot), *_around(resource, snapshot)]
    return Condition(
        (*topic, "next") if phase.spare < 0 else topic,
        notice,
        f"{phase_name(phase)} is no longer expected to run out of room.",
        keep=_SETTLE_SECONDS,
        covers=covers,
        warned_since=warning.began,
    )


def warning_notice(warning: EarlyWarning, snapshot: Snapshot, outlook: Outlook) -> Notice:
    resource, holder = warning.subject
    where = wording.resource_name(resource, snapshot)
    scope = resource.labels[0] if resource.kind == "memory" else ""
    if phase := warning.phase:
        text, detail = phase_text(phase), phase_pace(phase, snapshot.time)
        if resource.kind == "memory":
            detail = f"{wording.capitalized(where)} is at {size(warning.held)}. {detail}"
        else:
            text = f"{wording.capitalized(where)} is short of room. {text}"
        retries = sum(each.retries for each in snapshot.allocators.get(phase.process, {}).values())
        if resource.kind == "gpu" and retries:
            detail += f" Near misses in its allocator so far: {retries}."
        due = max(0.0, outlook.exhaustion[resource].at - snapshot.time) if phase.period else None
        notice = notice_of(snapshot, warning.alert, text, [detail], phase.process, scope, due)
        return replace(notice, method=phase.method)
    text = f"{_subject(warning, snapshot)} grows {wording.rate(warning.growth.bytes_per_second)}"
    text += f" and holds {size(warning.held)}." if holder else "."
    details, left = [], None
    if exhaustion := outlook.exhaustion.get(resource):
        left = max(0.0, exhaustion.at - snapshot.time)
        low, high = (duration(min(max(0.0, at - snapshot.time), 1e9)) for at in exhaustion[1:3])
        is_telling = left >= 60 and low != high and exhaustion.latest - snapshot.time < 1e9
        spread = f" ({low} to {high})" if is_telling else ""
        text += f" {wording.capitalized(where) if holder else 'It'} {_fate(resource, snapshot)}"
        text += f" in {wording.time_left(left)}{spread}."
    if isinstance(holder, GroupLabels):
        members = {
            who: growth.bytes_per_second
            for (of, who), growth in outlook.growth.items()
            if of == resource and isinstance(who, Identity) and who.group == holder
        }
        if members:
            fastest = wording.process_name(max(members, key=members.__getitem__))
            several = f"{len(members)} of its processes grow, and {fastest} is the fastest."
            details.append(several if len(members) > 1 else f"{fastest} is the one that grows.")
    if warning.suspect:
        text += f" {wording.process_name(warning.suspect)} grew most."
    details += cache_caveat(warning)
    if resource.kind == "disk" and (writer := snapshot.writers.get(resource.labels[0])):
        details.append(f"{writer.name} writes {size(writer.size)} to it at a time.")
    if resource.kind == "disk" and (spilled := spill_bytes(resource, snapshot)):
        details.append(f"Ray's spill files hold {size(spilled)}.")
    return notice_of(snapshot, warning.alert, text, details, holder, scope, left)


def cache_caveat(warning: EarlyWarning) -> list[str]:
    """Returns a sentence for a growth on a GPU that only the driver has measured."""
    if not warning.may_be_cache:
        return []
    return ["This may be only a cache, such as PyTorch's: the driver's figure does not tell."]


def _fate(resource: Resource, snapshot: Snapshot) -> str:
    if resource.kind == "disk" and wording.is_rays_disk(resource, snapshot):
        return "will be too full for Ray to spill to"
    return "reaches the kill threshold" if resource.kind == "memory" else "will be full"


def spill_bytes(disk: Resource, snapshot: Snapshot) -> int:
    return sum(raylet.spill_bytes.get(disk.labels[0], 0) for raylet in snapshot.raylets)


def _subject(warning: EarlyWarning, snapshot: Snapshot) -> str:
    resource, holder = warning.subject
    if holder is None:
        return wording.capitalized(wording.resource_name(resource, snapshot))
    name = wording.holder_name(holder)
    return f"The GPU memory of {name}" if resource.kind == "gpu" else name


def _inner_scope(holder: Identity | GroupLabels | None, snapshot: Snapshot) -> str | None:
    """A scope shows in the one around it as a group with its name."""
    is_other = isinstance(holder, GroupLabels) and holder.role == "other"
    names = (scope.name for scope in snapshot.scopes)
    return next((name for name in names if is_other and holder and name == holder.group), None)


def _named(warning: EarlyWarning, snapshot: Snapshot) -> Identity | GroupLabels | None:
    holder = warning.subject.holder
    return None if _inner_scope(holder, snapshot) else holder


def _vagueness(warning: EarlyWarning, snapshot: Snapshot) -> tuple[bool, bool, bool]:
    named = _named(warning, snapshot)
    return not named, not isinstance(named, Identity), not (warning.suspect or warning.phase)


def _of(resource: Resource, culprit: Identity | GroupLabels) -> Topic:
    """The processes of a class, and an actor's later lives, leak for one reason."""
    group = culprit.group if isinstance(culprit, Identity) else culprit
    return "leak", resource.kind, *group


def _whole(resource: Resource, holder: Identity | GroupLabels | None, snapshot: Snapshot) -> Topic:
    inner = _inner_scope(holder, snapshot)
    return "filling", resource.kind, *((inner,) if inner else resource.labels)


def _around(resource: Resource, snapshot: Snapshot) -> Iterator[Topic]:
    """What fills a scope fills those around it too."""
    for group in snapshot.groups if resource.kind == "memory" else ():
        scope, _, role, name = group.labels
        if role == "other" and name == resource.labels[0] != scope:
            yield "filling", "memory", scope
            yield from _around(Resource("memory", (scope,)), snapshot)
