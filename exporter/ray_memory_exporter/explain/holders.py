"""Works out from a log's figures who held the memory, on the host or on a GPU."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ray_memory_exporter.attribution.gpu_failures import own_entry
from ray_memory_exporter.deaths import gpu
from ray_memory_exporter.deaths.death import MemoryUse, Party, method_in, shape_of, total
from ray_memory_exporter.deaths.incident import Allocation, CardShare
from ray_memory_exporter.explain.evidence import Finding, ended_in, first
from ray_memory_exporter.explain.tables import ROWS, Table, largest_first

# The object store is blamed if it held these shares of the largest users, and of all in use.
_STORE_OF_LARGEST, _STORE_OF_ALL = 0.8, 0.3
_SMALL_VICTIM = 0.05  # of all in use: its call did not take the memory
_MOST_WORKERS = 500  # A class that needs more on one node to fill it is not what filled it.
_KERNELS_NAME_LENGTH = 15  # It cuts a process's name there.
_ROUNDING = 1.02  # A message gives three or four digits.
_ENGINES_OWN = ("engine_start", "kv_cache", "engine_wake", "sampler_warm_up")
_BESIDE_AN_ENGINE = re.compile("wake|resume|sleep|execute_model|forward_batch_generation")


def usage_of(findings: Sequence[Finding]) -> tuple[Finding | None, dict[str, float]]:
    """Returns the message in which Ray gives the node's usage, and its figures."""
    found = first(findings, "ray_usage", "ray_legacy_monitor", "ray_kill_early", "ray_exact_usage")
    exact = first(findings, "ray_exact_usage")
    numbers = found.sighting.numbers if found else {}
    return found, (exact.sighting.numbers if exact else {}) | numbers


def memory_use(table: Table | None, findings: Sequence[Finding]) -> MemoryUse:
    """Returns who held the host's memory, by the table and the node's usage."""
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
    users, crowd = memory.users, memory.commonest_class
    if len(users) < ROWS or len(crowd) <= ROWS / 2 or total(crowd) < total(users) / 2:
        return False
    if crowd[-1] not in users[-3:] or crowd[-1].held > 2 * users[-1].held:
        return False  # It ends within the table.
    if memory.shape == "outlier" and total(memory.largest) > total(users) / 2:
        return False
    return used - total(users) < _MOST_WORKERS * users[-1].held


def best_table(host: list[Finding]) -> Table | None:
    """Returns the table that names the largest user. The kernel's kill line is a table of one."""
    tables = [f.sighting.table for f in host if f.sighting.table]
    by_kernel = ended_in(f for f in host if f.name == "kernel_kill")
    if killed := largest_first(list(by_kernel), complete=False):
        tables.append(killed)
    used = max((f.sighting.numbers.get("used_bytes", 0) for f in host), default=0)
    # No other process can be larger than one that holds over half, table or no table.
    tables += [Table((victim,)) for victim in ended_in(host) if victim.held > used / 2 > 0]
    if not tables:
        return None
    largest = max((table.rows[0] for table in tables), key=lambda row: row.bytes or 0)
    naming_it = [table for table in tables if table.rows[0].pid == largest.pid]
    # The first of them, so that the sizes are those at the first kill.
    return next((table for table in naming_it if table.complete), naming_it[0])


def method_of(
    memory: MemoryUse, ended: Sequence[Party], raiser: Party | None, findings: Sequence[Finding]
) -> str | None:
    """Returns the method that the holders of the memory were running, never a bystander's."""
    holders = memory.commonest_class if memory.shape == "crowd" else memory.largest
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


def allocation_in(error: Finding, raiser: Party | None, findings: Sequence[Finding]) -> Allocation:
    """Returns the state of the GPU, as far as PyTorch's message gives it."""
    n = {name: int(value) for name, value in error.sighting.numbers.items()}
    capacity, free, tensors = n.get("total_bytes"), n.get("free_bytes"), n.get("allocated_bytes")
    cache = n.get("unallocated_bytes", max(0, n.get("reserved_bytes", 0) - (tensors or 0)))
    name, method = (raiser.name, method_in(raiser.name) or "") if raiser else ("", "")
    group = name.removesuffix(method).removesuffix(".")
    pid, role = raiser.pid if raiser else None, "actor" if group else "task" if method else ""
    # A driver that cannot tell what a process holds says 0.
    own = CardShare(pid, n.get("own_bytes") or None, group, role)
    used = (capacity or 0) - (free or 0)
    table = error.sighting.table
    rows = [each for each in (table.rows if table else ()) if 0 < each.held <= _ROUNDING * used]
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
    """Returns the asker's own row. In a container, PyTorch lists it under its pid on the host."""
    place = own_entry({place: int(each.held) for place, each in enumerate(rows)}, reserved)
    by_size = None if place is None else rows[place]
    return next((each for each in rows if each.pid == pid), by_size)
