"""The status page in real Chromium, always behind a proxy with a path prefix."""

import math
import re
import shlex
import uuid

import pytest
from playwright.sync_api import expect

from harness.browser import DESKTOP, PHONE, Proxy, chromium
from harness.cluster import Cluster
from harness.exporter import Exporter
from harness.sandbox import ROOT, Sandbox
from harness.synthetic import SyntheticRaylet
from tests.web.clients import Server
from tests.web.nodes import node_report

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def url():
    with Sandbox() as sandbox, Proxy(sandbox, Server(sandbox).port) as proxy:
        yield proxy.url


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a dialog, a CSP violation or a request that strays."""
    page, faults = browser.new_page(viewport=DESKTOP), []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda m: m.type == "error" and "502" not in m.text and faults.append(m))
    own = re.compile(rf"http://127\.0\.0\.1:\d+{Proxy.PREFIX}/(page/.+|status\.json|metrics|)")
    page.on("request", lambda request: own.fullmatch(request.url) or faults.append(request))
    yield page
    page.close()
    assert faults == []


def show(page, url, report):
    """Has the page draw `report`, without loading it anew."""
    version = uuid.uuid4().hex[:6]
    page.route("**/status.json", lambda route: route.fulfill(json=report | {"version": version}))
    if page.url == url:
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    else:
        page.goto(url)
    expect(page.locator("#version")).to_have_text(version)


def pids(page):
    return page.eval_on_selector_all("tbody tr", "rows => rows.map(row => Number(row.dataset.pid))")


def sort_by(page, title):
    page.locator("thead").get_by_role("button", name=title).click()


def steady(gibibytes):
    return lambda ago: gibibytes


def ramp(middle):
    """A model that is loaded in a minute."""
    return lambda ago: min(30, max(1, 15 - (ago - middle) / 2))


@pytest.mark.ray
def test_a_real_leaker_comes_first_and_its_name_stays_text(sandbox, page):
    cluster = Cluster(sandbox)
    leaker = cluster.actor("leaker", MARKUP, name=MARKUP)["pid"]
    largest = cluster.actor("largest", "Trainer")["pid"]
    cluster.run("ray.get(largest.grow.remote(400))")
    exporter = Exporter(sandbox)
    for _ in range(7):
        cluster.run("ray.get(leaker.grow.remote(30))")
        exporter.scrape()
    with Proxy(sandbox, exporter.port) as proxy:
        page.goto(proxy.url)
        first = page.locator("tbody tr").first
        expect(first).to_have_attribute("data-pid", str(leaker))
        expect(first.locator("b")).to_have_text(MARKUP)
        expect(first.locator(".growth")).to_contain_text("+")
        assert page.locator("img").count() == 0
        sort_by(page, "Memory")
        assert pids(page)[:2] == [largest, leaker]


def test_a_thousand_workers_stay_usable(sandbox, page):
    raylet = SyntheticRaylet(sandbox)
    workers = raylet.add(999)
    [large] = raylet.add(1, "Large", mebibytes=64)
    exporter = Exporter(sandbox, "--max-processes=0")
    exporter.until(lambda s: len(s.all("process_memory_bytes", role="actor")) == 1000, "them all")
    with Proxy(sandbox, exporter.port) as proxy:
        page.goto(proxy.url)
        expect(page.locator(".foot")).to_contain_text(re.compile(r"12 of 1,00\d"))
        expect(page.locator(".legend")).to_contain_text("Env ×999")  # noqa: RUF001
        sort_by(page, "Memory")
        assert pids(page)[0] == large.pid
        page.get_by_role("button", name="Show more").click()
        assert len(set(pids(page))) == 112
        page.get_by_label("Filter").fill(f"env {workers[700].actor_id}")
        assert pids(page) == [workers[700].pid]


# Actors of the class Env, beside a trainer of 40 GiB, under a threshold of 95 GiB.
STORIES = {
    "leak": ([lambda ago: 25 - ago / 120], "About 60 min left", "pid 101.* by 512 MiB a minute"),
    "group": ([lambda ago: 5 - ago / 600] * 5, "About 60 min left", r"Env \(5 processes\) is grow"),
    "runaway": ([lambda ago: max(5, 35 - ago / 2)], "About 40 s left", "pid 101.* by 30.0 GiB"),
    "peaks": ([lambda ago: 1 if ago % 200 > 60 else 25 - ago / 120], "min left", "pid 101.* grow"),
    "step": ([lambda ago: 30 if ago < 280 else 1], "not running out", "Trainer .* holds the most"),
    "ramp": ([ramp(150)], "not running out", "Trainer .* holds the most"),
    "older ramp": ([ramp(450)], "not running out", "Trainer .* holds the most"),
    "cycle": ([lambda ago: 30 - ago % 150 / 6], "not running out", "Trainer .* holds the most"),
    "freed": ([lambda ago: 25 - ago / 120 if ago > 60 else 1], "not running out", "Trainer"),
    "near": ([steady(52)], "close to the kill threshold", "Env .* holds the most"),
    "over": ([steady(56)], "over the kill threshold", "Env .* holds the most"),
}


def verdict(page):
    return [page.inner_text(f".verdict {part}").replace("\xa0", " ") for part in ("h2", "p")]


def test_the_headline_says_who_and_how_long(page, url):
    for story, (actors, headline, blame) in STORIES.items():
        show(page, url, node_report([("Trainer", steady(40)), *(("Env", each) for each in actors)]))
        said = verdict(page)
        assert headline in said[0] and re.search(blame, said[1]), (story, said)


def test_a_leak_that_others_make_room_for_is_named_and_not_called_safe(page, url):
    actors = [("Cache", lambda ago: 20 + ago / 120), ("Env", lambda ago: 25 - ago / 120)]
    show(page, url, node_report(actors))
    headline, blame = verdict(page)
    assert headline == "50.0 GiB to spare" and "pid 101" in blame


def test_a_slow_leak_is_blamed_in_every_phase_of_a_larger_cycle(page, url):
    for phase in (0, 140, 280, 420):
        trainer = lambda ago: 30 + 5 * math.sin((ago + phase) / 90)  # noqa: B023, E731
        show(
            page,
            url,
            node_report([("Trainer", trainer), ("Env", lambda ago: 40 - ago / 240)], 4000),
        )
        headline, blame = verdict(page)
        # The top of the cycle, at 75 GiB, reaches the threshold in 80 minutes.
        assert re.fullmatch(r"About (7\d min|8\d min|1\.[5-7] h) left at this rate", headline), (
            phase
        )
        assert "pid 101" in blame and pids(page) == [101, 100], phase


def test_sorting_and_the_filter_survive_a_refresh(page, url):
    actors = [("b10", steady(30)), ("b9", lambda ago: 9 - ago / 600), ("a", steady(0.9))]
    page.clock.install()
    show(page, url, node_report(actors))
    assert pids(page) == [101, 100, 102]
    for title, order in (
        ("Memory", [100, 101, 102]),
        ("Memory", [102, 101, 100]),
        ("Overflows", [102, 101, 100]),
        ("Objects", [101, 100, 102]),
        ("GPU", [100, 101, 102]),
        ("Name", [102, 101, 100]),
    ):
        sort_by(page, title)
        assert pids(page) == order, title
    page.get_by_label("Filter").fill("B")
    later = node_report([*actors, ("b1", steady(1))])
    page.route("**/status.json", lambda route: route.fulfill(json=later))
    page.clock.fast_forward(5000)
    expect(page.locator("tbody tr")).to_have_count(3)
    assert pids(page) == [103, 101, 100]
    expect(page.get_by_label("Filter")).to_be_focused()


def test_the_chart_is_linear_in_time_although_the_history_is_not(page, url):
    report = node_report([("Env", lambda ago: 50 - ago / 60)], seconds=2400)
    times = report["history_times"]
    assert times[1] - times[0] > 2 * (times[-1] - times[-2])
    show(page, url, report)
    outline = page.get_attribute(".area", "d")
    edge = [tuple(map(float, each)) for each in re.findall(r"([\d.]+),([\d.]+)", outline)]
    (x0, y0), (x1, y1) = edge[0], edge[len(times) - 1]
    assert y0 - y1 > 50
    assert all(abs(y0 + (x - x0) * (y1 - y0) / (x1 - x0) - y) < 1 for x, y in edge[: len(times)])
    page.hover(".chart", position={"x": 1, "y": 100})
    expect(page.locator(".legend .number")).to_have_text("10.0 GiB")


def test_every_word_from_outside_stays_text_and_fits_a_phone(page, url):
    text = MARKUP + "W" * 90
    page.set_viewport_size(PHONE)
    show(page, url, node_report([(text, lambda ago: 50 - ago / 60)], text=text, troubled=True))
    assert page.locator("img").count() == 0
    for part in "h1 .verdict .legend tbody #gpus #disks #tokens #events #blind-spots".split():  # noqa: SIM905
        assert text in page.text_content(part), part
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    links = page.eval_on_selector_all("#warnings a", "all => all.map(a => a.getAttribute('href'))")
    assert len(links) == 5 and all((ROOT / "alerts" / link).exists() for link in links)
    page.get_by_role("button", name="Copy").click()
    command = ["ray-memory-exporter", "explain", f"/incidents/it's {text}.json"]
    assert shlex.split(page.evaluate("getSelection().toString()")) == command


def test_a_report_with_nothing_in_it_is_drawn(page, url):
    report = node_report([], seconds=0)
    show(page, url, report)
    expect(page.locator(".verdict")).to_contain_text("Growth is not known yet")
    lists = {key: [] for key, value in report.items() if isinstance(value, list)}
    show(page, url, report | lists)
    expect(page.locator(".foot")).to_contain_text("No Ray process")


def test_it_pauses_while_hidden_and_says_when_the_exporter_stops(sandbox, page):
    exporter, polls = Exporter(sandbox), []
    page.on("request", lambda request: request.url.endswith("json") and polls.append(request))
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


def test_the_link_to_metrics_works_without_javascript(browser, url):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(url)
        page.get_by_role("link", name="Metrics").click()
        expect(page.locator("body")).to_contain_text("raymem_build_info")
