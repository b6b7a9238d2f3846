"""`ray-memory-exporter demo`: runs the stack for a while, and says what happened."""

import argparse
import contextlib
import importlib.util
import signal
import time
from collections.abc import Sequence

import psutil

from ray_memory_exporter.demo import job, screen
from ray_memory_exporter.demo.keeper import STOP_SIGNALS, Keeper
from ray_memory_exporter.demo.slack import Inbox, Message, read_webhook
from ray_memory_exporter.demo.stack import Stack, missing_programs
from ray_memory_exporter.errors import UserError
from ray_memory_exporter.text import duration, size
from ray_memory_exporter.views.status_json import Json

_NEEDED_BYTES = 1536 << 20  # Ray, the servers and the whole leak
_LEAST_ROOM_BYTES = 256 << 20
_PRETEND_ROOM_BYTES = 1 << 30
_START_SECONDS = 180.0
_LEAK_ALERT = "RayProcessMemoryLeak"


def _seconds(text: str) -> int:
    if not text.isascii() or not text.isdigit() or not 1 <= int(text) <= 86400:
        raise argparse.ArgumentTypeError(f"must be whole seconds, from 1 to 86400, not {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--duration",
        type=_seconds,
        default=180,
        metavar="SECONDS",
        help="how long the job runs; the alert takes about 60 (default: %(default)s)",
    )
    parser.add_argument(
        "--slack-webhook-file",
        metavar="FILE",
        help="also send the messages to the Slack incoming webhook whose URL is in this file",
    )


def run(args: argparse.Namespace) -> int:
    webhook = None if args.slack_webhook_file is None else read_webhook(args.slack_webhook_file)
    if importlib.util.find_spec("ray") is None:
        raise UserError(
            "the demo needs Ray, this package's extra `ray`: pip install 'ray[default]'"
        )
    missing = missing_programs()
    how_to_get = (
        f"{' and '.join(missing)} {'are' if missing[1:] else 'is'} not on PATH, so no alert can"
        " fire: use `make demo`, or install the packages prometheus and prometheus-alertmanager."
        if missing
        else ""
    )
    if webhook and missing:
        raise UserError(how_to_get)
    memory = psutil.virtual_memory()
    # Ray kills at 95%, in the user's own clusters too.
    if (room := memory.available - 0.05 * memory.total) < _NEEDED_BYTES:
        raise UserError(
            f"the demo needs {size(_NEEDED_BYTES)} of memory below Ray's kill threshold, and this"
            f" machine has {size(max(0, room))}"
        )
    demo = _Demo(args.duration, how_to_get)
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # as by nohup
            signal.signal(number, demo.ask_to_stop)
    print("Starting a small Ray cluster and the exporter. Ctrl-C stops them.", flush=True)
    with Inbox(webhook) as inbox, Keeper() as keeper:
        demo.run(keeper, inbox)
    with contextlib.suppress(OSError):  # The terminal may have hung up.
        print("", *demo.summary(inbox.messages), sep="\n", flush=True)
    return 0


class _Demo:
    def __init__(self, seconds: int, how_to_get: str) -> None:
        self._seconds, self._how_to_get = seconds, how_to_get
        self._stopping = False
        self._session = ""
        self._report: Json = {}
        self._began = self._ended = 0.0

    def ask_to_stop(self, *_: object) -> None:
        """Only a flag, so that no signal can interrupt the cleaning up."""
        self._stopping = True

    def run(self, keeper: Keeper, inbox: Inbox) -> None:
        stack = Stack(keeper)
        stack.start_job_and_exporter()
        deadline = time.monotonic() + _START_SECONDS
        while not self._actors():
            if not self._pause(keeper, stack):
                return
            if time.monotonic() > deadline:
                raise UserError(f"the demo's Ray job did not start in {_START_SECONDS:.0f} s")
        self._began = self._ended = time.monotonic()
        introduction = [
            "A real Ray job: one of three RolloutEnv actors leaks"
            f" {size(job.LEAK_BYTES_PER_SECOND)} a second, up to {size(job.MAX_LEAK_BYTES)}."
            " ReplayBuffer spills objects to disk, and Generator logs token overflows."
        ]
        links = f"Status page: http://{stack.exporter}/"
        if self._how_to_get:
            introduction.append(self._how_to_get)
        else:
            groups = [g for g in self._report["groups"] if g["ray_session"] == self._session]
            limit = sum(group["memory_bytes"] or 0 for group in groups) + _PRETEND_ROOM_BYTES
            links += (
                f"  Prometheus: http://{stack.start_alerting(self._session, limit, inbox.url)}/"
            )
            introduction.append(
                "Prometheus runs the real rules on shorter windows, seconds instead of minutes."
                f" It is told that the job has only {size(limit)}, so that a small leak is enough"
                " on any machine. Nothing gets killed."
            )
        with screen.Screen(introduction, links) as view:
            while self._ended - self._began < self._seconds:
                messages = list(inbox.messages)
                rows = screen.table(self._report, self._session)
                view.show(rows, messages, self._progress(messages))
                if not self._pause(keeper, stack):
                    return
                self._ended = time.monotonic()

    def _pause(self, keeper: Keeper, stack: Stack) -> bool:
        """Waits a second and reads again. Returns whether to go on."""
        for _ in range(10):
            if self._stopping:
                return False
            time.sleep(0.1)
        self._session = self._session or stack.ray_session() or ""
        self._report = stack.report() or self._report
        if self._stopping:
            return False
        self._check_room()
        keeper.check()
        return True

    def _check_room(self) -> None:
        """A container's limit shows only now, and other jobs may have grown since the start."""
        own = {actor["scope"] for actor in self._actors()} | {"host"}
        for scope in (each for each in self._report.get("scopes", ()) if each["scope"] in own):
            if scope["kill_threshold_bytes"] - scope["used_bytes"] < _LEAST_ROOM_BYTES:
                raise UserError(
                    f"stopped the demo: the memory of {scope['scope']} came within"
                    f" {size(_LEAST_ROOM_BYTES)} of its real kill threshold"
                )

    def _actors(self) -> list[Json]:
        wanted = self._session, "actor"
        processes = self._report.get("processes", ())
        return [each for each in processes if (each["ray_session"], each["role"]) == wanted]

    def _progress(self, messages: Sequence[Message]) -> str:
        waiting = not self._how_to_get and not _leak_message(messages)
        note = " The leak alert takes about a minute." if waiting else ""
        return f"{self._ended - self._began:.0f} s of {self._seconds}.{note} Ctrl-C stops the demo."

    def summary(self, messages: Sequence[Message]) -> list[str]:
        closing = "Everything that the demo started has stopped, and its files are gone."
        if not self._began or not (actors := self._actors()):
            return [closing]
        largest = max(actors, key=lambda actor: actor["memory_bytes"])
        raylets = [r for r in self._report["raylets"] if r["ray_session"] == self._session]
        spilled = sum(sum(raylet["spill_bytes"].values()) for raylet in raylets)
        overflows = sum(actor["token_overflows"] or 0 for actor in actors)
        facts = [
            f"In {duration(self._ended - self._began)}, {largest['group']} (pid {largest['pid']})"
            f" grew to {size(largest['memory_bytes'])}, Ray spilled {size(spilled)}, and"
            f" {overflows} token overflows were counted."
        ]
        shown: list[str] = []
        if leak := _leak_message(messages):
            facts.append(f"The leak alert came after {duration(leak.received - self._began)}.")
            # A terminal has lost the live view by now.
            shown = screen.message_lines(leak) if screen.is_terminal() else []
        elif not self._how_to_get:
            facts.append("The demo ended before the leak alert came.")
        elif screen.is_terminal():
            facts.append(self._how_to_get)
        next_step = "To watch your own jobs, run ray-memory-exporter on each node."
        return [*screen.wrap(facts), *shown, *screen.wrap([closing, next_step])]


def _leak_message(messages: Sequence[Message]) -> Message | None:
    return next((message for message in messages if _LEAK_ALERT in message.title), None)
