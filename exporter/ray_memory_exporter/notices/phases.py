"""A job's phases, and the warning that one will soon not fit, in words."""

from ray_memory_exporter.forecast.outlook import Phase
from ray_memory_exporter.support.text import duration, size

# By how many calls still fit.
ORDINALS = (
    "",
    "second",
    "third",
    "fourth",
    "fifth",
    "sixth",
    "seventh",
    "eighth",
    "ninth",
    "tenth",
)


def phase_name(phase: Phase) -> str:
    """Returns `WorkerDict.save_checkpoint (rank 0)`, with the pid where no rank is known."""
    labels = phase.process.labels
    name = phase.method if labels.role == "task" else f"{labels.group}.{phase.method}"
    if not phase.method:  # Who wrote to a disk can be known without the call.
        name = "A task" if labels.role == "task" else labels.group
    if phase.ranks > 1:
        return f"{name} ({phase.ranks} {'ranks' if phase.rank else 'processes'})"
    if labels.role == "task":
        return name
    return f"{name} (rank {phase.rank})" if phase.rank else f"{name} (pid {labels.pid})"


def phase_text(phase: Phase) -> str:
    """Returns what a phase adds, and whether its next calls fit."""
    text = f"{phase_name(phase)} adds {size(phase.rise)}"
    text += f", and {size(phase.growth)} more each time." if phase.growth else "."
    if phase.spare < 0:
        return f"{text} The next call will not fit: it is {size(-phase.spare)} short."
    text += f" The next call fits, with {size(phase.spare)} to spare."
    if phase.calls_left is None:
        return text
    if phase.calls_left < len(ORDINALS):
        return f"{text} The {ORDINALS[phase.calls_left]} from now will not."
    return f"{text} About {phase.calls_left} more will."


def phase_pace(phase: Phase, now: float) -> str:
    """Returns how often it comes, or when it came if it has come only once."""
    if phase.period:
        return f"The call comes about every {duration(phase.period)}."
    return f"The call was made once, {duration(max(0.0, now - phase.last_began))} ago."
