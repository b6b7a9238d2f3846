"""The leak benchmark. Run it from the repository's root as `python -m benchmarks.leaks`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from benchmarks.leaks import detectors, fit, score, sets
from benchmarks.leaks.node import Scenario
from benchmarks.leaks.real import real
from ray_memory_exporter.forecast.fitted import RULE


def report(scenarios: Iterable[Scenario]) -> None:
    """A made-up scenario is judged by the rule that was fitted without its family."""
    rows: dict[str, dict[str, list[score.Outcome]]] = {"family": {}, "set": {}, "detector": {}}
    for s in scenarios:
        rule = fit.left_out(s.family) if s.family in sets.SET_OF else RULE
        outcome = score.judge(s, detectors.forecast(s, rule))
        names = s.family, sets.SET_OF.get(s.family, "real"), "forecast"
        for table, name in zip(rows.values(), names, strict=True):
            table.setdefault(name, []).append(outcome)
        for name, rival in detectors.COMMON_RULES.items():
            rows["detector"].setdefault(name, []).append(score.judge(s, rival(s)))
    for title, table in rows.items():
        print(score.summary(title, table))


def whole_number(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.leaks", description=__doc__)
    modes = parser.add_subparsers(dest="set", required=True)
    families = {"all": list(sets.SET_OF), **sets.SETS}
    for name in families:
        mode = modes.add_parser(name, help=f"score the families of the set `{name}`")
        mode.add_argument("first_seed", type=whole_number)
        mode.add_argument("count", type=whole_number, help="seeds a family")
    modes.add_parser("real", help="score a folder of real series").add_argument("folder", type=Path)
    modes.add_parser("fit", help="fit the forecast's rule, and write it").add_argument(
        "cache", type=Path, help="a folder for the climbs; empty it after a change to the forecast"
    )
    args = parser.parse_args()
    if args.set == "fit":
        fit.main(args.cache)
    elif args.set != "real":
        seeds = range(args.first_seed, args.first_seed + args.count)
        report(sets.scenario(family, seed) for family in families[args.set] for seed in seeds)
    elif (args.folder / "index.csv").is_file():
        report(real(args.folder))
    else:
        parser.error(f"there is no index.csv in {args.folder}")


if __name__ == "__main__":
    main()
