"""One run of leaking_job.py on real Ray, with Ray's own killer armed, in a sandbox of its own."""

import contextlib
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.container import Container
from harness.exporter import COMMAND, Exporter, Scrape
from harness.sandbox import Sandbox

MIB = 1 << 20
JOB = Path(__file__).with_name("leaking_job.py")
_AT_REST, _EACH_ACTOR = 560 * MIB, 50 * MIB  # roughly, so that the room is about as asked


@dataclass
class Trial:
    status: int
    output: str
    ray_kills: int
    room: int
    lives: list  # what each life of each Env leaked, oldest first
    rate: float  # that the leak really reached
    notices: list
    incidents: list
    hook_calls: list
    scrapes: list[Scrape]

    def said(self, kind):
        return [notice for notice in self.notices if notice["kind"] == kind]


def trial(*flags, meter="container", servers=0, room=500 * MIB, hook=False, **job):
    """`meter` is what the job must fit: a stand-in `container`, or the `job` of `--memory-limit`.

    With `servers`, that many exporters get the flags, and the job runs by itself, with no agent.
    """
    job = {"shape": "leak", "rate": 25 * MIB, "actors": 1, "restartable": True, "rooms": 3} | job
    threshold = _AT_REST + job["actors"] * _EACH_ACTOR + room
    limit, flags = int(threshold / 0.95), list(flags)
    with Sandbox() as sandbox, contextlib.ExitStack() as stack:
        if meter == "container":
            stack.enter_context(Container(sandbox, limit, interval=0.02))
        else:  # Ray kills at the limit itself, after an allowance for the exporter.
            stack.enter_context(Container(sandbox, int((limit + 70 * MIB) / 0.95), interval=0.02))
            flags.append(f"--memory-limit={limit}")
        if hook:
            (script := sandbox.dir / "hook").write_text('#!/bin/sh\ncat >> "$0.calls"\n')
            script.chmod(0o755)
            flags.append(f"--guard.hook={script}")
        flags.append(f"--incidents.directory={sandbox.dir}/incidents")
        job |= {"threshold": threshold, "limit": limit, "meter": meter}
        command = sys.executable, JOB, json.dumps(job | {"temp_dir": str(sandbox.dir / "ray")})
        exporters = [Exporter(sandbox, *flags) for _ in range(servers)]
        if not servers:
            command = *COMMAND, "run", *flags, "--report=report.json", "--", *command
        process = sandbox.start(*command)
        status = process.wait(420)
        if servers:
            notices = [
                notice for each in exporters for notice in each.report()["recent_notices"][::-1]
            ]
        else:
            notices = json.loads((sandbox.dir / "report.json").read_text())["notices"]
        return _outcome(sandbox.dir, status, process.output, notices, exporters)


def _outcome(folder, status, output, notices, exporters):
    result = json.loads(([None, *re.findall(r'(?m)^\{"room".*', output)][-1]) or "{}")
    log = (folder / "ray/session_latest/logs/raylet.out").read_text()
    calls = folder / "hook.calls"
    return Trial(
        status,
        output + "".join(each.process.output for each in exporters),
        len(re.findall(r"Killing (?:worker with task|\d+ worker)", log)),
        result.get("room", 0),
        result.get("lives", []),
        result.get("rate", 0.0),
        notices,
        [json.loads(path.read_text()) for path in sorted(folder.glob("incidents/*.json"))],
        [json.loads(line) for line in calls.read_text().splitlines()] if calls.exists() else [],
        [each.scrape() for each in exporters],
    )
