import argparse
import json
import re
import shutil
import subprocess
import textwrap

import pytest
import yaml

from harness.prometheus import Alertmanager
from harness.sandbox import ROOT
from harness.slack import Slack
from harness.tools import program
from ray_memory_exporter import bundle
from ray_memory_exporter.bundle import rules
from ray_memory_exporter.commands import bundle as command
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.notices.thresholds import LevelThresholds
from ray_memory_exporter.settings import ConfigFile, load_config
from ray_memory_exporter.support.errors import UserError
from scripts.alert_files import committed_files
from tests.bundle import quick


def run(*argv):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([str(word) for word in argv]))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def alerts(folder):
    groups = yaml.safe_load((folder / bundle.RULES_FILE).read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}


def webhook_files(folder):
    receivers = yaml.safe_load((folder / bundle.ALERTMANAGER_FILE).read_bytes())["receivers"]
    return {receiver["slack_configs"][0]["api_url_file"] for receiver in receivers}


@pytest.mark.parametrize("name", committed_files())
def test_the_committed_files_are_current(name):
    stale = "run make generate"
    assert (ROOT / name).read_text(encoding="utf-8") == committed_files()[name], stale


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "default"),
        (["--prometheus-url=http://ray:9090"], None),
        (["--prometheus-url=http://ray:9090", '--grafana-datasource= "Ray\\" 環'], '"Ray\\" 環'),
    ],
)
def test_the_dashboards_open_on_the_source_that_has_the_metrics(tmp_path, flags, expected):
    run(tmp_path, *flags)
    sources = yaml.safe_load((tmp_path / "provisioning/datasources/ray-memory.yml").read_text())
    name = expected or sources["datasources"][0]["name"]
    boards = [json.loads(path.read_text()) for path in tmp_path.glob("dashboards/*.json")]
    chosen = [board["templating"]["list"][0]["current"] for board in boards]
    assert chosen == 3 * [{"text": name, "value": name}]


def test_the_default_bundle_holds_what_the_repository_holds(tmp_path):
    assert run(tmp_path) == 0
    written = contents(tmp_path)
    assert written[bundle.RULES_FILE].decode() == rules.render()
    for name in ("slack.tmpl", "runbooks/RayOomKill.md"):
        assert written[name] == (ROOT / "alerts" / name).read_bytes()
    for name in ("fleet", "node", "actor"):
        assert written[f"dashboards/{name}.json"] == (ROOT / f"dashboards/{name}.json").read_bytes()
    assert {path.stem for path in (tmp_path / "runbooks").iterdir()} == set(alerts(tmp_path))


def test_thresholds_and_urls_reach_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = 'ré "a": #1'
    run(
        name,
        *("--threshold", "memory_critical_ratio=0.8712"),
        *("--threshold", "disk_critical_for_seconds=7m"),
        *("--grafana-url", "https://example.com/grafana/"),
        *("--runbook-url", "https://example.com/runbooks"),
        *("--prometheus-url", "http://prometheus:9090"),
    )
    folder = tmp_path / name
    assert "0.8712" in (folder / bundle.RULES_FILE).read_text()
    disk = alerts(folder)["RayDiskCritical"]
    assert disk["for"] == "7m"
    assert disk["annotations"]["dashboard_url"].startswith("https://example.com/grafana/d/raymem-")
    assert disk["annotations"]["runbook_url"] == "https://example.com/runbooks/RayDiskCritical.md"
    assert webhook_files(folder) == {str(folder / "slack-webhook-url")}
    provider, source = (
        yaml.safe_load((folder / f"provisioning/{kind}/ray-memory.yml").read_bytes())
        for kind in ("dashboards", "datasources")
    )
    assert provider["providers"][0]["options"]["path"] == str(folder / "dashboards")
    assert source["datasources"][0]["url"] == "http://prometheus:9090"
    subprocess.run([program("promtool"), "check", "rules", folder / bundle.RULES_FILE], check=True)


def test_thresholds_are_written_for_the_exporter_and_taken_back(tmp_path, capsys):
    config = tmp_path / bundle.EXPORTER_FILE
    run(tmp_path, "--threshold", "scrape_gap_seconds=2m")
    assert not config.exists() and "exporter.yml" not in capsys.readouterr().out

    run(tmp_path, "--threshold=leak_least_rise_ratio=0.00001", "--threshold=gpu_high_ratio=0.99")
    assert load_config(str(config)) == ConfigFile(
        forecast=ForecastSettings(leak_least_rise_ratio=0.00001),
        alerts=LevelThresholds(gpu_high_ratio=0.99),
    )
    assert f"--config.file={config}" in capsys.readouterr().out

    run(tmp_path)
    assert load_config(str(config)) == ConfigFile()


def test_thresholds_can_be_stated_once_in_the_exporters_config_file(tmp_path, capsys):
    config = tmp_path / "mine.yml"
    config.write_text("alerts: {gpu_high_ratio: 0.99}\nforecast: {leak_horizon_seconds: 12h}")
    run(tmp_path / "file", "--config.file", config)
    assert "exporter.yml" not in capsys.readouterr().out
    run(
        tmp_path / "flags",
        "--threshold=gpu_high_ratio=0.99",
        "--threshold=leak_horizon_seconds=12h",
    )
    assert alerts(tmp_path / "file") == alerts(tmp_path / "flags")


def test_the_exporters_config_file_may_be_an_edited_copy_of_ours(tmp_path):
    config = tmp_path / bundle.EXPORTER_FILE
    run(tmp_path, "--threshold=gpu_high_ratio=0.98")
    config.write_text("alerts: {gpu_high_ratio: 0.99}  # mine")
    assert run(tmp_path, "--config.file", config) == 0
    assert config.read_text().endswith("# mine") and not list(tmp_path.glob("*.new"))


def test_an_exporters_config_that_we_never_wrote_is_left_alone(tmp_path):
    (tmp_path / bundle.EXPORTER_FILE).write_text("patterns: []")
    assert run(tmp_path) == 0
    assert (tmp_path / bundle.EXPORTER_FILE).read_text() == "patterns: []"


def test_the_webhook_can_be_kept_elsewhere(tmp_path):
    run(tmp_path, "--slack-webhook-file", "/run/secrets/slack")
    assert webhook_files(tmp_path) == {"/run/secrets/slack"}


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--threshold", "memory_critical=0.9", "did you mean memory_critical_ratio"),
        ("--threshold", "zzz=1", "unknown threshold 'zzz'"),
        ("--threshold", "memory_critical_ratio", "NAME=VALUE"),
        ("--threshold", "memory_critical_ratio=", "must be a number"),
        ("--threshold", "memory_critical_ratio=90%", "must be a number"),
        ("--threshold", "memory_critical_ratio=1s", "must be a number"),
        ("--threshold", "memory_critical_ratio=95", "up to 1"),
        ("--threshold", "memory_critical_ratio=nan", "memory_critical_ratio"),
        ("--threshold", "leak_horizon_seconds=soon", "such as 30m"),
        ("--threshold", "leak_horizon_seconds=-1h", "leak_horizon_seconds"),
        ("--threshold", "leak_horizon_seconds=48", "must be below leak_horizon_seconds"),
        ("--threshold", "memory_high_margin_ratio=0.96", "must be below memory_critical_ratio"),
        ("--threshold", "shutdown_seconds=1h", "must be below event_seconds"),
        ("--threshold", "spill_bytes_per_second=inf", "a finite number"),
        ("--config.file", "/no/such.yml", "cannot read"),
        ("--grafana-url", "grafana:3000", "Grafana URL"),
        ("--runbook-url", "http://wiki/{{ x }}", "runbook URL"),
        ("--prometheus-url", "http://[", "Prometheus URL"),
        ("--slack-webhook-file", "https://hooks.example.com/SECRET", "a path, not a URL"),
        ("--slack-webhook-file", "", "must not be empty"),
        ("--slack-webhook-file", "a\nb", "cannot be named"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, flag, value, message):
    with pytest.raises(UserError, match=message) as error:
        run(tmp_path / "out", flag, value)
    assert "\n" not in str(error.value)
    assert "SECRET" not in str(error.value)
    assert not (tmp_path / "out").exists()


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "runbooks").write_text("mine")
    with pytest.raises(UserError, match="runbooks is not a folder"):
        run(tmp_path / "runbooks")
    with pytest.raises(UserError, match=r"cannot write .*runbooks"):
        run(tmp_path)
    assert (tmp_path / "runbooks").read_text() == "mine"


def test_a_second_run_renews_our_files_and_keeps_the_users(tmp_path, capsys):
    run(tmp_path)
    mine = {"slack-webhook-url": b"https://secret", "alertmanager.yml": b"# edited"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    assert run(tmp_path, "--threshold", "memory_critical_ratio=0.8712") == 0
    assert "Kept your changes to alertmanager.yml" in capsys.readouterr().out
    after = contents(tmp_path)
    assert after.items() >= mine.items()
    assert b"0.8712" in after[bundle.RULES_FILE]
    assert not list(tmp_path.rglob("*.new"))


def test_a_change_to_an_edited_file_fails_until_it_is_merged(tmp_path):
    run(tmp_path)
    ours, new = tmp_path / bundle.RULES_FILE, tmp_path / f"{bundle.RULES_FILE}.new"
    ours.write_text("# edited")
    for _ in range(2):
        with pytest.raises(UserError, match=f"kept your own {bundle.RULES_FILE}"):
            run(tmp_path, "--threshold", "memory_critical_ratio=0.8712")
    assert ours.read_text() == "# edited"
    assert "0.8712" in new.read_text()
    new.replace(ours)
    assert run(tmp_path) == 0
    assert "0.8712" not in ours.read_text()


@pytest.mark.parametrize("checksums", [None, b"", b"[1]", b"\xff"])
def test_a_file_that_we_never_wrote_is_kept(tmp_path, checksums):
    (tmp_path / "alertmanager.yml").write_text("route: {}")
    if checksums is not None:
        (tmp_path / ".ray-memory-bundle.json").write_bytes(checksums)
    with pytest.raises(UserError, match=r"kept your own alertmanager\.yml"):
        run(tmp_path)
    assert (tmp_path / "alertmanager.yml").read_text() == "route: {}"


def test_the_printed_prometheus_configuration_is_valid(tmp_path, capsys):
    run(tmp_path / "a b")
    snippet = re.search(r"(?s)reload Prometheus:\n(.*?)\n5\.", capsys.readouterr().out)[1]
    (tmp_path / "prometheus.yml").write_text(textwrap.dedent(snippet))
    check = [program("promtool"), "check", "config", tmp_path / "prometheus.yml"]
    assert b"1 rule files found" in subprocess.run(check, check=True, capture_output=True).stdout


@pytest.mark.skipif(not shutil.which("curl"), reason="the printed command needs curl")
def test_the_printed_test_alert_reaches_slack(sandbox, capsys):
    folder = sandbox.dir / "bundle"
    run(folder)
    curl = re.search(r"curl .*\\\n.*", capsys.readouterr().out)[0]
    bundle.write(folder, quick.SETTINGS)
    with Slack(sandbox) as slack:
        (folder / bundle.WEBHOOK_FILE).write_text(slack.url)
        Alertmanager(sandbox, folder / bundle.ALERTMANAGER_FILE)
        sandbox.run("sh", "-c", curl)
        message = slack.wait_for("RayMemoryTest", timeout=20)
    assert message.text == "• It works."


def test_an_installation_without_its_data_files_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle.shipped, "folder", lambda name: tmp_path / name)
    with pytest.raises(UserError, match="no runbooks"):
        run(tmp_path / "out")
    assert not (tmp_path / "out").exists()
