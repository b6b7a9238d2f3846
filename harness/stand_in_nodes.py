"""Stand-ins for running exporters: loopback servers that answer with reports made beforehand."""

import contextlib
import gzip
import json
import selectors
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked_at.append(time.monotonic())
        status, body = self.server.answers[self.path.endswith("?brief")]
        self.send_response(status)
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class StandInNode(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.asked_at = f"127.0.0.1:{self.server_port}", []

    def answer(self, whole, brief=None, status=200):
        bodies = (json.dumps(each).encode() for each in (whole, brief or whole))
        self.answers = [(status, gzip.compress(body, 1)) for body in bodies]


class StandInNodes(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._selector, self._stopped = selectors.DefaultSelector(), threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __exit__(self, *error):
        self._stopped.set()
        self._thread.join()
        self._selector.close()
        return super().__exit__(*error)

    def _serve(self):
        while not self._stopped.is_set():
            for key, _ in self._selector.select(0.05):
                key.fileobj.handle_request()

    def add(self, whole, brief=None, status=200):
        node = self.enter_context(StandInNode())
        node.answer(whole, brief, status)
        self._selector.register(node, selectors.EVENT_READ)
        return node

    def add_reported(self, node, **fields):
        """Serves a `ReportedNode`, with `fields` in the place of its own."""
        return self.add(node.report() | fields, node.report(brief=True) | fields)

    def hung(self):
        """The address of a node that takes connections and never answers."""
        server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        return f"127.0.0.1:{server.getsockname()[1]}"

    def refusing(self):
        reserved = self.enter_context(socket.socket())
        reserved.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{reserved.getsockname()[1]}"
