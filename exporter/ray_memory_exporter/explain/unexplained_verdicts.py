"""Explains a log that shows no resource running out: what it does show, and where to look next."""

import textwrap

from ray_memory_exporter.deaths.death import Party
from ray_memory_exporter.deaths.verdict import Verdict, several
from ray_memory_exporter.explain.evidence import Evidence, first
from ray_memory_exporter.explain.judge import LoggedDeath

_KERNEL = (
    "On its node, `dmesg -T | ray-memory-exporter explain` shows whether the kernel killed it."
    " Under Kubernetes see `kubectl describe pod`; under Slurm, `sacct -j JOB`."
)
_WATCH = "Run ray-memory-exporter beside the next run: it keeps each worker's size and growth."
_FAILED_CHECK = "Search the library's issues for that message, and try its newest release."
_CLUES = {
    "collective_timeout": "A collective operation timed out ({}): another rank hung or died first.",
    "segfault": "A process crashed with a segmentation fault ({}).",
    "sigkill": "Exit code 137 ({}) only means SIGKILL, whoever sent it.",
    "impossible_allocation": (
        "The request for over 1 EB of GPU memory ({}) is a garbled size, probably from a failed"
        " collective operation."
    ),
    "failed_write": "PyTorch failed to write a file ({}): check whether that disk is full.",
    "three_guesses": 'Ray\'s mention of the "OOM killer" is a guess, printed for any sudden death.',
    "kubernetes_guess": "Ray adds its hint about pod memory limits to any such exit in Kubernetes.",
}


def worker(death: LoggedDeath, evidence: Evidence) -> Verdict:
    findings = evidence.findings()
    deaths = death.findings
    shown_by = first(deaths, "worker_terminated", "worker_crashed", "child_died") or deaths[0]
    dead = death.ended or ((death.raiser,) if death.raiser else ())
    subject = f"{len(dead)} workers" if len(dead) > 1 else "A worker"
    verdict = Verdict(death, f"{subject} died, and the log does not show why.", shown_by)
    if dead:
        verdict.facts.append(("Died", several(dead) + "."))
    verdict.facts += _clues(evidence)
    verdict.advice = [_own_log(dead[0] if dead else None), _KERNEL, _WATCH]

    finished = first(findings, "run_finished")
    if first(findings, "sigterm") and not first(findings, "three_guesses"):
        verdict.headline = (
            f"{subject} died of a SIGTERM, and the log does not show why it was sent."
        )
        verdict.advice = [
            "Out-of-memory killers send SIGKILL, not SIGTERM. Look for a time limit, a preemption,"
            " a scale-down, a deleted pod or `ray stop`."
        ]
        if finished:
            verdict.headline = (
                f"{subject} ended on SIGTERM, and no resource is shown to be at fault."
            )
            verdict.advice = [
                f"Probably nothing: the run had printed its final metrics ({finished.place}), and"
                " successful runs often end this way."
            ]
    elif failed := first(deaths, "actor_failed_to_start"):
        verdict.headline = "An actor died of an exception in its constructor, not of a resource."
        verdict.shown_by = failed
        verdict.facts += last_exception(evidence)
        verdict.advice = ["Read that exception's traceback."]
    elif intended := first(findings, "ended_on_purpose"):
        verdict.headline = "An actor was ended by its own program, not for lack of a resource."
        verdict.shown_by = intended
        verdict.advice = ["Keep its handle alive, and call ray.kill only when its work is done."]
    elif first(findings, "collective_timeout"):
        verdict.advice[:1] = [
            "Find the rank that stopped first: read the other workers' logs from before the"
            " timeout, and set NCCL_DEBUG=INFO."
        ]
    elif bus_error := first(deaths, "bus_error"):
        verdict.headline = f"{subject} died of a SIGBUS, and the log does not show why."
        verdict.shown_by = bus_error
        verdict.advice[:1] = [
            "A SIGBUS often means that /dev/shm, which holds Ray's object store, is full or smaller"
            " than the store: check `df -h /dev/shm`. A mapped file that was cut short does it too."
        ]
    elif first(deaths, "failed_check"):
        verdict.headline = f"{subject} died of a failed check, with no resource shown at fault."
        verdict.advice = [_FAILED_CHECK]
    elif failed := first(deaths, "engine_failed"):
        verdict.headline = "An inference engine died, with no resource shown at fault."
        verdict.shown_by, verdict.advice = failed, ["Read the engine's traceback below that line."]
        verdict.facts += last_exception(evidence)
    elif abort := next((each for each in deaths if "SIGABRT" in each.sighting.excerpt), None):
        verdict.headline = f"{subject} aborted itself (SIGABRT), with no resource shown at fault."
        verdict.shown_by, verdict.advice = abort, verdict.advice[:1]
        verdict.facts += [("Last error", text) for text in [abort.sighting.above] if text]
    elif first(findings, "segfault"):
        verdict.headline = f"{subject} died, and the log shows no resource running out."
        verdict.advice = [
            "Read the stack below the fault: it names the native library. Check that its build"
            " matches your PyTorch and CUDA."
        ]
    return verdict


def node(death: LoggedDeath, evidence: Evidence) -> Verdict:
    shown_by = first(death.findings, "missed_heartbeats") or death.findings[0]
    verdict = Verdict(
        death, "A node died, and the log does not show why.", shown_by, _clues(evidence)
    )
    if death.ended:
        verdict.facts.insert(0, ("Died", f"{several(death.ended)}, with the node."))
    if shown_by.name == "missed_heartbeats":
        verdict.facts.append(("Note", 'Ray\'s "OOM, preempted node, etc." is a list of guesses.'))
    if abort := first(death.findings, "daemon_abort", "daemon_crash"):
        headline = "A node died: Ray's raylet or GCS crashed, with no resource shown at fault."
        check = first(evidence.findings(), "failed_check")  # which says more than a stack's frame
        return Verdict(death, headline, check or abort, verdict.facts, [_FAILED_CHECK])
    verdict.advice = [
        "On that node, run `ray-memory-exporter explain /tmp/ray/session_latest` and"
        " `dmesg -T | ray-memory-exporter explain`.",
        "If it is gone, ask its manager: `kubectl describe pod`, `sacct -j JOB`, or your cloud's"
        " record of preemptions.",
    ]
    return verdict


def nothing(death: LoggedDeath, evidence: Evidence) -> Verdict:
    verdict = Verdict(
        death,
        "`explain` recognised nothing fatal in this log. The run may still have died, of something"
        " whose message it does not know.",
    )
    verdict.facts = last_exception(evidence)
    if evidence.last_alarm and evidence.last_alarm != evidence.last_exception:
        place, text = evidence.last_alarm
        verdict.facts.append(("Last error", f"{text} ({place})"))
    verdict.facts += _clues(evidence)
    if evidence.last_exception:
        verdict.advice = ["Read that exception's traceback."]
        if first(evidence.findings(), "disk_warning"):
            verdict.advice.append(
                "If it failed to write under Ray's folder, free that disk or move the folder:"
                " `ray start --temp-dir`."
            )
    elif (stuck := first(evidence.findings(), "unschedulable")) and not evidence.outlived(stuck):
        headline = "Nothing died: the job waits for resources that no node has."
        advice = "`ray status` shows what is asked for. Ask for less, or add a node that has it."
        return Verdict(death, headline, stuck, advice=[advice])
    else:
        verdict.advice = [
            "If the run did die, give `explain` the end of the driver's output, the node's"
            " /tmp/ray/session_latest folder, or the output of `dmesg -T`."
        ]
    return verdict


def _own_log(process: Party | None) -> str:
    pid = process.pid if process else "PID"
    return f"Read the end of its own log, /tmp/ray/session_latest/logs/worker-*-{pid}.err."


def _clues(evidence: Evidence) -> list[tuple[str, str]]:
    findings = evidence.findings()
    seen = ((text, first(findings, name)) for name, text in _CLUES.items())
    notes = [text.format(finding.place) for text, finding in seen if finding]
    if evidence.remark:
        place, text = evidence.remark
        quoted = textwrap.shorten(text.removeprefix("... "), 70, placeholder=" ...")
        notes.append(f'"{quoted}" ({place}) reads as a remark, not a log line, so it is not used.')
    return [("Note", note) for note in notes]


def last_exception(evidence: Evidence) -> list[tuple[str, str]]:
    if not evidence.last_exception:
        return []
    place, text = evidence.last_exception
    return [("Exception", f"{text} ({place})")]
