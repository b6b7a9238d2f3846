"""Explains limits that are easily taken for a lack of memory: threads, open files and time."""

from ray_memory_exporter.explain.decision import Decision
from ray_memory_exporter.explain.evidence import Evidence
from ray_memory_exporter.explain.story import Story, whereabouts


def threads(decision: Decision, evidence: Evidence) -> Story:
    limits = (finding.sighting.numbers.get("limit") for finding in decision.shown_by)
    figure = next((f" of {limit:,.0f}" for limit in limits if limit), "")
    headline = f"A thread or a process could not be started: the limit{figure} on them was reached."
    advice = [
        "Raise `ulimit -u` before Ray starts. In a container, raise the pids limit: the kubelet's"
        " podPidsLimit, or `docker run --pids-limit`.",
        "Or use fewer: Ray starts a worker for each CPU that it sees, so set num_cpus, and"
        " OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1.",
    ]
    return Story(headline, decision.shown_by[0], whereabouts(decision), advice)


def files(decision: Decision, evidence: Evidence) -> Story:
    advice = [
        "Run `ulimit -n 65536` before Ray starts, on every node. Sockets count as files.",
        "If it came late in the run, something is never closed: watch `ls /proc/PID/fd | wc -l`.",
    ]
    if any("in system" in finding.sighting.excerpt for finding in decision.shown_by):
        advice[0] = "The limit is the whole node's, not `ulimit -n`: raise the sysctl fs.file-max."
    headline = "A file or a socket could not be opened: the limit on open files was reached."
    return Story(headline, decision.shown_by[0], whereabouts(decision), advice)


def time(decision: Decision, evidence: Evidence) -> Story:
    finding = decision.shown_by[0]
    where = "activeDeadlineSeconds" if finding.name == "kubernetes_deadline" else "--time in Slurm"
    advice = [
        f"Ask for more time ({where}), or save checkpoints and resume.",
        "If it should have finished, look for a hang where its output stops.",
    ]
    headline = "The job reached its time limit, and its scheduler ended it."
    return Story(headline, finding, whereabouts(decision), advice)
