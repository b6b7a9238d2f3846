"""Posts notices to a Slack incoming webhook. Its URL is a secret, and is never shown."""

import http.client
import json
import logging
import re
import threading
import time
import urllib.error
import urllib.request
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from ray_memory_exporter.errors import UserError
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.text import decode
from ray_memory_exporter.views.slack_text import message_text, notices_that_fit

log = logging.getLogger(__name__)

MAX_WAITING = 100
_MAX_FILE_BYTES = 8192
_TIMEOUT_SECONDS = 10.0
_SPACING_SECONDS = 1.0  # Slack takes one message a second.
_MAX_BACKOFF_SECONDS = 300.0
_MAX_RETRY_AFTER_SECONDS = 3600


class NotDelivered(Exception):
    """`retry_after` is the wait that Slack asks for, 0 if it names none, None if it is no use."""

    def __init__(self, reason: str, retry_after: float | None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Webhook:
    def __init__(self, file: str) -> None:
        self._url = _read_url(file)

    def post(self, notices: Sequence[Notice]) -> None:
        # With formatting on, Slack would set `__main__` in italics.
        payload = {"text": message_text(notices), "mrkdwn": False, "unfurl_links": False}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url, json.dumps(payload).encode(), headers)
        try:
            urllib.request.build_opener(_NoRedirect).open(request, timeout=_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as answer:
            with answer:
                raise _refusal(answer) from None
        except OSError as error:
            raise NotDelivered(str(getattr(error, "reason", error)), 0) from None
        except (http.client.HTTPException, ValueError) as error:  # Their text can quote the URL.
            raise NotDelivered(type(error).__name__, 0) from None


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST would lose its body, and still seem to succeed."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _refusal(answer: urllib.error.HTTPError) -> NotDelivered:
    reason = f"HTTP {answer.code}"
    if answer.code == 429 or answer.code >= 500:
        asked = answer.headers.get("Retry-After", "").strip()
        seconds = int(asked) if re.fullmatch("[0-9]{1,9}", asked) else 0
        return NotDelivered(reason, min(seconds, _MAX_RETRY_AFTER_SECONDS))
    try:
        word = re.fullmatch(rb"[a-z_]+", answer.read(60).strip())  # such as `channel_is_archived`
    except (OSError, http.client.HTTPException):
        word = None
    return NotDelivered(f"{reason}, {word[0].decode()}" if word else reason, None)


def _read_url(file: str) -> str:
    if "://" in file or "hooks.slack.com" in file:
        raise UserError("--slack.webhook-file takes a file that holds the URL, not the URL itself")
    try:
        with Path(file).expanduser().open("rb") as opened:
            content = opened.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise UserError(f"cannot read the Slack webhook file {file}: {error.strerror}") from None
    text = decode(content)
    urls = re.findall(r"""(?im)^[ \t"'<]*(https?://.*?)[\s"'>]*$""", text)
    if len(urls) != 1:
        found = "it is empty" if not text.strip() else f"it has {len(urls) or 'none'}"
        raise UserError(
            f"the Slack webhook file {file} must have one line with a URL that starts with"
            f" https:// or http://, but {found}"
        )
    url: str = urls[0]
    try:
        parts = urlsplit(url)
        is_usable = bool(parts.hostname) and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        is_usable = False
    if not is_usable or not re.fullmatch("[!-~]+", url):
        raise UserError(
            f"the URL in the Slack webhook file {file} has a bad host or port, a space,"
            " or a character outside ASCII"
        )
    return url


class SlackSender:
    """Sends on a thread of its own. Notices that wait together go in one message."""

    def __init__(self, webhook: Webhook) -> None:
        self._webhook = webhook
        self._changed = threading.Condition()
        self._waiting: deque[Notice] = deque()
        self._sending: Sequence[Notice] = ()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="slack", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, notice: Notice) -> None:
        with self._changed:
            if len(self._waiting) >= MAX_WAITING:
                minor = (each for each in self._waiting if each.severity != "critical")
                self._waiting.remove(next(minor, self._waiting[0]))
                log.warning("Too many notices wait for Slack, so an old one was dropped")
            self._waiting.append(notice)
            self._changed.notify()

    def stop(self, seconds: float = 3.5) -> None:
        """Sends what is still waiting, but takes no longer than `seconds`."""
        with self._changed:
            self._stopping.set()
            self._changed.notify()
            if not self._waiting and not self._sending:
                return
        self._thread.join(seconds)
        with self._changed:
            if unsent := len(self._waiting) + len(self._sending):
                log.warning("Slack did not take the last %d notice(s) in time", unsent)
            self._waiting.clear()
            self._sending = ()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._stopping.is_set())
                if not self._waiting:
                    return
                count = notices_that_fit(self._waiting)
                self._sending = [self._waiting.popleft() for _ in range(count)]
            self._deliver(self._sending)
            with self._changed:
                self._sending = ()
                if self._stopping.is_set() and not self._waiting:
                    return
            time.sleep(_SPACING_SECONDS)

    def _deliver(self, notices: Sequence[Notice]) -> None:
        backoff, tries_since_stop = _SPACING_SECONDS, 0
        while True:
            tries_since_stop += self._stopping.is_set()
            try:
                return self._webhook.post(notices)
            except NotDelivered as failure:
                is_hopeless = failure.retry_after == 0 and tries_since_stop >= 3
                if failure.retry_after is None or is_hopeless:
                    log.warning("Slack did not take a message (%s). It is not sent again", failure)
                    return None
                if backoff == _SPACING_SECONDS:
                    log.warning("Slack did not take a message (%s). Trying again", failure)
                # A stop cuts our own backoff short, but never the wait that Slack asked for.
                time.sleep(max(failure.retry_after, _SPACING_SECONDS))
                if not failure.retry_after:
                    self._stopping.wait(backoff - _SPACING_SECONDS)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
