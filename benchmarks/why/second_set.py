"""More leaks, which were written after `why` had passed the tuning set."""

import collections
import concurrent.futures
import ctypes
import dataclasses
import functools
import io
import itertools
import json
import logging
import multiprocessing
import os
import queue
import random
import sqlite3
import threading
import time
from typing import ClassVar

import numpy as np
import ray
from job import case, main

KEPT = 250_000


def scratch():
    block = bytearray(b"s") * (50 * KEPT)
    time.sleep(0.01)
    return block


class Recorder(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)


@case("retained", ".records")
class LogRecords:
    def __init__(self):
        logging.getLogger("audit").addHandler(Recorder())
        logging.getLogger("audit").propagate = False

    def step(self):
        scratch()
        prompt = os.urandom(KEPT // 2).hex()  # site: LogRecords
        logging.getLogger("audit").warning("prompt %s", prompt)


class Episode:
    everyone: ClassVar[list] = []

    def __init__(self):
        self.frames = np.random.rand(KEPT // 8)  # site: Registry
        Episode.everyone.append(self)


@case("retained", "Episode.everyone")
class Registry:
    def step(self):
        self.work = scratch()
        Episode()


@case("retained", "self.errors")
class Tracebacks:
    def __init__(self):
        self.errors = []

    def parse(self):
        document = "{" * KEPT + str(time.time())  # site: Tracebacks
        return int(document[:5])

    def step(self):
        scratch()
        try:
            self.parse()
        except ValueError as error:
            self.errors.append(error)


@case("retained", "self.outbox")
class UnreadQueue:
    def __init__(self):
        self.outbox = queue.Queue()

    def step(self):
        scratch()
        self.outbox.put(json.loads(json.dumps([[0.5] * 50] * 150)))  # site: UnreadQueue


@case("retained", "self.experience")
class KeptArguments:
    def __init__(self):
        self.experience = []

    @staticmethod
    def arguments():
        return ({"text": os.urandom(KEPT // 2).hex()},)

    def step(self, rollout):
        scratch()
        self.experience.append(rollout)  # site: KeptArguments


@case("retained", "self.crops")
class Views:
    def __init__(self):
        self.crops = []

    def step(self):
        scratch()
        image = np.ones((500, KEPT // 500), np.uint8)  # site: Views
        self.crops.append(image[:4, :4])


@dataclasses.dataclass
class State:
    values: list
    previous: object


@case("retained", "self.state")
class Chain:
    state = None

    def step(self):
        scratch()
        for _ in range(20):
            self.state = State([random.random() for _ in range(400)], self.state)  # site: Chain


@case("retained", "self.transcript")
class TextBuffer:
    def __init__(self):
        self.transcript = io.StringIO()

    def step(self):
        scratch()
        self.transcript.write("t" * KEPT + str(time.time()))  # site: TextBuffer


@case("retained", "self.pending")
class Futures:
    def __init__(self):
        self.pool, self.pending = concurrent.futures.ThreadPoolExecutor(2), set()

    def download(self):
        return random.randbytes(KEPT)  # site: Futures

    def step(self):
        scratch()
        self.pending.add(self.pool.submit(self.download))


class Simulator:
    def __init__(self):
        self.by_agent = collections.defaultdict(list)

    def advance(self):
        for agent in range(40):
            self.by_agent[agent].append(np.ones(KEPT // 320))  # site: Wrapped


class Wrapper:
    def __init__(self, env):
        self.env = env

    def advance(self):
        self.env.advance()


@case("retained", ".by_agent")
class Wrapped:
    def __init__(self):
        self.envs = [Wrapper(Wrapper(Simulator())) for _ in range(2)]

    def step(self):
        scratch()
        for env in self.envs:
            env.advance()


def score(text, memo={}):  # noqa: B006
    memo[text] = text.split()  # site: DefaultArgument


@case("retained", "memo")
class DefaultArgument:
    def step(self):
        scratch()
        score(" ".join(str(random.random()) for _ in range(3000)))


@case("retained", "self.seen", pause=0)
class BusySet:
    def __init__(self):
        self.seen = set()

    def step(self):
        candidates = [f"{random.random():>200}" for _ in range(25_000)]  # site: BusySet
        self.seen.update(candidates[:500])


@case("retained", "serve().request")
class BlockedThreads:
    def __init__(self):
        self.never = threading.Event()

    def serve(self):
        request = bytes(range(250)) * (KEPT // 250)  # site: BlockedThreads
        self.never.wait()
        return request

    def step(self):
        scratch()
        threading.Thread(target=self.serve, daemon=True).start()


@case("retained", ("self.loader", "saved"))
class CycledLoader:
    def __init__(self):
        self.loader = itertools.cycle(self.batches())

    def batches(self):
        while True:
            yield np.ones(KEPT, np.uint8)  # site: CycledLoader

    def step(self):
        scratch()
        next(self.loader)


@case("retained", "activations")
class ForwardHook:
    def __init__(self):
        import torch

        activations = []

        def hook(module, inputs, output):
            activations.append(output.detach().clone())  # site: ForwardHook

        self.model = torch.nn.Sequential(torch.nn.Linear(64, 250), torch.nn.ReLU())
        self.model[0].register_forward_hook(hook)
        self.batch = torch.randn(250, 64)

    def step(self):
        scratch()
        self.model(self.batch)


@case("retained", "self.thumbnails")
class Images:
    def __init__(self):
        self.thumbnails = {}

    def step(self):
        from PIL import Image

        scratch()
        self.thumbnails[time.time()] = Image.new("RGB", (250, 250), "red")  # site: Images


class Node:
    def __init__(self, parent=None):
        self.parent, self.children = parent, []
        self.weights = np.ones(KEPT // 16)  # site: SearchTrees
        if parent:
            parent.children.append(self)


@case("garbage")
class SearchTrees:
    """The collector is on, but each tree outlives the young collections."""

    def step(self):
        scratch()
        root = Node()
        Node(root)
        return len([[] for _ in range(10_000)])


@case("allocator")
class NoTrim:
    def __init__(self):
        libc, self.length = ctypes.CDLL(None), 20 * KEPT
        libc.mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        libc.mallopt(-4, 0)  # M_MMAP_MAX

    def step(self):
        self.length += KEPT
        return len(b"p" * self.length)


@case("native")
class Sqlite:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table blobs (content)")

    def step(self):
        scratch()
        self.database.execute(f"insert into blobs values (randomblob({KEPT}))")


def hoard(requests):
    kept = []
    while requests.recv():
        kept.append(b"h" * KEPT)


@case("children")
class ForkedWorker:
    def __init__(self):
        theirs, self.requests = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=hoard, args=[theirs]).start()

    def step(self):
        scratch()
        self.requests.send(True)


@case("retained", "self.handles")
class AsyncRefs:
    def __init__(self):
        self.handles = {}

    async def step(self):
        scratch()
        self.handles[time.time()] = {"weights": ray.put(b"w" * KEPT)}  # site: AsyncRefs


@case("none")
class BoundedCache:
    def __init__(self):
        self.lookup = functools.lru_cache(3000)(lambda _: b"v" * random.randint(100, 60_000))
        for _ in range(4000):
            self.lookup(random.random())

    def step(self):
        scratch()
        for _ in range(10):
            self.lookup(random.random())


@case("none")
class Phases:
    def step(self):
        is_training = time.time() % 14 < 7
        self.optimizer = (getattr(self, "optimizer", None) or b"o" * 10**8) if is_training else None
        return len([str(n) for n in range(random.randint(1000, 80_000))])


@case("none")
class ShortCycles:
    def step(self):
        scratch()
        for _ in range(300):
            cycle = [b"c" * 5000]
            cycle.append(cycle)


if __name__ == "__main__":
    main()
