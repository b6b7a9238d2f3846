"""Packs this package, and the libraries that it needs on a node, for Ray's `py_modules`."""

import hashlib
import importlib.util
import io
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[2]
# A node may have another Python and another processor, so these go without their compiled parts.
WATCHERS_LIBRARIES = (
    *("attr", "attrs", "cattrs", "typing_extensions"),
    *("inotify_simple", "pynvml", "yaml"),
)
# cattrs imports this on Python 3.10, and a submitter with a newer one has no reason to have it.
_EXCEPTION_GROUP = b"""class ExceptionGroup(Exception):
    message, exceptions = property(lambda self: self.args[0]), property(lambda self: self.args[1])
"""
_COMPILED = (".so", ".pyd", ".pyc", ".pyi")


class Parcel(NamedTuple):
    uri: str  # It follows from the content, so a cluster and its nodes keep one copy for all jobs.
    content: bytes


def pure_files(libraries: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Yields the files of this package and of those libraries that are installed, by name."""
    specs = filter(None, map(importlib.util.find_spec, libraries))
    origins = [Path(spec.origin) for spec in specs if spec.origin]
    for top in _PACKAGE, *(each.parent if each.stem == "__init__" else each for each in origins):
        for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
            if path.is_file() and path.suffix not in _COMPILED:
                yield path.relative_to(top.parent).as_posix(), path


def pack(files: Iterable[tuple[str, Path]]) -> Parcel:
    contents = {f"library/{name}": path.read_bytes() for name, path in files}
    contents["library/exceptiongroup.py"] = _EXCEPTION_GROUP  # A package of that name comes first.
    contents["sitecustomize.py"] = (_PACKAGE / "agent/boot/sitecustomize.py").read_bytes()
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, content in contents.items():
            zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    content = archive.getvalue()
    return Parcel(f"gcs://_ray_pkg_{hashlib.sha256(content).hexdigest()[:20]}.zip", content)
