"""`make test-cuda`: the verdict under `run`, on real Ray and PyTorch's real allocator."""

import json
import re

import pytest

from harness import cuda
from harness.exporter import COMMAND, Exporter
from harness.run import Run
from harness.sandbox import ROOT
from ray_memory_exporter.gpu_check.scenarios import SCENARIOS
from ray_memory_exporter.why.agent_client import agent_environment

pytestmark = pytest.mark.gpu


def run_scenario(sandbox, name, *flags):
    sandbox.env |= cuda.stand_in(sandbox.dir)
    job = cuda.PYTHON, ROOT / "harness/gpu_job.py", name, 5, sandbox.dir / "ray"
    return Run(sandbox, job, *flags)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mask_in_constructor", ()),
        ("beside_own_sleeping_pool", ()),
        ("many_holes", ()),
        ("engine_stays_awake", ()),
        ("engine_stays_awake", ("--no-agent",)),
        ("collective_buffers", ()),
    ],
)
def test_the_incident_and_the_log_give_the_reason_and_the_method(sandbox, name, flags):
    run = run_scenario(sandbox, name, *flags)
    assert run.wait() == 1
    (log := sandbox.dir / "job.log").write_text(
        re.sub(r"(?m)^ray-memory-exporter: .*", "", run.process.output)
    )
    _, reason, method, _ = SCENARIOS[name]
    worker = int(re.findall(r"ray::\S+ \(pid=(\d+)", log.read_text())[-1])
    for path in (run.report["incident"], log):
        answer = json.loads(sandbox.run(*COMMAND, "explain", "--json", path))
        assert (answer["gpu_reason"], answer["method"]) == (reason, method)
        assert answer["victim_pid"] == worker
        assert (answer["culprit_pid"] not in (None, worker)) == (reason == "neighbour")
    (headline,) = (line for line in run.said if line.startswith("GPU 0 ran out "))
    assert f".{method} (pid {worker})" in headline


def test_an_error_that_is_caught_is_only_counted(sandbox):
    run = run_scenario(sandbox, "caught")
    assert run.wait() == 0
    assert (run.report["events"], run.report["incident"]) == ({"gpu_oom": 1}, None)
    assert not [line for line in run.said if "ran out" in line]


CAUGHT_BY_THE_DRIVER = """
import os, sys, time, ray
def step(count):
    import torch
    torch.empty(count << 30, dtype=torch.uint8, device="cuda")
@ray.remote(num_cpus=0, num_gpus=0.25)
class Trainer:
    def step(self, count):
        step(count)
@ray.remote(num_cpus=0, num_gpus=0.25, retry_exceptions=True)
def retried(mark):
    is_first = not os.path.exists(mark)
    open(mark, "w").close()
    step(100 if is_first else 1)
ray.init(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, include_dashboard=False,
         _temp_dir=sys.argv[2])
trainer = Trainer.remote()
if sys.argv[1] == "retry":
    ray.get(retried.remote(sys.argv[2] + "/mark"))
for count in (200, 100) if sys.argv[1] != "retry" else ():
    try:
        ray.get(trainer.step.remote(count))
    except RuntimeError:
        pass
for _ in range(8 * (sys.argv[1] != "brief")):
    ray.get(trainer.step.remote(50))
    time.sleep(1)
if sys.argv[1] == "then_fatal":
    ray.get([trainer.step.remote(count) for count in (90, 1, 1)])
"""


def drivers_job(sandbox, name):
    (job := sandbox.dir / "job.py").write_text(CAUGHT_BY_THE_DRIVER)
    sandbox.env |= cuda.stand_in(sandbox.dir)
    return cuda.PYTHON, job, name, sandbox.dir / "ray"


@pytest.mark.parametrize(("name", "errors"), [("brief", 2), ("retry", 1)])
def test_so_is_one_that_the_driver_or_rays_retry_catches(sandbox, name, errors):
    run = Run(sandbox, drivers_job(sandbox, name))
    assert run.wait() == 0
    assert (run.report["events"], run.report["incident"]) == ({"gpu_oom": errors}, None)
    assert not [each for each in run.report["notices"] if each["kind"] == "gpu_oom"]
    assert not list(sandbox.dir.rglob("incident-*.json"))


def test_an_exporter_tells_a_drivers_search_from_the_error_that_ends_it(sandbox):
    command = drivers_job(sandbox, "then_fatal")
    exporter = Exporter(sandbox)
    job = sandbox.start(*command, env=agent_environment({}))

    def errors(caught):
        name = "last_gpu_error_request_bytes"
        scrape = exporter.until(lambda s: s.all(name, caught=caught), f"caught={caught}", 90)
        return {each.labels["caught"]: each.value / 2**30 for each in scrape.all(name)}

    assert "false" not in errors("true")
    assert errors("false") == {"true": 100, "false": 90}
    assert job.wait() == 1
    (line,) = (each for each in exporter.process.output.splitlines() if "Incident: " in each)
    assert "asked for 90.0 GiB" in line


def said_of(sandbox, name):
    (job := sandbox.dir / "job.py").write_text(FAST_JOBS)
    sandbox.env |= cuda.stand_in(sandbox.dir)
    run = Run(sandbox, (cuda.PYTHON, job, name, sandbox.dir / "ray"))
    assert run.wait() == 1
    print(*run.said, sep="\n")
    return "\n".join(run.said)


FAST_JOBS = """
import sys, time, ray
def gib(count):
    import torch
    return torch.empty(int(count * 2**30), dtype=torch.uint8, device="cuda")
class Base:
    def __init__(self, size):
        self.weights, self.kept = gib(size), []
    def evaluate(self):
        self.kept.append(gib(1))
    def update(self):
        gib(5), gib(5)
        sys.modules["torch"].cuda.empty_cache()
    def onload(self):
        self.optimizer = gib(40)
    def offload(self):
        del self.optimizer
    def long_batch(self):
        gib(15), gib(15)
actor = ray.remote(num_cpus=0, num_gpus=0.25)
Trainer, Scorer = (actor(type(name, (Base,), {})) for name in ("Trainer", "Scorer"))
ray.init(num_cpus=0, num_gpus=1, object_store_memory=100 << 20, include_dashboard=False,
         _temp_dir=sys.argv[2])
trainer = Trainer.remote(20)
leaker = Scorer.remote(1) if sys.argv[1] == "neighbour" else trainer
for step in range(100):
    if sys.argv[1] == "moves":
        ray.get([trainer.onload.remote(), trainer.update.remote()])
        ray.get(trainer.offload.remote() if step < 20 else trainer.long_batch.remote())
    else:
        ray.get(leaker.evaluate.remote())
        ray.get(trainer.update.remote())
    time.sleep(0.1)
"""


def test_a_leak_that_kills_in_seconds_is_known_by_its_calls(sandbox):
    said = said_of(sandbox, "own")
    assert "Each call of evaluate kept 1.00 GiB" in said and "micro-batch" not in said


def test_so_is_a_neighbours(sandbox):
    said = said_of(sandbox, "neighbour")
    assert "in Trainer.update" in said and "Each call of Scorer.evaluate (pid" in said


def test_an_optimiser_that_moves_on_and_off_the_card_is_no_leak(sandbox):
    said = said_of(sandbox, "moves")
    assert "kept" not in said and "micro-batch" in said
