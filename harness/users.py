"""Running a sandbox's processes as other users."""

import os
import shlex
import stat
import sys
from pathlib import Path

import pytest

from harness.sandbox import ROOT

NEEDS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run as other users")


def as_user(uid, gid):
    """A command prefix that leaves no capability."""
    return ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--bounding-set=-all"]


def open_to_all_users(sandbox):
    """Python or the checkout may lie under a private home folder. In the sandbox alone, replace
    such a folder with one that holds just those."""
    closed = {}
    for path in {Path(sys.base_prefix).resolve(), ROOT}:
        for parent in reversed(path.parents):
            if not parent.stat().st_mode & stat.S_IXOTH:
                closed.setdefault(parent, []).append(path)
                break
    for parent, paths in closed.items():
        steps = ["new=$(mktemp -d -p .)", "mount -t tmpfs -o mode=755 tmpfs $new"]
        for path in paths:
            inside = f"$new/{shlex.quote(str(path.relative_to(parent)))}"
            steps += [f"mkdir -p {inside}", f"mount --bind {shlex.quote(str(path))} {inside}"]
        sandbox.run("sh", "-c", " && ".join([*steps, f"mount --rbind $new {parent}"]))
    sandbox.dir.chmod(0o777)
