"""Asks Prometheus what Grafana would ask for a dashboard. No Grafana is involved."""

import json
import os
import re
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from harness.sandbox import ROOT

BOARDS = {
    name: json.loads((ROOT / f"dashboards/{name}.json").read_text(encoding="utf-8"))
    for name in ("fleet", "node", "actor")
}
NODE_MODULES = ROOT / ".tools/grafana-data/node_modules"
FIRST_SCREEN = 21  # rows of the grid, each of 38 pixels
VARIABLE = re.compile(r"\$([a-z_]\w*)|\$\{(\w+)(?:\.([^:}]+))?(?::(\w+))?\}")


def panels(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


def variables(board):
    return {variable["name"]: variable for variable in board["templating"]["list"]}


def _escape(value):
    """The default format of Grafana's Prometheus data source, which leaves quotes as they are."""
    return re.sub(r"[\\^$*+?.()|[\]{}]", r"\\\g<0>", value).replace("\\", "\\\\")


@dataclass
class View:
    """A dashboard with some variables `chosen` (name -> list of values) and the rest as saved."""

    prometheus: object
    name: str
    chosen: dict = field(default_factory=dict)
    end: float = field(default_factory=time.time)
    seconds: int = 300
    step: int = 1

    @classmethod
    def of_link(cls, prometheus, link, now):
        """What an alert's link shows to someone who opens it at that time."""
        url = urlsplit(link)
        query = parse_qs(url.query, keep_blank_values=True)
        name = url.path.removeprefix("/d/raymem-")
        start, end = (int(query.pop(key, [0])[0]) / 1000 for key in ("from", "to"))
        seconds = round(end - start) or 3600 * int(BOARDS[name]["time"]["from"][4:-1])
        chosen = {key.removeprefix("var-"): values for key, values in query.items()}
        return cls(prometheus, name, chosen, end or now, seconds, 15)

    @property
    def board(self):
        return BOARDS[self.name]

    def interpolate(self, text):
        built_in = {
            "__range": f"{self.seconds}s",
            "__range_s": str(self.seconds),
            "__rate_interval": f"{max(4 * self.step, 10)}s",
        }

        def replace(match):
            name = match[1] or match[2]
            if name in built_in:
                return built_in[name]
            variable = variables(self.board)[name]
            if name not in self.chosen and variable["includeAll"]:
                return variable["allValue"]
            values = self.chosen.get(name) or self.options(name)[:1]
            assert not match[4], f"format {match[4]} is not imitated"
            escaped = [_escape(value) for value in values]
            return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"

        return VARIABLE.sub(replace, text)

    def options(self, name):
        query = self.interpolate(variables(self.board)[name]["query"])
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        span = {"start": self.end - self.seconds, "end": self.end}
        return self.prometheus.api(f"label/{label}/values", **{"match[]": series}, **span)

    def ask(self, target):
        """Prometheus's `data` for a panel's or an annotation's target."""
        asked = {"query": self.interpolate(target["expr"]), "stats": "all"}
        if target.get("instant"):
            return self.prometheus.api("query", time=self.end, **asked)
        span = {"start": self.end - self.seconds, "end": self.end, "step": self.step}
        return self.prometheus.api("query_range", **span, **asked)

    def targets(self):
        """Every query but the variables', as (name, target)."""
        for panel in panels(self.board):
            for target in panel["targets"]:
                yield f"{panel['title']}: {target['refId']}", target
        for annotation in self.board["annotations"]["list"]:
            yield f"annotation {annotation['name']}", annotation["target"]

    def empty(self):
        """The names of the queries that find nothing."""
        lists = [name for name, found in variables(self.board).items() if found["type"] == "query"]
        return {f"variable {name}" for name in lists if not self.options(name)} | {
            name for name, target in self.targets() if not self.ask(target)["result"]
        }

    def panel(self, title):
        (panel,) = (panel for panel in panels(self.board) if panel["title"] == title)
        return panel

    def values(self, title, column=None):
        """(labels, last value), largest first, for a panel's first query or a table's column."""
        panel = self.panel(title)
        target = panel["targets"][0]
        if column:
            titles = panel["transformations"][2]["options"]["renameByName"]
            (target,) = (
                t for t in panel["targets"] if titles.get(f"Value #{t['refId']}") == column
            )
        found = [
            (series["metric"], float((series.get("value") or series["values"][-1])[1]))
            for series in self.ask(target)["result"]
        ]
        return sorted(found, key=lambda pair: -pair[1])

    def value(self, title):
        ((_, value),) = self.values(title)
        return value

    def drawn(self, rows=float("inf")):
        """By title, the tables and figures in those rows of the grid, as Grafana's library words
        them. A table is a list of rows, and a figure a list of (name, value)."""
        answered = [
            panel | {"answers": [self.ask(target)["result"] for target in panel["targets"]]}
            for panel in panels(self.board)
            if panel["type"] != "timeseries"
            and panel["gridPos"]["y"] + panel["gridPos"]["h"] <= rows
        ]
        return json.loads(
            subprocess.check_output(
                ["node", Path(__file__).with_name("grafana_data.cjs")],
                input=json.dumps(answered).encode(),
                env=os.environ | {"NODE_PATH": str(NODE_MODULES)},
            )
        )
