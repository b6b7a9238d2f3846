"""GET requests to Ray: bounded in time and size, with no proxy and no redirect."""

import http.client
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple
from urllib.parse import urlsplit

from ray_memory_exporter import __version__
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.support.errors import UserError

TIMEOUT = 10.0


class Address(NamedTuple):
    host: str
    port: int
    tls: bool = False
    prefix: str = ""

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    # The text is not repeated in the message: it could hold a password.
    problem = UserError("--ray.address must be Ray's dashboard, such as http://ray-head:8265")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        port = url.port or (8265 if "://" not in text else 443 if url.scheme == "https" else 80)
    except ValueError:
        raise problem from None
    if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc:
        raise problem
    return Address(url.hostname, port, url.scheme == "https", url.path.rstrip("/"))


def get(address: Address, path: str, tokens: Iterable[str], limit: int) -> Iterator[bytes]:
    """The body, in pieces. A token is looked for and sent only once Ray has asked for one."""
    tried: set[str] = set()
    deadline = time.monotonic() + TIMEOUT
    for token in chain([""], tokens):
        if token in tried:
            continue
        tried.add(token)
        kind = http.client.HTTPSConnection if address.tls else http.client.HTTPConnection
        connection = kind(address.host, address.port, timeout=TIMEOUT)
        # Ray 2.47's dashboard answers 500 to a request without a User-Agent.
        headers = {"User-Agent": f"ray-memory-exporter/{__version__}"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            connection.request("GET", address.prefix + path, headers=headers)
            with connection.getresponse() as response:
                if response.status in (401, 403):
                    continue
                if response.status != 200:
                    raise Blind("ray_api_failed", address, f"HTTP {response.status}")
                while piece := response.read1(65536):
                    if (limit := limit - len(piece)) < 0:
                        raise Blind("ray_api_failed", address, "the answer is too large")
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    yield piece
                if response.length:
                    raise http.client.IncompleteRead(b"")
                return
        except (OSError, http.client.HTTPException) as error:
            # Not the error's text, which can quote whatever the other side sent.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Blind("ray_api_failed", address, cause) from None
        finally:
            connection.close()
    raise Blind("wrong_token" if len(tried) > 1 else "no_token", address)
