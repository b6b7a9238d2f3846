"""Which processes descend from which, and which were forked and so may share pages."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from ray_memory_exporter.model.readings import Process, ProcessKey


def families(processes: Mapping[int, Process]) -> Iterable[list[Process]]:
    """Returns the processes that may share anonymous pages, oldest first in each family."""
    eldest: dict[ProcessKey, Process] = {}
    found: dict[ProcessKey, list[Process]] = {}
    for fork, source in forks_with_sources(processes):
        first = eldest[fork.key] = eldest.get(source.key, source)
        found.setdefault(first.key, [first]).append(fork)
    return found.values()


def forks_with_sources(processes: Mapping[int, Process]) -> Iterator[tuple[Process, Process]]:
    """Yields each fork, oldest first, with the process whose pages it was given."""
    forks = sorted((p for p in processes.values() if p.forked), key=birth_order)
    oldest: dict[Hashable, Process] = {}
    if images := {fork.image for fork in forks if fork.image}:
        for process in sorted(
            (p for p in processes.values() if p.image in images), key=birth_order
        ):
            oldest.setdefault(image_of(process), process)
    for fork in forks:
        source = processes.get(fork.parent)
        if not source or source.image != fork.image or source.started > fork.started:
            source = oldest.get(image_of(fork))  # An orphan shares with its oldest relative.
        if source is not None and source is not fork:
            yield fork, source


def by_parent(processes: Iterable[Process]) -> dict[int, list[Process]]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    return children


def with_descendants(first: Process, children: dict[int, list[Process]]) -> list[Process]:
    """Returns a process and then its descendants, which it takes out of `children`."""
    found = [first]
    for process in found:
        # On Windows an orphan keeps its parent's pid, which a later process can be given.
        found += (each for each in children.pop(process.pid, ()) if each.started >= process.started)
    return found


def birth_order(process: Process) -> tuple[float, bool, int]:
    return process.key[1], process.forked, process.key[0]


def image_of(process: Process) -> tuple[int, str, int]:
    return process.image, process.pid_namespace, process.user.uid
