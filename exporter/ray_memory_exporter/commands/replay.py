"""`replay`: what the forecast would have said of recorded readings."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Any, NamedTuple

from ray_memory_exporter.forecast.replay import AlertChange, Replay
from ray_memory_exporter.model.readings import CallReading
from ray_memory_exporter.settings import ConfigFile, load_config
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import duration, printable

_MAX_LINE = 16 << 20
_MAX_BYTES = 2**63
_MAX_TIME = 1e11  # A larger one is in milliseconds.
_SIZES = ("limit_bytes", "kill_threshold_bytes", "used_bytes")
_Check = tuple[str, Callable[[Any], bool]]
_BYTES: _Check = "a number of bytes", lambda x: _is_number(x, _MAX_BYTES)
_CALL_FIELDS: dict[str, _Check] = {  # in the order of CallReading's
    "pid": ("a whole number", lambda x: type(x) is int),
    "method": ("text", lambda x: type(x) is str),
    "began": ("seconds since 1970", lambda x: _is_number(x, _MAX_TIME)),
    "ended": ("seconds since 1970 or null", lambda x: x is None or _is_number(x, _MAX_TIME)),
    "level_bytes": _BYTES,
    "rise_bytes": _BYTES,
    "kept_bytes": (_BYTES[0], lambda x: type(x) in (int, float) and abs(x) < _MAX_BYTES),
    "joint_rise_bytes": _BYTES,
    "calls": ("a whole number from 1", lambda x: type(x) is int and 0 < x < _MAX_BYTES),
    "first": ("true or false", lambda x: type(x) is bool),
}


class Reading(NamedTuple):
    time: float
    limit: int
    threshold: int
    used: int
    processes: list[tuple[int, str, int]]
    calls: list[CallReading]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="JSON Lines, oldest first; - for stdin")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each change")
    parser.add_argument(
        "--config.file", dest="config", metavar="FILE", help="heed its `forecast` and `buffers`"
    )


def run(args: argparse.Namespace) -> int:
    config = ConfigFile() if args.config is None else load_config(args.config)
    replay, readings, warnings = Replay("memory", config.forecast, config.buffers), 0, 0
    for reading in _read(args.file):
        readings += 1
        for change in replay.feed(*reading):
            warnings += change.is_firing
            fields = _fields(change, replay, reading.time)
            print(json.dumps(fields) if args.json else _sentence(fields))
    if not readings:
        raise UserError(f"{args.file} holds no readings")
    if not args.json:
        print(f"Readings: {readings:,}. Warnings: {warnings}.")
    return 0


def _fields(change: AlertChange, replay: Replay, now: float) -> dict[str, Any]:
    end = replay.exhaustion if change.is_firing else None
    return {
        "time": now,
        "alert": change.alert,
        "state": "firing" if change.is_firing else "resolved",
        "group": change.group,
        "pid": change.pid,
        "method": change.method,
        "seconds_left": round(end.at - now) if end else None,
        "seconds_left_range": [round(end.earliest - now), round(end.latest - now)] if end else None,
    }


def _sentence(fields: dict[str, Any]) -> str:
    when = datetime.fromtimestamp(fields["time"], timezone.utc)
    text = f"{when:%Y-%m-%d %H:%M:%S} UTC  {fields['state']:8}  {fields['alert']}"
    if fields["group"] is not None:
        text += f"  {printable(fields['group'])}"
    if fields["method"] is not None:
        text += f".{printable(fields['method'])}"
    if fields["pid"] is not None:
        text += f" (pid {fields['pid']})"
    if fields["seconds_left"] is not None:
        earliest, latest = map(duration, fields["seconds_left_range"])
        text += f"  about {duration(fields['seconds_left'])} left ({earliest} to {latest})"
    return text


def _read(path: str) -> Iterator[Reading]:
    latest, number = -math.inf, 0
    try:
        source = sys.stdin.fileno() if path == "-" else path
        with open(source, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):  # noqa: B007
                if line.isspace():
                    continue
                reading = parse(line)
                if reading.time < latest:
                    raise ValueError(
                        "its time is before that of the line above; put the oldest first"
                    )
                if reading.time > latest:
                    yield reading
                latest = reading.time
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"{path}, line {number}: {error}") from None


def parse(line: str) -> Reading:
    """Raises ValueError with the cause."""
    if len(line) == _MAX_LINE:
        raise ValueError(f"it is longer than {_MAX_LINE >> 20} MiB")
    if "\0" in line[:8]:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8")
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg} at column {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError("it must be one JSON object")
    for name in ("time", *_SIZES, "processes"):
        if name not in fields:
            raise ValueError(f"{name} is missing")
    if not _is_number(fields["time"], _MAX_TIME):
        raise ValueError(f"time must be seconds since 1970, not {json.dumps(fields['time']):.40}")
    for name in _SIZES:
        if not _is_number(fields[name], _MAX_BYTES) or (name != "used_bytes" and not fields[name]):
            raise ValueError(
                f"{name} must be a number of bytes, not {json.dumps(fields[name]):.40}"
            )
    _check_processes(fields["processes"])
    if not isinstance(calls := fields.get("calls") or [], list):
        raise ValueError("calls must be a list of objects")
    limit, threshold, used = (fields[name] for name in _SIZES)
    calls = [_call(each) for each in calls]
    return Reading(fields["time"], limit, threshold, used, fields["processes"], calls)


def _call(given: Any) -> CallReading:
    if not isinstance(given, dict):
        raise ValueError(f"a call must be an object, not {json.dumps(given):.60}")
    usual = {"joint_rise_bytes": given.get("rise_bytes"), "calls": 1, "first": False}
    call: dict[str, Any] = usual | given
    for name, (what, is_valid) in _CALL_FIELDS.items():
        if name not in call:
            raise ValueError(f"a call's {name} is missing")
        if not is_valid(call[name]):
            raise ValueError(f"a call's {name} must be {what}, not {json.dumps(call[name]):.40}")
    if call["ended"] is not None and call["ended"] < call["began"]:
        raise ValueError("a call ended before it began")
    pid, *rest = (call[name] for name in _CALL_FIELDS)
    return CallReading((pid, 0.0), *rest)


def _check_processes(processes: Any) -> None:
    if not isinstance(processes, list):
        raise ValueError("processes must be a list of [pid, group, bytes]")
    pids = set()
    for process in processes:
        try:
            pid, group, size = process
        except (TypeError, ValueError):
            pid = group = size = None
        if type(pid) is not int or type(group) is not str or not _is_number(size, _MAX_BYTES):
            raise ValueError(
                f"a process must be [pid, group, bytes], not {json.dumps(process):.60}"
            )
        if pid in pids:
            raise ValueError(f"pid {pid} is listed twice")
        pids.add(pid)


def _is_number(value: Any, limit: float) -> bool:
    return type(value) in (int, float) and 0 <= value < limit
