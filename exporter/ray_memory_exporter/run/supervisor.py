"""The process that the user starts. It starts the job, and ends as the job did.

All else happens in the watcher, a process of its own, so no fault there can reach the job. The job
inherits its descriptors as they are: nothing relays its input or output.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ray_memory_exporter.run.descriptors import release_inherited, reserve_standard
from ray_memory_exporter.run.messages import NOT_JUDGED, STILL_GROWING, Ready, Started, Staying, say
from ray_memory_exporter.run.report_files import ClaimedFile
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.process_title import set_title

if sys.platform == "win32":
    from ray_memory_exporter.run.parent_windows import Parent, step_aside
else:
    from ray_memory_exporter.run.parent import Parent, step_aside

_READY_SECONDS = 60.0  # The watcher's imports may come from a slow network filesystem.
_LAST_WORDS_SECONDS = 20.0
_CLUSTERS_LAST_WORDS_SECONDS = 70.0
_UNFINISHED = "The watcher did not finish, so the figures of this run are incomplete."


def supervise(args: argparse.Namespace) -> NoReturn:
    set_title("run")
    reserve_standard()
    report = ClaimedFile(args.report, os.path.basename(args.job[0]))
    environment, parent = _own_environment(), Parent()
    context: Any = multiprocessing.get_context(parent.START_METHOD)
    channel, theirs = context.Pipe()
    watcher = context.Process(target=_watch, args=(channel, theirs, args, parent.helpers))
    watcher.start()
    theirs.close()
    try:
        pid = parent.start(args.job, {**environment, **_wait_until_ready(channel, args.job)})
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        say(f"{args.job[0]}: {'no such program' if is_missing else error.strerror}")
        channel.close()
        parent.wait_for_watcher(watcher, _LAST_WORDS_SECONDS)
        status = 127 if is_missing else 126
        report.finish(status, "The job could not be started.")
        parent.exit(status)
    except UserError:
        watcher.kill()
        report.give_back()
        raise
    except BaseException:
        watcher.kill()
        raise
    with contextlib.suppress(OSError):
        channel.send(Started(pid, time.time()))
    release_inherited()
    ended = parent.wait_for_job(watcher)
    with contextlib.suppress(OSError):
        channel.send(ended)
    seconds = _CLUSTERS_LAST_WORDS_SECONDS if _news(channel) else _LAST_WORDS_SECONDS
    gate = parent.wait_for_watcher(
        watcher, seconds, lambda: news.gate if isinstance(news := _news(channel), Staying) else None
    )
    if gate not in (0, STILL_GROWING, NOT_JUDGED):
        say(_UNFINISHED)
        report.finish(ended.status, _UNFINISHED)
        gate = 0 if args.max_growth is None else NOT_JUDGED
    parent.exit(ended.status or gate)


def _watch(supervisors_end: Any, *arguments: Any) -> None:
    supervisors_end.close()
    set_title("watcher")
    step_aside()
    gc.disable()  # until the imports are done, which make no garbage
    from ray_memory_exporter.run.watcher_start import watch

    watch(*arguments)


def _wait_until_ready(channel: Any, job: Sequence[str]) -> Mapping[str, str]:
    answer = None
    with contextlib.suppress(OSError, EOFError):
        answer = channel.recv() if channel.poll(_READY_SECONDS) else None
    if isinstance(answer, UserError):
        raise answer
    if not isinstance(answer, Ready):
        return {}
    if shutil.which(job[0]):
        say(f"Live page: {answer.url}")
    return answer.environment


def _news(channel: Any) -> object:
    with contextlib.suppress(OSError, EOFError):
        return channel.recv() if channel.poll() else None
    return None


def _own_environment() -> Mapping[str, str]:
    """Returns the environment as it was given. In the C locale, Python adds LC_CTYPE to it."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = os.fsdecode(file.read()).split("\0")
    except OSError:
        return os.environ
    return dict(entry.partition("=")[::2] for entry in entries if entry.find("=") > 0)
