"""Whether an actor would come back after a kill."""

from typing import NamedTuple

from ray_memory_exporter.actions.agent_client import AgentClient, AgentError


class RestartPolicy(NamedTuple):
    """In both limits, -1 stands for none."""

    max_restarts: int
    restarts_used: int
    max_task_retries: int  # of the actor's least retried method
    owned_actors: int = 0  # which would die with it

    @property
    def restarts_left(self) -> int:
        return -1 if self.max_restarts < 0 else max(0, self.max_restarts - self.restarts_used)


def restart_policy(pid: int, timeout: float, procfs: str = "/proc") -> RestartPolicy | None:
    """Whether Ray will restart this actor and retry its call. None if that cannot be told."""
    try:
        with AgentClient(pid, timeout, procfs) as agent:
            answer = agent.ask("restart_policy")
    except AgentError:
        return None
    return RestartPolicy(*(answer[name] for name in RestartPolicy._fields))
