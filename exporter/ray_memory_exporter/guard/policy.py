"""Whether an actor would come back after a kill with its job unharmed, and how to make it so."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ray_memory_exporter.sources.procfs import Procfs
from ray_memory_exporter.why.agent_client import AgentClient, AgentError

# Which of Ray's libraries runs the user's code in an actor. "train" stands for Tune too, and "ray"
# for an actor in which a library keeps its own state.
Library = Literal["", "rllib", "serve", "data", "train", "ray"]
Objection = Literal[
    "cannot_tell",
    "rays_own",
    "restarts_the_run",
    "in_process_group",
    "no_max_restarts",
    "no_restarts_left",
    "lost_arguments",
    "unknown_arguments",
    "no_max_task_retries",
    "no_retries_left",
    "owns_actors",
    "owns_objects",
]

_ANSWER_SECONDS, _DRAIN_SECONDS = 5.0, 15.0


class RestartPolicy(NamedTuple):
    """What the agent knows of an actor. In both limits, -1 stands for none."""

    max_restarts: int
    restarts_used: int
    max_task_retries: int  # of the actor's least retried method
    library: Library = ""
    arguments: Literal["kept", "lost", "unknown"] = "kept"  # those of its constructor
    in_process_group: bool = False  # of torch.distributed
    owns_actors: bool = False  # which would die with it
    owns_objects: bool = False  # likewise, and to which others hold references


class Load(NamedTuple):
    """What an actor took in its constructor and in the first call of each method."""

    loaded: int  # by those that have ended
    gained: int  # outside them all
    first_call_seconds: float | None = None  # the age of one that is under way
    is_constructing: bool = False


class ActorState(NamedTuple):
    """Each part is None where it could not be told."""

    policy: RestartPolicy | None = None
    load: Load | None = None


def ask_actor(pid: int, procfs: str, find_process: Callable[[int], int | None]) -> ActorState:
    """Asks the actor's agent. `find_process` turns a pid as Ray prints it into our own view."""
    try:
        answer = _ask(pid, "restart_policy", procfs)
    except AgentError:
        return ActorState(None, _load_by_title(pid, procfs))
    policy = RestartPolicy(*(answer[name] for name in RestartPolicy._fields))
    for owner in {owner for owner, _ in answer["borrowed"]}:
        held, is_complete = _references(find_process(owner), procfs)
        if any(each not in held for whose, each in answer["borrowed"] if whose == owner):
            policy = policy._replace(arguments="lost" if is_complete else "unknown")
            if is_complete:
                break
    return ActorState(policy, answer["load"] and Load(**answer["load"]))


def drain(pid: int, procfs: str) -> bool:
    """Returns whether a Serve replica has finished the requests that it had accepted."""
    try:
        return bool(_ask(pid, "drain", procfs, _DRAIN_SECONDS)["is_idle"])
    except AgentError:
        return False


def _ask(pid: int, request: str, procfs: str, seconds: float = _ANSWER_SECONDS) -> dict[str, Any]:
    with AgentClient(pid, seconds, procfs) as agent:
        return agent.ask(request)


def _references(pid: int | None, procfs: str) -> tuple[set[str], bool]:
    """Returns the ids of objects that a process keeps alive, and whether those are all."""
    if pid is not None:
        with contextlib.suppress(AgentError):
            answer = _ask(pid, "references", procfs)
            return set(answer["ids"]), answer["is_complete"]
    return set(), False


def _load_by_title(pid: int, procfs: str) -> Load | None:
    """Returns a load if Ray's title shows a constructor, which needs no agent."""
    with contextlib.suppress(OSError):
        if Procfs(procfs).command(pid)[0].removesuffix("()").endswith(".__init__"):
            return Load(0, 0, 0.0, is_constructing=True)
    return None


def objection(policy: RestartPolicy | None, is_vouched: bool) -> Objection | None:
    """Returns why the actor must not be killed, or None if it may be.

    The user can vouch for whatever a job may cope with, but not for an actor that is known to stay
    dead.
    """
    if policy is None:
        return None if is_vouched else "cannot_tell"
    if policy.library == "ray":
        return "rays_own"
    if policy.library == "train":
        return None if is_vouched else "restarts_the_run"
    if policy.in_process_group and not is_vouched:
        return "in_process_group"
    if policy.library != "serve":  # Serve's controller starts a new replica, not Ray.
        if 0 <= policy.max_restarts <= policy.restarts_used:
            return "no_restarts_left" if policy.max_restarts else "no_max_restarts"
        if policy.arguments == "lost":
            return "lost_arguments"
    return None if is_vouched else _harm_to_the_job(policy)


def _harm_to_the_job(policy: RestartPolicy) -> Objection | None:
    # RLlib catches the error of a runner's call and of its lost objects, and Serve's router
    # sends requests to other replicas.
    if policy.library not in ("rllib", "serve"):
        if not policy.max_task_retries:
            return "no_max_task_retries"
        # One long call may have been under way at each restart so far.
        if 0 < policy.max_task_retries <= policy.restarts_used:
            return "no_retries_left"
    if policy.arguments == "unknown" and policy.library != "serve":
        return "unknown_arguments"
    if policy.owns_actors:
        return "owns_actors"
    return "owns_objects" if policy.owns_objects and policy.library != "rllib" else None


_VOUCH = "pass --guard.assume-restartable"
_BOTH_OPTIONS = "@ray.remote(max_restarts=-1, max_task_retries=-1)"
_CAUSES: dict[Objection, str] = {
    "cannot_tell": "no agent tells whether Ray would start it again.",
    "rays_own": "one of Ray's libraries keeps its own state in it.",
    "restarts_the_run": "Ray Train or Tune would end the whole run, or take it back to its last"
    " checkpoint.",
    "in_process_group": "it is one rank of a torch.distributed group, which a new process cannot"
    " join.",
    "no_max_restarts": "Ray would not start it again.",
    "no_restarts_left": "it has used up its max_restarts.",
    "lost_arguments": "its constructor could not run again. Ray keeps no argument that is over 100"
    " KiB, an ObjectRef or an actor's handle, and one of those has been dropped.",
    "unknown_arguments": "it cannot tell whether the ObjectRefs and handles that its constructor"
    " was given would outlive it.",
    "no_max_task_retries": "Ray would not retry its call, and the job would get an error.",
    "no_retries_left": "its call may have used up max_task_retries on earlier restarts.",
    "owns_actors": "actors that it created would die with it.",
    "owns_objects": "objects that it made with ray.put or by a task would be lost, and it has"
    " given references to them to others.",
}
_REMEDIES: dict[Objection, str] = {
    "cannot_tell": f"Load the agent or, if the job survives that actor's death, {_VOUCH}.",
    "rays_own": "Only the actors that run your own code can be restarted.",
    "restarts_the_run": f"To accept the second, set FailureConfig(max_failures=-1) and {_VOUCH}.",
    "in_process_group": "Use --guard.hook to save a checkpoint in time.",
    "no_max_restarts": f"Set max_restarts and max_task_retries on its class: {_BOTH_OPTIONS}.",
    "no_restarts_left": "Raise that, or set it to -1.",
    "lost_arguments": "Load large data in __init__, or pass it as ref = ray.put(data). Keep each"
    " such ref and handle in a variable for as long as the actor lives.",
    "unknown_arguments": f"If the actor's creator keeps them all, {_VOUCH}.",
    "no_max_task_retries": f"Set max_task_retries on its class: {_BOTH_OPTIONS}. If the job"
    f" catches the error, {_VOUCH}.",
    "no_retries_left": "Raise that, or set it to -1.",
    "owns_actors": 'Create them in the driver, or with lifetime="detached". If it creates them'
    f" anew when it starts, {_VOUCH}.",
    "owns_objects": "Return the values themselves, which then belong to the caller. If the job"
    f" copes with OwnerDiedError, {_VOUCH}.",
}
_DATA_OPTIONS = "Pass max_restarts=-1 and max_task_retries=-1 to map_batches, or leave both out."
# The user does not write these classes, so the remedy lies in the library's own settings.
_LIBRARY_REMEDIES: dict[tuple[Library, Objection], str] = {
    ("rllib", "no_max_restarts"): "Use config.fault_tolerance(restart_failed_env_runners=True).",
    ("rllib", "no_restarts_left"): "Raise max_num_env_runner_restarts in config.fault_tolerance.",
    ("rllib", "lost_arguments"): "Keep large data out of the config and env_config: give the"
    " environment a path, and load the data there.",
    ("data", "no_max_restarts"): _DATA_OPTIONS,
    ("data", "no_restarts_left"): _DATA_OPTIONS,
    ("data", "no_max_task_retries"): _DATA_OPTIONS,
    ("data", "no_retries_left"): _DATA_OPTIONS,
    ("data", "lost_arguments"): "Keep large data out of the function and fn_constructor_args:"
    " give the class a path, and load the data in __init__.",
}


def explain(reason: Objection, library: Library) -> str:
    """The cause and its remedy. It completes "The guard will not restart it: ..."."""
    return f"{_CAUSES[reason]} {_LIBRARY_REMEDIES.get((library, reason), _REMEDIES[reason])}"
