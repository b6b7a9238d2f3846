"""Alerts on the exporter itself: while they fire, the other alerts' silence means nothing."""

from ray_memory_exporter.rules.messages import addition, machine, words
from ray_memory_exporter.rules.promql import (
    RAYLET,
    beyond,
    block,
    duration,
    lines,
    number,
    over,
    throughout,
)
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import Thresholds

_TOO_OLD = '"0[.][01]([.].*)?"'  # These versions publish no forecast.
# How far RayMemoryExporterDown looks back, in multiples of `exporter_for_seconds`.
_MEMORY = 36


def alerts(t: Thresholds) -> list[Alert]:
    gap, wait = t.scrape_gap_seconds, t.exporter_for_seconds
    return [
        Alert(
            "RayMemoryExporterDown",
            (),
            f"Prometheus could not scrape the exporter for {words(wait)}",
            _down(wait),
            (
                "Prometheus cannot scrape the exporter at {{ $labels.instance }},",
                "so no memory alert can fire for that node.",
                "Prometheus's Targets page has the error.",
                "If the node died, look at its last minutes on the dashboard.",
            ),
            "A target that has not answered lately is known only by its job's name. An exporter "
            "may end with its job: the last part spares one that outlived its Ray's clean stop "
            "only briefly.",
            wait=wait,
            runbook_from='version!=""',
        ),
        Alert(
            "RayMemoryExporterBlind",
            ("collector",),
            f"One of the exporter's collectors failed for {words(wait)}",
            throughout("max", "raymem_collector_success", wait, gap, "== 0"),
            (
                f"The {{{{ $labels.collector }}}} collector on {machine(gap)} fails",
                addition(
                    "raymem_blind_spot_info{$this}",
                    "{{ range . }} ({{ .Labels.reason }}){{ end }}",
                )
                + ",",
                "so the alerts that need it cannot fire.",
                "`ray-memory-exporter status` on that node says how to mend it.",
            ),
            keep=gap,
        ),
        Alert(
            "RayMemoryExporterOutdated",
            ("version",),
            "An exporter is older than 0.2, and so publishes no forecast",
            lines(
                over("last", f"raymem_build_info{{version=~{_TOO_OLD}}}", gap),
                f"unless ignoring (version) raymem_build_info{{version!~{_TOO_OLD}}}",
            ),
            (
                f"The exporter on {machine(gap)} is version {{{{ $labels.version }}}},",
                "so no leak or running-out alert can fire for that node.",
                "Upgrade it to 0.2 or newer.",
            ),
            runbook_from=f"version!~{_TOO_OLD}",
        ),
    ]


def _down(wait: float) -> str:
    def last_seen(metric: str, labels: tuple[str, ...]) -> str:
        # A little longer than the target is remembered, so that it is spared for all of that time.
        window = f"{duration((_MEMORY + 2) * wait)}:{duration(wait / 10)}"
        return f"max without {beyond(labels)} (last_over_time(({metric} * time())[{window}]))"

    answered = over("last", "raymem_build_info", _MEMORY * wait)
    outlived_ray = block(
        last_seen("raymem_build_info", ("version",)), f"- {last_seen('raymem_raylet_up', RAYLET)}"
    )
    return lines(
        "up == 0",
        f'and ignoring (version) ({answered} or up{{job=~".*ray-memory.*"}})',
        f"unless {outlived_ray} > 0 <= {number(wait)}",
    )
