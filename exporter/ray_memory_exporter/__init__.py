"""Names the Ray actor that is filling a node's memory, GPU or disk."""

__version__ = "0.3.0"
