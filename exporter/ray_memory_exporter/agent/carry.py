"""Has Ray carry the watchers to every node of a job, as a part of its runtime environment.

The parcel goes first in `py_modules`. Its `sitecustomize` then runs in each worker, and the first
worker on a node leaves a courier there. Nothing here may fail the job: each step that goes wrong
leaves things as they would be without it.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import re
import secrets
import socket
import sys
from collections.abc import Callable
from typing import Any

from . import own_environments
from .plan import (
    METADATA_KEY,
    NAMESPACE,
    OWN_LINE,
    RPC_SECONDS,
    Plan,
    ThisNode,
    detach,
    node_state,
    outbox_name,
    place,
)
from .triggers import CARRIER_VARIABLE, NO_AGENT_VARIABLE, PLAN_VARIABLE

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # how Ray hands a submitted environment to its driver
_OVERRIDE, _OVERRIDE_IS_OURS = "RAY_OVERRIDE_JOB_RUNTIME_ENV", "RAY_MEMORY_EXPORTER_OVERRIDE"
_PIN_SECONDS = 600  # until the job itself holds the parcel
_ANSWER_SECONDS = 40.0
_OWN_LINES = re.compile(f"{OWN_LINE}.*\n")
_followed: set[str] = set()  # submitted jobs, by Ray's id


def _ask(request: str, **facts: Any) -> tuple[dict[str, Any], bytes]:
    """Returns the answer of `run`, which is empty for no, and the parcel if it sent that."""
    with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as answer:
        line.settimeout(_ANSWER_SECONDS)
        line.connect(os.environ[CARRIER_VARIABLE])
        facts |= {
            "request": request,
            "pid": os.getpid(),
            "raylet": os.environ.get("RAY_RAYLET_PID"),
        }
        line.sendall(json.dumps(facts).encode() + b"\n")
        return json.loads(answer.readline()), answer.read()


def _give_up(error: Exception) -> None:
    """Tells `run` why the job goes unwatched."""
    with contextlib.suppress(Exception):
        # Only our own errors are quoted: another's text could hold an address with a password.
        _ask("unwatched", why=str(error) if type(error) is _Unwatched else type(error).__name__)


class _Unwatched(Exception):
    pass


def _with_plan(environment: dict[str, Any] | None, plan: Plan) -> dict[str, Any]:
    environment = dict(environment or {})
    if own_environments.names_an_image(environment):
        raise _Unwatched(own_environments.CONTAINERS)
    own = {PLAN_VARIABLE: plan.encode()} | ({} if plan.has_agent else {NO_AGENT_VARIABLE: "1"})
    environment["env_vars"] = {**(environment.get("env_vars") or {}), **own}
    # The `+` fails for what is no list, and leaves it to Ray to say so.
    others = environment.get("py_modules") or []
    environment["py_modules"] = ([] if plan.parcel in others else [plan.parcel]) + others
    return environment


def hook_submissions(client_class: Any) -> None:
    """Adds the plan to each job that Ray's `SubmissionClient` sends, for the CLI or the SDK."""
    send = client_class._do_request

    @functools.wraps(send)
    def do_request(client: Any, method: str, endpoint: str, **options: Any) -> Any:
        if (method, endpoint) == ("POST", "/api/jobs/"):
            try:
                options["json_data"] = _submission(send, client, options["json_data"])
            except Exception as error:
                _give_up(error)
        response = send(client, method, endpoint, **options)
        try:
            _after_answer(client, endpoint, options.get("json_data") or {}, response)
        except Exception as error:
            _give_up(error)
        return response

    client_class._do_request = do_request


def _submission(send: Any, client: Any, job: dict[str, Any]) -> dict[str, Any]:
    name = job.get("submission_id") or job.get("job_id") or f"raysubmit_{secrets.token_hex(8)}"
    answer, parcel = _ask("prepare", submission=name, entrypoint=job["entrypoint"])
    if not answer:
        return job
    plan = Plan.decode(answer["plan"])
    environment = _with_plan(job.get("runtime_env"), plan)
    path = f"/api/packages/{plan.parcel.replace('://', '/')}"
    if not send(client, "GET", path, timeout=_ANSWER_SECONDS).ok:  # This also pins it.
        response = send(client, "PUT", path, data=parcel, timeout=_ANSWER_SECONDS)
        if not response.ok:
            raise _Unwatched(f"Ray's dashboard answered {response.status_code} to its upload")
    metadata = {**(job.get("metadata") or {}), METADATA_KEY: plan.id}
    return job | {"submission_id": name, "runtime_env": environment, "metadata": metadata}


def _after_answer(client: Any, endpoint: str, sent: dict[str, Any], response: Any) -> None:
    """Tells `run` of a job that has been submitted, asked about, or seen to have ended."""
    if hasattr(client, "tail_job_logs"):
        _hide_own_lines(client.__class__)
    if not response.ok or not re.fullmatch("/api/jobs/[^/]*", endpoint):
        return
    job = sent or response.json()
    if not isinstance(job, dict) or METADATA_KEY not in (job.get("metadata") or {}):
        return
    name = job["submission_id"]
    if sent or name not in _followed:
        answer, _ = _ask(
            "follow",
            plan_id=job["metadata"][METADATA_KEY],
            submission=name,
            entrypoint=job["entrypoint"],
            dashboard=_way_to_dashboard(client, response),
        )
        if answer:
            _followed.add(name)
    if name in _followed and job.get("status") in ("SUCCEEDED", "FAILED", "STOPPED"):
        _ask("collect", submission=name)  # The script's next step may be to stop the cluster.


def _way_to_dashboard(client: Any, response: Any) -> dict[str, Any]:
    """Returns the address, token, cookies, proxies and authorities that have just worked."""
    requests, headers = sys.modules["requests"], response.request.headers
    found = requests.Session().merge_environment_settings(
        response.url, {}, None, client._verify, None
    )
    return {
        "url": response.url.rpartition("/api/jobs/")[0],
        "headers": {n: v for n, v in headers.items() if not n.lower().startswith("content-")},
        "proxies": found["proxies"],
        "authorities": requests.certs.where() if found["verify"] is True else found["verify"],
    }


@functools.cache
def _hide_own_lines(client_class: Any) -> None:
    """Removes our lines from the logs that this client reads, since `run` prints them itself."""
    tail, get = client_class.tail_job_logs, client_class.get_job_logs

    def cleaner(client: Any, job_id: str) -> Callable[[str], str]:
        if job_id not in _followed:
            with contextlib.suppress(Exception):
                client.get_job_info(job_id)  # `_after_answer` sees this.
        return functools.partial(_OWN_LINES.sub, "") if job_id in _followed else str

    @functools.wraps(tail)
    async def tail_job_logs(self: Any, job_id: str, *more: Any, **options: Any) -> Any:
        clean = cleaner(self, job_id)
        async for lines in tail(self, job_id, *more, **options):
            yield clean(lines)

    @functools.wraps(get)
    def get_job_logs(self: Any, job_id: str, *more: Any, **options: Any) -> str:
        return cleaner(self, job_id)(get(self, job_id, *more, **options))

    client_class.tail_job_logs, client_class.get_job_logs = tail_job_logs, get_job_logs


def remove_ours_from_job_config() -> None:
    """Takes our entries out of a submitted driver's environment. `driver_config` puts them back.

    `ray.init` refuses a key, such as `py_modules`, that the submitted environment has too.
    """
    config, plan = json.loads(os.environ[_JOB_CONFIG]), Plan.decode(os.environ[PLAN_VARIABLE])
    environment = config["runtime_env"]
    for name in PLAN_VARIABLE, NO_AGENT_VARIABLE:
        environment.get("env_vars", {}).pop(name, None)
    if others := [each for each in environment.pop("py_modules", ()) if each != plan.parcel]:
        environment["py_modules"] = others
    os.environ[_JOB_CONFIG] = json.dumps(config)
    if os.environ.pop(_OVERRIDE_IS_OURS, None):
        os.environ.pop(_OVERRIDE, None)


def driver_config(node: Any, config: Any) -> Any:
    """Returns the `JobConfig` with which a driver is to connect."""
    own_environments.stop()
    is_rays_own = sys.argv[0].startswith(sys.modules["ray"].__path__[0] + os.sep)
    if node.head or is_rays_own or config._client_job:
        return config
    try:
        gcs = node.get_gcs_client()
        if PLAN_VARIABLE in os.environ:
            plan = Plan.decode(os.environ[PLAN_VARIABLE])
            if not gcs.internal_kv_exists(plan.parcel.encode(), None, RPC_SECONDS):
                return config  # It joins another cluster than the one that it runs on.
            environment = _with_plan(config.runtime_env, plan)
        else:
            answer, parcel = _ask("prepare", session=node.session_name)
            if not answer:
                return config
            plan = Plan.decode(answer["plan"])
            environment = _with_plan(config.runtime_env, plan)
            gcs.pin_runtime_env_uri(plan.parcel, _PIN_SECONDS, RPC_SECONDS)
            gcs.internal_kv_put(plan.parcel.encode(), parcel, False, None, _ANSWER_SECONDS)
            if _claim(gcs, plan.key("lead"), b"{}"):
                _start_courier(plan, _this_node(node)._replace(outbox=answer["outbox"]))
                _ask("joined", session=node.session_name)
        ours = copy.copy(config)
        ours.set_runtime_env(environment)
        own_environments.start(plan, gcs)
        return ours
    except Exception as error:
        _give_up(error)
        return config


def on_worker_connected(worker: Any) -> None:
    """Starts the node's courier, if this is the job's first worker there."""
    plan, node = Plan.decode(os.environ[PLAN_VARIABLE]), worker.node
    gcs, here = node.get_gcs_client(), _this_node(node)
    own_environments.start(plan, gcs)
    metadata = worker.core_worker.get_job_config().metadata
    job = ""
    if not plan.submission or metadata.get("job_submission_id") == plan.submission:
        job = worker.current_job_id.hex()
        with contextlib.suppress(OSError):
            return _note_job(plan, here, job)  # The node's watcher is there already.
        if not gcs.internal_kv_exists(plan.key("lead"), NAMESPACE, RPC_SECONDS):
            return None  # A detached actor can outlive its job.
    elif os.environ.get("RAY_worker_niceness") == "0" and _claim(gcs, plan.key("lead"), b"{}"):  # noqa: SIM112
        # This is Ray's actor that will start a submitted job's command.
        logs = node.get_logs_dir_path()
        here = here._replace(
            outbox=os.path.join(logs, outbox_name(plan.id)),
            job_supervisor=os.getpid(),
            job_log=os.path.join(logs, f"job-driver-{plan.submission}.log"),
        )
        if _OVERRIDE not in os.environ:  # for a driver that is started without our PYTHONPATH
            os.environ[_OVERRIDE] = os.environ[_OVERRIDE_IS_OURS] = "1"
    else:
        return None
    if not _is_seen_by_run(plan):
        here = here._replace(watches=_claim_node(gcs, plan, here, job))
    if here.watches or here.outbox:
        _start_courier(plan, here)
    return None


def _this_node(node: Any) -> ThisNode:
    raylet = int(os.environ.get("RAY_RAYLET_PID") or 0)
    session = node.get_session_dir_path()
    return ThisNode(node.gcs_address, node.node_id, socket.gethostname(), session, raylet, False)


def _claim(gcs: Any, key: bytes, value: bytes) -> bool:
    """Returns whether this process was the first to set the key."""
    return bool(gcs.internal_kv_put(key, value, False, NAMESPACE, RPC_SECONDS))


def _note_job(plan: Plan, here: ThisNode, job: str) -> None:
    """Tells the node's watcher of a Ray job's id. One command can run several drivers."""
    os.close(os.open(f"{plan.folder(here.session)}/job-{job}", os.O_CREAT | os.O_WRONLY, 0o600))


def _claim_node(gcs: Any, plan: Plan, here: ThisNode, job: str) -> bool:
    """Returns whether this worker is to start the node's watcher."""
    key, why = plan.key("state", place()), ""
    if gcs.internal_kv_exists(key, NAMESPACE, RPC_SECONDS):
        with contextlib.suppress(OSError):  # If its watcher has ended, nobody would clear up.
            _note_job(plan, here, job)
        return False
    if sys.platform != "linux":
        why = "it does not run Linux"
    elif sys.version_info < (3, 10):
        why = "its Python is 3.9, and a watcher needs 3.10"
    else:
        try:
            os.makedirs(plan.folder(here.session), 0o700, exist_ok=True)
            _note_job(plan, here, job)
        except OSError as error:
            why = f"Ray's folder cannot be written to: {error.strerror}"
    state = node_state(here.node_id, here.hostname, "unwatched" if why else "starting", why)
    return _claim(gcs, key, state) and not why


def _is_seen_by_run(plan: Plan) -> bool:
    """Whether `run` watches this worker itself: that of a driver or a raylet that it started."""
    if place() != plan.home:
        return False
    pid = os.getpid() if plan.submission else plan.supervisor
    with contextlib.suppress(OSError):
        while pid not in (0, plan.supervisor):
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = int(stat.read().rpartition(b")")[2].split()[1])
    return pid == plan.supervisor


def _start_courier(plan: Plan, here: ThisNode) -> None:
    detach("courier", plan.encode(), json.dumps(here))
