"""Posts notices to a Slack incoming webhook. Its URL is a secret, and is never shown."""

import contextlib
import http.client
import json
import logging
import math
import re
import threading
import urllib.error
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from ray_memory_exporter.model.blind_spots import Blind, BlindSpot
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.clock import SYSTEM_CLOCK, Clock
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import decode, duration
from ray_memory_exporter.views.slack_text import message_text, notices_that_fit

log = logging.getLogger(__name__)

MAX_WAITING = 100
_MAX_FILE_BYTES = 8192
_TIMEOUT_SECONDS = 10.0
_SPACING_SECONDS = 1.0  # Slack takes one message a second.
_MAX_BACKOFF_SECONDS = 60.0
_LATE_SECONDS = 120.0  # A notice that waited longer says so.
_LOSS_SHOWN_SECONDS = 3600.0
_BAD_MESSAGE = (400, 413, 422)  # Any other refusal is about the webhook, which can be mended.
_MAX_RETRY_AFTER_SECONDS = 3600


class NotDelivered(Exception):
    """`status` is Slack's answer and `retry_after` the wait that it asks for, or else 0."""

    def __init__(self, reason: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


class Webhook:
    def __init__(self, file: str) -> None:
        self._file, self._url = file, _read_url(file)

    def reload(self) -> bool:
        """Reads the file again, and returns whether the URL is new. A bad file changes nothing."""
        before = self._url
        with contextlib.suppress(UserError, OSError):
            if Path(self._file).expanduser().is_file():  # A pipe can be read only once.
                self._url = _read_url(self._file)
        return self._url != before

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
            raise NotDelivered(str(getattr(error, "reason", error))) from None
        except (http.client.HTTPException, ValueError) as error:  # Their text can quote the URL.
            raise NotDelivered(type(error).__name__) from None


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """A redirected POST would lose its body, and still seem to succeed."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _refusal(answer: urllib.error.HTTPError) -> NotDelivered:
    reason = f"HTTP {answer.code}"
    if answer.code == 429 or answer.code >= 500:
        asked = answer.headers.get("Retry-After", "").strip()
        seconds = int(asked) if re.fullmatch("[0-9]{1,9}", asked) else 0
        return NotDelivered(reason, answer.code, min(seconds, _MAX_RETRY_AFTER_SECONDS))
    try:
        word = re.fullmatch(rb"[a-z_]+", answer.read(60).strip())  # such as `channel_is_archived`
    except (OSError, http.client.HTTPException):
        word = None
    return NotDelivered(f"{reason}, {word[0].decode()}" if word else reason, answer.code)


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


@dataclass(eq=False)
class _Pending:
    notice: Notice
    since: float  # on the monotonic clock
    goes_alone: bool = False  # A message that held it was refused for its content.
    is_refused: bool = False  # So was one that held nothing else. It waits for another URL.

    def to_send(self, now: float) -> Notice:
        """A late "two minutes left" must not read as if it were new."""
        if (waited := now - self.since) < _LATE_SECONDS:
            return self.notice
        late = f"This is from {duration(waited)} ago, and could not be delivered then."
        return replace(self.notice, details=(late, *self.notice.details))


class SlackSender:
    """Sends on a thread of its own. A notice is kept until Slack takes it or the queue is full."""

    def __init__(self, webhook: Webhook, clock: Clock = SYSTEM_CLOCK) -> None:
        self._webhook, self._clock = webhook, clock
        self._lock = threading.Lock()
        self._pending: list[_Pending] = []  # oldest first, with those that are being sent
        self._dropped = 0
        self._lost_at = -math.inf  # when one was last dropped or refused
        self._is_failing, self._reason = False, "no answer in time"
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="slack", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, notice: Notice) -> None:
        with self._lock:
            self._pending.append(_Pending(notice, self._clock.monotonic()))
            if len(self._pending) > MAX_WAITING:
                # The oldest of those that matter least.
                least = min(
                    self._pending,
                    key=lambda each: (not each.is_refused, each.notice.severity == "critical"),
                )
                self._pending.remove(least)
                self._dropped, self._lost_at = self._dropped + 1, self._clock.monotonic()
                log.warning("Too many notices wait for Slack, so an old one was dropped")
        self._wake.set()

    def blind_spots(self) -> list[BlindSpot]:
        has_lost = self._clock.monotonic() - self._lost_at < _LOSS_SHOWN_SECONDS
        problem = self._problem() if self._is_failing or has_lost else None
        return [problem.spot("slack")] if problem else []

    def undelivered(self) -> str:
        """After `stop`: how many notices Slack never took, and why. Empty if it took them all."""
        return str(self._problem() or "") if self._stopping.is_set() else ""

    def _problem(self) -> Blind | None:
        count = len(self._pending) + self._dropped
        notices = f"{count} notice{'s' * (count > 1)}"
        return Blind("slack_not_delivered", notices, self._reason) if count else None

    def stop(self, seconds: float = 3.5) -> None:
        """Tries to send what is still waiting, but takes no longer than `seconds`."""
        self._stopping.set()
        self._wake.set()
        if self._pending:
            self._thread.join(seconds)
        if undelivered := self.undelivered():
            log.warning("%s", undelivered)

    def _run(self) -> None:
        backoff, tries_since_stop = _SPACING_SECONDS, 0
        while tries_since_stop < 3:
            self._wake.clear()
            is_stopping = self._stopping.is_set()
            if not (batch := self._next_batch()):
                if is_stopping:
                    return
                self._wake.wait(_MAX_BACKOFF_SECONDS if self._pending else None)
                continue
            failure = self._post(batch)
            if failure is None and self._stopping.is_set() and not self._pending:
                return
            # A stop cuts our own backoff short, but never the wait that Slack asked for.
            self._clock.sleep(max(failure.retry_after if failure else 0, _SPACING_SECONDS))
            if failure is None or failure.status in _BAD_MESSAGE:
                backoff = _SPACING_SECONDS
            elif not failure.retry_after:
                tries_since_stop += is_stopping
                self._stopping.wait(backoff - _SPACING_SECONDS)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _next_batch(self) -> list[_Pending]:
        """The oldest notices that fit in one message."""
        has_new_url = bool(self._pending) and self._webhook.reload()
        with self._lock:
            for each in self._pending if has_new_url else ():
                each.goes_alone = each.is_refused = False
            due = [each for each in self._pending if not each.is_refused]
        if due and due[0].goes_alone:
            return due[:1]
        now = self._clock.monotonic()
        return due[: notices_that_fit(each.to_send(now) for each in due)]

    def _post(self, batch: list[_Pending]) -> NotDelivered | None:
        try:
            self._webhook.post([each.to_send(self._clock.monotonic()) for each in batch])
        except NotDelivered as failure:
            if not self._is_failing or str(failure) != self._reason:
                log.warning("Slack did not take a message (%s). Its notices are kept", failure)
            self._is_failing, self._reason = failure.status not in _BAD_MESSAGE, str(failure)
            if failure.status in _BAD_MESSAGE:
                for each in batch:
                    each.goes_alone, each.is_refused = True, len(batch) == 1
                if len(batch) == 1:
                    self._lost_at = self._clock.monotonic()
            return failure
        with self._lock:
            self._dropped -= sum(each not in self._pending for each in batch)  # dropped in flight
            self._pending = [each for each in self._pending if each not in batch]
        self._is_failing = False
        return None
