"""The demo's Ray job. Run as `python -m ray_memory_exporter.demo.job FOLDER`, until SIGTERM.

It starts a cluster of its own, and writes FOLDER/job.json once its actors are up.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

MIB = 1 << 20
LEAK_BYTES_PER_SECOND = 3 * MIB
MAX_LEAK_BYTES = 512 * MIB
READY_FILE = "job.json"
_STORE_BYTES = 80 * MIB
_STEP_SECONDS = 0.25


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


def main(folder: Path) -> None:
    def stop(*_: object) -> None:
        sys.exit(0)

    signal.signal(signal.SIGTERM, stop)
    import ray

    context = ray.init(
        address="local",
        num_cpus=1,
        num_gpus=0,
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=str(folder),
    )
    signal.signal(signal.SIGTERM, stop)  # Ray has put its own handler there.

    def actor(kind: type, name: str, *arguments: object) -> Any:
        return ray.remote(kind).options(name=name, num_cpus=0).remote(*arguments)

    try:
        actors = [actor(RolloutEnv, f"env-{number}", number == 1) for number in range(3)]
        actors += [actor(ReplayBuffer, "replay"), actor(Generator, "generator")]
        ray.get([each.step.remote() for each in actors])
        ready = folder / f"{READY_FILE}.part"
        ready.write_text(json.dumps({"ray_session": os.path.basename(context["session_dir"])}))
        ready.replace(folder / READY_FILE)
        while True:
            time.sleep(_STEP_SECONDS)
            ray.get([each.step.remote() for each in actors])
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
