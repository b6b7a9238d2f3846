import json
import re
import shutil
import sys

import pytest
import yaml

from harness.prometheus import Alertmanager
from harness.sandbox import ROOT, wait_for
from harness.slack import Slack
from harness.tools import program
from ray_memory_exporter import __version__
from ray_memory_exporter.bundle import rules
from tests.deploy.deploying import (
    CHART,
    DEPLOY,
    IMAGE,
    WITH_IMAGE,
    load_script,
    output,
    render,
    run,
    tool,
)


@pytest.fixture(scope="module")
def chart():
    return render(WITH_IMAGE)


def rules_of(rendered):
    (resource,) = rendered["PrometheusRule"]
    return resource["spec"]


def test_lint():
    output(tool("helm"), "lint", "--strict", CHART, WITH_IMAGE)


@pytest.mark.parametrize("own", [[], [{"key": "pool", "operator": "Exists"}]])
def test_gpu_operator_can_clear_a_node_whatever_affinity_is_set(own):
    required, terms = "requiredDuringSchedulingIgnoredDuringExecution", [{"matchExpressions": own}]
    given = {"nodeAffinity": {required: {"nodeSelectorTerms": terms * 2}}} if own else {}
    rendered = render(WITH_IMAGE, f"--set-json=daemonset.affinity={json.dumps(given)}")
    affinity = rendered["DaemonSet"][0]["spec"]["template"]["spec"]["affinity"]
    terms = affinity["nodeAffinity"][required]["nodeSelectorTerms"]
    assert len(terms) == 1 + len(own)
    for *others, rule in (term["matchExpressions"] for term in terms):
        assert others == own
        assert (rule["key"], rule["operator"]) == ("nvidia.com/gpu.deploy.client", "NotIn")
        assert {"paused-for-driver-upgrade", "paused-for-mig-change"} <= set(rule["values"])


def test_the_generated_file_is_fresh():
    generator = load_script(DEPLOY / "helm" / "generate.py")
    assert generator.OUTPUT.read_text() == generator.render(), "run python deploy/helm/generate.py"


def test_every_version_is_the_exporters():
    metadata = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert metadata["version"] == metadata["appVersion"] == __version__
    for path in (*DEPLOY.glob("kuberay/*.yaml"), *ROOT.glob("docs/*.md")):
        assert set(re.findall(r"exporter:(\d[\w.]*)", path.read_text())) <= {__version__}, path


def test_the_rules_are_those_of_alerts_and_pass_promtool(chart, tmp_path):
    assert rules_of(chart) == yaml.safe_load((ROOT / "alerts/ray-memory.rules.yml").read_text())
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules_of(chart)))
    output(program("promtool"), "check", "rules", tmp_path / "rules.yml")


def test_the_dashboards_are_those_of_dashboards(chart):
    rendered = {name: text for each in chart["ConfigMap"] for name, text in each["data"].items()}
    assert {name: json.loads(text) for name, text in rendered.items()} == {
        f"raymem-{path.name}": json.loads(path.read_text())
        for path in ROOT.glob("dashboards/*.json")
    }
    assert all(each["metadata"]["labels"]["grafana_dashboard"] for each in chart["ConfigMap"])


def test_the_dashboards_open_on_the_named_data_source():
    name = 'Ray\'s "own" <1>'
    maps = render(WITH_IMAGE, f"--set=dashboards.datasource={name}")["ConfigMap"]
    boards = [json.loads(text) for each in maps for text in each["data"].values()]
    chosen = [board["templating"]["list"][0]["current"] for board in boards]
    assert chosen == 3 * [{"text": name, "value": name}]


def test_the_packaged_chart_renders_the_same(chart, tmp_path):
    output(tool("helm"), "package", CHART, "--destination", tmp_path)
    assert render(WITH_IMAGE, chart=next(tmp_path.glob("*.tgz"))) == chart


def test_a_clone_without_links_is_refused(tmp_path):
    shutil.copytree(CHART, tmp_path / "chart")
    (tmp_path / "chart/files/dashboards/node.json").write_text("../../dashboards/node.json")
    result = run(tool("helm"), "template", tmp_path / "chart", WITH_IMAGE)
    assert result.returncode and "core.symlinks=true" in result.stderr


def test_the_grafana_url_gives_what_bundle_would():
    url = "https://example.com/grafana"
    rendered = render(WITH_IMAGE, f"--set=rules.grafanaUrl={url}/")
    assert rules_of(rendered) == yaml.safe_load(rules.render(grafana_url=url))


def test_the_info_alert_can_be_raised_to_a_warning(chart):
    raised = json.dumps(rules_of(render(WITH_IMAGE, "--set=rules.infoSeverity=warning")))
    usual = json.dumps(rules_of(chart))
    assert raised == usual.replace('"severity": "info"', '"severity": "warning"') != usual


def test_the_title_link_can_be_left_out(chart):
    assert "titleLink" in json.dumps(chart)
    assert "titleLink" not in json.dumps(render(WITH_IMAGE, "--set=slack.titleLink=false"))


def test_thresholds_come_from_bundle(chart, tmp_path):
    threshold = "--threshold=memory_critical_ratio=0.8"
    output(sys.executable, "-m", "ray_memory_exporter", "bundle", tmp_path, threshold)
    path = tmp_path / "ray-memory.rules.yml"
    rendered = render(WITH_IMAGE, f"--set-file=rules.file={path}")
    assert rules_of(rendered) == yaml.safe_load(path.read_text()) != rules_of(chart)


def test_the_daemonset_has_the_two_capabilities_and_keeps_incidents_on_the_node(chart):
    pod = chart["DaemonSet"][0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["hostPID"] and container["image"] == IMAGE
    assert container["securityContext"]["capabilities"] == {
        "drop": ["ALL"],
        "add": ["SYS_PTRACE", "DAC_READ_SEARCH"],
    }
    ((mount,), (volume,)) = container["volumeMounts"], pod["volumes"]
    assert container["args"] == [
        f"--{name}.directory={mount['mountPath']}/{name}" for name in ("incidents", "history")
    ]
    assert volume["name"] == mount["name"] and "hostPath" in volume


def test_without_the_operator_the_daemonset_posts_to_slack_itself():
    off = "--set=podMonitors.enabled=false,rules.enabled=false,dashboards.enabled=false"
    rendered = render(WITH_IMAGE, off, "--set=slack.direct=true")
    assert set(rendered) == {"DaemonSet"}
    pod = rendered["DaemonSet"][0]["spec"]["template"]["spec"]
    mount, volume = pod["containers"][0]["volumeMounts"][1], pod["volumes"][1]
    assert f"--slack.webhook-file={mount['mountPath']}/webhook-url" in pod["containers"][0]["args"]
    assert volume == {"name": mount["name"], "secret": {"secretName": "ray-memory-slack"}}


def test_the_daemonsets_series_name_a_ray_cluster_only_when_asked(chart):
    def cluster_steps(rendered):
        (endpoint,) = rendered["PodMonitor"][1]["spec"]["podMetricsEndpoints"]
        return [step for step in endpoint["relabelings"] if step["targetLabel"] == "ray_io_cluster"]

    assert not cluster_steps(chart)
    values = "--set=daemonset.rayCluster=train,daemonset.rayClusterNodeLabel=example.com/ray-pool"
    asked = render(WITH_IMAGE, values)
    fixed, of_node = cluster_steps(asked)
    assert fixed["replacement"] == "train"
    assert of_node["sourceLabels"] == ["__meta_kubernetes_node_label_example_com_ray_pool"]
    assert asked["PodMonitor"][1]["spec"]["attachMetadata"] == {"node": True}


def test_for_sidecars_it_needs_no_image_and_each_scraped_namespace_reaches_slack():
    rendered = render("--set=daemonset.enabled=false", "--set=sidecar.namespaces={a,monitoring,b}")
    assert set(rendered) == {"PodMonitor", "PrometheusRule", "ConfigMap", "AlertmanagerConfig"}
    (monitor,) = rendered["PodMonitor"]
    scraped = monitor["spec"]["namespaceSelector"]["matchNames"]
    routed = [each["metadata"]["namespace"] for each in rendered["AlertmanagerConfig"]]
    assert sorted(scraped) == sorted(routed) == ["a", "b", "monitoring"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "set image.repository"),
        (["--set=image.repository=example.com:5000/exporter:1.0"], "repository"),
        ([WITH_IMAGE, "--set=daemonSet.enabled=false"], "daemonSet"),
        ([WITH_IMAGE, "--set=rules.grafanaUrl=grafana.example.com"], "grafanaUrl"),
        ([WITH_IMAGE, "--set=rules.file=rules.yml"], "--set-file"),
        (["--set=daemonset.enabled=false,slack.direct=true"], "--slack-secret"),
        ([WITH_IMAGE, "--set=podMonitors.sampleLimit=many"], "sampleLimit"),
    ],
)
def test_bad_values_are_named(flags, cause):
    result = run(tool("helm"), "template", CHART, *flags)
    assert result.returncode and cause in result.stderr


def as_the_operator_writes_it(value, webhook):
    if isinstance(value, list):
        return [as_the_operator_writes_it(item, webhook) for item in value]
    if not isinstance(value, dict):
        return value
    if "matchType" in value:
        return f'{value["name"]}{value["matchType"]}"{value["value"]}"'
    written = {}
    for key, item in value.items():
        name = re.sub("[A-Z]+", lambda upper: f"_{upper[0].lower()}", key)
        name += "ers" if name.endswith("_match") else ""
        written[name] = webhook if key == "apiURL" else as_the_operator_writes_it(item, webhook)
    return written


def test_slack_gets_the_same_message_as_from_alerts(chart, sandbox):
    (resource,) = chart["AlertmanagerConfig"]
    for receiver in resource["spec"]["receivers"]:
        secret = receiver["slackConfigs"][0]["apiURL"]
        assert secret == {"name": "ray-memory-slack", "key": "webhook-url"}
    alert = {
        "labels": {"alertname": "RayOomKill", "component": "ray-memory", "severity": "critical"},
        "annotations": {"description": "<!channel> died", "dashboard_url": "http://g/d?a=1&b=2"},
    }
    with Slack(sandbox) as slack:
        ours = as_the_operator_writes_it(resource["spec"], slack.url)
        assert ours["route"].pop("matchers") == ['component="ray-memory"']
        plain = yaml.safe_load((ROOT / "alerts/alertmanager.yml").read_text())
        assert (ours["route"], ours["inhibit_rules"]) == (plain["route"], plain["inhibit_rules"])
        plain["templates"] = [str(ROOT / "alerts/slack.tmpl")]
        for receiver in plain["receivers"]:
            del receiver["slack_configs"][0]["api_url_file"]
            receiver["slack_configs"][0]["api_url"] = slack.url
        for port, config in enumerate((ours, plain), 9093):
            path = sandbox.dir / f"{port}.yml"
            path.write_text(re.sub(r"group_wait: \w+", "group_wait: 0s", yaml.safe_dump(config)))
            Alertmanager(sandbox, path, port).post([alert])
        wait_for(lambda: len(slack.messages) == 2, "both messages", interval=0.05)
    first, second = slack.messages
    assert first.attachment == second.attachment
    assert "died" in first.text and not first.pings


@pytest.mark.parametrize(
    ("values", "flags", "may_kill"),
    [
        ("restart=null", [], False),
        ("restart={Env*}", ["--guard.restart=Env*"], True),
        (
            "restart={A},daemonset.guard.dryRun=true",
            ["--guard.restart=A", "--guard.dry-run"],
            False,
        ),
    ],
)
def test_only_a_guard_that_restarts_gets_the_right_to_kill(values, flags, may_kill):
    (daemon,) = render(WITH_IMAGE, f"--set=daemonset.guard.{values}")["DaemonSet"]
    (container,) = daemon["spec"]["template"]["spec"]["containers"]
    assert [flag for flag in container["args"] if "guard" in flag] == flags
    assert ("KILL" in container["securityContext"]["capabilities"]["add"]) == may_kill
