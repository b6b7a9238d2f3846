"""A stand-in raylet: Ray's name, flags and log files, with idle processes for workers."""

import contextlib
import json
import os
import signal
import socket
import sys

flags = dict(word[2:].split("=", 1) for word in sys.argv[1:])


def add(count, actor_class, mebibytes, busy, phase_mebibytes):
    """`actor_class` carries any bytes, by surrogateescape; None makes a task worker."""
    workers = []
    for _ in range(count):
        sizes = {"HOLD_MIB": mebibytes, "BUSY": int(busy), "PHASE_MIB": phase_mebibytes}
        environment = {name: str(size) for name, size in sizes.items()}
        title = f"ray::{actor_class or 'IDLE'}{'.step' if phase_mebibytes else ''}"
        pid = os.posix_spawn(flags["stand_in_worker"], [title], environment)
        worker_id, actor_id = os.urandom(28).hex(), f"{os.urandom(12).hex()}01000000"
        core = f"Initializing worker at address: 127.0.0.1:1 node_id={flags['node_id']}\n"
        head = ":job_id:01000000\n"
        if actor_class is not None:
            core += f"Creating actor actor_id={actor_id}\n"
            head += f":actor_name:{actor_class}\n"
        stem = f"{flags['log_dir']}/worker-{worker_id}-01000000-{pid}"
        core_log = f"{flags['log_dir']}/python-core-worker-{worker_id}_{pid}.log"
        for path, text in ((f"{stem}.out", head), (f"{stem}.err", head), (core_log, core)):
            with open(path, "wb") as file:
                file.write(os.fsencode(text))
        workers.append({"pid": pid, "actor_id": actor_id, "worker_id": worker_id, "stem": stem})
    return workers


def remove(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)


with socket.create_server(("127.0.0.1", int(flags["stand_in_port"]))) as server:
    while True:
        with server.accept()[0] as client, client.makefile("rw") as channel:
            if request := channel.readline():
                name, arguments = json.loads(request)
                channel.write(json.dumps({"add": add, "remove": remove}[name](*arguments)) + "\n")
