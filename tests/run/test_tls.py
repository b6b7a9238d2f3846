"""Under `run`, its own user reaches the watcher whatever guards its port."""

import re
import ssl
import sys

import bcrypt
import pytest
import yaml

from harness.exporter import COMMAND
from harness.run import Run
from tests.web.clients import Authority

JOB = """
import os, time
from ray_memory_exporter.trackers import current_figures
while not current_figures():
    time.sleep(0.2)
print("figures from", os.environ["RAY_MEMORY_EXPORTER_URL"])
time.sleep(600)
"""
WHY = "from ray_memory_exporter.commands.why import _reports; print(len(list(_reports())))"


def test_status_top_why_and_trackers_need_no_credentials_and_others_still_do(sandbox):
    authority = Authority(sandbox.dir)
    authority.issue("node")
    tls = {"cert_file": "node.crt", "key_file": "node.key", "client_ca_file": "ca.crt"}
    config = {
        "tls_server_config": tls | {"client_auth_type": "RequireAndVerifyClientCert"},
        "basic_auth_users": {"a": bcrypt.hashpw(b"b", bcrypt.gensalt(4)).decode()},
    }
    (sandbox.dir / "web.yml").write_text(yaml.safe_dump(config))
    run = Run(sandbox, (sys.executable, "-c", JOB), "--web.config.file=web.yml")
    url, port = run.wait_for(r"figures from (https://127.0.0.1:(\d+))\n", 30).groups()
    for address in ((), (url,)):
        assert f"from the exporter at {url}" in sandbox.run(*COMMAND, "status", *address)
    assert not re.search(r"\bdown\b", sandbox.run(*COMMAND, "top"))
    assert sandbox.run(sys.executable, "-c", WHY) == "1\n"

    def ask(certificate):
        context = authority.client(certificate)
        with context.wrap_socket(sandbox.connect(int(port)), server_hostname="127.0.0.1") as client:
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            return client.recv(12)

    assert ask("node") == b"HTTP/1.1 401"
    with pytest.raises((ssl.SSLError, ConnectionError)):
        ask(None)
