"""How to put the agent into a job, and how to talk to the one in a process.

Pids here are the asker's own view of a process, as in a `ProcessKey`.
"""

import json
import os
import re
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ray_memory_exporter.agent import sockets

BOOT_FOLDER = str(Path(sockets.__file__).with_name("boot"))
_PROTOCOL = 1
_LONGEST_ANSWER = 16 << 20


class AgentError(Exception):
    """The agent did not do what was asked. The message completes "The agent ..."."""


class NoAgent(AgentError):
    pass


class NotLoaded(NoAgent):
    pass


class Relief(NamedTuple):
    collected: int  # bytes of the objects that the collection freed
    trimmed: int  # bytes that the trim then gave back to the kernel
    returned: int  # how far the process's memory fell in all
    has_collected: bool = True  # not where that could spoil a CUDA graph


def agent_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns what to add to a job's environment so that its Python processes load the agent."""
    path = environment.get("PYTHONPATH")
    return {"PYTHONPATH": f"{BOOT_FOLDER}{os.pathsep}{path}" if path else BOOT_FOLDER}


class AgentClient:
    """One conversation. Whatever it started in the process ends when it is closed."""

    def __init__(self, pid: int, timeout: float, procfs: str = "/proc") -> None:
        self._socket = _connect(pid, timeout, procfs)
        self._lines = self._socket.makefile("rb")
        try:
            greeting = self._read()
            if greeting.get("protocol") != _PROTOCOL:
                raise AgentError("is of another release")
            if "refusal" in greeting:
                raise AgentError(greeting["refusal"])
        except AgentError:
            self.close()
            raise

    def __enter__(self) -> "AgentClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def ask(self, request: str, seconds: float | None = None) -> dict[str, Any]:
        """Returns the agent's answer. It has `is_late` if the agent gave up after `seconds`."""
        try:
            limit = {} if seconds is None else {"seconds": seconds}
            line = json.dumps({"do": request, **limit}).encode() + b"\n"
            self._socket.sendall(line, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise AgentError("hung up") from error
        answer = self._read()
        if "error" in answer:
            raise AgentError(f"failed at {request}: {answer['error']}")
        return answer

    def relieve(self) -> Relief:
        answer = self.ask("relieve")
        return Relief(**{name: answer[name] for name in Relief._fields if name in answer})

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._lines.readline(_LONGEST_ANSWER)))
        except TimeoutError as error:
            raise AgentError("does not answer: the process is stopped, or holds the GIL") from error
        except (OSError, ValueError, TypeError) as error:
            raise AgentError("hung up") from error


def relieve(pid: int, timeout: float, procfs: str = "/proc") -> Relief | None:
    """Has the agent collect cycles and trim the heap. Returns None if none did so in time."""
    try:
        with AgentClient(pid, timeout, procfs) as agent:
            return agent.relieve()
    except AgentError:
        return None


def _connect(pid: int, timeout: float, procfs: str) -> socket.socket:
    problem: NoAgent = NotLoaded("is not loaded")
    for address in _addresses(f"{procfs}/{pid}"):
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(timeout)
            connection.connect(address)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            peer_pid, user, _ = struct.unpack("iII", peer)
            if peer_pid == pid:  # Anyone can listen on a name like the agent's.
                if os.geteuid() in (0, user):
                    return connection
                raise PermissionError
        except PermissionError:
            problem = NoAgent("answers only its own user and root")
        except OSError:
            problem = NoAgent(f"is out of reach from here: see {sockets.FOLDER_VARIABLE}")
        connection.close()
    raise problem


def _addresses(process: str) -> list[bytes]:
    """Returns the addresses of the process's agent, from its own network namespace's sockets."""
    try:
        pids = re.search(rb"\n(?:NSpid:.*)\t(\d+)\n", Path(process, "status").read_bytes())
        own_pid = pids[1] if pids else os.path.basename(process).encode()
        name = rb" ([@/].*%s-%s-[0-9a-f]{8})$" % (sockets.SOCKET_NAME.encode(), own_pid)
        paths = re.findall(name, Path(process, "net/unix").read_bytes(), re.MULTILINE)
    except OSError:
        return []
    addresses = []
    for path in dict.fromkeys(paths):
        if path.startswith(b"@"):
            addresses.append(b"\0" + path[1:])
        else:  # on a shared volume, or else in the process's own container
            addresses += [path, os.fsencode(process) + b"/root" + path]
    return addresses
