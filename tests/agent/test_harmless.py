"""Jobs that would notice if a look held one of their objects, or changed one, for an instant."""

import contextlib
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.agent_jobs import PYTHON, job, prompt
from ray_memory_exporter.why import agent_client
from ray_memory_exporter.why.agent_client import AgentClient, AgentError

ANSWERING = "\nprint('ready')\nwhile True:\n    print(eval(input()))\n"
# The job's `check` runs over and over, on two threads. Ballast makes each walk many slices long.
STRESS = """
import gc, json, sys, threading, time, weakref
ballast = [[{{'n': [n]}} for n in range(30)] for _ in range(30)]
faults, rounds, lock = set(), [0], threading.Lock()
{code}
def keep_checking():
    while True:
        with lock:
            try:
                check()
            except Exception as error:
                faults.add(repr(error)[:80])
            rounds[0] += 1
def spin():
    while True:
        pass
threading.Thread(target=keep_checking, daemon=True).start()
if {spins}:
    threading.Thread(target=spin, daemon=True).start()
"""
CHECKS = {
    "resizes": """
import numpy
arrays = [numpy.zeros(1000) for _ in range(30)]
buffers = [bytearray(9000) for _ in range(30)]
def check():
    for n in range(30):
        arrays[n].resize(1000 + rounds[0] % 2)
        buffers[n] += b'x'
        del buffers[n][-1]
""",
    "reference counts": """
class Thing:
    def __init__(self):
        self.parts = [[] for _ in range(12)]
things = [Thing() for _ in range(30)]
def counts():
    return [sys.getrefcount(each) for thing in things for each in (thing, thing.parts)]
usual = counts()
def check():
    assert counts() == usual
""",
    "lifetimes": """
class Thing:
    def __del__(self):
        if threading.get_ident() not in sys.modules['threading']._active:
            faults.add('finalized on the agent')
things = [Thing() for _ in range(30)]
def check():
    for n in range(30):
        watch = weakref.ref(things[n])
        things[n] = Thing()
        assert watch() is None
""",
    "the collector's settings": """
def check():
    assert gc.isenabled() and sys.getswitchinterval() == 0.005
""",
    "frames": """
def waits():
    payload = set()
    yield weakref.ref(payload)
waiting = [waits() for _ in range(30)]
watches = [next(each) for each in waiting]
def check():
    for n in range(30):
        waiting[n] = waits()
        assert watches[n]() is None
        watches[n] = next(waiting[n])
""",
}


def walk_for(agent, seconds):
    agent.ask("begin")
    agent.ask("trace")
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        assert agent.ask("walk")["holders"]


def faults_of(process):
    faults, rounds = json.loads(prompt(process, "json.dumps([list(faults), rounds[0]])"))
    assert rounds > 10
    return faults


@pytest.mark.parametrize("name", CHECKS)
def test_the_job_never_finds_the_agent_holding_or_changing_anything(tmp_path, name):
    code = STRESS.format(code=CHECKS[name], spins=name == "reference counts") + ANSWERING
    python = sys.executable if "numpy" in code else PYTHON
    with job(tmp_path, code, python=python) as process, AgentClient(process.pid, 60) as agent:
        walk_for(agent, 1)
        assert faults_of(process) == []


def test_nor_with_a_tiny_switch_interval_or_when_stopped_in_mid_slice(tmp_path):
    check = CHECKS["reference counts"] + "sys.setswitchinterval(1e-5)"
    code = STRESS.format(code=check, spins=True) + ANSWERING
    with job(tmp_path, code) as process, AgentClient(process.pid, 60) as agent:
        agent.ask("begin")
        agent._socket.sendall(b'{"do": "survey"}\n')
        for _ in range(40):
            for number, seconds in (signal.SIGSTOP, 0.02), (signal.SIGCONT, 0.003):
                process.send_signal(number)
                time.sleep(seconds)
        assert "grown" in agent._read()
        assert faults_of(process) == []


def test_a_look_starts_no_collection_and_keeps_no_class_function_or_globals(tmp_path):
    code = """
import gc, weakref
ballast = [[{'n': [n]} for n in range(30)] for _ in range(30)]
made = {'__name__': 'made'}
source = 'class Kind:\\n __slots__ = "a"\\ndef make(): pass\\ndata = set()'
exec(compile(source, __file__, 'exec'), made)
held = [made['Kind'](), made['make']]
watches = [weakref.ref(each) for each in (made['Kind'], made['make'].__code__, made['data'])]
del made
collections = []
def drop():
    held.clear()
    gc.collect()
    return [watch() for watch in watches]
gc.collect()
gc.callbacks.append(lambda *_: collections.append(1))
"""
    with job(tmp_path, code + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        for request in "begin", "survey", "walk", "trace", "walk", "sites", "stores":
            agent.ask(request)
        assert prompt(process, "collections") == "[]"
        assert prompt(process, "drop()") == "[None, None, None]"


def test_attributes_are_named_and_no_dict_is_made_or_module_imported(tmp_path):
    code = """
import functools, gc, sys
class Env:
    frames = None
    @functools.cached_property
    def table(self):
        raise SystemExit
env, other = Env(), Env()
env.frames, env.table, other.rare = [bytes(90_000)], [bytes(90_000)], [bytes(90_000)]
def state():
    return [list(map(type, gc.get_referents(each))) for each in (env, other)], len(sys.modules)
"""
    with job(tmp_path, code + ANSWERING) as process:
        before = prompt(process, "state()")
        with AgentClient(process.pid, 60) as agent:
            agent.ask("begin")
            paths = {holder["path"] for holder in agent.ask("walk")["holders"]}
        assert prompt(process, "state()") == before
    assert {"__main__.env.frames", "__main__.env.table", "__main__.other.rare"} <= paths


def test_what_a_job_got_from_locals_stays_as_it_was(tmp_path):
    code = """
        def main():
            value = 1
            snapshot = locals()
            value = 2
            print('ready'); input()
            print(snapshot['value'])
        main()
    """
    with job(tmp_path, code) as process, AgentClient(process.pid, 60) as agent:
        agent.ask("begin")
        agent.ask("walk")
        assert prompt(process) == "1"


def test_a_job_with_its_own_name_for_tracemallocs_start_keeps_its_tracing(tmp_path):
    code = "from tracemalloc import start, take_snapshot"
    with job(tmp_path, code + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        agent.ask("begin")
        agent.ask("trace")
        prompt(process, "start()")
        agent.ask("stop_tracing")
        assert prompt(process, "take_snapshot().traceback_limit") == "1"


def test_a_look_stops_if_the_jobs_audit_hook_makes_it_lose_the_gil(tmp_path):
    hook = "def check(): pass\n"
    hook += "sys.addaudithook(lambda event, _: event == 'sys._current_frames' and time.sleep(0.01))"
    code = STRESS.format(code=hook.replace("pass", "time.sleep(0.001)"), spins=False) + ANSWERING
    with (
        job(tmp_path, code) as process,
        AgentClient(process.pid, 60) as agent,
        pytest.raises(AgentError, match="LostTheGil"),
    ):
        walk_for(agent, 5)


def test_two_conversations_that_lose_the_gil_leave_the_jobs_settings_as_they_were(tmp_path):
    hook = "def check(): time.sleep(0.001)\n"
    hook += "sys.addaudithook(lambda event, _: event == 'sys._current_frames' and time.sleep(0.01))"
    with job(tmp_path, STRESS.format(code=hook, spins=False) + ANSWERING) as process:
        settings = "__import__('gc').isenabled(), sys.getswitchinterval()"
        before = prompt(process, settings)
        with AgentClient(process.pid, 60) as first, AgentClient(process.pid, 60) as second:

            def ask_often():
                for _ in range(300):
                    second.ask("begin")

            first.ask("begin")
            with ThreadPoolExecutor(1) as pool:
                asking = pool.submit(ask_often)
                while not asking.done():
                    with contextlib.suppress(AgentError):
                        first.ask("walk")
                asking.result()
        assert prompt(process, settings) == before


def test_it_answers_again_after_the_job_ran_out_of_descriptors(tmp_path):
    with job(tmp_path, "import resource, sys\n" + ANSWERING) as process:
        usual = prompt(process, "resource.getrlimit(resource.RLIMIT_NOFILE)")
        prompt(process, f"resource.setrlimit(resource.RLIMIT_NOFILE, (3, {usual}[1]))")
        with pytest.raises(AgentError, match="does not answer"):
            AgentClient(process.pid, 0.3)
        prompt(process, f"resource.setrlimit(resource.RLIMIT_NOFILE, {usual})")
        assert agent_client.relieve(process.pid, 20)


# As far as the agent reads it. A pluggable allocator's statistics raise this.
CUDA = """
import gc, sys, types
def no_statistics(device):
    raise RuntimeError('CUDAPluggableAllocator does not yet support getDeviceStats')
cuda = sys.modules['torch.cuda'] = types.ModuleType('torch.cuda')
vars(cuda).update(_initialized=True, device_count=lambda: 1, memory_allocated=no_statistics)
full_collections = lambda: gc.get_stats()[2]['collections']
"""


def test_with_cuda_there_is_no_collection_while_the_collector_is_off(tmp_path):
    with job(tmp_path, CUDA + "gc.disable()" + ANSWERING) as process:
        before = prompt(process, "full_collections()")
        relief = agent_client.relieve(process.pid, 20)
        assert prompt(process, "gc.enable() or full_collections()") == before
        assert not relief.has_collected
        assert agent_client.relieve(process.pid, 20).has_collected
        assert prompt(process, "full_collections()") != before


def test_an_allocator_without_statistics_does_not_fail_the_capture(tmp_path):
    with job(tmp_path, CUDA + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        agent.ask("begin")
        assert "gpu_in_use" not in agent.ask("measure")


@pytest.mark.parametrize("is_patched_first", [True, False])
def test_it_answers_under_gevent_while_a_greenlet_is_busy(tmp_path, is_patched_first):
    steps = ["import gevent.monkey; gevent.monkey.patch_all()", "agent.start()"]
    code = "from ray_memory_exporter import agent\n"
    code += "\n".join(steps if is_patched_first else reversed(steps))
    code += "\nkept = [bytes(90_000)]\nprint('ready')\nwhile True: pass"
    with (
        job(tmp_path, code, dict(os.environ), sys.executable) as process,
        AgentClient(process.pid, 20) as agent,
    ):
        agent.ask("begin")
        assert "__main__.kept" in {holder["path"] for holder in agent.ask("walk")["holders"]}
