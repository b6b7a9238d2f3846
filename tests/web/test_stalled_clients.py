"""Clients that hold a connection and do nothing with it."""

import contextlib
import itertools
import resource
import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.exporter import COMMAND, Scrape
from harness.sandbox import wait_for
from ray_memory_exporter.views.web.limits import MAX_CONNECTIONS, MAX_UNSENT_BYTES
from tests.web.clients import SCRAPE, Authority, Server, after, read_response

# A scrape too large for the kernel's buffers, as with thousands of series.
LARGE_BODY = """
from ray_memory_exporter.views.web import bodies
expose = bodies.expose
bodies.expose = lambda moment: expose(moment) + b"# padding\\n" * {lines}
"""
# So a scrape that gets through has not merely waited for one.
NO_TIMEOUTS = """
from ray_memory_exporter.views.web import limits
limits.FIRST_REQUEST_SECONDS = limits.KEEP_ALIVE_SECONDS = limits.RESPONSE_SECONDS = 3600
"""


def stall(server, stack, count, context=None):
    """Silent clients, clients with half a request, and clients that never read, in turn."""
    clients = []
    for number in range(count):
        request = (b"", SCRAPE[:20], SCRAPE)[number % 3]
        client = server.connect(context if request else None, receive_buffer=2048)
        clients.append(stack.enter_context(client))
        if request:
            client.sendall(request)
    return clients


def is_closed(client):
    poller = select.poll()
    poller.register(client, select.POLLRDHUP)
    return bool(poller.poll(0))


@pytest.fixture(params=["plain", "tls"])
def large_server(request, sandbox):
    """The server, and the SSL context that its clients need."""
    command = after(LARGE_BODY.format(lines=50_000) + NO_TIMEOUTS)
    if request.param == "plain":
        return Server(sandbox, command=command), None
    authority = Authority(sandbox.dir)
    authority.issue("a")
    (sandbox.dir / "web.yml").write_text("tls_server_config: {cert_file: a.crt, key_file: a.key}")
    return Server(sandbox, "--web.config.file=web.yml", command=command), authority.client()


def test_clients_that_vanish_at_any_moment_leave_nothing_behind(large_server):
    server, context = large_server
    server.get(context=context)
    descriptors = server.descriptors
    for request, reads, resets in itertools.product(
        (None, b"", SCRAPE[:20], SCRAPE, SCRAPE * 500), (False, True), (False, True)
    ):
        with server.connect(None if request is None else context) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
            if request:
                client.sendall(request)
                if reads and request.endswith(b"\r\n\r\n"):
                    assert client.recv(4) == b"HTTP"
    assert server.get(context=context).status == 200
    wait_for(lambda: server.descriptors <= descriptors, "the descriptors to be closed", 8)
    assert server.warnings == []


def test_stalled_clients_block_no_scrape_and_hold_little(large_server):
    server, context = large_server
    server.get(context=context)
    threads, resident, descriptors = (
        server.status("Threads"),
        server.status("VmRSS"),
        server.descriptors,
    )
    with contextlib.ExitStack() as stack:
        clients = stall(server, stack, 300, context)
        assert Scrape(server.get(context=context).body.decode()).value("build_info") == 1
        assert is_closed(clients[0]) and not is_closed(clients[-1])
        assert server.status("Threads") <= threads + 2
        assert server.descriptors <= descriptors + MAX_CONNECTIONS + 3
        assert server.status("VmRSS") - resident < 16 << 10  # KiB; a copy for each would be 21 MB
    wait_for(lambda: server.descriptors <= descriptors + 1, "the descriptors to be closed", 8)
    assert len(server.warnings) == 1


def test_each_kind_of_stall_times_out(sandbox):
    short_timeouts = """
from ray_memory_exporter.views.web import limits as c
c.FIRST_REQUEST_SECONDS = c.KEEP_ALIVE_SECONDS = c.RESPONSE_SECONDS = 1
"""
    server = Server(sandbox, command=after(LARGE_BODY.format(lines=50_000) + short_timeouts))
    with contextlib.ExitStack() as stack:
        kept = stack.enter_context(server.connect())
        kept.sendall(SCRAPE)
        assert read_response(kept).status == 200
        clients = [kept, *stall(server, stack, 3)]
        dripping = stack.enter_context(server.connect())

        def drip():
            with contextlib.suppress(ConnectionError):
                dripping.sendall(b"x")
            return all(map(is_closed, [*clients, dripping]))

        wait_for(drip, "the server to close them all", timeout=8)
    assert server.warnings == []


def test_unread_bodies_of_old_snapshots_do_not_pile_up(sandbox):
    server = Server(sandbox, command=after(LARGE_BODY.format(lines=MAX_UNSENT_BYTES // 10)))
    with server.connect(receive_buffer=2048) as first, server.connect() as second:
        first.sendall(SCRAPE)
        first.recv(1)
        time.sleep(1.2)
        assert not is_closed(first)
        second.sendall(SCRAPE)
        assert len(read_response(second).body) > MAX_UNSENT_BYTES
        wait_for(lambda: is_closed(first), "the older one to give way", timeout=8)


def test_more_good_clients_than_places_are_all_served(sandbox):
    server = Server(sandbox, command=("prlimit", "--nofile=40", *COMMAND))
    with contextlib.ExitStack() as stack:
        clients = []
        for _ in range(60):
            clients.append(stack.enter_context(server.connect()))
            clients[-1].sendall(SCRAPE)
        with ThreadPoolExecutor(10) as pool:
            assert {response.status for response in pool.map(read_response, clients)} == {200}


def test_with_few_descriptors_the_sweep_keeps_its_share(sandbox):
    server = Server(sandbox, command=("prlimit", "--nofile=48", *COMMAND))
    with contextlib.ExitStack() as stack:
        stall(server, stack, 200)
        scrape = Scrape(server.get().body.decode())
    assert {sample.value for sample in scrape.all("collector_success")} == {1}
    assert len(server.warnings) == 1


def test_with_no_descriptor_left_it_rests_and_recovers(sandbox):
    server = Server(sandbox)
    server.get()
    limit = lambda soft: sandbox.run("prlimit", f"--pid={server.process.pid}", f"--nofile={soft}:")  # noqa: E731
    limit(3)
    with server.connect() as client:
        client.sendall(SCRAPE)
        before = server.cpu_seconds
        time.sleep(1)
        assert server.cpu_seconds - before < 0.2
        limit(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        assert read_response(client).status == 200
    assert server.process.output.count("Cannot accept a connection: Too many open files") == 1
