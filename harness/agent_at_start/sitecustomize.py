"""After the agent's own boot folder on PYTHONPATH, this starts it as Ray or CUDA would."""

import sys

sys.meta_path[0].find_spec.__globals__["start"]()
