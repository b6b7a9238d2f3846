"""The actors of Serve, Data, Train and RLlib bear the class, id and name that Ray gives them."""

import pytest

from harness.exporter import Exporter
from harness.workload import Workload, identity

pytestmark = [pytest.mark.ray, pytest.mark.libraries]

CLASSES = {
    "serve": {"ServeController", "ProxyActor", "ServeReplica:shop:Model"},
    "data": {"MapWorker(MapBatches(Normalize))"},
    "train": {"TrainController", "RayTrainWorker"},
    "rllib": {"SingleAgentEnvRunner"},
}


@pytest.mark.parametrize("library", CLASSES)
def test_actors_are_named_as_ray_names_them(sandbox, library):
    exporter = Exporter(sandbox)
    workload = Workload(sandbox, library)

    def shows_every_actor(scrape):
        rows = workload.actors()
        shown = {s.labels["actor_id"]: s.labels for s in scrape.all("process_info", role="actor")}
        for actor_id, labels in shown.items():
            assert identity(rows[actor_id]).items() <= labels.items()
        alive = {actor_id for actor_id, row in rows.items() if row["state"] == "ALIVE"}
        return alive <= shown.keys() and CLASSES[library] <= {s["group"] for s in shown.values()}

    exporter.until(shows_every_actor, f"every actor of {library}", timeout=120)
