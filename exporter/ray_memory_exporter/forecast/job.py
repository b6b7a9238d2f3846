"""Under `run`, warnings are about the job. Others on the node have their own watchers."""

from dataclasses import replace

from ray_memory_exporter.forecast.outlook import EarlyWarning, Outlook
from ray_memory_exporter.history.levels import memory_of
from ray_memory_exporter.model.readings import JOB
from ray_memory_exporter.model.snapshot import GroupLabels, Identity, Snapshot

# With this little time left, someone else's growth is the job's trouble too.
_SHARED_DANGER_SECONDS = 20 * 60.0


def about_the_job(outlook: Outlook, snapshot: Snapshot) -> Outlook:
    if snapshot.job is None or not outlook.warnings:
        return outlook
    processes = [each for each in snapshot.memory_by_process if each.key in snapshot.job.processes]
    own: set[Identity | GroupLabels | None] = {*processes, *(each.group for each in processes)}
    own |= {group.labels for group in snapshot.groups if group.labels.role == "object_store"}
    own |= {group.labels for group in snapshot.groups if group.labels.scope == JOB}
    # The scope around the job names it as one group if nobody in it stands out.
    if not any(each.subject.resource == memory_of(JOB) for each in outlook.warnings):
        own |= {GroupLabels(scope.name, "", "other", JOB) for scope in snapshot.scopes}

    def concerns_it(warning: EarlyWarning) -> bool:
        resource, holder = warning.subject
        if resource == memory_of(JOB) or resource.kind == "disk":
            return True
        end, own_end = outlook.exhaustion.get(resource), outlook.exhaustion.get(memory_of(JOB))
        if resource.kind == "memory" and end and own_end and own_end.at <= end.at:
            return False
        if warning.phase and warning.phase.process.group in own:
            return True
        is_near = end is not None and end.at - outlook.time < _SHARED_DANGER_SECONDS
        return (holder or warning.suspect) in own or (is_near and resource.kind == "memory")

    return replace(outlook, warnings=list(filter(concerns_it, outlook.warnings)))
