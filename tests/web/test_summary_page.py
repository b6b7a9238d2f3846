"""The page that a run leaves, opened from its file in real Chromium."""

import json
from dataclasses import replace

import pytest

from harness import gpu_recordings
from harness.browser import DESKTOP, PHONE
from harness.exporter import MIB
from harness.reported_job import ReportedJob
from harness.sandbox import ROOT
from ray_memory_exporter import cli
from ray_memory_exporter.deaths.incident_file import parse
from ray_memory_exporter.run import page as pages
from ray_memory_exporter.run.report import NodeReport, Said
from tests.deaths.scenes import Scene
from tests.run.long_report import cluster_report
from tests.web.pages import MARKUP, said

STORED = [
    *sorted(ROOT.glob("tests/compat/incidents/*.json")),
    *ROOT.glob("tests/deaths/samples/*.json"),
    *ROOT.glob("tests/run/samples/*.json"),
]


@pytest.fixture
def show(browser, tmp_path):
    """Fails the test on a script error, a dialog, a CSP violation or any request but the file's."""
    page, path, faults = browser.new_page(viewport=DESKTOP), tmp_path / "page.html", []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or faults.append(request))

    def show(html):
        path.write_text(html)
        page.goto(path.as_uri())
        assert page.locator("#plain").count() == 0, faults
        return page

    yield show
    page.close()
    assert faults == []


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_every_file_of_an_earlier_release_is_drawn_or_says_what_it_lacks(show, capsys):
    for path in STORED:
        assert cli.main(["report", str(path), "--html", "-"]) == 0
        page = show(capsys.readouterr().out)
        verdict = json.loads(path.read_text())["verdict"] or "Leaker was still growing"
        assert said(page, ".verdict h2")[:12] == verdict[:12], path
        lacks = said(page, ".lacks")
        assert page.locator(".chart .area").count() or "chart" in lacks or "over time" in lacks
        assert not {"NaN", "undefined", "null", "false"} & set(said(page, "body").split()), path


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (MARKUP, MARKUP),
        ("</script><script>alert(1)</script><!--", "</script><script>alert(1)</script><!--"),
        ("</title><link rel=stylesheet href=x>", "</title><link rel=stylesheet href=x>"),
        ("a\u2028b\u202ec\udc80", r"a\u2028b\u202ec\x80"),
    ],
    ids=["img", "script", "title", "invisible"],
)
def test_names_stay_text(show, name, shown):
    report = ReportedJob(on_gpu=True).saving([10] * 3, name, name).run_report(MIB)
    report.program, report.verdict = name, name
    report.notices = [Said(0, "capture", name, [f"Made at   {name}"], group=name)]
    report.nodes += [NodeReport(name, name, None, "dead", name)]
    report.gpus = [replace(each, model=name) for each in report.gpus]
    page = show(pages.of_run(report))
    places = "h1", ".verdict h2", ".capture code", ".legend", "#methods b", "#groups", "#nodes"
    assert [
        place for place in (*places, "#gpus", "#notices") if shown not in said(page, place)
    ] == []
    assert shown in page.title() and page.locator("script").count() == 2
    page.set_viewport_size(PHONE)
    assert fits(page)


def test_a_gpu_death_has_its_verdict_advice_and_card_on_the_first_screen(show):
    scene = Scene()
    for snapshot in gpu_recordings.snapshots("piling_up"):
        scene.observe(snapshot)
    page = show(pages.of_incident(parse(json.dumps(scene.incidents[0]).encode(), "it")))
    assert said(page, ".verdict h2").startswith("GPU 2 ran out")
    assert "from step to step" in said(page, ".advice")
    assert said(page, ".over-time h2").startswith("GPU 2") and "Trainer" in said(page, ".legend")
    assert "GPU" in said(page, "#methods th") and "compute_log_prob" in said(page, "#methods")
    chart = page.locator(".chart").first.bounding_box()
    assert chart["y"] + chart["height"] < DESKTOP["height"]


def test_a_cluster_opens_on_the_node_that_matters_and_shows_any_other(show):
    page = show(pages.of_run(cluster_report(100)))
    assert said(page, ".over-time h2").startswith("Host memory on gpu-0")
    marks = [page.locator(f".chart .{each}").count() for each in ("warned", "restart", "death")]
    assert marks == [1, 1, 1] and "kill threshold 1.90\xa0TiB" in page.text_content(".chart")
    assert "gpu-1 Not watched\nIts Python is 3.9." in said(page, "#nodes td.name")
    page.get_by_role("button", name="Last 5 min").first.click()
    assert page.locator(".chart .warned, .chart .death").count() == 1
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("button", name="gpu-99").click()
    assert said(page, ".over-time h2") == "Host memory on gpu-99, by class"
    page.set_viewport_size(PHONE)
    assert fits(page)
