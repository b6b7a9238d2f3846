"""Basic authentication against bcrypt hashes, at a bounded cost."""

import asyncio
import base64
import hashlib
import os
import re
import socket
from collections import deque
from collections.abc import Mapping
from typing import Any

from ray_memory_exporter.support.clock import SYSTEM_CLOCK
from ray_memory_exporter.support.errors import UserError

MAX_WAITING = 4
_REMEMBERED = 100
_GUESSING_CPU_SHARE = 0.1
_BCRYPT_BYTES = 72  # It has always ignored the rest, but newer libraries raise an error.
_HASH = re.compile(r"\$2[abxy]\$(0[4-9]|[12][0-9]|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")

Users = Mapping[bytes, bytes]
"""The hash of each user's password."""


class TooManyGuesses(Exception):
    pass


def is_owner(client: socket.socket | None) -> bool:
    """Whether it came by the Unix socket, which only the exporter's own user can open."""
    return client is not None and client.family not in (socket.AF_INET, socket.AF_INET6)


def parse_users(value: Any) -> Users:
    """No message repeats a value, which may be a password."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UserError("basic_auth_users must be a mapping with a line 'NAME: HASH' for each user")
    users = {}
    for name, hashed in value.items():
        if not isinstance(name, str):
            raise UserError(f"put the user name {name} in basic_auth_users in quotes")
        if ":" in name or not name.isprintable():
            raise UserError("a user name in basic_auth_users has a colon or a control character")
        if not isinstance(hashed, str) or not _HASH.fullmatch(hashed.strip()):
            raise UserError(
                f"the password of {name!r} in basic_auth_users is not a bcrypt hash; "
                "make one with: htpasswd -nBC 10 '' | tr -d ':\\n'"
            )
        users[name.encode()] = hashed.strip().encode()
    try:
        if users:
            import bcrypt  # noqa: F401
    except ImportError:
        raise UserError(
            "basic_auth_users needs the package bcrypt, which the extra 'auth' brings: "
            "pip install bcrypt"
        ) from None
    return users


def _credentials(authorization: str) -> tuple[bytes, bytes] | None:
    scheme, _, encoded = authorization.partition(" ")
    try:
        name, colon, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
    except ValueError:
        return None
    return (name, password[:_BCRYPT_BYTES]) if colon and scheme.lower() == "basic" else None


def _matches(password: bytes, hashed: bytes) -> tuple[bool, float]:
    """The verdict, and the CPU time that it took."""
    import bcrypt

    start = SYSTEM_CLOCK.thread_cpu()
    return bcrypt.checkpw(password, hashed), SYSTEM_CLOCK.thread_cpu() - start


class Passwords:
    """Checks one password at a time, off the event loop, and remembers the verdicts."""

    def __init__(self) -> None:
        self._secret = os.urandom(32)
        # Apart, so that wrong passwords cannot make it forget a right one.
        self._right: deque[bytes] = deque(maxlen=_REMEMBERED)
        self._wrong: deque[bytes] = deque(maxlen=_REMEMBERED)
        self._waiting: dict[bytes, asyncio.Task[bool]] = {}
        self._turn = asyncio.Lock()
        self._rest_until = 0.0

    async def admit(self, users: Users, authorization: str) -> bool:
        if not (credentials := _credentials(authorization)):
            return False
        name, password = credentials
        known = name in users
        # An unknown name takes as long as a known one, so the time does not tell which exist.
        hashed = users[name] if known else next(iter(users.values()))
        claim = b":".join((b"%d" % known, name, hashed, password))
        key = hashlib.blake2s(claim, key=self._secret).digest()
        if key in self._right or key in self._wrong:
            return key in self._right
        if key not in self._waiting:
            if len(self._waiting) >= MAX_WAITING:
                raise TooManyGuesses
            self._waiting[key] = asyncio.create_task(self._check(key, password, hashed, known))
        return await self._waiting[key]

    async def _check(self, key: bytes, password: bytes, hashed: bytes, known: bool) -> bool:
        now = asyncio.get_running_loop().time
        try:
            async with self._turn:
                await asyncio.sleep(self._rest_until - now())
                matches, cost = await asyncio.to_thread(_matches, password, hashed)
                if matches and known:
                    self._right.append(key)
                    return True
                self._wrong.append(key)
                self._rest_until = now() + cost / _GUESSING_CPU_SHARE - cost
                return False
        finally:
            del self._waiting[key]
