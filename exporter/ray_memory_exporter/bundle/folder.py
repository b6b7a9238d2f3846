"""Writes files into a folder again and again without losing what a person changed there."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable

# What was last written under each name. It tells our own old file from an edited one.
CHECKSUMS = ".ray-memory-bundle.json"


@dataclass
class Outcome:
    """The files that were left as they are because someone else wrote or edited them."""

    edited: list[str] = field(default_factory=list)  # We had nothing new for these.
    conflicts: list[str] = field(default_factory=list)  # Our version is in NAME.new.


def update(folder: Path, files: Mapping[str, str]) -> Outcome:
    outcome = Outcome()
    try:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{printable(str(folder))} is not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        written = _read_checksums(folder / CHECKSUMS)
        try:
            for name, text in files.items():
                _update_file(folder, name, text.encode(), written, outcome)
        finally:
            (folder / CHECKSUMS).write_text(json.dumps(written, indent=2) + "\n")
    except OSError as error:
        where = printable(str(error.filename or folder))
        raise UserError(f"cannot write {where}: {error.strerror}") from error
    return outcome


def wrote(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name) and name in _read_checksums(folder / CHECKSUMS)


def _update_file(
    folder: Path, name: str, content: bytes, written: dict[str, str], outcome: Outcome
) -> None:
    path, ours = folder / name, _checksum(content)
    found = _checksum(path.read_bytes()) if path.exists() else None
    if found in (None, ours, written.get(name)):
        if found != ours:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    elif written.get(name) == ours and not (folder / f"{name}.new").exists():
        outcome.edited.append(name)
    else:
        # The conflict stands until the person has merged NAME.new and removed it.
        (folder / f"{name}.new").write_bytes(content)
        outcome.conflicts.append(name)
    written[name] = ours


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_checksums(path: Path) -> dict[str, str]:
    """Without them every file that differs counts as edited, which loses nothing."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}
