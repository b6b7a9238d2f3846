"""`make test-cuda`: the agent in PyTorch's real CUDA allocator, on the stand-in GPU."""

import json
import signal
import textwrap

import pytest

from harness import cuda, gpu_recordings
from harness.exporter import COMMAND, MIB, Exporter
from harness.run import Run
from harness.sandbox import wait_for
from ray_memory_exporter.why.agent_client import agent_environment

pytestmark = pytest.mark.gpu

GIB = 1 << 30
PRELUDE = f"""\
import json, os, sys, threading, time, traceback, torch
sys.path.append({cuda.SCENARIOS_FOLDER!r})
def gib(count, device=0):
    return torch.empty(int(count * 2**30), dtype=torch.uint8, device=device)
"""


@pytest.fixture(autouse=True)
def cards(sandbox):
    sandbox.env |= cuda.stand_in(sandbox.dir, gpus=3)


def command(sandbox, code):
    (script := sandbox.dir / "job.py").write_text(PRELUDE + textwrap.dedent(code))
    return cuda.PYTHON, script


def start(sandbox, code, **variables):
    """With the agent. It returns when the job prints "ready"."""
    job = sandbox.start(*command(sandbox, code), env=agent_environment({}) | variables)
    wait_for(lambda: "ready\n" in job.output or job.poll() is not None, "the job", 120)
    assert "ready\n" in job.output, job.output
    return job


def recorded(sandbox, code, **variables):
    with gpu_recordings.recording(sandbox, sandbox.dir / "job.jsonl.xz"):
        job = sandbox.start(*command(sandbox, code), env=agent_environment({}) | variables)
        job.wait(120)
    snapshots = gpu_recordings.snapshots("job", sandbox.dir)
    failures = [e.allocation for s in snapshots for e in s.new_events if e.event == "gpu_oom"]
    return job, snapshots, [each for each in failures if each.was_caught is not None]


OBSERVING = """
    import gc, multiprocessing, weakref
    seen = [torch.cuda.is_initialized(), len(os.listdir("/proc/self/task"))]
    child = multiprocessing.get_context("fork").Process(target=gib, args=(1,))
    child.start(), child.join()
    seen += [child.exitcode, torch.cuda.is_initialized()]
    gc.disable()
    model = torch.nn.Linear(4096, 4096).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(6):
        model(torch.empty(8192, 4096, device="cuda")).sum().backward()
        optimizer.step()
        time.sleep(0.25)
    def step():
        global alive
        kept = gib(1)
        alive = weakref.ref(kept)
        gib(100)
    try:
        step()
    except torch.OutOfMemoryError:
        seen.append(traceback.format_exc())
    seen += [alive() is None, gc.isenabled(), torch.cuda.max_memory_allocated()]
    seen += [torch.cuda.memory_stats(), torch._C._cuda_isHistoryEnabled()]
    print("seen", json.dumps(seen))
"""


@pytest.mark.parametrize("settings", ["", "backend:cudaMallocAsync"])
def test_a_job_sees_the_same_with_and_without_run(sandbox, settings):
    code = (
        OBSERVING if not settings else "torch.cuda.init()\nprint('seen', torch.cuda.memory_stats())"
    )
    job, env = command(sandbox, code), {"PYTORCH_CUDA_ALLOC_CONF": settings}
    alone, run = sandbox.run(*job, env=env), Run(sandbox, job, env=env)
    assert run.wait() == 0
    seen = [
        [line for line in text.splitlines() if line.startswith("seen")]
        for text in (alone, run.process.output)
    ]
    assert seen[0] and seen[0] == seen[1]
    if not settings:
        was_started, _, forks_status, *_ = json.loads(seen[1][0].removeprefix("seen"))
        assert (was_started, forks_status) == (False, 0)
        assert "OutOfMemoryError" in seen[1][0]


def test_no_reading_waits_for_a_lock_whose_holder_needs_the_gil(sandbox):
    """The pool sleeps in Python with the allocator's lock held. To wait for that is a deadlock."""
    job = start(sandbox, """
        import scenarios
        class SlowPool(scenarios._Pool):
            def _allocate(self, *arguments):
                print("ready")
                for _ in range(500):
                    time.sleep(0.01)
                return super()._allocate(*arguments)
        pool = SlowPool(0.1)
        print("done")
        os._exit(0)
    """)  # fmt: skip
    sandbox.run(*COMMAND, "why", job.pid, "--seconds=2")
    assert job.wait(60) == 0 and "done" in job.output


def test_a_fault_in_the_observer_leaves_the_jobs_error(sandbox):
    job = start(sandbox, """
        gib(1)
        os.getppid = None
        print("ready")
        gib(100)
    """)  # fmt: skip
    assert job.wait() == 1
    assert job.output.splitlines()[-1].startswith("torch.OutOfMemoryError: CUDA out of memory")
    assert "TypeError" not in job.output


def test_what_followed_each_error_is_known_even_of_a_process_that_lives_for_an_instant(sandbox):
    job, _, failures = recorded(sandbox, f"""
        import contextlib, multiprocessing
        def killed():
            with contextlib.suppress(torch.OutOfMemoryError):
                gib(101)
            os.kill(os.getpid(), {signal.SIGKILL:d})
        def retried():
            with contextlib.suppress(torch.OutOfMemoryError):
                gib(102)
            gib(103)
        def limited():
            torch.cuda.memory._set_allocator_settings("expandable_segments:True")
            torch.cuda.set_per_process_memory_fraction(0.25, 1)
            gib(30, device=1)
        for work in killed, retried, limited:
            child = multiprocessing.get_context("fork").Process(target=work)
            child.start(), child.join()
        thread = threading.Thread(target=gib, args=(104,))
        thread.start(), thread.join()
        with contextlib.suppress(torch.OutOfMemoryError):
            gib(105)
    """)  # fmt: skip
    assert job.poll() == 0, job.output
    caught = sorted((each.request // GIB, each.was_caught) for each in failures)
    assert caught == [
        (30, False),
        (101, False),
        (102, True),
        (103, False),
        (104, False),
        (105, True),
    ]
    (limited,) = (each for each in failures if each.limit)
    assert (limited.gpu.gpu, limited.limit, limited.has_expandable_segments) == (
        "1",
        20 * GIB,
        True,
    )


@pytest.mark.parametrize(
    ("ending", "was_caught"),
    [("raise ValueError", True), ("raise ValueError from error", False)],
)
def test_a_caught_error_is_not_blamed_for_a_later_one(sandbox, ending, was_caught):
    _, _, failures = recorded(sandbox, f"""
        try:
            gib(100)
        except torch.OutOfMemoryError as caught:
            error = caught
        gib(50)
        time.sleep(1)
        {ending}
    """)  # fmt: skip
    assert [each.was_caught for each in failures] == [was_caught]


def test_a_later_exporter_puts_each_devices_figures_on_the_right_card(sandbox):
    job = start(sandbox, """
        kept = gib(1, device=0), gib(3, device=1), torch.empty(33 << 18, pin_memory=True)
        gib(50, device=1)
        gib(60, device=1)
        gib(7, device=2)
        torch.cuda.reset_peak_memory_stats(2)  # With no tensor left, that makes its peak 0.
        print("ready")
        time.sleep(600)
    """, CUDA_VISIBLE_DEVICES="2,0,1")  # fmt: skip
    scrape = Exporter(sandbox).until(lambda s: s.sum("process_pinned_memory_bytes"), "the agent")
    names = "allocated_bytes", "reserved_bytes", "allocation_retries_total"
    figures = {
        g: [scrape.get(f"process_gpu_{n}", pid=job.pid, gpu=g) for n in names] for g in range(3)
    }
    assert figures == {0: [3 * GIB, 63 * GIB, 1], 1: [0, 7 * GIB, 0], 2: [GIB, GIB, 0]}
    assert scrape.value("process_pinned_memory_bytes", pid=job.pid) == 64 * MIB


def test_why_finds_a_childs_leak_and_leaves_its_recording_alone(sandbox):
    job = start(sandbox, """
        def engine():
            torch.cuda.memory._record_memory_history(max_entries=100_000)
            gib(70)
            global outputs
            outputs = []
            print("ready")
            while not os.path.exists("stop"):
                outputs.append(gib(1 / 64))  # the leak
                time.sleep(0.05)
            events = torch.cuda.memory._snapshot()["device_traces"][0]
            recorded = sum(each["action"] == "alloc" for each in events)
            print("is whole:", torch._C._cuda_isHistoryEnabled() and recorded == 1 + len(outputs))
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=engine).start()
    """)  # fmt: skip
    found = json.loads(sandbox.run(*COMMAND, "why", job.pid, "--seconds=8", "--json"))
    (sandbox.dir / "stop").touch()
    assert (found["pid"], found["kind"], found["memory"]) == (job.pid, "retained", "gpu"), found
    assert found["holders"][0]["path"].endswith("outputs")
    assert [each["pid"] != job.pid for each in found["children"]] == [True]
    assert (found["sites"][0]["function"], found["sites"][0]["callers"][0]) == ("gib", "engine")
    assert job.wait() == 0 and "is whole: True" in job.output


@pytest.mark.ray
def test_why_names_the_line_and_the_holder_in_actors(sandbox):
    start(sandbox, """
        import ray
        class Trainer:
            def __init__(self):
                self.model = torch.nn.Linear(1024, 1024).cuda()
                self.outputs, self.total = [], 0
            def forward(self):
                return self.model(torch.randn(1024, 1024, device="cuda"))
        class Hoarder(Trainer):
            def step(self):
                self.outputs.append(self.forward().detach())
        class Summer(Trainer):
            def step(self):
                self.total += self.forward().tanh().square().mean()
        class Healthy(Trainer):
            def step(self):
                self.forward().tanh().square().mean().backward()
        ray.init(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, include_dashboard=False,
                 _temp_dir=os.path.abspath("ray"))
        as_actor = ray.remote(num_cpus=0, num_gpus=0.25)
        actors = [as_actor(kind).remote() for kind in (Hoarder, Summer, Healthy)]
        for step in range(10_000):
            ray.get([actor.step.remote() for actor in actors])
            if step == 10:
                print("ready")
            time.sleep(0.1)
    """)  # fmt: skip
    groups = "Hoarder", "Summer", "Healthy"
    asked = [sandbox.start(*COMMAND, "why", group, "--seconds=10", "--json") for group in groups]
    assert [each.wait(120) for each in asked] == [0] * 3, [each.output for each in asked]
    print(*(each.output for each in asked))
    hoarder, summer, healthy = (json.loads(each.output) for each in asked)
    assert healthy["kind"] == "none"
    for found, path in ((hoarder, "self.outputs"), (summer, "self.total")):
        assert (found["kind"], found["memory"], found["holders"][0]["path"]) == (
            "retained",
            "gpu",
            path,
        )
    assert hoarder["sites"][0]["function"] == "step"
    # The graph keeps a tensor of the same size from each, so either can come first.
    assert {site["function"] for site in summer["sites"]} in ({"step"}, {"step", "forward"})


@pytest.mark.ray
def test_calls_get_their_rises_and_their_errors_in_an_async_actor(sandbox):
    job, snapshots, failures = recorded(sandbox, """
        import asyncio, ray
        @ray.remote(num_cpus=0, num_gpus=1)
        class Worker:
            async def record(self):
                tensors = gib(4), gib(4)
            async def brief(self):
                gib(2)
            async def held(self):
                tensors = gib(1), gib(2)
                await asyncio.sleep(0.5)
            async def keep(self):
                self.kept = gib(1)
            async def generate(self, index):
                await asyncio.sleep(1)
                setattr(self, f"output{index}", gib(1 / 128))
            async def largest(self):
                gib(75)
            async def piles_up(self):
                try:
                    [gib(10) for _ in range(10)]
                except torch.OutOfMemoryError:
                    pass
            async def idle(self):
                await asyncio.sleep(2)
            async def actor_update(self):
                await asyncio.sleep(0.5)
                update()
        def update():
            gib(30).view(torch.float32).requires_grad_().sin().sum().backward()
        ray.init(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, include_dashboard=False,
                 _temp_dir=os.path.abspath("ray"))
        worker = Worker.remote()
        for name in ["record", "idle", "held", "keep", *["brief"] * 100, "record"]:
            ray.get(getattr(worker, name).remote())
        ray.get([worker.generate.remote(index) for index in range(128)])
        ray.get(worker.largest.remote()), ray.get(worker.piles_up.remote())
        calls = [worker.actor_update.remote(), worker.idle.remote()]
        ray.wait(calls, num_returns=2)
        time.sleep(2)
    """)  # fmt: skip
    assert job.poll() == 0, job.output
    calls = [call for each in snapshots for call in each.calls if call.ended]

    def changes(method):
        return [c for call in calls if call.method == method for c in call.gpus.values()]

    rises = {m: {each.rise for each in changes(m)} for m in ("record", "brief", "held", "keep")}
    assert rises == {"record": {8 * GIB}, "brief": {2 * GIB}, "held": {3 * GIB}, "keep": {GIB}}
    assert [sum(each.kept for each in changes(m)) for m in ("keep", "brief")] == [GIB, 0]
    assert sum(each.kept for each in changes("generate")) == GIB  # although they overlap
    assert {each.rise for each in changes("piles_up")} == {70 * GIB}  # below the record
    assert [(f.method, f.is_in_backward, f.was_caught) for f in failures] == [
        ("piles_up", False, True),
        ("actor_update", True, False),
    ]
