"""Finds out who listens on a port, so that requests and tokens go to Ray and nowhere else."""

import ipaddress
import os
import sys
from collections.abc import Callable, Iterator

from ray_memory_exporter.sources.system import Listener

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_LISTENING = "0A"


def find_listener(
    procfs: str,
    port: int,
    owners: list[int],
    address: str,
    open_files: Callable[[int], dict[int, str]],
) -> Listener | None:
    for pid in owners:
        for bound, uid, inode in _listeners(f"{procfs}/{pid}/net", port):
            try:
                if f"socket:[{inode}]" not in open_files(pid).values():
                    continue
            except PermissionError:
                # Without access to its descriptors, the socket's owner is all that can be checked.
                if uid != os.stat(f"{procfs}/{pid}").st_uid:
                    continue
            if _same_namespace(procfs, pid, "net"):
                return Listener(reachable(bound), uid, nearby=True)
            # In a user namespace of its own, anyone can give an interface any address.
            if _same_namespace(procfs, pid, "user") and _is_pod_address(
                procfs, pid, address, bound
            ):
                return Listener(address, uid, nearby=False)
    return None


def reachable(bound: Address) -> str:
    if not bound.is_unspecified:
        return str(bound)
    return "127.0.0.1" if bound.version == 4 else "::1"


def _listeners(net: str, port: int) -> Iterator[tuple[Address, int, int]]:
    for table in ("tcp", "tcp6"):
        try:
            with open(f"{net}/{table}", buffering=4096) as lines:
                next(lines, None)
                for fields in map(str.split, lines):
                    if fields[3] != _LISTENING:
                        break  # Listeners come first, and the rest is slow for the kernel to list.
                    host, _, number = fields[1].partition(":")
                    if int(number, 16) == port:
                        yield _decode(host), int(fields[7]), int(fields[9])
        except (FileNotFoundError, ProcessLookupError):
            continue


def _decode(text: str) -> Address:
    words = (int(text[at : at + 8], 16) for at in range(0, len(text), 8))
    address = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
    return getattr(address, "ipv4_mapped", None) or address


def _same_namespace(procfs: str, pid: int, kind: str) -> bool:
    try:
        return os.readlink(f"{procfs}/{pid}/ns/{kind}") == os.readlink(f"{procfs}/self/ns/{kind}")
    except PermissionError:
        # Each network namespace has its own inodes under net/, and anyone may look at those.
        mine, theirs = (os.stat(f"{procfs}/{who}/net/tcp") for who in ("self", pid))
        return kind == "net" and mine.st_ino == theirs.st_ino


def _is_pod_address(procfs: str, pid: int, text: str, bound: Address) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    if address.is_loopback or address.is_link_local or address.is_unspecified:
        return False
    if not bound.is_unspecified and bound != address:
        return False
    if address.version == 6:
        with open(f"{procfs}/{pid}/net/if_inet6") as interfaces:
            return address.packed.hex() in interfaces.read()
    with open(f"{procfs}/{pid}/net/fib_trie") as routes:
        return f"-- {address} /32 host LOCAL" in " ".join(routes.read().split())
