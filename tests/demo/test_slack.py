import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ray_memory_exporter.demo import slack
from ray_memory_exporter.errors import UserError

SECRET = "T000/B000/hunter2"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.mark.parametrize(
    "content",
    ["", SECRET, f"file:///{SECRET}", f"https://[/{SECRET}", f"https://a.invalid/{SECRET}\nmore"],
)
def test_a_bad_webhook_file_is_refused_without_showing_it(tmp_path, content):
    (tmp_path / "webhook").write_text(content)
    with pytest.raises(UserError, match="must hold one https:// URL") as refusal:
        slack.read_webhook(str(tmp_path / "webhook"))
    assert SECRET not in str(refusal.value)


def test_a_url_in_the_files_place_is_not_shown_either():
    with pytest.raises(UserError, match="takes a file") as refusal:
        slack.read_webhook(f"https://a.invalid/{SECRET}")
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize(("status", "words"), [(404, "HTTP status 404"), (200, "not Slack's `ok`")])
def test_a_refusal_is_told_without_the_url(status, words):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(2)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        outcome = slack.forward(b"{}", f"http://127.0.0.1:{server.server_port}/{SECRET}")
    assert outcome.startswith("NOT sent")
    assert words in outcome
    assert SECRET not in outcome


def test_an_unreachable_webhook_is_told():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = slack.forward(b"{}", f"http://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}")
    assert outcome == "NOT sent to your webhook: Connection refused."


def test_slacks_markup_becomes_plain_lines():
    text = "• &lt;!channel&gt;\x1b[2J grows. <http://g/d|Dashboard> <http://e/r?a&amp;b|Runbook>"
    assert slack.plain(text) == ["<!channel>\\x1b[2J grows.", "Runbook: http://e/r?a&b"]
