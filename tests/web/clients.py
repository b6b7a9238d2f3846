"""Raw clients, certificates, and the exporter started without a first plain-HTTP scrape."""

import base64
import contextlib
import http.client
import os
import re
import socket
import ssl
import subprocess
import sys

from harness.exporter import COMMAND
from harness.sandbox import wait_for
from harness.tools import program

SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n"


class Server:
    """The exporter on a port of its own choice."""

    def __init__(self, sandbox, *flags, command=COMMAND, host="127.0.0.1", cwd=None):
        self.sandbox = sandbox
        self.process = sandbox.start(*command, f"--web.listen-address={host}:0", *flags, cwd=cwd)
        found = wait_for(self._address, "the exporter to listen", interval=0.02)
        self.host, self.port = found[1], int(found[2])

    def _address(self):
        assert self.process.poll() is None, self.process.output
        return re.search(r"is listening on (\S+):(\d+)$", self.process.output, re.MULTILINE)

    def connect(self, context=None, receive_buffer=None):
        client = self.sandbox.socket()
        client.settimeout(30)
        if receive_buffer:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        client.connect(("127.0.0.1", self.port))
        return context.wrap_socket(client, server_hostname="127.0.0.1") if context else client

    def get(self, path="/metrics", context=None, headers=None):
        client = http.client.HTTPConnection("127.0.0.1", self.port)
        with self.connect(context) as client.sock:
            client.request("GET", path, headers=headers or {})
            response = client.getresponse()
            response.body = response.read()
        return response

    def _proc(self, name):
        return self.sandbox.path(f"/proc/{self.process.pid}/{name}")

    def status(self, field):
        return int(re.search(rf"{field}:\s+(\d+)", self._proc("status").read_text())[1])

    @property
    def descriptors(self):
        return len(os.listdir(self._proc("fd")))

    @property
    def cpu_seconds(self):
        fields = self._proc("stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    @property
    def warnings(self):
        assert "Traceback" not in self.process.output, self.process.output
        return re.findall(r" (?:WARNING|ERROR) (.*)", self.process.output)


def after(code):
    """The exporter's command, with `code` run first."""
    main = "from ray_memory_exporter.cli import main; raise SystemExit(main())"
    return sys.executable, "-c", f"{code}\n{main}"


def read_response(client, method="GET"):
    response = http.client.HTTPResponse(client, method=method)
    response.begin()
    response.body = response.read()
    return response


def read_to_end(client):
    """All that arrives until the server closes the connection."""
    received = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while chunk := client.recv(1 << 16):
            received += chunk
    return received


def basic(name, password):
    return {"Authorization": f"Basic {base64.b64encode(f'{name}:{password}'.encode()).decode()}"}


class Authority:
    """Keeps NAME.crt and NAME.key in `folder`, for itself and for each certificate it issues."""

    def __init__(self, folder, name="ca"):
        self.folder, self.name, self.certificate = folder, name, folder / f"{name}.crt"
        self._request(name, "basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign")

    def issue(self, name, alternative_names="IP:127.0.0.1"):
        signer = "-CA", f"{self.name}.crt", "-CAkey", f"{self.name}.key"
        extensions = "basicConstraints=CA:FALSE", f"subjectAltName={alternative_names}"
        self._request(name, *extensions, signer=signer)

    def _request(self, name, *extensions, signer=()):
        command = [program("openssl"), "req", "-x509", "-noenc", "-subj", f"/CN={name}", *signer]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        command += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def client(self, name=None):
        """A context that trusts this authority, and shows the certificate `name`."""
        context = ssl.create_default_context(cafile=self.certificate)
        if name:
            context.load_cert_chain(self.folder / f"{name}.crt", self.folder / f"{name}.key")
        return context
