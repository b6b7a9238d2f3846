"""`check-gpu`: play the GPU scenarios on a real card, and say what differs from the stand-in."""

import argparse
import importlib.util
import json
import logging
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from ray_memory_exporter.gpu_check import facts
from ray_memory_exporter.gpu_check.scenarios import SCENARIOS
from ray_memory_exporter.model.collect_settings import WatchedJob
from ray_memory_exporter.model.snapshot import Snapshot
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable, size
from ray_memory_exporter.why.agent_client import agent_environment
from ray_memory_exporter.why.capture import capture

_SECONDS, _SWEEP_SECONDS, _CAPTURE_SECONDS = 16, 0.4, 6
_PATIENCE_SECONDS = 120
_LEAST_FREE = 0.88
_LEAK, _HOLDER = "piling_up", ".outputs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scenarios",
        nargs="*",
        metavar="SCENARIO",
        help=f"which to play (default: all): {', '.join(SCENARIOS)}",
    )


def run(args: argparse.Namespace) -> int:
    if unknown := [name for name in args.scenarios if name not in SCENARIOS]:
        raise UserError(f"there is no scenario {unknown[0]!r:.60}; --help lists them")
    if sys.platform != "linux" or not importlib.util.find_spec("torch"):
        raise UserError("check-gpu needs Linux, and PyTorch installed beside this package")
    logging.basicConfig(level=logging.ERROR)
    with _player({}) as plain:
        alone = _greeting(plain)
    if not (card := alone["card"]):
        raise UserError("PyTorch finds no GPU here")
    if card["free"] < _LEAST_FREE * card["total"]:
        raise UserError(
            f"the check fills the card, and only {size(card['free'])} of {size(card['total'])} is"
            " free. Choose an idle one with CUDA_VISIBLE_DEVICES"
        )
    print(f"{printable(card['name'])}, {size(card['total'])}", flush=True)
    with _player(agent_environment(os.environ)) as player:
        seen = _greeting(player)["seen"]
        changed = [
            f"the agent changes {k}: {v} to {seen[k]}"
            for k, v in alone["seen"].items()
            if seen[k] != v
        ]
        outcomes = [_say("unnoticed", changed)]
        monitor = Monitor(Settings(job=WatchedJob("python", os.getpid(), (os.getpid(),), None, {})))
        outcomes += [_say(n, _differences(n, player, monitor)) for n in args.scenarios or SCENARIOS]
    print(f"{sum(outcomes)} of {len(outcomes)} are as on the stand-in.")
    return 0 if all(outcomes) else 1


class _Player:
    def __init__(self, process: "subprocess.Popen[bytes]", errors: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._input, self._output, self._errors = process.stdin, process.stdout, errors
        self._errors_read = 0

    def play(self, name: str) -> None:
        self.last_error()
        self._input.write(f"{name} {_SECONDS}\n".encode())

    def answer(self, seconds: float) -> bytes | None:
        if not select.select([self._output], [], [], seconds)[0]:
            return None
        if not (line := self._output.readline()):
            raise UserError(f"the check's own job failed: {self.last_error()}")
        return line

    def last_error(self) -> str:
        """The last line of an exception since this was last asked."""
        new = os.pread(self._errors.fileno(), 1 << 20, self._errors_read)
        self._errors_read += len(new)
        lines = [each for each in new.decode(errors="replace").splitlines() if "Error: " in each]
        return printable(lines[0][:300]) if lines else ""


@contextmanager
def _player(variables: dict[str, str]) -> Iterator[_Player]:
    """The scenarios are made for the allocator's default settings."""
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_ALLOC_CONF")} | variables
    command = sys.executable, "-m", "ray_memory_exporter.gpu_check.player"
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, env=environment, stderr=errors, start_new_session=True, **options
        ) as process,
    ):
        try:
            yield _Player(process, errors)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def _greeting(player: _Player) -> Any:
    if not (line := player.answer(_PATIENCE_SECONDS)):
        raise UserError(f"PyTorch did not start CUDA in {_PATIENCE_SECONDS} s")
    return json.loads(line)


def _differences(name: str, player: _Player, monitor: Monitor) -> list[str]:
    snapshots: list[Snapshot] = []
    wanted, found = facts.expected(SCENARIOS[name]), set()

    def sweep(_: float = 0) -> None:
        if not snapshots or time.time() - snapshots[-1].time >= _SWEEP_SECONDS:
            snapshots.append(monitor.read_once().snapshot)

    monitor.read_once()
    player.play(name)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not player.answer(_SWEEP_SECONDS):
        if time.monotonic() > deadline:
            raise UserError(f"{name} did not end in {_PATIENCE_SECONDS} s")
        sweep()
        latest = snapshots[-1]
        own = [
            each for each in latest.allocators if latest.job and each.key in latest.job.processes
        ]
        if name == _LEAK and own and (fact := "`why` names the holder and the line") not in wanted:
            wanted.add(fact)
            finding = capture(own[0], _CAPTURE_SECONDS, "/proc", sweep)
            if finding.sites and any(each.path.endswith(_HOLDER) for each in finding.holders):
                found.add(fact)
    snapshots.append(monitor.read_once().snapshot)
    found |= facts.measured(snapshots)
    differences = [f"missing: {each}" for each in sorted(wanted - found)]
    differences += [f"unexpected: {each}" for each in sorted(found - wanted)]
    if differences:
        differences += [spot.cause for spot in snapshots[-1].blind_spots if spot.collector == "gpu"]
        differences += filter(None, [player.last_error()])
    return differences


def _say(name: str, differences: list[str]) -> bool:
    print(
        f"{'DIFFERS' if differences else 'same':<9}{name}",
        *differences,
        sep="\n" + " " * 11,
        flush=True,
    )
    return not differences
