"""Plays the scenarios that its input names, each in forks of its own, and says when each has ended.

PyTorch is imported once, and never starts CUDA in this process. First it prints what a job can see
of itself, which must be the same with and without the agent.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import traceback
from typing import Any

from ray_memory_exporter.gpu_check.scenarios import SCENARIOS, Forked

torch: Any = __import__("torch")


class _Witness:
    def card(self) -> dict[str, Any]:
        if not torch.cuda.is_available():
            return {}
        free, total = torch.cuda.mem_get_info()
        return {"name": torch.cuda.get_device_name(), "free": free, "total": total}

    def job(self) -> dict[str, Any]:
        model = torch.nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.empty(4096, 1024, device="cuda")).sum().backward()
            optimizer.step()
        error = None
        try:
            torch.empty(1 << 40, device="cuda")
        except Exception as raised:
            lines = [frame.line for frame in traceback.extract_tb(raised.__traceback__)]
            error = type(raised).__name__, str(raised).split(" of which ")[0], lines
        return {"max_memory_allocated": torch.cuda.max_memory_allocated(), "its error": error}


def _play(name: str, seconds: str) -> None:
    workers: list[Forked] = []

    def start(kind: type, *arguments: object) -> Forked:
        workers.append(Forked(kind, *arguments))
        return workers[-1]

    with contextlib.suppress(EOFError):  # A worker has failed.
        SCENARIOS[name].play(start, float(seconds))
    for worker in reversed(workers):
        worker.close()
    for child in multiprocessing.active_children():  # It has failed as it was built.
        child.join()


def main() -> None:
    seen = {
        "whether CUDA has started": torch.cuda.is_initialized(),
        "its threads": len(os.listdir("/proc/self/task")),
    }
    witness = Forked(_Witness)
    card = witness.card()
    print(json.dumps({"card": card, "seen": seen | (witness.job() if card else {})}), flush=True)
    witness.close()
    for line in sys.stdin:
        _play(*line.split())
        print(flush=True)


if __name__ == "__main__":
    main()
