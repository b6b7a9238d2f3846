"""What must hold for any tree of processes, through any history of starts, exits and growth."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from harness.made_up_node import GIB, RAYLET, Node
from ray_memory_exporter.model.readings import GpuReading

pids = st.integers(11, 30)
sizes = st.integers(0, 3 * GIB)
kinds = st.sampled_from(["actor", "actor", "task", "driver", "system", "child", "child"])
steps = st.lists(
    st.one_of(
        st.tuples(st.just("start"), pids, kinds, st.integers(1, 30), sizes, st.booleans()),
        st.tuples(st.just("end"), pids),
        st.tuples(st.just("resize"), pids, sizes),
        st.tuples(st.just("sweep")),
    ),
    max_size=40,
)


def play(node, steps, forks):
    for step, *given_values in [*steps, ("sweep",)]:
        pid = given_values[0] if given_values else None
        if step == "sweep":
            yield
        elif step == "start" and pid not in node.processes:
            _, kind, parent, size, forked = given_values
            fields = {"forked": forks and forked, "image": size % 3, "faulted": size // 7}
            if kind == "child":
                node.start(pid, parent, size, f"program{size % 3}", **fields)
            else:
                parent = parent if kind == "driver" else RAYLET
                node.worker(pid, size, f"Class{size % 2}", kind, parent, **fields)
        elif step == "end" and pid in node.processes:
            node.end(pid)
        elif step == "resize" and pid in node.processes:
            node.change(pid, anonymous=given_values[1])


@settings(max_examples=300)
@given(steps, st.integers(0, 5))
def test_each_process_lands_in_exactly_one_series(steps, cap):
    node = Node(cap)
    for _ in play(node, steps, forks=False):
        held = {pid: 1 << pid for pid in node.processes}  # One bit each shows where it went.
        device = GpuReading("0", "u", "", "", sum(held.values()) + 1, 1 << 40, held)
        snapshot = node.snapshot(gpus=[device])
        rays = [group for group in snapshot.groups if group.labels.role != "unattributed"]
        assert sum(g.memory or 0 for g in rays) == sum(p.anonymous for p in node.processes.values())
        assert sum(size for g in rays for size in g.gpu_memory.values()) == sum(held.values())
        assert sum(size for g in snapshot.groups for size in g.gpu_memory.values()) == device.used
        seen = 0
        for process in snapshot.processes:
            (bits,) = process.gpu_memory.values()
            assert not seen & bits and bits & 1 << int(process.labels.pid)
            seen |= bits
        assert len(snapshot.processes) <= cap if cap else seen == sum(held.values())


@settings(max_examples=300)
@given(steps, st.integers(0, 90 * GIB))
def test_nothing_is_negative_and_the_parts_add_up(steps, used):
    node = Node()
    node.scopes = [replace(node.scopes[0], used=used)]
    for _ in play(node, steps, forks=True):
        snapshot = node.snapshot()
        by_group = {group.labels: group.memory for group in snapshot.groups}
        attributed = sum(size for labels, size in by_group.items() if labels.role != "unattributed")
        assert min(by_group.values()) >= 0
        assert sum(by_group.values()) == max(used, attributed)
        anonymous = [process.anonymous for process in node.processes.values()]
        assert max(anonymous) <= attributed <= sum(anonymous)
        for process in snapshot.processes:
            assert 0 <= (process.children_memory or 0) <= process.memory <= process.peak
            assert process.memory <= by_group[process.labels[:4]]
