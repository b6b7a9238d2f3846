"""Finds the files that live outside the package in a checkout and inside it in a wheel."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parents[1]
_IN_CHECKOUT = {"runbooks": "alerts/runbooks", "dashboards": "dashboards"}


def folder(name: Literal["runbooks", "dashboards"]) -> Path:
    in_wheel = _PACKAGE / "data" / name
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1] / _IN_CHECKOUT[name]
