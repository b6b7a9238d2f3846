"""The three early warnings on host memory."""

from ray_memory_exporter.rules.early_warning import Filling, WarningRule
from ray_memory_exporter.rules.messages import (
    FOUND_HOLDER,
    SIZE,
    THIS_HOLDER,
    addition,
    figure,
    largest_holders,
    place,
    sentence,
    words,
)
from ray_memory_exporter.rules.promql import GROUP, PROCESS, SCOPE, over
from ray_memory_exporter.rules.rule import Alert
from ray_memory_exporter.rules.thresholds import Thresholds

_MEMORY = Filling(SCOPE, "raymem_memory_limit_bytes", "leak_horizon_seconds")
_FATE = "Ray will start killing"
_HOUR = 3600


def alerts(t: Thresholds) -> list[Alert]:
    def rule(name: str, labels: tuple[str, ...], metric: str) -> WarningRule:
        return WarningRule(name, labels, _MEMORY, over("last", metric, t.scrape_gap_seconds), t)

    process = rule("RayProcessMemoryLeak", PROCESS, "raymem_process_memory_bytes")
    group = rule("RayGroupMemoryLeak", GROUP, "raymem_group_memory_bytes")
    scope = rule("RayMemoryRunningOut", SCOPE, "raymem_memory_peak_bytes")
    where, count = place(t.scrape_gap_seconds), "raymem_group_processes{$this}"
    return [
        process.alert(
            "One process grows steadily, and will take its scope to the kill threshold within"
            f" {words(t.leak_horizon_seconds)}",
            f"{THIS_HOLDER} on {where}",
            f"holds {process.holds()}",
            f"and {process.grows('grows', _FATE)}",
            sentence(
                "raymem_process_children_memory_bytes{$this}"
                " > 0.1 * raymem_process_memory_bytes{$this}",
                f"Its child processes hold {SIZE} of that.",
            ),
            addition(
                "raymem_process_info{$this}",
                '{{ with . | first | label "actor_name" }} Its name is {{ . }}.{{ end }}',
            ),
        ),
        group.alert(
            "A whole group does so, with no single culprit: equal workers, actors that are never"
            " released, or memory outside any process",
            '{{ if eq (or $labels.exported_role $labels.role) "unattributed" }}Something outside',
            "every visible process (the kernel, tmpfs or another tenant)",
            f"{{{{- else }}}}{THIS_HOLDER}{{{{ end }}}} on {where}",
            f"holds {group.holds()}",
            f"and {group.grows('grows', _FATE)}",
            sentence(f"{count} > 1", f"No single one of its {figure('.0f')} processes stands out."),
            sentence(
                f"{over('min', count, _HOUR)} - {over('min', count, _HOUR, _HOUR)} > 0",
                f"It has {figure('.0f')} more of them than 1 h ago: are they ever released?",
            ),
        ),
        scope.alert(
            "The scope will get there another way, such as by growing peaks or a sudden surge",
            f"Memory on {where}",
            scope.grows("climbs", _FATE, per_minute=True),
            sentence(
                f'raymem_warning_suspect_info{{alertname="{scope.name}",$scope}}',
                f"{FOUND_HOLDER} grew most.",
            ),
            *largest_holders(),
        ),
    ]
