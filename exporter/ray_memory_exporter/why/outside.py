"""Watches one process and its children through /proc, on a thread of its own."""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Mapping

from ray_memory_exporter.attribution.memory import Inherited, charged_sizes
from ray_memory_exporter.model.families import by_parent
from ray_memory_exporter.model.readings import Details, Process, ProcessKey, Readings
from ray_memory_exporter.ray.programs import describe
from ray_memory_exporter.sources.process_table import read_small
from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.sources.worker_memory import sizes_in
from ray_memory_exporter.why.recording import ChildRecording, OutsideRecording

_SAMPLES, _FASTEST_SAMPLING = 4000, 0.01  # of the process itself
_SAMPLES_PER_SWEEP = 20  # A sweep reads every process, to find the children.
_MOST_CHILDREN = 200
# Ray gives a worker this title for the length of each call.
_CALL = re.compile(rb"ray::(?!IDLE)(\w+\.\w+|[a-z_]\w*)")


class OutsideWatch:
    """A context manager. `elapsed` gives the seconds since the capture began."""

    def __init__(
        self, key: ProcessKey, procfs: str, seconds: float, elapsed: Callable[[], float]
    ) -> None:
        self.recording = OutsideRecording()
        self._key, self._folder, self._elapsed = key, f"{procfs}/{key[0]}", elapsed
        self._procfs = Procfs(procfs)
        self._interval = max(_FASTEST_SAMPLING, seconds / _SAMPLES)
        self._details: dict[ProcessKey, Details] = {}
        self._children: dict[ProcessKey, ChildRecording] = {}
        self._inherited: Inherited = {}
        self._call = ""
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)

    def __enter__(self) -> "OutsideWatch":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._is_stopped = True
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                if len(self.recording.private) % _SAMPLES_PER_SWEEP == 0:
                    self._sweep()
                self._sample()
                time.sleep(self._interval)
        except (OSError, LookupError):
            self.recording.has_ended = True

    def _sample(self) -> None:
        if (found := sizes_in(read_small(f"{self._folder}/statm"))) is None:
            raise ProcessLookupError
        title = _CALL.match(read_small(f"{self._folder}/cmdline", size=256))
        private, call = found[0], title[1].decode() if title else ""
        if samples := self.recording.private:
            # Across a change of call, a gain is the new call's and a fall is the old one's.
            gain = private - int(samples[-1][1])
            cause = (call or self._call) if gain > 0 else (self._call or call)
            gains = self.recording.gains_by_call
            gains[cause] = gains.get(cause, 0) + gain
        self._call = call
        samples.append((self._elapsed(), private))

    def _sweep(self) -> None:
        processes = self._procfs.processes()
        parent = processes[self._key[0]]
        if parent.key != self._key:
            raise ProcessLookupError
        children = descendants(parent, processes, self._procfs, self._details)
        family = {process.pid: process for process in (parent, *children)}
        segments = {}
        for process in family.values():
            with contextlib.suppress(OSError):
                segments[process.key] = self._procfs.segments(process.pid) if process.shared else {}
        readings = Readings(0, 0, 0, processes=family, segments=segments)
        sizes, self._inherited = charged_sizes(readings, self._inherited)
        now, recording = self._elapsed(), self.recording
        recording.shared.append((now, sizes[parent.key] - parent.anonymous))
        recording.all_children.append((now, sum(sizes[child.key] for child in children)))
        recording.child_count.append((now, len(children)))
        for child in children:
            if child.key not in self._children and len(self._children) < _MOST_CHILDREN:
                program = self._details[child.key].program
                self._children[child.key] = ChildRecording(child.ray_pid, program)
                recording.children.append(self._children[child.key])
            if known := self._children.get(child.key):
                known.memory.append((now, sizes[child.key]))


def descendants(
    parent: Process,
    processes: Mapping[int, Process],
    procfs: Procfs,
    details: dict[ProcessKey, Details],
) -> list[Process]:
    """Returns a process's descendants, without Ray's own, and adds each to `details`."""
    children, family = by_parent(processes.values()), [parent]
    for member in family:
        for child in children.pop(member.pid, ()):
            with contextlib.suppress(OSError):
                if child.key not in details:
                    details[child.key] = describe(child.name, procfs.command(child.pid), {})
                if child.name != "raylet" and not details[child.key].ray_program:
                    family.append(child)
    return family[1:]
