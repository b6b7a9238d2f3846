"""The file of `--web.config.file`, in the format of Prometheus's exporter-toolkit."""

import logging
import os
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable
from ray_memory_exporter.support.yaml_file import read_yaml, unknown_key
from ray_memory_exporter.views.web.auth import Users, parse_users
from ray_memory_exporter.views.web.tls import FILE_KEYS, KEYS, Tls, parse_tls

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
# The headers that may be set, with their possible values where those are few.
_HEADERS: Mapping[str, Sequence[str]] = {
    "Content-Security-Policy": (),
    "Strict-Transport-Security": (),
    "X-Content-Type-Options": ("nosniff",),
    "X-Frame-Options": ("deny", "sameorigin"),
    "X-XSS-Protection": (),
}

_Stamp = tuple[int, ...] | None


class WebConfig(NamedTuple):
    tls: Tls | None
    users: Users
    headers: Mapping[str, str]
    stamps: Mapping[Path, _Stamp]  # of the files that it came from, taken before they were read


def load_web_config(path: str) -> WebConfig:
    folder, stamps = Path(path).parent, {Path(path): _stamp(Path(path))}
    content = read_yaml(path)
    try:
        if isinstance(content, dict) and "rate_limit" in content:
            raise UserError("rate_limit is not supported; remove it")
        known = ("tls_server_config", "http_server_config", "basic_auth_users")
        top = _section(content, "the file", known)
        tls = _section(top.get("tls_server_config"), "tls_server_config", KEYS)
        files = [folder / tls[key] for key in FILE_KEYS if isinstance(tls.get(key), str)]
        stamps |= {file: _stamp(file) for file in files}
        return WebConfig(
            # Blank paths, as from a template's unset variables, must not mean plain HTTP.
            tls=parse_tls(tls, folder) if top.get("tls_server_config") else None,
            users=parse_users(top.get("basic_auth_users")),
            headers=_headers(top.get("http_server_config")),
            stamps=stamps,
        )
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _section(value: Any, where: str, known: Collection[str]) -> dict[str, Any]:
    """The keys that have a value: as in the toolkit, a blank one is unset."""
    if value is not None and not isinstance(value, dict):  # It may be a secret: do not show it.
        raise UserError(f"{where} must be a mapping of {', '.join(known)}")
    fields = value or {}
    for key in fields:
        if key not in known:
            raise UserError(unknown_key(key, where, known))
    return {key: each for key, each in fields.items() if each not in (None, "")}


def _headers(value: Any) -> dict[str, str]:
    http = _section(value, "http_server_config", ("http2", "headers"))
    if http.get("http2", False) is not False:
        raise UserError("HTTP/2 is not supported; remove http2, or set it to false")
    headers = {}
    for name, given in _section(http.get("headers"), "headers", _HEADERS).items():
        text = " ".join(str(given).split())
        if type(given) not in (str, int) or not text.isascii() or not text.isprintable():
            raise UserError(f"the header {name} must be ASCII text")
        if _HEADERS[name] and text not in _HEADERS[name]:
            raise UserError(f"the header {name} must be {' or '.join(_HEADERS[name])}")
        headers[name] = text
    return headers


def _stamp(path: Path) -> _Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class WatchedConfig:
    """Follows the file and its certificates, on a thread of its own in case their mount hangs."""

    def __init__(self, path: str | None) -> None:
        self._path, self._problem = path, ""
        self._stopped = threading.Event()
        self.current = load_web_config(path) if path else WebConfig(None, {}, {}, {})

    def start(self) -> None:
        if self._path:
            guards = self.current.tls, self.current.users
            level = logging.INFO if any(guards) else logging.WARNING
            states = ("on" if guard else "off" for guard in guards)
            log.log(level, "TLS is %s, and basic auth is %s", *states)
            threading.Thread(target=self._watch, name="web-config", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_WATCH_SECONDS):
            self.refresh()

    def refresh(self) -> None:
        old = self.current
        if not self._path or all(_stamp(path) == stamp for path, stamp in old.stamps.items()):
            return
        try:
            new = load_web_config(self._path)
            # A file caught empty in mid-write must not open the door.
            if bool(new.tls) != bool(old.tls) or (old.users and not new.users):
                raise UserError("switching TLS on or off, or basic auth off, needs a restart")
        except UserError as error:
            if str(error) != self._problem:
                log.warning("The last good web config stays in use: %s", printable(str(error)))
            self._problem = str(error)
        else:
            self.current, self._problem = new, ""
            log.info("Reloaded the web config")
