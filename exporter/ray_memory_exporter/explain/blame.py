"""Who filled the host's memory, who was a bystander, and what to try.

A log has only sizes. An incident also knows who grew, and growth counts for more than size.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ray_memory_exporter.explain.verdict import Fact, Party, several, who
from ray_memory_exporter.text import size

Shape = Literal["grew", "unknown", "partial", "outlier", "even", "unexplained", "mixed"]

NEWEST_FIRST = "Ray kills the newest work, not the largest."

_ALIKE = 0.6  # of the largest user's size
_LEAST_RISE = 0.1  # of the largest user's size: a smaller rise did not fill the node
_NEW_WORKER_BYTES = 64 << 20  # what any worker gains by starting
_MOST_GROWERS = 2  # More than these, of one group, are that group's growth.
_LOW_THRESHOLD = 0.85
_RAY_SYSTEM = re.compile(r"gcs_server|raylet|dashboard|DashboardAgent|log_monitor")
_IN_THE_JOB = re.compile(r"ray[:_]|VLLM::|sglang::|$")
_CHECKPOINT = "save|checkpoint|ckpt"
# Advice by what the culprit is called.
_BY_NAME = {
    _CHECKPOINT: "It was saving a checkpoint, which is a peak: leave headroom, or save in pieces.",
    "replay|buffer": "If it is a replay buffer, lower its capacity.",
    "env|sandbox|reward|verif|judge|grade|tool": (
        "If it runs or parses model output, move that into a subprocess with a memory cap and a"
        " hard kill. A timeout inside the process is not enough."
    ),
    "vllm|enginecore": (
        "vLLM: leave 0.7.x if you are on it; with images, try disable_mm_preprocessor_cache."
    ),
    "taskrunner|driver": (
        "A driver can keep the pages of batches it has sent: call malloc_trim(0) or preload"
        " jemalloc. With verl, set VERL_DATAPROTO_SERIALIZATION_METHOD=numpy."
    ),
    "ray::idle": (
        "An idle worker keeps what its last task held: @ray.remote(max_calls=1) frees it."
    ),
}
_BY_ROLE = {
    "unattributed": "Look outside the job: another tenant, files in tmpfs or /dev/shm, or the"
    " kernel.",
    "object_store": "Lower object_store_memory, or leave room for all of it beside the workers.",
}
_BY_SHAPE = {
    "even": "Equal workers mean that the job does not fit: add nodes or RAM, run fewer workers on"
    " each node, or shrink the batch.",
    "unexplained": "Look for the rest in shared memory (the object store, /dev/shm, CUDA-pinned"
    " offload buffers), in many small processes, or in another container on the host.",
    "mixed": "Run fewer tasks at once (ask for more CPUs or `memory` for each), or add RAM.",
}


@dataclass(frozen=True)
class Blame:
    shape: Shape
    users: Sequence[Party]  # largest first
    used: float | None
    growers: Sequence[Party] = ()  # one or two processes, or a group

    @property
    def largest(self) -> Sequence[Party]:
        """The largest user and those of about its size."""
        return [each for each in self.users if each.held >= _ALIKE * self.users[0].held]

    @property
    def culprit(self) -> Party | None:
        """The process that stands behind it. None if the memory went elsewhere."""
        if not self.growers:
            return self.users[0] if self.users and self.shape != "unexplained" else None
        first = self.growers[0]
        members = (each for each in self.users if each.group == first.group)
        return first if first.pid is not None else next(members, None)

    def is_bystander(self, victim: Party) -> bool:
        if any(_includes(grower, victim) for grower in self.growers):
            return False
        if self.growers:
            return victim.held < self.growers[0].held / 2
        if not self.users or victim.bytes is None:
            return False
        if self.shape == "unexplained" and self.used:
            return victim.held < (self.used - _sum(self.users)) / 4
        return victim.held < self.users[0].held / 2


def blame(
    processes: Sequence[Party], used: float | None, groups: Sequence[Party] = (), whole: bool = True
) -> Blame:
    """`whole` is false if larger processes than these may be missing."""
    users = sorted(processes, key=lambda each: -each.held)
    if growers := _growers(users, groups):
        return Blame("grew", users, used, growers)
    if not users or not whole:
        return Blame("partial" if users else "unknown", users, used)
    # A log lists ten processes, but an incident knows the sum of all that it saw.
    listed = max(_sum(users), _sum([each for each in groups if each.role not in _BY_ROLE]))
    largest = Blame("unknown", users, used).largest
    rest = users[len(largest) :]
    stands_out = len(largest) <= 3 and (not rest or largest[-1].held >= 2 * rest[0].held)
    # Three alike with nothing else of any size are the job itself, not three strays.
    whole_job = len(largest) == 3 and _sum(largest) > 0.9 * listed
    if stands_out and not whole_job and _sum(largest) >= 0.2 * (used or listed):
        return Blame("outlier", users, used)
    # Ray's table ends before ten of a kind do.
    many_alike = len(largest) >= 10 and len({p.name.partition(".")[0] for p in largest}) == 1
    if used and listed < 0.5 * used and not many_alike:
        return Blame("unexplained", users, used)
    return Blame("even" if len(largest) >= 3 else "mixed", users, used)


def _sum(parties: Sequence[Party]) -> float:
    return sum(party.held for party in parties)


def _includes(whole: Party, process: Party) -> bool:
    return whole.group == process.group and whole.pid in (None, process.pid)


def _growers(users: Sequence[Party], groups: Sequence[Party]) -> Sequence[Party]:
    """Growth is judged by its amount: by its rate, any process that has just started would win."""
    least = max(_NEW_WORKER_BYTES, _LEAST_RISE * users[0].held if users else 0)
    ranked = sorted(users, key=lambda each: -each.rise)
    growers = [each for each in ranked if each.rise >= max(least, ranked[0].rise / 2)]
    group = max(groups, key=lambda each: each.rise, default=None)
    if group and group.rise >= least:
        is_all_of_it = len(growers) > _MOST_GROWERS and _includes(group, growers[0])
        if is_all_of_it or group.rise >= 2 * sum(each.rise for each in growers[:_MOST_GROWERS]):
            return [group]
    return growers[:_MOST_GROWERS]


def holders(blamed: Blame) -> list[Fact]:
    """Sentences on who filled the memory."""
    if blamed.growers:
        return [("Grew", f"{who(each)} {each.trend}.") for each in blamed.growers]
    if not blamed.users:
        return []
    top, largest, used = blamed.users[0], blamed.largest, blamed.used
    rest = blamed.users[len(largest) :]
    if blamed.shape == "partial":
        text = f"The largest that the log names is {who(top)}. Others may be larger."
    elif blamed.shape == "outlier":
        share = f"{_sum(largest) / used:.0%} of all in use" if used else "the most"
        text = f"{several(largest)} held {share}."
        text += f" The next largest held {size(rest[0].held)}." if rest else ""
    elif blamed.shape == "even":
        text = (
            f"{len(largest)}{'' if rest else ' or more'} processes of about the same size held"
            f" {size(largest[-1].held)} and up; none stands out. The largest is {who(top)}."
        )
    elif blamed.shape == "unexplained" and used:
        text = (
            f"The largest processes held only {size(_sum(blamed.users))} of the {size(used)}, so"
            f" most of it was elsewhere. The largest is {who(top)}."
        )
    else:
        text = f"{several(blamed.users[:3])} held the most. None stands out."
    return [("Held by", text + (f" {who(top, False)} {top.trend}." if top.trend else ""))]


def culprit_first(victims: Sequence[Party], blamed: Blame) -> Sequence[Party]:
    """So that its own death is never hidden in "and 2 more"."""
    culprit = blamed.culprit
    if culprit and len(victims) > 3:
        return sorted(victims, key=lambda victim: victim.pid != culprit.pid)
    return victims


def killed(victims: Sequence[Party], blamed: Blame, count: int = 0) -> str:
    """`A (pid 1) and B (pid 2), 1 of them a bystander`."""
    count, innocent = max(count, len(victims)), sum(map(blamed.is_bystander, victims))
    culprit = blamed.culprit
    text = several(culprit_first(victims, blamed), count)
    if innocent and innocent == count:
        return f"{text}, {'all bystanders' if count > 1 else 'a bystander'}"
    if innocent:
        return f"{text}, {innocent} of them {'bystanders' if innocent > 1 else 'a bystander'}"
    if count == 1 and culprit and victims and victims[0].pid == culprit.pid:
        if blamed.growers:
            return f"{text}, which had been filling the memory"
        return f"{text}, the largest user itself" if blamed.shape == "outlier" else text
    return text


def advice(blamed: Blame, in_the_job: Sequence[int | None] = ()) -> list[str]:
    """`in_the_job` has pids that are the job's, whatever they are called."""
    if blamed.shape in _BY_SHAPE:
        if blamed.shape != "even":
            return [_BY_SHAPE[blamed.shape]]
        saving = re.search(_CHECKPOINT, blamed.users[0].name, re.IGNORECASE)
        offloading = "Offloading and engine sleep copy GPU state to host memory: turn them down."
        return [_BY_SHAPE["even"], _BY_NAME[_CHECKPOINT] if saving else offloading]
    if blamed.shape not in ("grew", "outlier"):
        return by_name(blamed)
    first = (blamed.growers or blamed.users)[0]
    pid = first.pid
    if pid is None:
        return [
            _BY_ROLE.get(first.role)
            or "The whole group grew: look at what each of its processes keeps, and whether they"
            " are ever released. If it was still loading, the job does not fit."
        ]
    is_stranger = not first.role and not _IN_THE_JOB.match(first.name) and pid not in in_the_job
    if first.role == "system" or (is_stranger and _RAY_SYSTEM.search(first.name)):
        return [f"pid {pid} is part of Ray: upgrade it, or submit fewer, larger tasks."]
    if first.role == "other" or is_stranger:
        return [
            f"pid {pid} is not a Ray worker, so Ray cannot kill it. If it is not your driver or a"
            " child of your job, stop it or give it a memory limit."
        ]
    if first.mostly_children:
        return [f"Look at the child processes of pid {pid}: they held most of its memory."]
    if first.trend and not blamed.growers:
        return [f"pid {pid} did not climb, so the job may not fit: shrink it, or add RAM."]
    return [f"Look at what pid {pid} keeps.", *by_name(blamed)]


def by_name(blamed: Blame) -> list[str]:
    name = blamed.culprit.name if blamed.culprit else ""
    if name.startswith("/"):  # a path says nothing: `/opt/env/bin/python`
        return []
    return [text for words, text in _BY_NAME.items() if re.search(words, name, re.IGNORECASE)][:1]


def is_set_low(threshold_ratio: float) -> bool:
    return threshold_ratio < _LOW_THRESHOLD


def about_threshold(ratio: float) -> str:
    if is_set_low(ratio):
        return f"Check RAY_memory_usage_threshold: it is {ratio:.3g} here, and 0.95 by default."
    return "Do not raise Ray's threshold: that only hands the kill to the kernel."
