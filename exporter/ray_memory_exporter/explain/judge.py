"""Decides the `Death` that a log shows: its cause, who held the memory and who was ended."""

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from enum import IntEnum

from ray_memory_exporter.attribution.gpu_failures import own_entry
from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.death import Death, MemoryUse, Party, method_in, shape_of, total
from ray_memory_exporter.deaths.incident import Allocation, CardShare
from ray_memory_exporter.explain.done import EXPANDABLE_SEGMENTS
from ray_memory_exporter.explain.evidence import Evidence, Finding, first
from ray_memory_exporter.explain.sightings import CRASHES
from ray_memory_exporter.explain.tables import ROWS, Table, largest_first
from ray_memory_exporter.model.events import UNEXPLAINED, Cause

# Wordings that another failure brings about, or that say little: any other is the better cause.
_WEAK = ("no_space_elsewhere", "fallback_failed", "allocation_failed", "memory_error")
# The object store is blamed if it held these shares of the largest users, and of all in use.
_STORE_OF_LARGEST, _STORE_OF_ALL = 0.8, 0.3
_SMALL_VICTIM = 0.05  # of all in use: its call did not take the memory
_KERNELS_NAME_LENGTH = 15  # It cuts a process's name there.
_MEMORY = ("gpu_memory", "object_store", "shared_memory", "commit_limit")
_ENGINES_OWN = ("engine_start", "kv_cache", "engine_wake", "sampler_warm_up")
_BESIDE_AN_ENGINE = re.compile("wake|resume|sleep|execute_model|forward_batch_generation")
_PEERS = ("collective_timeout", "peer_lost")  # what a rank says when another has gone
_ENGINE_FAILURES = ("engine_failed", "engine_timeout")
_SIGNALS = {
    "SIGSEGV": "SIGSEGV|Segmentation",
    "SIGBUS": "SIGBUS|Bus error",
    "SIGILL": "SIGILL|Illegal",
    "SIGFPE": "SIGFPE|Floating",
    "SIGTRAP": "SIGTRAP|trap",
}
_MOST_WORKERS = 500  # A class that needs more on one node to fill it is not what filled it.
_ROUNDING = 1.02  # A message gives three or four digits.


class _Weight(IntEnum):
    """How well a failure explains the end of a run."""

    SURVIVED_DEATH = 0
    INCIDENTAL = 1
    WORKER_DEATH = 2
    NODE_DEATH = 3
    SURVIVED_KILL = 4
    WEAK_RESOURCE = 5
    TOKEN_OVERFLOW = 6
    RESOURCE = 7


@dataclass(frozen=True)
class LoggedDeath(Death):
    findings: tuple[Finding, ...] = ()  # those that show its cause
    ended: tuple[Party, ...] = ()  # killed or dead
    raiser: Party | None = None
    crash: Finding | None = None  # the first that is no echo of another process's end
    other_nodes: tuple[str, ...] = ()  # that ran out of memory later
    outlived: bool = False  # training went on after it
    retried: bool = False


def judge(evidence: Evidence, survived: Set[Cause] = frozenset()) -> LoggedDeath:
    """`survived` are the causes of failures that the job is known to have outlived."""
    findings = evidence.findings()
    problems = sorted({f.cause for f in findings if f.sighting.level != "clue"} - {*UNEXPLAINED})
    failures = [
        f
        for f in findings
        if f.sighting.level in ("kill", "error")
        # An actor or an engine that did not answer, in a run that went on, had not died.
        and not (f.cause in UNEXPLAINED and f.sighting.level == "error" and evidence.outlived(f))
    ]
    # When one rank fails, the others can hang for minutes before they die of it.
    if survived and not first(findings, "collective_timeout"):
        lines = [f.place.line for f in failures if f.cause in UNEXPLAINED]
        lines += [evidence.exceptions[-1].place.line] if evidence.exceptions else []
        last = max(lines, default=0)
        failures = [f for f in failures if f.cause not in survived or f.place.line >= last]
    if not failures:
        return LoggedDeath(also=tuple(problems))

    kills = [f.name for f in failures if f.name in ("ray_kill_retried", "ray_kill_raised")]
    retried = kills[-1:] == ["ray_kill_retried"]
    deaths = [f for f in failures if f.cause in UNEXPLAINED and not evidence.outlived(f)]
    crash = _first_crash(deaths, findings)
    decisive = _decisive(failures, deaths, crash, retried, evidence)
    cause, outlived = decisive.cause, evidence.outlived(decisive)
    of_cause, other_nodes = _on_the_first_node([f for f in failures if f.cause == cause])
    shown_by = [f for f in of_cause if evidence.outlived(f) == outlived] or [decisive]
    ended = _ended(of_cause if cause == "host_memory" else shown_by) or _ended(deaths)
    if cause == "worker_died" and crash and (crashed := crash.writer):
        ended = tuple(sorted(ended, key=lambda each: each.pid != crashed.pid))
    classes = evidence.actor_classes
    ended = tuple(replace(p, name=p.name or classes.get(p.pid or 0, "")) for p in ended)
    raiser = _raiser(sorted(shown_by, key=lambda f: f is not crash and f.name != "engine_failed"))
    if all(f.name == "engine_lost" for f in shown_by):  # Its caller wrote those.
        raiser = next((e.writer for e in evidence.own_exceptions()[::-1] if e.writer), raiser)
    memory = None
    if cause == "host_memory":
        host = _on_the_first_node([f for f in findings if f.cause == cause])[0]
        memory = _memory_use(_holders(host), shown_by)
    culprit = memory.users[0] if memory and memory.users else None  # A log shows no growth.
    method = _method(memory, ended, raiser, shown_by) if memory else None
    if cause in _MEMORY and raiser:
        method = method_in(raiser.name)
    failed = None
    if error := torch_error(shown_by, raiser):
        failed = _allocation(error, raiser, findings)
        failed.has_expandable_segments = EXPANDABLE_SEGMENTS in evidence.done
        culprit = gpu.neighbour(failed)
    return LoggedDeath(
        cause=cause,
        victims=ended or ([raiser] if raiser else []),
        culprit=culprit,
        memory=memory,
        method=method,
        allocation=failed,
        gpu_reason=gpu.reason(failed) if failed else None,
        findings=tuple(shown_by),
        ended=ended,
        raiser=raiser,
        crash=crash,
        other_nodes=other_nodes,
        also=tuple(problem for problem in problems if problem != cause),
        outlived=outlived,
        retried=retried and cause == "host_memory",
    )


def _decisive(
    failures: list[Finding],
    deaths: list[Finding],
    crash: Finding | None,
    retried: bool,
    evidence: Evidence,
) -> Finding:
    """Returns the failure that ended the run."""
    death_files = {death.place.file for death in deaths}
    # The lines on which a process that died gave a reason of its own.
    reasons = [f.place.line for f in deaths if f is crash or f.name in _ENGINE_FAILURES]
    if first(deaths, "engine_lost"):
        reasons = [each.place.line for each in evidence.own_exceptions()[-1:]]
    fatal = [f for f in failures if f.name == "ray_kill_raised" and not evidence.outlived(f)]
    first_death = min((f.order for f in (*deaths, *fatal)), default=0)

    def weight(finding: Finding) -> _Weight:
        if evidence.outlived(finding):
            if finding.cause in UNEXPLAINED:
                return _Weight.SURVIVED_DEATH
            return _Weight.SURVIVED_KILL if finding.sighting.level == "kill" else _Weight.INCIDENTAL
        if finding.cause == "worker_died":
            return _Weight.WORKER_DEATH
        if finding.cause == "node_died":
            # Workers die with their node, but a node that goes after a crash was only shut down.
            is_later = crash and crash.writer and crash.order < finding.order
            return _Weight.INCIDENTAL if is_later else _Weight.NODE_DEATH
        if finding.cause == "token_overflow":
            # Servers reject long prompts all day, so one does not explain a death elsewhere.
            is_elsewhere = death_files and finding.place.file not in death_files
            is_earlier = finding.place.line < min(reasons, default=0)
            return _Weight.INCIDENTAL if is_elsewhere or is_earlier else _Weight.TOKEN_OVERFLOW
        is_weak = finding.name in _WEAK or (retried and finding.cause == "host_memory")
        return _Weight.WEAK_RESOURCE if is_weak else _Weight.RESOURCE

    # Of equals, the first paste of a report is its subject. In it, the failure that led to the
    # first death is the cause, since the other nodes then fail in their own ways.
    return max(failures, key=lambda f: (weight(f), -f.place.part, f.order <= first_death, f.order))


def _first_crash(deaths: list[Finding], findings: list[Finding]) -> Finding | None:
    """Returns the first crash, but not the abort of a rank that had only lost its peers."""
    complaints = [f for f in findings if f.name in _PEERS]

    def is_echo(crash: Finding) -> bool:
        return signal_of(crash) == "SIGABRT" and any(
            each.place.line <= crash.place.line + 3  # C++ gives the reason on the next line.
            and (each.writer == crash.writer or not (each.writer and crash.sighting.last_words))
            for each in complaints
        )

    return next((f for f in deaths if f.name in CRASHES and not is_echo(f)), None)


def signal_of(crash: Finding) -> str:
    """Returns the signal by which a process ended itself. A failed check aborts."""
    said = crash.sighting.excerpt if crash.name != "failed_check" else ""
    return next((name for name, words in _SIGNALS.items() if re.search(words, said)), "SIGABRT")


def _on_the_first_node(findings: list[Finding]) -> tuple[list[Finding], tuple[str, ...]]:
    """Returns the messages of the node where Ray killed first, and the other nodes' names."""
    nodes: dict[str, None] = {}
    kept, node = [], None
    for finding in findings:
        if finding.name == "ray_usage" and (node := finding.sighting.words.get("node")):
            nodes.setdefault(node)
        if node in (None, next(iter(nodes), None)):
            kept.append(finding)
    return kept, tuple(nodes)[1:]


def _method(
    memory: MemoryUse, ended: Sequence[Party], raiser: Party | None, findings: Sequence[Finding]
) -> str | None:
    """Returns the call of those that held the memory. A bystander's is not it."""
    holders = memory.last_class if memory.shape == "crowd" else memory.largest
    titles = [each.name for each in holders]
    names = [name for name in titles if name.partition(".")[0] == titles[0].partition(".")[0]]
    names = [name for name in names if name.startswith("ray::")]
    by_kernel = first(findings, "kernel_kill", "kernel_killer")
    for each in () if by_kernel else ended:
        is_small = each.bytes is not None and each.held < _SMALL_VICTIM * (memory.used or 0)
        # Ray's list of victims gives any actor's constructor as its task, whatever it was doing.
        if not (memory.is_bystander(each) or is_small or each.name.endswith(".__init__")):
            names.append(each.name)
    if by_kernel:
        names = [name for name in names if len(name) != _KERNELS_NAME_LENGTH]
    if first(findings, "allocation_failed", "memory_error") and raiser:
        names.insert(0, raiser.name)
    return next(filter(None, map(method_in, names)), None)


def torch_error(findings: Sequence[Finding], raiser: Party | None) -> Finding | None:
    """Returns PyTorch's fullest message about the raiser, unless an engine has said more."""
    errors = [
        each
        for each in findings
        if each.name.startswith("torch_") and "asked_bytes" in each.sighting.numbers
    ]

    def fit(error: Finding) -> tuple[bool, bool, int]:
        is_raisers = not (raiser and error.writer) or error.writer.pid == raiser.pid
        return "total_bytes" in error.sighting.numbers, is_raisers, error.order

    return None if first(findings, *_ENGINES_OWN) else max(errors, key=fit, default=None)


def _allocation(error: Finding, raiser: Party | None, findings: Sequence[Finding]) -> Allocation:
    n = {name: int(value) for name, value in error.sighting.numbers.items()}
    capacity, free, tensors = n.get("total_bytes"), n.get("free_bytes"), n.get("allocated_bytes")
    cache = n.get("unallocated_bytes", max(0, n.get("reserved_bytes", 0) - (tensors or 0)))
    name, method = (raiser.name, method_in(raiser.name) or "") if raiser else ("", "")
    group = name.removesuffix(method).removesuffix(".")
    pid, role = raiser.pid if raiser else None, "actor" if group else "task" if method else ""
    own = CardShare(pid, n.get("own_bytes"), group, role)
    used = (capacity or 0) - (free or 0)
    table = error.sighting.table
    rows = [each for each in (table.rows if table else ()) if each.held <= _ROUNDING * used]
    if own.bytes is None and (row := _own_row(rows, own.pid, (tensors or 0) + cache)):
        own.bytes, rows = int(row.held), [each for each in rows if each is not row]
    if own.bytes is not None and own.bytes > _ROUNDING * used:  # as under WSL
        own.bytes = None
    # PyTorch still counts the pool of an engine that sleeps, which the driver has taken back.
    held = used if own.bytes is None else own.bytes
    is_asleep = bool(used and tensors) and (tensors or 0) + cache > _ROUNDING * held
    sizes = [_ROUNDING * each.held for each in rows]
    if own.bytes is None and sizes and max(sizes) < (tensors or 0) + cache and sum(sizes) >= used:
        tensors, is_asleep = None, False  # It is one of them, and nothing tells which.
    writers = {each.writer.pid: each.writer.name for each in findings if each.writer}
    return Allocation(
        gpu=str(n.get("gpu", "")),
        method=method,
        request_bytes=n["asked_bytes"],
        free_bytes=free,
        total_bytes=capacity,
        limit_bytes=n.get("allowed_bytes"),
        allocated_bytes=max(0, held - cache) if is_asleep else tensors,
        cache_bytes=min(cache, held) if is_asleep else cache,
        own=own,
        others=[CardShare(each.pid, int(each.held), writers.get(each.pid, "")) for each in rows],
        has_sleeping_pool=is_asleep
        or n.get("private_bytes", 0) > gpu.ENGINES_POOL
        or any(_BESIDE_AN_ENGINE.search(each) for each in error.sighting.functions),
    )


def _own_row(rows: Sequence[Party], pid: int | None, reserved: int) -> Party | None:
    """In a container, PyTorch lists its own process as another, under the host's pid for it."""
    place = own_entry({place: int(each.held) for place, each in enumerate(rows)}, reserved)
    by_size = None if place is None else rows[place]
    return next((each for each in rows if each.pid == pid), by_size)


def usage_of(findings: Sequence[Finding]) -> tuple[Finding | None, dict[str, float]]:
    """Returns the message in which Ray gives the node's usage, and its figures."""
    found = first(findings, "ray_usage", "ray_legacy_monitor", "ray_kill_early", "ray_exact_usage")
    exact = first(findings, "ray_exact_usage")
    numbers = found.sighting.numbers if found else {}
    return found, (exact.sighting.numbers if exact else {}) | numbers


def _memory_use(table: Table | None, findings: Sequence[Finding]) -> MemoryUse:
    users, numbers = table.rows if table else (), usage_of(findings)[1]
    used, store = numbers.get("used_bytes"), numbers.get("store_bytes", 0)
    if table and not table.complete:
        return MemoryUse("partial", users, used)
    memory = MemoryUse(shape_of(users, used), users, used)
    if not (users and used):
        return memory
    # Ray's figure for a worker includes the objects that it wrote to the store.
    if store >= max(_STORE_OF_LARGEST * total(memory.largest), _STORE_OF_ALL * used):
        words = (
            f"held {store / used:.0%} of all in use, which Ray also counts in its workers' sizes"
        )
        blamed = Party(None, "The object store", store, "object_store", "object_store", trend=words)
        return replace(memory, shape="store", blamed=[blamed])
    if _is_a_crowd(memory, used):
        return replace(memory, shape="crowd")
    # A paste that ends among equal rows may have had more of them.
    if len(memory.largest) == len(users) and total(users) < used / 2 < ROWS * users[-1].held:
        return replace(memory, shape="partial")
    return memory


def _is_a_crowd(memory: MemoryUse, used: float) -> bool:
    """Whether one class fills Ray's table to its end and may well go on."""
    users, crowd = memory.users, memory.last_class
    if len(users) < ROWS or len(crowd) <= ROWS / 2 or total(crowd) < total(users) / 2:
        return False
    if memory.shape == "outlier" and total(memory.largest) > total(users) / 2:
        return False
    return used - total(users) < _MOST_WORKERS * users[-1].held


def _holders(host: list[Finding]) -> Table | None:
    """The table that names the largest user. The kernel's kill line is a table of one."""
    tables = [f.sighting.table for f in host if f.sighting.table]
    by_kernel = _ended(f for f in host if f.name == "kernel_kill")
    if killed := largest_first(list(by_kernel), complete=False):
        tables.append(killed)
    used = max((f.sighting.numbers.get("used_bytes", 0) for f in host), default=0)
    # No other process can be larger than one that holds over half, table or no table.
    tables += [Table((victim,)) for victim in _ended(host) if victim.held > used / 2 > 0]
    if not tables:
        return None
    largest = max((table.rows[0] for table in tables), key=lambda row: row.bytes or 0)
    naming_it = [table for table in tables if table.rows[0].pid == largest.pid]
    # The first of them, so that the sizes are those at the first kill.
    return next((table for table in naming_it if table.complete), naming_it[0])


def _ended(findings: Iterable[Finding]) -> tuple[Party, ...]:
    """Each process once, in order, with whatever its several mentions tell."""
    processes: dict[int | None, Party] = {}
    for finding in findings:
        for process in finding.sighting.ended:
            known = processes.get(process.pid, process)
            size = process.bytes if known.bytes is None else known.bytes
            processes[process.pid] = Party(process.pid, known.name or process.name, size)
    return tuple(processes.values())


def _raiser(findings: list[Finding]) -> Party | None:
    candidates = [f.sighting.raiser for f in findings] + [f.writer for f in findings]
    return next((process for process in candidates if process), None)
