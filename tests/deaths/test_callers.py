"""Whether a GPU's error that left its call was survived, as a node without the driver sees it."""

import pytest

from harness.made_up_node import GIB, Node
from ray_memory_exporter.model.gpu_readings import GpuProcess
from ray_memory_exporter.model.readings import Details, JobReading
from tests.gpu.test_attribution import FAILURE, card

OURS, THEIRS = "01000000", "02000000"
RAISER, OTHER = 20, 21


def outcome(role, other, others_job, ends, is_under_run=False):
    """Returns how many seconds after the error it was settled, and whether it was caught."""
    node = Node()
    for pid, its_role, job in (RAISER, role, OURS), (OTHER, other, others_job):
        if its_role:
            worker = node.worker(pid, GIB, role=its_role, details=Details("python", job=job))
            if its_role != "task":  # A task's job is only in its environment.
                node.workers[node.processes[pid].key] = worker._replace(job=job)
    failure = FAILURE._replace(pid=RAISER, method="step", holders={})
    for second in range(-1, 40):
        for pid in ends if second == 2 else ():
            node.end(pid)
        failures = [failure._replace(time=node.now + 1 + 1e9)] * (second == 0)
        raiser = GpuProcess(RAISER, RAISER in node.processes, {}, failures=failures)
        own = {each.key for each in node.processes.values()}
        more = {"job": JobReading("train.py", None, own, [], {"s"})} if is_under_run else {}
        snapshot = node.snapshot(1, gpus=[card({})], gpu_processes=[raiser], **more)
        for event in snapshot.new_events:
            if event.allocation.was_caught is not None:
                return second, event.allocation.was_caught
    return None


@pytest.mark.parametrize(
    ("role", "other", "others_job", "ends", "expected"),
    [
        ("task", "actor", OURS, [RAISER], (31, True)),  # Ray retried it on another node.
        ("task", "task", OURS, [RAISER], (31, True)),
        ("task", "driver", OURS, [RAISER], (31, True)),
        ("task", "actor", THEIRS, [RAISER], (31, False)),  # Nothing shows that the job went on.
        ("task", "actor", OURS, [RAISER, OTHER], (2, False)),  # The job has ended.
        ("actor", None, "", [RAISER], (2, False)),
        ("actor", "driver", THEIRS, [OTHER], (31, False)),
        ("actor", "actor", THEIRS, [RAISER], (2, False)),
        ("actor", "actor", OURS, [], (31, False)),  # The other rank may hang.
    ],
)
def test_the_jobs_other_processes_tell_whether_it_went_on(role, other, others_job, ends, expected):
    assert outcome(role, other, others_job, ends) == expected


def test_under_run_a_job_that_is_still_watched_has_gone_on_from_a_tasks_error():
    assert outcome("task", None, "", [RAISER], is_under_run=True) == (31, True)
