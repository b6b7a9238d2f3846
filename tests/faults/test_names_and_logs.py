"""Hostile names and damaged logs, under the real exporter with synthetic workers."""

import os
import re
import subprocess

import pytest

from harness.exporter import COMMAND, Exporter
from harness.synthetic import OVERFLOW, SyntheticRaylet, append
from harness.tools import program
from ray_memory_exporter.support.text import MAX_LABEL_LENGTH

NAMES = [
    b"bad\xff",
    b"bad\xfe",
    b"bad\\xff",
    b'quo"te}\\',
    b") R 1 (",
    b"\x1b[31mred",
    "环境环境环境".encode(),  # The kernel cuts this title in mid-character.
    b"L" * 100_000 + b"a",
    b"L" * 3000 + b"b",
]


@pytest.fixture
def raylet(sandbox):
    return SyntheticRaylet(sandbox)


def overflows(scrape):
    return scrape.value("events_total", event="token_overflow")


def configured(sandbox, text):
    (sandbox.dir / "config.yml").write_text(text)
    return Exporter(sandbox, "--config.file=config.yml")


def test_bad_names_stay_distinct_valid_and_harmless(sandbox, raylet):
    workers = [worker for name in [*NAMES, b"new\nline"] for worker in raylet.add(1, name)]
    exporter = Exporter(sandbox)
    scrape = exporter.until(lambda s: len(s.all("process_info")) == len(workers), "every actor")
    groups = [scrape.one("process_info", pid=worker.pid).labels["group"] for worker in workers]
    assert len(set(groups)) == len(groups) and max(map(len, groups)) <= MAX_LABEL_LENGTH
    assert {'quo"te}\\', "环境环境环境", ") R 1 ("} <= set(groups)
    lint = [program("promtool"), "check", "metrics"]
    assert subprocess.run(lint, input=scrape.text, text=True).returncode == 0
    assert "\x1b" not in exporter.status()


def test_actors_that_come_and_go_between_sweeps_are_counted_by_group(sandbox, raylet):
    exporter = Exporter(sandbox)
    for _ in range(5):
        workers = raylet.add(100, "Short")
        for worker in workers:
            append(worker.err, OVERFLOW + OVERFLOW.rstrip())  # It dies before the last newline.
        raylet.remove(workers)
    scrape = exporter.until(lambda s: overflows(s) >= 1000, "every line")
    assert scrape.value("group_token_overflows_total", group="Short") == overflows(scrape) == 1000


def test_rotation_keeps_the_class_and_the_count(sandbox, raylet):
    (worker,) = raylet.add()
    exporter = Exporter(sandbox)
    exporter.until(lambda s: s.all("process_info"), "the actor")
    for log in (worker.out, worker.err):
        append(log, OVERFLOW)
        log.rename(f"{log}.1")
        append(log, b"\xff" + OVERFLOW)
    exporter.until(lambda s: overflows(s) == 4, "both files of both logs")
    append(f"{worker.err}.1", OVERFLOW)
    scrape = exporter.until(lambda s: overflows(s) > 4, "the late write")
    assert scrape.value("process_token_overflows_total", group="Env") == 5
    assert Exporter(sandbox).until(lambda s: s.all("process_info", group="Env"), "its class")


def test_an_ended_workers_old_lines_stay_history_when_its_orphan_writes_on(sandbox, raylet):
    (worker,) = raylet.add()
    append(worker.err, OVERFLOW * 5)
    raylet.remove([worker])
    exporter = Exporter(sandbox)
    append(worker.err, OVERFLOW)
    scrape = exporter.until(overflows, "the line")
    assert scrape.value("group_token_overflows_total", group="Env") == 1


def test_a_reused_pid_does_not_take_the_old_files_identity(sandbox, raylet):
    (old,) = raylet.add(1, "Old")
    exporter = Exporter(sandbox)
    exporter.until(lambda s: s.all("process_info", group="Old"), "the first actor")
    raylet.remove([old])
    reuse = f"echo {old.pid - 1} > /proc/sys/kernel/ns_last_pid"
    exporter.process.kill(19)  # Its threads would take the pid.
    sandbox.run("sh", "-c", reuse)
    (new,) = raylet.add(1, "New")
    exporter.process.kill(18)
    assert new.pid == old.pid
    for each in (exporter, Exporter(sandbox)):
        scrape = each.until(lambda s: s.all("process_info", group="New"), "the second")
        assert scrape.one("process_memory_bytes", pid=new.pid).labels["actor_id"] == new.actor_id


@pytest.mark.parametrize("kind", ["fifo", "link"])
def test_something_else_where_a_log_should_be_is_refused_and_reported(sandbox, raylet, kind):
    bad, good = raylet.add(2)
    exporter = Exporter(sandbox)
    (sandbox.dir / "private").write_bytes(OVERFLOW * 9)
    bad.err.unlink()
    os.mkfifo(bad.err) if kind == "fifo" else bad.err.symlink_to(sandbox.dir / "private")
    append(good.err, OVERFLOW)
    scrape = exporter.until(overflows, "the good log")
    assert overflows(scrape) == 1 and len(scrape.all("process_memory_bytes")) == 2
    assert scrape.value("collector_success", collector="logs") == 0
    bad.err.unlink()
    exporter.until(lambda s: s.value("collector_success", collector="logs"), "recovery")


@pytest.mark.extended
def test_a_flood_shows_as_lag_starves_no_other_log_and_loses_nothing(sandbox, raylet):
    noisy, quiet = raylet.add(2)
    exporter = Exporter(sandbox)
    append(noisy.out, OVERFLOW * 100_000)
    append(quiet.out, OVERFLOW)
    exporter.until(
        lambda s: (
            s.get("process_token_overflows_total", pid=quiet.pid) and s.value("log_lag_bytes")
        ),
        "the quiet log's line ahead of the flood",
    )
    scrape = exporter.until(lambda s: s.value("log_lag_bytes") == 0, "the end of the flood", 200)
    assert overflows(scrape) == 100_001


def test_logs_are_followed_where_they_cannot_be_watched(sandbox, raylet):
    (old,) = raylet.add()
    # A user namespace has its own limit, so the machine's is left alone.
    no_inotify = 'echo 0 > /proc/sys/user/max_inotify_instances && exec "$@"'
    command = ["unshare", "--map-root-user", "sh", "-c", no_inotify, "sh", *COMMAND]
    exporter = Exporter(sandbox, command=command)
    (new,) = raylet.add(1, "New")
    for total, worker in enumerate((old, new, old), 1):
        append(worker.err, OVERFLOW)
        scrape = exporter.until(lambda s, total=total: overflows(s) == total, "the line")
    assert scrape.value("process_token_overflows_total", group="New") == 1
    descriptors = sandbox.path(f"/proc/{exporter.process.pid}/fdinfo").iterdir()
    assert not any("inotify" in path.read_text() for path in descriptors if path.exists())


def test_the_configs_patterns_and_files_count_once(sandbox, raylet):
    (worker,) = raylet.add()
    log = sandbox.dir / "train.log"
    log.write_bytes(OVERFLOW)
    exporter = configured(sandbox, f"""
        patterns:
          - {{event: reward_timeout, regex: 'reward timed out after \\d+'}}
          - regex: '(?i)token overflow|too many tokens'
        log_files:
          - {{path: '{log}*', group: trainer}}
          - '{raylet.logs}/worker-*'
    """)  # fmt: skip
    assert exporter.scrape().value("events_total", event="reward_timeout") == 0
    append(worker.out, OVERFLOW + b"TOO MANY TOKENS\nreward timed out after 30 s\n")
    append(log, b"(Env pid=12) " + OVERFLOW + OVERFLOW)  # The first is Ray's copy of a worker's.
    log.rename(f"{log}.1")
    append(log, OVERFLOW)
    exporter.until(lambda s: overflows(s) >= 4, "the lines")
    scrape = exporter.scrape()
    assert scrape.value("process_token_overflows_total") == 2
    assert scrape.value("group_token_overflows_total", role="other", group="trainer") == 2
    assert (overflows(scrape), scrape.value("events_total", event="reward_timeout")) == (4, 1)


def test_a_submitted_jobs_own_lines_count_and_its_copies_do_not(sandbox, raylet):
    append(raylet.logs / "job-driver-earlier.logreg.log", OVERFLOW)
    exporter = Exporter(sandbox)
    append(raylet.logs / "job-driver-raysubmit_1.log", b"(Env pid=12) " + OVERFLOW + OVERFLOW)
    scrape = exporter.until(overflows, "the line")
    assert scrape.value("group_token_overflows_total", role="driver") == overflows(scrape) == 1


@pytest.mark.extended
def test_a_pattern_that_stalls_is_switched_off_and_named(sandbox, raylet):
    (worker,) = raylet.add()
    exporter = configured(sandbox, "patterns: [{regex: '(a+)+$'}, {event: fine, regex: fine}]")
    append(worker.out, b"a" * 60 + b"!\nfine\n" + OVERFLOW)
    scrape = exporter.until(lambda s: overflows(s) and "pattern_too_slow" in s.blind_spots, "it")
    assert scrape.value("events_total", event="fine") == overflows(scrape) == 1
    assert scrape.value("collector_success", collector="logs") == 0
    assert re.search(r"WARNING.*\(a\+\)\+\$", exporter.process.output)
