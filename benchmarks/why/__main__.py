"""python -m benchmarks.why SET [CASE...]: runs a set of leaks under `run`, and scores `why`.

Each leak runs in a real Ray actor, beside a temporary of 50 times what a step keeps. An answer is
right if its kind, its first site and its first holder all are.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from harness import workload
from harness.sandbox import Sandbox

HERE = Path(__file__).parent
PROGRAM = [sys.executable, "-m", "ray_memory_exporter"]


def mistakes(result, source):
    """Which of the kind, the first site and the first holder are wrong."""
    truth, found = result["truth"], result["found"]
    if found is None:
        return ["no answer"]
    marker = re.compile(rf"# site: .*\b{result['case']}\b")
    lines = [n for n, line in enumerate(source.read_text().splitlines(), 1) if marker.search(line)]
    ends = [truth["holder"]] if isinstance(truth["holder"], str) else truth["holder"]
    site, holder = (next(iter(found[key]), {}) for key in ("sites", "holders"))
    checks = {
        "kind": found["kind"] == truth["kind"],
        "site": not lines or (site.get("file") == str(source) and site["line"] in lines),
        "holder": not ends or holder.get("path", "").endswith(tuple(ends)),
    }
    return [name for name, is_right in checks.items() if not is_right]


def describe(found):
    if found is None:
        return ""
    site = "".join(f"{each['function']}:{each['line']}" for each in found["sites"][:1])
    holder = "".join(each["path"] for each in found["holders"][:1])
    gain = f"{found['grew_bytes'] / 2**20:.0f} MiB in {found['seconds']:.0f} s"
    return f"{found['kind']:<10}{gain:<18}{site:<18}{holder}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=sorted(path.stem for path in HERE.glob("*_set.py")))
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--at-once", type=int, default=6)
    parser.add_argument("--python", default=workload.PYTHON, help="the job's interpreter")
    parser.add_argument("--unasked", metavar="SECONDS", help="score captures that nobody asked for")
    parser.add_argument("--load", nargs="+", default=[], metavar="MODULE", help="in each actor")
    args = parser.parse_args()
    why = [*PROGRAM, "why", "--json", "--seconds=20"]
    if args.unasked:
        why = [sys.executable, str(HERE / "unasked.py"), args.unasked]
    source = HERE / f"{args.set}.py"
    with Sandbox() as sandbox:
        options = {
            "cases": args.cases,
            "at_once": args.at_once,
            "why": why,
            "load": args.load,
            "ray": {"_temp_dir": str(sandbox.dir / "ray")},
        }
        command = *PROGRAM, "run", "--", args.python, source, json.dumps(options)
        output = sandbox.run(*command, timeout=1800, env={"OMP_NUM_THREADS": "1"})
    results = [json.loads(line) for line in re.findall(r"^RESULT (.*)", output, re.MULTILINE)]
    for result in results:
        result["wrong"] = mistakes(result, source)
        verdict = ", ".join(result["wrong"]) or "right"
        print(f"{result['case']:<20}{verdict:<20}{describe(result['found'])}")
    for title, is_healthy in ("leaks", False), ("healthy actors", True):
        cases = [each for each in results if (each["truth"]["kind"] == "none") == is_healthy]
        print(f"{sum(not each['wrong'] for each in cases)} of {len(cases)} {title} all right")


main()
