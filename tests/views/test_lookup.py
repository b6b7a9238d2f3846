"""Each form in which someone types or pastes a worker, for the page's filter and for `why`."""

import pytest

from harness.watched_node import WatchedNode, actor_id
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.why import target

PREFIX, ID = "(RolloutWorker pid=370, ip=10.0.0.1)", actor_id(370)


@pytest.fixture(scope="module")
def node():
    node = WatchedNode(max_processes=1)
    node.actor(1, "Large", 5 << 30)
    node.actor(370, "RolloutWorker", name="Rollout-7", rank="3")
    node.actor(3700, "RolloutWorker", name="Rollout-70", rank="31")
    node.actor(500, "Trainer")
    node.actor(501, "TrainerHelper")
    node.actor(600, "MapWorker(MapBatches(Embed))")
    node.actor(601, "ServeReplica:app:Model")
    node.worker(700, 1, role="task")
    return node.watch()


def shown(node, text):
    return [row["pid"] for row in node.found(text, sort="name", ascending="")["processes"]]


@pytest.mark.parametrize(
    ("text", "pids"),
    [
        *(
            (f"{escape}[36m{PREFIX}{escape}[0m Trainer stopped at step 500", [370])
            for escape in ("\x1b", "", "^[", r"\x1b", r"\033", r"\u001b", "ESC", "←")
        ),
        (f"\x1b[2m\x1b[1;36m{PREFIX.upper()}\x1b[0m\r\n", [370]),
        (f"2030-01-01 12:00:00 [rank3]: {PREFIX} (EngineCore pid=9) x [repeated 3x]", [370]),
        ("(Worker[rank=3] pid=370)", [370]),
        ("(my_task pid=700) Trainer", [700]),
        (f"ray::RolloutWorker.sample() (pid=370, ip=10.0.0.1, actor_id={ID}, repr=<x>)", [370]),
        (f"RolloutWorker (pid 370, actor {ID[:8]}) grows 5 MiB a minute", [370]),
        ("RolloutWorker “Rollout-7” (pid\xa0370)", [370]),
        ("Worker IP address: 10.0.0.1 Worker port: 10012 Worker PID: 370 Worker exit", [370]),
        ('"pid": 370,', [370]),
        ("370\t1.25\tray::RolloutWorker.sample", [370]),
        (f"/tmp/ray/logs/worker-{'ab' * 28}-01000000-370.err", [370]),
        (f"python-core-worker-{'ab' * 28}_370.log", [370]),
        *((each, [370]) for each in (ID, ID.upper(), ID[:8], f"{ID[:5]}...", f"actor {ID[:8]}")),
        (f"Actor(RolloutWorker, {ID})", [370]),
        (f"task ID: ffffffffffffffff{ID}", [370]),
        ("rank 3", [370]),
        ("Rolloutworker rank=31", [3700]),
        *((f"ray::{each}", [500]) for each in ("Trainer", "trainer.save", "Trainer.__init__()")),
        ("\x1b[36mray::Trainer.save()\x1b[39m", [500]),
        ("Trainer.save", [500]),
        ("my.module.Trainer", [500]),
        ("ray::MapWorker(MapBatches(Embed)).submit", [600]),
        ("ray::ServeReplica:app:Model.handle_request", [601]),
        ("ray::IDLE", [700]),
        (" ROLLOUTWORKER ", [370, 3700]),
    ],
)
def test_the_page_and_why_find_the_same(node, text, pids):
    assert shown(node, text) == pids
    assert sorted(each.key[0] for each in target.meant_by(text, node.moment.snapshot)) == pids


@pytest.mark.parametrize(
    ("text", "pids", "whole"),
    [
        ("370", [370, 3700], [370]),
        ("pid 37", [370, 3700], []),
        ("rollout-7", [370, 3700], [370]),
        ("trainer", [500, 501], [500]),
        ("ray::RolloutWor", [370, 3700], []),
    ],
)
def test_the_page_also_takes_a_part_and_why_does_not(node, text, pids, whole):
    assert shown(node, text) == pids
    assert [each.key[0] for each in target.meant_by(text, node.moment.snapshot)] == whole


@pytest.mark.parametrize(
    "text", ["(RolloutWorker pid=37)", "(Trainer pid=370, ip=10.0.0.2)", "f" * 32, "(" * 9 + "x"]
)
def test_one_that_has_ended_or_runs_elsewhere_is_not_taken_for_another(node, text):
    assert shown(node, text) == target.meant_by(text, node.moment.snapshot) == []


def test_why_asks_which_where_several_groups_fit(node):
    with pytest.raises(UserError, match=r"fits several groups.*500 \(Trainer\)"):
        target.meant_by("actor", node.moment.snapshot)
