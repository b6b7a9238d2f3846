"""Real Ray's processes and logs before and after some deaths, kept in recordings/.

`python -m tests.real_ray.recorded` makes them anew, as is due for each new version of Ray.
"""

import contextlib
import json
import lzma
import socket
import sys
from pathlib import Path

import psutil

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.container import LIMIT, Container
from harness.fixture_tree import write
from harness.sandbox import ROOT, Sandbox, wait_for
from harness.synthetic import OVERFLOW

CASES = {
    "newest": (NEWEST, {}),
    "newest-json": (NEWEST, {"RAY_BACKEND_LOG_JSON": "1"}),
    "oldest": (MINIMAL, {}),
    "oldest-json": (MINIMAL, {"RAY_BACKEND_LOG_JSON": "1"}),
}
_LOGS = "raylet.*", "events/event_RAYLET.log", "python-core-*", "worker-*", "debug_state.txt"
_BE_KILLED = """
try:
    ray.get(leaker.step.remote(100))
except ray.exceptions.RayError as error:
    cause = str(error)
cause
"""


def _file(name):
    return Path(__file__).with_name("recordings") / f"{name}.json.xz"


def load(name):
    return json.loads(lzma.decompress(_file(name).read_bytes()))


def play(tree, stage):
    """Makes a FixtureTree show one stage. Logs only grow, as the real ones did."""
    for gone in {path.name for path in tree.proc.glob("[0-9]*")} - stage["processes"].keys():
        tree.end(gone)
    for pid, (name, command, parent, size) in stage["processes"].items():
        home = tree.process(int(pid), name, *command, size=size, parent=parent)
        for path, text in stage["logs"].items() if name == "raylet" else ():
            if not (log := home / f"root{path}").exists():
                write(log, "")
            with log.open("ab") as file:
                file.write(text.encode()[file.tell() :])


def _stage(cluster):
    processes, psutil.PROCFS_PATH = {}, str(cluster.sandbox.path("/proc"))
    for pid in psutil.pids()[1:]:
        with contextlib.suppress(psutil.Error):
            each = psutil.Process(pid)
            if size := each.memory_info().rss - each.memory_info().shared:
                processes[str(pid)] = each.name()[:15], each.cmdline(), each.ppid(), size
    logs = {str(log): log.read_text() for name in _LOGS for log in cluster.logs.glob(name)}
    return {"processes": processes, "logs": logs}


def _record(name):
    version, env = CASES[name]
    with Sandbox() as sandbox, Container(sandbox) as container:
        cluster = Cluster(sandbox, version, env=env)
        actors = {each: cluster.actor(each.lower(), each) for each in ("Crasher", "Done", "Leaker")}
        cluster.run("ray.get(leaker.grow.remote(100))")
        stages = {"running": _stage(cluster)}

        def have_ended(*names):
            return not any(sandbox.path(f"/proc/{actors[each]['pid']}").exists() for each in names)

        cluster.in_actor("leaker", f"print({OVERFLOW.decode()!r} * 3, flush=True)")
        cluster.run("ray.kill(done)")
        sandbox.kill(actors["Crasher"]["pid"])
        wait_for(lambda: have_ended("Crasher", "Done"), "their end")
        cluster.run("ray.wait([crasher.who.remote()]); time.sleep(1)")  # Ray flushes each second.
        stages["crashed"] = _stage(cluster)

        container.padding = LIMIT
        assert "low on memory" in cluster.run(_BE_KILLED)
        container.padding = 0
        wait_for(lambda: have_ended("Leaker"), "its end")
        cluster.run("time.sleep(1)")
        stages["killed"] = _stage(cluster)
        truth = {"actors": actors, "driver": cluster.driver.pid, "session": cluster.session}
        text = json.dumps(truth | stages | {"threshold": cluster.logged_threshold})
    text = text.replace(str(sandbox.dir), "/tmp").replace(str(ROOT), "/job")
    text = text.replace(f"hostname: {socket.gethostname()}", "hostname: node")
    _file(name).write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        _record(case)
