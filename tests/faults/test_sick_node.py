"""Hangs, bad answers, scarce descriptors and a clock that jumps. Each costs only its own series."""

import contextlib
import json
import os
import threading
import time

import pytest

from harness.exporter import COMMAND, Exporter
from harness.synthetic import OVERFLOW, SyntheticRaylet, append

# No healthy machine can make these calls hang, so the exporter is started with them replaced.
HANGS_WHILE_FILE_EXISTS = """
import os, sys, time
from ray_memory_exporter import cli
from ray_memory_exporter.sources.procfs import Procfs
def hanging(call):
    def replacement(*arguments):
        while os.path.exists("hang") and {1}:
            time.sleep(0.05)
        return call(*arguments)
    return replacement
{0} = hanging({0})
sys.exit(cli.main())
"""
JUMPING_CLOCK = """
import os, sys, time
from ray_memory_exporter import cli
real = time.time
time.time = lambda: real() + (float(open("jump").read() or 0) if os.path.exists("jump") else 0)
sys.exit(cli.main())
"""


@pytest.fixture
def raylet(sandbox):
    return SyntheticRaylet(sandbox)


def failing(scrape):
    return {s.labels["collector"] for s in scrape.all("collector_success") if not s.value}


def hanging_exporter(sandbox, call, condition):
    script = HANGS_WHILE_FILE_EXISTS.format(call, condition)
    return Exporter(sandbox, command=["python", "-c", script])


def threads(exporter):
    return len(os.listdir(exporter.sandbox.path(f"/proc/{exporter.process.pid}/task")))


def test_a_hung_statvfs_is_called_once_and_the_rest_goes_on(sandbox, raylet):
    exporter = hanging_exporter(sandbox, "os.statvfs", "True")
    exporter.until(lambda s: s.all("disk_available_bytes"), "the disk")
    (sandbox.dir / "hang").touch()
    (worker,) = raylet.add()
    append(worker.err, OVERFLOW)
    exporter.until(
        lambda s: failing(s) == {"disk"} and not s.all("disk_available_bytes"), "the hang"
    )
    before = threads(exporter)
    scrapes = [exporter.scrape() for _ in range(4)]
    assert scrapes[-1].value("process_token_overflows_total", pid=worker.pid, group="Env") == 1
    assert threads(exporter) <= before + 1
    (sandbox.dir / "hang").unlink()
    exporter.until(lambda s: not failing(s) and s.all("disk_available_bytes"), "recovery", 90)


def test_a_wedged_process_does_not_stop_others_from_being_found(sandbox, raylet):
    (wedged,) = raylet.add()
    (sandbox.dir / "hang").touch()
    exporter = hanging_exporter(sandbox, "Procfs.command", f"arguments[1] == {wedged.pid}")
    (later,) = SyntheticRaylet(sandbox).add(1, "Later")
    scrape = exporter.until(lambda s: s.all("process_info", pid=later.pid), "the later cluster")
    assert scrape.all("process_memory_bytes", pid=wedged.pid, actor_id=wedged.actor_id)
    assert failing(scrape) == {"processes"}
    (sandbox.dir / "hang").unlink()
    exporter.until(lambda s: s.all("process_info", pid=wedged.pid) and not failing(s), "recovery")


def reply(status, body=b"", headers=""):
    return f"HTTP/1.1 {status} x\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def page(rows, total=None):
    counts = {
        "total": total or len(rows),
        "num_after_truncation": len(rows),
        "num_filtered": len(rows),
    }
    return reply(200, json.dumps({"data": {"result": {"result": rows, **counts}}}).encode())


@contextlib.contextmanager
def dashboard(sandbox, answer):
    """A stand-in for a sick dashboard. `answer` maps a request to bytes, or to None to hang."""
    requests, open_clients = [], []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                open_clients.append(client := server.accept()[0])
                requests.append(client.recv(65536))
                if (response := answer(requests[-1])) is not None:
                    with client, contextlib.suppress(OSError):
                        client.sendall(response)

    with sandbox.socket() as server:
        server.bind(("127.0.0.1", 8265))
        server.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield requests
        server.shutdown(2)
    for client in open_clients:
        client.close()


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (reply(401, b"SECRET-TOKEN is wrong"), "wrong_token"),
        (reply(500), "ray_api_failed"),
        (reply(302, headers="Location: http://127.0.0.1:8265/elsewhere\r\n"), "ray_api_failed"),
        (b"\x00\xffgarbage", "ray_api_failed"),
        (reply(200, b'{"data": ["garbage"]}'), "ray_api_failed"),
        (reply(200, b"[" * (64 << 20)), "ray_api_failed"),
        (None, "timeout"),
    ],
    ids=["401", "500", "redirect", "not http", "wrong json", "huge", "hung"],
)
def test_a_bad_answer_from_ray_costs_only_the_owners_series(sandbox, raylet, response, reason):
    (worker,) = raylet.add()
    (sandbox.dir / "token").write_text("SECRET-TOKEN\n")
    with dashboard(sandbox, lambda _: response) as requests:
        exporter = Exporter(
            sandbox, "--ray.address=127.0.0.1:8265", "--ray.token-file=token", command=COMMAND
        )
        scrape = exporter.until(lambda s: reason in s.blind_spots, reason)
    assert failing(scrape) == {"owned_objects"}
    assert scrape.all("process_info", pid=worker.pid) and not scrape.all(
        "process_object_store_bytes"
    )
    assert scrape.value("process_resident_memory_bytes") < 100e6
    assert "SECRET-TOKEN" not in scrape.text + exporter.process.output + str(exporter.report())
    assert any(b"Bearer SECRET-TOKEN" in each for each in requests) == (reason == "wrong_token")
    assert not any(b"/elsewhere" in each for each in requests)


@pytest.mark.parametrize("reason", ["objects_truncated", "other_cluster"])
def test_a_partial_or_foreign_list_of_objects_is_not_published(sandbox, raylet, reason):
    (worker,) = raylet.add()
    owned = {
        "object_id": "ab" * 28,
        "pid": worker.pid,
        "object_size": 1e6,
        "task_status": "FINISHED",
    }

    def answer(request):
        if b"/nodes" in request:
            return page([{"node_id": raylet.node_id}] * (reason != "other_cluster"))
        return page([owned], total=20_000) if b"/objects" in request else page([])

    with dashboard(sandbox, answer):
        exporter = Exporter(sandbox, "--ray.address=http://127.0.0.1:8265/")
        scrape = exporter.until(lambda s: reason in s.blind_spots, reason)
    assert not scrape.all("process_object_store_bytes")


def test_a_full_disk_is_reported_and_stops_nothing(sandbox):
    sandbox.run(
        "sh", "-c", "mkdir full && mount -t tmpfs -o size=1m tmpfs full && fallocate -l 1M full/f"
    )
    SyntheticRaylet(sandbox, fallback_directory=sandbox.dir / "full").add()
    log_to_full_disk = ["sh", "-c", 'HOME=$PWD/full TMPDIR=$PWD/full exec "$@" 2>/dev/full', "sh"]
    exporter = Exporter(sandbox, command=[*log_to_full_disk, *COMMAND])
    scrape = exporter.until(lambda s: s.all("process_info") and s.all("spill_bytes"), "the actor")
    assert scrape.value("disk_available_bytes", device=f"tmpfs:{sandbox.dir}/full") == 0
    assert not failing(scrape)


def test_it_needs_few_descriptors_and_recovers_from_having_none(sandbox, raylet):
    workers = raylet.add(300)
    log = sandbox.dir / "train.log"
    log.write_bytes(OVERFLOW * 100)
    (sandbox.dir / "config.yml").write_text(f"log_files: ['{log}*']")
    command = ["prlimit", "--nofile=48", *COMMAND]
    exporter = Exporter(sandbox, "--config.file=config.yml", command=command)
    exporter.until(lambda s: s.sum("group_processes", role="actor") == 300, "every actor")

    def limit(count):
        sandbox.run("prlimit", f"--pid={exporter.process.pid}", f"--nofile={count}:48")

    with sandbox.connect(exporter.port) as kept_alive:
        time.sleep(0.6)
        limit(3)
        for worker in workers:
            append(worker.err, OVERFLOW)
        kept_alive.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        answer = kept_alive.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 200") and b'success{collector="processes"} 0' in answer
    assert b"raymem_group_memory_bytes" not in answer
    limit(48)
    scrape = exporter.until(lambda s: s.sum("group_token_overflows_total") >= 300, "every line")
    assert scrape.value("group_token_overflows_total", group="Env") == 300
    assert exporter.scrape().value("group_token_overflows_total", role="other") == 0
    assert [each.value for each in scrape.all("raylet_up")] == [1]


def test_a_clock_that_jumps_loses_no_series_peak_or_line(sandbox, raylet):
    (large,) = raylet.add(1, "Large", mebibytes=200)
    exporter = Exporter(sandbox, command=["python", "-c", JUMPING_CLOCK])
    exporter.until(lambda s: s.sum("group_memory_bytes", group="Large") > 199 << 20, "its memory")
    raylet.remove([large])
    for number, jump in enumerate((86_400, -86_400), 1):
        (sandbox.dir / "jump").write_text(str(jump))
        (worker,) = raylet.add()
        append(worker.err, OVERFLOW)
        scrape = exporter.until(
            lambda s, w=worker: s.get("process_token_overflows_total", pid=w.pid), "it"
        )
        assert scrape.value("group_token_overflows_total", group="Env") == number
        assert scrape.value("group_memory_bytes", group="Large") == 0
        assert not failing(scrape)
