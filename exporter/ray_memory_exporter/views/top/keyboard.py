"""Single key presses, by name, on POSIX and on Windows."""

import contextlib
import os
import re
import select
import sys
import time
from collections.abc import Callable, Iterator

ReadKeys = Callable[[float], list[str]]
"""Waits at most that many seconds."""

# What terminals send, then what Windows' console does, then plain keys.
_NAMES = {
    "up": ("\x1b[A", "\x1bOA", "\xe0H", "k"),
    "down": ("\x1b[B", "\x1bOB", "\xe0P", "j"),
    "page up": ("\x1b[5~", "\xe0I"),
    "page down": ("\x1b[6~", "\xe0Q", " "),
    "open": ("\x1b[C", "\x1bOC", "\xe0M", "\n", "\r", "l"),
    "back": ("\x1b[D", "\x1bOD", "\xe0K", "\x1b", "\x7f", "\b", "h"),
    "quit": ("q", "Q", "\x03"),
}
_KEYS = {sent: name for name, spellings in _NAMES.items() for sent in spellings}


def key_names(typed: str) -> list[str]:
    presses = re.findall(r"\x1b[\[O][0-9;]*.|\xe0.|.", typed, re.DOTALL)
    return [_KEYS[press] for press in presses if press in _KEYS]


@contextlib.contextmanager
def keyboard() -> Iterator[ReadKeys]:
    """Leaves the terminal as it found it. Where input is no terminal, no key ever comes."""
    if sys.platform == "win32":
        import msvcrt

        def read_console(seconds: float) -> list[str]:
            deadline, typed = time.monotonic() + seconds, ""
            while not msvcrt.kbhit() and time.monotonic() < deadline:
                time.sleep(0.02)
            while msvcrt.kbhit():
                typed += msvcrt.getwch().replace("\0", "\xe0")  # The number pad's keys begin so.
                typed += msvcrt.getwch() if typed.endswith("\xe0") else ""
            return key_names(typed)

        yield read_console
    elif os.isatty(0):
        import termios
        import tty

        before = termios.tcgetattr(0)
        tty.setcbreak(0)
        try:
            yield _read_terminal
        finally:
            with contextlib.suppress(termios.error):  # It may have hung up.
                termios.tcsetattr(0, termios.TCSADRAIN, before)
    else:
        yield _read_nothing


def _read_terminal(seconds: float) -> list[str]:
    if not select.select([0], [], [], seconds)[0]:
        return []
    typed = os.read(0, 1024)
    return key_names(typed.decode(errors="ignore")) if typed else ["quit"]


def _read_nothing(seconds: float) -> list[str]:
    time.sleep(seconds)
    return []
