"""Tells the user's own code from libraries, and names the function at a line."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from itertools import accumulate
from types import CodeType, ModuleType
from typing import Any

from . import gil

Line = tuple[str, int]

_AGENT = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_module_namespace = vars(ModuleType)["__dict__"].__get__
_CALLERS = 2
_INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(?!ray/)[^/]+/?")


def module_variables(name: str) -> dict[str, Any]:
    """Returns a module's variables, or none if it is absent. A lazy module stays unloaded."""
    module = sys.modules.get(name)
    return _module_namespace(module) or {} if issubclass(type(module), ModuleType) else {}


def module_names() -> list[str]:
    return [name for name in sys.modules if type(name) is str]


def is_agents(file: str) -> bool:
    return file.startswith(_AGENT)


class UserCode:
    """`main_files` are those of the program that was started, which may be an installed one."""

    def __init__(self, actor_module: str, main_files: set[str]) -> None:
        self._files: dict[str, bool] = {}
        self._modules: dict[str, bool] = {"__main__": True}
        self._codes: dict[str, dict[tuple[int, str], CodeType]] = {}
        self._install_folders = gil.released(_install_folders)
        # People install their own projects too, and the actor's class shows which one it is.
        package = module_variables(actor_module.partition(".")[0])
        file = package.get("__file__")
        self._projects = tuple(
            found[0] for each in main_files if (found := _INSTALLED_PACKAGE.match(each))
        )
        if type(file) is str and package["__name__"] not in ("ray", "__main__"):
            self._projects += (file.removesuffix("__init__.py"),)

    def has_file(self, file: object) -> bool:
        if type(file) is not str:
            return False
        if file not in self._files:
            self._files[file] = self._is_users(file)
        return self._files[file]

    def _is_users(self, file: str) -> bool:
        if file.startswith("<"):
            return file.startswith(("<stdin", "<ipython"))
        if file.startswith(self._projects) and not is_agents(file):
            return True
        if is_agents(file) or file.startswith(_STANDARD_LIBRARY):
            return False
        if "/site-packages/" in file or "/dist-packages/" in file:
            return False
        return not any(
            file.startswith(folder) and os.sep in file[len(folder) :]
            for folder in self._install_folders
        )

    def has_module(self, name: str) -> bool:
        """A class that Ray sent by value comes from `__main__`, or from no loaded module."""
        if name not in self._modules:
            module = sys.modules.get(name, sys.modules.get(name.partition(".")[0]))
            self._modules[name] = module is None or (
                issubclass(type(module), ModuleType)
                and self.has_file(_module_namespace(module).get("__file__"))
            )
        return self._modules[name]

    def remember(self, code: CodeType) -> None:
        """Traces hold only a file and a line, and the file may be on another machine."""
        known = self._codes.setdefault(code.co_filename, {})
        if (key := (code.co_firstlineno, code.co_name)) not in known:
            # A copy, so that the job's own code can be freed.
            known[key] = code.replace(co_consts=(None,) * len(code.co_consts))
            for inner in code.co_consts:
                if type(inner) is CodeType:
                    self.remember(inner)

    def codes(self) -> list[CodeType]:
        return [code for known in self._codes.values() for code in known.values()]

    def site(self, stack: Sequence[Line]) -> tuple[Line, ...]:
        """The user's innermost line and its callers. The stack starts with the innermost frame."""
        if any(is_agents(file) for file, _ in stack):
            return ()
        lines = (line for line in stack if self.has_file(line[0]))
        return tuple(dict.fromkeys(lines))[: 1 + _CALLERS]

    def describe(self, file: str, line: int) -> tuple[str, int, str, str]:
        """The file, the line, and the function's plain and qualified names."""
        around = [
            code
            for code in self._codes.get(file, {}).values()
            if code.co_firstlineno <= line <= _last_line(code)
            and not code.co_name.endswith(("comp>", "expr>"))
        ]
        if not around:
            return file, line, "", ""
        code = max(around, key=lambda code: code.co_firstlineno)
        return file, line, code.co_name, function_name(code)


def function_name(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)
    return name.replace("<locals>.", "")


def _last_line(code: CodeType) -> int:
    if sys.version_info < (3, 10):
        steps = (step - 256 if step > 127 else step for step in code.co_lnotab[1::2])
        return code.co_firstlineno + max(accumulate(steps), default=0)
    return max((line for _, _, line in code.co_lines() if line), default=code.co_firstlineno)


def _install_folders() -> list[str]:
    entries = [os.path.join(os.path.abspath(each), "") for each in sys.path if type(each) is str]
    return list(filter(_has_installed_packages, entries))


def _has_installed_packages(folder: str) -> bool:
    """Whether a folder holds installed packages, as after `pip install --target`."""
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False
