import re

import pytest

from harness.exporter import COMMAND
from harness.stand_in_nodes import StandInNodes
from harness.status_reports import NOW, ReportedNode, climbing, steady
from harness.tmux import Tmux
from ray_memory_exporter.cli import main
from ray_memory_exporter.commands import top as top_command
from ray_memory_exporter.views.status_client import URL_VARIABLE, parse_exporter_address
from ray_memory_exporter.views.top.keyboard import key_names
from ray_memory_exporter.views.top.poller import NodePoller
from ray_memory_exporter.views.top.summary import summarize

HOSTILE = "[blink]\x1b[2J:fire:\u202e漢字" * 4 + "End"


@pytest.fixture
def nodes():
    with StandInNodes() as nodes:
        yield nodes


def add(nodes, hostname, actors, **options):
    return nodes.add_reported(ReportedNode(actors, **options), hostname=hostname)


def test_a_pipe_gets_one_list_worst_first_and_waits_for_no_hung_node(nodes, capsys, monkeypatch):
    monkeypatch.setattr(top_command, "_STRAGGLER_SECONDS", 4)  # for a busy test machine
    healthy = ReportedNode([("Env", steady(9))])
    kill = {"time": NOW - 49, "event": "ray_oom_kill", "verdict": "Env leaked.", "file": ""}
    servers = [
        nodes.add_reported(healthy, hostname="fine"),
        add(nodes, "fuller", [("Env", steady(50))]),
        add(nodes, "starting", [("Env", climbing(25, 10))], seconds=120),
        add(nodes, "leaking", [("Env", climbing(65, 30))]),
        add(nodes, "gpu", [("Engine", climbing(25, 30))], gpu=climbing(80, 30)),
        nodes.add(healthy.report([kill]) | {"hostname": "killed"}),
    ]
    hung = nodes.hung()
    garbled = nodes.add(healthy.report() | {"scopes": [1]}).address
    assert main(["top", hung, garbled, *(each.address for each in servers)]) == 0
    tally, _, *rows = capsys.readouterr().out.splitlines()
    assert tally == "8 nodes: 1 critical, 2 warning, 2 down, 3 ok"
    order = "killed", "gpu", "leaking", hung, garbled, "fuller", "starting", "fine"
    assert tuple(row.split()[1] for row in rows) == order
    assert "Killed by Ray for memory 49 s ago. Env leaked." in rows[0]
    assert re.search(r"GPU \d\d min +\+512 MiB  Engine +100 +▁", rows[1])
    # The GPU will be full sooner than the host's memory.
    assert re.search(r"GPU 0 on x grows 512 MiB a minute\. It will be full", rows[1])
    assert rows[3].endswith("no answer yet")  # Its own time limit has not passed.
    assert "left" not in rows[5]  # It grows, but no warning stands.


def test_a_run_that_no_longer_listens_has_ended(nodes):
    node = nodes.add_reported(ReportedNode([], seconds=0), job={"program": "train.py"})
    poller = NodePoller(parse_exporter_address(node.address))
    poller._ask()
    poller.address = parse_exporter_address(nodes.refusing())
    poller._ask()
    assert "the job has ended" in poller.summary.note


def test_with_no_answer_it_fails_and_a_bad_url_gets_one_line(nodes, capsys, monkeypatch):
    monkeypatch.setenv(URL_VARIABLE, address := nodes.refusing())
    assert main(["top"]) == 1
    assert f"{address}: nothing listens there" in capsys.readouterr().out
    assert main(["top", address, "ftp://node"]) == 1
    said = capsys.readouterr()
    assert "'ftp://node'" in said.err and said.err.count("\n") == 1 and not said.out


@pytest.mark.parametrize("columns", [80, 200])
def test_in_a_terminal_it_is_live_leads_to_the_actors_and_keeps_names_as_text(nodes, columns):
    actors = [("Trainer", steady(40)), (HOSTILE, climbing(25, 30))]
    leaking = add(nodes, "leaking", actors, text=HOSTILE)
    fine = add(nodes, "fine", [("Calm", steady(9))])
    with Tmux(*COMMAND, "top", fine.address, nodes.hung(), leaking.address, columns=columns) as top:
        _, heads, worst, down, last, *_ = top.until("1 warning, 1 down, 1 ok").splitlines()
        assert {"MEM", "GPU", "SPILL", "LEFT", "GROWER"} <= set(heads.split())
        assert re.match(r"WARN +leaking .* \[blink\].*\.\..*End[ 01]+▁[▂-▇]+█", worst)
        assert down.startswith("DOWN") and last.startswith("ok")
        top.press("Enter")
        assert r"[blink]\x1b[2J:fire:\u202e漢字" in top.until("Trainer")
        top.press("Escape")
        top.until("Enter actors")
        top.press("Down", "j", "Enter")
        top.until("Calm")
        fine.answer("", status=503)
        assert "Calm" not in top.until("HTTP 503")
        top.press("q")
        assert " icanon" in top.until("icanon") and "ended with 0" in top.screen()


def test_the_keys_of_windows_and_of_terminals_mean_the_same():
    names = ["up", "down", "page down", "open", "back"]
    assert key_names("\xe0H\xe0P\xe0Q\r\b") == key_names("\x1b[A\x1bOB\x1b[6~x\n\x1b") == names


def test_an_exporter_of_0_2_gets_the_same_line_although_it_sends_no_state():
    report = ReportedNode([("Env", climbing(65, 30))]).report(brief=True)
    old = {key: value for key, value in report.items() if key not in ("state", "banner")}
    assert summarize(old) == summarize(report) and summarize(old).state == "warning"
