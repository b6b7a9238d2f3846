"""The leaks that `why` was developed on. A step makes a temporary of 50 times what it keeps."""

import asyncio
import collections
import ctypes
import functools
import gc
import itertools
import os
import subprocess
import sys
import threading
import time

import numpy as np
import ray
from job import case, main

KEPT = 200_000
HISTORY = []


def temporary(kept=KEPT):
    scratch = np.ones(50 * kept, np.uint8)
    time.sleep(0.02)
    return scratch


def featurize(number):
    return np.full(KEPT // 8, number)  # site: DictCache


@case("retained", "self.cache")
class DictCache:
    def __init__(self):
        self.cache = {}
        self.recent = collections.deque((b"r" * 2 * KEPT for _ in range(200)), maxlen=200)

    def step(self):
        scratch = temporary()
        self.recent.append(scratch[: 2 * KEPT].tobytes())
        self.cache[len(self.cache)] = featurize(len(self.cache))


@case("retained", "HISTORY")
class ModuleList:
    def step(self):
        scratch = [str(number) for number in range(50_000)]
        HISTORY.extend({"step": n, "text": f"{n:>90}"} for n in range(300))  # site: ModuleList
        return len(scratch)


@case("retained", "self.remember().seen")
class Closure:
    def __init__(self):
        seen = []
        self.remember = lambda item: seen.append(item)

    def step(self):
        self.last = temporary()
        self.remember(os.urandom(KEPT))  # site: Closure


@case("retained", "render")
class MethodCache:
    def __init__(self):
        self.count = itertools.count()
        self.render = functools.cache(self._render)

    def _render(self, number):
        return "x" * (KEPT + number)  # site: MethodCache

    def step(self):
        temporary()
        self.render(next(self.count))


@case("garbage")
class Cycles:
    def __init__(self):
        gc.disable()

    def step(self):
        temporary()
        node = {"payload": bytearray(KEPT)}  # site: Cycles
        node["self"] = node


@case("allocator")
class Fragments:
    def __init__(self):
        self.pins = []

    def step(self):
        blocks = [b"b" * 5000 for _ in range(40 * (1 + len(self.pins)))]
        self.pins.append(blocks[-1])  # The top of the heap stays in use.


@case("native")
class Malloc:
    def __init__(self):
        self.libc = ctypes.CDLL(None)
        self.libc.malloc.restype = ctypes.c_void_p

    def step(self):
        temporary()
        ctypes.memset(self.libc.malloc(KEPT), 1, KEPT)


@case("children")
class Child:
    def __init__(self):
        code = f"import sys\nkept = [b'x' * {KEPT} for _ in iter(sys.stdin.readline, '')]"
        self.child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE)

    def step(self):
        temporary()
        os.write(self.child.stdin.fileno(), b"\n")


@case("retained", "wait().payload")
class WaitingTasks:
    def __init__(self):
        self.never = asyncio.Event()

    async def wait(self):
        payload = b"w" * KEPT  # site: WaitingTasks
        await self.never.wait()
        return payload

    async def step(self):
        temporary()
        asyncio.ensure_future(self.wait())  # noqa: RUF006


@case("retained", "poll().replies")
class ThreadLocals:
    def __init__(self):
        threading.Thread(target=self.poll, daemon=True).start()

    def poll(self):
        replies = []
        while True:
            scratch = temporary()
            replies.append(scratch[:KEPT].copy())  # site: ThreadLocals
            time.sleep(0.1)

    def step(self):
        pass


@case("none")
class Sawtooth:
    def __init__(self):
        self.batch = []

    def step(self):
        temporary()
        self.batch.append(np.ones(KEPT))
        if len(self.batch) == 60:
            self.batch.clear()


@case("none")
class FullBuffer:
    def __init__(self):
        self.buffer = collections.deque((np.ones(KEPT // 8) for _ in range(500)), maxlen=500)

    def step(self):
        temporary()
        self.buffer.append(np.ones(KEPT // 8))


@case("retained", ("CACHE", "_cache", "cache"))
class SympyCache:
    def __init__(self):
        os.environ["SYMPY_CACHE_SIZE"] = "None"
        self.count = itertools.count(2)

    def step(self):
        import sympy

        x, n = sympy.Symbol("x"), next(self.count)
        temporary(30_000)
        sympy.expand((x + n) ** 6 * (x - sympy.Rational(1, n)))  # site: SympyCache


@case("retained", "self.losses")
class TensorGraphs:
    def __init__(self):
        import torch

        self.model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
        self.losses = []

    def step(self):
        import torch

        temporary()
        loss = self.model(torch.randn(100, 256)).square().mean()  # site: TensorGraphs
        self.losses.append(loss)


@case("retained", "Gcf.figs", pause=0.4)
class Figures:
    def step(self):
        import matplotlib

        matplotlib.use("Agg")
        matplotlib.rc("figure", max_open_warning=0)
        from matplotlib import pyplot

        temporary(400_000)
        _, axes = pyplot.subplots()  # site: Figures
        axes.plot(range(100))


@case("retained", "self.table")
class Concatenation:
    def __init__(self):
        import pandas

        self.pandas, self.table = pandas, pandas.DataFrame(np.ones((1, 8)))

    def step(self):
        temporary()
        rows = self.pandas.DataFrame(np.ones((KEPT // 64, 8)))
        self.table = self.pandas.concat([self.table, rows])  # site: Concatenation


@case("retained", "self.batches")
class ArrowTables:
    def __init__(self):
        self.batches = []

    def step(self):
        import pyarrow.compute

        temporary()
        column = pyarrow.compute.random(KEPT // 8)  # site: ArrowTables
        self.batches.append(pyarrow.table({"x": column}))  # site: ArrowTables


@case("retained", "self.results")
class ObjectRefs:
    def __init__(self):
        self.results = []

    def step(self):
        temporary()
        self.results.append(ray.put(np.ones(KEPT // 8)))  # site: ObjectRefs


if __name__ == "__main__":
    main()
