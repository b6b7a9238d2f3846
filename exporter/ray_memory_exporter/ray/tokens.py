"""Ray's auth tokens, and where each may be sent. A token can run any code on its cluster."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

from ray_memory_exporter.model.readings import Process
from ray_memory_exporter.sources.files import SELF, Folder
from ray_memory_exporter.sources.system import Listener, System
from ray_memory_exporter.support.errors import UserError

_TOKEN = re.compile(r"[!-~]{1,8192}")
_KUBERNETES_AUTH = "RAY_ENABLE_K8S_TOKEN_AUTH"
_KUBERNETES_TOKEN = "/var/run/secrets/ray.io/serviceaccount/token"


def _clean(content: bytes) -> str | None:
    token = content.decode("utf-8-sig", "replace").strip()
    return token if _TOKEN.fullmatch(token) else None


def check_token_file(path: str) -> None:
    try:
        with open(path, "rb") as file:
            content = file.read(16384)
    except OSError as error:
        raise UserError(f"cannot read --ray.token-file {path}: {error.strerror}") from None
    if _clean(content) is None:
        raise UserError(f"--ray.token-file {path} must hold a token: one line of plain ASCII")


def _token_paths(environment: Mapping[str, str], home: str) -> list[str]:
    """Where Ray looks, in its order."""
    if path := environment.get("RAY_AUTH_TOKEN_PATH"):
        return [path]
    uses_kubernetes = environment.get(_KUBERNETES_AUTH, "").lower() in ("1", "true")
    return [_KUBERNETES_TOKEN] * uses_kubernetes + [os.path.join(home, ".ray", "auth_token")]


def exporters_token(token_file: str | None, listener: Listener | None) -> Iterator[str]:
    """The token that the exporter was given. `listener` is None for the user's own `--ray.address`.

    Anyone can run a `raylet`, so a port that was merely discovered gets this token only if its
    owner is the exporter's user or the token file's, and it is not in another container's network.
    """
    if listener and not listener.nearby:
        return
    token, owner = None, SELF.uid
    if not token_file and "RAY_AUTH_TOKEN" in os.environ:
        token = _clean(os.fsencode(os.environ["RAY_AUTH_TOKEN"]))
    else:
        home = os.path.expanduser("~")
        for path in [token_file] if token_file else _token_paths(os.environ, home):
            with contextlib.suppress(OSError), open(path, "rb") as file:  # each time: it can rotate
                token, owner = _clean(file.read(16384)), os.fstat(file.fileno()).st_uid
                break
    if token and (listener is None or listener.uid in (SELF.uid, owner)):
        yield token


def raylets_token(system: System, raylet: Process) -> Iterator[str]:
    """The token that the raylet itself uses, read with no more than its own rights."""
    token = None
    with contextlib.suppress(OSError):
        names = "RAY_AUTH_TOKEN", _KUBERNETES_AUTH, "HOME=", "USERPROFILE="
        environment, root = system.environment(raylet.pid, names), system.root(raylet.pid)
        if "RAY_AUTH_TOKEN" in environment:
            token = _clean(os.fsencode(environment["RAY_AUTH_TOKEN"]))
        else:
            home = environment.get("HOME") or environment.get("USERPROFILE", "/")
            for path in _token_paths(environment, home):
                with contextlib.suppress(OSError):
                    token = token or _clean(Folder.read_path(path, root, raylet.user, 16384))
    if token:
        yield token
