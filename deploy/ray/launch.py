#!/usr/bin/env python3
"""Starts ray-memory-exporter on every node of a running Ray cluster, and on nodes that join later.

It keeps Prometheus's target file for as long as it runs. The exporters do not depend on it: each
ends with its node's Ray, or by --stop. Flags after -- go to the exporter.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_SERVERS_LIBRARIES = "markdown_it", "mdurl", "prometheus_client", "tornado"
_PIN_SECONDS = 600
_POLL_SECONDS = 2.0
_ANSWER_SECONDS = 120.0
_RETRY_SECONDS = 60.0
# Long enough for RayletGone, or for RayMemoryExporterDown's ten minutes if the machine has gone.
_KEEP_LOST_NODE_SECONDS = 13 * 60.0
_UNEXPECTED_TERMINATION = 2  # of Ray's NodeDeathInfo

log = logging.getLogger("launch")


class Failure(Exception):
    pass


def _on_node(flags: list[str] | None) -> tuple[bool, str]:
    """The Ray task, which stops the exporter if there are no `flags`. It lasts seconds: a worker
    that stayed would be among the first that Ray kills for memory."""
    sys.path.insert(0, os.path.join(os.environ["PYTHONPATH"].split(os.pathsep)[0], "library"))
    from ray_memory_exporter.run.cluster.keeper import Keeper
    from ray_memory_exporter.support.errors import UserError

    try:
        keeper = Keeper(int(os.environ.get("RAY_RAYLET_PID") or os.getppid()))
        return True, keeper.stop() if flags is None else keeper.start(flags)
    except (UserError, OSError) as error:
        return False, str(error)


class Cluster:
    def __init__(self, address: str, uri: str, parcel: bytes) -> None:
        try:
            import ray
            from ray.experimental import internal_kv
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
        except ImportError:
            raise Failure("Ray is not installed here; use the Python of your Ray jobs") from None
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # Ray has no one class for these.
            raise Failure(f"cannot join Ray at {address}: {_one_line(error)}") from None
        self._ray, self._pinned_to = ray, NodeAffinitySchedulingStrategy
        self._store, self._uri, self._parcel = internal_kv, uri, parcel
        self._task = ray.remote(
            num_cpus=0,
            max_calls=1,  # The worker ends with its task.
            max_retries=0,
            # The exporter would inherit a worker's low priority, which only root can undo.
            runtime_env={"py_modules": [uri], "env_vars": {"RAY_worker_niceness": "0"}},
        )(_on_node)

    def nodes(self) -> dict[str, dict[str, Any]]:
        try:
            return {node["NodeID"]: node for node in self._ray.nodes()}
        except Exception as error:
            raise Failure(f"lost the cluster: {_one_line(error)}") from None

    def run_keeper(
        self, node_ids: list[str], flags: list[str] | None
    ) -> dict[str, tuple[bool, str]]:
        """For each node: whether it worked, and the keeper's answer or else the cause."""
        if node_ids:  # Ray drops a package that nothing has used for a while.
            self._store._pin_runtime_env_uri(self._uri, expiration_s=_PIN_SECONDS)
            self._store._internal_kv_put(self._uri, self._parcel, overwrite=False)
        tasks = {
            node_id: self._task.options(
                name="start ray-memory-exporter",
                scheduling_strategy=self._pinned_to(node_id, soft=False),
            ).remote(flags)
            for node_id in node_ids
        }
        deadline, answers = time.monotonic() + _ANSWER_SECONDS, {}
        for node_id, task in tasks.items():
            try:
                answers[node_id] = self._ray.get(task, timeout=max(deadline - time.monotonic(), 1))
            except self._ray.exceptions.RayError as error:
                self._ray.cancel(task)
                answers[node_id] = False, _one_line(error)
        return answers


class Targets:
    """The exporters that Prometheus should scrape. Raylets on one machine share one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: list[str] | None = None
        self._lost_at: dict[str, float] = {}
        self.by_node: dict[str, str] = {}

    def drop_ended(self, nodes: dict[str, dict[str, Any]], now: float) -> None:
        """A node that was stopped or scaled down goes at once. One that died must first alert."""
        for node_id in list(self.by_node):
            node = nodes.get(node_id, {})
            if node.get("Alive"):
                continue
            lost = node.get("DeathReason") == _UNEXPECTED_TERMINATION
            if not lost or now - self._lost_at.setdefault(node_id, now) > _KEEP_LOST_NODE_SECONDS:
                log.info("Node %.8s has ended; dropped %s", node_id, self.by_node.pop(node_id))
                self._lost_at.pop(node_id, None)

    def write(self) -> None:
        addresses = sorted(set(self.by_node.values()))
        if addresses != self._written:
            draft = self._path.with_name(f"{self._path.name}.new")
            draft.write_text(json.dumps([{"targets": addresses}], indent=2) + "\n")
            draft.replace(self._path)
            self._written = addresses


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]})"


def watch(cluster: Cluster, targets: Targets, flags: list[str]) -> None:
    retry_at: dict[str, float] = {}
    first_round = True
    while True:
        nodes, now = cluster.nodes(), time.monotonic()
        due = [
            node_id
            for node_id, node in nodes.items()
            if node["Alive"] and node_id not in targets.by_node and retry_at.get(node_id, 0) <= now
        ]
        for node_id, (started, answer) in cluster.run_keeper(due, flags).items():
            if started:
                targets.by_node[node_id] = answer
                log.info("The exporter on %s is at %s", _name(nodes[node_id]), answer)
            else:
                retry_at[node_id] = time.monotonic() + _RETRY_SECONDS
                log.warning("No exporter on %s: %s", _name(nodes[node_id]), answer)
        if first_round and not targets.by_node:
            raise Failure("the exporter started on no node")
        first_round = False
        targets.drop_ended(nodes, now)
        try:
            targets.write()
        except OSError as error:
            log.warning("Cannot write the target file yet: %s", error)
        time.sleep(_POLL_SECONDS)


def stop(cluster: Cluster, targets: Targets) -> None:
    nodes = {node_id: node for node_id, node in cluster.nodes().items() if node["Alive"]}
    answers = cluster.run_keeper(list(nodes), None)
    for node_id, (_, answer) in answers.items():
        log.info("%s: %s", _name(nodes[node_id]), answer)
    if not all(stopped for stopped, _ in answers.values()):
        raise Failure("some exporters may still be running")
    targets.write()


def _parcel(packages: Path | None) -> tuple[str, bytes]:
    """Returns what `run` too sends to a cluster's nodes: its URI, and its content."""
    if packages and not (packages / "ray_memory_exporter").is_dir():
        raise Failure(
            f"--packages {packages} has no exporter; run: pip install --target {packages} ."
        )
    sys.path[:0] = [str(packages)] if packages else []
    sys.path.append(str(Path(__file__).resolve().parents[2] / "exporter"))
    from ray_memory_exporter.run.cluster import parcel

    if not packages:  # Each node's Ray has a faster `yaml` than one without its compiled part.
        libraries = {*parcel.WATCHERS_LIBRARIES, *_SERVERS_LIBRARIES} - {"yaml"}
        return parcel.pack(parcel.pure_files(sorted(libraries)))
    files = (path for path in sorted(packages.rglob("*")) if "__pycache__" not in path.parts)
    return parcel.pack((p.relative_to(packages).as_posix(), p) for p in files if p.is_file())


def _check_target_file(path: Path) -> None:
    if path.suffix != ".json":
        raise Failure(f"Prometheus reads a target file only if its name ends in .json, not {path}")
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    try:
        ours = not path.exists() or [set(g) for g in json.loads(path.read_bytes())] == [{"targets"}]
    except (ValueError, TypeError):
        ours = False
    if not ours:
        raise Failure(f"{path} holds something else, which would be lost; name another file")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("targets", type=Path, metavar="FILE.json", help="the file for Prometheus's file_sd_configs")
    add("--address", default="auto", help="as for ray.init (default: the cluster on this machine)")
    add(
        "--packages",
        type=Path,
        metavar="DIR",
        help="send this folder from `pip install --target DIR .` (default: the exporter "
        "that is installed here, without compiled parts)",
    )
    add("--stop", action="store_true", help="stop the exporters and empty the target file")
    ours = arguments.index("--") if "--" in arguments else len(arguments)
    args = parser.parse_args(arguments[:ours])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        _check_target_file(args.targets)
        cluster = Cluster(args.address, *_parcel(args.packages))
        if args.stop:
            stop(cluster, Targets(args.targets))
        else:
            watch(cluster, Targets(args.targets), arguments[ours + 1 :])
    except (Failure, OSError) as error:
        sys.exit(f"launch: {error}")
    except KeyboardInterrupt:
        log.info("The exporters go on. Run this again to take in new nodes, or with --stop.")


if __name__ == "__main__":
    main(sys.argv[1:])
