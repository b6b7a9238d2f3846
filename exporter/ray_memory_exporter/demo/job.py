"""The demo's Ray job: python job.py SECONDS

It starts a cluster of its own in a temporary folder, and removes both when it ends.
"""

import contextlib
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

MIB = 1 << 20
LIMIT_MIB = 1500  # It holds Ray and the whole leak.
LEAK_BYTES_PER_SECOND = 3 * MIB
MAX_LEAK_BYTES = 600 * MIB
_STORE_BYTES = 80 * MIB
_STEP_SECONDS = 0.25
_STEPS_PER_LINE = 60
_LONGEST_TEMP_PATH = 20  # Ray's socket paths lie under it, and must fit in 103 bytes.
_INTRODUCTION = f"""\
This is what you see when you start a script of your own with
    ray-memory-exporter run --memory-limit {LIMIT_MIB}MiB -- python job.py
In this real Ray job, one of three RolloutEnv actors leaks 3 MiB a second, ReplayBuffer spills
objects to disk, and Generator logs token overflows. The warning takes 90 s or so.
Meanwhile open {os.environ.get("RAY_MEMORY_EXPORTER_URL")}, or try these in another shell:
    ray-memory-exporter top
    ray-memory-exporter why
Ctrl-C ends the job.
"""


class RolloutEnv:
    """Three of these do the same work, and one never lets go of its episodes."""

    def __init__(self, leaks: bool) -> None:
        self._leaks, self._kept, self._began = leaks, list[bytes](), 0.0

    def step(self) -> None:
        self._began = self._began or time.monotonic()
        due = min((time.monotonic() - self._began) * LEAK_BYTES_PER_SECOND, MAX_LEAK_BYTES)
        while self._leaks and len(self._kept) * MIB < due:
            self._kept.append(b"x" * MIB)


class ReplayBuffer:
    """Owns more objects than the store has room for, so Ray spills them to disk."""

    def __init__(self) -> None:
        self._batches = deque[Any]()

    def step(self) -> None:
        import ray

        if len(self._batches) < 12:
            with contextlib.suppress(ray.exceptions.OutOfDiskError):
                self._batches.append(ray.put(b"x" * (10 * MIB)))


class Generator:
    """Logs what an agent framework does when a conversation outgrows the model's context."""

    def __init__(self) -> None:
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        if self._steps % 8 == 0:
            print(f"WARNING | Token overflow detected at step {self._steps}", file=sys.stderr)


def _keep_ray_apart(folder: str) -> None:
    """None of the user's own settings for Ray, which may name their cluster or its token."""
    for name in [each for each in os.environ if each.upper().startswith("RAY_")]:
        if not name.startswith("RAY_MEMORY_EXPORTER_"):
            del os.environ[name]
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # Packages may lie under the real home.
    os.environ |= dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "RAY_TMPDIR"), folder) | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it keeps Ray on loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # On a large node, the numeric libraries' thread pools would outweigh the job.
        "OMP_NUM_THREADS": "1",
    }
    # Without this file in its home, Ray asks the clouds' metadata services where it runs, even
    # with usage statistics off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")


def _train(folder: str, seconds: float, must_stop: Callable[[], bool]) -> None:
    import ray

    def actor(kind: type, name: str, *arguments: object) -> Any:
        return ray.remote(kind).options(name=name, num_cpus=0).remote(*arguments)

    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            object_store_memory=_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level="error",
            _temp_dir=folder,
        )
        signal.signal(signal.SIGTERM, handler)  # Ray has put its own there.
        actors = [actor(RolloutEnv, f"env-{number}", number == 1) for number in range(3)]
        actors += [actor(ReplayBuffer, "replay"), actor(Generator, "generator")]
        step, began = 0, None
        while not must_stop() and (began is None or time.monotonic() - began < seconds):
            ray.get([each.step.remote() for each in actors])
            began = began or time.monotonic()
            if step % _STEPS_PER_LINE == 0:
                print(f"step {step}, after {time.monotonic() - began:.0f} s", flush=True)
            step += 1
            time.sleep(_STEP_SECONDS)
    finally:
        processes = psutil.Process().children(recursive=True)
        ray.shutdown()
        psutil.wait_procs(processes, timeout=10)  # They write to the folder until they end.


def main(seconds: float) -> None:
    parent, signals = os.getppid(), list[int]()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):  # Only noted, so none interrupts the cleaning up.
            signal.signal(number, lambda got, _: signals.append(got))
    print(_INTRODUCTION, flush=True)
    is_too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TEMP_PATH
    within = "/tmp" if is_too_long and os.path.isdir("/tmp") else None
    folder = tempfile.mkdtemp(prefix="raymem-", dir=within)
    try:
        _keep_ray_apart(folder)
        _train(folder, seconds, must_stop=lambda: bool(signals) or os.getppid() != parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
