"""The real exporter behind TLS, client certificates and passwords."""

import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import bcrypt
import pytest
import yaml

from harness.prometheus import Prometheus
from harness.sandbox import wait_for
from tests.web.clients import SCRAPE, Authority, Server, basic, read_to_end

IDENTITY = {"cert_file": "node.crt", "key_file": "node.key"}


def hashed(password, cost=4):
    """With the prefix that htpasswd writes."""
    return (
        bcrypt.hashpw(password.encode()[:72], bcrypt.gensalt(cost)).decode().replace("$2b", "$2y")
    )


@pytest.fixture
def authority(sandbox):
    (sandbox.dir / "etc").mkdir()
    authority = Authority(sandbox.dir / "etc")
    authority.issue("node")
    return authority


def start(sandbox, authority, **config):
    """The file is not in the working directory, and its paths are relative to itself."""
    (authority.folder / "web.yml").write_text(yaml.safe_dump(config))
    return Server(sandbox, "--web.config.file=etc/web.yml")


def is_served(server, context):
    try:
        return server.get("/-/healthy", context).status == 200
    except (ssl.SSLError, ConnectionError):
        return False


def test_prometheus_scrapes_with_all_credentials_and_is_refused_without_any_one(sandbox, authority):
    authority.issue("client", "DNS:prometheus")
    verify = {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.crt"}
    users = {"prometheus": hashed("sésame")}
    server = start(sandbox, authority, tls_server_config=IDENTITY | verify, basic_auth_users=users)
    trust = {"ca_file": "etc/ca.crt"}
    good = {
        "scheme": "https",
        "tls_config": trust | {"cert_file": "etc/client.crt", "key_file": "etc/client.key"},
        "basic_auth": {"username": "prometheus", "password": "sésame"},
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    jobs = {
        "good": good,
        "no-tls": good | {"scheme": "http"},
        "no-certificate": good | {"tls_config": trust},
        "no-password": good | {"basic_auth": None},
        "wrong-password": good | {"basic_auth": {"username": "prometheus", "password": "x"}},
    }
    prometheus = Prometheus(sandbox, scrape_configs=[{"job_name": n} | j for n, j in jobs.items()])
    prometheus.wait_for("count(up) == 5 and on() raymem_build_info")
    assert [labels["job"] for labels, _ in prometheus.query("raymem_build_info")] == ["good"]
    errors = {t["scrapePool"]: t["lastError"] for t in prometheus.api("targets")["activeTargets"]}
    assert "401" in errors["no-password"] and "401" in errors["wrong-password"]
    assert errors["no-tls"] and errors["no-certificate"]
    [warning] = server.warnings
    assert "The TLS handshake with 127.0.0.1 failed" in warning


def test_client_certificates_need_the_authority_and_an_allowed_name(sandbox, authority):
    allowed = {"DNS": "prometheus", "IP": "::1", "email": "a@example.org", "URI": "spiffe://a/b"}
    for kind, name in allowed.items():
        authority.issue(kind, f"DNS:first,{kind}:{name}")
    authority.issue("prometheus", "DNS:other")  # Its common name does not count.
    Authority(authority.folder, "stranger").issue("foreign", "DNS:prometheus")
    verify = {"client_auth_type": "VerifyClientCertIfGiven", "client_ca_file": "ca.crt"}
    names = {"client_allowed_sans": list(allowed.values())}
    server = start(sandbox, authority, tls_server_config=IDENTITY | verify | names)
    for name in (*allowed, "prometheus", "foreign", None):
        assert is_served(server, authority.client(name)) == (name in allowed), name
    assert any("client_allowed_sans" in warning for warning in server.warnings)


def test_a_renewed_certificate_and_new_settings_need_no_restart(sandbox, authority):
    server = start(sandbox, authority, tls_server_config=IDENTITY | {"min_version": "TLS13"})
    older = authority.client()
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    assert not is_served(server, older)

    def shake_hands():
        with server.connect(authority.client()) as client:
            return client.getpeercert()["serialNumber"], client.cipher()[0]

    serial = shake_hands()[0]
    authority.issue("node")
    wait_for(lambda: shake_hands()[0] != serial, "the new certificate", 20)
    suite = {
        "max_version": "TLS12",
        "cipher_suites": ["TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256"],
        "curve_preferences": ["CurveP256"],
    }
    http = {"http2": False, "headers": {"X-Frame-Options": "deny"}}
    config = {"tls_server_config": IDENTITY | suite, "http_server_config": http}
    (authority.folder / "web.yml").write_text(yaml.safe_dump(config))
    wait_for(lambda: shake_hands()[1] == "ECDHE-ECDSA-CHACHA20-POLY1305", "the new suite", 20)
    assert server.get("/", older).headers["X-Frame-Options"] == "deny"
    with server.connect() as client:
        client.sendall(SCRAPE)
        assert b"raymem" not in read_to_end(client)


def test_every_path_needs_a_right_password(sandbox, authority):
    long = "p" * 100
    users = {"ann": hashed("a:b"), "bob": hashed(long)}
    server = start(sandbox, authority, basic_auth_users=users)
    for path in ("/", "/metrics", "/status.json", "/-/healthy", "/runbooks/RayOomKill.md"):
        assert server.get(path).headers["WWW-Authenticate"].startswith("Basic ")
        assert server.get(path, headers=basic("ann", "a:b")).status == 200
    assert server.get(headers=basic("bob", long)).status == 200
    pairs = ("ann", ""), ("ann", "a:b\0"), ("bob", "a:b"), ("eve", "a:b"), ("", ""), ("ann", long)
    malformed = "Basic", "Basic ***", "Basic é", "Basic YW5u", "Bearer YW5uOmE6Yg=="
    for headers in [basic(*pair) for pair in pairs] + [{"Authorization": m} for m in malformed]:
        response = server.get(headers=headers)
        assert (response.status, response.body) == (401, b"Unauthorized\n"), headers
    assert server.warnings == []

    users["ann"] = hashed("new")
    (authority.folder / "web.yml").write_text(yaml.safe_dump({"basic_auth_users": users}))
    wait_for(
        lambda: server.get(headers=basic("ann", "a:b")).status == 401, "the old one to end", 20
    )
    assert server.get(headers=basic("ann", "new")).status == 200


def test_wrong_passwords_cost_little_and_do_not_lock_out_a_known_client(sandbox, authority):
    start_time, users = time.thread_time(), {"ann": hashed("right", cost=10)}
    one_check = time.thread_time() - start_time
    server = start(sandbox, authority, basic_auth_users=users)
    ask = lambda password: server.get("/-/healthy", headers=basic("ann", password)).status  # noqa: E731
    before = server.cpu_seconds
    with ThreadPoolExecutor(10) as pool:
        assert set(pool.map(ask, ["right"] * 50)) == {200}
        guesses = pool.map(ask, map(str, range(100)))
        assert {ask("right") for _ in range(20)} == {200}
        assert set(guesses) == {401, 429}
    assert server.cpu_seconds - before < 30 * one_check + 0.3  # for 170 requests
    assert len(server.warnings) == 1
