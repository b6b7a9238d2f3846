from harness.clock import FakeClock
from harness.exporter import MIB
from harness.fixture_tree import FixtureTree, write


def test_a_slow_leaker_gets_a_series_although_larger_idle_actors_fill_the_cap(tmp_path):
    clock = FakeClock()
    tree = FixtureTree(tmp_path, clock, max_processes=2)
    logs = tree.raylet() / "tmp/ray/session_100/logs"
    for pid in (201, 202, 203):
        tree.process(pid, "ray::Env", size=(50 if pid == 203 else 200) * MIB, parent=100)
        write(logs / f"python-core-worker-{pid}_{pid}.log", f"Creating actor: {pid:032x}\n")
        write(logs / f"worker-{pid}-01000000-{pid}.out", ":actor_name:Env\n")

    def pids():
        return {sample.labels["pid"] for sample in tree.scrape().all("process_memory_bytes")}

    assert pids() == {"201", "202"}
    for seconds in range(15, 121, 15):
        clock.advance(15)
        tree.process(203, "ray::Env", size=50 * MIB + seconds * MIB // 4, parent=100)
        chosen = pids()
    assert "203" in chosen and len(chosen) == 2
