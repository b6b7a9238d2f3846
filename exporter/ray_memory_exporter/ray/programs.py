"""Reduces a command line and an environment to the few harmless words that are published."""

import re
from collections.abc import Mapping, Sequence

from ray_memory_exporter.model.readings import Details
from ray_memory_exporter.support.process_title import NAME
from ray_memory_exporter.support.text import label

ENVIRONMENT = ("RAY_RAYLET_PID=", "RAY_JOB_ID=", "RANK=")
NO_JOB = "ffffffff"  # what a prestarted worker has

# By the end of the program's or script's path, or by the start of the title that it sets.
_BY_PATH = {
    "/gcs_server": "gcs_server",
    "/gcs_server.exe": "gcs_server",
    "/ray/_private/log_monitor.py": "log_monitor",
    "/ray/_private/ray_process_reaper.py": "reaper",
    "/ray/_private/runtime_env/agent/main.py": "runtime_env_agent",
    "/ray/autoscaler/_private/monitor.py": "autoscaler",
    "/ray/autoscaler/v2/monitor.py": "autoscaler",
    "/ray/dashboard/agent.py": "dashboard_agent",
    "/ray/dashboard/dashboard.py": "dashboard",
    "/ray.util.client.server": "client_server",
}
_BY_TITLE = {
    "ray::DashboardAgent": "dashboard_agent",
    "ray::RuntimeEnvAgent": "runtime_env_agent",
    "ray-dashboard-": "dashboard",
}
_IO_WORKER = re.compile(r"ray::[A-Z]+_(Spill|Restore)Worker")
# `ray::name` is a function or a class; only a method or a capital letter suggests a class.
_ACTOR_TITLE = re.compile(r"ray::(?!IDLE)(?:([^\W\d]\w*)\.\w+|([A-Z]\w*))(?:\(\))?$")
_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?$", re.IGNORECASE)
# Our own helpers are Pythons like any other until they have started and can rename themselves.
_OWN_MODULE = re.compile(r"ray_memory_exporter\.(run\.cluster\.\w+|\w+\.\w+_helper)")
_SESSION = re.compile(r"session_\d{4}-\d\d-\d\d_[\d_-]+")


def describe(name: str, command: Sequence[str], environment: Mapping[str, str]) -> Details:
    """Returns what a process runs. `name` is the kernel's short name for it."""
    title = command[0].strip() if command else ""
    script = _script(command) if _PYTHON.match(_base_name(title)) else ""
    ray_program = _ray_program(title, script)
    session = _SESSION.search(" ".join(command)) if ray_program else None
    actor = _ACTOR_TITLE.match(title)
    is_ours = any(map(_OWN_MODULE.fullmatch, command))
    return Details(
        program=NAME if is_ours else label(_base_name(script) or _program(name, title)),
        ray_program=ray_program,
        ray_session=label(session[0]) if session else "",
        title_class=label(actor[1] or actor[2]) if actor else "",
        raylet_pid=int(_matching(environment, "RAY_RAYLET_PID", r"[0-9]{1,9}") or 0),
        job=_matching(environment, "RAY_JOB_ID", r"[0-9a-f]{8}").replace(NO_JOB, ""),
        rank=_matching(environment, "RANK", r"[0-9]{1,9}"),
    )


def _matching(environment: Mapping[str, str], name: str, shape: str) -> str:
    value = environment.get(name, "")
    return value if re.fullmatch(shape, value) else ""


def _base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def _script(command: Sequence[str]) -> str:
    """The script or module that Python runs. Nothing after it is looked at."""
    words = iter(command[1:])
    for word in words:
        if not word.startswith("-"):
            return word
        option = re.match(r"-[A-Za-z]*?([cmWX])(.*)", word, re.DOTALL)
        if word == "-" or (option and option[1] == "c"):
            break
        if option or word == "--check-hash-based-pycs":
            value = (option and option[2]) or next(words, "")
            if option and option[1] == "m":
                return value
    return ""


def _program(name: str, title: str) -> str:
    if title.startswith("ray::") or name.startswith("ray::"):
        return "worker"  # The rest of such a title is a method.
    # The kernel cuts its name at 15 bytes. A program can write anything over its command line,
    # so that is used only to complete the name.
    whole = _base_name(title)
    return whole if whole.startswith(name) and re.fullmatch(r"[\w.:+-]+", whole) else name


def _ray_program(title: str, script: str) -> str:
    if _IO_WORKER.match(title):
        return "io_worker"
    path = "/" + (script or title).replace("\\", "/")
    by_path = (name for end, name in _BY_PATH.items() if path.endswith(end))
    by_title = (name for start, name in _BY_TITLE.items() if title.startswith(start))
    return next(by_path, None) or next(by_title, "")
