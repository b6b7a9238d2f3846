"""Asks a running exporter for its status report."""

import base64
import json
import os
import re
import ssl
import zlib
from http.client import HTTPException
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit

from ray_memory_exporter.support import http
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.http import TIMEOUT_SECONDS, Address

Json = dict[str, Any]

URL_VARIABLE = "RAY_MEMORY_EXPORTER_URL"  # `run` sets it for its job.
DEFAULT_PORT = 20265
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_BYTES = 64 << 20
_NOT_AN_EXPORTER = "what answers there is not ray-memory-exporter"


class NoReport(Exception):
    """The message is the cause, in a few words."""


class NotListening(NoReport):
    pass


def parse_exporter_address(text: str) -> Address:
    """A host, a host and port, or a URL, also that of the metrics or of the JSON."""
    text = text.strip()
    shown = re.sub(r"(^|(?<=//))(?!\w+://).*@", "", text)  # without a password
    problem = f"{shown!r} is no exporter's address"
    if re.fullmatch(r"[0-9a-fA-F]*(:[0-9a-fA-F]*){2,7}", text):
        text = f"[{text}]"
    text = f"127.0.0.1{text}" if re.fullmatch(r":\d+", text) else text
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        host = (url.hostname or "").encode("idna").decode()
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:%-]+", host) or host.isdigit():
        raise UserError(f"{problem}: write HOST, HOST:PORT or http://HOST:PORT")
    if url.scheme not in ("", "http", "https"):
        raise UserError(f"{problem}: a URL must begin with http:// or https://")
    try:
        port = {"": DEFAULT_PORT, "http": 80, "https": 443}[url.scheme]
        port = port if url.port is None else url.port
    except ValueError:
        port = 0
    if not port:
        raise UserError(f"{problem}: the port must be a number from 1 to 65535")
    prefix = re.sub(r"/(metrics|status\.json)?$", "", quote(os.fsencode(url.path), safe="/%:"))
    login = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
    return Address(host, port, url.scheme == "https", prefix, login)


def fetch_report(address: Address, detail: Literal["", "?leaders", "?brief"] = "") -> Json:
    try:
        report = json.loads(_get(address, f"/status.json{detail}"))
    except http.Refused as answer:
        raise NoReport(_refusal(answer.status, address)) from None
    except ConnectionRefusedError:
        raise NotListening("nothing listens there") from None
    except TimeoutError:
        raise NoReport(f"no answer in {TIMEOUT_SECONDS:.0f} s") from None
    except ssl.SSLCertVerificationError as error:
        cause = f"its certificate was refused ({error.verify_message})"
        raise NoReport(f"{cause}; SSL_CERT_FILE names a CA to trust") from None
    except ssl.SSLError as error:
        raise NoReport(f"TLS failed ({error.reason})") from None
    except ConnectionResetError:
        hint = "" if address.tls else "; if it uses TLS, give an https:// address"
        raise NoReport(f"it closed the connection{hint}") from None
    except OSError as error:
        raise NoReport(error.strerror or type(error).__name__) from None
    except (HTTPException, http.TooLarge, zlib.error, ValueError, RecursionError):
        raise NoReport(_NOT_AN_EXPORTER) from None
    lists = "scopes", "groups", "gpus", "raylets", "disks", "incidents", "blind_spots"
    if not isinstance(report, dict) or not all(isinstance(report.get(k), list) for k in lists):
        raise NoReport(_NOT_AN_EXPORTER)
    if "warnings" not in report:
        raise NoReport("its exporter is older than 0.2; upgrade it")
    return report


def _get(address: Address, path: str) -> bytes:
    headers = {"Accept-Encoding": "gzip"}
    if address.login:
        headers["Authorization"] = f"Basic {base64.b64encode(os.fsencode(address.login)).decode()}"
    body = b"".join(http.get(address, path, headers, _MAX_BYTES))
    if body.startswith(_GZIP_MAGIC):
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(body, _MAX_BYTES)
    return body


def _refusal(status: int, address: Address) -> str:
    if status == 401 and address.login:
        return "it refused the password"
    if status == 401:
        return "it wants a password; give its address as USER:PASSWORD@HOST"
    return _NOT_AN_EXPORTER if status == 404 else f"it answered HTTP {status}"
