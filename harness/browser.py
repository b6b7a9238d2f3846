"""Real Chromium, for pages that are served in a sandbox.

The browser runs outside, where it can resolve no name, and reaches the sandbox through a Proxy.
"""

import contextlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 375, "height": 740}


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs Chromium on PATH, as chromium or chromium-browser")
    offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=offline)
        with contextlib.closing(browser):
            yield browser


class Proxy:
    """A reverse proxy on loopback that serves a port of the sandbox at `url`, under a prefix."""

    PREFIX = "/nodes/7"

    def __init__(self, sandbox, port):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if not self.path.startswith(f"{Proxy.PREFIX}/"):
                    return self.send_error(404)
                path = self.path.removeprefix(Proxy.PREFIX)
                try:
                    response = sandbox.http(port, path, headers=dict(self.headers))
                except OSError:
                    return self.send_error(502)
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(response.body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.PREFIX}/"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
