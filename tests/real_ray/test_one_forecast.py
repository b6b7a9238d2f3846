"""A leak beside a sawtooth and a loaded model, as every view tells it, across a restart.

The cgroup's files are stand-ins. The test's temporary folder keeps the readings, for `replay`,
and a picture of the page.
"""

import json
import re
import time
from itertools import pairwise

import pytest

from harness.browser import DESKTOP, Proxy, chromium
from harness.cluster import Cluster
from harness.container import Container
from harness.exporter import COMMAND, MIB, Exporter
from harness.prometheus import Prometheus
from harness.sandbox import ROOT, wait_for
from ray_memory_exporter.views.status_client import DEFAULT_PORT

pytestmark = [pytest.mark.ray, pytest.mark.slow, pytest.mark.timeout(600)]

RATE, MODEL, SWING, ROOM = 3 * MIB, 400 * MIB, 200 * MIB, 1500 * MIB
KNOWN_WITHIN_SECONDS = 150
# With the default of 20 minutes, the warning would wait until little time is left to compare.
CONFIG = "forecast: {leak_normal_climb_seconds: 60}"
# What each actor holds, in bytes, after that many seconds.
SIZES = {
    "EnvActor": f"{RATE} * seconds",
    "Trainer": f"{SWING} * (seconds % 10) / 10",
    "RewardModel": f"{MODEL} * min(1, seconds / 20)",
}
FOLLOW = """
import mmap, threading
def follow(began=time.monotonic()):
    while True:
        seconds = time.monotonic() - began
        count = int(({}) / MIB)
        del held[count:]
        held.extend(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE) for _ in range(count - len(held)))
        for block in held:
            if not block[0]:
                block.write(b"x" * MIB)
        time.sleep(0.1)
threading.Thread(target=follow, daemon=True).start()
"""


def growth(exporter):
    scrape = exporter.scrape()
    return [scrape.value("process_memory_growth_bytes_per_second", group=name) for name in SIZES]


def record(exporter, path):
    report = exporter.report()
    [scope] = report["scopes"]
    reading = {key: scope[key] for key in ("limit_bytes", "kill_threshold_bytes", "used_bytes")}
    processes = [[each["pid"], each["group"], each["memory_bytes"]] for each in report["processes"]]
    with path.open("a") as file:
        print(json.dumps({"time": report["time"], **reading, "processes": processes}), file=file)


def minutes_left(text):
    return int(re.search(r"bout (\d+) min left", text)[1])


def alerts(prometheus):
    return [each for each in prometheus.api("alerts")["alerts"] if each["state"] == "firing"]


def end_that_all_views_give(sandbox, page, url, prometheus):
    """The views are read one after another, so rounding may set them a minute apart."""
    page.goto(url)
    on_the_page = minutes_left(page.inner_text(".scope.warning h2"))
    in_status = minutes_left(sandbox.run(*COMMAND, "status"))
    [scope] = json.loads(sandbox.run(*COMMAND, "status", "--json"))["scopes"]
    [alert] = [each for each in alerts(prometheus) if "Leak" in each["labels"]["alertname"]]
    left, in_the_alert = scope["exhaustion"]["seconds_left"], float(alert["value"])
    print(f"page {on_the_page} min, status {in_status} min, {left} s, alert {in_the_alert:.0f} s")
    assert alert["labels"]["group"] == "EnvActor"
    assert [on_the_page, in_status] == pytest.approx([left / 60] * 2, abs=0.75)
    assert in_the_alert == pytest.approx(left, abs=15)
    return scope["exhaustion"]["time"]


def test_growth_reads_3_0_0_and_all_views_give_one_steady_time_left(sandbox, tmp_path):
    (config := sandbox.dir / "config.yml").write_text(CONFIG)
    expected, readings = [pytest.approx(RATE, rel=0.2), 0, 0], tmp_path / "readings.jsonl"
    with (
        Container(sandbox) as container,
        Proxy(sandbox, DEFAULT_PORT) as proxy,
        chromium() as browser,
    ):
        cluster = Cluster(sandbox)
        for name in SIZES:
            cluster.actor(name, name)
        rules = [ROOT / "alerts/ray-memory.rules.yml"]
        target = f"127.0.0.1:{DEFAULT_PORT}"
        prometheus = Prometheus(sandbox, [target], rule_files=rules, interval="5s")
        container.padding = cluster.logged_threshold - container.held() - MODEL - SWING - ROOM
        exporter = Exporter(sandbox, f"--config.file={config}", port=DEFAULT_PORT)
        for name, size in SIZES.items():
            cluster.in_actor(name, FOLLOW.format(size))
        began = time.time()
        while time.time() < began + KNOWN_WITHIN_SECONDS - 5:
            time.sleep(5)
            record(exporter, readings)
            print(f"{time.time() - began:.0f} s:", [round(r / MIB, 2) for r in growth(exporter)])
        assert growth(exporter) == expected

        wait_for(lambda: alerts(prometheus), "the alert", 120)
        page, ends = browser.new_page(viewport=DESKTOP), []
        for look in range(8):
            if look == 4:
                page.screenshot(path=tmp_path / "status-page.png", full_page=True)
                exporter.process.kill()
                exporter.process.wait()
                exporter = Exporter(sandbox, f"--config.file={config}", port=DEFAULT_PORT)
                print("restarted:", [round(rate / MIB, 2) for rate in growth(exporter)])
            assert growth(exporter) == expected
            ends.append(end_that_all_views_give(sandbox, page, proxy.url, prometheus))
            record(exporter, readings)
            time.sleep(3)

    true_end = began + ROOM / RATE
    left = true_end - time.time()
    print(f"{left:.0f} s were left; the errors:", [round(end - true_end) for end in ends])
    assert max(abs(late - early) for early, late in pairwise(ends)) < 0.1 * left
    assert ends == pytest.approx([true_end] * len(ends), abs=0.25 * left)
