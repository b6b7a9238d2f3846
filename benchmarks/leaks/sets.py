"""Every family of scenarios, by the name of its set.

`field`, `unseen` and `more` are modelled on public reports and real jobs. `devices` has GPUs and
disks, and `young` has a job's first minutes. Only `calls` shows the forecast any calls.
"""

from benchmarks.leaks import calls, devices, families, field, more, unseen, young
from benchmarks.leaks.node import Scenario

_MODULES = {m.__name__.rpartition(".")[2]: m for m in (field, devices, unseen, more, young, calls)}
SETS = {
    "main": [*families.LEAKING, *families.HEALTHY],
    "hard": [*families.HARD_FATAL, *families.HARD_HEALTHY],
    **{name: [*module.FATAL, *module.HEALTHY] for name, module in _MODULES.items()},
}
SET_OF = {family: name for name, members in SETS.items() for family in members}


def scenario(family: str, seed: int) -> Scenario:
    return _MODULES.get(SET_OF[family], families).scenario(family, seed)
