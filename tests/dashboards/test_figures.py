"""The panels' figures, on a made-up history whose right answers are known."""

import pytest

from harness.grafana import BOARDS, FIRST_SCREEN, NODE_MODULES, View
from harness.sandbox import Sandbox
from tests.dashboards.history import END, GIB, ODD, STEP, small_fleet

HOUR, FAR = 3600, 10**9
LEAKER = {"ray_io_cluster": ["train"], "group": ["RemoteEnv"], "pid": ["70473"]}


@pytest.fixture(scope="module")
def view():
    with Sandbox() as box:
        prometheus = small_fleet().serve(box)
        yield lambda name, **chosen: View(prometheus, name, chosen, END, HOUR, STEP)


def test_time_left_is_the_exporters(view):
    fleet = view("fleet")
    left = {
        (labels["instance"], labels.get("cluster")): seconds
        for labels, seconds in fleet.values("Nodes by time left", "Time left")
    }
    # 950 - 750 GiB at 40 GiB an hour. The fuller node does not grow, and the dead one has no row.
    assert left["10.0.0.1:20265", "east"] == pytest.approx(5 * HOUR)
    assert left["10.0.0.1:20265", "west"] == FAR
    assert len(left) == 4
    assert fleet.value("Least time left") == pytest.approx(5 * HOUR)
    shares = fleet.values("Nodes by time left", "Peak / kill threshold")
    assert max(share for _, share in shares) == pytest.approx(810 / 950)


def test_headroom_is_that_of_the_tightest_device(view):
    fleet = view("fleet", ray_io_cluster=["train"])
    for column, expected in (
        ("GPU headroom", -5 * GIB),
        ("GPU time left", FAR),
        ("Disk headroom", 200 * GIB),
        ("Disk time left", 20 * HOUR),
    ):
        found = [value for _, value in fleet.values("Nodes by time left", column)]
        assert found == pytest.approx([expected] * 2)


def test_only_what_grows_is_among_the_growers(view):
    for what, label, names in (
        ("processes", "pid", "70473 2"),
        ("groups", "group", "RemoteEnv Newborn"),
    ):
        found = view("fleet").values(f"Fastest-growing {what}", "Growth / h")
        assert [labels[label] for labels, _ in found] == names.split()
        assert [rate / GIB for _, rate in found] == pytest.approx([40, 2])


def test_a_leak_is_told_from_a_peak(view):
    leaker = view("actor", **LEAKER)
    assert leaker.value("Growth / h") == pytest.approx(40 * GIB)
    assert leaker.value("Its group's growth / h") == pytest.approx(40 * GIB)
    assert view("actor", group=["Offloader"]).value("Growth / h") == 0


def lines(shown, title):
    """By query, the values of each series of a chart."""
    answers = (shown.ask(target)["result"] for target in shown.panel(title)["targets"])
    return [[[float(v) for _, v in series["values"]] for series in each] for each in answers]


def test_an_actors_rises_headroom_and_gpu_are_charted(view):
    actor = view("actor", **LEAKER)

    def now(title):
        return [sorted(line[-1] / GIB for line in each) for each in lines(actor, title)]

    assert now("Rise by method") == [[1, 20], [55]]
    node = view("node", ray_io_cluster=["train"])
    assert [[each[-1] / GIB for each in q] for q in lines(node, "Headroom")] == [[120], [-5, -5]]
    assert "min" not in node.panel("Headroom")["fieldConfig"]["defaults"]
    assert now("GPU memory") == [[1], [0.5], [2]]
    for (line,) in lines(actor, "GPU retries and errors"):
        assert line[0] == line[-1] == 0 < max(line)


def test_the_guards_acts_count_within_the_time_range(view):
    found = {labels["action"]: count for labels, count in view("node").values("The guard")}
    assert found == {"hook": 3, "restart": 2, "held_back": 1, "gave_up": 1}


def test_kills_count_only_within_the_time_range(view):
    assert view("fleet").value("Memory kills") == 3
    assert view("fleet", ray_io_cluster=["train"]).value("Memory kills") == 2
    assert view("fleet", instance=["[::1]:20265"]).value("Memory kills") == 0
    assert view("fleet", instance=["unknown"]).values("Memory kills") == []


def test_kills_are_marked_at_their_own_time(view):
    node = view("node", ray_io_cluster=["serve"])
    (series,) = node.ask(dict(node.targets())["annotation Kills"])["result"]
    assert {float(value) for _, value in series["values"]} == {1000 * (END - 130)}


def test_blind_spots_are_ranked_and_other_jobs_are_left_out(view):
    fleet = view("fleet")
    found = fleet.values("What the exporters cannot see")
    assert {labels.get("collector", labels["instance"]): rank for labels, rank in found} == {
        "dead:20265": 2,
        "gpu": 1,
        "disk": 1,
        "logs": 0,
    }
    assert len(found) == 4
    assert fleet.value("Blind or down") == 2
    assert fleet.value("Alerts firing") == 2


def test_a_name_full_of_backticks_and_regex_characters_selects_only_itself(view):
    (scope,) = view("actor", instance=["[::1]:20265"]).options("scope")
    chosen = {"instance": ["[::1]:20265"], "scope": [scope]}
    assert ODD in view("actor", **chosen).options("group")
    assert view("actor", **chosen, group=[ODD]).options("pid") == ["1"]
    assert view("actor", **chosen, group=[ODD, "c"]).options("pid") == ["1", "2"]
    assert "Floor and peak: A" not in view("actor", **chosen, group=[ODD]).empty()


@pytest.mark.parametrize("name", BOARDS)
def test_no_query_fails_where_clusters_share_an_address(view, name):
    missing = view(name, group=["Trainer"]).empty()
    assert set(missing) <= {"Clip ratio: A", "Floor and peak: D"}


needs_library = pytest.mark.skipif(
    not NODE_MODULES.exists(), reason="needs npm, with which `make setup` installs @grafana/data"
)


@pytest.mark.extended
@needs_library
@pytest.mark.parametrize("name", BOARDS)
def test_the_first_screen_says_who_how_much_and_how_long(view, name):
    screen = view(name, **(LEAKER if name == "actor" else {"ray_io_cluster": ["train"]}))
    peak, leak = (
        [cell for title, cell in row.items() if cell not in "-" and title != "Instance"]
        for row in screen.drawn(FIRST_SCREEN)["What will run out"]
    )
    assert peak == ["RayGpuMemoryRunningOut", "10.0 mins", "Trainer.step", "0", "55 GiB", "-5 GiB"]
    assert leak == [
        *("RayProcessMemoryLeak", "5.0 hours", "RemoteEnv", "70473", "200 GiB", "40 GiB"),
        *("host", "A hint."),
    ]


def test_the_time_left_is_that_of_whatever_ends_first(view):
    def first(**chosen):
        ((labels, seconds),) = view("node", **chosen).values("Time left")
        return labels["what"], pytest.approx(seconds)

    assert first(ray_io_cluster=["train"]) == ("Memory of host", 5 * HOUR)
    assert first(instance=["[::1]:20265"]) == ("Disk /dev/a", 20 * HOUR)


@pytest.mark.extended
@needs_library
def test_grafanas_own_code_builds_the_tables(view):
    draw = View.drawn
    fleet = draw(view("fleet"))
    nodes = fleet["Nodes by time left"]
    assert [row["Node"] for row in nodes] == ["gpu-7", "serve-worker-0", "gpu-8", "box"]
    assert list(nodes[0].items())[:11] == [
        ("Node", "gpu-7"),
        ("Time left", "5.0 hours"),
        ("Peak / kill threshold", "79%"),
        ("Memory headroom", "180 GiB"),
        ("Growth / h", "40 GiB"),
        ("Largest holder", "Trainer 100"),
        ("Holds", "520 GiB"),
        ("GPU headroom", "-5 GiB"),
        ("GPU time left", "not in sight"),
        ("Disk headroom", "200 GiB"),
        ("Disk time left", "20.0 hours"),
    ]
    assert (nodes[3]["Time left"], nodes[3]["GPU headroom"]) == ("not in sight", "-")
    assert fleet["Fastest-growing processes"][0]["Pid"] == "70473"
    assert [row["Severity"] for row in fleet["Firing alerts"]] == ["critical", "warning", "info"]
    assert fleet["What the exporters cannot see"][0]["State"] == "exporter down"
    assert [row["Count"] for row in fleet["Kills and failures"]] == ["1", "2", "2"]
    (error,) = fleet["Failed GPU allocations"]
    assert (error["Call"], error["Asked for"], error["Caught"]) == (
        "Trainer.step",
        "55 GiB",
        "false",
    )

    # This node has no GPU, so one of the table's queries finds nothing.
    node = draw(view("node", instance=["[::1]:20265"]))
    actors = node["Actors and other processes"]
    assert [(row["Group"], row["Name"], row["Actor id"]) for row in actors] == [
        ("a.b", "name-3", "3e10"),
        ("c", "name-2", "2e10"),
        (ODD, "name-1", "1e10"),
    ]
    assert (actors[0]["Owned objects"], actors[0]["GPU memory"]) == ("1 GiB", "-")
    assert [(row["Purpose"], row["Used"], row["Headroom"]) for row in node["Disks"]] == [
        ("log", "75%", "200 GiB"),
        ("spill", "75%", "200 GiB"),
        ("output", "96%", "400 GiB"),
    ]
    assert node["Firing alerts"] == node["The guard"] == []
    assert [(r["Resource"], r["Used"], r["Largest holder"]) for r in node["What is full"]] == [
        ("Disk /dev/a", "75%", "-"),
        ("Disk nas:/runs", "96%", "-"),
        ("Object store of cgroup:/a\\x2db.slice", "13%", "-"),
        ("Memory of cgroup:/a\\x2db.slice", "3%", "a.b 3"),
    ]
    assert len(draw(view("actor", **LEAKER))["The group's processes"]) == 3
    node = draw(view("node", ray_io_cluster=["train"]))
    assert node["The guard"][0]["Act"] == "hook"
    rises = {(r["Method"], r["Host rise"], r["GPU rise"]) for r in node["Methods by rise"]}
    assert sorted(rises) == [
        ("save", "20 GiB", "-"),
        ("step", "1 GiB", "55 GiB"),
    ]
