"""scripts/fetch-tools.sh, with the real apt against a repository in a local folder."""

import hashlib
import shutil
import subprocess

import pytest

from harness.sandbox import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian's apt-get")


@pytest.fixture
def fetch(tmp_path):
    """Runs the script on a machine whose package lists are empty."""
    control = "Package: demo-tool\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
    files = {
        "package/DEBIAN/control": control,
        "package/DEBIAN/postinst": f"#!/bin/sh\ntouch {tmp_path}/service-started\n",
        "package/usr/bin/demo-tool": "#!/bin/sh\necho unpacked\n",
        "etc/sources.list": f"deb [trusted=yes] copy:{tmp_path} ./\n",
        "apt.conf": f'Dir::Etc "{tmp_path}/etc"; Dir::State::Lists "{tmp_path}/empty";'
        f'APT::Update::Post-Invoke {{"touch {tmp_path}/hook-ran";}};\n',
        "my checkout/scripts/fetch-tools.sh": (ROOT / "scripts/fetch-tools.sh").read_text(),
    }
    for name, text in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o755)
        path.write_text(text)
        path.chmod(0o755)
    deb = tmp_path / "demo.deb"
    subprocess.run(["dpkg-deb", "--build", tmp_path / "package", deb], check=True)
    digest = hashlib.sha256(deb.read_bytes()).hexdigest()
    (tmp_path / "Packages").write_text(
        f"{control}Filename: demo.deb\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"
    )

    def run(package, path="/usr/bin:/bin"):
        script = tmp_path / "my checkout/scripts/fetch-tools.sh"
        env = {"PATH": path, "APT_CONFIG": str(tmp_path / "apt.conf")}
        return subprocess.run([script, package], env=env, capture_output=True, text=True)

    return run


def test_a_package_is_unpacked_once_and_nothing_else_happens(fetch, tmp_path):
    result = fetch("demo-tool")
    assert result.returncode == 0, result.stderr
    tools = tmp_path / "my checkout/.tools"
    assert sorted(tools.rglob("*")) == [tools / "bin", tools / "bin/demo-tool"]
    assert subprocess.check_output([tools / "bin/demo-tool"]) == b"unpacked\n"
    assert not {"service-started", "hook-ran"} & {path.name for path in tmp_path.iterdir()}
    assert fetch("demo-tool").stdout == ""


def test_a_program_on_path_is_not_fetched(fetch, tmp_path):
    assert fetch("demo-tool", f"{tmp_path}/package/usr/bin:/usr/bin:/bin").returncode == 0
    assert not (tmp_path / "my checkout/.tools").exists()


def test_a_package_that_cannot_be_had_gives_one_line(fetch):
    result = fetch("absent-tool")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "install absent-tool with your package manager" in line
