"""Stands for a user's own file, on the PYTHONPATH that Ray's image sets."""

import sys

sys.is_customized = True
