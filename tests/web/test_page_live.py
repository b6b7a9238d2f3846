"""The status page of a real exporter, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from harness.browser import PHONE, Proxy
from harness.cluster import Cluster
from harness.container import Container
from harness.exporter import MIB, Exporter
from harness.run import Run
from harness.sandbox import wait_for
from harness.synthetic import OVERFLOW, SyntheticRaylet, append
from ray_memory_exporter.views.status_client import DEFAULT_PORT
from tests.web.pages import MARKUP, pids, said, sort_by


@pytest.mark.ray
@pytest.mark.slow
def test_a_real_actors_name_stays_text_and_a_missing_name_is_explained(sandbox, page):
    cluster = Cluster(sandbox)
    largest = cluster.actor("largest", MARKUP, name=MARKUP)["pid"]
    cluster.run("ray.get(largest.grow.remote(400))")
    exporter = Exporter(sandbox)
    with Proxy(sandbox, exporter.port) as proxy:
        page.goto(proxy.url)
        first = page.locator("tbody tr").first
        expect(first).to_have_attribute("data-pid", str(largest))
        expect(first.locator("b")).to_have_text(MARKUP)
        assert page.locator("img").count() == 0
        expect(page.locator(".foot")).to_contain_text("names given to actors are unavailable")


@pytest.mark.ray
@pytest.mark.slow
def test_real_overflows_and_a_real_kill_are_told_rightly_also_after_a_restart(
    sandbox, page, tmp_path
):
    with Container(sandbox) as container, Proxy(sandbox, DEFAULT_PORT) as proxy:
        cluster, exporter = Cluster(sandbox), Exporter(sandbox, port=DEFAULT_PORT)
        logged = {}
        for name, count in (("a", 40), ("b", 38)):
            logged[cluster.actor(name, "Env")["pid"]] = count
            cluster.in_actor(name, f"print({OVERFLOW.decode()!r} * {count}, flush=True)")
        exporter.until(lambda s: s.sum("events_total", event="token_overflow") == 78, "overflows")
        page.goto(proxy.url)
        expect(page.locator("#events")).to_contain_text("78 in all")
        for pid, count in logged.items():
            assert str(pid) in said(page, "#events")
            assert re.search(rf"Env \(pid {pid}\)\n.*\n{count}", said(page, "#tokens"))

        leaker = f"Leaker (pid {cluster.actor('leaker', 'Leaker')['pid']}"
        container.padding = cluster.logged_threshold - container.held() - 500 * MIB
        cluster.run("""
            leaking = "for _ in range(100): held.append(b'x' * 8 * MIB); time.sleep(0.3)"
            ray.wait([leaker.run.remote(leaking)])
        """)

        def tells_of_the_kill():
            page.goto(proxy.url)
            banner = page.locator("#warnings li", has_text="Killed by Ray for memory")
            expect(banner).to_contain_text(leaker)
            expect(banner.get_by_role("link", name="Incident")).to_be_visible()
            expect(page.locator(".verdict")).to_contain_text(leaker)
            assert "gcs_server" not in said(page, ".verdict")

        tells_of_the_kill()
        wait_for(lambda: exporter.report()["incidents"][0]["file"], "the incident's file")
        page.screenshot(path=tmp_path / "killed.png", full_page=True)
        exporter.process.kill()
        exporter.process.wait()
        Exporter(sandbox, port=DEFAULT_PORT)
        tells_of_the_kill()
        assert "Leaker" in said(page, ".legend")
        sandbox.kill(cluster.raylet_pid)
        expect(page.locator("#stores")).to_contain_text("vanished", timeout=90_000)
        tells_of_the_kill()
        assert "_" not in said(page, "#warnings b, #incidents b, h2")
        page.set_viewport_size(PHONE)
        page.screenshot(path=tmp_path / "raylet-gone.png", full_page=True)


@pytest.mark.extended
def test_a_thousand_workers_stay_usable(sandbox, page):
    raylet = SyntheticRaylet(sandbox)
    workers = raylet.add(999)
    [large] = raylet.add(1, "Large", mebibytes=64)
    exporter = Exporter(sandbox)
    exporter.until(lambda s: s.sum("group_processes", role="actor") == 1000, "them all")
    with Proxy(sandbox, exporter.port) as proxy:
        page.goto(proxy.url)
        expect(page.locator(".foot")).to_contain_text(re.compile(r"12 of 1,00\d"))
        expect(page.locator(".legend")).to_contain_text("Env ×999")  # noqa: RUF001
        sort_by(page, "Memory")
        assert pids(page)[0] == large.pid
        page.get_by_role("button", name="Show more").click()
        assert len(set(pids(page))) == 112
        with_series = {row["pid"] for row in exporter.report()["processes"] if row["has_series"]}
        beyond = next(each for each in workers if each.pid not in with_series)
        append(beyond.out, OVERFLOW * 300)
        expect(page.locator("#tokens")).to_contain_text(f"Env (pid {beyond.pid})")
        for text in (f"env {beyond.actor_id}", f"(Env pid={beyond.pid}, ip=10.0.0.1)"):
            page.get_by_label("Filter").fill(text)
            assert pids(page) == [beyond.pid] and said(page, "td.overflows").startswith("300")


def test_an_open_page_is_told_that_the_job_has_ended(sandbox, page):
    go = sandbox.dir / "go"
    script = f"echo at $RAY_MEMORY_EXPORTER_URL; until [ -e {go} ]; do sleep 0.1; done; kill -9 $$"
    run = Run(sandbox, ["sh", "-c", script])
    with Proxy(sandbox, int(run.wait_for(r"at http://[\d.]+:(\d+)")[1])) as proxy:
        with page.expect_request("**/end.json"):
            page.goto(proxy.url)
        page.get_by_label("Filter").fill("no such name")
        assert pids(page) == []  # This later request has been answered, so the first one waits.
        go.touch()
        expect(page.get_by_role("status")).to_contain_text("The job has ended, by signal 9.")
        expect(page.locator("#incidents")).to_contain_text("The job died of SIGKILL")
        expect(page.locator(".verdict h2")).to_contain_text("Peaked at")
        assert run.wait() != 0 and page.title().startswith("Ended")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_it_pauses_while_hidden_and_says_when_the_exporter_stops(sandbox, page):
    exporter, polls = Exporter(sandbox), []
    page.on("request", lambda request: "status.json" in request.url and polls.append(request))
    page.clock.install()
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with Proxy(sandbox, exporter.port) as proxy:
        page.goto(proxy.url)
        expect(page.locator(".verdict")).to_be_visible()
        page.evaluate(set_hidden, True)
        before = len(polls)
        exporter.process.kill()
        exporter.process.wait()
        page.clock.run_for(60_000)
        assert len(polls) == before
        page.evaluate(set_hidden, False)
        expect(page.get_by_role("alert")).to_contain_text(
            re.compile("not answering.*figures.* ago")
        )
        assert page.title().startswith("Not answering")
        Exporter(sandbox, port=exporter.port)
        page.clock.fast_forward(5000)
        expect(page.get_by_role("alert")).to_be_hidden()
