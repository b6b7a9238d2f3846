"""The leak benchmark. Run it from the repository's root as `python -m benchmarks.leaks`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from benchmarks.leaks import devices, families, field, score, unseen
from benchmarks.leaks.detectors import DETECTORS
from benchmarks.leaks.node import Scenario
from benchmarks.leaks.real import real

SETS = {
    "main": (families, families.LEAKING | families.HEALTHY),
    "hard": (families, families.HARD_FATAL | families.HARD_HEALTHY),
    "field": (field, field.FATAL | field.HEALTHY),
    "devices": (devices, devices.FATAL | devices.HEALTHY),
    "unseen": (unseen, unseen.FATAL | unseen.HEALTHY),
}


def report(scenarios: Iterable[Scenario]) -> None:
    by_detector: dict[str, list[score.Outcome]] = {name: [] for name in DETECTORS}
    by_family: dict[str, list[score.Outcome]] = {}
    for s in scenarios:
        for name, rows in by_detector.items():
            rows.append(score.judge(s, DETECTORS[name](s)))
        by_family.setdefault(s.family, []).append(by_detector["forecast"][-1])
    print(score.summary("detector", by_detector))
    print(score.summary("family", by_family))


def whole_number(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.leaks", description=__doc__)
    modes = parser.add_subparsers(dest="set", required=True)
    for name in SETS:
        mode = modes.add_parser(name, help=f"score the {name} families")
        mode.add_argument("first_seed", type=whole_number)
        mode.add_argument("count", type=whole_number, help="seeds a family")
    modes.add_parser("real", help="score a folder of real series").add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.set != "real":
        module, names = SETS[args.set]
        seeds = range(args.first_seed, args.first_seed + args.count)
        report(module.scenario(family, seed) for family in names for seed in seeds)
    elif (args.folder / "index.csv").is_file():
        report(real(args.folder))
    else:
        parser.error(f"there is no index.csv in {args.folder}")


if __name__ == "__main__":
    main()
