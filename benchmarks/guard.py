"""How often the guard saves a leaking job on real Ray, and whether it spares healthy ones.

python -m benchmarks.guard trials [--count 20] [--rate 25] [--actors 1] [--meter container]
python -m benchmarks.guard healthy [--count 3]
"""

import argparse

from benchmarks.leaks import families, field, unseen
from benchmarks.leaks.detectors import readings
from benchmarks.leaks.node import Scenario
from harness.guard_trial import MIB, trial
from harness.guarded_node import GuardedNode, identity


def trials(args: argparse.Namespace) -> None:
    flags = [] if args.unguarded else ["--guard.restart=*"]
    sizes = {"room": args.room * MIB, "rate": args.rate * MIB, "actors": args.actors}
    saved = 0
    for _ in range(args.count):
        outcome = trial(*flags, meter=args.meter, **sizes)
        is_saved = outcome.status == 0 and not outcome.ray_kills
        saved += is_saved
        lives = ", ".join(f"{life / outcome.room:.0%}" for life in outcome.lives)
        print(
            f"{'saved' if is_saved else 'LOST'}: {outcome.ray_kills} kills by Ray,"
            f" {len(outcome.said('guard_restart'))} restarts, {outcome.rate / MIB:.0f} MiB/s,"
            f" lives used {lives or 'an unknown share'} of the room",
            flush=True,
        )
    print(f"Saved {saved} of {args.count}.")


def restarts_in(scenario: Scenario) -> int:
    """Every process is taken for a restartable actor."""
    node = GuardedNode(int(scenario.limit), restart=("*",))
    processes = {}
    for time, _, _, used, rows, _ in readings(scenario):
        for pid, group, _ in rows:
            if pid not in processes:
                processes[pid] = identity(pid, group, started=time)
        node.play(time, {processes[pid]: int(size) for pid, _, size in rows}, int(used))
    return len(node.restarts)


def healthy(args: argparse.Namespace) -> None:
    sets = [(each, each.HEALTHY) for each in (families, field, unseen)]
    for module, names in (*sets, (families, families.HARD_HEALTHY)):
        for name in names:
            seeds = range(1000, 1000 + args.count)
            counts = [restarts_in(module.scenario(name, seed)) for seed in seeds]
            print(f"{name}: {sum(counts)} restarts in {args.count} runs", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["trials", "healthy"])
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--rate", type=int, default=25, help="MiB a second")
    parser.add_argument("--room", type=int, default=500, help="MiB")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--meter", choices=["container", "job"], default="container")
    parser.add_argument("--unguarded", action="store_true")
    args = parser.parse_args()
    (trials if args.what == "trials" else healthy)(args)


if __name__ == "__main__":
    main()
