"""python leaky.py NAME: repeats one step, beside a temporary 50 times what the step keeps."""

import collections
import ctypes
import gc
import itertools
import os
import pickle
import subprocess
import sys
import threading
import time

KEPT = 200_000
CACHE, INBOX, PINS = {}, [], []
RECENT = collections.deque((b"r" * KEPT for _ in range(100)), maxlen=100)
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def healthy(number):
    RECENT.append(b"r" * KEPT)


def retained(number):
    healthy(number)
    CACHE[number] = b"c" * KEPT  # retained


def received(number):
    """As with what Ray hands to a method, no line of this file makes the object."""
    import concurrent.futures

    with concurrent.futures.ThreadPoolExecutor() as pool:
        message = pool.submit(pickle.loads, pickle.dumps(b"m" * KEPT)).result()
    INBOX.append(message)  # received


def garbage(number):
    gc.disable()
    cycle = [b"g" * KEPT]  # garbage
    cycle.append(cycle)


def allocator(number):
    blocks = [b"a" * 5000 for _ in range(25 * (1 + number))]
    PINS.append(blocks[-1])  # The top of the heap stays in use.


def native(number):
    ctypes.memset(libc.malloc(KEPT), 1, KEPT)


def children(number):
    if not number:
        threading.Thread(target=subprocess.run, args=[[sys.executable, __file__, "native"]]).start()


step = globals()[sys.argv[1]]
for number in itertools.count():
    temporary = b"t" * (0 if step is allocator else 50 * KEPT)
    step(number)
    del temporary
    if number == 3:
        print("ready", os.getpid(), flush=True)
    time.sleep(0.04)
