"""GET requests to Ray, with its token if it asks for one."""

from collections.abc import Iterable, Iterator
from http.client import HTTPException
from itertools import chain
from urllib.parse import urlsplit

from ray_memory_exporter import __version__
from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.support import http
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.http import Address as Address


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
    for token in chain([""], tokens):
        if token in tried:
            continue
        tried.add(token)
        # Ray 2.47's dashboard answers 500 to a request without a User-Agent.
        headers = {"User-Agent": f"ray-memory-exporter/{__version__}"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        try:
            yield from http.get(address, path, headers, limit)
            return
        except http.Refused as answer:
            if answer.status not in (401, 403):
                raise Blind("ray_api_failed", address, f"HTTP {answer.status}") from None
        except http.TooLarge:
            raise Blind("ray_api_failed", address, "the answer is too large") from None
        except (OSError, HTTPException) as error:
            # Not the error's text, which can quote whatever the other side sent.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Blind("ray_api_failed", address, cause) from None
    raise Blind("wrong_token" if len(tried) > 1 else "no_token", address)
