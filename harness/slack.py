"""A stand-in for a Slack incoming webhook, listening on a sandbox's loopback."""

import json
import re
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer

from harness.sandbox import wait_for


@dataclass(frozen=True)
class Message:
    """Alertmanager posts one attachment, and the exporter plain text."""

    payload: dict

    @property
    def attachment(self):
        (attachment,) = self.payload.get("attachments", [{"title": "", **self.payload}])
        return attachment

    @property
    def title(self):
        return self.attachment["title"]

    @property
    def text(self):
        return self.attachment["text"]

    @property
    def _strings(self):
        values = [*self.payload.values(), *self.attachment.values()]
        return [value for value in values if isinstance(value, str)]

    @property
    def markup(self):
        """What stands between `<` and `>` in any field. Slack makes links and mentions of it."""
        return [found for text in self._strings for found in re.findall(r"(?s)<(.*?)>", text)]

    @property
    def pings(self):
        """What could notify someone: mentions, and the bare words that Slack may turn into them."""
        bare = r"@\w+" if self.payload.get("link_names") else r"(?i)@(?:channel|here|everyone)"
        return [
            *(found for found in self.markup if found.startswith(("!", "@"))),
            *(found for text in self._strings for found in re.findall(bare, text)),
        ]


class Slack:
    """Use as a context manager. `url` is the webhook as seen from inside the sandbox.

    With no sandbox it listens on the test's own loopback. The first requests get the answers in
    `refusals`: each a status, headers and a body.
    """

    def __init__(self, sandbox=None, refusals=()):
        self.messages = messages = []
        self.request_times = request_times = []
        refusals = list(refusals)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                request_times.append(time.monotonic())
                # Alertmanager takes any answer but `ok` for a failure.
                status, headers, answer = refusals.pop(0) if refusals else (200, {}, b"ok")
                if status == 200:
                    messages.append(Message(json.loads(body)))
                self.send_response(status)
                for name, value in {"Content-Length": len(answer), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(answer)

            def log_message(self, *_):
                pass

        listener = sandbox.socket() if sandbox else socket.socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen(64)
        self._server = HTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket = listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/services/webhook"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def containing(self, *words):
        """The messages so far that have all of these words in their title or text."""
        return [
            message
            for message in self.messages
            if all(word in f"{message.title}\n{message.text}" for word in words)
        ]

    def wait_for(self, *words, timeout=60):
        """The first message that has all of these words."""
        what = f"a Slack message with {words}"
        return wait_for(lambda: self.containing(*words), what, timeout, 0.05)[0]
