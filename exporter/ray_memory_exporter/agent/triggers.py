"""Starts the agent when Ray has connected or CUDA has started, and not before.

A thread changes what a plain program can do: it takes address space, and forbids some system
calls. Ray and CUDA bring threads of their own, so one more does no harm there.

Every Python of a job runs this file, so it imports only what the interpreter has already loaded.
"""

import os
import sys

_LAST_WORDS_VARIABLE = "RAY_MEMORY_EXPORTER_LAST_WORDS"
_GPU_MODULES = "torch.cuda", "torch_npu.npu"  # ROCm has the first, and Ascend the second.
_OWN_MODULES = {name: sys.modules[name] for name in (__name__.rpartition(".")[0], __name__)}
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
    _start_agent()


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

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        try:
            if "ray._private.worker" in sys.modules:
                self._watch_ray()
            for module in _GPU_MODULES:
                if module in sys.modules:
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

        worker.set_is_connected = set_is_connected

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
        for name, module in _OWN_MODULES.items():
            sys.modules.setdefault(name, module)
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
