"""Caps, and how long each series lives."""

from dataclasses import replace

import pytest

from harness.made_up_node import GIB, RAYLET, Node
from ray_memory_exporter.attribution.groups import MAX_GROUPS
from ray_memory_exporter.model.readings import Details, EventReading, GpuReading

HOUR = 3600
MIB = 1 << 20


def pids(snapshot):
    return {int(process.labels.pid) for process in snapshot.processes}


def overflow(worker, count=1):
    return EventReading("token_overflow", count, "host", "s", worker)


def test_ten_thousand_short_actors_beside_three_thousand_keep_the_cap_and_the_sums():
    node = Node()
    for pid in range(1000, 4000):
        node.worker(pid, MIB + pid, "Steady")
    chosen = pids(node.snapshot())
    for wave in range(20):
        short = range(10_000 + 500 * wave, 10_500 + 500 * wave)
        events = [overflow(node.worker(pid, 9 * MIB, "Short")) for pid in short]
        snapshot = node.snapshot(after=180, events=events)
        assert pids(snapshot) == chosen and len(chosen) == 250
        assert snapshot.scopes[0].omitted_processes == 3250
        group = next(group for group in snapshot.groups if group.labels.group == "Short")
        assert (group.memory, group.token_overflows) == (500 * 9 * MIB, 500 * (wave + 1))
        for pid in short:
            del node.workers[node.processes.pop(pid).key]

    node.start(99, 1, GIB + 1, "tenant")
    assert pids(node.snapshot()) == chosen - {min(chosen)} | {99}


def test_large_processes_beyond_the_cap_do_not_take_turns():
    node = Node(max_processes=2)
    for pid in (20, 21):
        node.worker(pid, 5 * GIB + pid)
    node.snapshot()
    node.worker(22, 2 * GIB)
    assert pids(node.snapshot()) == {21, 22}
    assert [pids(node.snapshot()) for _ in range(3)] == [{20, 21}] * 3


def test_a_grower_or_a_far_larger_actor_takes_an_idle_ones_place_and_cycles_take_no_turns():
    node = Node(max_processes=2)
    for pid in (20, 21, 22):
        node.worker(pid, MIB + pid)
    assert pids(node.snapshot()) == {21, 22}
    node.worker(23, MIB, role="task")
    assert pids(node.snapshot(growing={node.processes[23].key})) == {22, 23}
    for pid in (20, 21):
        node.change(pid, anonymous=100 * MIB)
    assert pids(node.snapshot()) == {20, 21}
    node.change(20, anonymous=MIB)
    node.change(22, anonymous=100 * MIB)
    assert pids(node.snapshot()) == {20, 21}


def test_a_series_stays_when_its_process_shrinks_and_gpu_memory_earns_one():
    node = Node()
    node.start(20, 1, 2 * GIB)
    node.start(21, 1, MIB)
    node.start(22, 1, MIB)
    node.snapshot()
    node.change(20, anonymous=MIB)
    assert pids(node.snapshot(gpus=[GpuReading("0", "u", "", "", 9, 99, {21: 5})])) == {20, 21}


def test_a_peak_lasts_a_minute():
    node = Node()
    node.worker(20, 9 * GIB)
    node.snapshot()
    node.change(20, anonymous=GIB)
    node.snapshot(after=0, processes={})  # a sweep that failed
    assert [node.snapshot(after).processes[0].peak for after in (59, 2)] == [9 * GIB, GIB]


def test_an_empty_group_reads_0_for_twelve_hours_and_keeps_its_start():
    node = Node()
    node.worker(20, GIB)
    started = node.scrape().value("group_start_timestamp_seconds", group="Env")
    node.end(20)
    node.worker(21, GIB)
    assert node.scrape().value("group_start_timestamp_seconds", group="Env") == started
    node.end(21)
    assert node.scrape(after=11.9 * HOUR).value("group_memory_bytes", group="Env") == 0
    assert node.scrape(after=0.2 * HOUR).get("group_memory_bytes", group="Env") is None


def test_counters_stay_an_hour_after_their_scope_and_session():
    node = Node()
    assert node.scrape().value("events_total", event="token_overflow") == 0
    node.snapshot(events=[overflow(node.worker(20, GIB), 3)])
    node.end(20)
    node.raylets, node.scopes = [], []
    scrape = node.scrape(after=0.9 * HOUR)
    assert scrape.value("events_total") == scrape.value("group_token_overflows_total") == 3
    assert scrape.all("scope_info") and not scrape.all("group_memory_bytes")
    scrape = node.scrape(after=0.2 * HOUR)
    assert not scrape.all("events_total") + scrape.all("group_token_overflows_total")
    assert not scrape.all("scope_info")


def test_an_actor_does_not_inherit_the_overflows_of_the_task_worker_that_it_was():
    node = Node()
    task = node.worker(20, 2 * GIB, role="task")
    assert node.scrape(events=[overflow(task)]).value("process_token_overflows_total") == 1
    node.workers[node.processes[20].key] = task._replace(role="actor", actor_class="Env")
    scrape = node.scrape()
    assert scrape.value("process_token_overflows_total") == 0
    assert scrape.value("group_token_overflows_total", role="task") == 1


def test_groups_beyond_the_cap_share_one_and_a_large_one_always_gets_its_own():
    node = Node()
    for pid in range(1000, 1300):
        node.worker(pid, MIB, f"Class{pid}")
    node.snapshot()
    node.worker(20, 2 * GIB, "Leaker")
    scrape = node.scrape()
    assert len(scrape.all("group_memory_bytes")) <= MAX_GROUPS + 4
    assert scrape.value("group_memory_bytes", group="Leaker") == 2 * GIB
    omitted = scrape.value("omitted_groups") - 1  # the raylet, which holds nothing here
    assert scrape.value("group_memory_bytes", group="(overflow)") == omitted * MIB > 0
    assert scrape.sum("group_memory_bytes") == scrape.value("memory_used_bytes")

    for pid in range(1000, 1300):
        node.end(pid)
    node.worker(21, MIB, "Newcomer")
    assert node.scrape().value("group_memory_bytes", group="Newcomer") == MIB


def test_a_full_table_gives_back_the_places_that_were_granted_beyond_its_cap():
    node = Node()

    def replace_small_groups(first):
        for pid in range(first, first + 300):
            node.worker(pid, MIB, f"Class{pid}")
        count = len(node.snapshot().groups)
        for pid in range(first, first + 300):
            node.end(pid)
        return count

    full = replace_small_groups(1000)
    for pid in range(20, 25):
        node.worker(pid, 2 * GIB, f"Large{pid}")
    assert replace_small_groups(1000) == full + 5
    for pid in range(20, 25):
        node.end(pid)
    assert replace_small_groups(2000) <= full


def test_info_waits_for_the_actors_name_and_never_changes():
    node = Node()
    actor_id = node.worker(20, GIB).actor_id
    for names, published in (({}, []), ({actor_id: "alice"}, ["alice"]), (None, ["alice"])):
        node.raylets = [replace(node.raylets[0], actor_names=names)]
        assert [s.labels["actor_name"] for s in node.scrape().all("process_info")] == published


def test_a_clip_ratio_ends_with_its_process():
    node = Node()
    step = EventReading("clip_ratio", 0, "host", "s", node.worker(20, GIB), values={"prompt": 0.5})
    node.snapshot(events=[step])
    assert node.scrape(after=6 * HOUR).value("group_token_clip_ratio", sequence="prompt") == 0.5
    node.end(20)
    assert not node.scrape().all("group_token_clip_ratio")


@pytest.mark.parametrize("are_logs_known", [True, False])
def test_workers_keep_their_names_while_they_follow_their_raylet_out(are_logs_known):
    node = Node()
    for pid, role in ((20, "actor"), (21, "actor"), (22, "task")):
        node.worker(pid, GIB, role=role, details=Details("worker"))
    node.start(23, 20, GIB, "child")
    before = {who: size for who, size in node.snapshot().memory_by_process.items() if size}
    node.end(RAYLET)
    node.raylets, node.workers = [], node.workers if are_logs_known else {}
    for _ in range(3):
        assert node.snapshot(after=1).memory_by_process == before
    left = node.snapshot(after=600).memory_by_process
    assert {who.labels.role for who in left} == {"other"}
