"""What the agent tells the guard of real Ray actors, and that Ray then does as it foretold."""

import json
import sys

import pytest

from harness.cluster import MINIMAL, NEWEST, Cluster
from harness.sandbox import Sandbox
from ray_memory_exporter.guard.policy import Load, RestartPolicy, objection
from ray_memory_exporter.why.agent_client import agent_environment

pytestmark = [pytest.mark.ray, pytest.mark.extended]

MIB = 1 << 20
ASK = """
import json, sys
from ray_memory_exporter.guard.policy import ask_actor
print(json.dumps(ask_actor(int(sys.argv[1]), "/proc", lambda pid: pid)))
"""
# In place of waiting until a reference was given away too long ago to count by itself.
FORGET_WHEN = "sys.modules['_ray_memory_agent.calls'].record.handed_out_at = 0"
CREATES_AN_ACTOR = """
held.append(ray.remote(num_cpus={})(type("Owned", (), dict(__module__="m"))).remote())
ray.wait([held[-1].__ray_ready__.remote()], timeout={})
"""
ENV = """
    class Env(Puppet):
        def __init__(self, argument=None, mebibytes=0):
            super().__init__()
            self.argument = None if isinstance(argument, dict) else argument
            self.grow(mebibytes)
            if isinstance(argument, list):
                ray.get(argument)
            elif isinstance(argument, ray.actor.ActorHandle):
                ray.get(argument.who.remote())

        def load(self, mebibytes, until):
            self.grow(mebibytes)
            open(until + ".loaded", "w").close()
            while not os.path.exists(until):
                time.sleep(0.05)

    def env(*arguments, **options):
        options = {"max_restarts": -1, "max_task_retries": -1, "num_cpus": 0} | options
        return ray.remote(Env).options(**options).remote(*arguments)

    kept_object, kept_actor = ray.put(b"x" * 200_000), actor("Helper")
    kept_result = kept_actor.who.remote()
"""


@pytest.fixture(scope="module", params=[NEWEST, pytest.param(MINIMAL, marks=pytest.mark.slow)])
def cluster(request):
    with Sandbox() as sandbox:
        cluster = Cluster(sandbox, request.param, env=agent_environment({}))
        cluster.run(ENV)
        yield cluster


def start(cluster, expression):
    return cluster.run(f"subject = {expression}\nray.get(subject.who.remote())")["pid"]


def ask(cluster, pid):
    policy, load = json.loads(cluster.sandbox.run(sys.executable, "-c", ASK, pid))
    return policy and RestartPolicy(*policy), load and Load(*load)


def reason(cluster, pid):
    return objection(ask(cluster, pid)[0], is_vouched=False)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("b'x' * 200_000", "lost_arguments"),
        ("ray.put(b'x' * 200_000)", "lost_arguments"),
        ("[ray.put(1)]", "lost_arguments"),
        ("actor('Helper')", "lost_arguments"),
        ("b'x' * 50_000", None),
        ("kept_object", None),
        ("[kept_object]", None),
        ("kept_actor", None),
        ("{'unused': kept_result}", None),
    ],
)
def test_it_knows_whether_the_constructor_could_run_again(cluster, argument, expected):
    pid = start(cluster, f"env({argument})")
    assert reason(cluster, pid) == expected
    if expected is None:
        cluster.sandbox.kill(pid)
        assert cluster.run("ray.get(subject.who.remote())")["pid"] != pid


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("ray.put(1)", "owns_objects"),
        ("held.append(ray.put(1)); held[-1]", "owns_objects"),
        ("held.append(ray.put(1))", None),
        (
            "f = ray.remote(num_cpus=0)(lambda x: x); held.append(f.remote(f.remote(b'x' * MIB)))",
            None,
        ),
        (CREATES_AN_ACTOR.format(0, None), "owns_actors"),
        (CREATES_AN_ACTOR.format(99, 0.5), "owns_actors"),  # It waits for resources.
    ],
)
def test_it_knows_what_would_die_with_the_actor(cluster, code, expected):
    pid = start(cluster, "env()")
    cluster.run(f"given = ray.get(subject.run.remote({code!r}))")
    cluster.in_actor("subject", FORGET_WHEN)
    assert reason(cluster, pid) == expected
    if expected == "owns_objects":
        cluster.run("del given")
        cluster.in_actor("subject", "held.clear()")
        assert reason(cluster, pid) is None


def test_asking_changes_none_of_rays_reference_counts(cluster):
    pid = start(cluster, "env([kept_object])")
    cluster.run(
        "given = ray.get(subject.run.remote('held.append(ray.put(1)); held[-1], ray.put(2)'))"
    )
    core = "ray._private.worker.global_worker.core_worker"
    counts = f"str(sorted({core}.get_all_reference_counts().items()))"
    cluster.in_actor("subject", FORGET_WHEN)
    before = cluster.in_actor("subject", counts)
    assert ask(cluster, pid)[0].owns_objects
    assert cluster.in_actor("subject", counts) == before
    assert cluster.run("ray.get(list(given))") == [1, 2]


def test_an_actor_that_hands_out_objects_at_each_step_is_spared_between_steps(cluster):
    pid = start(cluster, "env()")
    cluster.run("ray.get(ray.get(subject.run.remote('ray.put(1)')))")
    assert reason(cluster, pid) == "owns_objects"


def test_a_handle_that_the_owner_has_frozen_is_not_called_lost(cluster):
    pid = start(cluster, "env(kept_actor)")
    cluster.run("import gc; gc.freeze()")
    try:
        assert reason(cluster, pid) == "unknown_arguments"
    finally:
        cluster.run("gc.unfreeze()")


def test_it_counts_restarts_and_retries(cluster):
    assert reason(cluster, start(cluster, "actor('Plain')")) == "no_max_restarts"
    cluster.sandbox.kill(start(cluster, "env(max_restarts=3)"))
    assert ask(cluster, start(cluster, "subject"))[0] == RestartPolicy(3, 1, -1)
    assert ask(cluster, cluster.driver.pid) == (None, None)


@pytest.mark.parametrize(("retries", "expected"), [(3, "no_max_task_retries"), (-1, None)])
def test_a_few_retries_on_the_methods_alone_do_not_outlast_a_restart(cluster, retries, expected):
    cluster.run(f"""
        @ray.remote(max_restarts=-1, num_cpus=0)
        class OnMethods:
            @ray.method(max_task_retries={retries})
            def who(self):
                return {{"pid": os.getpid()}}
    """)
    assert reason(cluster, start(cluster, "OnMethods.remote()")) == expected


def test_an_actor_of_rays_own_is_known_by_its_module(cluster):
    pid = cluster.run("""
        from ray.util.queue import Queue
        queue = Queue(actor_options={"max_restarts": -1, "max_task_retries": -1, "num_cpus": 0})
        ray.get(queue.actor.__ray_call__.remote(lambda _: os.getpid()))
    """)
    assert reason(cluster, pid) == "rays_own"


def test_first_calls_are_a_load_and_later_ones_are_not(cluster):
    pid, until = start(cluster, "env(None, 40)"), str(cluster.sandbox.dir / "until")
    built = ask(cluster, pid)[1]
    cluster.run(f"""
        call = subject.load.remote(60, {until!r})
        while not os.path.exists({until!r} + ".loaded"):
            time.sleep(0.05)
    """)
    loading = ask(cluster, pid)[1]
    cluster.run(f"""
        open({until!r}, "w").close()
        ray.get([subject.load.options(name=f"load {{n}}").remote(10, {until!r}) for n in range(3)])
    """)
    leaking = ask(cluster, pid)[1]
    assert (built.first_call_seconds, leaking.first_call_seconds) == (None, None)
    assert loading.first_call_seconds > 0 and not loading.is_constructing
    assert loading.gained == pytest.approx(0, abs=8 * MIB)
    assert leaking.loaded - built.loaded == pytest.approx(60 * MIB, abs=4 * MIB)
    assert leaking.gained - loading.gained == pytest.approx(30 * MIB, abs=4 * MIB)
