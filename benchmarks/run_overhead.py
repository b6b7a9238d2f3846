"""What does `run` cost a job? Each job is timed in turns with it and without it.

python -m benchmarks.run_overhead [PAIRS]
"""

import os
import re
import statistics
import sys
from pathlib import Path

from harness.sandbox import Sandbox

RUN = f"{Path(sys.executable).with_name('ray-memory-exporter')} run --"
# It times itself, so the start of `run` is counted only in the first figure.
PRINTS_100_MB = """
import sys, time
start = time.perf_counter()
for step in range(1_000_000):
    print(f"step {step:7} loss {1 / (step + 1):.6f} reward {step % 7}".ljust(99, "."))
sys.stdout.flush()
print("took", time.perf_counter() - start, file=sys.stderr)
"""


def took(sandbox, command):
    output = sandbox.run("bash", "-c", f"unset PYTHONUNBUFFERED; TIMEFORMAT='took %R'; {command}")
    return float(re.search(r"took (\S+)", output)[1])


def in_turns(sandbox, command, pairs):
    """Pairs of seconds: with `run` in the place of `{}`, and without."""
    for turn in range(pairs):
        order = (RUN, "") if turn % 2 else ("", RUN)  # A steady drift cancels.
        seconds = {wrapper: took(sandbox, command.format(wrapper)) for wrapper in order}
        yield seconds[RUN], seconds[""]


def main(pairs):
    with Sandbox() as sandbox:
        (sandbox.dir / "prints.py").write_text(PRINTS_100_MB)
        took(sandbox, f"time {RUN} true")  # Python compiles the package once.
        added = [on - off for on, off in in_turns(sandbox, "time {} /bin/true", pairs)]
        print(f"run -- true adds {statistics.median(added):.2f} s, and at most {max(added):.2f} s")
        for name, end in (("a file", "> out; rm out"), ("a pipe", f"| cat > {os.devnull}")):
            times = list(in_turns(sandbox, f"{{}} python prints.py {end}", pairs))
            changes = [on / off - 1 for on, off in times]
            print(
                f"100 MB to {name}: {statistics.mean(changes):+.1%}, standard error"
                f" {statistics.stdev(changes) / pairs**0.5:.1%}, of"
                f" {statistics.mean(off for _, off in times):.2f} s"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 12)
