"""Takes Alertmanager's Slack messages, to show them and to pass them on to the user's webhook.

The webhook's URL is a secret, so it stays in this process and out of every message.
"""

import html
import http.client
import json
import re
import secrets
import threading
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.text import printable

_FLAG = "--slack-webhook-file"
_MAX_BODY = 1 << 20


@dataclass
class Message:
    received: float  # by time.monotonic
    title: str
    lines: list[str]
    delivery: str  # empty without a webhook


def read_webhook(path: str) -> str:
    if "://" in path or "hooks.slack" in path:
        raise UserError(f"{_FLAG} takes a file that holds the URL, not the URL, which is a secret")
    try:
        with open(path, "rb") as file:
            url = file.read(4096).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        raise UserError(f"cannot read {_FLAG} {path}: {error.strerror}") from None
    try:
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_web = False
    if not is_web or not re.fullmatch(r"[!-~]+", url):
        raise UserError(f"{_FLAG} {path} must hold one https:// URL and nothing else")
    return url


def plain(text: str) -> list[str]:
    """Slack's markup as lines for a terminal. The demo has no Grafana for the dashboard link."""
    text = re.sub(r" <[^<>|]*\|Dashboard>", "", text)
    text = re.sub(r" <([^<>|]*)\|([^<>]*)>", r"\n\2: \1", text)
    return [printable(html.unescape(line.removeprefix("• "))) for line in text.split("\n")]


def forward(body: bytes, webhook: str) -> str:
    """What became of the message."""
    request = urllib.request.Request(webhook, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            if response.read(100).strip() == b"ok":
                return "Sent to your webhook."
        reason = "the answer was not Slack's `ok`; check the URL"
    except urllib.error.HTTPError as error:
        reason = f"it answered with HTTP status {error.code}; check the URL"
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        reason = getattr(cause, "strerror", None) or type(cause).__name__
    return f"NOT sent to your webhook: {printable(reason)}."


class Inbox:
    """A context manager. `url` is what Alertmanager takes for Slack's webhook."""

    def __init__(self, webhook: str | None) -> None:
        self.messages: list[Message] = []
        messages, path = self.messages, f"/{secrets.token_hex(16)}"

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_POST(self) -> None:
                if self.path != path:
                    self.send_error(404)
                    return
                body = self.rfile.read(min(int(self.headers["Content-Length"]), _MAX_BODY))
                received, attachment = time.monotonic(), json.loads(body)["attachments"][0]
                self.send_response(200)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"ok")
                delivery = forward(body, webhook) if webhook else ""
                title = plain(attachment["title"])[0]
                messages.append(Message(received, title, plain(attachment["text"]), delivery))

            def log_message(self, *_: object) -> None:
                pass

        class Server(ThreadingHTTPServer):
            def handle_error(self, *_: object) -> None:
                pass  # Alertmanager hangs up when it is stopped.

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{path}"

    def __enter__(self) -> "Inbox":
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
