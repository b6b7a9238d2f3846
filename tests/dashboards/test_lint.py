"""dashboard-linter's rules for Prometheus, and what grafana-foundation-sdk leaves unchecked.

Its rule that every query parses is met by running them, in the other two modules.
"""

import itertools
import json
import re
import sys
from urllib.parse import urlsplit

import pytest
import yaml

from harness.grafana import BOARDS, VARIABLE, panels, variables
from harness.sandbox import ROOT
from ray_memory_exporter.bundle import rules
from ray_memory_exporter.views.metrics import ALL_FAMILIES

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
UNITS = {"bytes", "dateTimeFromNow", "none", "percentunit", "s", "short", "string"}
BUILT_IN = {"__range", "__range_s", "__rate_interval", "__data", "__url_time_range"}
BY_PATH = {f"/d/{board['uid']}": board for board in BOARDS.values()}
# A name, and its matchers if it has any. The braces of a variable may stand inside them.
SELECTOR = re.compile(r"\b(raymem_\w+|ALERTS|up)\b(?:\{((?:\$\{.*?\}|[^}])*)\})?")


@pytest.fixture(params=BOARDS)
def board(request):
    return BOARDS[request.param]


def targets(board):
    return [
        *(target for panel in panels(board) for target in panel["targets"]),
        *(annotation["target"] for annotation in board["annotations"]["list"]),
    ]


def overridden(panel, name):
    return [
        setting["value"]
        for override in panel["fieldConfig"]["overrides"]
        for setting in override["properties"]
        if setting["id"] == name
    ]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_committed_files_are_current():
    from dashboards.generator import files

    folder = ROOT / "dashboards"
    committed = {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.json")}
    assert committed == files(), "run python -m dashboards.generator"


@pytest.mark.parametrize("name", BOARDS)
def test_the_same_file_imports_and_provisions(name):
    board = BOARDS[name]
    assert board["uid"] == f"raymem-{name}"
    assert not {"id", "__inputs", "__requires"} & set(board)
    assert board["editable"] is False


def test_everything_uses_the_one_data_source_variable(board):
    source, *others = variables(board).values()
    assert (source["name"], source["label"]) == ("datasource", "Data source")
    assert (source["type"], source["query"]) == ("datasource", "prometheus")
    assert source["current"] == {"text": "default", "value": "default"}
    for user in (*others, *panels(board), *targets(board), *board["annotations"]["list"]):
        assert user["datasource"] == DATASOURCE


@pytest.mark.parametrize("name", ["job", "instance"])
def test_job_and_instance_can_be_chosen_and_filter_every_selector(board, name):
    variable = variables(board)[name]
    assert variable["label"] == name.capitalize()
    assert (variable["type"], variable["multi"], variable["allValue"]) == ("query", True, ".+")
    for target in targets(board):
        selectors = SELECTOR.findall(target["expr"])
        assert selectors
        for metric, matchers in selectors:
            assert f'{name}=~"${name}"' in matchers, metric
            assert 'ray_io_cluster=~"$ray_io_cluster"' in matchers, metric


def test_variables_follow_the_time_range_and_those_before_them(board):
    before = set()
    for name, variable in list(variables(board).items())[1:]:
        assert variable["refresh"] == 2
        assert re.fullmatch(rf"label_values\(.+, {name}\)", variable["query"])
        assert {a or b for a, b, _, _ in VARIABLE.findall(variable["query"])} == before or (
            name == "gpu"  # A device has no scope.
        )
        before.add(name)


def test_every_variable_that_is_used_exists(board):
    used = {a or b for a, b, _, _ in VARIABLE.findall(json.dumps(board))}
    repeats = {panel["repeat"] for panel in panels(board) if "repeat" in panel}
    assert (used | repeats) - BUILT_IN - {"__all"} == set(variables(board))


def test_counters_are_rated_and_no_recording_rule_is_read(board):
    for target in targets(board):
        bare = SELECTOR.sub(r"\1", target["expr"])
        assert ":" not in bare
        assert not re.search(r"(?<!rate\()(?<!increase\()raymem_\w+_total", bare)
        assert not re.search(r"rate\(\w+\[(?!\$__rate_interval\])", bare)


def test_only_published_metrics_are_read_and_nothing_is_estimated(board):
    queries = " ".join(target["expr"] for target in targets(board))
    read = set(re.findall(r"raymem_(?!guard)\w+", queries))
    assert read <= {family.name for family in ALL_FAMILIES}
    assert not re.search(r"deriv|predict_linear|delta", queries)


def test_every_panel_explains_itself(board):
    for panel in panels(board):
        defaults = panel["fieldConfig"]["defaults"]
        assert panel["title"]
        assert panel["description"].endswith(".")
        assert defaults["noValue"]
        assert {defaults["unit"], *overridden(panel, "unit")} <= UNITS
        if panel["type"] == "stat":
            assert panel["options"]["reduceOptions"]["calcs"]
        if panel["type"] == "timeseries":
            assert panel["options"]["legend"]["showLegend"]
            assert all(target["legendFormat"] for target in panel["targets"])


def test_ids_are_unique(board):
    ids = [panel["id"] for panel in board["panels"]]
    assert len(set(ids)) == len(ids)
    for panel in panels(board):
        ref_ids = [target["refId"] for target in panel["targets"]]
        assert len(set(ref_ids)) == len(ref_ids) > 0
        assert all(ref_ids)


def test_the_panels_tile_the_grid_with_no_overlap_or_hole(board):
    cells = sorted(
        cell
        for at in (panel["gridPos"] for panel in board["panels"])
        for cell in itertools.product(
            range(at["y"], at["y"] + at["h"]), range(at["x"], at["x"] + at["w"])
        )
    )
    assert cells == list(itertools.product(range(cells[-1][0] + 1), range(24)))


def test_links_lead_to_dashboards_and_variables_that_exist(board):
    assert all(link["keepTime"] for link in board["links"])
    urls = [link["url"] for link in board["links"]]
    for panel in panels(board):
        for link in itertools.chain(*overridden(panel, "links")):
            columns = panel["transformations"][1]["options"]["include"]["names"]
            assert set(re.findall(r"__data\.fields\.(\w+):percentencode", link["url"])) <= set(
                columns
            )
            assert link["url"].endswith("&${__url_time_range}")
            urls.append(link["url"])
    assert len(urls) > len(board["links"]) > 0
    for url in urls:
        names = {a or b for a, b in re.findall(r"var-(\w+)=|\{(\w+):queryparam", url)}
        assert {"datasource", "job"} <= names <= set(variables(BY_PATH[urlsplit(url).path]))


def test_the_alerts_link_to_dashboards_and_variables_that_exist():
    urls = [
        rule["annotations"]["dashboard_url"]
        for group in yaml.safe_load(rules.render())["groups"]
        for rule in group["rules"]
        if "alert" in rule
    ]
    assert urls
    for url in urls:
        names = set(re.findall(r"var-(\w+)=", url))
        assert {"instance"} <= names <= set(variables(BY_PATH[urlsplit(url).path]))
