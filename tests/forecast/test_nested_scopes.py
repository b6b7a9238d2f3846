"""A job with a limit of its own shows in the node's scope as one group."""

from types import SimpleNamespace

import pytest

from ray_memory_exporter.forecast.forecaster import Forecaster
from ray_memory_exporter.forecast.job import about_the_job
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.history.levels import Level, memory_of
from ray_memory_exporter.history.timeline import History
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, ProcessLabels
from tests.forecast.made_up_job import GIB, HOUR, MEMORY

JOB, TENANT = (GroupLabels("host", "", "other", name) for name in ("job", "postgres"))
TRAINER, *ENVS = (
    Identity((pid, 0), ProcessLabels("job", "s", "actor", name, "n", str(pid), ""))
    for pid, name in enumerate(["Trainer", "Env", "Env"])
)


def outlooks(job_limit, leakers):
    """The leakers take 20 GiB an hour of a node that has 40 to spare."""
    history = History()
    forecaster = Forecaster(history, ForecastSettings())
    for now in range(0, 2 * HOUR, 30):
        leak = 20 * GIB * now // HOUR // len(leakers)
        sizes = {TRAINER: 8 * GIB} | {who: GIB + leak * (who in leakers) for who in ENVS}
        groups = {TRAINER.group: 8 * GIB, ENVS[0].group: sum(sizes[who] for who in ENVS)}
        used = sum(sizes.values())
        outer = {JOB: used, TENANT: 45 * GIB}
        levels = [
            Level(MEMORY, used + 45 * GIB, 100 * GIB, 95 * GIB, outer, {}, None, {JOB: job_limit}),
            Level(memory_of("job"), used, job_limit, job_limit, groups, sizes),
        ]
        history.record(now, levels)
        snapshot = SimpleNamespace(
            job=SimpleNamespace(processes={who.key for who in sizes}),
            memory_by_process=sizes,
            groups=[],
            scopes=[SimpleNamespace(name="host"), SimpleNamespace(name="job")],
        )
        yield about_the_job(forecaster.update(now, levels), snapshot)


@pytest.mark.parametrize("job_limit", [60 * GIB, 500 * GIB])
@pytest.mark.parametrize(("leakers", "named"), [(ENVS[:1], ENVS[0]), (ENVS, ENVS[0].group)])
def test_when_the_node_runs_out_first_the_actor_in_the_job_is_named(job_limit, leakers, named):
    warned = [each for each in outlooks(job_limit, leakers) if each.warnings]
    assert warned[0].time < HOUR and len(warned) == (2 * HOUR - warned[0].time) / 30
    for outlook in warned:
        [warning] = outlook.warnings
        assert warning.subject == (MEMORY, named)
        assert warning.growth.bytes_per_second == pytest.approx(20 * GIB / HOUR, rel=0.05)
        assert outlook.exhaustion[MEMORY].at == pytest.approx(2 * HOUR, rel=0.05)
