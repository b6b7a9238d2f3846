"""The generator of alerts/ray-memory.rules.yml. `python -m ray_memory_exporter.rules` prints it."""

from ray_memory_exporter.rules import events, gpu, health, leaks, levels, storage
from ray_memory_exporter.rules.rule import Links, to_yaml
from ray_memory_exporter.rules.thresholds import Thresholds

_HEADER = (
    "Alerts for ray-memory-exporter, for Prometheus 2.42 or newer. Generated: to change a "
    "threshold or a link, write your own copy with `ray-memory-exporter bundle`."
)
_DEFAULTS = Thresholds()


def render(
    thresholds: Thresholds = _DEFAULTS,
    grafana_url: str = "http://localhost:3000",
    runbook_url: str | None = None,
) -> str:
    """The rule file's text. Without `runbook_url`, runbooks are linked on the alert's exporter.

    Every alert carries its target's labels (`job`, `instance`, ...), `severity` and
    `component="ray-memory"`. With G = scope, ray_session, role, group and P = G, node_id, pid,
    actor_id, of which Prometheus drops the empty ones, each also carries:

        RayProcessMemoryLeak       warning   P
        RayGroupMemoryLeak         warning   G
        RayMemoryRunningOut        warning   scope
        RayMemoryCritical          critical  scope
        RayMemoryHigh              warning   scope
        RayDiskCritical            critical  device
        RayDiskRunningOut          warning   device
        RayGpuMemoryLeak           warning   P, gpu, uuid
        RayGpuMemoryHigh           warning   gpu, uuid
        RayObjectStoreFull         warning   scope, ray_session, node_id
        RayObjectStoreSpilling     warning   scope, ray_session, node_id, device
        RayTokenOverflowRateHigh   warning   G
        RayTokenClipRatioHigh      info      G, sequence
        RayOomKill                 critical  scope
        RayKernelOomKill           critical  scope
        RayWorkerCrash             warning   scope
        RayletGone                 critical  scope, ray_session, node_id
        RayMemoryExporterDown      warning   nothing more
        RayMemoryExporterBlind     warning   collector

    RayMemoryRunningOut does not start while a leak alert fires in its scope, nor
    RayGroupMemoryLeak while a process of its group is named. One that started first goes on
    firing, since a "resolved" would be untrue: mute it by inhibition. RayMemoryHigh likewise goes
    on beside RayMemoryCritical, and RayDiskRunningOut beside RayDiskCritical.

    Raises UserError for a URL that cannot serve as the base of a link.
    """
    links = Links(grafana_url, runbook_url)
    groups = [part.group(thresholds) for part in (leaks, levels, gpu, storage, events, health)]
    return to_yaml(_HEADER, groups, links)
