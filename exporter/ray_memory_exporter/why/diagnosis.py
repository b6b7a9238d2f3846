"""Pure: from a recording to a finding.

Growth is looked for in the children, on the GPU, and in objects that the job holds or, failing
that, in memory that nothing holds. The largest of those is the finding.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from operator import itemgetter

from ray_memory_exporter.support.text import size
from ray_memory_exporter.why import suspects
from ray_memory_exporter.why.finding import ENDED, Child, Finding, Kind, Memory
from ray_memory_exporter.why.gain import Gain, gain_of, part_of
from ray_memory_exporter.why.recording import InsideRecording, Recording, Samples

_LEAST_HELD = 1 << 20  # A holder is measured exactly, so little is enough.
_LEAST_GROWTH = 3 << 20  # A process's own size wanders.
_ENOUGH = 0.25  # of a growth, for one cause to be named
_MOST_CHILDREN = 5


def diagnose(recording: Recording, pid: int, group: str) -> Finding:
    return _Diagnosis(recording, pid, group).run()


class _Diagnosis:
    def __init__(self, recording: Recording, pid: int, group: str) -> None:
        self._recording, self._outside = recording, recording.outside
        self._inside = inside = recording.inside or InsideRecording()
        self._notes: list[str] = []
        self._private = self._own_gain(self._outside.private)
        self._shared = gain_of(self._outside.shared)
        self._malloced = self._own_gain(self._measured("malloc_in_use"))
        self._children = gain_of(self._outside.all_children).steady_amount
        self._suspects = suspects.find_suspects(inside)
        # What `malloc` hands out rises more evenly than the heap, but may never be touched.
        private = self._private.steady_amount
        if self._private.amount >= _ENOUGH * self._malloced.steady_amount:
            private = private or self._malloced.steady_amount
        self._growth = private + self._shared.steady_amount
        relief = inside.relief
        self._blank = Finding(
            pid,
            group,
            round(recording.seconds, 1),
            0,
            "none",
            method=self._method(),
            first_call=self._first_call(),
            busy_lines=[f"{f.file}:{f.line} in {f.function}" for f in self._outside.busy_lines],
            collected_bytes=relief.collected if relief and relief.has_collected else None,
            trimmed_bytes=relief.trimmed if relief else None,
            has_agent=recording.inside is not None,
            no_agent_reason=recording.no_agent_reason,
            notes=self._notes,
        )

    def run(self) -> Finding:
        if self._outside.has_ended:
            self._notes.append(ENDED)
        elif self._recording.agent_problem:
            self._notes.append(f"The agent {self._recording.agent_problem}.")
        if self._inside.is_traced_by_job:
            self._notes.append("The job uses tracemalloc itself, so sites are only what it traces.")
        if not self._inside.can_walk:
            self._notes.append("The agent cannot look for holders in this build of Python.")
        if self._inside.relief and not self._inside.relief.has_collected:
            self._notes.append("With the collector off, a collection could spoil a CUDA graph.")
        findings = filter(
            None, (self._in_children(), self._on_gpu(), self._held() or self._unheld())
        )
        found = max(findings, key=lambda each: each.grew_bytes, default=None) or self._nothing()
        if found.first_call != "__init__":
            return found
        return replace(
            found, kind="loading", grew_bytes=found.grew_bytes or round(self._private.amount)
        )

    def _first_call(self) -> str | None:
        """Returns the method whose first call mostly ran. Titles show only a constructor."""
        calls = Counter(answer.get("first_call") for _, answer in self._inside.measures)
        if not calls:
            return "__init__" if (self._method() or "").endswith(".__init__") else None
        method: str | None = calls.most_common(1)[0][0]
        return method

    def _measured(self, name: str) -> Samples:
        return [(time, answer[name]) for time, answer in self._inside.measures if name in answer]

    def _own_gain(self, series: Samples) -> Gain:
        """Returns a series' gain, less the memory of the agent's tracer.

        It counts as steady only if it had begun in the first half, before tracing did.
        """
        if not self._inside.quiet_until:
            return gain_of(series)
        tracer = [(0.0, 0.0), *self._measured("tracer")]
        own = [
            (time, value - tracer[bisect_right(tracer, time, key=itemgetter(0)) - 1][1])
            for time, value in series
        ]
        whole, quiet = gain_of(own), gain_of(part_of(own, end=self._inside.quiet_until))
        return Gain(whole.amount, whole.is_steady and quiet.amount >= whole.amount / 6)

    def _method(self) -> str | None:
        gains, growth = self._outside.gains_by_call, self._private.amount
        call = max(gains, key=gains.__getitem__, default="")
        return call if call and growth >= _LEAST_HELD and gains[call] >= growth / 2 else None

    def _found(self, kind: Kind, growth: float, memory: Memory = "host") -> Finding:
        return replace(self._blank, kind=kind, grew_bytes=round(growth), memory=memory)

    def _in_children(self) -> Finding | None:
        if self._children < _LEAST_GROWTH:
            return None
        gains = [
            Child(child.pid, child.program, round(gain_of(child.memory).steady_amount))
            for child in self._outside.children
        ]
        gains.sort(key=lambda child: -child.grew_bytes)
        children = [child for child in gains[:_MOST_CHILDREN] if child.grew_bytes >= _LEAST_HELD]
        finding = replace(self._found("children", self._children), children=children, method=None)
        if gain_of(counts := self._outside.child_count).is_steady:
            note = f"Its children went from {counts[0][1]:.0f} to {counts[-1][1]:.0f} in number."
            return replace(finding, notes=[*self._notes, note])
        return finding

    def _held(self) -> Finding | None:
        """Returns a finding on objects that the job can still reach, if those grew enough."""
        found = [suspect for suspect in self._suspects if self._is_confirmed(suspect)]
        host = sum(suspect.gains["host"] for suspect in found)
        elsewhere = sum(suspect.gain for suspect in found) - host
        hidden = self._growth - host
        is_hidden = hidden > max(host, _LEAST_HELD) and any(suspect.opaque for suspect in found)
        if is_hidden and not self._is_garbage(hidden) and not self._is_allocators(hidden):
            suspects.add_hidden_gain(found, hidden)
            host += hidden
        # The holes that large temporaries leave between kept objects are part of that leak.
        enough = _ENOUGH / 2 if host >= self._malloced.steady_amount / 2 > 0 else _ENOUGH
        if host + elsewhere < max(_LEAST_HELD, enough * self._growth):
            return None
        for suspect in found if host > self._growth > 0 else ():  # Shared parts count too often.
            suspect.gains["host"] *= self._growth / host
        shown = suspects.largest(found)
        holders = [suspect.as_holder() for suspect in shown]
        memory = holders[0].memory
        growth = (self._growth or host) if memory == "host" else elsewhere
        sites = suspects.sites_of(shown, self._inside)
        return replace(self._found("retained", growth, memory), holders=holders, sites=sites)

    def _is_confirmed(self, suspect: suspects.Suspect) -> bool:
        """Whether the process as a whole bears out a holder's growth.

        A few walks can mistake a cycle for a climb, and objects may only have changed holders.
        """
        host = suspect.gains["host"]
        if host < suspect.gain / 2:
            return suspect.never_fell or gain_of(self._measured("gpu_in_use")).is_steady
        if self._growth >= _LEAST_HELD:
            return True
        gained = max(self._private.amount + self._shared.amount, self._malloced.amount)
        is_net_gain = gained >= _ENOUGH * host or gain_of(self._all_held()).amount >= host / 2
        return suspect.never_fell and is_net_gain

    def _all_held(self) -> Samples:
        return [
            (time, sum(holder["host"] for holder in holders if not holder["parent"]))
            for time, holders in self._inside.walks
        ]

    def _unheld(self) -> Finding | None:
        """Returns a finding on growth that no holder explains, if there is any."""
        inside, growth = self._inside, self._growth
        if growth < _LEAST_GROWTH:
            return None
        if not inside.quiet_until or not inside.measures:
            is_shared = self._shared.steady_amount > growth / 2
            where = "shared memory, outside Ray's object store" if is_shared else "private memory"
            return replace(self._found("unknown", growth), notes=[*self._notes, f"It is {where}."])
        sites = suspects.traced_sites(inside, growth)
        late = gain_of(part_of(self._outside.private, inside.quiet_until)).amount
        is_pythons = suspects.traced_gain(inside) >= _ENOUGH * min(late or growth, growth / 2)
        if self._is_garbage(growth):
            return replace(self._found("garbage", growth), sites=sites)
        if self._is_allocators(growth):
            pins = suspects.largest(self._suspects)
            holders, sites = [pin.as_holder() for pin in pins], suspects.sites_of(pins, inside)
            return replace(self._found("allocator", growth), holders=holders, sites=sites)
        if any(answer.get("was_cut") for _, answer in inside.measures):
            note = "No holder was found, and the job is too busy to be traced for long unasked."
            return replace(self._found("unknown", growth), notes=[*self._notes, note])
        if not is_pythons:
            return self._found("native", growth)
        if inside.relief and inside.relief.has_collected:
            note = "No holder was found: it may be inside an extension, or too deep to reach."
            return replace(self._found("retained", growth), sites=sites, notes=[*self._notes, note])
        if inside.can_walk and not inside.measures[-1][1]["collects"]:
            note = "The collector is off and nothing holds these objects. No collection was tried."
            return replace(self._found("garbage", growth), sites=sites, notes=[*self._notes, note])
        note = "Python objects grow, but no holder was found. Only a collection can tell more."
        return replace(self._found("unknown", growth), sites=sites, notes=[*self._notes, note])

    def _is_garbage(self, growth: float) -> bool:
        return bool((relief := self._inside.relief) and relief.collected >= growth / 2)

    def _is_allocators(self, growth: float) -> bool:
        """Whether the growth is memory that was freed, and that `malloc` has kept.

        A trim alone proves little, since it also returns the room of any large temporary.
        """
        if self._malloced.steady_amount >= _ENOUGH * growth:
            return False
        # Each temporary fills the free room for a moment, so only the whole heap has a floor.
        parts = zip(self._measured("malloc_in_use"), self._measured("malloc_free"), strict=True)
        heap = self._own_gain([(time, used + free) for (time, used), (_, free) in parts])
        trimmed = self._inside.relief.trimmed if self._inside.relief else 0
        return max(heap.amount - self._malloced.amount, trimmed) >= growth / 2

    def _on_gpu(self) -> Finding | None:
        """Returns a finding on growth in PyTorch's CUDA figures that no holder explains."""
        in_use, after = self._measured("gpu_in_use"), self._inside.after_relief
        growth = gain_of(in_use).steady_amount
        if growth < _LEAST_GROWTH:
            reserved = gain_of(self._measured("gpu_reserved")).steady_amount
            return self._found("allocator", reserved, "gpu") if reserved >= _LEAST_GROWTH else None
        if sum(suspect.gains["gpu"] for suspect in self._suspects) >= growth / 2:
            return None
        lowest = min(value for _, value in in_use[-len(in_use) // 8 :])
        sites = suspects.traced_sites(self._inside, growth)
        if lowest - after.get("gpu_in_use", lowest) >= growth / 2:
            return replace(self._found("garbage", growth, "gpu"), sites=sites)
        graphs = [replace(each, gains=dict(each.gains)) for each in self._suspects if each.opaque]
        if not graphs and (graph := suspects.unmeasured_graph(self._inside)):
            holders = [replace(graph, grew_bytes=round(growth))]
            return replace(self._found("retained", growth, "gpu"), holders=holders, sites=sites)
        if not graphs:
            return replace(self._found("unknown", growth, "gpu"), sites=sites)
        suspects.add_hidden_gain(graphs, growth, "gpu")  # what autograd saved for a backward pass
        return replace(
            self._found("retained", growth, "gpu"),
            holders=[graph.as_holder() for graph in suspects.largest(graphs)],
            sites=suspects.sites_of(suspects.largest(graphs), self._inside),
        )

    def _nothing(self) -> Finding:
        gained = self._private.amount + self._shared.amount
        if gained >= 4 * _LEAST_GROWTH:
            self._notes.append(f"It gained {size(gained)}, but not steadily.")
        small = [
            each for each in self._suspects if each.has_more_entries and each.gain < _LEAST_HELD
        ]
        for suspect in suspects.largest(small)[:1]:
            gain, path = size(suspect.gain), suspect.latest["path"]
            self._notes.append(f"{path} gained {gain}, which is too little to judge by.")
        return replace(self._blank, method=None)
