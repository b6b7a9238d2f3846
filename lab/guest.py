"""What the scenarios share. They run inside the guest, as root, from the repository's root."""

import contextlib
import itertools
import json
import os
import shlex
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path
from urllib.request import urlopen

MIB = 1 << 20
RESULTS, SOCKETS = Path("/results"), Path("/run/lab")
JOB = "/lab/src/lab/job.py"
SHARED_FOLDERS = ("/opt/ray", "/opt/ray-default", "/lab/src", str(SOCKETS))
PYTHON_IMAGE, EXPORTER_IMAGE = "python:3.11-slim", "ray-memory-exporter"
RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0"}

_failures = []
_numbers = itertools.count(1)


def check(holds, what, seen=None):
    """A run takes minutes, so it goes on after a failure."""
    print(f"{time.monotonic():5.0f} s  {'ok  ' if holds else 'FAIL'}  {what}")
    if not holds:
        _failures.append(what)
        print(f"{'':15}saw {str(seen)[:2000]}")
    os.sync()
    return holds


def run_parts(*parts):
    """Runs each function, even after another has raised, and exits with the outcome.

    With `SCENARIO:PART,PART`, it runs only those.
    """
    wanted = os.environ["SCENARIO"].partition(":")[2]
    for part in (each for each in parts if not wanted or each.__name__ in wanted.split(",")):
        try:
            part()
        except Exception:
            check(False, f"{part.__name__} runs to its end", traceback.format_exc(limit=-8))
    sys.exit(bool(_failures))


def sh(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def wait_for(find, what, seconds=90):
    """What `find` returns, once that is true. Asking costs far more than sleeping does here."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := find():
                return found
        time.sleep(2)
    raise TimeoutError(f"never saw {what}")


def get_json(url):
    with urlopen(url, timeout=30) as response:
        return json.load(response)


def save(name, text):
    (RESULTS / f"{next(_numbers):02}-{name.replace(' ', '-')}").write_text(text)


def matching(items, **fields):
    return [item for item in items if fields.items() <= item.items()]


def one(items, **fields):
    found = matching(items, **fields)
    assert len(found) == 1, f"{len(found)} have {fields}: {[list(i.values())[:6] for i in items]}"
    return found[0]


def counters(path):
    """A file of the kernel's with a name and a number on each line."""
    lines = Path(path).read_text().splitlines()
    return {name.rstrip(":"): int(number) for name, number, *_ in map(str.split, lines)}


class Job:
    """The other end of job.py. Make it before the job starts."""

    def __init__(self, name):
        self.name, self._stream = name, None
        SOCKETS.mkdir(exist_ok=True)
        self._listener = socket.create_server(str(SOCKETS / name), family=socket.AF_UNIX)
        self._listener.settimeout(180)
        (SOCKETS / name).chmod(0o666)

    def start_as_unit(self, *properties, user="ray", **options):
        variables = [f"Environment={name}={value}" for name, value in RAY_ENVIRONMENT.items()]
        flags = [f"--property={each}" for each in (*variables, "OOMPolicy=continue", *properties)]
        command = ["/opt/ray/bin/python", JOB, self.name, json.dumps(options)]
        sh(shlex.join(["systemd-run", f"--unit={self.name}", f"--uid={user}", *flags, *command]))
        return self

    def start_in_docker(self, *flags, **options):
        """Ray's image is Python's, with the guest's own copy of Ray."""
        flags += tuple(f"--env={name}={value}" for name, value in RAY_ENVIRONMENT.items())
        flags += tuple(f"--volume={path}:{path}" for path in SHARED_FOLDERS)
        flags += ("--env=HOME=/tmp",)  # for the token that Ray makes
        flags += (f"--name={self.name}", "--network=host", "--shm-size=256m", PYTHON_IMAGE)
        command = ["/opt/ray/bin/python", JOB, self.name, json.dumps(options)]
        sh(shlex.join(["docker", "run", "--detach", *flags, *command]))
        return self

    def tell(self, method, **arguments):
        if self._stream is None:
            with self._listener.accept()[0] as connection:
                connection.settimeout(400)
                self._stream = connection.makefile("rw")
        print(json.dumps([method, arguments]), file=self._stream, flush=True)

    def answer(self):
        return json.loads(self._stream.readline() or '"the driver died"')

    def ask(self, method, **arguments):
        self.tell(method, **arguments)
        return self.answer()

    def end(self):
        self._stream.close()
        self._stream = None


class Exporter:
    def __init__(self, address="127.0.0.1:20265"):
        self.url = f"http://{address}"

    def status(self):
        return get_json(f"{self.url}/status.json")

    def metric(self, name, **labels):
        """The value of the first series in /metrics that has these labels, or None."""
        with urlopen(f"{self.url}/metrics", timeout=30) as response:
            lines = response.read().decode().splitlines()
        marks = [f"{name}{{", *(f'{key}="{value}"' for key, value in labels.items())]
        found = (line for line in lines if all(mark in line for mark in marks))
        return next((float(line.split()[-1]) for line in found), None)

    def until(self, condition, what, seconds=90):
        """The first status for which `condition` holds. The last one seen is saved."""
        seen = [None]

        def look():
            seen[0] = self.status()
            return condition(seen[0])

        try:
            wait_for(look, what, seconds)
        finally:
            save(f"{what}.json", json.dumps(seen[0], indent=1))
        return seen[0]

    def with_actors(self, count=1, **fields):
        """The status once it has that many leakers, and no collector is still at its first read."""

        def has_them(status):
            return len(matching(status["processes"], group="Leaker", **fields)) == count

        self.until(has_them, "the actors")
        time.sleep(10)
        return self.until(has_them, "the settled status")

    def incident(self, event, **fields):
        status = self.until(lambda s: matching(s["incidents"], event=event, **fields), f"a {event}")
        time.sleep(5)  # for its other victims
        status = self.until(bool, "the whole incident")
        incident = matching(status["incidents"], event=event, **fields)[0]
        print(f"{'':15}{incident['verdict']}")
        return incident


def check_actor(status, pid, scope):
    actor = one(status["processes"], group="Leaker", scope=scope)
    named = actor["pid"] == pid and actor["actor_id"]
    check(named, f"the actor is in {scope}, with its id and the pid that Ray prints", actor)


def check_sight(status, *expected):
    """The guest has no GPU."""
    spots = [spot for spot in status["blind_spots"] if spot["collector"] not in ("gpu", *expected)]
    check(not spots, "nothing is out of its sight", spots)


def check_blames_leak(incident, pid, group="Leaker"):
    culprit, verdict = incident["culprit"] or {}, incident["verdict"]
    check(
        (culprit.get("pid"), culprit.get("group")) == (pid, group), f"{group} is blamed", incident
    )
    check(matching(incident["victims"], pid=pid), "it is among the victims", incident)
    check("had been growing" in verdict, "the verdict tells of its steady growth", verdict)


def check_rays_threshold(job, exporter, name):
    """Ray's killer is the judge: it must spare the job just below what the exporter says."""
    status = exporter.until(bool, "the room")
    scope = one(status["scopes"], scope=name)
    room = (scope["kill_threshold_bytes"] - scope["used_bytes"]) // MIB
    error = job.ask("leak", mib=room - 32)
    check(error is None, f"Ray kills nothing 32 MiB below the threshold of {name}", error)
    exporter.until(bool, "the brink")
    error = job.ask("leak", mib=80)
    check("running low on memory" in (error or ""), "and kills within the next 80 MiB", error)


def start_service(flags=""):
    """The shipped unit, as docs/deploy.md#systemd installs it."""
    Path("/etc/default/ray-memory-exporter").write_text(f'ARGS="{flags}"\n')
    sh("cp deploy/systemd/ray-memory-exporter.service /etc/systemd/system/")
    sh("systemctl daemon-reload && systemctl restart ray-memory-exporter")
    exporter = Exporter()
    wait_for(exporter.status, "the service's first answer")
    return exporter
