"""The agent is there when asked, and a job cannot otherwise tell."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.agent_jobs import PYTHON, as_under_run, job, prompt, with_agent
from harness.sandbox import wait_for
from harness.users import NEEDS_ROOT
from ray_memory_exporter.guard.policy import ask_actor
from ray_memory_exporter.why import agent_client
from ray_memory_exporter.why.agent_client import AgentClient, AgentError, NoAgent

IDLE = "print('ready'); input()"
MIB = 1 << 20


def output(code, env, *flags):
    done = subprocess.run(
        [PYTHON, *flags, "-c", code], env=env, capture_output=True, text=True, timeout=60
    )
    return done.returncode, done.stdout, done.stderr


def test_a_running_agent_takes_none_of_the_jobs_signals_and_shows_in_no_list_of_threads():
    code = """if True:
        import _thread, os, signal, threading
        print(threading.active_count(), _thread.stack_size())
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        print(signal.sigwait([signal.SIGUSR1]), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    plain = output(code, os.environ, "-Wdefault")
    assert plain[0] == 0
    assert output(code, with_agent(), "-Wdefault") == plain


@pytest.mark.parametrize("theirs", ["MARK = 7", "import missing_module", "1 / 0"])
def test_the_jobs_own_sitecustomize_runs_as_before(tmp_path, theirs):
    (tmp_path / "sitecustomize.py").write_text(f"print('theirs')\n{theirs}")
    code = "import sys; print(getattr(sys.modules.get('sitecustomize'), 'MARK', None))"
    plain = output(code, os.environ | {"PYTHONPATH": str(tmp_path)})
    assert plain[1].startswith("theirs")
    assert output(code, as_under_run(PYTHONPATH=str(tmp_path))) == plain


def test_asleep_it_is_never_scheduled(tmp_path):
    with job(tmp_path, IDLE) as process:
        (thread,) = (
            t for t in Path(f"/proc/{process.pid}/task").iterdir() if int(t.name) != process.pid
        )
        switches = lambda: (thread / "status").read_text().split("voluntary_ctxt")[1:]  # noqa: E731
        wait_for(
            lambda: all("\tS" in (t / "status").read_text() for t in thread.parent.iterdir()),
            "sleep",
        )
        time.sleep(0.1)
        before = switches()
        time.sleep(0.3)
        assert switches() == before


def test_a_fork_inherits_no_thread_and_no_socket(tmp_path):
    code = """
        import os
        if not os.fork():
            print(len(os.listdir('/proc/self/task')), len(os.listdir('/proc/self/fd')) - 1)
        input()
    """
    with job(tmp_path, code) as process:
        assert process.first_line == "1 3"
        assert agent_client.relieve(process.pid, 20)


def test_a_child_forked_by_a_thread_ends_when_it_exits():
    code = """if True:
        import os, sys, threading
        def fork():
            print(os.waitpid(os.fork() or sys.exit(), 0)[1])
        threading.Thread(target=fork).start()
    """
    assert output(code, with_agent())[:2] == (0, "0\n")


def test_near_a_limit_on_address_space_it_takes_none(tmp_path):
    code = """
        import resource, time
        size = lambda: int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()
        time.sleep(0.2)
        resource.setrlimit(resource.RLIMIT_AS, (size() + (150 << 20), -1))
        print('ready'); input()
        print(len(bytes(145 << 20)) >> 20)
    """
    with job(tmp_path, code) as process:
        with pytest.raises(AgentError, match="too near the process's memory rlimit"):
            AgentClient(process.pid, 20)
        assert prompt(process) == "145"


def test_a_job_that_reuses_the_agents_descriptor_keeps_its_file(tmp_path):
    code = """
        import os, time
        time.sleep(0.1)
        os.closerange(3, 100)
        file = open(os.devnull)
        print('ready'); input()
        os.fork() or os._exit(len(file.read()))
        print(os.wait()[1], repr(file.read()))
    """
    with job(tmp_path, code) as process:
        agent_client.relieve(process.pid, 20)
        assert prompt(process) == "0 ''"


def test_on_a_shared_volume_the_socket_is_private_and_goes_at_exit(tmp_path):
    folder = tmp_path / "a"
    with job(tmp_path, IDLE, with_agent(RAY_MEMORY_EXPORTER_AGENT_DIR=str(folder))) as process:
        assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [
            0o700,
            0o666,
        ]
        assert agent_client.relieve(process.pid, 20)
        prompt(process)
        assert process.wait() == 0
    assert not list(folder.iterdir())


def test_an_unusable_folder_leaves_the_job_alone():
    env = with_agent(RAY_MEMORY_EXPORTER_AGENT_DIR="/dev/null/agents")
    assert output("print(1)", env) == (0, "1\n", "")


@NEEDS_ROOT
def test_another_user_is_not_answered(tmp_path):
    with job(tmp_path, IDLE) as process:
        (address,) = agent_client._addresses(f"/proc/{process.pid}")
        code = f"""if True:
            import os, socket
            client = socket.socket(socket.AF_UNIX)
            os.setuid(int(os.environ['AS']))
            client.connect({address!r})
            print(client.recv(2))
        """
        assert output(code, os.environ | {"AS": "1234"})[1] == "b''\n"
        assert output(code, os.environ | {"AS": "0"})[1] == "b'{\"'\n"


def test_a_socket_with_the_agents_name_in_another_process_is_not_trusted(tmp_path):
    with job(tmp_path, IDLE, dict(os.environ)) as process, socket.socket(socket.AF_UNIX) as other:
        other.bind(f"\0ray-memory-agent-{process.pid}-00000000")
        other.listen()
        with pytest.raises(NoAgent):
            AgentClient(process.pid, 5)


def test_bad_requests_are_refused_and_harm_nothing(tmp_path):
    code = "import signal\nsignal.signal(signal.SIGPIPE, signal.SIG_DFL)\n" + IDLE
    with job(tmp_path, code) as process:
        with AgentClient(process.pid, 20) as agent:
            with pytest.raises(AgentError, match="unknown request"):
                agent.ask("print(1)")
            with pytest.raises(AgentError, match="hung up"):
                agent.ask("x" * 5000)
        with AgentClient(process.pid, 20) as agent:
            agent._socket.sendall(b'\xff[\n{"do": "relieve"}\n')
        assert ask_actor(process.pid, "/proc", lambda pid: pid).policy is None
        assert process.communicate("\n") == ("", "")
        assert process.returncode == 0


def test_a_stopped_process_times_out(tmp_path):
    with job(tmp_path, IDLE) as process:
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        with pytest.raises(AgentError, match="does not answer"):
            AgentClient(process.pid, 0.1)


def test_relief_reports_what_cycles_and_the_allocator_held(tmp_path):
    code = """
        import gc
        gc.disable()
        for _ in range(30):
            cycle = [b'x' * (1 << 20)]
            cycle.append(cycle)
        blocks = [b'x' * size for _ in range(1000) for size in (60_000, 600)]
        del blocks[::2]
        print('ready'); input()
    """
    with job(tmp_path, code) as process:
        relief = agent_client.relieve(process.pid, 20)
        assert relief.collected == pytest.approx(29 * MIB, rel=0.1)
        assert relief.trimmed == pytest.approx(53 * MIB, rel=0.1)
        assert relief.returned == pytest.approx(82 * MIB, rel=0.1)
        assert agent_client.relieve(process.pid, 20).returned < MIB


def test_the_exception_that_ends_a_driver_is_left_for_run(tmp_path):
    (words := tmp_path / "words").touch()
    env = as_under_run(RAY_MEMORY_EXPORTER_LAST_WORDS=str(words))
    assert output("raise SystemExit(2)", env)[0] == 2
    assert not words.read_text()
    assert output("raise MemoryError('full')", env)[2].endswith("MemoryError: full\n")
    assert words.read_text().endswith("MemoryError: full\n")


def test_below_another_python_only_a_driver_leaves_last_words(tmp_path):
    (words := tmp_path / "words").touch()
    env = as_under_run(RAY_MEMORY_EXPORTER_LAST_WORDS=str(words))
    launcher = "import subprocess, sys; subprocess.run([sys.executable, '-c', {!r}])"
    output(launcher.format("1 / 0"), env)
    assert not words.read_text()
    start = "import sys; sys.meta_path[0].find_spec.__globals__['start']()"
    output(launcher.format(f"{start}; 1 / 0"), env)
    assert "ZeroDivisionError" in words.read_text()


def test_the_setup_hook_starts_it_once(tmp_path):
    code = "from ray_memory_exporter.agent import start\nstart()\nstart()\n" + IDLE
    for env in dict(os.environ), as_under_run(), with_agent():
        with job(tmp_path, code, env, sys.executable) as process:
            assert len(agent_client._addresses(f"/proc/{process.pid}")) == 1


def test_the_job_can_take_any_free_descriptor(tmp_path):
    code = "import os, time\ntime.sleep(0.3)\nos.close(free := os.dup(1))\n"
    code += "for number in range(3, free + 1): os.dup2(1, number)\nprint('taken')\ninput()"
    with job(tmp_path, code) as process:
        assert process.first_line == "taken"
