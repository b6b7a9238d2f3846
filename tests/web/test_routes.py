"""What the server answers, and how it starts and ends."""

import asyncio
import contextlib
import gzip
import json
import signal

import pytest

from harness.exporter import COMMAND, Scrape
from harness.nvml import GIB, Device, NvmlStandIn
from harness.sandbox import ROOT, Sandbox, wait_for
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.settings import Settings
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.views.web.bodies import Bodies
from ray_memory_exporter.views.web.port import listen
from tests.web.clients import SCRAPE, Server, after, read_response, read_to_end


@pytest.fixture(scope="module")
def server():
    with Sandbox() as sandbox:
        yield Server(sandbox)


@pytest.mark.parametrize(
    ("path", "content_type", "content"),
    [
        ("/metrics", "text/plain; version=0.0.4", b"raymem_build_info"),
        ("/metrics?collect[]=x", "text/plain; version=0.0.4", b"raymem_build_info"),
        ("http://node:1/metrics", "text/plain; version=0.0.4", b"raymem_build_info"),
        ("/-/healthy", "text/plain", b"Healthy"),
        ("/", "text/html", b'href="metrics"'),
        ("/page/main.js", "text/javascript", b"status.json"),
        ("/status.json", "application/json", b'"scopes"'),
        ("/processes.json?find=%1B[36m(%FF&ascending", "application/json", b'"process_count":0'),
    ],
)
def test_head_and_get_on_one_connection(server, path, content_type, content):
    with server.connect() as client:
        for method in ("HEAD", "GET"):
            client.sendall(f"{method} {path} HTTP/1.1\r\nHost: node\r\n\r\n".encode())
            response = read_response(client, method)
            assert response.status == 200
            assert response.headers["Content-Type"].startswith(content_type)
            assert int(response.headers["Content-Length"]) > 0
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert content in response.body


def test_every_runbook_is_served(server):
    runbooks = list((ROOT / "alerts" / "runbooks").glob("Ray*.md"))
    assert runbooks
    for runbook in runbooks:
        assert server.get(f"/runbooks/{runbook.name}").body == runbook.read_bytes()
        page = server.get(f"/runbooks/{runbook.name}", headers={"Accept": "text/html,*/*"})
        assert page.headers["Content-Type"].startswith("text/html")
        assert f"<h1>{runbook.stem}</h1>".encode() in page.body and b"|---" not in page.body


@pytest.mark.parametrize(
    "path",
    [
        "/metrics/",
        "/runbooks/",
        "/runbooks/RayUnknown.md",
        "/runbooks/../../README.md",
        "/runbooks/..%2f..%2fREADME.md",
        f"/runbooks/Ray{'x' * 300}.md",
        "/page/../server.py",
        "/page/%00.js",
        "//[",
    ],
)
def test_other_paths_are_not_found(server, path):
    assert server.get(path).status == 404


@pytest.mark.parametrize(
    ("accepted", "compressed"),
    [("gzip", True), ("br, GZIP;q=0.5", True), ("gzip;q=0", False), ("gzip; q=0.0, br", False)],
)
def test_gzip_only_for_those_who_accept_it(server, accepted, compressed):
    for path, parse in (("/metrics", Scrape), ("/status.json", json.loads)):
        response = server.get(path, headers={"Accept-Encoding": accepted})
        assert (response.headers["Content-Encoding"] == "gzip") == compressed
        assert parse((gzip.decompress(response.body) if compressed else response.body).decode())


def test_an_http_1_0_client_gets_the_whole_answer_and_then_the_end(server):
    with server.connect() as client:
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        head, _, body = read_to_end(client).partition(b"\r\n\r\n")
    assert b"Content-Length: %d\r\n" % len(body) in head + b"\r\n"


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"POST /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n", b"405"),
        (b"GET /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n", b"413"),
        (b"GET /metrics HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n", b"413"),
        (b"GET /metrics HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n\r\n", b"413"),
        (b"GET /" + b"x" * 40_000, b""),
        (b"GET / HTTP/1.1\r\n" + b"Cookie: x\r\n" * 4000, b""),
        (b"nonsense\r\n\r\n", b"400"),
    ],
    ids=["post", "body", "chunks", "expect", "path", "headers", "nonsense"],
)
def test_bad_requests_are_refused_without_waiting_for_the_rest(server, start, status):
    with server.connect() as client:
        client.settimeout(8)  # Sooner than any of the server's timeouts.
        client.sendall(start)
        assert read_to_end(client)[9:12] == status
    assert server.get().status == 200


def test_clients_cannot_write_to_the_log(server):
    requests = [
        b"GET /\x1b[2JMARK HTTP/1.1\r\n\r\n",
        b"MARK\r\n\r\n",
        b"GET / HTTP/1.1\r\nMARK\x00\xff\r\n\r\n",
        b"GET / HTTP/1.1\r\n MARK\r\n\r\n",
        b"GET / HTTP/1.1\r\nContent-Length: MARK\r\n\r\n",
        b"GET /metrics HTTP/1.0\r\nAccept: text/plain;version=\xffMARK\r\n\r\n",
        b"GET /MARK HTTP/1.0\r\n\r\n",
        b"GET /?%s HTTP/1.0\r\n\r\n" % (b"MARK=1&" * 3000),
        b"GET / HTTP/1.1\r\nHost: MARK:MARK:\r\n\r\n",
        b"GET / HTTP/1.0\r\nContent-Type: multipart/form-data; MARK\r\n\r\n",
        b"MARK" * 10_000,
        b"\r\n\r\n",
    ]
    for request in requests * 20:
        with server.connect() as client:
            with contextlib.suppress(OSError):  # The server may reset a long request at once.
                client.sendall(request)
                client.shutdown(1)
            read_to_end(client)
    assert server.get().status == 200
    assert "MARK" not in server.process.output
    assert len(server.warnings) <= 2


def test_fifty_scrapers_at_once_share_their_sweeps(server):
    clients = [server.connect() for _ in range(50)]
    for client in clients:
        client.sendall(SCRAPE)
    bodies = {read_response(client).body for client in clients}
    for client in clients:
        client.close()
    # Each sweep has its own timestamps. Those who just miss one share the next.
    assert len(bodies) <= 3
    assert all(Scrape(body.decode()).value("build_info") == 1 for body in bodies)


def test_a_bad_question_of_the_table_names_the_cause_and_only_a_job_has_an_end(server):
    for query in ("sort=colour", "rows=-1", "rows="):
        response = server.get(f"/processes.json?{query}")
        assert (response.status, b"rows must be a number" in response.body) == (400, True)
    assert server.get("/end.json").status == 404


def test_one_sweep_is_rendered_and_compressed_once():
    moment = Monitor(Settings(collectors=frozenset({"memory"}))).read_once()
    bodies = Bodies(lambda moment, detail: {"detail": detail, "rows": [{}, []]})

    async def ask(view):
        return [bodies.get(moment, view, gzip=True) for _ in range(50)]

    for view in ("metrics", "whole", "leaders", "brief"):
        answers = asyncio.run(ask(view))
        assert len(set(map(id, answers))) == 1
    assert json.loads(gzip.decompress(answers[0])) == {"detail": "brief", "rows": [{}, []]}


def test_a_monitor_in_trouble_gives_an_error_not_old_figures(sandbox):
    trouble = """
import pathlib, time
from ray_memory_exporter.monitor import Monitor
from ray_memory_exporter.views.web import limits
def sweep(*_):
    while not pathlib.Path("fail").exists():
        time.sleep(0.02)
    raise OSError
Monitor._sweep, Monitor.is_healthy, limits.SWEEP_SECONDS = sweep, False, 0.3
"""
    server = Server(sandbox, command=after(trouble))
    assert [server.get(path).status for path in ("/-/healthy", "/metrics")] == [503, 503]
    (sandbox.dir / "fail").touch()
    wait_for(lambda: server.get().status == 500, "the sweep to fail", timeout=8)


@pytest.mark.parametrize("address", ["20265", "host", "::1:80", ":99999", "http://a:1", ":-1", ""])
def test_a_malformed_address_is_named(address):
    with pytest.raises(UserError, match="must be HOST:PORT"):
        listen(address)


def test_an_address_that_cannot_be_had_gives_one_line(server):
    for address, cause in (
        (f"127.0.0.1:{server.port}", "Address already in use"),
        ("192.0.2.1:80", "Cannot assign"),
        ("[2001:db8::1]:80", ""),
        ("a..b:80", ""),
    ):
        process = server.sandbox.start(*COMMAND, f"--web.listen-address={address}")
        assert process.wait() == 1
        [line] = process.output.splitlines()
        assert f"cannot listen on {address}: {cause}" in line


def test_an_ipv6_address_is_logged_in_brackets(sandbox):
    addresses = sandbox.path("/proc/1/net/if_inet6")
    if not addresses.exists() or not addresses.read_text():
        pytest.skip("this kernel has no IPv6")
    assert Server(sandbox, host="[::1]").host == "[::1]"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_it_and_its_helper_beside_a_stalled_client(sandbox, number):
    nvml = NvmlStandIn(sandbox.dir)
    nvml.set(Device("GPU-0", GIB))
    sandbox.env |= nvml.env
    server = Server(sandbox)
    wait_for(lambda: b"GPU-0" in server.get().body, "the helper's answer")
    pids = lambda: {path.name for path in sandbox.path("/proc").glob("[0-9]*")}  # noqa: E731
    assert len(pids()) == 3
    with server.connect() as client:
        client.sendall(SCRAPE[:10])
        server.process.kill(number)
        assert server.process.wait(timeout=2) == 0
    wait_for(lambda: pids() == {"1"}, "the helper's end", timeout=10, interval=0.02)
    assert server.warnings == []
