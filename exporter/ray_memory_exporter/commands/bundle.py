"""`bundle DIR`: write the alert rules, Alertmanager's files, the runbooks and the dashboards."""

import argparse
import difflib
import json
import shlex
from pathlib import Path

from ray_memory_exporter import bundle
from ray_memory_exporter.bundle.grafana import OWN_SOURCE, PROMETHEUS_URL
from ray_memory_exporter.bundle.rules import check_url
from ray_memory_exporter.bundle.thresholds import DEFAULTS, Thresholds
from ray_memory_exporter.settings import load_config
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import printable
from ray_memory_exporter.support.units import parse_threshold

# With `component`, it also takes our route where that is a child of the user's own.
_TEST_LABELS = {"alertname": "RayMemoryTest", "component": "ray-memory"}
_TEST_ALERT = [{"labels": _TEST_LABELS, "annotations": {"summary": "It works."}}]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = bundle.BundleSettings()
    parser.add_argument("directory", metavar="DIR", help="the folder to write; made if missing")
    parser.add_argument(
        "--threshold",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="change a threshold, such as memory_critical_ratio=0.9 or leak_horizon_seconds=12h;"
        " may be repeated",
    )
    parser.add_argument(
        "--config.file",
        metavar="FILE",
        default=argparse.SUPPRESS,
        help="take the thresholds from the exporters' config file",
    )
    parser.add_argument(
        "--grafana-url",
        metavar="URL",
        default=defaults.grafana_url,
        help="Grafana as your browser reaches it, for the alerts' links (default: %(default)s)",
    )
    parser.add_argument(
        "--runbook-url",
        metavar="URL",
        help="where you publish DIR/runbooks (default: each node's exporter serves them)",
    )
    parser.add_argument(
        "--prometheus-url",
        metavar="URL",
        help=f"Prometheus as Grafana reaches it, for a new source (default: {PROMETHEUS_URL})",
    )
    parser.add_argument(
        "--grafana-datasource",
        metavar="NAME",
        help="the data source on which the dashboards open (default: the new one with"
        " --prometheus-url, else Grafana's default)",
    )
    parser.add_argument(
        "--slack-webhook-file",
        metavar="FILE",
        help=f"where Alertmanager reads the webhook's URL (default: DIR/{bundle.WEBHOOK_FILE})",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "thresholds and their defaults:\n" + "\n".join(
        f"  {name}={value:.10g}" for name, value in DEFAULTS.by_name().items()
    )


def run(args: argparse.Namespace) -> int:
    directory = _path("DIR", args.directory)
    webhook = args.slack_webhook_file
    configured = _configured(vars(args).get("config.file"))
    prometheus_url, source = PROMETHEUS_URL, "default"
    if args.prometheus_url is not None:
        prometheus_url, source = args.prometheus_url, OWN_SOURCE
    check_url("Prometheus", prometheus_url)
    settings = bundle.BundleSettings(
        thresholds=configured.replaced(**dict(map(_threshold, args.threshold))),
        configured=configured,
        grafana_url=args.grafana_url,
        runbook_url=args.runbook_url,
        prometheus_url=prometheus_url,
        datasource=(args.grafana_datasource or "").strip() or source,
        webhook_file=None if webhook is None else _path("--slack-webhook-file", webhook),
    )
    outcome = bundle.write(directory, settings)
    for name in outcome.edited:
        print(f"Kept your changes to {name}.")
    if outcome.conflicts:
        raise UserError(
            f"kept your own {', '.join(outcome.conflicts)} in {directory} and wrote the new"
            " version beside it as NAME.new: merge that into yours and delete it, or move it over"
            " yours. The other files are up to date"
        )
    print(_next_steps(directory, settings))
    if settings.needs_exporter_file:
        print(
            "6. Start each exporter with this config file, or copy its sections into yours. Until\n"
            "   then the leak alerts, the page and direct Slack do not obey your thresholds, and\n"
            "   RayMemoryThresholdsDiffer says so:\n"
            f"     --config.file={shlex.quote(str(directory / bundle.EXPORTER_FILE))}"
        )
    return 0


def _path(what: str, text: str) -> Path:
    if "://" in text:  # Not echoed: a webhook's URL is a secret.
        raise UserError(f"{what} takes a path, not a URL")
    if not text:
        raise UserError(f"{what} must not be empty")
    path = Path(text).absolute()
    if not str(path).isprintable():
        raise UserError(f"{what} cannot be named in a YAML file: {printable(str(path))}")
    return path


def _configured(config_file: str | None) -> Thresholds:
    """The thresholds that the exporters already have."""
    if config_file is None:
        return DEFAULTS
    config = load_config(config_file)
    return Thresholds(config.alerts, config.forecast)


def _threshold(assignment: str) -> tuple[str, float]:
    name, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UserError(f"--threshold takes NAME=VALUE, not {assignment!r}")
    if name not in DEFAULTS.by_name():
        close = difflib.get_close_matches(name, DEFAULTS.by_name(), n=1)
        hint = f"did you mean {close[0]}?" if close else "`bundle --help` lists them"
        raise UserError(f"unknown threshold {name!r}; {hint}")
    try:
        return name, parse_threshold(name, text)
    except argparse.ArgumentTypeError as error:
        raise UserError(f"threshold {name} {error}") from None


def _next_steps(directory: Path, settings: bundle.BundleSettings) -> str:
    changed = [
        f"{name}={value:.10g}"
        for name, value in settings.thresholds.by_name().items()
        if value != DEFAULTS.by_name()[name]
    ]
    webhook = shlex.quote(str(settings.webhook_path(directory)))
    return f"""\
Wrote the rules, Alertmanager's files, the runbooks and the dashboards to {directory}
Thresholds: {", ".join(changed) or "the defaults"}. Dashboard links: {settings.grafana_url}

1. Save the URL of a Slack incoming webhook in this file, readable by Alertmanager alone:
     {webhook}
2. Start Alertmanager (Debian calls it prometheus-alertmanager):
     alertmanager --config.file={shlex.quote(str(directory / bundle.ALERTMANAGER_FILE))}
3. Send a test alert. It reaches Slack in {settings.timings.group_wait}:
     curl -fsS http://localhost:9093/api/v2/alerts -H 'Content-Type: application/json' \\
       -d {shlex.quote(json.dumps(_TEST_ALERT))}
4. Add this to prometheus.yml, with your own nodes, and reload Prometheus:
     global: {{scrape_interval: 15s, evaluation_interval: 30s}}
     rule_files: [{json.dumps(str(directory / bundle.RULES_FILE), ensure_ascii=False)}]
     alerting: {{alertmanagers: [{{static_configs: [{{targets: ["localhost:9093"]}}]}}]}}
     scrape_configs:
       - job_name: ray-memory-exporter
         static_configs: [{{targets: ["localhost:20265"]}}]
5. Import the three files in dashboards/ into Grafana, or copy the contents of provisioning/
   into Grafana's own provisioning folder. They open on the data source {settings.datasource!r};
   --grafana-datasource names another."""
