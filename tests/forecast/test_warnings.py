import math

import pytest

from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.replay import Replay
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.model.snapshot import Event
from tests.forecast.made_up_job import GIB, HOUR, MEMORY, MIB, MINUTE, Job, ramp, sawtooth

PROCESS, GROUP, TOTAL = "RayProcessMemoryLeak", "RayGroupMemoryLeak", "RayMemoryRunningOut"


def busy_node(spacing=30, **options):
    """100 GiB, with a job whose peaks take 35."""
    job = Job(100 * GIB, spacing, rest=5 * GIB, **options)
    job.start("Trainer", sawtooth(10 * GIB, 5 * MINUTE, base=20 * GIB))
    return job


def warned(outlook):
    return outlook.warnings


def test_a_steady_leak_is_one_early_warning_whose_range_holds_the_death():
    job = busy_node()
    job.start("Env", ramp(0))
    leaker = job.start("Env", ramp(10 * GIB / HOUR))
    job.run(9 * HOUR)
    [(began, *what)] = job.told
    assert what == [PROCESS, leaker] and began < 0.3 * job.now
    ends = [o.exhaustion[MEMORY] for o in job.outlooks if o.warnings and o.time < 0.9 * job.now]
    assert all(end.earliest < job.now < end.latest for end in ends)
    assert all(end.at == pytest.approx(job.now, rel=0.12) for end in ends)


@pytest.mark.parametrize("spacing", [1, 5, 15])
@pytest.mark.parametrize("held", [0.1, 0.5, 0.7])
def test_a_leak_that_kills_in_five_minutes_is_named_with_a_third_left(held, spacing):
    job = Job(2000 * MIB, spacing)
    job.start("Model", ramp(held * 1500 * MIB / 5, stop=5))
    job.start("Trainer", sawtooth(60 * MIB, 10))
    leaker = job.start("Leaker", ramp((1630 - held * 1500) * MIB / 300))
    job.run(400)
    [(began, *what)] = job.told
    assert what == [PROCESS, leaker] and began < 2 / 3 * job.now


@pytest.mark.parametrize("count", [2, 8])
def test_a_class_that_leaks_alike_is_named_as_a_whole(count):
    job = busy_node()
    pool = [job.start("Env", ramp(15 * GIB / HOUR / count)) for _ in range(count)]
    job.run(3 * HOUR)
    assert [each[1:] for each in job.told] == [(GROUP, pool[0].group)]


def leaking_pool(count, life):
    """Returns a job whose pool would fill it in `life` seconds, and what restarts its oldest."""
    job, size = Job(100 * GIB, life / 150, rest=30 * GIB), ramp(65 * GIB / life / count)
    for _ in range(count):
        job.start("Env", size)

    def restart():
        job.end(next(iter(job.sizes)))
        job.read()
        job.start("Env", size)

    return job, restart


@pytest.mark.parametrize("life", [5 * MINUTE, 4 * HOUR])
@pytest.mark.parametrize("count", [2, 4, 8])
def test_a_pool_s_warning_outlasts_the_restarts_that_keep_it_alive(count, life):
    job, restart = leaking_pool(count, life)
    for _ in range(count + 2):
        job.run(life, until=lambda _: job.used > 94 * GIB)
        restart()
    [(began, alert, _)] = job.told
    assert alert == GROUP and all(o.warnings for o in job.outlooks if o.time >= began)


def test_a_restarted_leaker_s_load_is_not_counted_in_its_pool_s_rate():
    job, load = Job(3200 * MIB, 2, rest=1200 * MIB), ramp(30 * MIB, stop=8)
    pool = [job.start("Env", lambda t: load(t) + 6 * MIB * t) for _ in range(2)]
    job.run(100)
    job.end(pool[0])
    job.start("Env", job.sizes[pool[1]])
    for _ in range(30):
        job.read()
        assert job.rate(pool[0].group) == pytest.approx(12 * MIB, rel=0.2)


def test_a_pool_s_warning_ends_once_routine_restarts_have_replaced_it_with_room_to_spare():
    job, restart = leaking_pool(4, 4 * HOUR)
    assert job.run(2.5 * HOUR).warnings
    for replaced in range(1, 9):
        restart()
        is_warned = bool(job.run(30 * MINUTE).warnings)
        assert is_warned == (replaced < 4)


def test_actors_that_are_never_released_are_their_group_s_leak():
    job = busy_node()
    for _ in range(30):
        last = job.start("Sandbox", ramp(0, base=GIB))
        job.run(5 * MINUTE)
    assert [each[1:] for each in job.told] == [(GROUP, last.group)]


def test_two_leakers_use_up_the_room_together():
    job = busy_node()
    leakers = {job.start(name, ramp(7.5 * GIB / HOUR)) for name in ("driver", "Env")}
    outlook = job.run(2 * HOUR)
    assert {each[2] for each in job.told} == leakers
    assert outlook.exhaustion[MEMORY].at == pytest.approx(4 * HOUR, rel=0.06)


def test_many_small_leaks_add_up():
    job = busy_node()
    for number in range(20):
        job.start(f"Stage{number}", ramp(0.5 * GIB / HOUR))
    job.run(3 * HOUR)
    assert job.outlook.exhaustion[MEMORY].at == pytest.approx(6 * HOUR, rel=0.15)
    assert [each[1:] for each in job.told] == [(TOTAL, None)]


def test_a_leak_that_speeds_up_is_not_given_the_time_of_a_steady_one():
    job = busy_node()
    job.start("Env", lambda t: 60 * GIB * (t / (4 * HOUR)) ** 2)
    outlook = job.run(2.4 * HOUR)
    assert outlook.exhaustion[MEMORY].at == pytest.approx(4 * HOUR, rel=0.08)


def test_growing_peaks_over_a_flat_floor_name_a_suspect():
    job = busy_node()
    spiky = job.start("Rollout", lambda t: GIB + (t / 400 % 1 > 0.5) * t * 7 * GIB / HOUR)
    [warning] = job.run(6 * HOUR, until=warned).warnings
    assert (warning.alert, warning.suspect) == (TOTAL, spiky)


def test_a_restarted_leaker_is_warned_of_sooner_in_its_next_life():
    job, warned_after = busy_node(), []
    for _ in range(2):
        leaker = job.start("Env", ramp(100 * GIB / HOUR))
        job.run(3 * HOUR)
        job.end(leaker)
        assert not job.read().warnings
        warned_after += [began - leaker.key[1] for began, _, who in job.told if who == leaker]
    assert warned_after[1] < warned_after[0] < HOUR


def test_a_peak_is_a_precedent_only_if_nothing_was_killed_at_it():
    def warned_after(scope):
        job = busy_node()
        hog = job.start("Env", ramp(0, base=50 * GIB))
        job.run(2 * HOUR)
        job.end(hog)
        job.run(MINUTE)
        job.read([Event(job.now, scope, "kernel_oom_kill", 1)])
        job.start("Env", ramp(20 * GIB / HOUR))
        return job.run(3 * HOUR, until=warned).time - 2 * HOUR

    assert warned_after("host") < 0.75 * warned_after("another")


def test_memory_that_moves_between_groups_is_no_danger():
    job = busy_node()
    job.start("Shard", ramp(-10 * GIB / HOUR, stop=4 * HOUR, base=45 * GIB))
    job.start("Offloader", ramp(10 * GIB / HOUR, stop=4 * HOUR))
    job.run(5 * HOUR)
    assert not job.told and not job.outlooks[len(job.outlooks) // 2].exhaustion


def test_today_s_traffic_is_excused_by_yesterday_s():
    job = busy_node(spacing=240)
    job.start("Replica", lambda t: GIB * (21 - 20 * math.cos(2 * math.pi * t / (24 * HOUR))))
    job.run(48 * HOUR)
    assert not [o for o in job.outlooks if o.warnings and o.time > 16 * HOUR]


@pytest.mark.parametrize("seconds", [20, 3 * MINUTE, 18 * MINUTE])
def test_a_job_that_loads_to_most_of_the_node_is_left_alone(seconds):
    job = Job(100 * GIB, 10, rest=3 * GIB)
    for name, size in (("Worker", 30), ("Worker", 30), ("Engine", 15), ("Reward", 5)):
        job.start(name, ramp(size * GIB / seconds, stop=seconds))
    job.run(HOUR)
    assert not job.told


def test_an_object_store_that_fits_is_no_leak():
    job = busy_node()
    store = job.start("object_store", ramp(15 * GIB / HOUR, stop=2 * HOUR), role="object_store")
    job.ceilings[store.group] = 31 * GIB
    job.run(2 * HOUR)
    assert not job.told and not job.outlook.exhaustion


@pytest.mark.parametrize(("then", "within"), [(1, 20 * MINUTE), (0, MINUTE)])
def test_a_warning_ends_soon_after_the_growth_stops_or_is_freed(then, within):
    job = busy_node()
    job.start("Buffer", lambda t: GIB + 15 * GIB * (t / HOUR if t < 2 * HOUR else 2 * then))
    job.run(8 * HOUR)
    assert len(job.told) == 1
    assert 2 * HOUR - MINUTE < max(o.time for o in job.outlooks if o.warnings) < 2 * HOUR + within


def test_a_cache_that_levels_off_is_one_warning_that_ends_before_it_is_full():
    job = busy_node()
    job.start("Cache", lambda t: GIB - 40 * GIB * math.expm1(-t / HOUR))
    job.run(8 * HOUR)
    assert len(job.told) == 1
    assert max(o.time for o in job.outlooks if o.warnings) < 2.5 * HOUR


def test_a_warning_outlasts_the_pauses_of_a_staircase_and_a_restart_of_the_exporter():
    job = busy_node()
    job.start("Saver", lambda t: GIB + t // (40 * MINUTE) * 4 * GIB)
    job.run(5.5 * HOUR)
    job.restart_exporter()
    job.run(9 * HOUR)
    [(began, _, _)] = job.told
    assert all(o.warnings and o.exhaustion for o in job.outlooks if o.time >= began)


def test_a_shorter_horizon_leaves_a_slow_leak_alone():
    job = busy_node(settings=ForecastSettings(leak_horizon_seconds=2 * HOUR))
    job.start("Env", ramp(10 * GIB / HOUR))
    job.run(5 * HOUR)
    assert job.told[0][0] == pytest.approx(4 * HOUR, rel=0.1)


def test_there_is_no_countdown_without_a_warning():
    job = Job(24 * GIB, 2)
    job.start("Model", ramp(200 * MIB, stop=40))
    job.start("Trainer", sawtooth(4 * GIB, 2 * MINUTE))
    job.run(5 * MINUTE)
    assert any(outlook.growth for outlook in job.outlooks)
    assert not any(outlook.exhaustion for outlook in job.outlooks)


def test_a_restarted_leaker_is_blamed_and_timed_as_in_its_first_life():
    job, warned_after = Job(2000 * MIB, 1, rest=500 * MIB), []
    job.start("gcs_server", ramp(MIB / 20), role="system")
    for _ in range(3):
        leaker = job.start("Leaker", ramp(10 * MIB))
        outlook = job.run(100)
        assert [warning.subject.holder for warning in outlook.warnings] == [leaker]
        left = (1900 * MIB - job.used) / (10 * MIB)
        assert outlook.exhaustion[MEMORY].at - job.now == pytest.approx(left, rel=0.15)
        warned_after.append(outlook.warnings[0].began - leaker.key[1])
        job.run(20)
        job.end(leaker)
        job.run(2)
    assert max(warned_after[1:]) < warned_after[0] / 2


def test_a_warning_outlasts_a_scope_that_cannot_be_read_but_not_one_that_is_gone():
    job = busy_node()
    job.start("Env", ramp(30 * GIB / HOUR))
    warnings = job.run(2 * HOUR, until=warned).warnings
    assert job.forecaster.update(job.now + 30, []).warnings == warnings
    job.forecaster.forget([MEMORY])
    assert not job.forecaster.update(job.now + 31, []).warnings


@pytest.mark.parametrize("size", [None, 50 * GIB])
def test_a_declared_buffer_fills_in_silence_and_a_leak_beside_it_is_still_named(size):
    job = busy_node(buffers=[Buffer("Replay*", size)])
    buffer = job.start("ReplayBuffer", ramp(20 * GIB / HOUR, stop=2 * HOUR))
    job.run(1.9 * HOUR)
    assert job.rate(buffer) == pytest.approx(20 * GIB / HOUR, rel=0.05) and not job.told
    leaker = job.start("Env", ramp(5 * GIB / HOUR))
    job.run(3 * HOUR)
    assert [each[2] for each in job.told] == [leaker]


@pytest.mark.parametrize("gibibytes", [30, 80])
def test_a_buffer_that_outgrows_its_size_or_cannot_fit_is_warned_of(gibibytes):
    job = busy_node(buffers=[Buffer("ReplayBuffer", gibibytes * GIB)])
    buffer = job.start("ReplayBuffer", ramp(20 * GIB / HOUR))
    job.run(3 * HOUR)
    [(began, _, named)] = job.told
    assert named == buffer and (began > 1.45 * HOUR) == (gibibytes == 30) and began < 1.7 * HOUR


@pytest.mark.parametrize("count", [1, 4])
def test_replay_of_a_run_s_readings_warns_when_the_run_did(count):
    job, replay, fired = busy_node(spacing=5), Replay(), []
    job.run(MINUTE)
    for _ in range(count):
        job.start("Env", ramp(200 * GIB / HOUR / count))
    job.run(HOUR)
    for reading in job.readings:
        fired += [(reading[0], each.alert, replay.exhaustion) for each in replay.feed(*reading)]
    first = next(outlook for outlook in job.outlooks if outlook.warnings)
    assert fired == [(first.time, first.warnings[0].alert, first.exhaustion[MEMORY])]
