"""`why` on plain Python processes, recorded and live. benchmarks/why scores it on Ray actors."""

import json
import signal
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from harness.agent_jobs import PYTHON, STARTED, job
from harness.clock import FakeClock
from harness.exporter import COMMAND, MIB
from harness.guarded_node import identity
from harness.sandbox import Sandbox, wait_for
from ray_memory_exporter.commands import why
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.views.status_client import URL_VARIABLE
from ray_memory_exporter.why import wording
from ray_memory_exporter.why.agent_client import agent_environment
from ray_memory_exporter.why.diagnosis import diagnose
from ray_memory_exporter.why.recorder import CaptureRecorder
from tests.why import recorded
from tests.why.recorded import LEAKY

WARNING = {"resource": "memory", "group": "Env", "exhaustion": {"seconds_left": 840}}


def start(sandbox, step, env=STARTED):
    process = sandbox.start(PYTHON, LEAKY, step, env=env)
    wait_for(lambda: "ready" in process.output, "the job to start")
    return process


def line_of(found, step):
    lines = found["source"].split("\n")
    return next(number for number, line in enumerate(lines, 1) if f"# {step}" in line)


def diagnosed():
    found = {}
    for name in recorded.CASES:
        recording, found["source"] = recorded.load(name)
        finding = diagnose(recording, 7, "leaky.py")
        found[name] = finding.to_json() | {"remedy": wording.remedy(finding)}
    return found


def asked():
    """All are asked at once."""
    with Sandbox() as sandbox:
        jobs, askers = {}, {}
        for name, (step, env, _) in recorded.CASES.items():
            jobs[name] = start(sandbox, step, env)
        for name, (_, _, collect) in recorded.CASES.items():
            flags = f"--seconds={recorded.SECONDS}", "--collect" if collect else "--no-collect"
            askers[name] = sandbox.start(*COMMAND, "why", jobs[name].pid, "--json", *flags)
        for asker in askers.values():
            assert asker.wait(180) == 0, asker.output
        assert [job.poll() for job in jobs.values()] == [None] * len(jobs)
        found = {name: json.loads(asker.output) for name, asker in askers.items()}
    return found | {"source": LEAKY.read_text()}


@pytest.fixture(scope="module", params=[diagnosed, pytest.param(asked, marks=pytest.mark.slow)])
def found(request):
    """The answer for each case, from its recording or from the live command."""
    return request.param()


@pytest.mark.parametrize("kind", ["retained", "garbage", "allocator", "native", "children"])
def test_each_kind_is_told(found, kind):
    assert found[kind]["kind"] == kind
    assert found[kind]["grew_bytes"] > 3 * MIB


def test_freed_room_that_temporaries_keep_filling_is_told_without_a_trim(found):
    assert found["untrimmed"]["kind"] == "allocator"


def test_a_healthy_process_is_not_accused_and_a_longer_look_is_offered(found):
    healthy = found["healthy"]
    assert (healthy["kind"], healthy["sites"], healthy["holders"]) == ("none", [], [])
    assert "--seconds 300" in healthy["remedy"]


def test_neither_a_temporary_nor_a_full_cache_is_named_beside_the_leak(found):
    (site,), (holder,) = found["retained"]["sites"], found["retained"]["holders"]
    assert (Path(site["file"]).name, site["line"]) == (LEAKY.name, line_of(found, "retained"))
    assert site["function"] == "retained"
    assert (holder["path"], holder["type"]) == ("__main__.CACHE", "dict")


def test_the_holder_grew_by_as_much_as_the_process():
    finding = diagnose(recorded.load("retained")[0], 7, "leaky.py")
    assert finding.holders[0].grew_bytes == pytest.approx(finding.grew_bytes, rel=0.05)


def test_for_an_object_made_elsewhere_the_site_is_the_line_that_keeps_it(found):
    (site,) = found["received"]["sites"]
    assert (site["line"], site["action"]) == (line_of(found, "received"), "kept")


def test_cycles_have_a_site_and_are_left_alone_if_asked(found):
    assert found["garbage"]["sites"][0]["line"] == line_of(found, "garbage")
    assert found["garbage"]["collected_bytes"] > found["garbage"]["grew_bytes"] / 2
    assert found["uncollected"]["kind"] == "garbage"
    assert found["uncollected"]["collected_bytes"] is None


def test_the_child_that_grows_is_named(found):
    (child,) = found["children"]["children"]
    assert child["program"] == "leaky.py"
    assert found["children"]["remedy"].endswith(f"why {child['pid']}")


def test_without_the_agent_it_tells_what_it_can_and_how_to_get_the_rest(found):
    blind = found["no-agent"]
    assert (blind["kind"], blind["has_agent"], blind["sites"]) == ("unknown", False, [])
    assert blind["notes"] == ["The agent is not loaded.", "It is private memory."]
    assert "ray-memory-exporter run --" in blind["remedy"]


@pytest.mark.parametrize(
    ("env", "advice"),
    [(agent_environment({}), "agent.start()"), ({"PYTHONPATH": "/its/own"}, ":${PYTHONPATH}")],
)
def test_run_is_not_advised_to_someone_who_used_it(tmp_path, env, advice):
    with job(tmp_path, "print('ready'); input()", env | {URL_VARIABLE: "http://x"}) as process:
        key = Procfs().processes()[process.pid].key
        finding = diagnose(CaptureRecorder(key, 0.1, "/proc", print).record(), process.pid, "job")
    remedy = wording.remedy(replace(finding, kind="unknown"))
    assert advice in remedy
    assert "run --" not in remedy


def test_a_long_capture_never_leaves_the_agent_waiting_and_is_not_in_step_with_a_cycle(tmp_path):
    with job(tmp_path, "print('ready'); input()") as process:
        key = Procfs().processes()[process.pid].key
        inside = CaptureRecorder(key, 3600, "/proc", bool, clock=FakeClock()).record().inside
    assert max(late - early for (early, _), (late, _) in pairwise(inside.measures)) == 5
    gaps = {late - early for (early, _), (late, _) in pairwise(inside.walks)}
    assert len(gaps) > len(inside.walks) / 2


def test_a_process_that_ends_midway_is_reported(sandbox):
    job = start(sandbox, "healthy")
    asker = sandbox.start(*COMMAND, "why", job.pid, "--seconds=600")
    threads = sandbox.path(f"/proc/{asker.pid}/task")
    has_begun = lambda: len(list(sandbox.path(f"/proc/{job.pid}/task").iterdir())) > 2  # noqa: E731
    wait_for(lambda: has_begun() and len(list(threads.iterdir())) > 1, "the look to begin")
    job.kill()
    assert asker.wait() == 0
    assert "The process ended while it was watched." in asker.output


@pytest.mark.extended
def test_a_job_computes_the_same_under_a_look_and_when_its_asker_is_killed(sandbox):
    code = """if True:
        import _tracemalloc, hashlib, os, random
        def work():
            dice = random.Random(1)
            table = {dice.random(): [dice.random()] * 5 for _ in range(20_000)}
            return hashlib.sha256(repr(sorted(table.items())).encode()).hexdigest()
        results = {work()}
        print('ready')
        for wanted in True, False:
            while _tracemalloc.is_tracing() != wanted:
                results.add(work())
            results.add(work())
            print('traced' if wanted else f'{len(results)} result')
    """
    job = sandbox.start(sys.executable, "-c", code, env=STARTED)
    wait_for(lambda: job.output, "the job to start")
    asker = sandbox.start(*COMMAND, "why", job.pid, "--seconds=4")
    wait_for(lambda: "traced" in job.output or asker.poll() is not None, "tracing", 120, 0.02)
    if asker.poll() is None:
        asker.kill(signal.SIGKILL)
    assert (job.wait(), job.output) == (0, "ready\ntraced\n1 result\n")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["99999"], 1, "no process on this node has the pid 99999"),
        (["Env"], 1, "no process on this node is in the group 'Env'. No Ray job is running here."),
        ([], 1, "no Ray job is running on this node; give the pid of a process"),
        (["--seconds=0"], 2, "must be from 2 to 3600 seconds, not '0'"),
        (["--seconds=nan"], 2, "must be seconds, or a time"),
    ],
)
def test_bad_input_gets_one_line(sandbox, arguments, status, cause):
    asker = sandbox.start(*COMMAND, "why", *arguments)
    assert asker.wait() == status
    (line,) = asker.output.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("warned_pid", "row", "is_its_own"),
    [
        (7, {}, True),
        (None, {}, True),
        (8, {}, False),
        (None, {"growth_bytes_per_second": 0}, False),
        (None, {"scope": "job"}, False),
        (7, {"ray_session": "another"}, False),
    ],
)
def test_the_time_left_is_that_of_a_warning_about_this_process(
    monkeypatch, warned_pid, row, is_its_own
):
    process = identity(7, "Env")
    row = process.labels._asdict() | {"pid": 7, "growth_bytes_per_second": 1} | row
    warning = WARNING | {"scope": process.labels.scope, "pid": warned_pid}
    monkeypatch.setattr(why, "_reports", lambda: [{"processes": [row], "warnings": [warning]}])
    assert why._time_left(process) == (WARNING["exhaustion"] if is_its_own else None)
