"""Which exporter `status` asks. It runs in a sandbox, since its default is a fixed port."""

import json
import re
import sys

import pytest

from harness.exporter import COMMAND, Exporter
from harness.sandbox import wait_for
from harness.stand_in_nodes import StandInNodes
from harness.status_reports import NOW, ReportedNode, climbing, steady
from ray_memory_exporter.cli import main
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.views.status_client import URL_VARIABLE, parse_exporter_address

LEAKING = [("Trainer", steady(40)), ("Env", climbing(25, 30))]


@pytest.fixture
def nodes():
    with StandInNodes() as nodes:
        yield nodes


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("gpu-7", "gpu-7:20265"),
        (" GPU-7:9000\r", "gpu-7:9000"),
        (":9000", "127.0.0.1:9000"),
        ("::1", "[::1]:20265"),
        ("[::1]:9000", "[::1]:9000"),
        ("http://gpu-7:20265/metrics", "gpu-7:20265"),
        ("HTTPS://me:secret@proxy/nodes/7/status.json", "https://proxy:443/nodes/7"),
    ],
)
def test_addresses_as_people_type_them(typed, meant):
    assert str(parse_exporter_address(typed)) == meant


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *(
            (each, "write HOST")
            for each in ("", "20265", "a,b", "a b", "gpu[1-4]", "http://", "a..b")
        ),
        *((each, "port") for each in ("a:0", "a:99999", "me:secret@a:x", "http://me:secret@a:x")),
        ("ray://head:10001", "http://"),
    ],
)
def test_a_bad_address_names_the_cause_and_no_password(typed, cause):
    with pytest.raises(UserError, match=cause) as error:
        parse_exporter_address(typed)
    assert "secret" not in str(error.value)


def test_it_shows_the_growth_time_left_and_warning_of_the_exporter_at_an_address(nodes, capsys):
    node = ReportedNode(LEAKING, gpu=climbing(60, 1))
    address, report = nodes.add_reported(node).address, node.report()
    assert main(["status", address]) == 0
    shown, [warning] = capsys.readouterr().out, report["warnings"]
    assert f"RayProcessMemoryLeak: {warning['text']}\n" in shown
    assert f"; grows 512 MiB a minute; {warning['exhaustion']['time_left']} left (" in shown
    assert "(60%); grows 17.1 MiB a minute" in shown
    assert ["+512 MiB" in row for row in shown.splitlines() if " actor  " in row] == [False, True]
    assert main(["status", "--json", address]) == 0
    assert json.loads(capsys.readouterr().out) == report


def test_it_shows_the_latest_capture_and_act_of_the_guard(nodes, capsys):
    node = ReportedNode(LEAKING)
    node.notices.publish(Notice(NOW - 90, "guard_relief", "Gave back 1 MiB."))
    node.notices.publish(Notice(NOW - 60, "capture", "It keeps objects.", ("env.py:7",)))
    node.notices.publish(Notice(NOW - 30, "guard_hook", "Ran ./checkpoint.sh."))
    assert main(["status", nodes.add_reported(node).address]) == 0
    shown = capsys.readouterr().out
    assert "60 s ago: It keeps objects.\n  env.py:7\n" in shown
    assert "30 s ago: Ran ./checkpoint.sh." in shown
    assert "2 min ago: Gave back 1 MiB." in shown


def test_an_address_that_gives_no_report_gets_one_line(nodes, capsys):
    too_old = ReportedNode(LEAKING, seconds=15).report()
    del too_old["warnings"]
    for arguments, cause in (
        ([nodes.refusing()], "nothing listens there"),
        ([nodes.add(too_old).address], "older than 0.2"),
        ([nodes.add({"status": "ok"}).address], "not ray-memory-exporter"),
        ([nodes.add("", status=401).address], "wants a password"),
        ([nodes.add("", status=503).address], "HTTP 503"),
        ([nodes.refusing(), "--no-collector.gpu"], "flags on what to read"),
    ):
        assert main(["status", *arguments]) == 1
        said = capsys.readouterr()
        assert cause in said.err and said.err.count("\n") == 1 and not said.out


def test_by_default_it_asks_this_machines_exporter_unless_told_what_to_read(sandbox):
    def heading(*flags, **env):
        return sandbox.run(*COMMAND, "status", *flags, env=env).splitlines()[0]

    assert "read once" in heading()
    Exporter(sandbox, port=20265)
    assert heading().endswith("from the exporter at 127.0.0.1:20265")
    assert "read once" in heading("--no-collector.gpu")
    assert heading(**{URL_VARIABLE: "http://localhost:20265"}).endswith("at localhost:20265")


def test_another_program_on_the_default_port_is_mentioned_and_passed_over(sandbox):
    sandbox.start(sys.executable, "-m", "http.server", "--bind=127.0.0.1", "20265")
    wait_for(lambda: sandbox.listening(20265), "the other program")
    notice, heading, *_ = sandbox.run(*COMMAND, "status").splitlines()
    assert "not ray-memory-exporter" in notice and "read once" in heading


def test_status_and_top_find_a_job_under_run_where_no_exporter_listens(sandbox):
    job = "sh", "-c", f"echo at ${URL_VARIABLE}; exec sleep 600"
    run = sandbox.start(*COMMAND, "run", "--", *job)
    address = wait_for(lambda: re.search(r"(?m)^at http://([\d.:]+)/?$", run.output), "the job")[1]
    assert sandbox.run(*COMMAND, "status").splitlines()[0].endswith(f"exporter at {address}")
    assert address in sandbox.run(*COMMAND, "top")
    Exporter(sandbox, port=20265)
    assert sandbox.run(*COMMAND, "status").splitlines()[0].endswith("at 127.0.0.1:20265")
