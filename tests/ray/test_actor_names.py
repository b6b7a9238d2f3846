"""How often the head is asked. tests/real_ray/test_state_api.py has Ray's real cap."""

import pytest

from harness.clock import FakeClock
from ray_memory_exporter.model.readings import Worker
from ray_memory_exporter.ray.api import Question, RayApi


class Head:
    """Its list of the living is cut after `cap` of them."""

    def __init__(self, names, cap):
        self.names, self.cap, self.lists, self.singles = names, cap, 0, 0

    def actor_names(self, *filters):
        (key, _, value), *_ = filters
        if key == "actor_id":
            self.singles += 1
            return {value: self.names[value]}
        self.lists += 1
        return dict(list(self.names.items())[: self.cap])


@pytest.mark.parametrize(("actors", "cap", "lists", "singles"), [(3, 0, 0, 3), (100, 60, 1, 40)])
def test_each_name_is_found_and_then_nothing_more_is_asked(actors, cap, lists, singles):
    head = Head({f"id{n}": f"name{n}" for n in range(actors)}, cap)
    workers = [Worker("", "actor", 0, actor_id=each) for each in head.names]
    api = RayApi(None, None, None, None, FakeClock())
    for _ in range(10):
        api._update_actor_names(head, Question(None, "node", "/", [], [], workers))
    assert (api.actor_names, head.lists, head.singles) == (head.names, lists, singles)
