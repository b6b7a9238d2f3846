from dataclasses import replace

import pytest

from harness.made_up_node import GIB, RAYLET, Node
from ray_memory_exporter.model.readings import Details, ScopeReading, Worker


@pytest.fixture
def node():
    return Node()


def sizes(snapshot):
    return {int(process.labels.pid): process.memory / GIB for process in snapshot.processes}


def test_busy_forks_first_seen_late_do_not_multiply_their_parent(node):
    node.worker(20, 4 * GIB, image=7)
    for pid in range(21, 29):
        node.start(pid, 20, 4 * GIB, forked=True, image=7, faulted=500 * GIB)
    assert sizes(node.snapshot()) == {20: 4}


@pytest.mark.parametrize("seen_before", [True, False])
def test_pages_that_a_parent_frees_live_on_once_in_its_forks(node, seen_before):
    node.worker(20, 4 * GIB, image=7, peak_anonymous=4 * GIB)
    for pid in (21, 22, 23):
        node.start(pid, 20, 4 * GIB, forked=True, image=7)
    if seen_before:
        node.snapshot()
    node.change(20, anonymous=GIB)
    assert sizes(node.snapshot()) == {20: 4}


def test_a_forks_growth_counts_while_its_parent_grows_too(node):
    node.worker(20, GIB)
    node.start(21, 20, GIB, forked=True)
    node.snapshot()
    node.change(20, anonymous=5 * GIB)
    node.change(21, anonymous=3 * GIB)
    assert sizes(node.snapshot()) == {20: 7}


def test_a_daemonized_fork_is_traced_to_its_actor_by_its_address_space(node):
    node.worker(20, 4 * GIB, image=7)
    node.start(22, 1, 6 * GIB, forked=True, image=7, faulted=2 * GIB)
    assert sizes(node.snapshot()) == {20: 6}


def test_a_shared_mapping_is_charged_once(node):
    for pid in (20, 21):
        node.worker(pid, 0, shared=3 * GIB)
        node.segments[node.processes[pid].key] = {("00:01", 5, 0): 2 * GIB}
    assert sizes(node.snapshot()) == {20: 2, 21: 0}


def test_an_orphan_stays_with_its_actor_and_then_with_its_job(node):
    node.worker(20, GIB)
    node.start(21, 20, 0)
    node.start(22, 21, 2 * GIB, "engine")
    node.snapshot()
    node.end(21)
    assert sizes(node.snapshot()) == {20: 3}
    node.end(20)
    for _ in range(2):
        (orphan,) = node.snapshot().processes
        assert orphan.labels == ("host", "s", "other", "engine", "n", "22", "")


def test_a_helper_that_outlives_one_of_rays_programs_is_still_rays(node):
    node.start(20, 1, GIB, details=Details("dashboard.py", "dashboard", "s"))
    node.start(21, 20, 2 * GIB, "python")
    node.snapshot()
    node.end(20)
    for _ in range(2):
        (helper,) = node.snapshot().processes
        assert (helper.labels.role, helper.labels.group) == ("system", "dashboard")


def test_an_unseen_orphan_is_not_blamed_on_a_driver_that_adopts_it(node):
    node.worker(5, GIB, role="driver")
    node.start(22, 5, 2 * GIB, details=Details("engine", raylet_pid=RAYLET, job="02000000"))
    scrape = node.scrape()
    assert scrape.value("process_memory_bytes", role="driver") == GIB
    assert scrape.all("process_info", pid=22, ray_session="s", ray_job="02000000")


def test_a_job_s_driver_does_not_roll_up_into_the_actor_that_started_it(node):
    node.worker(20, GIB, "JobSupervisor")
    node.worker(21, 2 * GIB, role="driver", parent=20)
    node.start(22, 21, 3 * GIB)
    assert sizes(node.snapshot()) == {20: 1, 21: 5}


def test_a_reused_pid_inherits_no_peak_and_no_children(node):
    node.worker(20, 9 * GIB)
    node.start(21, 20, 2 * GIB, "engine")
    node.snapshot()
    node.end(20)
    node.worker(20, GIB)
    node.change(21, parent=20)  # as read just before its parent ended
    assert node.scrape(after=1).value("process_memory_peak_bytes", pid=20) == GIB


def test_the_title_names_an_actor_only_without_logs_and_then_for_good(node):
    key = node.start(20, RAYLET, GIB, details=Details("worker", title_class="Env")).key
    assert not node.snapshot().processes
    node.raylets = [replace(node.raylets[0], logs_readable=False)]
    node.snapshot()
    node.details[key] = Details("worker", title_class="Renamed")
    assert [process.labels[2:4] for process in node.snapshot().processes] == [("actor", "Env")]


def test_nested_scopes_are_one_group_each_in_the_scope_around_them(node):
    node.scopes += [
        ScopeReading("slurm:1", 30 * GIB, 0, 40 * GIB, "/job"),
        ScopeReading("cgroup:/job/step", 10 * GIB, 0, 20 * GIB, "/job/step"),
    ]
    for pid, cgroup in enumerate(("/jobless", "/job/other", "/job/step/task"), 20):
        node.start(pid, 1, 2 * GIB, cgroup=cgroup)
    scrape = node.scrape()
    for pid, scope in enumerate(node.scopes, 20):
        assert scrape.all("process_memory_bytes", pid=pid, scope=scope.name)
        assert scrape.sum("group_memory_bytes", scope=scope.name) == scope.used
    assert scrape.value("group_memory_bytes", group="slurm:1", scope="host") == 30 * GIB
    assert scrape.one("group_memory_bytes", group="cgroup:/job/step").labels["scope"] == "slurm:1"


def test_children_from_before_a_driver_connected_move_with_it(node):
    node.worker(20, GIB, "JobSupervisor")
    script = node.start(21, 20, 2 * GIB)
    node.start(22, 21, 3 * GIB)
    assert sizes(node.snapshot()) == {20: 6}
    node.workers[script.key] = Worker("driver", "driver", 21, node.raylets[0].key)
    assert sizes(node.snapshot()) == {20: 1, 21: 5}


def test_an_actor_known_by_its_title_gets_its_id_when_its_logs_turn_up(node):
    key = node.start(20, RAYLET, GIB, details=Details("worker", title_class="Env")).key
    node.raylets = [replace(node.raylets[0], logs_readable=False)]
    node.snapshot()
    node.workers[key] = Worker("w", "actor", 20, node.raylets[0].key, "Env", "abc")
    assert [process.labels.actor_id for process in node.snapshot().processes] == ["abc"]
