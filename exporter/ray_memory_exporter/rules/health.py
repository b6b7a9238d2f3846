"""Alerts on the exporter itself: while they fire, the other alerts' silence means nothing."""

from ray_memory_exporter.rules.messages import describe, lookup, machine
from ray_memory_exporter.rules.promql import block, lines, over, throughout
from ray_memory_exporter.rules.rule import Alert, Group, Record
from ray_memory_exporter.rules.thresholds import Thresholds

_EXPECTED = "instance:raymem_exporter_expected:bool"
_OF_TARGET = "ignoring (version, scope, ray_session, node_id)"


def group(t: Thresholds) -> Group:
    wait = t.exporter_for_seconds
    return Group(
        "ray-memory-exporter",
        [
            Record(
                _EXPECTED,
                lines(
                    block(
                        "0 * (up == 1)",
                        f"and {_OF_TARGET} {over('last', 'raymem_raylet_up', wait)} == 1",
                        f"unless {_OF_TARGET} raymem_raylet_up",
                    ),
                    f"or (up == 1 and {_OF_TARGET} raymem_build_info)",
                    f"or ({over('last', _EXPECTED, 6 * wait)} and up == 0)",
                    'or (1 + up{job=~".*ray-memory.*"} == 1)',
                ),
                "1 for a target that is this exporter, and 0 just after its Ray stopped cleanly, "
                "when the exporter may end with the job. It keeps its value while the target is "
                "down. A target that never answered is known only by its job's name.",
            ),
            Alert(
                "RayMemoryExporterDown",
                "warning",
                f"up == 0 and {_EXPECTED} == 1",
                "Prometheus cannot scrape the exporter.",
                describe(
                    "Prometheus cannot scrape the exporter at {{ $labels.instance }},",
                    "so no memory alert can fire for that node.",
                    "Prometheus's Targets page has the error.",
                    "If the node died, look at its last minutes on the dashboard.",
                ),
                wait=wait,
            ),
            Alert(
                "RayMemoryExporterBlind",
                "warning",
                throughout("max", "raymem_collector_success", wait, t.scrape_gap_seconds) + " == 0",
                "The exporter cannot read one of its sources.",
                describe(
                    "The {{ $labels.collector }} collector on",
                    f"{machine(t.scrape_gap_seconds)} fails"
                    + lookup(
                        "raymem_blind_spot_info{$collector}",
                        "{{ range . }} ({{ .Labels.reason }}){{ end }}",
                    )
                    + ",",
                    "so the alerts that need it cannot fire.",
                    "`ray-memory-exporter status` on that node says how to mend it.",
                ),
                keep=t.scrape_gap_seconds,
            ),
        ],
    )
