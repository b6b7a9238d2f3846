"""The rules that pass the exporter's warnings on. The forecast has tests of its own."""

import re

import pytest

from ray_memory_exporter.forecast.outlook import Phase
from ray_memory_exporter.model.snapshot import Identity, ProcessLabels
from ray_memory_exporter.notices.phases import phase_name, phase_text
from tests.rules.nodes import HOSTILE, SESSION, Node, play, process_labels, process_name

PROCESS, GROUP, RUNNING_OUT = "RayProcessMemoryLeak", "RayGroupMemoryLeak", "RayMemoryRunningOut"
HINT = "raymem_warning_hint_info"
HOUR = 60  # minutes


def leaking(name, first=10, last=40, ends=260, minutes=60, step=15, group="Env", **figures):
    node = Node(name, minutes, step).forecast().memory(50)
    return node.warning(
        PROCESS, process_labels(group, 2), node.between(first, last), ends, **figures
    )


def spans(result, name):
    return [(episode.first, episode.last) for episode in result.of(name)]


@pytest.mark.parametrize("step", [15, 60])
def test_the_alert_follows_the_warning_and_nothing_else(step):
    flaky = leaking("flaky", step=step)
    flaky.absent[3::7] = True
    two = leaking("two", step=step)
    two.warning(PROCESS, process_labels("Env", 3), two.between(10, 20), 260)
    nodes = [
        leaking("steady", step=step),
        leaking("restarted", step=step).away(20, 23),
        leaking("missed-just-after-its-end", step=step).away(42, 44),
        leaking("overdue", step=step, ends=20),
        leaking("scaled-down", step=step).away(30),
        flaky,
        two,
    ]
    result = play("leaks", nodes, every=step)
    for name in ("steady", "restarted", "missed-just-after-its-end", "overdue"):
        assert spans(result, name) == [(10, 40)]
    assert spans(result, "flaky") == [pytest.approx((10, 40), abs=1)]
    assert spans(result, "scaled-down") == [pytest.approx((10, 34), abs=1)]
    assert spans(result, "two") == [(10, 40), (10, 20)]


def test_the_messages_give_the_exporters_figures():
    own = process_labels(HOSTILE, 2)
    named = leaking("named", group=HOSTILE).process(HOSTILE, 2, 12).info("gpu-7")
    named.add(HINT, 1, alertname=PROCESS, hint="Its name is <!channel>.", **own)
    named.warning(PROCESS, process_labels("Other", 3), named.between(0, 5), 260, gib=1)

    spread = Node("spread", 120).forecast()
    workers = {**SESSION, "role": "actor", "group": "Worker"}
    spread.warning(GROUP, workers, 1, ends=4 * 24 * HOUR + 120, gib=45)
    spread.add("raymem_group_processes", 4 + spread.t // 5, **workers)
    kernel = Node("kernel", 60).forecast()
    kernel.warning(GROUP, {"scope": "host", "role": "unattributed", "group": "unattributed"}, 1, 0)

    surge = Node("surge", 60).forecast().process("Env", 2, 60).process("Trainer", 1, 25).job()
    surge.warning(RUNNING_OUT, {"scope": "host"}, 1, ends=22, per_hour=330)
    surge.add(
        HINT, 1, alertname=RUNNING_OUT, scope="host", hint=f"{process_name('Env', 2)} grew most."
    )

    nodes = [named, leaking("unscraped").away(19, 21), spread, kernel, surge]
    result = play(
        "leaks", nodes, [(PROCESS, 20), (GROUP, 20), (GROUP, 120), (RUNNING_OUT, 20)], 300
    )
    assert result.says("named", PROCESS, 20) == (
        f"{HOSTILE} (pid 2, actor 3f2a0000) on gpu-7 holds 12GiB and grows 12GiB an hour. "
        "Killing starts in about 4h 0m. Its name is <!channel>."
    )
    assert result.says("named", PROCESS, 20, "dashboard_url").endswith(
        "&var-group=A%22b%5Cc%7Bd%7D%60e%60%25s&var-pid=2"
    )
    assert result.says("unscraped", PROCESS, 20) == (
        "Env (pid 2, actor 3f2a0000) on unscraped holds 12GiB and grows 12GiB an hour. "
        "Killing starts in about 4h 0m."
    )
    assert result.says("spread", GROUP, 120) == (
        "Worker on spread holds 45GiB and grows 12GiB an hour. Killing starts in about "
        "4d 0h. It has 12 more processes than an hour ago: are they ever released?"
    )
    assert result.says("kernel", GROUP, 20) == (
        "unattributed on kernel holds 12GiB and grows 12GiB an hour. "
        "Killing starts in under a minute."
    )
    assert result.says("surge", RUNNING_OUT, 20) == (
        "Memory on surge climbs 5.5GiB a minute. Killing starts in about 2m 0s. "
        "Env (pid 2, actor 3f2a0000) grew most. "
        "The largest process is Env (pid 2, actor 3f2a0000) with 60GiB."
    )


def test_the_message_of_a_phase_has_the_exporters_own_words():
    def warned(name, growth, spare, calls_left, group="WorkerDict"):
        labels = ProcessLabels("host", "s", "actor", group, "n", "2", "")
        figures = [int(mebibytes * 2**20) for mebibytes in (2355, growth, spare)]
        phase = Phase(Identity((2, 0), labels), "save", "0", 1, *figures, calls_left, 9, 0, 60)
        node = Node(name, 30).forecast().memory(50).info("gpu-7")
        stands, own = node.between(10, 25), {"alertname": RUNNING_OUT, "scope": "host"}
        node.warning(RUNNING_OUT, {"scope": "host"}, stands, ends=22)
        for figure in ("rise_bytes", "growth_bytes", "spare_bytes", "calls_left"):
            if (value := getattr(phase, figure.removesuffix("_bytes"))) is not None:
                node.add(
                    f"raymem_warning_phase_{figure}", value * stands, phase=phase_name(phase), **own
                )
        return node, phase

    cases = [
        warned("growing", 100, 190, 2),
        warned("far", 10, 390, 40, HOSTILE),
        warned("step", 0, -300, 0),
        warned("close", 0, 100, None),
        warned("unscraped", 100, 190, 2),
    ]
    cases[-1][0].away(19, 21)
    result = play("leaks", [node for node, _ in cases], [(RUNNING_OUT, 20)])
    assert result.says("growing", RUNNING_OUT, 20) == (
        "WorkerDict.save (rank 0) on gpu-7 adds 2.3GiB, and 100MiB more each time."
        " The next call fits, with 190MiB to spare. The third from now will not."
    )
    for node, phase in cases:
        assert spans(result, node.name) == [(10, 25)]
        said = result.says(node.name, RUNNING_OUT, 20).replace(" on gpu-7", "")
        assert said == re.sub(r"(\.0)? MiB", "MiB", phase_text(phase)).replace("0 GiB", "GiB")
