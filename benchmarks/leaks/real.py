"""Public whole-node memory series as scenarios. The data is not part of this repository.

The 35 series come from the GitHub repositories ray-project/rl-experiments and
jianghoucheng/Agent_On_Policy_Distillation (Apache-2.0), and Jorgitou98/Accelerating-RLlib-Models,
diqiuzhuanzhuan/verldata and chas42/llm-software-aging-research (MIT). Two are leaks by their
source's own account: RLlib PPO runs that died of `RayOutOfMemoryError`. The other 33 are
model-labelled. They have no processes, so they test detection and silence, but not naming.

`DIR/index.csv` has the columns `name`, `label` (`leak`, `healthy` or `fill`) and `limit`. Each
`DIR/<name>.csv` has a header and rows of `seconds,value`, in the limit's unit.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.leaks.node import GRACE, STEP, Process, Scenario, Truth

LIMIT = 2.0**38


def real(folder: Path, peak: float = 0) -> Iterator[Scenario]:
    """Each series as one process, interpolated to 15 s. `peak` shrinks healthy nodes to fit."""
    for row in csv.DictReader((folder / "index.csv").read_text().splitlines()):
        t, v = np.loadtxt(folder / f"{row['name']}.csv", delimiter=",", skiprows=1).T
        x, limit = np.interp(np.arange(t[0], t[-1] + STEP, STEP), t, v), float(row["limit"])
        leak = row["label"] == "leak"
        truth = Truth(0, (len(x) - 1) * STEP, "job", frozenset([1])) if leak else Truth()
        if row["label"] == "fill":
            truth = Truth(ambiguous=((0, np.argmax(x > 0.98 * x.max()) * STEP + GRACE),))
        x = np.rint(x / (x.max() / peak if peak and not leak else limit) * LIMIT)
        yield Scenario(row["name"], 0, LIMIT, [Process(1, "job", 0, x)], np.zeros_like(x), truth)
