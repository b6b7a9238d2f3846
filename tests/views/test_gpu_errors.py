"""What each road to Slack is told of a GPU error, on recordings of the real allocator."""

import dataclasses

import pytest

from harness.gpu_recordings import snapshots
from ray_memory_exporter.notices.deaths import DeathWatch
from ray_memory_exporter.views.alert_metrics import ALERT_FAMILIES

GIB = 1 << 30


def published(snapshot, name):
    (family,) = (f for f in ALERT_FAMILIES if f.name == f"raymem_last_gpu_error_{name}")
    return [(dict(zip(family.labels, k, strict=True)), v) for k, v in family.rows(snapshot)]


def test_a_caught_error_is_one_quiet_notice_however_often_it_comes():
    watch, played = DeathWatch(0), snapshots("caught")
    (notice,) = (said for each in 3 * played for said in watch.observe(each))
    assert (notice.kind, notice.severity, notice.group) == ("gpu_oom_caught", "info", "Trainer")
    assert f"Trainer.find_batch_size (pid {notice.pid}) asked GPU 2 for 96.0 GiB." in notice.text
    assert [k["caught"] for k, _ in published(played[-1], "timestamp_seconds")] == ["true"]

    (failed,) = (each for each in played if any(e.allocation for e in each.new_events))
    next_job = [dataclasses.replace(e, ray_session="another") for e in failed.new_events]
    assert len(watch.observe(dataclasses.replace(failed, new_events=next_job))) == 1


def test_an_error_that_came_out_names_the_call_and_the_neighbour():
    played = snapshots("engine_stays_awake")
    assert not [said for each in played for said in DeathWatch(0).observe(each)]
    ((labels, request),) = published(played[-1], "request_bytes")
    assert (labels["caught"], labels["gpu"], request) == ("false", "2", pytest.approx(20 * GIB))
    assert labels["caller"].startswith("Trainer.update_actor (pid ")
    assert labels["hint"].startswith("Another process left too little of the card. The largest is")
    assert "Engine (pid " in labels["hint"]
