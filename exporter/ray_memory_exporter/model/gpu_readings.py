"""What the agents of processes that use a GPU have published. Nothing here is attributed yet."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Allocator(NamedTuple):
    """What PyTorch's allocator holds on one GPU.

    In a snapshot these are only what is resident: an engine that sleeps has given its pool back to
    the driver without PyTorch knowing, and that part is taken off.
    """

    allocated: int  # by live tensors
    reserved: int  # taken from the driver: the tensors, and the cache around them
    fragments: int = 0  # of the cache, what lies between tensors and cannot be given back
    private_pools: int = 0  # of `reserved`, what belongs to an engine's pool or to CUDA graphs
    asleep: int = 0  # what was taken off
    retries: int = 0  # times that the driver refused and the cache was flushed, since the start
    errors: int = 0  # allocations that failed, caught ones included, since the start

    @property
    def cache(self) -> int:
        return self.reserved - self.allocated


class Device(NamedTuple):
    """A GPU as a process knows it."""

    uuid: str  # empty where PyTorch gives none
    name: str  # its entry in CUDA_VISIBLE_DEVICES, or else its index


class GpuCall(NamedTuple):
    method: str
    device: Device
    began: float
    ended: float | None
    level: int
    rise: int
    kept: int  # by all of the method's calls so far


class Failure(NamedTuple):
    """As `FailedAllocation` in the snapshot. Pids are those of the process's own namespace."""

    number: int  # counted from 1 in each process
    time: float
    pid: int
    ancestors: tuple[int, ...]  # nearest first
    rank: str
    actor: str  # its class, if it is one
    method: str
    line: str
    is_in_backward: bool
    device: Device
    allocator: Allocator
    request: int
    free: int
    total: int
    limit: int | None
    has_expandable_segments: bool
    holders: Mapping[int, int]  # by the driver's pids, which an old one takes from the host
    was_caught: bool | None  # None until it is known
    unread: int = 0  # failures just before it that were overwritten


class GpuProcess(NamedTuple):
    pid: int  # as the exporter sees it
    is_alive: bool
    allocators: Mapping[Device, Allocator]
    pinned: int | None = None
    calls: Sequence[GpuCall] = ()  # each time that one has changed
    failures: Sequence[Failure] = ()  # each when it is new, and again when it is settled
