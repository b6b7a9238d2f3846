"""Plays one of `check-gpu`'s scenarios with Ray's actors.

python gpu_job.py SCENARIO SECONDS RAY_FOLDER
"""

import os
import sys
from pathlib import Path

import ray

# By its path, since the job's Python does not have the package.
FOLDER = str(Path(__file__).parents[1] / "exporter/ray_memory_exporter/gpu_check")


class Actor:
    def __init__(self, kind, *arguments):
        self._handle = ray.remote(num_cpus=0, num_gpus=0.25)(kind).remote(*arguments)

    def __getattr__(self, name):
        return lambda *arguments: ray.get(getattr(self._handle, name).remote(*arguments))


def main(name, seconds, folder):
    sys.path.insert(0, FOLDER)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), FOLDER)))
    from scenarios import SCENARIOS

    ray.init(
        num_cpus=0,
        num_gpus=1,
        object_store_memory=100 << 20,
        include_dashboard=False,
        _temp_dir=folder,
    )
    SCENARIOS[name].play(Actor, float(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
