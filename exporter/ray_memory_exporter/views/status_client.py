"""Asks a running exporter for its status report. No proxy is used, and no redirect followed."""

import base64
import http.client
import json
import os
import re
import socket
import ssl
import time
import zlib
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ray_memory_exporter.support.errors import UserError

Json = dict[str, Any]

URL_VARIABLE = "RAY_MEMORY_EXPORTER_URL"  # `run` sets it for its job.
DEFAULT_PORT = 20265
TIMEOUT_SECONDS = 10.0  # The exporter gives up on a reading after nine.
_MAX_BYTES = 64 << 20
_NOT_AN_EXPORTER = "what answers there is not ray-memory-exporter"


class NoReport(Exception):
    """The message is the cause, in a few words."""


class NotListening(NoReport):
    pass


@dataclass(frozen=True)
class ExporterAddress:
    host: str
    port: int = DEFAULT_PORT
    tls: bool = False
    prefix: str = ""
    login: str = field(default="", repr=False)  # user:password
    socket: str = ""  # a Unix socket that leads to the same exporter, with no TLS and no password

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https://' if self.tls else ''}{host}:{self.port}{self.prefix}"


def default_address() -> ExporterAddress:
    given = os.environ.get(URL_VARIABLE)
    try:
        return parse_exporter_address(given) if given else ExporterAddress("127.0.0.1")
    except UserError as error:
        raise UserError(f"{URL_VARIABLE}: {error}") from None


def parse_exporter_address(text: str) -> ExporterAddress:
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
    return ExporterAddress(host, port, url.scheme == "https", prefix, login)


def fetch_report(address: ExporterAddress, brief: bool = False) -> Json:
    try:
        report = json.loads(_get(address, "/status.json?brief" if brief else "/status.json"))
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
    except (http.client.HTTPException, zlib.error, ValueError, RecursionError):
        raise NoReport(_NOT_AN_EXPORTER) from None
    lists = "scopes", "groups", "gpus", "raylets", "disks", "incidents", "blind_spots"
    if not isinstance(report, dict) or not all(isinstance(report.get(k), list) for k in lists):
        raise NoReport(_NOT_AN_EXPORTER)
    if "warnings" not in report:
        raise NoReport("its exporter is older than 0.2; upgrade it")
    return report


@cache
def _tls_context() -> ssl.SSLContext:
    """One for all nodes, since loading the system's certificates is slow."""
    return ssl.create_default_context()


def _get(address: ExporterAddress, path: str) -> bytes:
    host, port, deadline = address.host, address.port, time.monotonic() + TIMEOUT_SECONDS
    connection = (
        http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=_tls_context())
        if address.tls and not address.socket
        else http.client.HTTPConnection(host, port, timeout=TIMEOUT_SECONDS)
    )
    headers = {"Accept-Encoding": "gzip"}
    if address.login:
        headers["Authorization"] = f"Basic {base64.b64encode(os.fsencode(address.login)).decode()}"
    try:
        if address.socket:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            connection.sock.connect(address.socket)
        connection.request("GET", address.prefix + path, headers=headers)
        with connection.getresponse() as response:
            _check_status(response.status, address)
            body = bytearray()
            while piece := response.read1(1 << 16):
                body += piece
                if len(body) > _MAX_BYTES:
                    raise NoReport(_NOT_AN_EXPORTER)
                if time.monotonic() > deadline:
                    raise TimeoutError
    finally:
        connection.close()
    if response.getheader("Content-Encoding") == "gzip":
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(body, _MAX_BYTES)
    return bytes(body)


def _check_status(status: int, address: ExporterAddress) -> None:
    if status == 401 and address.login:
        raise NoReport("it refused the password")
    if status == 401:
        raise NoReport("it wants a password; give its address as USER:PASSWORD@HOST")
    if status == 404:
        raise NoReport(_NOT_AN_EXPORTER)
    if status != 200:
        raise NoReport(f"it answered HTTP {status}")
