"""Ray 2.47's metrics port does not say who owns objects, so its State API is asked."""

import pytest

from harness.cluster import OLDER_DEFAULT, Cluster
from harness.exporter import MIB, Exporter

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_only_the_owner_shows_its_objects_and_their_place_is_unknown(sandbox):
    cluster = Cluster(sandbox, OLDER_DEFAULT, include_dashboard=True)
    owner, reader = cluster.actor("owner", "Env", name="alice"), cluster.actor("reader", "Env")
    cluster.in_actor("owner", "held += [ray.put(b'x' * (40 * MIB)) for _ in range(6)]")
    # Small results stay in their owner's heap, and are no part of the store.
    cluster.in_actor("owner", "small = ray.remote(num_cpus=0)(lambda: bytes(90_000)).remote()")
    cluster.in_actor("owner", "len(ray.get(small))")
    read = "[len(ray.get(ref)) for ref in refs]"
    cluster.run(f"ray.get(reader.run.remote({read!r}, refs=owner.run.remote('held')))")

    unaided = Exporter(sandbox)
    scrape = unaided.until(lambda s: "no_owner_metrics" in s.blind_spots, "the reason")
    assert not scrape.all("process_object_store_bytes")
    assert "--ray.address" in unaided.status()

    exporter = Exporter(sandbox, "--ray.address=127.0.0.1:8265")
    scrape = exporter.until(lambda s: s.all("process_object_store_bytes"), "owned objects")
    owned = scrape.one("process_object_store_bytes", pid=owner["pid"])
    assert owned.labels["location"] == "unknown"
    assert owned.value == pytest.approx(240 * MIB, abs=1000)
    assert scrape.value("process_object_store_bytes", pid=reader["pid"]) == 0
    assert scrape.one("process_info", pid=owner["pid"]).labels["actor_name"] == "alice"
    assert scrape.value("collector_success", collector="owned_objects") == 1


def test_names_are_found_beyond_the_cap_on_rays_list_of_actors(sandbox):
    cluster = Cluster(sandbox, env={"RAY_MAX_LIMIT_FROM_DATA_SOURCE": 1}, include_dashboard=True)
    for _ in range(2):
        cluster.actor("ended", "Env")
        cluster.run("ray.kill(ended)")
    pids = {name: cluster.actor(name, "Env", name=name)["pid"] for name in ("alice", "bob")}
    Exporter(sandbox).until(
        lambda s: all(s.all("process_info", pid=p, actor_name=name) for name, p in pids.items()),
        "both names",
    )
