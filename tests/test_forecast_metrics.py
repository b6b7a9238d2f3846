from dataclasses import replace

import pytest

from harness.exporter import Scrape
from harness.made_up_node import GIB, Node
from ray_memory_exporter.forecast.outlook import EarlyWarning, Exhaustion, Growth, Outlook
from ray_memory_exporter.history.levels import Resource, Subject, levels, memory_of
from ray_memory_exporter.model.readings import Disk
from ray_memory_exporter.model.snapshot import Gpu, GpuLabels, GroupLabels, ProcessInfo
from ray_memory_exporter.notices.wording import process_name
from ray_memory_exporter.views.metrics import render

HOST, GPU = memory_of("host"), GpuLabels("3", "GPU-abc")
CLIMB = Growth(3e6, since=500, gained=2 * GIB)
END = Exhaustion(at=9000, earliest=8000, latest=12000, bytes_per_second=3e6)


@pytest.fixture
def snapshot():
    """Two actors, of which pid 12 is past the cap on series, and one of everything else."""
    node = Node(max_processes=1)
    node.worker(11, 9 * GIB)
    node.worker(12, GIB // 2)
    plain = node.snapshot()
    on_gpu = {GPU: GIB}
    return replace(
        plain,
        gpus=[Gpu(GPU, "H100", "570", GIB, 80 * GIB)],
        groups=[group._replace(gpu_memory=on_gpu) for group in plain.groups],
        processes=[process._replace(gpu_memory=on_gpu) for process in plain.processes],
        gpu_memory_by_process={plain.processes[0].identity: on_gpu},
        raylets=[replace(plain.raylets[0], store_used=GIB, spill_bytes={"/dev/a": GIB})],
        disks=[Disk(device="/dev/a", paths=(), available=GIB, capacity=9 * GIB, threshold=0.95)],
    )


def process(snapshot, pid):
    (found,) = [each for each in snapshot.memory_by_process if each.labels.pid == str(pid)]
    return found


def growth_samples(scrape):
    return [s for s in scrape.samples if s.name.endswith("_growth_bytes_per_second")]


def test_what_does_not_grow_reads_0_and_has_no_time_left(snapshot):
    scrape = Scrape(render(snapshot, Outlook(1000)))
    assert scrape.value("process_memory_growth_bytes_per_second", pid=11) == 0
    assert {sample.value for sample in growth_samples(scrape)} == {0}
    assert "exhaustion" not in scrape.text and "raymem_warning" not in scrape.text


def test_each_growth_series_is_that_of_exactly_one_subject(snapshot):
    subjects = [
        Subject(level.resource, holder)
        for level in levels(snapshot)
        for holder in (None, *level.groups, *level.processes)
    ]
    growth = {subject: CLIMB._replace(bytes_per_second=k) for k, subject in enumerate(subjects, 1)}
    scrape = Scrape(render(snapshot, Outlook(1000, growth)))
    values = [sample.value for sample in growth_samples(scrape)]
    assert 0 not in values and len(set(values)) == len(values)
    assert len({sample.name for sample in growth_samples(scrape)}) == 9
    own = growth[Subject(HOST, process(snapshot, 11))].bytes_per_second
    assert scrape.value("process_memory_growth_bytes_per_second", pid=11) == own


@pytest.mark.parametrize(
    ("prefix", "resource", "labels"),
    [
        ("memory", HOST, {"scope": "host"}),
        ("gpu_memory", Resource("gpu", GPU), GPU._asdict()),
        ("disk", Resource("disk", ("/dev/a",)), {"device": "/dev/a"}),
        (
            "object_store",
            Resource("object_store", ("host", "s", "n")),
            {"scope": "host", "ray_session": "s", "node_id": "n"},
        ),
    ],
)
def test_the_time_left_comes_with_its_range(snapshot, prefix, resource, labels):
    scrape = Scrape(render(snapshot, Outlook(1000, exhaustion={resource: END})))
    assert [(s.name, s.labels, s.value) for s in scrape.samples if "exhaustion" in s.name] == [
        (f"raymem_{prefix}_exhaustion_timestamp_seconds", labels, 9000),
        *(
            (f"raymem_{prefix}_exhaustion_range_timestamp_seconds", {**labels, "bound": bound}, at)
            for bound, at in (("earliest", 8000), ("latest", 12000))
        ),
    ]


def test_a_warning_has_its_alerts_labels_even_for_a_culprit_past_the_cap(snapshot):
    leaker, gpu, disk = process(snapshot, 12), Resource("gpu", GPU), Resource("disk", ("/dev/a",))
    own = leaker.labels._asdict()
    cases = {
        "RayProcessMemoryLeak": (Subject(HOST, leaker), own),
        "RayGroupMemoryLeak": (Subject(HOST, leaker.group), leaker.group._asdict()),
        "RayMemoryRunningOut": (Subject(HOST), {"scope": "host"}),
        "RayGpuMemoryLeak": (Subject(gpu, leaker), own | GPU._asdict()),
        "RayDiskRunningOut": (Subject(disk), {"device": "/dev/a"}),
    }
    warnings = [EarlyWarning(alert, of, 900, CLIMB, GIB) for alert, (of, _) in cases.items()]
    warnings[2] = warnings[2]._replace(suspect=leaker)
    outlook = Outlook(1000, {}, dict.fromkeys((HOST, gpu, disk), END), warnings)
    scrape = Scrape(render(snapshot, outlook))

    assert not scrape.all("process_memory_bytes", pid=12)
    for alert, (_, labels) in cases.items():
        sample = scrape.one("warning_timestamp_seconds", alertname=alert)
        assert {k: v for k, v in sample.labels.items() if v} == {"alertname": alert, **labels}
        assert sample.value == scrape.value("forecast_timestamp_seconds")
    assert {
        s.name: s.value for s in scrape.samples if s.labels.get("device") and "warn" in s.name
    } == {
        "raymem_warning_timestamp_seconds": 1000,
        "raymem_warning_exhaustion_timestamp_seconds": 9000,
        "raymem_warning_held_bytes": GIB,
        "raymem_warning_growth_bytes_per_second": 3e6,
        "raymem_warning_growth_start_timestamp_seconds": 500,
        "raymem_warning_gained_bytes": 2 * GIB,
    }
    assert scrape.one("warning_suspect_info").labels == {"alertname": "RayMemoryRunningOut", **own}
    hint = scrape.one("warning_hint_info", alertname="RayMemoryRunningOut").labels["hint"]
    assert hint == f"{process_name(leaker)} grew most."


def test_the_suspect_of_two_warnings_has_one_series(snapshot):
    gpus = [Resource("gpu", GpuLabels(index, f"GPU-{index}")) for index in "01"]
    warnings = [
        EarlyWarning("RayGpuMemoryRunningOut", Subject(gpu), 900, CLIMB, GIB, process(snapshot, 11))
        for gpu in gpus
    ]
    scrape = Scrape(render(snapshot, Outlook(1000, {}, dict.fromkeys(gpus, END), warnings)))
    assert scrape.one("warning_suspect_info").labels["pid"] == "11"


def test_a_hint_tells_of_children_a_name_and_a_group_with_no_single_culprit(snapshot):
    parent = snapshot.processes[0]
    parent = parent._replace(children_memory=8 * GIB, info=ProcessInfo("<!channel>", "", ""))
    unseen = GroupLabels("host", "", "unattributed", "unattributed")
    warnings = [
        EarlyWarning(alert, Subject(HOST, holder), 900, CLIMB, GIB)
        for alert, holder in (
            ("RayProcessMemoryLeak", parent.identity),
            ("RayProcessMemoryLeak", process(snapshot, 12)),
            ("RayGroupMemoryLeak", parent.identity.group),
            ("RayGroupMemoryLeak", unseen),
        )
    ]
    outlook = Outlook(1000, {}, {HOST: END}, warnings)
    scrape = Scrape(render(replace(snapshot, processes=[parent]), outlook))
    assert [sample.labels["hint"] for sample in scrape.all("warning_hint_info")] == [
        "Its child processes hold most of that. Its name is <!channel>.",
        "No single one of its processes stands out.",
        "That is outside every visible process (the kernel, tmpfs or another tenant).",
    ]


def test_the_largest_holders_are_published_by_the_names_that_notices_use(snapshot):
    owner = snapshot.processes[0]
    owned = {owner.identity: {"memory": GIB, "spilled": GIB}}
    twins = [snapshot.raylets[0], replace(snapshot.raylets[0], node_id="twin")]
    scrape = Scrape(render(replace(snapshot, objects_by_process=owned, raylets=twins)))
    name = process_name(owner.identity)

    def largest(**labels):
        found = scrape.all("largest_holder_bytes", **labels)
        return [(s.labels["holder_kind"], s.labels["holder"], round(s.value / GIB)) for s in found]

    assert largest(resource="memory", scope="host") == [
        ("process", name, 9),
        ("group", "unattributed (outside every visible process)", 80),
    ]
    assert largest(resource="gpu", gpu=3) == [("process", name, 1)]
    assert largest(resource="object_store", scope="host") == [("owner", name, 2)]
