"""With this folder on PYTHONPATH, every Python sets the agent's triggers, then runs the job's file.

Any Python that a job starts reads this, so its syntax suits even Python 2.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
sys.path_importer_cache.pop(_here, None)

if sys.version_info >= (3, 9):  # noqa: UP036
    # A name of its own, because the job may have another release of the package.
    _package = sys.modules["_ray_memory_agent"] = type(sys)("_ray_memory_agent")
    # A copy of this file lies at the top of the parcel that Ray carries to a cluster's nodes.
    _carried = os.path.join(_here, "library", "ray_memory_exporter", "agent")
    _package.__path__ = [_carried if os.path.isdir(_carried) else os.path.dirname(_here)]
    try:  # noqa: SIM105 (an import of contextlib would show in sys.modules)
        __import__("_ray_memory_agent.triggers").triggers.install()
    except Exception:
        pass
    # These come back if the agent starts.
    sys.modules.pop("_ray_memory_agent")
    sys.modules.pop("_ray_memory_agent.triggers", None)
    sys.path_importer_cache.pop(_package.__path__[0], None)

# If there is no other, Python ignores the ImportError, as it does at every start.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
