"""`python -m tests.dashboards.cost`: what one refresh of each dashboard costs at 100 nodes."""

from harness.grafana import View
from harness.sandbox import Sandbox
from tests.dashboards.history import END, SECONDS, STEP, History, steady

NODES, PROCESSES, GROUPS, GPUS = 100, 16, 4, 8


def main():
    history = History()
    for node in range(NODES):
        processes = [
            (f"Class{pid % GROUPS}", pid, steady(20, per_hour=(node + pid) / 100), -SECONDS)
            for pid in range(PROCESSES)
        ]
        history.node({"job": "ray", "instance": f"n{node}"}, f"n{node}", processes, gpus=GPUS)
    with Sandbox() as box:
        prometheus = history.serve(box)
        for name, chosen in (
            ("fleet", {}),
            ("node", {"instance": ["n1"]}),
            ("node", {}),
            ("actor", {"instance": ["n1"], "group": ["Class1"], "pid": ["1"]}),
            ("actor", {"group": ["Class1"]}),
        ):
            view = View(prometheus, name, chosen, END, 3600, STEP)
            stats = [view.ask(target)["stats"] for _, target in view.targets()]
            samples = sum(found["samples"]["totalQueryableSamples"] for found in stats)
            seconds = [found["timings"]["evalTotalTime"] for found in stats]
            print(
                f"{name} {chosen}: {len(stats)} queries, {samples:,} samples,"
                f" {sum(seconds):.2f} s in all, {max(seconds):.2f} s the slowest"
            )


if __name__ == "__main__":
    main()
