"""The only code that runs inside a job's processes.

This folder stands alone: it needs the standard library of Python 3.9 or newer and nothing else of
the package, so it loads by its path into any environment. Hence its relative imports.
"""

from .triggers import start

__all__ = ["start"]
