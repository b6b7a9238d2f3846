"""The leak benchmark. Run it from the repository's root as `python -m benchmarks.leaks`."""

import argparse
import resource
import shutil
from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import islice
from pathlib import Path

from benchmarks.leaks import cost, score
from benchmarks.leaks.alerts import Detector
from benchmarks.leaks.baselines import BASELINES
from benchmarks.leaks.families import FAMILIES, HARD_FATAL, HARD_HEALTHY, HEALTHY, LEAKING, scenario
from benchmarks.leaks.model import shipped_rules
from benchmarks.leaks.node import Scenario
from benchmarks.leaks.real import real
from benchmarks.leaks.replay import compare, replay
from benchmarks.leaks.series import DAY, HOUR, STEP

SHIPPED = "shipped rules"
DETECTORS: dict[str, Detector] = {**BASELINES, SHIPPED: shipped_rules}
SETS = {"main": LEAKING | HEALTHY, "hard": HARD_FATAL | HARD_HEALTHY}
TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"
BATCH = 14  # scenarios in one promtool run, which shares the cost of parsing each query


def judge_all(
    names: Iterable[str], scenarios: Iterable[Scenario]
) -> dict[str, list[score.Outcome]]:
    results: dict[str, list[score.Outcome]] = {name: [] for name in names}
    for s in scenarios:
        for name, rows in results.items():
            rows.append(score.judge(s, DETECTORS[name](s)))
    return results


def synthetic(families: Iterable[str], args: argparse.Namespace) -> Iterator[Scenario]:
    seeds = range(args.first_seed, args.first_seed + args.count)
    return (scenario(family, seed) for family in families for seed in seeds)


def run_set(args: argparse.Namespace) -> None:
    results = judge_all(args.detector or DETECTORS, synthetic(SETS[args.mode], args))
    print(score.summary(results))
    name, rows = list(results.items())[-1]
    print(f"### {name}\n\n{score.by_family(rows)}")


def run_real(args: argparse.Namespace) -> None:
    for title, peak in (("As recorded", 0.0), ("Healthy nodes shrunk to peak at 85%", 0.85)):
        results = judge_all(args.detector or DETECTORS, real(args.folder, peak))
        print(f"### {title}\n\n{score.summary(results)}")
        name, rows = list(results.items())[-1]
        for r in rows:
            if r.leaking or r.false or r.excused:
                print(
                    f"- {name} on {r.family}: lead {r.lead / HOUR:.1f} h ({r.warning:.0%}), "
                    f"false {r.false}, excused {r.excused}"
                )
        print()


def replay_cost(s: Scenario) -> float:
    """Roughly: promtool pays at every evaluation for each process that ever lived."""
    return len(s.used) * (1 + len(s.processes) / 1000)


def run_replay(args: argparse.Namespace) -> None:
    scenarios = [
        s
        for family in args.family or FAMILIES
        for s in nsmallest(args.cheapest or args.count, synthetic([family], args), key=replay_cost)
    ]
    if args.folder:
        scenarios += [s for s in real(args.folder) if s.truth.leaking]
    queue = iter(sorted(scenarios, key=lambda s: len(s.used)))
    head = ["scenario", "days", "firing in both", "only model", "only Prometheus"]
    print(score.table([*head, "warning", "culprit", "false"], []), end="", flush=True)
    while batch := list(islice(queue, args.batch)):
        role = "task" if args.tasks else "actor"
        for s, alerts in zip(batch, replay(find("promtool"), batch, role, args.gaps), strict=True):
            same, out = compare(shipped_rules(s), alerts), score.judge(s, alerts)
            cells = [
                f"{s.family} {s.seed}",
                f"{len(s.used) * STEP / DAY:.2f}",
                *map(str, (same.both, same.only_model, same.only_prometheus)),
                f"{out.warning:.0%}" if out.leaking else "-",
                {True: "right", False: "wrong", None: "-"}[out.culprit],
                str(out.false),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"\npromtool used {used.ru_utime + used.ru_stime:.0f} CPU-seconds.")


def run_cost(args: argparse.Namespace) -> None:
    print(cost.measure(find("prometheus"), find("promtool"), args.nodes))


def find(program: str) -> str:
    if found := shutil.which(program) or shutil.which(program, path=TOOLS):
        return found
    raise SystemExit(f"{program} is not installed: run scripts/fetch-tools.sh prometheus")


def at_least(least: int):
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def series_folder(text: str) -> Path:
    if not Path(text, "index.csv").is_file():
        raise argparse.ArgumentTypeError(f"no index.csv in {text}")
    return Path(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.leaks", description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    for name, text, run in (
        ("main", "score the 8 leaking and 10 healthy families", run_set),
        ("hard", "score the 5 hard fatal and 3 hard healthy families", run_set),
        ("real", "score a folder of real series", run_real),
        ("replay", "compare the model with the rule file, under promtool", run_replay),
        ("cost", "time the rules on a Prometheus server", run_cost),
    ):
        mode = modes.add_parser(name, help=text)
        mode.set_defaults(run=run)
        if name in ("main", "hard", "replay"):
            mode.add_argument("first_seed", type=at_least(0))
            mode.add_argument("count", type=at_least(1), help="seeds a family")
        if name in ("main", "hard", "real"):
            mode.add_argument("--detector", action="append", choices=DETECTORS, help="default: all")
        if name in ("real", "replay"):
            mode.add_argument(
                "--folder", type=series_folder, required=name == "real", help="of real series"
            )
    mode = modes.choices["replay"]
    mode.add_argument("--family", action="append", choices=FAMILIES, help="default: all")
    mode.add_argument("--cheapest", type=at_least(1), help="only this many seeds of each family")
    mode.add_argument("--batch", type=at_least(1), default=BATCH, help="scenarios in one run")
    mode.add_argument("--tasks", action="store_true", help="as task workers, not actors")
    mode.add_argument("--gaps", action="store_true", help="with missed scrapes and restarts")
    modes.choices["cost"].add_argument("nodes", type=at_least(1), nargs="+")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
