"""Headroom, and the warning that a phase will not fit. Sizes are GiB, under a threshold of 95."""

from dataclasses import replace

import pytest

from harness.phased_job import GIB, HOST, THRESHOLD, PhasedJob
from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.outlook import stored_warnings
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import memory_of
from ray_memory_exporter.history.store import HistoryStore
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import Group, GroupLabels

SAVE = "save_checkpoint"


def near(size):
    return pytest.approx(size, abs=0.01)


def trainer(size=40, **options):
    job = PhasedJob(**options)
    worker = job.start("WorkerDict", size, rank=0)
    job.wait(20)
    return job, worker


def saves_left_at_the_warning(job, worker, rises, pause=lambda: 60):
    """Saves until one would not fit. Returns how many ran under the warning, or None."""
    left = None
    for rise in rises:
        if job.warned and left is None:
            left = 0
        if job.sizes[worker] + rise > THRESHOLD:
            break
        left = None if left is None else left + 1
        job.call(worker, SAVE, rise, then=pause())
    return left


def test_with_no_phase_the_headroom_is_the_room():
    job, _ = trainer()
    assert job.headroom == 55 and not job.outlook.phases


def test_growing_saves_are_warned_of_in_the_words_that_a_user_needs():
    job, worker = trainer()
    assert saves_left_at_the_warning(job, worker, [40.5 + 2 * n for n in range(9)]) >= 3
    said = [notice for notice in job.said if notice.method]
    assert [notice.text for notice in said] == [
        "WorkerDict.save_checkpoint (rank 0) adds 46.5 GiB, and 2.00 GiB more each time."
        " The next call fits, with 6.50 GiB to spare. The fifth from now will not.",
        "WorkerDict.save_checkpoint (rank 0) adds 54.5 GiB, and 2.00 GiB more each time."
        " The next call will not fit: it is 1.50 GiB short.",
    ]
    assert {(each.kind, each.group, each.pid, each.method) for each in said} == {
        ("RayMemoryRunningOut", "WorkerDict", 100, SAVE)
    }
    assert job.changes == [SAVE]


def test_the_time_left_is_that_until_the_first_save_that_does_not_fit():
    job, worker = trainer()
    ends = []
    for n in range(8):
        job.call(worker, SAVE, 40.5 + 2 * n, then=60)
        ends.append(job.outlook.exhaustion.get(HOST))
    end = ends[4]
    assert end.earliest < job.now < end.latest
    assert end.at == pytest.approx(job.now, abs=10)


@pytest.mark.parametrize("seed", range(5))
def test_noisy_growth_at_uneven_intervals_is_warned_of_once(seed):
    job, worker = trainer(seed=seed, spacing=5)
    rises = (25 + n + job.random.gauss(0, 0.7) for n in range(40))
    assert saves_left_at_the_warning(job, worker, rises, lambda: job.random.uniform(20, 200)) >= 3
    assert job.changes == [SAVE]


@pytest.mark.parametrize("seed", range(5))
def test_noisy_saves_that_peak_at_85_percent_send_nothing(seed):
    job, worker = trainer(seed=seed, spacing=5)
    for _ in range(40):
        job.call(worker, SAVE, 43 + job.random.uniform(-2, 2), then=30)
    assert job.said == [] and job.changes == []


def test_rises_that_level_off_short_of_the_limit_send_nothing():
    job, worker = trainer()
    for n in range(12):
        job.call(worker, SAVE, 45 - 10 * 0.5**n, then=30)
    assert job.said == []


def test_a_warning_ends_when_the_rises_stop_growing():
    job, worker = trainer()
    for rise in (35, 37, 39, 41, 43, 45, 47, 47, 47, 47, 47):
        job.call(worker, SAVE, rise, then=60)
    assert job.changes == [SAVE, None]
    assert [notice.state for notice in job.said] == ["firing", "resolved"]


def test_slow_growth_of_a_frequent_call_shows_through_thousands_of_calls():
    job, worker = trainer(spacing=10)
    for n in range(1500):
        job.call(worker, "update_actor", 20 + n / 60, seconds=5)
    assert job.changes == ["update_actor"]
    assert job.warned.calls_left == pytest.approx(600, rel=0.1)


@pytest.mark.parametrize("saves", [1, 2, 6])
def test_a_step_in_the_floor_is_warned_of_before_the_next_save_and_until_it_is_undone(saves):
    job, worker = trainer()
    other = job.start("Buffer", 1)
    for _ in range(saves):
        job.call(worker, SAVE, 44, then=60)
    assert job.headroom == 10
    job.sizes[other] += 12
    job.wait(15)
    assert (job.warned.method, job.warned.calls_left, job.headroom) == (SAVE, 0, -2)
    job.sizes[other] -= 12
    job.wait(60)
    assert job.changes == [SAVE, None] and job.headroom == 10
    assert (
        job.said[-1].text
        == "WorkerDict.save_checkpoint (rank 0) is no longer expected to run out of room."
    )


def test_a_floor_that_wavers_about_the_line_is_one_warning():
    job, worker = trainer()
    job.call(worker, SAVE, 44, then=60)
    for n in range(20):
        job.sizes[worker] = 51 + 0.2 * (-1) ** n
        job.wait(60)
    assert job.changes == [SAVE]


def test_a_phase_seen_once_hours_ago_counts_after_a_restart_of_the_exporter(tmp_path):
    def restart():
        store = HistoryStore(str(tmp_path), "node", "1")
        store.load(0)
        store.follow(job.history.past)
        store.note(job.snapshot, [each._asdict() for each in job.outlook.warnings])
        store.save()
        store._close()
        store = HistoryStore(str(tmp_path), "node", "1")
        past, warnings = store.load(0)[:2]
        store._close()
        job.history = History(past)
        job.forecaster = Forecaster(job.history, ForecastSettings(), stored_warnings(warnings))

    job, worker = trainer(spacing=20)
    job.call(worker, SAVE, 44, seconds=60, then=5 * 3600)
    restart()
    job.sizes[worker] += 12
    job.wait(180)
    assert job.said[-1].lines == (
        "WorkerDict.save_checkpoint (rank 0) adds 44.0 GiB."
        " The next call will not fit: it is 1.00 GiB short.",
        "Memory on gpu-7 is at 52.0 GiB. The call was made once, 5.0 h ago.",
    )
    (before,) = job.outlook.warnings
    restart()
    job.wait(1)
    assert job.outlook.warnings == [before._replace(growth=job.outlook.warnings[0].growth)]
    assert job.changes == [SAVE]


@pytest.mark.parametrize(
    "method", ["__init__", "init_model", "actor_load_checkpoint", "buildModel"]
)
def test_what_sets_an_actor_up_is_no_phase(method):
    job, worker = trainer(1)
    job.call(worker, method, 80, kept=40, then=60)
    job.sizes[worker] += 30
    job.wait(120)
    assert job.headroom == 24 and job.changes == []


@pytest.mark.parametrize(
    ("role", "method", "changes"),
    [
        ("task", "tokenize", []),
        ("actor", "tokenize", []),
        ("actor", SAVE, [SAVE]),
        ("actor", "save_pretrained", ["save_pretrained"]),
    ],
)
def test_what_came_once_before_a_load_was_a_stage_unless_it_is_a_save(role, method, changes):
    job = PhasedJob()
    job.call([job.start("Early", 0, role=role) for _ in range(8)], method, 6, then=10)
    job.call(job.start("WorkerDict", 0), "__init__", 55, kept=55, seconds=30, then=100)
    assert job.changes == changes


@pytest.mark.parametrize(
    "rises",
    [
        (40, 18, 19, 16, 13, 35, 14, 14, 6, 16, 13, 18, 40),
        (24, 27, 33, 27, 33, 6, 19, 33),
        (15, 13, 9, 6, 21, 16, 8, 21, 34),
    ],
)
def test_batches_of_very_different_lengths_are_no_trend(rises):
    job, worker = trainer()
    for rise in rises:
        job.call(worker, "update_actor", rise, then=10)
    assert job.changes == []


def test_every_sixth_call_of_a_method_grows_and_the_others_are_small():
    job, worker = trainer(spacing=5)
    for n in range(48):
        job.call(worker, "train", 30 + 2.5 * (n // 6) if n % 6 == 5 else 8, then=10)
    assert job.changes == ["train"] and job.warned.calls_left == 3


def test_a_first_call_will_not_take_again_what_it_kept():
    job, worker = trainer()
    job.call(worker, "update_actor", 45, kept=30)
    for _ in range(20):
        job.wait(2)
        assert job.headroom == 10
    assert job.changes == []


def test_a_phase_that_runs_is_counted_once_and_others_do_not_add_to_it():
    job, worker = trainer()
    for _ in range(3):
        job.call(worker, "update_actor", 30, seconds=100, then=4)
        job.begin(worker, SAVE, 44, seconds=300)
        for _ in range(100):
            job.wait(2)
            assert job.headroom == 11
        job.wait(60)
    assert job.changes == []


def test_what_a_call_that_never_ends_holds_is_floor():
    job, worker = trainer()
    job.begin(job.start("TaskRunner", 1), "run", 8, seconds=1e9)
    job.wait(20)
    job.call(worker, SAVE, 40, then=60)
    assert job.headroom == 6


def test_ranks_that_rise_together_count_together():
    job = PhasedJob()
    ranks = [job.start("WorkerDict", 5, rank) for rank in range(8)]
    for n in range(5):
        job.call(ranks, "update_actor", 5 + n / 4, then=30)
    assert job.headroom == near(95 - 40 - 8 * 6.25)
    assert job.said[0].text.startswith("WorkerDict.update_actor (8 ranks) adds ")


def test_ranks_that_take_turns_do_not_add_up():
    job = PhasedJob()
    ranks = [job.start("WorkerDict", 10, rank) for rank in range(4)]
    for rank in 3 * ranks:
        job.call(rank, SAVE, 30, then=4)
    assert job.headroom == 25


def test_phases_that_overlap_add_up():
    job, worker = trainer(30)
    engine = job.start("Engine", 10)
    for _ in range(4):
        job.begin(engine, "generate", 20, seconds=40)
        job.wait(10)
        job.call(worker, "update_actor", 25, then=60)
    assert job.headroom == 10


def test_a_trainer_and_an_engine_that_take_turns_send_nothing():
    job, worker = trainer(20)
    engine = job.start("Engine", 55)
    job.wait(100)
    for _ in range(6):
        job.call(engine, "sleep", 0, kept=-50)
        job.call(worker, "update_actor", 55, seconds=100, then=4)
        job.call(engine, "wake_up", 50, kept=50)
        job.call(engine, "generate", 5, seconds=100, then=4)
    assert job.changes == [] and job.headroom == 15


def test_the_phase_of_a_class_or_a_job_that_has_ended_does_not_count():
    job, worker = trainer()
    driver = job.start("train.py", 0, role="driver")
    job.call(worker, SAVE, 44, then=10)
    del job.sizes[worker]
    job.wait(4)
    assert job.headroom == 95
    restarted = job.start("WorkerDict", 40)
    job.wait(20)
    assert job.headroom == 11
    del job.sizes[restarted], job.sizes[driver]
    job.start("WorkerDict", 60, job="02")
    job.wait(60)
    assert job.headroom == 35 and job.changes == []


def test_tasks_count_across_their_workers_until_they_stop_coming():
    job, _ = trainer()
    for n in range(6):
        worker = job.start("worker", 0, role="task")
        job.call(worker, "evaluate", 36 + 2 * n, then=4)
        del job.sizes[worker]
        job.wait(20)
    assert job.said[0].text.startswith("evaluate adds ") and job.headroom == 7
    job.wait(200)
    assert job.changes == ["evaluate", None] and job.headroom == 55


def test_a_leak_is_not_told_again_as_the_small_step_that_it_will_stop():
    job, worker = trainer(spacing=10)
    while job.sizes[worker] < 90:
        job.call(worker, "step", 3, seconds=10, then=10)
        job.sizes[worker] += 0.2
    assert job.outlook.warnings and job.changes == []


def test_a_slow_leak_is_warned_of_before_the_rare_save_that_it_will_stop():
    job, worker = trainer(spacing=20)
    leaker = job.start("Env", 1)
    while job.sizes[leaker] + 40 + 40 < THRESHOLD:
        job.call(worker, SAVE, 40, seconds=60)
        for _ in range(60):
            job.sizes[leaker] += 0.05
            job.wait(50)
    assert job.changes == [SAVE] and job.warned.spare < 0
    assert job.outlook.exhaustion[HOST].at - job.now < 3600


def test_the_headroom_is_from_today_s_level_even_while_a_leak_is_warned_of():
    job, worker = trainer(spacing=20)
    leaker = job.start("Env", 1)
    for seconds in (4 * 3600, 600):
        job.call(worker, SAVE, 20, seconds=60)
        for _ in range(seconds // 50):
            job.sizes[leaker] += 0.08
            job.wait(50)
    assert any(each.subject.holder == leaker for each in job.outlook.warnings)
    assert job.headroom == pytest.approx(THRESHOLD - sum(job.sizes.values()) - 20, abs=0.3)


def test_a_frequent_phase_has_no_more_to_spare_than_the_room_while_another_process_leaks():
    job, worker = trainer(spacing=15)
    leaker = job.start("Env", 1)
    for _ in range(12):
        job.sizes[leaker] += 3
        job.call(worker, "step", 0.5, seconds=1)
    assert job.outlook.phases[HOST][0].spare / GIB <= THRESHOLD - sum(job.sizes.values())


def test_saves_that_grew_by_chance_are_no_longer_warned_of_once_they_fall_back():
    job, worker = trainer(spacing=5)
    for rise in (8, 18, 28):
        job.call(worker, SAVE, rise, then=30)
    assert job.warned.growth
    for rise in (12, 14):
        job.call(worker, SAVE, rise, then=30)
    assert job.changes == [SAVE, None]


def test_the_record_of_calls_is_bounded_and_keeps_their_sums():
    job, worker = trainer(spacing=1)
    for n in range(300):
        job.call(worker, "step", 9 if n == 17 else 1, kept=1 / 64, seconds=0.5)
    calls = job.history.ledgers[HOST].calls.records[worker, "step"]
    assert len(calls) == 32 and calls[0].is_first and calls[0].calls == 1
    assert sum(call.calls for call in calls) == 300
    assert sum(call.kept for call in calls) == 300 * GIB // 64
    assert max(call.rise for call in calls) == 9 * GIB
    for n in range(800):
        job.begin(worker, f"method_{n}", 0, seconds=0.1)
    job.wait(40)
    records = job.history.ledgers[HOST].calls.records
    assert len(records) == 500 and (worker, "step") in records


@pytest.mark.parametrize(("others", "scope"), [(10, "host"), (115, "machine")])
def test_a_phase_counts_in_the_scope_around_its_own_and_is_told_where_it_fails(others, scope):
    class Nested(PhasedJob):
        def _snapshot(self):
            plain = super()._snapshot()
            (inner,) = plain.scopes
            used = inner.used + others * GIB
            outer = replace(
                inner, name="machine", used=used, limit=210 * GIB, kill_threshold=200 * GIB
            )
            labels = GroupLabels("machine", "", "other", "host")
            shown = Group(labels, inner.used, 0, 0, {}, None, {})
            return replace(plain, scopes=[inner, outer], groups=[*plain.groups, shown])

    job = Nested()
    worker = job.start("WorkerDict", 20)
    job.call(worker, SAVE, 44, then=60)
    job.sizes[worker] = 55
    job.wait(60)
    assert job.outlook.headroom[memory_of("machine")] == (200 - others - 99) * GIB
    assert [each.subject.resource for each in job.outlook.warnings] == [memory_of(scope)]
