"""A real terminal: one command in a tmux server of its own."""

import os
import shlex
import shutil
import subprocess
import tempfile

import pytest

from harness.sandbox import wait_for


class Tmux:
    def __init__(self, *command, columns=80, rows=24):
        if not shutil.which("tmux"):
            pytest.skip("needs tmux")
        self._folder = tempfile.mkdtemp(prefix="tmux", dir="/tmp")
        script = f"{shlex.join(map(str, command))}; echo ended with $?; stty -a; read line"
        self._call("new-session", "-d", "-x", columns, "-y", rows, "sh", "-c", script)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call("kill-server")
        shutil.rmtree(self._folder)

    def _call(self, *words):
        command = "tmux", "-u", "-f", os.devnull, "-S", f"{self._folder}/socket", *map(str, words)
        env = os.environ | {"LC_ALL": "C.UTF-8"}
        for inherited in ("COLUMNS", "LINES", "NO_COLOR"):
            env.pop(inherited, None)
        return subprocess.run(command, env=env, check=True, capture_output=True).stdout.decode()

    def press(self, *keys):
        self._call("send-keys", *keys)

    def screen(self, colours=False):
        return self._call("capture-pane", "-p", *(["-e"] if colours else []))

    def until(self, text, timeout=30):
        """The first screen that shows `text`."""
        try:
            return wait_for(lambda: text in (s := self.screen()) and s, text, timeout, 0.05)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.screen()}") from None
