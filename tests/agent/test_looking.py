"""A look runs none of the job's code, tells none of its data, and leaves nothing behind."""

import json
import subprocess
import sys

import pytest

from harness.agent_jobs import job, prompt
from harness.sandbox import wait_for
from ray_memory_exporter.why.agent_client import AgentClient

WHOLE_LOOK = "survey walk measure survey trace walk sites stop_tracing stores".split()  # noqa: SIM905
ANSWERING = "\nprint('ready')\nwhile True:\n    print(eval(input()))\n"


def look(agent, requests=WHOLE_LOOK):
    assert not agent.ask("begin")["is_busy"]
    return [agent.ask(request) for request in requests]


def holders(walk):
    return {holder["path"]: holder for holder in walk["holders"]}


def test_it_runs_no_hook_of_the_jobs_and_tells_no_key_or_value(tmp_path):
    code = """
import collections, sys, types, weakref
CALLS = []
def trap(name, answer=None):
    return lambda *_: CALLS.append(name) or answer
HOOKS = dict(
    __getattr__=trap('getattr'), __getattribute__=trap('getattribute'), __len__=trap('len', 0),
    __iter__=trap('iter'), __reversed__=trap('reversed'), __getitem__=trap('getitem'),
    __sizeof__=trap('sizeof', 0), __repr__=trap('repr', ''), __eq__=trap('eq'),
    __hash__=trap('hash', 0), __bool__=trap('bool', True), keys=trap('keys'), copy=trap('copy'),
    values=trap('values'), items=trap('items'), nbytes=property(trap('nbytes')),
    __class__=property(trap('class')),
)
Meta = type('Meta', (type,), HOOKS)
SECRET = 'hunter2'
def filled(base, *arguments):
    return Meta('Trap', (base,), HOOKS)(*arguments)
data = [SECRET * 9000 + str(n) for n in range(50)]
traps = [filled(base, data) for base in (list, tuple, set, frozenset, collections.deque)]
traps += [filled(dict, {SECRET + str(n): each for n, each in enumerate(data)}), filled(object)]
traps += [Meta('Shy', (), {**HOOKS, '__dict__': property(trap('dict'))})()]
proxy = weakref.proxy(traps[-1])
by_key = {SECRET: bytes(100_000)}
sys.modules['lazy'] = filled(types.ModuleType, 'lazy')
CALLS.clear()
"""
    with job(tmp_path, code + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        answers = look(agent)
        assert prompt(process, "CALLS") == "[]"
    assert holders(answers[1])["__main__.by_key"]["host"] > 100_000
    assert "hunter2" not in json.dumps(answers)


def test_it_sizes_large_containers_from_a_sample(tmp_path):
    code = """
import collections
as_list = [bytes(1000 + n % 2 * 2000) for n in range(100_000)]
as_dict = {n: bytes(1000) for n in range(100_000)}
as_deque = collections.deque([bytes(1000)] for n in range(100_000))
"""
    with job(tmp_path, code + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        found = holders(look(agent, ["walk"])[0])
    for name, size in ("as_list", 204e6), ("as_dict", 111e6), ("as_deque", 111e6):
        assert 0.85 < found[f"__main__.{name}"]["host"] / size < 1.15
        assert found[f"__main__.{name}"]["entries"] == 100_000


def test_it_follows_a_chain_that_gets_a_new_head_between_slices(tmp_path):
    code = """
import threading, time
class Link:
    def __init__(self, previous):
        self.previous, self.payload = previous, bytes(3000)
head = None
def grow(count, pause):
    global head
    for _ in range(count):
        head = Link(head)
        time.sleep(pause)
grow(3000, 0)
threading.Thread(target=grow, args=(3000, 0.002), daemon=True).start()
"""
    with job(tmp_path, code + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        assert holders(look(agent, ["walk"])[0])["__main__.head"]["host"] > 3000 * 3000


def test_reading_a_frame_keeps_no_temporary_alive_and_spoils_no_locals(tmp_path):
    code = """
        import weakref
        class Temporary(list):
            pass
        def plain():
            temporary = Temporary([bytes(100_000)])
            watch = weakref.ref(temporary)
            print('ready'); input()
            del temporary
            print(watch() is None)
        def asks_for_locals():
            value = 7
            own = locals()
            input()
            print(own['value'])
        plain()
        asks_for_locals()
    """
    with job(tmp_path, code) as process, AgentClient(process.pid, 60) as agent:
        assert any(path.endswith("plain().temporary") for path in holders(look(agent)[1]))
        assert prompt(process) == "True"
        agent.ask("walk")
        assert prompt(process) == "7"


def test_a_job_that_traces_keeps_its_traces(tmp_path):
    code = "import tracemalloc\ntracemalloc.start(3)\nkept = bytes(1 << 20)"
    with job(tmp_path, code + ANSWERING) as process:
        with AgentClient(process.pid, 60) as agent:
            assert not look(agent)[4]["is_ours"]
        question = "tracemalloc.get_traceback_limit(), tracemalloc.get_traced_memory()[0] >> 20 > 0"
        assert prompt(process, question) == "(3, True)"


def test_a_job_that_starts_to_trace_during_a_look_still_does_after_it(tmp_path):
    with (
        job(tmp_path, "import tracemalloc" + ANSWERING) as process,
        AgentClient(process.pid, 60) as agent,
    ):
        look(agent, ["trace"])
        assert prompt(process, "tracemalloc.is_tracing() or tracemalloc.start(2)") == "None"
        agent.ask("stop_tracing")
        question = "tracemalloc.is_tracing(), tracemalloc.get_traceback_limit()"
        assert prompt(process, question) == "(True, 2)"


def test_a_look_ends_when_its_asker_is_killed_and_the_next_may_begin(tmp_path):
    asker = """if True:
        import sys
        from ray_memory_exporter.why.agent_client import AgentClient
        agent = AgentClient(int(sys.argv[1]), 60)
        print(agent.ask('begin'), agent.ask('trace'), flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        job(tmp_path, "import _tracemalloc" + ANSWERING) as process,
        subprocess.Popen([sys.executable, "-c", asker, str(process.pid)], **pipes) as first,
        AgentClient(process.pid, 60) as second,
    ):
        first.stdout.readline()
        assert prompt(process, "_tracemalloc.is_tracing()") == "True"
        assert second.ask("begin")["is_busy"]
        first.kill()
        wait_for(lambda: not second.ask("begin")["is_busy"], "the first look to end")
        assert prompt(process, "_tracemalloc.is_tracing()") == "False"


def test_a_child_forked_during_a_look_is_not_traced(tmp_path):
    question = "os.waitpid(os.fork() or os._exit(_tracemalloc.is_tracing()), 0)[1]"
    with (
        job(tmp_path, "import os, _tracemalloc" + ANSWERING) as process,
        AgentClient(process.pid, 60) as agent,
    ):
        look(agent, ["trace"])
        assert prompt(process, question) == "0"


INSTALLED = """
class Env:
    def step(self):
        self.kept.append(bytes(100_000))
"""
# As in a worker, whose own `__main__` is Ray's, and which was sent the class by value.
AS_ACTOR = f"""
import sys, types
sent = {{'__name__': '__main__'}}
exec(compile({INSTALLED!r}, '/site-packages/project/main.py', 'exec'), sent)
env = sent.pop('Env')()
worker = sys.modules['ray._private.worker'] = types.ModuleType('ray._private.worker')
worker.global_worker = types.SimpleNamespace(actors={{1: env}})
"""


@pytest.mark.parametrize(
    ("folder", "code", "file"),
    [("site-packages/project", f"{INSTALLED}env = Env()", "job.py"), ("", AS_ACTOR, "main.py")],
)
def test_the_program_is_the_users_code_even_if_it_is_installed(tmp_path, folder, code, file):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    code = f"{code}\nenv.kept = []{ANSWERING}"
    with job(tmp_path / folder, code) as process, AgentClient(process.pid, 60) as agent:
        look(agent, ["walk", "trace"])
        prompt(process, "env.step()")
        stack, _ = agent.ask("sites")["sites"][0]
    assert stack[0][0].endswith(f"project/{file}") and stack[0][1:3] == [4, "step"]


def test_the_tracer_stops_recording_at_its_budget(tmp_path):
    code = """
import time
kept = []
def grow():
    for _ in range(300):
        kept.extend([str(n) for n in range(10, 3000)])
        time.sleep(0.002)
"""
    with job(tmp_path, code + ANSWERING) as process, AgentClient(process.pid, 60) as agent:
        look(agent, ["trace"])
        prompt(process, "grow()")  # 900,000 objects, whose traces would take 65 MiB
        assert agent.ask("measure")["tracer"] < 32 << 20
