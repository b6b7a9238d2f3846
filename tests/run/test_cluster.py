"""`run` on a real cluster of two nodes, neither of which has the package."""

import json
import re
import shlex
import shutil
import signal
import site
import textwrap
import venv
from pathlib import Path

import pytest

from harness.clean_up import matching
from harness.cluster import MINIMAL, NEWEST, OLDER_DEFAULT
from harness.run import Run
from harness.sandbox import ROOT, wait_for
from harness.two_nodes import DASHBOARD, GCS, TwoNodes
from ray_memory_exporter.run.elsewhere import BARE_SUBMISSION

pytestmark = pytest.mark.ray

JOB = ROOT / "harness" / "two_node_job.py"
SUBMIT = "ray", "job", "submit", f"--address={DASHBOARD}"
FAR_LIMIT = 1200 << 20


def job(seconds, *actors):
    return "python", JOB, seconds, *actors


def by_host(run):
    return {node["hostname"]: node for node in run.report["nodes"]}


def groups(run):
    return {each["group"] for each in run.report["groups"]}


def assert_nothing_is_left(nodes):
    wait_for(lambda: not nodes.leftovers(), "the end of our processes and files", 60, 0.5)


def result(output):
    return re.search(r"(?m)^RESULT .*", output)[0]


# It has its own py_modules, PYTHONPATH, sitecustomize and setup hook, and so has an actor.
OWN_ENVIRONMENT = """
import json, os, socket, sys, time, ray
ray.init(runtime_env={"py_modules": ["lib/from_init"], "worker_process_setup_hook": "hook.set_up"})

def facts():
    import importlib.util
    found = [n for n in ("from_init", "on_path", "from_actor") if importlib.util.find_spec(n)]
    time.sleep(3)
    return found, os.environ.get("HOOKED"), getattr(sys, "customized", 0), socket.gethostname()

@ray.remote(num_cpus=0, resources={"far": 1})
class Own:
    def facts(self):
        return facts(), hasattr(sys, "_ray_memory_agent")

from ray._private.runtime_env.py_modules import upload_py_modules_if_needed as upload
try:
    own = upload({"py_modules": ["lib/from_actor"]}, include_gitignore=False, scratch_dir="/tmp")
except TypeError:
    own = upload({"py_modules": ["lib/from_actor"]}, scratch_dir="/tmp")
actor = Own.options(runtime_env=own).remote()
task = ray.remote(num_cpus=0, resources={"far": 1})(facts)
(of_actor, has_agent), of_task = ray.get([actor.facts.remote(), task.remote()])
print("AGENT", has_agent)
print("RESULT", json.dumps([of_actor, of_task]))
"""


def project(folder):
    files = {
        "train.py": OWN_ENVIRONMENT,
        "hook.py": "import os\ndef set_up(): os.environ['HOOKED'] = 'yes'",
        "sitecustomize.py": "import sys; sys.customized = 1",
        "lib/from_init/__init__.py": "",
        "lib/from_actor/__init__.py": "# Ray names a package by its content.",
        "more/on_path.py": "",
    }
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return folder


def test_a_submitted_job_is_watched_on_both_nodes_and_leaves_nothing():
    with TwoNodes() as nodes:
        (hook := nodes.laptop.dir / "hook").write_text("http://127.0.0.1:9/secret-path\n")
        command = *SUBMIT, "--submission-id=mine", "--", *job(4, "Steady@head", "Other@far")
        run = Run(nodes.laptop, command, f"--slack.webhook-file={hook}")
        assert run.wait() == 0, run.process.output
        assert result(run.process.output) == "RESULT 2480"
        hosts = by_host(run)
        assert hosts.keys() == {"head", "far"}, run.process.output
        assert all(each["peak_bytes"] and each["state"] == "watched" for each in hosts.values())
        assert {"Steady", "Other"} <= groups(run) and "memory-exporter" not in groups(run)
        assert (run.report["program"], run.report["caveats"]) == (JOB.name, [])
        assert_nothing_is_left(nodes)

        code = f"""
            import base64, zlib, pickle, json
            from ray.job_submission import JobSubmissionClient as Client
            (plan,) = Client("{DASHBOARD}").get_job_info("mine").runtime_env["env_vars"].values()
            plan = json.loads(zlib.decompress(base64.b64decode(plan)))
            print(plan, base64.b64decode(plan[3]))
            print(Client("{DASHBOARD}").get_job_logs("mine"))
        """
        seen = nodes.laptop.run("python", "-c", textwrap.dedent(code))
        assert "secret-path" not in seen and str(hook) not in seen
        assert f"ray-memory-exporter: {JOB.name} finished" in seen
        assert run.process.output.count(f"{JOB.name} finished") == 1


@pytest.mark.extended
@pytest.mark.parametrize("version", [NEWEST, pytest.param(OLDER_DEFAULT, marks=pytest.mark.slow)])
def test_a_script_submits_a_job_with_its_own_environment(version):
    with TwoNodes(version) as nodes:
        folder = project(nodes.laptop.dir / "project")
        environment = json.dumps({"env_vars": {"PYTHONPATH": "more"}})
        (script := nodes.laptop.dir / "train.sh").write_text(
            f"export RAY_ADDRESS={DASHBOARD}\n"
            f"ray job submit --working-dir {folder} --runtime-env-json '{environment}'"
            " python train.py"
        )
        plain = nodes.laptop.run("bash", script)
        run = Run(nodes.laptop, ("bash", script))
        assert run.wait() == 0, run.process.output
        assert result(run.process.output) == result(plain)
        assert json.loads(result(plain)[7:]) == [
            [["on_path", "from_actor"], "yes", 1, "far"],
            [["from_init", "on_path"], "yes", 1, "far"],
        ]
        assert "AGENT False" in plain and "AGENT True" in run.process.output
        assert {"Own", "worker"} <= groups(run), run.process.output
        assert by_host(run).keys() == {"head", "far"}


@pytest.mark.extended
@pytest.mark.parametrize("version", [MINIMAL, pytest.param(NEWEST, marks=pytest.mark.slow)])
def test_a_driver_that_joins_is_watched_on_a_node_that_comes_later(version):
    with TwoNodes(version, dashboard=False, far_joins=False) as nodes:
        run = Run(nodes.head, job(5, "Steady@head", "Other@far"), env={"RAY_ADDRESS": GCS})
        run.wait_for("Steady has pid")
        nodes.start_far()
        assert run.wait() == 0, run.process.output
        assert len(by_host(run)) == 2 and by_host(run)["far"]["peak_bytes"], run.process.output
        assert run.group("Steady")["processes"] == run.group("Other")["processes"] == 1
        assert run.report["caveats"] == [] and "memory-exporter" not in groups(run)
        shutil.rmtree(nodes.head.dir / ".local")  # where `run` keeps its reports
        assert_nothing_is_left(nodes)


@pytest.mark.slow
def test_two_jobs_see_their_own_and_a_lost_watcher_fails_only_the_gate():
    with TwoNodes() as nodes:
        first = Run(nodes.laptop, (*SUBMIT, *job(20, "Steady@far")), "--max-growth=1GiB/s")
        first.wait_for("Steady has pid")
        found = lambda: [  # noqa: E731
            int(each.parent.name)
            for each in nodes.far.path("/proc").glob("[0-9]*/cmdline")
            if b"node-watcher" in each.read_bytes()
        ]
        (watcher,) = wait_for(found, "the far node's watcher")
        second = Run(nodes.laptop, (*SUBMIT, *job(5, "Other@far")))
        assert second.wait() == 0, second.process.output
        nodes.far.kill(watcher)
        assert first.wait() == 4, first.process.output
        assert "RESULT" in first.process.output
        assert groups(first) & {"Steady", "Other"} == {"Steady"}
        assert groups(second) & {"Steady", "Other"} == {"Other"}
        far = by_host(first)["far"]
        assert (far["state"], far["note"]) == ("unwatched", "its watcher was killed by signal 9")
        assert_nothing_is_left(nodes)


@pytest.mark.slow
def test_a_driver_without_our_path_runs_all_the_same_and_is_reported():
    with TwoNodes() as nodes:
        folder = project(nodes.laptop.dir / "project")
        command = *SUBMIT, f"--working-dir={folder}", "--", "env", "PYTHONPATH=.", "python"
        run = Run(nodes.laptop, (*command, "train.py"))
        assert run.wait() == 0 and result(run.process.output), run.process.output
        assert run.report["workers_unseen"] and "another PYTHONPATH" in run.report["caveats"][0]


@pytest.mark.slow
def test_the_verdict_when_the_drivers_own_node_dies():
    with TwoNodes() as nodes:
        run = Run(
            nodes.laptop, (*SUBMIT, '--entrypoint-resources={"far":1}', *job(90, "Other@head"))
        )
        run.wait_for("Other has pid")
        wait_for(lambda: "Other" in groups(run), "the nodes' figures", 90, 0.5)
        nodes.kill_far()
        run.wait()
        assert by_host(run)["far"]["state"] == "dead", run.process.output
        assert "Node far died" in run.report["verdict"] and run.report["exit_status"] == 1


@pytest.mark.slow
def test_a_stopped_job_passes_no_gate_and_a_second_reader_gets_its_report_too():
    with TwoNodes() as nodes:
        command = *SUBMIT, "--submission-id=mine", *job(90, "Other@far")
        run = Run(nodes.laptop, command, "--max-growth=1GiB/s")
        run.wait_for("Other has pid")
        reader = Run(nodes.laptop, ("ray", "job", "logs", "-f", f"--address={DASHBOARD}", "mine"))
        reader.wait_for("Other has pid")
        nodes.laptop.run("ray", "job", "stop", f"--address={DASHBOARD}", "mine")
        assert (run.wait(), reader.wait()) == (4, 0), run.process.output
        assert "--max-growth cannot judge a job that has not succeeded." in run.said
        for report in run.report, reader.report:
            assert (report["exit_status"], report["verdict"]) == (-signal.SIGTERM, None)
            assert len(report["nodes"]) == 2 and report["caveats"] == []
        assert_nothing_is_left(nodes)


@pytest.mark.slow
def test_a_script_that_replaces_our_path_is_watched_if_its_python_has_the_package():
    with TwoNodes() as nodes:
        python = python_with_our_pth_file(nodes.head.dir / "venv")
        work = shlex.join(map(str, job(3, "Other@far")[1:]))
        submit = f"{python} {shutil.which('ray', path=nodes.head.env['PATH'])} job submit"
        for machine, command in (
            (nodes.laptop, f"{submit} --address={DASHBOARD} -- python {work}"),
            (nodes.head, f"RAY_ADDRESS={GCS} {python} {work}"),
        ):
            run = Run(machine, ("sh", "-c", f"export PYTHONPATH=/mine; {command}; true"))
            assert run.wait() == 0 and "Other" in groups(run), run.process.output
            assert (run.report["workers_unseen"], run.report["caveats"]) == (False, [])

        script = f"export PYTHONPATH=/mine RAY_MEMORY_EXPORTER_BOOT=; {' '.join(SUBMIT)} -- sleep 2"
        run = Run(nodes.laptop, ("sh", "-c", f"{script}; true"), "--max-growth=1GiB/s")
        assert run.wait() == 4 and run.report["request"] is None, run.process.output
        assert run.report["caveats"] == [BARE_SUBMISSION]


def python_with_our_pth_file(folder):
    """This environment, with the file that the wheel has beside the package."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    shutil.copy(ROOT / "exporter" / "ray_memory_exporter.pth", packages)
    (packages / "rest.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    return folder / "bin" / "python"


def processes_of_ours(nodes):
    return [each for each in nodes.leftovers() if each.endswith("/comm")]


@pytest.mark.slow
def test_our_processes_end_without_the_submitter_and_the_drivers_raylet():
    with TwoNodes() as nodes:
        run = Run(nodes.laptop, (*SUBMIT, *job(600, "Other@far")))
        run.wait_for("Other has pid")
        nodes.laptop.kill(-1, signal.SIGKILL)
        (raylet,) = matching(nodes.head, "-x", "raylet")
        nodes.head.kill(raylet)
        wait_for(lambda: not processes_of_ours(nodes), "the end of our processes", 100, 1)
        assert all("/logs/" in each for each in nodes.leftovers())


@pytest.mark.slow
def test_a_dead_head_gets_a_verdict_and_nothing_is_left_on_the_other_node():
    with TwoNodes() as nodes:
        run = Run(nodes.laptop, (*SUBMIT, *job(90, "Other@head", "Steady@far")))
        run.wait_for("Steady has pid")
        wait_for(lambda: "Other" in groups(run), "the head's figures", 90, 0.5)
        nodes.head.kill(-1)
        run.wait()
        print(*run.said, sep="\n")
        assert run.report["verdict"].startswith("Node head stopped answering"), run.process.output
        assert run.said[-1].startswith("Incident: ") and by_host(run)["head"]["peak_bytes"]
        on_far = lambda: [e for e in nodes.leftovers() if f"/{nodes.far.init_pid}/" in e]  # noqa: E731
        wait_for(lambda: not on_far(), "the end of our processes and files", 70, 1)


ISOLATED = """
import sys, ray
class Isolated: pass
options = {"num_cpus": 0, "resources": {"far": 1}, "runtime_env": {"py_executable": "python -E"}}
if sys.argv[1] == "actor":
    actor = ray.remote(**options)(Isolated).remote()
    print("RESULT", ray.get(actor.__ray_ready__.remote()))
else:
    print("RESULT", ray.get(ray.remote(**options)(lambda: 1).remote()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [NEWEST, OLDER_DEFAULT])
def test_a_node_whose_workers_load_nothing_of_ours_is_named(version):
    with TwoNodes(version) as nodes:
        (script := nodes.head.dir / "isolated.py").write_text(ISOLATED)
        submitted = [Run(nodes.laptop, (*SUBMIT, "python", script, e)) for e in ("actor", "task")]
        joined = Run(nodes.head, ("python", script, "task"), env={"RAY_ADDRESS": GCS})
        for run in *submitted, joined:
            assert run.wait() == 0 and result(run.process.output), run.process.output
            states = sorted((each["state"], each["note"][:24]) for each in run.report["nodes"])
            assert states == [("unwatched", "its workers did not load"), ("watched", "")]
            assert by_host(run)["far"]["state"] == "unwatched"


@pytest.mark.slow
def test_nothing_is_lost_without_the_submitter():
    with TwoNodes() as nodes:
        run = Run(
            nodes.laptop, (*SUBMIT, "--no-wait", *job(8, "Steady@far")), "--max-growth=1GiB/s"
        )
        assert run.wait() == 4 and run.report["exit_status"] is None, run.process.output
        assert any("goes on" in line for line in run.said)
        assert any(f"logs --follow --address {DASHBOARD} raysubmit_" in line for line in run.said)
        wait_for(lambda: run.report["exit_status"] == 0, "the last report", 90, 0.5)
        assert by_host(run).keys() == {"head", "far"} and "Steady" in groups(run)
        assert_nothing_is_left(nodes)

        run = Run(nodes.laptop, (*SUBMIT, "--submission-id=left", *job(5, "Other@far")))
        run.wait_for("Other has pid")
        nodes.laptop.kill(-1, signal.SIGKILL)
        logs = "ray", "job", "logs", f"--address={DASHBOARD}", "left"
        wait_for(lambda: "Nobody has fetched" in nodes.laptop.run(*logs), "the hint", 90, 5)
        wait_for(lambda: all("/logs/" in each for each in nodes.leftovers()), "the end", 30)
        again = Run(nodes.laptop, logs)
        assert again.wait() == 0, again.process.output
        assert by_host(again).keys() == {"head", "far"} and "Other" in groups(again)
        assert 5 < again.report["ended"] - again.report["started"] < 60


@pytest.mark.slow
@pytest.mark.parametrize("version", [NEWEST, OLDER_DEFAULT])
def test_a_leak_on_the_far_node_is_named_with_its_line(version):
    with TwoNodes(version, far_limit=FAR_LIMIT) as nodes:
        command = *SUBMIT, "--submission-id=leaks", *job(110, "Steady@head", "Leaker@far")
        run = Run(nodes.laptop, command, "--max-growth=30MiB/min")
        assert run.wait(240) == 3, run.process.output
        print(run.process.output)
        line = 1 + [text.endswith("# the leak") for text in JOB.read_text().split("\n")].index(True)
        logs = nodes.laptop.run("ray", "job", "logs", f"--address={DASHBOARD}", "leaks")
        for said in "\n".join(run.said), logs:
            assert re.search("far.*Leaker|Leaker.*far", said) and f"{JOB.name}:{line}" in said
        assert by_host(run).keys() == {"head", "far"}
        assert_nothing_is_left(nodes)


@pytest.mark.slow
@pytest.mark.parametrize("version", [NEWEST, OLDER_DEFAULT])
def test_the_verdict_on_a_kill_on_the_far_node_and_then_on_its_death(version):
    with TwoNodes(version, far_limit=FAR_LIMIT) as nodes:
        run = Run(nodes.laptop, (*SUBMIT, *job(60, "Steady@head", "FastLeaker@far")))
        assert run.wait() == 1, run.process.output
        print(*run.said, sep="\n")
        incident = json.loads(Path(run.report["incident"]).read_text())
        assert (incident["event"], incident["culprit"]["group"]) == ("ray_oom_kill", "FastLeaker")
        assert "far" in run.report["verdict"] and run.said[-1].startswith("Incident: ")
        notices = [line for line in run.said if not line.startswith(" ")]  # Details may recur.
        assert len(set(notices)) == len(notices)

        run = Run(nodes.laptop, (*SUBMIT, *job(120, "Steady@head", "Other@far")))
        run.wait_for("Other has pid")
        wait_for(lambda: "Other" in groups(run), "the far node's figures", 90, 0.5)
        nodes.kill_far()
        assert run.wait() == 1, run.process.output
        print(*run.said, sep="\n")
        far = by_host(run)["far"]
        assert far["state"] == "dead" and far["peak_bytes"]
        assert re.search(r"[Nn]ode.*far|far.*died", run.report["verdict"])


@pytest.mark.slow
def test_a_full_disk_on_a_node_that_no_watcher_reached_is_not_laid_on_the_head():
    with TwoNodes() as nodes:
        # The far node's folder is a tmpfs of its own. Shrunk to what it holds, it is full.
        shrink = 'mount -o remount,size=$(df -k --output=used "$0" | tail -1 | tr -d " ")k "$0"'
        nodes.far.run("sh", "-c", shrink, nodes.ray_folder)
        run = Run(nodes.laptop, (*SUBMIT, *job(20, "Steady@head", "Other@far")))
        assert run.wait() == 1, run.process.output
        assert "disk on head" not in run.process.output
        assert "as a log on head shows" in run.report["verdict"], run.process.output
