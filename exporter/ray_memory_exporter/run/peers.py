"""Finds an actor that holds much more than the others of its class, on whichever nodes they run."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from ray_memory_exporter.model.snapshot import Identity, Snapshot
from ray_memory_exporter.run.report import Outlier

_WINDOW_SECONDS, _LEAST_SECONDS, _SAMPLE_SECONDS = 60.0, 20.0, 2.0
_MOST_PEERS = 256  # of one node
_TIMES = 1.5  # the median of its peers. Rank 0 often holds a little more.
_LEAST_EXCESS = {False: 200 << 20, True: 1 << 30}  # by whether it is on a GPU
_MOST_ODD = 0.25  # of a class. With more, the class has two kinds of work, and no outlier.


@dataclass
class Peer:
    """An actor's last minute. Ranks are not read at the same instant, so one reading says little.

    A floor is what it held for three quarters of that time, and a level what it held for half.
    """

    group: str
    rank: str
    pid: int
    floor: int
    level: int
    gpu_floor: int = 0
    gpu_level: int = 0


class _Sample(NamedTuple):
    time: float
    host: int
    gpu: int


@dataclass
class _Life:
    rank: str = ""
    samples: deque[_Sample] = field(default_factory=deque)


class PeerWatch:
    """Follows the job's actors on one node. One that has ended counts for another minute."""

    def __init__(self) -> None:
        self._lives: dict[Identity, _Life] = {}
        self._sampled_at = 0.0

    def add(self, snapshot: Snapshot) -> None:
        now, job = snapshot.time, snapshot.job
        for call in snapshot.calls:
            if call.rank and (life := self._lives.get(call.process)):
                life.rank = call.rank
        if not job or abs(now - self._sampled_at) < _SAMPLE_SECONDS:
            return
        self._sampled_at = now
        ranks = {each.key: each.info.rank for each in snapshot.processes if each.info}
        for who, held in snapshot.memory_by_process.items():
            if who.labels.role == "actor" and who.key in job.processes and held:
                life = self._lives.setdefault(who, _Life())
                life.rank = ranks.get(who.key) or life.rank
                # The driver's figure includes a cache, which differs between ranks by chance.
                tensors = sum(each.allocated for each in snapshot.allocators.get(who, {}).values())
                life.samples.append(_Sample(now, held, tensors))
                while now - life.samples[0].time > _WINDOW_SECONDS:
                    life.samples.popleft()
        lives = self._lives.items()
        self._lives = {who: v for who, v in lives if now - v.samples[-1].time < _WINDOW_SECONDS}

    def peers(self) -> list[Peer]:
        by_actor = {}  # An actor's later life takes the place of its earlier one.
        for who, life in self._lives.items():
            if life.samples[-1].time - life.samples[0].time >= _LEAST_SECONDS:
                _, host, gpu = map(sorted, zip(*life.samples, strict=True))
                levels = (each[len(each) // part] for each in (host, gpu) for part in (4, 2))
                peer = Peer(who.labels.group, life.rank, int(who.labels.pid), *levels)
                by_actor[who.labels.actor_id or who.key] = peer
        return sorted(by_actor.values(), key=lambda each: -each.level)[:_MOST_PEERS]


def outliers(by_node: Mapping[str, Iterable[Peer]]) -> list[Outlier]:
    """Returns at most one for each class on the host, and one on the GPUs."""
    classes: dict[str, list[tuple[str, Peer]]] = {}
    for node, peers in by_node.items():
        for peer in peers:
            classes.setdefault(peer.group, []).append((node, peer))
    found = (_outlier(each, on_gpu) for each in classes.values() for on_gpu in (False, True))
    return [each for each in found if each]


def _outlier(members: Sequence[tuple[str, Peer]], is_on_gpu: bool) -> Outlier | None:
    def floor(peer: Peer) -> int:
        return peer.gpu_floor if is_on_gpu else peer.floor

    node, odd = max(members, key=lambda member: floor(member[1]))
    others = [peer for _, peer in members if peer is not odd]
    levels = [each.gpu_level if is_on_gpu else each.level for each in others]
    # Two actors of one class need not have the same work, unless they are ranks.
    if len(others) < (1 if odd.rank else 2) or not (usual := median_low(levels)):
        return None
    bar = max(_TIMES * usual, usual + _LEAST_EXCESS[is_on_gpu])
    if floor(odd) < bar or 1 + sum(each >= bar for each in levels) > max(
        1, _MOST_ODD * len(members)
    ):
        return None
    held = odd.gpu_level if is_on_gpu else odd.level
    return Outlier(odd.group, odd.rank, odd.pid, node, is_on_gpu, held, usual, len(others))
