"""The verdict on an incident: for the recorder as it happens, and for `explain` on its file."""

import contextlib
import signal
import time
from pathlib import PureWindowsPath  # It splits at either kind of slash.

from ray_memory_exporter.deaths import gpu, memory_verdict, node_loss
from ray_memory_exporter.deaths.death import MemoryUse, Party
from ray_memory_exporter.deaths.incident import Incident, Victim
from ray_memory_exporter.deaths.judge import judge, other_trouble, party
from ray_memory_exporter.deaths.verdict import Fact, Verdict, several, who
from ray_memory_exporter.model.events import TITLES
from ray_memory_exporter.model.readings import CONTAINER, JOB
from ray_memory_exporter.support.text import duration, short_ids, size

_KERNEL_COUNTER = {
    "moved": "The kernel's kill counter moved.",
    "did_not_move": "The kernel's kill counter did not move.",
    "unknown": "Whether the kernel killed is unknown: its counter could not be read.",
}
_ENDED = {
    "ray_oom_kill": "Killed",
    "kernel_oom_kill": "Vanished",
    "worker_crash": "Died",
    "guard_restart": "Restarted",
    "job_failed": "Ended",
}
_MAY_BE_RETRIED = (
    "This node cannot see the task's driver. If Ray retried the task elsewhere, the job may have"
    " gone on."
)
_LISTED = 5
_NEAR = 0.9  # of the kill threshold


def verdict_on(incident: Incident) -> Verdict:
    if incident.node_loss:
        return node_loss.tell(incident, incident.node_loss)
    event, verdict = incident.event, Verdict(judge(incident), "")
    memory = verdict.death.memory
    if memory:
        _tell_memory(verdict, incident, memory)
    elif failed := verdict.death.allocation:
        gpu.tell(verdict, failed, "" if incident.is_hearsay else f" {_where(incident)}")
        leak = verdict.death.gpu_leak
        verdict.facts += _captured(incident, leak.process, "Made at") if leak else []
        has_driver = any(each.role == "driver" for each in incident.processes)
        if failed.own.role == "task" and not (has_driver or incident.job):
            verdict.facts.append(("Note", _MAY_BE_RETRIED))
    elif event == "gpu_oom" and not incident.job:
        _tell_gpu(verdict, incident)
    elif event.startswith("disk"):
        _tell_disk(verdict, incident)
    else:
        _tell_death(verdict, incident)
    if incident.is_hearsay and event != "job_failed" and not verdict.death.allocation:
        verdict.gist.append("If the job has other nodes, it may have been on one of those.")
        verdict.facts.append(("Note", verdict.gist[-1]))
    if incident.vanished_raylets and event != "raylet_gone":
        verdict.gist.append("The raylet was lost too, and with it the node's other workers.")
        verdict.facts.append(("Raylet", verdict.gist[-1]))
    verdict.facts += _victims(incident, memory)
    if not event.startswith("disk") and not verdict.death.allocation:
        verdict.facts += _memory(incident, memory)
    if trouble := other_trouble(incident):
        kinds = ", ".join(f"{TITLES[each]} ({count:,})" for each, count in trouble.items())
        verdict.facts.append(("Also", f"Shortly before: {kinds}."))
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(incident.time))
    lasted = incident.last_time - incident.time
    more = f", and for {duration(lasted)} more." if lasted >= 1 else ""
    verdict.facts.append(("When", when + more))
    return verdict


def _where(incident: Incident) -> str:
    scope, host = incident.scope, incident.hostname
    if scope.ray_pod:
        return f"in pod {scope.ray_namespace}/{scope.ray_pod}".replace(" /", " ")
    if scope.scope in ("host", "commit"):
        return f"on {host}"
    article = "the " * (scope.scope in (JOB, CONTAINER))
    return f"in {article}{short_ids(scope.scope)} on {host}"


def _usage(incident: Incident) -> str:
    peak, limit = incident.scope.peak_bytes, incident.scope.limit_bytes
    if peak is None or not limit:
        return "an unknown level"
    return f"{size(peak)} of {size(limit)} ({peak / limit:.0%})"


def _of(incident: Incident, event: str) -> list[Party]:
    return [party(each) for each in incident.victims if each.event == event]


def _raised_where(incident: Incident) -> str:
    """Returns the end of a headline, such as " on gpu-7, in Trainer (pid 7)"."""
    if incident.is_hearsay:
        return f", as a log {_where(incident)} shows"
    raisers = _of(incident, incident.event)
    return f" {_where(incident)}" + (f", in {who(raisers[0], with_size=False)}" if raisers else "")


def _processes(count: int) -> str:
    return f"{count} processes" if count > 1 else "a process"


def _tell_memory(verdict: Verdict, incident: Incident, memory: MemoryUse) -> None:
    event, scope = incident.event, incident.scope
    where, usage = _where(incident), _usage(incident)
    count = incident.event_counts.get(event, 1)
    verdict.facts = memory_verdict.holders(memory) + _captured(incident, memory.culprit)
    verdict.gist = [text for _, text in memory_verdict.holders(memory)]
    verdict.advice = memory_verdict.advice(memory)
    if memory.shape == "grew" and (line := dict(verdict.facts).get("Line")):
        # Advice goes onto the page that people share, so it leaves the file's folder out.
        verdict.advice[0] = f"Look at what is kept from {PureWindowsPath(line).name}."
    if event == "commit_limit":
        verdict.headline = f"Windows reached its commit limit{_raised_where(incident)}."
        verdict.advice.append("A larger paging file raises the commit limit.")
    elif event == "ray_oom_kill":
        threshold, limit = scope.kill_threshold_bytes, scope.limit_bytes
        ratio = threshold / limit if threshold and limit else 1
        low = f", over a kill threshold of only {size(threshold or 0)}" * memory_verdict.is_set_low(
            ratio
        )
        verdict.headline = f"Host memory ran out {where}, at {usage}{low}."
        verdict.gist.append(
            f"Ray killed {memory_verdict.killed(_of(incident, event), memory, count or 1)}."
        )
        if by_kernel := incident.event_counts.get("kernel_oom_kill"):
            killed = _processes(by_kernel)
            for largest in _of(incident, "kernel_oom_kill")[:1]:
                killed = who(largest) + (f" and {by_kernel - 1} more" if by_kernel > 1 else "")
            verdict.gist.append(f"That was not enough: the kernel then killed {killed}.")
            verdict.facts.append(("Kernel", verdict.gist[-1]))
        is_leak = memory.shape == "grew"
        verdict.advice.append(memory_verdict.about_threshold(ratio, limit or 0, is_leak))
    else:
        killed = _processes(count)
        verdict.headline = f"The kernel killed {killed} {where} for lack of memory, at {usage}."
        victims = "None of the processes watched ended, so it may have been outside Ray."
        if incident.victims:
            verb = "vanished" if incident.victims[0].inferred else "died"
            gone = memory_verdict.culprit_first(verdict.death.victims, memory)
            victims = f"{several(gone)} {verb} at that moment."
        verdict.gist.insert(0, victims)
        verdict.advice.append("`dmesg -T` on the node names the process that the kernel killed.")


def _captured(incident: Incident, process: Party | None, line: str = "Line") -> list[Fact]:
    """Returns the first line and the first holder that a capture of this process found."""
    forms = {
        "sites": (line, "{file}:{line}, in {function}"),
        "holders": ("Kept in", "{path}, a {type}"),
    }
    facts = []
    for capture in incident.captures:
        for key, (label, form) in forms.items():
            with contextlib.suppress(LookupError, TypeError):  # It found none.
                if process and capture["pid"] == process.pid:
                    facts.append((label, form.format_map(capture[key][0])))
    return facts


def _tell_gpu(verdict: Verdict, incident: Incident) -> None:
    """Words a GPU's error whose figures are unknown, by the victim's GPUs or the fullest one."""
    verdict.headline = f"GPU memory ran out{_raised_where(incident)}."
    own = {each.gpu for victim in incident.victims[:1] for each in victim.gpu_memory}
    cards = sorted(incident.gpus, key=lambda card: card.capacity_bytes - card.used_bytes)
    for card in [card for card in cards if card.gpu in own] or cards[:1]:
        holders = [
            (each.bytes, who(party(process), with_size=False))
            for process in incident.processes
            for each in process.gpu_memory
            if each.gpu == card.gpu
        ]
        text = f"GPU {card.gpu} had {size(card.used_bytes)} of {size(card.capacity_bytes)} in use"
        text += f"; {max(holders)[1]} held {size(max(holders)[0])}." if holders else "."
        verdict.facts.append(("Held by", text))
    verdict.gist = [text for _, text in verdict.facts[:1]]
    verdict.advice = [
        "Run `ray-memory-exporter explain` on the job's log: the error says how much was asked"
        " for, and the advice depends on it."
    ]


def _tell_disk(verdict: Verdict, incident: Incident) -> None:
    where = _raised_where(incident)
    verdict.headline = f"A write failed on a full disk{where}."
    if incident.event == "disk_full_warning":
        verdict.headline = f"A disk{where} is over Ray's threshold, so spilling to it would fail."
    verdict.advice = [
        "Free space there, or move the spill directory to a larger disk. Under Kubernetes, request"
        " ephemeral storage. Logs fill it too."
    ]
    is_warning = incident.event == "disk_full_warning"
    disks = [d for d in incident.disks if d.capacity_bytes and (d.is_rays or not is_warning)]
    disk = max(disks, key=lambda d: (d.has_failed, d.used_ratio - d.threshold_ratio), default=None)
    if disk is None:
        return
    failed = disk.has_failed and not is_warning
    if not (is_warning or disk.is_full):
        least = min(disks, key=lambda d: d.available_bytes)
        text = f"None in sight was still full. {least.device} ({least.path}) had the least room,"
        text += f" {size(least.available_bytes)}."
        verdict.advice = [
            "If the job saves there, it may have deleted what did not fit: keep fewer checkpoints."
            " Else run `df -h` and `df -i` on the node and the path that its error names."
        ]
    else:
        text = f"{disk.device} ({disk.path}) was {disk.used_ratio:.1%} full, with"
        text += f" {size(disk.available_bytes)} free"
        text += "." if disk.spill_bytes is None else f"; spill files held {size(disk.spill_bytes)}."
        if disk.writer and disk.burst_bytes:
            text += f" {disk.writer} wrote {size(disk.burst_bytes)} to it at a time."
        if failed and (disk.writer or not disk.is_rays):
            verdict.advice = [
                "Free space there: keep fewer checkpoints, or save them to a larger filesystem."
                " A save needs room for the whole new one before an old one goes."
            ]
    verdict.gist, verdict.facts = [text], [("Disk", text)]


def _tell_death(verdict: Verdict, incident: Incident) -> None:
    """Words a restart, a crash or a job's end, for which no resource is known to have run out."""
    where, victims, job, scope = (
        _where(incident),
        verdict.death.victims,
        incident.job,
        incident.scope,
    )
    named = (
        f": {several(victims, incident.event_counts.get('worker_crash', 0))}." if victims else "."
    )
    count = incident.event_counts.get(incident.event, 1)
    verdict.gist = [f"{'The first' if count > 1 else 'It'} {each.trend}." for each in victims[:1]]
    if incident.event == "guard_restart":
        verdict.headline = f"The guard restarted an actor {where}{named}"
        verdict.gist = [f"{incident.restart_reason} Its state is lost."]
        verdict.facts = [("Why", incident.restart_reason)]
        verdict.facts += _captured(incident, next(iter(victims), None))
        has_line = any(label == "Line" for label, _ in verdict.facts)
        where_to = "mend that line" if has_line else "`ray-memory-exporter why` shows its line"
        verdict.advice = [f"The leak is still there: {where_to}."]
        return
    if job and job.headline:
        verdict.headline, verdict.advice = job.headline, job.advice
        verdict.gist = [f"The job ended with status {job.exit_status} {where}."]
        return
    log = f"worker-*-{victims[0].pid}.err" if victims else "raylet.out"
    verdict.advice = [f"Read the end of {log} in the Ray session's logs folder."]
    if job:
        names = {-each.value: each.name for each in signal.Signals}
        verdict.headline = (
            f"The job died of {names.get(job.exit_status, 'a signal')} {where}{named}"
        )
        verdict.advice = []
    elif incident.event == "raylet_gone":
        nodes = ", ".join(raylet.node_id[:8] for raylet in incident.vanished_raylets[:3])
        verdict.headline = f"The raylet of node {nodes} {where} vanished without a clean stop."
        verdict.gist = []
    else:
        verdict.headline = f"{f'{count} workers' if count > 1 else 'A worker'} died {where}{named}"
    counter = incident.kernel_kill_counter
    verdict.gist += [_KERNEL_COUNTER[counter], f"Memory had peaked at {_usage(incident)}."]
    if counter == "unknown":
        verdict.advice.append("`dmesg -T | ray-memory-exporter explain` shows the kernel's kills.")
    elif (scope.peak_bytes or 0) > _NEAR * (scope.kill_threshold_bytes or float("inf")):
        verdict.advice.append(
            "Memory was nearly full, so look for a killer that the kernel does not count: earlyoom,"
            " systemd-oomd, a Kubernetes eviction or Slurm's own accounting."
        )
    else:
        verdict.advice.append(
            "It was no kill by Ray or the kernel for memory. Look for a crash in native code, or a"
            " SIGKILL from a person, a script or the scheduler."
        )


def _victims(incident: Incident, memory: MemoryUse | None) -> list[Fact]:
    culprit = memory and memory.culprit
    victims = incident.victims[:_LISTED]
    victims += [each for each in incident.victims[_LISTED:] if culprit and each.pid == culprit.pid]
    facts = [_fate(victim, memory, victim is victims[0]) for victim in victims]
    more = len(incident.victims) - len(victims) + incident.omitted_victims
    which = f"the first {len(incident.victims)}" if incident.omitted_victims else "all the"
    rest = ("And", f"{more} more. `explain --json` on the incident gives {which} pids.")
    return [*facts, rest] if more > 0 else facts


def _fate(victim: Victim, memory: MemoryUse | None, is_first: bool) -> Fact:
    """Returns the line on how one victim ended. `is_first` adds why Ray kills bystanders."""
    ended = party(victim)
    if victim.event not in _ENDED:
        return "Raised in", f"{who(ended, with_size=False)}."
    if memory:  # There its trend is told beside the others'.
        ended = next(filter(ended.includes, memory.users), ended)
    text = f"{who(ended)} {ended.trend}."
    if memory and memory.is_bystander(ended):
        text = f"{who(ended)}: a bystander."
        text += (
            f" {memory_verdict.NEWEST_FIRST}" if is_first and victim.event == "ray_oom_kill" else ""
        )
    elif memory and memory.peak and ended in memory.peak.processes and memory.shape == "peak":
        text = f"{who(ended)}, in that call."
    elif memory and ended in memory.blamed:
        text = f"{who(ended)}, which had been filling the memory."
    return _ENDED[victim.event], text


def _memory(incident: Incident, memory: MemoryUse | None) -> list[Fact]:
    scope, facts = incident.scope, []
    if incident.event not in ("gpu_oom", "commit_limit", "guard_restart"):
        facts.append(("Kernel", _KERNEL_COUNTER[incident.kernel_kill_counter]))
    text = f"Host memory had peaked at {_usage(incident)}"
    if scope.scope == "commit":
        text = f"The commit charge had peaked at {_usage(incident)}"
    elif scope.kill_threshold_bytes:
        text += f"; the kill threshold was {size(scope.kill_threshold_bytes)}"
    facts.append(("Memory", f"{text}."))
    # `memory` has a victim's size at its kill, which the other lines give too.
    processes = memory.users if memory else map(party, incident.processes)
    largest = sorted(processes, key=lambda each: -each.held)[:3]
    if largest and incident.event != "gpu_oom":
        facts.append(("Largest", f"{several(largest)}."))
    return facts
