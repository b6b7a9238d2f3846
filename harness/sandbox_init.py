"""Pid 1 of a sandbox: starts processes and opens sockets there on the test's behalf."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import struct
import sys

SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1

exit_codes = {}


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            exit_codes[found[0]] = os.waitstatus_to_exitcode(found[1])


def spawn(request, fds):
    os.chdir(request["cwd"])
    actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(fds)]
    argv = request["argv"]
    os.environ["PATH"] = request["env"]["PATH"]  # posix_spawnp searches the caller's PATH
    # Python ignores the first, and a shell ignores the others for tests run in the background.
    defaults = signal.SIGPIPE, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP
    return os.posix_spawnp(
        argv[0], argv, request["env"], file_actions=actions, setsid=True, setsigdef=defaults
    )


def serve(channel):
    while True:
        message, fds, _, _ = socket.recv_fds(channel, 1 << 20, 3)
        if not message:
            return  # The test has gone; the end of pid 1 ends everything in the sandbox.
        for fd in fds:
            os.set_inheritable(fd, False)
        request, answer, give = json.loads(message), {}, []
        try:
            if request["do"] == "spawn":
                answer["pid"] = spawn(request, fds)
            elif request["do"] == "kill":
                os.kill(request["pid"], request["signal"])
            elif request["do"] == "poll":
                answer["code"] = exit_codes.get(request["pid"])
            elif request["do"] == "socket":
                give = [socket.socket().detach()]
        except OSError as error:
            answer = {"errno": error.errno, "error": str(error)}
        socket.send_fds(channel, [json.dumps(answer).encode()], give)
        for fd in (*fds, *give):
            os.close(fd)


if __name__ == "__main__":
    with socket.socket() as probe:
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
    signal.signal(signal.SIGCHLD, reap)
    os.set_inheritable(int(sys.argv[1]), False)
    serve(socket.socket(fileno=int(sys.argv[1])))
