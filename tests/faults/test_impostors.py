"""Anyone can name a process `raylet`. That must gain them nothing from a privileged exporter."""

import os
import shutil

import pytest

from harness.exporter import Exporter
from harness.sandbox import wait_for
from harness.synthetic import SyntheticRaylet
from harness.users import NEEDS_ROOT, as_user, open_to_all_users
from ray_memory_exporter.collect.raylets import MAX_RAYLETS_OF_ONE_USER
from ray_memory_exporter.model.readings import User
from ray_memory_exporter.sources.files import Folder

STRANGER = User(54321, 54321)
AGENT = """
import socket, sys
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        print(client.recv(65536), flush=True)
        client.sendall(b"HTTP/1.1 401 Unauthorized\\r\\nContent-Length: 0\\r\\n\\r\\n")
"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "secret").write_text("outside")
    (tmp_path / "root/home").mkdir(parents=True)
    (tmp_path / "root/secret").write_text("inside")
    return tmp_path / "root"


@pytest.mark.parametrize("target", ["/secret", "../../secret", "/../../secret"])
def test_a_link_cannot_lead_out_of_the_processs_own_root(root, target):
    (root / "home/token").symlink_to(target)
    assert Folder.read_path("/home/token", str(root)) == b"inside"


def test_a_loop_of_links_ends(root):
    (root / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        Folder.open("/loop", str(root))


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o755, 0o640), (0o750, 0o644)])
def test_nothing_is_read_that_its_user_could_not_read(root, folder_mode, file_mode):
    (root / "home/file").write_text("text")
    (root / "home/file").chmod(file_mode)
    (root / "home").chmod(folder_mode)
    with pytest.raises(PermissionError):
        Folder.read_path("/home/file", str(root), STRANGER)
    member = STRANGER._replace(groups=(os.getegid(),))
    assert Folder.read_path("/home/file", str(root), member) == b"text"


def test_a_port_that_the_raylets_agent_does_not_hold_gets_no_request(sandbox):
    with sandbox.socket() as bystander:
        bystander.bind(("127.0.0.1", 7000))
        bystander.listen()
        bystander.setblocking(False)
        SyntheticRaylet(sandbox, metrics_export_port=7000).add(1, None)
        Exporter(sandbox).until(lambda s: "minimal_ray" in s.blind_spots, "the reason")
        with pytest.raises(BlockingIOError):
            bystander.accept()


@NEEDS_ROOT
def test_a_strangers_raylet_gets_neither_the_token_nor_another_file(sandbox):
    open_to_all_users(sandbox)
    for name, token in (("token", "EXPORTERS-TOKEN"), ("private", "PRIVATE-FILE")):
        (sandbox.dir / name).write_text(token)
    (sandbox.dir / "private").chmod(0o600)
    (sandbox.dir / "agent.py").write_text(AGENT)
    impostor = SyntheticRaylet(
        sandbox,
        wrapper=[*as_user(54321, 54321), "sh", "-c", 'python agent.py & exec "$@"', "sh"],
        env={"RAY_AUTH_TOKEN_PATH": sandbox.dir / "private"},
        metrics_export_port=7000,
    )
    wait_for(lambda: sandbox.listening(7000), "its agent")
    exporter = Exporter(sandbox, "--ray.token-file=token")
    exporter.until(lambda s: "no_token" in s.blind_spots, "the refusal")
    assert "GET /metrics" in impostor.process.output
    assert "Authorization" not in impostor.process.output


def test_a_crowd_of_raylets_with_wild_flags_is_capped_and_the_real_one_is_kept(sandbox):
    real = SyntheticRaylet(sandbox)
    (worker,) = real.add()
    os.mkfifo(sandbox.dir / "fifo")
    (sandbox.dir / "crowd").mkdir()
    (sandbox.dir / "crowd/raylet").symlink_to(shutil.which("flock"))
    places = ["/dev", "/proc/self", sandbox.dir / "fifo", "/" + "a/" * 5000, "relative"]
    for number in range(MAX_RAYLETS_OF_ONE_USER + 8):
        flags = (
            f"--session_dir={places[number % 5]}",
            f"--node_id={number % 20}",
            "--stdout_filepath=zero",
        )
        sandbox.start("crowd/raylet", "-s", "config.lock", "sh", "-c", "sleep 600", *flags)
    exporter = Exporter(sandbox)
    scrape = exporter.until(
        lambda s: "too_many_raylets" in s.blind_spots and s.all("process_info", pid=worker.pid),
        "both",
    )
    assert len(scrape.all("raylet_up")) <= MAX_RAYLETS_OF_ONE_USER
