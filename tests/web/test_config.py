"""The web config file: what is refused, and what a reload may change."""

import subprocess
import sys

import bcrypt
import pytest
import yaml

from harness.tools import program
from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.views.web.config import WatchedConfig, load_web_config
from tests.web.clients import Authority

# A fixed salt: the hash is in test ids, which every xdist worker must collect alike.
HASH = bcrypt.hashpw(b"secret", b"$2b$04$bdulNQLNI4xVumpXaaGNLe").decode()
TLS = "tls_server_config:\n  cert_file: node.crt\n  key_file: node.key\n  "
VERIFY = f"{TLS}client_auth_type: RequireAndVerifyClientCert\n  "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    Authority(folder).issue("node")
    encrypt = ["pkey", "-in", "node.key", "-aes256", "-passout", "pass:word", "-out", "locked.key"]
    subprocess.run([program("openssl"), *encrypt], cwd=folder, check=True)
    (folder / "cut.crt").write_text((folder / "node.crt").read_text()[:200])
    return folder


def load(folder, text):
    (folder / "web.yml").write_text(text)
    return load_web_config(str(folder / "web.yml"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tls_config: {}", "did you mean 'tls_server_config'"),
        ("rate_limit: {burst: 5}", "rate_limit is not supported"),
        ("hunter2", "the file must be a mapping"),
        ("http_server_config: {http2: true}", "HTTP/2 is not supported"),
        ("http_server_config: {headers: {Server: x}}", "unknown key 'Server'"),
        ("http_server_config: {headers: {X-Frame-Options: allow}}", "deny or sameorigin"),
        ("http_server_config: {headers: {X-XSS-Protection: [1]}}", "must be ASCII text"),
        ("basic_auth_users: {ann: hunter2}", "'ann' in basic_auth_users is not a bcrypt hash"),
        (f"basic_auth_users: {{ann: {HASH[:-1]}}}", "not a bcrypt hash"),
        ("basic_auth_users: {ann: }", "not a bcrypt hash"),
        ("basic_auth_users: ann:hunter2", "must be a mapping"),
        ("basic_auth_users: {ann:hunter2}", "has a colon"),
        (f"basic_auth_users: {{007: {HASH}}}", "in quotes"),
        ("tls_server_config: {min_version: TLS13}", "has no cert_file"),
        ("tls_server_config: {cert_file: '', key_file: ''}", "has no cert_file"),
        ("tls_server_config: {cert_file: node.crt}", "has no key_file"),
        (f"{TLS}cert: x", "both cert_file and cert"),
        (f"{TLS}certfile: x", "unknown key 'certfile'"),
        (TLS.replace("node.crt", "gone.crt"), "gone.crt: No such file"),
        (TLS.replace("node.crt", "node.key"), "holds no certificate"),
        (TLS.replace("node.crt", "cut.crt"), "cannot load cert_file"),
        (TLS.replace("node.crt", "[1]"), "cert_file must be text"),
        (TLS.replace("node.key", "ca.key"), "ca.key is not the key of cert_file"),
        (TLS.replace("node.key", "locked.key"), "is encrypted"),
        (TLS.replace("node.key", "-----BEGIN hunter2"), "PEM text goes under key"),
        (f"{TLS}client_ca_file: ca.crt", "client_ca_file needs client_auth_type"),
        (f"{TLS}client_allowed_sans: [a]", "client_allowed_sans needs client_auth_type"),
        (f"{TLS}client_auth_type: RequireAnyClientCert", "'RequireAnyClientCert' is not supported"),
        (VERIFY, "has no client_ca_file"),
        (f"{VERIFY}client_ca_file: cut.crt", "cannot load client_ca_file"),
        (f"{VERIFY}client_ca_file: ca.crt\n  client_allowed_sans: []", "refuse every client"),
        (f"{VERIFY}client_ca_file: ca.crt\n  client_allowed_sans: a", "must be a list"),
        (f"{TLS}min_version: TLS10", "use one of TLS12, TLS13"),
        (f"{TLS}min_version: TLS13\n  max_version: TLS12", "above max_version"),
        (f"{TLS}cipher_suites: [TLS_RSA_WITH_RC4_128_SHA]", "is not supported"),
        (f"{TLS}curve_preferences: [X25519, CurveP256]", "more than one curve"),
        (f"{TLS}prefer_server_cipher_suites: 2", "true or false"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_no_secret(folder, text, cause):
    with pytest.raises(UserError) as error:
        load(folder, text)
    assert cause in str(error.value) and "web.yml" in str(error.value)
    assert "hunter2" not in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("text", ["", "# nothing\n", "tls_server_config:\nbasic_auth_users: {}\n"])
def test_an_empty_file_means_plain_http(folder, text):
    assert load(folder, text)[:3] == (None, {}, {})


def test_basic_auth_without_bcrypt_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "bcrypt", None)
    assert load(folder, TLS).tls
    with pytest.raises(UserError, match="the extra 'auth'"):
        load(folder, f"basic_auth_users: {{ann: {HASH}}}")


@pytest.mark.parametrize("has_memfd", [True, False])
def test_certificates_may_be_inline(folder, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr("os.memfd_create", raising=False)
    files = {"cert": "node.crt", "key": "node.key", "client_ca": "ca.crt"}
    fields = {key: (folder / name).read_text() for key, name in files.items()}
    fields["client_auth_type"] = "VerifyClientCertIfGiven"
    config = load(folder, yaml.safe_dump({"tls_server_config": fields}))
    assert config.tls.context.cert_store_stats()["x509_ca"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_certificates_may_be_saved_on_windows(folder, encoding):
    (folder / "bom.crt").write_text((folder / "node.crt").read_text(), encoding, newline="\r\n")
    text = f"{VERIFY.replace('node.crt', 'bom.crt')}client_ca_file: bom.crt"
    assert load(folder, text).tls.context.cert_store_stats()["x509"] == 1


def test_a_reload_never_opens_the_door(folder, caplog):
    path, users = folder / "watched.yml", f"basic_auth_users: {{ann: {HASH}}}\n"
    path.write_text(users + TLS)
    watched = WatchedConfig(str(path))
    good = watched.current
    for text in ("", TLS, users, "basic_auth_users: ["):
        path.write_text(text)
        watched.refresh()
        watched.refresh()
        assert watched.current is good
    assert len(caplog.records) == 2  # one for each distinct problem
    path.write_text(users.replace("ann", "robert") + TLS)
    watched.refresh()
    assert list(watched.current.users) == [b"robert"]
