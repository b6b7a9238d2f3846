"""Asks one raylet's cluster for what no file tells: who owns objects, and actors' names."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_memory_exporter.model.blind_spots import Blind
from ray_memory_exporter.model.readings import Process, Worker
from ray_memory_exporter.ray import http, metrics_port
from ray_memory_exporter.ray.flags import RayletFlags, whole_number
from ray_memory_exporter.ray.state_api import StateApi
from ray_memory_exporter.ray.tokens import exporters_token, raylets_token
from ray_memory_exporter.sources.files import Folder
from ray_memory_exporter.sources.system import Listener, System
from ray_memory_exporter.support.clock import Clock

# Listing objects makes the head ask every node, so it is done less often than the rest.
_LIST_OBJECTS_EVERY = 10.0
_LIST_OBJECTS_REST = 100
_ACTORS_ASKED_SINGLY = 16  # at a time
_STARTING_SECONDS = 60.0  # Ray's agent opens the metrics port some seconds after its raylet starts.


class Question(NamedTuple):
    raylet: Process
    node_id: str
    root: str
    agents: list[int]  # the raylet's children that are not workers
    dashboards: list[int]  # its cluster's, if the head is here
    workers: Sequence[Worker]


@dataclass(frozen=True)
class Answer:
    store_used: int | None = None
    owned: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    actor_names: Mapping[str, str] | None = None
    problems: Sequence[Blind] = ()


class RayApi:
    def __init__(
        self,
        system: System,
        flags: RayletFlags,
        address: http.Address | None,
        token_file: str | None,
        clock: Clock,
    ) -> None:
        self._system, self._flags, self._clock = system, flags, clock
        self._address, self._token_file = address, token_file
        self._in_cluster = False
        self.actor_names: Mapping[str, str] | None = None  # None until Ray has first answered
        self._unlisted: set[str] = set()  # actors that the list of the living lacked
        self._listed: Mapping[str, Mapping[str, int]] = {}
        self._list_problem: Blind | None = None
        self._list_again_at = 0.0

    def ask(self, question: Question) -> Answer:
        problems = []
        port = metrics_port.PortReading(False, None, {})
        try:
            port = self._read_metrics_port(question)
            if not port.owned and (question.workers or port.store_used is None):
                raise Blind("no_owner_metrics", question.node_id[:8])
        except Blind as problem:
            is_young = self._system.uptime() - question.raylet.started < _STARTING_SECONDS
            if not (problem.reason == "minimal_ray" and self._flags.has_full_agent and is_young):
                problems = [problem.with_traceback(None)]
        owned: Mapping[str, Mapping[str, int]] = port.owned
        try:
            if api := self._state_api(question):
                self._update_actor_names(api, question)
                if problems and self._address:
                    owned, problems = self._list_objects(api, question), []
        except Blind as problem:
            if self._address and (problems or problem.reason != "other_cluster"):
                problems = [problem.with_traceback(None)]
        return Answer(port.store_used, owned, self.actor_names, problems)

    def _tokens(self, raylet: Process, listener: Listener | None) -> Iterator[str]:
        yield from exporters_token(self._token_file, listener)
        if listener and listener.uid == raylet.user.uid:
            yield from raylets_token(self._system, raylet)

    def _read_metrics_port(self, question: Question) -> metrics_port.PortReading:
        port = self._flags.metrics_port
        if port is None:  # It was chosen at random, after the raylet started.
            path = f"{self._flags.session_dir}/metrics_export_port_{question.node_id}"
            with contextlib.suppress(OSError):
                content = Folder.read_path(path, question.root, question.raylet.user, 16)
                port = whole_number(content.decode("latin-1").strip())
        listener = port and self._system.listener(port, question.agents, self._flags.node_address)
        if not port or not listener:
            raise Blind("minimal_ray", question.node_id[:8])
        address = http.Address(listener.host, port)
        tokens = self._tokens(question.raylet, listener)
        with contextlib.suppress(ValueError):
            found = metrics_port.parse(http.get(address, "/metrics", tokens, metrics_port.MAX_BODY))
            if found.is_ray:
                return found
        raise Blind("ray_api_failed", address, "it is not Prometheus's text format")

    def _state_api(self, question: Question) -> StateApi | None:
        if self._address:
            api = StateApi(self._address, lambda: self._tokens(question.raylet, None))
            self._in_cluster = self._in_cluster or api.has_node(question.node_id)
            if not self._in_cluster:
                raise Blind("other_cluster", question.node_id[:8])
            return api
        port, node_address = self._flags.dashboard_port, self._flags.node_address
        if port and (listener := self._system.listener(port, question.dashboards, node_address)):
            address = http.Address(listener.host, port)
            return StateApi(address, lambda: self._tokens(question.raylet, listener))
        return None

    def _update_actor_names(self, api: StateApi, question: Question) -> None:
        wanted = {worker.actor_id for worker in question.workers if worker.actor_id}
        names = {id_: name for id_, name in (self.actor_names or {}).items() if id_ in wanted}
        if len(wanted - names.keys() - self._unlisted) > _ACTORS_ASKED_SINGLY:
            living = api.actor_names(("state", "=", "ALIVE"), ("node_id", "=", question.node_id))
            names |= {actor_id: living[actor_id] for actor_id in wanted & living.keys()}
            self._unlisted = wanted - names.keys()
        # That list lacks an actor that is still starting, and any beyond Ray's cap.
        for actor_id in sorted(wanted - names.keys())[:_ACTORS_ASKED_SINGLY]:
            names[actor_id] = api.actor_names(("actor_id", "=", actor_id)).get(actor_id, "")
        self.actor_names = names

    def _list_objects(self, api: StateApi, question: Question) -> Mapping[str, Mapping[str, int]]:
        if (started := self._clock.monotonic()) >= self._list_again_at:
            try:
                by_pid = api.owned_bytes(self._flags.node_address)
                self._list_problem = None
                self._listed = {
                    worker.worker_id: {"unknown": by_pid.get(worker.ray_pid, 0)}
                    for worker in question.workers
                }
            except Blind as problem:
                self._list_problem = problem
            took = self._clock.monotonic() - started
            self._list_again_at = started + min(
                120, max(_LIST_OBJECTS_EVERY, took * _LIST_OBJECTS_REST)
            )
        if self._list_problem:
            raise self._list_problem.with_traceback(None)
        return self._listed
