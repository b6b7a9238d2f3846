"""The status page in real Chromium, on made-up nodes, behind a proxy with a path prefix."""

import re
import shlex
import uuid
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from harness.browser import PHONE, Proxy
from harness.made_up_cluster import Cluster
from harness.reported_job import ReportedJob
from harness.sandbox import Sandbox
from harness.status_reports import NOW, ReportedNode, climbing, steady
from harness.watched_node import WatchedNode, actor_id, crowded_node
from ray_memory_exporter.model.events import CAUSES
from ray_memory_exporter.model.readings import ScopeReading
from ray_memory_exporter.model.snapshot import Event
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.run.live_nodes import cluster_status
from ray_memory_exporter.support import shipped
from tests.web.clients import Server
from tests.web.pages import MARKUP, pids, said, sort_by


@pytest.fixture(scope="module")
def url():
    with Sandbox() as sandbox, Proxy(sandbox, Server(sandbox).port) as proxy:
        yield proxy.url


def show(page, url, report):
    """Has the page draw `report`, without loading it anew."""
    version = uuid.uuid4().hex[:6]
    page.route("**/status.json*", lambda route: route.fulfill(json=report | {"version": version}))
    if page.url == url:
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    else:
        page.goto(url)
    expect(page.locator("#version")).to_have_text(version)


def show_node(page, url, node):
    """The node also answers the table's questions."""

    def answer(route):
        asked = parse_qsl(urlsplit(route.request.url).query, keep_blank_values=True)
        route.fulfill(json=node.found(**dict(asked)))

    page.route("**/processes.json*", answer)
    show(page, url, node.report("leaders"))


def node_of(*actors):
    """Each is a class and its GiB. Their pids count from 100."""
    node = WatchedNode()
    for pid, (name, size) in enumerate(actors, 100):
        node.actor(pid, name, int(size * 2**30))
    return node.watch()


def node_report(actors, incidents=(), **options):
    return ReportedNode(actors, **options).report(incidents)


def alarms(page):
    return page.locator(".warning, .critical").count()


def incident(event, ago, victims, **fields):
    """As the store lists it. `victims` maps pids to classes."""
    return {
        "name": f"incident-{ago}.json",
        "file": f"/incidents/incident-{ago}.json",
        "scope": "host",
        "time": NOW - ago,
        "last_time": NOW - ago,
        "event": event,
        "verdict": "Leaker (pid 9) leaked.",
        "culprit": {"pid": 9, "group": "Leaker"},
        "victims": [{"pid": pid, "group": name, "event": event} for pid, name in victims.items()],
    } | fields


def test_a_leak_is_told_in_the_exporters_words_with_its_runbook_and_capture(page, url):
    node = ReportedNode([("Trainer", steady(40)), ("Env", climbing(25, 30))])
    held_by = "Held by   self.cache (dict)"
    node.notices.publish(Notice(NOW, "capture", "It keeps objects.", (held_by,), group="Env"))
    node.notices.publish(Notice(NOW, "guard_hook", "Ran ./checkpoint.sh."))
    report = node.report()
    show(page, url, report)
    [warning] = report["warnings"]
    assert (
        said(page, ".warning .verdict h2").lower() == f"{warning['exhaustion']['time_left']} left"
    )
    assert warning["text"] in said(page, ".verdict p")
    assert said(page, "main").count("reaches the kill threshold in") == 1
    assert (
        said(page, "#warnings li").strip() == "The guard ran the hook 0 s ago: Ran ./checkpoint.sh."
    )
    assert held_by in said(page, ".capture") and "Ran ./checkpoint.sh." in said(page, "#notices")
    assert pids(page) == [101, 100] and said(page, "td.growth") == "+512 MiB/min | none"
    page.click(".verdict a")
    expect(page.locator("h1")).to_contain_text("RayProcessMemoryLeak")


def test_with_no_warning_the_headline_is_the_headroom_and_names_stay_text_on_a_phone(page, url):
    method = MARKUP + "w" * 60
    page.set_viewport_size(PHONE)
    show(page, url, ReportedJob(on_gpu=True).saving([30] * 3, method).report())
    assert said(page, ".verdict h2") == f"25.0 GiB to spare in {method}" and not alarms(page)
    assert f"Trainer.{method} (rank 0) adds 30.0 GiB" in said(page, ".verdict p")
    assert "+30.0 GiB\n25.0 GiB to spare\n+30.0 GiB on a GPU" in said(page, "#methods li")
    assert "Tensors 40.0 GiB · cache 10.0 GiB" in said(page, "#gpus")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_runbooks_references_are_links_that_open(page, url):
    page.goto(f"{url}runbooks/RayletGone.md")
    page.get_by_role("link", name="RayKernelOomKill").click()
    expect(page.locator("h1")).to_have_text("RayKernelOomKill")
    for runbook in shipped.folder("runbooks").iterdir():
        page.goto(f"{url}runbooks/{runbook.name}")
        assert not re.findall(r"\w+\.md|docs/|^#", page.inner_text("body"), re.MULTILINE), runbook


def test_growth_without_a_warning_is_no_alarm_and_no_countdown(page, url):
    report = node_report([("Env", climbing(25, 30))], seconds=120)
    assert not report["scopes"][0]["exhaustion"] and not report["warnings"]
    show(page, url, report)
    assert said(page, ".verdict h2").endswith("to spare") and not alarms(page)
    assert "Env (pid 100" in said(page, ".verdict p")


def test_a_loaded_model_and_a_cycle_get_no_countdown(page, url):
    model, cycle = lambda ago: min(30, max(1, 240 - ago / 2)), lambda ago: 30 - ago % 150 / 6
    show(page, url, node_report([("Model", model), ("Step", cycle)]))
    assert said(page, ".verdict h2") == "35.0 GiB to spare" and not alarms(page)
    assert said(page, "td.growth") == "none | none"


def test_a_process_that_was_only_just_seen_is_not_said_to_be_flat(page, url):
    show(page, url, node_report([("Env", climbing(25, 30))], seconds=15))
    assert said(page, "td.growth") == "measuring"


def test_colours_begin_where_the_alerts_do(page, url):
    for memory, gpu, disk, coloured in (
        (89, 96, 94, []),
        (91, 96, 94, [".scope.warning"]),
        (96, 98, 96, [".scope.critical", "#gpus .warning", "#disks .critical", "#warnings li"]),
    ):
        sizes = {"gpu": steady(gpu), "disk": steady(disk)}
        show(page, url, node_report([("Env", steady(memory))], seconds=0, **sizes))
        counts = [page.locator(each).count() for each in coloured]
        assert all(counts) and alarms(page) == sum(counts)


def test_each_resource_shows_its_growth_its_past_and_an_actor(page, url):
    sizes = {"gpu": climbing(60, 30), "spill": climbing(19, 15), "disk": climbing(70, 15)}
    actors = [("Engine", steady(5)), ("Owner", steady(1))]
    show(
        page, url, node_report(actors, seconds=3600, overflows=lambda ago: 1200 - ago / 3, **sizes)
    )
    for card, *words in (
        ("#gpus", "+512 MiB/min", "min left", "Engine “x” (pid 100)"),
        ("#stores", "+256 MiB/min", "Owner “x” (pid 101)\n1.00 GiB"),
        ("#disks", "+256 MiB/min", "h left"),
        ("#tokens", "+20/min", "Engine “x” (pid 100)\n1,200"),
    ):
        assert [each for each in words if each not in said(page, card)] == [], said(page, card)
        assert page.locator(f"{card} .spark.rising").count() == 1


def test_the_overflows_of_two_actors_are_not_credited_to_one(page, url):
    events = {
        ago: [Event(NOW - ago, "host", "token_overflow", count, group="Env", pids=(pid,))]
        for ago, count, pid in ((30, 40, 100), (15, 38, 101))
    }
    show(page, url, node_report([("Env", steady(1))] * 2, seconds=60, events=events))
    assert re.search(r"78 in all.*Env, pids 101, 100", said(page, "#events"), re.DOTALL)


def test_after_a_kill_the_dead_are_named_and_no_survivor_is_blamed(page, url):
    bystanders = dict.fromkeys(range(1, 9), "Bystander")
    kill = incident("ray_oom_kill", 49, bystanders | {9: "Leaker"}, last_time=NOW - 29)
    kill["victims"].append({"pid": 50, "group": "raylet", "event": "raylet_gone"})
    for used in (0.03, 96):  # Neither has any event, as after a restart that lost the history.
        show(page, url, node_report([("gcs_server", steady(used))], [kill], seconds=0))
        assert "gcs_server" not in said(page, ".verdict")
        assert "Leaker (pid 9) leaked." in said(page, ".verdict")
        assert said(page, "#warnings li").startswith(
            "Killed by Ray for memory 29 s ago: Leaker (pid 9), Bystander (pids 1, 2,"
        )
    page.click("#warnings a:text('Incident')")
    expect(page.locator(".linked")).to_be_visible()
    assert "(pid 8), Leaker (pid 9), raylet (pid 50)" in said(page, "#incidents .linked")


def test_both_of_two_crashes_are_named_with_or_without_incidents(page, url):
    events = {0: [Event(NOW - ago, "host", "worker_crash", 1, pids=(ago,)) for ago in (8, 4)]}
    crashes = [incident("worker_crash", 4, {4: "B"}), incident("worker_crash", 8, {8: "A"})]
    for incidents, names in (([], "pid 4, pid 8"), (crashes, "B (pid 4), A (pid 8)")):
        show(page, url, node_report([], incidents, seconds=0, events=events))
        assert said(page, "#warnings li").startswith(f"Worker crashed 4 s ago: {names}")
        assert page.locator("#warnings li").count() == 1


def test_no_incident_is_headed_by_a_raw_word(page, url):
    show(page, url, node_report([], [incident(each, 5, {}) for each in CAUSES], seconds=0))
    assert page.locator("#warnings li").count() == len(CAUSES)
    assert "_" not in said(page, "#warnings b, #incidents b")


@pytest.fixture(scope="module")
def crowded():
    return crowded_node()


def test_the_table_has_every_worker_also_beyond_the_cap(page, url, crowded):
    show_node(page, url, crowded)
    assert said(page, ".foot").startswith("12 of 310.")
    assert pids(page)[:4] == [24, 6, 8, 20]
    assert [row["pid"] for row in crowded.found(rows=4)["processes"]] == [24, 6, 8, 20]
    sort_by(page, "Memory")
    sort_by(page, "Memory")
    assert sorted(pids(page)[:5]) == [5, 6, 7, 8, 10]
    for _ in range(3):
        page.get_by_role("button", name="Show more").click()
    assert len(set(pids(page))) == 310
    assert 1299 not in {row["pid"] for row in crowded.report("leaders")["processes"]}
    for text in ("1299", actor_id(1299), "\x1b[36m(RolloutWorker pid=1299, ip=10.0.0.1)\x1b[0m"):
        page.get_by_label("Filter").fill(text)
        assert pids(page) == [1299] and page.locator("tbody .spark").count() == 1
    page.get_by_label("Filter").fill("pid 99999")
    assert pids(page) == [] and "It may have ended" in said(page, ".foot")


def test_the_filter_works_on_the_last_figures_once_the_exporter_has_gone(page, url, crowded):
    page.route("**/processes.json*", lambda route: route.fulfill(status=502))
    show(page, url, crowded.report("leaders"))
    for text, found in (("(Trainer pid=22)", [22]), ("ray::Trainer", [24, 20, 21, 22, 23])):
        page.get_by_label("Filter").fill(text)
        assert pids(page) == found


def test_whoever_grows_comes_first_and_the_others_can_be_opened(page, url, crowded):
    def holders(card):
        return said(page, f"{card} .holder").replace("\n", " ").split(" | ")

    show_node(page, url, crowded)
    assert holders("#stores") == [
        "RolloutWorker (pid 6) +30.0 MiB/min 1.09 GiB",
        "RolloutWorker (pid 5) 9.00 GiB",
    ]
    assert holders("#tokens") == [
        "RolloutWorker (pid 8) +30/min 87",
        "RolloutWorker (pid 7) last 3 min ago 500",
    ]
    assert holders("#gpus")[0] == "Trainer (pid 24) +60.0 MiB/min 1.17 GiB"
    page.get_by_role("button", name="2 more").click()
    show_node(page, url, crowded)
    assert len(holders("#gpus")) == 5


def test_a_long_list_of_processes_opens_in_the_table(page, url):
    node = node_of(*[("Env", 1)] * 5, ("Other", 2))
    node.overflows = {pid: lambda _, pid=pid: pid for pid in range(100, 105)}
    show_node(page, url, node.watch())
    page.get_by_role("button", name="Show all").click()
    assert pids(page) == [104, 103, 102, 101, 100]


def test_a_restart_has_its_reason_and_a_mark_and_its_class_stays_in_the_chart(page, url):
    node = node_of(("Leaker", 9), ("Trainer", 1)).watch(60)
    node.end(100)
    verdict = "The guard restarted Leaker (pid 100). It grew. Its state is lost."
    time = node.restart().watch(30).moment.snapshot.time - 30
    node.incidents = [incident("guard_restart", NOW - time, {100: "Leaker"}, verdict=verdict)]
    show_node(page, url, node)
    assert said(page, "#warnings li").startswith(
        "Restarted by the guard 30 s ago: Leaker (pid 100)"
    )
    assert said(page, "#warnings p") == verdict
    assert page.locator(".chart .restart").count() == 1 and "Leaker" in said(page, ".legend")


@pytest.mark.parametrize(("ago", "words"), [(19, "Env (pid 19)"), (77, "is not among")])
def test_a_link_to_an_incident_opens_at_it_in_a_new_browser(page, url, ago, words):
    incidents = [incident("worker_crash", each, {each: "Env"}) for each in range(1, 21)]
    report = node_report([("Env", steady(1))] * 12, incidents, seconds=0)
    show(page, f"{url}#incident-{ago}.json", report)
    expect(page.locator(".linked")).to_be_in_viewport(ratio=0.9)
    assert words in said(page, ".linked")


def test_a_page_that_missed_the_end_of_its_job_says_that_it_has_ended(page, url):
    page.route("**/end.json", lambda route: route.fulfill(status=502))
    show(page, url, node_report([], seconds=0) | {"job": {"program": "train.py"}})
    page.route("**/status.json*", lambda route: route.fulfill(status=502))
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.get_by_role("alert")).to_contain_text("The job has ended, or the connection")


def test_a_submitter_shows_the_jobs_nodes_worst_first_and_not_itself(page, url):
    cluster, laptop = Cluster(), node_of(("Browser", 1))
    for number in range(11):
        cluster.add(f"node-{number}").actor(20, (10 + number) << 30)
    cluster.run(30)
    cluster.job.unwatched("old-id", "old", MARKUP, cluster.now)
    laptop.status.cluster = lambda _: cluster_status(cluster.job, cluster.now)
    show_node(page, url, laptop)
    assert said(page, "#nodes b:first-child").startswith("old | node-10 | node-9")
    assert MARKUP in said(page, "#nodes") and "Browser" not in said(page, "main")
    assert said(page, "#hostname") == "12 nodes"
    page.get_by_role("button", name="4 more").click()
    assert page.locator("#nodes .meter").count() == 11


def test_the_jobs_card_comes_first_and_a_full_host_is_still_in_sight(page, url):
    node = node_of(("Env", 96))
    node.scopes.append(ScopeReading("job", 1, 1, 2**30))
    show_node(page, url, node.watch())
    assert said(page, ".verdict h3") == "Memory of job | Memory of host"
    assert page.locator("#warnings .critical").count() == 1


def test_the_filter_still_applies_after_back(page, url):
    show_node(page, url, node_of(("Env", 2), ("Trainer", 1)))
    page.get_by_label("Filter").fill("trainer")
    page.get_by_role("link", name="Metrics").click()
    page.wait_for_url("**/metrics")
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("trainer")
    expect(page.locator("tbody tr")).to_have_count(1)


@pytest.mark.parametrize(("width", "text_size"), [(375, "100%"), (375, "200%"), (190, "100%")])
def test_a_phone_shows_whole_names_also_in_large_text(page, url, width, text_size):
    names = [f"DistributedRolloutEnvironmentWorker{end}" for end in ("Train", "Eval")]
    page.set_viewport_size(PHONE | {"width": width})
    actors = [(names[0], climbing(50, 30)), (names[1], steady(3))]
    show(page, url, node_report(actors, [incident("ray_oom_kill", 49, {9: names[0]})]))
    page.evaluate("size => document.documentElement.style.fontSize = size", text_size)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.eval_on_selector(".scroll", "table => table.scrollLeft = 1000")
    is_whole = """all => all.map(name => {
        const [text, card] = [name, name.closest(".card")].map(n => n.getBoundingClientRect());
        const box = name.closest("div, li");
        const isCut = box.scrollWidth > box.clientWidth;
        return text.left >= card.left && text.right <= card.right && !isCut;
    })"""
    assert page.eval_on_selector_all("td.name b, .legend .swatch + span", is_whole) == [True] * 4


def test_sorting_and_the_filter_survive_a_refresh(page, url):
    actors = [("b10", steady(30)), ("b9", lambda ago: 9 - ago / 600), ("a", steady(0.9))]
    page.clock.install()
    show(page, url, node_report(actors))
    assert pids(page) == [101, 100, 102]
    for title, order in (
        ("Memory", [100, 101, 102]),
        ("Memory", [102, 101, 100]),
        ("Overflows", [100, 101, 102]),
        ("Objects", [101, 100, 102]),
        ("GPU", [100, 101, 102]),
        ("Name", [102, 101, 100]),
    ):
        sort_by(page, title)
        assert pids(page) == order, title
    node = node_of(("b7", 3), ("b5", 2), ("a", 1))
    show_node(page, url, node)
    page.get_by_label("Filter").fill("B")
    assert pids(page) == [101, 100]
    node.actor(103, "b1")
    node.watch()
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
    expect(page.locator(".legend .number").last).to_have_text(re.compile(r"1[01]\.\d\sGiB"))


def test_every_word_from_outside_stays_text_and_fits_a_phone(page, url):
    text = MARKUP + "W" * 90
    page.set_viewport_size(PHONE)
    events = {300: [Event(NOW - 300, "host", text, 2, group=text)]}
    files = f"/incidents/it's {text}.json", ""
    incidents = [incident(text, 300, {9: text}, verdict=text, file=file) for file in files]
    options = {"text": text, "events": events, "troubled": True}
    show(page, url, node_report([(text, climbing(50, 60))], incidents, **options))
    assert page.locator("img").count() == 0
    assert page.locator("main > :not(:empty), .card").filter(has_not_text=text).count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.get_by_role("button", name="Copy").click()
    command = ["ray-memory-exporter", "explain", f"/incidents/it's {text}.json"]
    assert shlex.split(page.evaluate("getSelection().toString()")) == command


def test_a_report_with_nothing_in_it_is_drawn(page, url):
    report = node_report([], seconds=0)
    show(page, url, report)
    expect(page.locator(".verdict")).to_contain_text("measuring")
    lists = {key: [] for key, value in report.items() if isinstance(value, list)}
    show(page, url, report | lists)
    expect(page.locator(".foot")).to_contain_text("No Ray process")


def test_the_link_to_metrics_works_without_javascript(browser, url):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(url)
        page.get_by_role("link", name="Metrics").click()
        expect(page.locator("body")).to_contain_text("raymem_build_info")
