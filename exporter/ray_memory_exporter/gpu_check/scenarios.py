"""Small jobs that fill a GPU, each in its own way, and what must be measured of each.

A scenario starts its workers through `start`, which gives Ray's actors in the tests and plain
processes in `check-gpu`. Sizes are shares of the card. This file needs nothing else of the package,
and PyTorch only in the workers.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_PAGE = 2 << 20  # The driver maps memory in these.
_STEP_SECONDS = 0.25
PINNED_BYTES = 64 << 20


def _torch() -> Any:
    return __import__("torch")


def _bytes(share: float) -> int:
    return int(share * _torch().cuda.get_device_properties(0).total_memory) // _PAGE * _PAGE


def _tensor(share: float) -> Any:
    return _torch().empty(_bytes(share) // 4, device="cuda")


def _driver(name: str, *arguments: Any) -> None:
    wide = (ctypes.c_size_t(each) if isinstance(each, int) else each for each in arguments)
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*wide):
        raise RuntimeError(f"{name} failed with CUDA's error {status}")


def _create(size: int) -> int:
    """Memory of the first device, straight from the driver."""
    handle, pinned_on_device = ctypes.c_size_t(), (ctypes.c_int * 8)(1, 0, 1, 0)
    _driver("cuMemCreate", ctypes.byref(handle), size, pinned_on_device, 0)
    return handle.value


class _Pool:
    """As vLLM's: it gives its memory back without PyTorch knowing, and it is written in Python."""

    def __init__(self, share: float) -> None:
        torch, word = _torch(), ctypes.c_size_t
        self._small = torch.empty(1, device="cuda")  # The driver's calls need a context.
        self._sizes: dict[int, int] = {}
        self._handles: dict[int, int] = {}
        self._callbacks = (
            ctypes.CFUNCTYPE(word, word, ctypes.c_int, word)(self._allocate),
            ctypes.CFUNCTYPE(None, word, word, ctypes.c_int, word)(lambda *_: None),
        )
        addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks)
        self._allocator = torch._C._cuda_customAllocator(*addresses)
        self._pool = torch.cuda.MemPool(self._allocator)
        with torch.cuda.use_mem_pool(self._pool):
            self.cache = _tensor(share)

    def _allocate(self, size: int, *_: int) -> int:
        address = ctypes.c_size_t()
        _driver("cuMemAddressReserve", ctypes.byref(address), size, 0, 0, 0)
        self._sizes[address.value] = size
        self.wake()
        return address.value

    def wake(self) -> None:
        for address, size in self._sizes.items():
            if address not in self._handles:
                self._handles[address] = _create(size)
                _driver("cuMemMap", address, size, 0, self._handles[address], 0)
                _driver("cuMemSetAccess", address, size, (ctypes.c_int * 3)(1, 0, 3), 1)

    def sleep(self) -> None:
        while self._handles:
            address, handle = self._handles.popitem()
            _driver("cuMemUnmap", address, self._sizes[address])
            _driver("cuMemRelease", handle)


class Trainer:
    def __init__(self, tokens: int = 0) -> None:
        self.weights: list[Any] = []
        self.outputs: list[Any] = []
        if tokens:
            positions = _torch().empty(tokens, device="cuda")
            self.mask = positions[:, None] - positions[None, :]

    def load(self, share: float) -> None:
        self.weights += [_tensor(share / 16) for _ in range(16)]

    def pin(self) -> None:
        self.batch = _torch().empty(PINNED_BYTES // 4, pin_memory=True)

    def update_actor(self, share: float, seconds: float = 0) -> None:
        activations = _tensor(share)
        time.sleep(seconds)
        del activations

    def offload(self) -> None:
        _torch().cuda.empty_cache()

    def compute_log_prob(self, share: float) -> None:
        self.outputs.append(_tensor(share))

    def drop_every_other(self) -> None:
        del self.outputs[::2]

    def drop_first(self) -> None:
        del self.outputs[0]

    def train_step(self, share: float) -> None:
        _tensor(share).requires_grad_().sin().cos().sum().backward()

    def find_batch_size(self, share: float) -> float:
        while True:
            try:
                _tensor(share)
                return share
            except _torch().OutOfMemoryError:
                share /= 2

    def init_collectives(self, share: float) -> None:
        self.load(0.02)
        _driver("cuMemAlloc_v2", ctypes.byref(ctypes.c_size_t()), _bytes(share))

    def map_buffers(self, share: float) -> None:
        self.load(0.02)
        for _ in range(32):
            _create(_bytes(share / 32))


class Engine(Trainer):
    def start(self, share: float) -> None:
        self.pool = _Pool(share)

    def fill_to(self, share: float) -> None:
        _tensor(0.001)
        free, total = _torch().cuda.mem_get_info()
        self.start(share - (1 - free / total))

    def generate(self, share: float) -> None:
        _tensor(share)

    def sleep(self) -> None:
        self.pool.sleep()

    def wake_up(self) -> None:
        self.pool.wake()


class RolloutServer:
    """As vLLM's server: its engine is a child process."""

    def __init__(self) -> None:
        self.engine = Forked(Engine)

    def start(self, share: float) -> None:
        self.engine.start(share)

    def generate(self, share: float) -> None:
        self.engine.generate(share)

    def score(self, share: float) -> None:
        self.engine.compute_log_prob(share)


class Forked:
    """An object in a child process, which ends at its first error."""

    def __init__(self, kind: type, *arguments: object) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._serve, args=(theirs, kind, arguments))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def _serve(self, pipe: Any, kind: type, arguments: tuple[object, ...]) -> None:
        self._pipe.close()
        self._target = kind(*arguments)
        try:
            pipe.send(None)
            while (request := pipe.recv())[0]:
                pipe.send(getattr(self._target, request[0])(*request[1]))
        finally:
            for child in multiprocessing.active_children():  # Python would wait for them.
                child.kill()

    def _call(self, name: str, *arguments: object) -> object:
        self._pipe.send((name, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(("", ()))
        self._process.join()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name)


Start = Callable[..., Any]


def _steps(seconds: float, each: float = _STEP_SECONDS) -> Iterator[int]:
    began = time.monotonic()
    for step in range(round(seconds / each)):
        yield step
        time.sleep(max(0.0, began + (step + 1) * each - time.monotonic()))


class Scenario(NamedTuple):
    play: Callable[[Start, float], None]  # It is given the seconds that a slow change should take.
    reason: str | None  # for which its last allocation fails
    method: str  # in which that happens, under Ray
    facts: frozenset[str]  # see facts.py


SCENARIOS: dict[str, Scenario] = {}


def _scenario(reason: str | None, method: str, *facts: str) -> Callable[[Any], None]:
    def add(play: Callable[[Start, float], None]) -> None:
        SCENARIOS[play.__name__] = Scenario(play, reason, method, frozenset(facts))

    return add


@_scenario("request", "update_actor")
def one_huge_request(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.load(0.1)
    trainer.update_actor(1.5)


@_scenario("request", "__init__")
def mask_in_constructor(start: Start, seconds: float) -> None:
    start(Trainer, 1 << 20).load(0.1)


@_scenario("tensors", "update_actor")
def model_too_large(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.load(0.8)
    trainer.update_actor(0.25)


@_scenario("tensors", "train_step", "backward")
def in_backward(start: Start, seconds: float) -> None:
    start(Trainer).train_step(0.28)


@_scenario("tensors", "update_actor", "asleep")
def beside_own_sleeping_pool(start: Start, seconds: float) -> None:
    worker = start(Engine)
    worker.start(0.6)
    worker.sleep()
    worker.load(0.75)
    worker.update_actor(0.3)


@_scenario("tensors", "score")
def in_a_child(start: Start, seconds: float) -> None:
    server = start(RolloutServer)
    for _ in range(20):
        server.score(0.06)


@_scenario("fragmentation", "update_actor")
def many_holes(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.update_actor(0.85)
    for _ in range(32):
        trainer.compute_log_prob(0.026)
    trainer.drop_every_other()
    trainer.update_actor(0.25)


@_scenario("fragmentation", "update_actor")
def one_tensor_splits_the_cache(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.update_actor(0.85)
    trainer.compute_log_prob(0.4)
    trainer.compute_log_prob(0.01)
    trainer.drop_first()
    trainer.update_actor(0.6)


@_scenario("neighbour", "update_actor")
def engine_stays_awake(start: Start, seconds: float) -> None:
    engine, trainer = start(Engine), start(Trainer)
    engine.start(0.65)
    trainer.load(0.15)
    trainer.update_actor(0.25)


@_scenario("neighbour", "compute_log_prob")
def neighbours_child(start: Start, seconds: float) -> None:
    server, trainer = start(RolloutServer), start(Trainer)
    server.start(0.75)
    for _ in range(10):
        trainer.compute_log_prob(0.04)


@_scenario("outside_allocator", "update_actor")
def collective_buffers(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.init_collectives(0.75)
    trainer.update_actor(0.3)


@_scenario("outside_allocator", "load")
def mapped_by_a_library(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.map_buffers(0.7)
    trainer.load(0.4)


@_scenario("request", "find_batch_size", "caught", "pinned")
def caught(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.pin()
    for _ in _steps(7, 7):  # Outside Ray it takes some seconds to see that a process goes on.
        trainer.find_batch_size(1.2)


@_scenario("tensors", "compute_log_prob", "tensors grow beneath the cache")
def piling_up(start: Start, seconds: float) -> None:
    trainer = start(Trainer)
    trainer.load(0.2)
    trainer.update_actor(0.7)
    for _ in _steps(2 * seconds):
        trainer.compute_log_prob(0.8 * _STEP_SECONDS / seconds)


@_scenario("tensors", "score", "tensors grow beneath the cache")
def piling_up_in_a_child(start: Start, seconds: float) -> None:
    server = start(RolloutServer)
    server.start(0.2)
    server.generate(0.7)
    for _ in _steps(2 * seconds):
        server.score(0.8 * _STEP_SECONDS / seconds)


@_scenario(None, "", "only the cache grows")
def creeping_cache(start: Start, seconds: float) -> None:
    """Each step is a little longer than the last, so none fits in what an earlier one left."""
    trainer = start(Trainer)
    trainer.load(0.2)
    for step in _steps(seconds, seconds / 48):
        trainer.update_actor(0.006 + 0.0003 * step)


@_scenario(None, "")
def engine_at_95(start: Start, seconds: float) -> None:
    engine = start(Engine)
    engine.fill_to(0.95)
    for step in _steps(seconds):
        engine.generate(0.005 * (1 + step % 3))


@_scenario(None, "", "asleep")
def taking_turns(start: Start, seconds: float) -> None:
    engine, trainer = start(Engine), start(Trainer)
    trainer.load(0.15)
    engine.start(0.65)
    for _ in _steps(seconds, 4):
        engine.sleep()
        trainer.update_actor(0.6, 2)
        trainer.offload()
        engine.wake_up()
        engine.generate(0.02)
