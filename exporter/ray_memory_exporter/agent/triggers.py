"""Starts the agent when Ray has connected or CUDA has started, and not before.

A thread changes what a plain program can do: it takes address space, and forbids some system
calls. Ray and CUDA bring threads of their own, so one more does no harm there.

It also calls carry.py, when a job is submitted or a driver or worker connects to a cluster.

Every Python of a job runs this file, so it imports only what the interpreter has already loaded.
"""

import os
import sys

_LAST_WORDS_VARIABLE = "RAY_MEMORY_EXPORTER_LAST_WORDS"
CARRIER_VARIABLE = "RAY_MEMORY_EXPORTER_CARRIER"  # the socket of `run`, on its own machine
PLAN_VARIABLE = "RAY_MEMORY_EXPORTER_PLAN"  # on a cluster's nodes
NO_AGENT_VARIABLE = "RAY_MEMORY_EXPORTER_NO_AGENT"
_GPU_MODULES = "torch.cuda", "torch_npu.npu"  # ROCm has the first, and Ascend the second.
_OWN_MODULES = {name: sys.modules[name] for name in (__name__.rpartition(".")[0], __name__)}
_WORKER_MODE = 1  # Ray's number
_has_last_words = False


def start() -> None:
    """Let `ray-memory-exporter why` look into this process. A second call does nothing."""
    if sys.platform == "linux":
        install()
        _start_agent()


def install() -> None:
    """Set the triggers, unless another copy of the agent has."""
    if any(type(finder).__name__ == RayMemoryTriggers.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, triggers := RayMemoryTriggers())
    triggers.find_spec("")
    # The job's outermost Python may be a driver that fails before Ray connects. It signs the
    # variable, so that the Pythons below it know that they are not the outermost.
    own_pid, value = str(os.getpid()), os.environ.get(_LAST_WORDS_VARIABLE, "")
    if value.startswith("/"):
        value = os.environ[_LAST_WORDS_VARIABLE] = f"{own_pid}:{value}"
    if value.partition(":")[0] == own_pid:
        _arrange_last_words()


def _on_ray_connected() -> None:
    """Runs on the thread that connected, each time that a driver or a worker does."""
    if _wants_agent():
        _start_agent()


def _wants_agent() -> bool:
    return sys.platform == "linux" and NO_AGENT_VARIABLE not in os.environ


def _carry(function: str, *arguments: object) -> object:
    """Calls a function of carry.py. Returns None if it fails."""
    try:
        _restore_own_modules()
        from . import carry

        return getattr(carry, function)(*arguments)
    except Exception:
        return None


def _restore_own_modules() -> None:
    for name, module in _OWN_MODULES.items():
        sys.modules.setdefault(name, module)


def _on_gpu_started(module: object) -> None:
    """Runs within PyTorch's own start of CUDA, which any exception from here would fail."""
    _start_agent()
    try:
        from .gpu import start

        start(module)
    except Exception:
        pass


class RayMemoryTriggers:
    """An import finder that finds nothing, so it is in no traceback and changes no module.

    Ray and PyTorch each go on to import many modules after the one that matters here. At each
    import it looks whether that one is ready.
    """

    def __init__(self) -> None:
        self._worker: object = None
        self._queues: dict[str, object] = {}
        self._awaits_connect = CARRIER_VARIABLE in os.environ or PLAN_VARIABLE in os.environ
        self._awaits_client = CARRIER_VARIABLE in os.environ

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        try:
            if "ray._private.worker" in sys.modules:
                self._watch_ray()
                if self._awaits_connect:
                    self._watch_connect(sys.modules["ray._private.worker"])
            if name == "ray.dashboard.modules.job.sdk" and self._awaits_client:
                self._awaits_client = False
                from ray.dashboard.modules.dashboard_sdk import (
                    SubmissionClient,
                )  # as it is about to

                _carry("hook_submissions", SubmissionClient)
            for module in _GPU_MODULES:
                if module in sys.modules and _wants_agent():
                    self._watch_gpu(module)
            if name == "ray.util.client.worker":  # Ray Client imports it in order to connect.
                _on_ray_connected()
        except Exception:  # A mock, or a release that works otherwise, gets no agent.
            pass

    def _watch_ray(self) -> None:
        worker = vars(sys.modules["ray._private.worker"]).get("global_worker")
        if worker is None or worker is self._worker:
            return
        self._worker, original = worker, worker.set_is_connected

        def set_is_connected(is_connected: bool) -> None:  # the last step of Ray's `connect`
            original(is_connected)
            if is_connected:
                _on_ray_connected()
                if PLAN_VARIABLE in os.environ and getattr(worker, "mode", None) == _WORKER_MODE:
                    _carry("on_worker_connected", worker)

        worker.set_is_connected = set_is_connected

    def _watch_connect(self, module: object) -> None:
        if (original := vars(module).get("connect")) is None:
            return
        self._awaits_connect = False

        def connect(node: object, *arguments: object, **options: object) -> object:
            config = options.get("job_config")  # Only a driver has one.
            # A driver that has started a Ray of its own is left alone.
            is_guest = not getattr(node, "head", True)
            if config and (is_guest or f"{__package__}.carry" in sys.modules):
                options["job_config"] = _carry("driver_config", node, config) or config
            return original(node, *arguments, **options)

        connect.__wrapped__ = original  # type: ignore[attr-defined]
        vars(module)["connect"] = connect
        if PLAN_VARIABLE in os.environ and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
            _carry("remove_ours_from_job_config")

    def _watch_gpu(self, name: str) -> None:
        module = sys.modules[name]
        calls = vars(module).get("_queued_calls")
        if calls is not None and calls is not self._queues.get(name):
            self._queues[name] = calls
            # As `_lazy_call` does, but that reads source files and takes a lock.
            calls.append((lambda: _on_gpu_started(module), []))
            if vars(module).get("_initialized"):  # The agent was loaded late.
                _on_gpu_started(module)


def _start_agent() -> None:
    try:
        _restore_own_modules()
        if getattr(sys, "_ray_memory_agent", None) != os.getpid():
            sys._ray_memory_agent = os.getpid()  # type: ignore[attr-defined]
            _arrange_last_words()
            from .listener import listen

            listen()
        from .calls import follow_calls

        follow_calls()
    except Exception:
        pass


def _arrange_last_words() -> None:
    global _has_last_words
    path = os.environ.get(_LAST_WORDS_VARIABLE, "").lstrip("0123456789:")
    if path and not _has_last_words:
        import atexit

        _has_last_words = True
        atexit.register(_write_last_words, path)


def _write_last_words(path: str) -> None:
    """Give `run` the exception that ends the driver, which it cannot read off a terminal."""
    error = getattr(sys, "last_value", None)
    try:
        # Not after Ctrl-C: an import would make Python forget it, and exit with 1, not by SIGINT.
        if isinstance(error, Exception) and not sys.argv[0].endswith("default_worker.py"):
            import traceback

            text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(text.encode(errors="backslashreplace")[-65536:])
    except Exception:
        pass
