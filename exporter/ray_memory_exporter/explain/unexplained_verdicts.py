"""Explains a log that shows no resource running out: what it does show, and where to look next."""

import re
import textwrap

from ray_memory_exporter.deaths.verdict import Fact, Verdict, several, who
from ray_memory_exporter.explain.done import RUN
from ray_memory_exporter.explain.evidence import Evidence, Finding, first
from ray_memory_exporter.explain.judge import LoggedDeath, signal_of
from ray_memory_exporter.explain.meanings import FEWER_OBJECTS
from ray_memory_exporter.explain.resource_verdicts import during_a_save

_WATCH = f"Run the job under {RUN}: it records each worker's size, and the kernel's kills."
_FAILED_CHECK = "Search the library's issues for that message, and try its newest release."
_FIRST_RANK = (
    "Find the rank that stopped first: read the other workers' logs from before that moment."
    " Set NCCL_DEBUG=INFO for the next run."
)
# Clues that are worth a note beside any verdict, by signature. {} is the line.
_NOTES = {
    "collective_timeout": "A collective operation timed out ({}): another rank hung or died first.",
    "peer_lost": "A rank lost its peer ({}), which only follows from another rank's end.",
    "sigkill": "A SIGKILL, or exit code 137 ({}), does not say who sent it.",
    "impossible_allocation": (
        "The request for over 1 EB of GPU memory ({}) is a garbled size, probably from a failed"
        " collective operation."
    ),
    "failed_write": "PyTorch failed to write a file ({}): check whether that disk is full.",
    "network_error": "A connection between ranks failed ({}): check the network between nodes.",
    "cancelled": "Slurm cancelled the job ({}).",
    "launcher_ends_ranks": "torchrun sends SIGTERM to all ranks ({}) once one of them has failed.",
    "unschedulable": "Work was waiting for resources ({}): `ray status` shows which.",
    "three_guesses": 'Ray\'s mention of the "OOM killer" is a guess, printed for any sudden death.',
    "kubernetes_guess": "Ray adds its hint about pod memory limits to any such exit in Kubernetes.",
}
# The headline and advice for a death whose manner is known, by the signature that shows it.
_ENDINGS = {
    "sigterm": (
        "{} died of a SIGTERM, and the log does not show why it was sent.",
        "Out-of-memory killers send SIGKILL, not SIGTERM. Look for a time limit, a preemption,"
        " a scale-down, a deleted pod or `ray stop`.",
    ),
    "actor_failed_to_start": (
        "An actor died of an exception in its constructor, with no resource shown at fault.",
        "Read that exception's traceback.",
    ),
    "ended_on_purpose": (
        "An actor was ended by its own program, not for lack of a resource.",
        "If the program was cleaning up, the cause is an earlier error. Otherwise keep the actor's"
        " handle alive, and call ray.kill only when its work is done.",
    ),
    "collective_timeout": (
        "{} gave up waiting for other ranks, and the log does not show what held them up.",
        _FIRST_RANK,
    ),
    "engine_failed": (
        "An inference engine died, with no resource shown at fault.",
        "Read the engine's own traceback. The errors of its callers only follow from it.",
    ),
    "engine_timeout": (
        "An inference engine died waiting for one of its workers, with no resource shown at fault.",
        "Find the worker that hung or died: read their logs from before the timeout, and check the"
        " network between their nodes. A longer timeout helps only if a step takes that long.",
    ),
}
_ENDINGS |= {"sigterm_received": _ENDINGS["sigterm"], "engine_lost": _ENDINGS["engine_failed"]}
# Deaths of which only a survivor tells, with no pid whose log could be read.
_REPORTS = {
    "actor_unavailable": (
        "An actor stopped answering, and the log does not show why. Most often its process or its"
        " node has died.",
        "`ray list actors --detail` says whether it is dead, and gives its node and pid.",
    ),
    **dict.fromkeys(
        ("engine_failed", "engine_lost"),
        (
            "An inference engine died, and the log does not show why.",
            "Read the engine's own output, and its workers', around this error.",
        ),
    ),
    "owner_lost": (
        "The process that owned an object or an actor ended, and the log does not show why.",
        "The owner is the driver or worker that called .remote() or ray.put. If it only finished,"
        " keep it alive until its objects have been used.",
    ),
}
# Failures in which nothing is known to have died.
_WITHOUT_A_DEATH = {
    "runtime_env_failed": (
        "Ray could not set up a runtime environment.",
        "Read why in /tmp/ray/session_latest/logs/runtime_env_setup-*.log.",
    ),
    "raylet_unreachable": (
        "A process could not reach its node's raylet, which may have died as it started.",
        "Run `ray-memory-exporter explain /tmp/ray/session_latest` there. On a shared node, set"
        " num_cpus to what you were given: Ray starts a worker for each CPU that it sees.",
    ),
    "object_lost": (
        "Ray lost an object, and the log does not show why. Most often a node has died.",
        "`ray list nodes` shows dead nodes. Run `ray-memory-exporter explain"
        " /tmp/ray/session_latest` on the first of them.",
    ),
    "failed_write": (
        "PyTorch failed to write a file, and the log does not show why.",
        "Most often the disk or your quota is full: check `df -h`, `df -i` and `quota` there.",
    ),
    "network_error": (
        "A connection between ranks failed, and the log shows no resource running out.",
        "Check that the nodes reach each other by the interface that NCCL chose"
        " (NCCL_SOCKET_IFNAME, NCCL_IB_HCA), and that no rank had died.",
    ),
    "cancelled": (
        "Slurm cancelled the job.",
        "`sacct -j JOB` shows who cancelled it, or that it was preempted.",
    ),
}
# Sudden deaths, such as the kernel's kills. Any later message only follows from them.
_SILENT = ("three_guesses", "sigkill", "killed_in_a_shell", "child_died")
# Deaths of a data loader or of a launcher's rank, for which Ray keeps no log.
_OUTSIDE_RAY = ("child_died", "sigkill")
# Messages that a survivor writes about another process.
_BY_A_SURVIVOR = ("worker_lost", "actor_died", "actor_unavailable", "owner_lost", "engine_lost")
_SAME_BUILDS = "check that its build matches your PyTorch, CUDA and driver."
_BY_SIGNAL = {
    "SIGBUS": "A SIGBUS often means that /dev/shm, which holds Ray's object store, is full or"
    " smaller than the store: check `df -h /dev/shm`. A truncated mapped file does it too.",
    "SIGILL": "A library was built for a newer CPU than this node's. The stack names it.",
}
_TRACEBACK_LINES = 200  # An exception that comes later than this after a clue is another matter.
_GAVE_UP = re.compile(r"Timeout|[Tt]imed out|placement group|[Rr]esources")


def worker(death: LoggedDeath, evidence: Evidence) -> Verdict:
    """Returns the verdict on a worker's death: its crash, another known ending, or neither."""
    deaths = death.findings
    shown_by = first(deaths, "worker_terminated", "worker_crashed", "child_died")
    shown_by = shown_by or next((f for f in deaths if "RayTaskError" not in str(f)), deaths[0])
    verdict = Verdict(death, "", shown_by)
    if death.ended:
        verdict.facts.append(("Died", several(death.ended) + "."))
    elif death.raiser:
        is_caller = all(f.name in _BY_A_SURVIVOR for f in deaths)
        verdict.facts.append(("Raised in" if is_caller else "Died", who(death.raiser) + "."))
    subject = f"{len(death.ended)} workers" if len(death.ended) > 1 else "A worker"
    ending = death.crash or _ending(evidence, death.outlived)
    if death.crash:
        _tell_crash(verdict, subject, death.crash, evidence)
    elif ending:
        _tell_ending(verdict, subject, ending, evidence)
    else:
        verdict.headline = f"{subject} died, and the log does not show why."
        verdict.facts += last_exception(evidence) or _last_error(death, evidence)
        verdict.facts += during_a_save(death, evidence)
        verdict.advice = _where_to_look(death)
        reports = [f for f in deaths if f.name != "actor_died"]
        report = first(reports, *_REPORTS)
        if report and all(f.name in _REPORTS for f in reports) and not death.ended:
            verdict.headline, verdict.advice[0] = _REPORTS[report.name]
    verdict.facts += notes(
        evidence, *(name for name in _NOTES if not ending or name != ending.name)
    )
    verdict.facts += _remark(evidence)
    return verdict


def _last_error(death: LoggedDeath, evidence: Evidence) -> list[Fact]:
    """Returns the last alarming line of the first to die, or what a failed engine passed on."""
    if first(death.findings, "engine_failed") and evidence.exceptions:
        return [("Exception", str(evidence.exceptions[0]))]
    said = (evidence.alarms.get(each.pid) for each in death.ended[:1])
    return [("Last error", str(each)) for each in said if each]


def _tell_crash(verdict: Verdict, subject: str, crash: Finding, evidence: Evidence) -> None:
    signal, words = signal_of(crash), crash.sighting.last_words
    is_check = "Check failed" in crash.sighting.excerpt
    what = "a failed check" if is_check else f"a {signal}"
    verdict.headline = f"{subject} crashed with {what}, and no resource is shown at fault."
    verdict.shown_by = crash
    verdict.facts += [("Last error", text) for text in words] or last_exception(evidence)
    if is_check:
        verdict.advice = [_FAILED_CHECK]
    elif signal in _BY_SIGNAL:
        verdict.advice = [_BY_SIGNAL[signal]]
    elif words:
        verdict.advice = [f"Start from that error. If it names a library, {_SAME_BUILDS}"]
    else:
        verdict.advice = [f"The stack below the signal names the native library: {_SAME_BUILDS}"]


def _tell_ending(verdict: Verdict, subject: str, ending: Finding, evidence: Evidence) -> None:
    name, errors = ending.name, evidence.own_exceptions()
    since = [each for each in errors if each.place.line >= ending.place.line] or errors[-1:]
    # In a chain of exceptions the first is the root, and the last often has the better words.
    shown = {each.text.partition(":")[0]: each for each in since[:1] + since[-1:]}
    if name.startswith("engine") and any("Timeout" in each for each in shown):
        name = "engine_timeout"
    headline, advice = _ENDINGS[name]
    verdict.headline, verdict.advice = headline.format(subject), [advice]
    verdict.shown_by = verdict.shown_by if name == "sigterm" else ending
    verdict.facts += [("Exception", str(each)) for each in shown.values()]
    if name.startswith("sigterm") and (finished := first(evidence.findings(), "run_finished")):
        verdict.headline = f"{subject} ended on SIGTERM, and no resource is shown at fault."
        verdict.advice = [
            f"Probably nothing: the run had finished its work ({finished.place}), and successful"
            " runs often end this way."
        ]


def _ending(evidence: Evidence, outlived: bool) -> Finding | None:
    """Returns what tells how the first worker ended, unless it went without a word."""
    # An engine with no exception of its own tells nothing: it lost a worker, or was killed.
    ignored = [] if evidence.own_exceptions() else ["engine_failed", "engine_lost"]
    findings = evidence.findings()
    ignored += ["sigterm_received"] if first(findings, "launcher_ends_ranks") else []
    for finding in findings:
        if finding.sighting.level == "warning" or evidence.outlived(finding) != outlived:
            continue
        if finding.name in _SILENT:
            return None
        if finding.name in _ENDINGS and finding.name not in ignored:
            return finding
    return None


def _where_to_look(death: LoggedDeath) -> list[str]:
    pid = death.ended[0].pid if death.ended else None
    own_log = f"/tmp/ray/session_latest/logs/worker-*-{pid or 'PID'}.err"
    finding = "" if pid else " `ray list actors --detail` gives a dead actor's node and pid."
    is_rays = not pid or any(f.name not in _OUTSIDE_RAY for f in death.findings if f.sighting.ended)
    return [
        *[f"Read the end of its own log, {own_log}.{finding}"] * is_rays,
        f"On {_node(death) or 'its node'}, `dmesg -T | ray-memory-exporter explain` shows whether"
        " the kernel killed it. Under Kubernetes see `kubectl describe pod`; under Slurm,"
        " `sacct -j JOB`.",
        _WATCH,
    ]


def _node(death: LoggedDeath) -> str | None:
    """Returns the address of the node on which the first death was."""
    pid = death.ended[0].pid if death.ended else None
    about_it = (f.sighting for f in death.findings if f.sighting.numbers.get("pid") in (None, pid))
    addresses = (each.words.get("node", "") for each in about_it)
    return next((each for each in addresses if re.fullmatch(r"[\w.:-]{3,60}", each)), None)


def node(death: LoggedDeath, evidence: Evidence) -> Verdict:
    shown_by = first(death.findings, "missed_heartbeats") or death.findings[0]
    facts = [("Died", f"{several(death.ended)}, with the node.")] if death.ended else []
    facts += notes(evidence, *_NOTES) + _remark(evidence)
    if shown_by.name == "missed_heartbeats":
        facts.append(("Note", 'Ray\'s "OOM, preempted node, etc." is a list of guesses.'))
    if abort := first(death.findings, "daemon_abort", "daemon_crash"):
        headline = "A node died: Ray's raylet or GCS crashed, with no resource shown at fault."
        check = first(evidence.findings(), "failed_check")  # which says more than a stack's frame
        return Verdict(death, headline, check or abort, facts, [_FAILED_CHECK])
    if alive := first(death.findings, "missed_health_checks"):
        headline = "A node was given up for dead while it still ran: it missed Ray's health checks."
        advice = [
            "Look for what stalled it or the head: the network, starved CPUs, or swapping. A higher"
            " RAY_health_check_failure_threshold on the head gives it longer."
        ]
        return Verdict(death, headline, alive, facts, advice)
    advice = [
        f"On {_node(death) or 'that node'}, run `ray-memory-exporter explain"
        " /tmp/ray/session_latest` and `dmesg -T | ray-memory-exporter explain`.",
        "If it is gone, ask its manager: `kubectl describe pod`, `sacct -j JOB`, or your cloud's"
        " record of preemptions.",
    ]
    return Verdict(death, "A node died, and the log does not show why.", shown_by, facts, advice)


def nothing(death: LoggedDeath, evidence: Evidence) -> Verdict:
    """Returns the verdict on a log with no death: a wait, a known failure or an exception."""
    findings = evidence.findings()
    last = next(reversed(evidence.own_exceptions() or evidence.exceptions), None)
    errors, error = ([("Exception", str(last))], last.text) if last else ([], "")
    waiting = _waiting(evidence)
    # An exception that comes after the wait is what ended the job, unless it only gives up waiting.
    if waiting and (not last or last.place.line <= waiting.place.line or _GAVE_UP.search(error)):
        advice = [
            "`ray status` shows what is asked for and what is free. Ask for less, end the actors"
            " that hold it, or add a node that has it. Each task or bundle must fit on one node."
        ]
        if "'node:" in waiting.sighting.excerpt:
            advice.append("It asks for a node by its address: check that Ray knows it by that one.")
        headline = "The job was waiting for resources that no node had free. No worker died."
        return Verdict(death, headline, waiting, errors, advice)

    recent = [f for f in findings if not last or last.place.line - f.place.line < _TRACEBACK_LINES]
    failed = first((f for f in recent if not evidence.outlived(f)), *_WITHOUT_A_DEATH)
    clues = notes(evidence, *(name for name in _NOTES if not failed or name != failed.name))
    verdict = Verdict(death, "", failed, errors + clues + _remark(evidence))
    if "RayTaskError(OutOfMemoryError)" in error:
        verdict.headline = "Memory ran out, but the log ends before it says whether on host or GPU."
        verdict.advice = [
            "Give `explain` that traceback down to its last line. If it ends in PyTorch, a GPU was"
            " full; if it ends in ray.get, Ray killed a worker for lack of RAM."
        ]
    elif failed:
        verdict.headline, *verdict.advice = _WITHOUT_A_DEATH[failed.name]
    elif errors:
        verdict.headline = "The log ends in an exception, which `explain` ties to no resource."
        is_echo = first(findings, "peer_lost", "impossible_allocation")
        verdict.advice = [_FIRST_RANK if is_echo else "Read that exception's traceback."]
    else:
        verdict.headline = (
            "`explain` recognised nothing fatal in this log. The run may still have died, of"
            " something whose message it does not know."
        )
        verdict.facts[:0] = [("Last error", str(each)) for each in [*evidence.alarms.values()][-1:]]
        verdict.advice = [
            "If the run did die, give `explain` the end of the driver's output, the node's"
            " /tmp/ray/session_latest folder, or the output of `dmesg -T`."
        ]
        verdict.advice += [FEWER_OBJECTS] if first(findings, "spilling") else []
    return verdict


def _waiting(evidence: Evidence) -> Finding | None:
    """Returns the last word that work waits for resources, unless the run then went on."""
    seen = [f for f in evidence.findings() if f.name in ("unschedulable", "run_finished")]
    is_last = seen and seen[-1].name == "unschedulable" and not evidence.outlived(seen[-1])
    return seen[-1] if is_last else None


def notes(evidence: Evidence, *names: str) -> list[Fact]:
    """Returns the clues of these names that the run did not outlive."""
    findings = [f for f in evidence.findings() if not evidence.outlived(f)]
    seen = ((_NOTES[name], first(findings, name)) for name in names)
    return [("Note", text.format(finding.place)) for text, finding in seen if finding]


def _remark(evidence: Evidence) -> list[Fact]:
    if not (remark := evidence.remark):
        return []
    quoted = textwrap.shorten(remark.sighting.excerpt.removeprefix("... "), 70, placeholder=" ...")
    said = f'"{quoted}" ({remark.place}) reads as a remark, not a log line, so it is not used.'
    return [("Note", said)]


def last_exception(evidence: Evidence) -> list[Fact]:
    return [("Exception", str(each)) for each in evidence.own_exceptions()[-1:]]
