"""With this folder on PYTHONPATH, every Python starts the agent and then the job's own file.

Any Python that a job starts reads this, so its syntax suits even Python 2.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info >= (3, 9) and sys.platform == "linux":
    try:
        # A name of its own, because the job may have another release of the package.
        _package = sys.modules["_ray_memory_agent"] = type(sys)("_ray_memory_agent")
        _package.__path__ = [os.path.dirname(_here)]
        __import__("_ray_memory_agent.listener").listener.start()
    except Exception:
        pass

# If there is no other, Python ignores the ImportError, as it does at every start.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
