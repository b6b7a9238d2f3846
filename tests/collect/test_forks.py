"""Real forks that copy their parent's pages, against the kernel's exact figure."""

import re
import signal
import sys

import pytest

from harness.clock import FakeClock
from harness.sandbox import wait_for
from ray_memory_exporter.attribution.memory import charged_sizes
from ray_memory_exporter.collect.forks import Forks
from ray_memory_exporter.model.readings import Readings
from ray_memory_exporter.sources.procfs import Procfs

# It forks three times. At SIGUSR1 each of the four takes its part, and prints a line.
FAMILY = """
import mmap, os, signal
MIB = 1 << 20
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
{before}
is_parent = all(os.fork() for _ in range(3))
os.write(1, b"forked\\n")
signal.sigwait([signal.SIGUSR1])
if is_parent:
    {parent}
else:
    {fork}
os.write(1, b"done\\n")
signal.pause()
"""
STRINGS = "data = [str(n) * 9 for n in range(1_000_000)]"
BLOCK = "data = bytearray(b'x') * (150 * MIB)"
WALK = "sum(map(len, data))"
CASES = {
    "idle": (BLOCK, "pass", "pass"),
    "forks read a list": (STRINGS, "pass", WALK),
    "the parent reads a list": (STRINGS, WALK, "pass"),
    "forks write scattered pages": (BLOCK, "pass", "data[::16384] = bytes(len(data) // 16384)"),
    "all grow": (BLOCK, "more = b'y' * (150 * MIB)", "more = b'y' * (120 * MIB)"),
    "the parent replaces it": (BLOCK, "data = bytearray(b'y') * (150 * MIB)", "pass"),
    "the parent moves it": (BLOCK, "data += bytes(MIB)", "pass"),
    "forks fault and keep nothing": (BLOCK, "pass", "all(b'y' * (40 * MIB) for _ in range(8))"),
    "forks read untouched memory": (
        f"{BLOCK}; zeros = mmap.mmap(-1, 200 * MIB, mmap.MAP_PRIVATE)",
        "pass",
        "zeros[::4096]",
    ),
}


class Family:
    def __init__(self, sandbox, case):
        before, parent, fork = CASES[case]
        code = FAMILY.format(before=before, parent=parent, fork=fork)
        self.sandbox, self.process = sandbox, sandbox.start(sys.executable, "-Ic", code)
        wait_for(lambda: self.process.output == "forked\n" * 4, "the forks")
        self.system, self.clock = Procfs(str(sandbox.path("/proc"))), FakeClock()
        self.forks, self._inherited = Forks(self.system, self.clock), {}

    def act(self):
        self.sandbox.kill(-self.process.pid, signal.SIGUSR1)
        wait_for(lambda: self.process.output.endswith("done\n" * 4), "their work")

    def sweep(self):
        """The bytes that the four are blamed for."""
        self.clock.advance(60)
        processes = {pid: each for pid, each in self.system.processes().items() if pid > 1}
        self.forks.start(processes)
        wait_for(lambda: not self.forks.probe.busy, "the spot checks", interval=0.01)
        assert not self.forks.probe.problem
        readings = Readings(0, 0, 0, processes=processes, overlaps=self.forks.overlaps)
        sizes, self._inherited = charged_sizes(readings, self._inherited)
        return sum(sizes.values())

    def truth(self):
        rollups = self.sandbox.path("/proc").glob("[0-9]*/smaps_rollup")
        texts = (path.read_text() for path in rollups if path.parent.name != "1")
        return sum(int(re.search(r"Pss_Anon: +(\d+)", text)[1]) << 10 for text in texts)


@pytest.mark.parametrize("case", CASES)
def test_a_family_is_blamed_for_what_it_holds_whenever_it_is_first_seen(sandbox, case):
    family = Family(sandbox, case)
    assert family.sweep() == pytest.approx(family.truth(), rel=0.1)
    family.act()
    seen_throughout = family.sweep()
    family.forks, family._inherited = Forks(family.system, family.clock), {}
    seen_late = family.sweep()
    assert [seen_throughout, seen_late] == pytest.approx([family.truth()] * 2, rel=0.1)


def test_a_quiet_family_is_checked_once_and_a_costly_check_postpones_the_next(sandbox):
    family, checked = Family(sandbox, "forks read a list"), []
    check_pages = family.system.check_pages

    def costly(pid, *arguments):
        checked.append(pid)
        family.clock.advance(0, cpu=0.25)
        return check_pages(pid, *arguments)

    family.system.check_pages = costly
    family.sweep()
    family.act()
    family.sweep()
    assert len(checked) == 4
    for _ in range(10):
        family.sweep()
    assert len(checked) == 8
