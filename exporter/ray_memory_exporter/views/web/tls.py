"""The `tls_server_config` of a web config file, as an SSL context."""

import contextlib
import ipaddress
import os
import ssl
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ray_memory_exporter.support.errors import UserError
from ray_memory_exporter.support.text import decode

FILE_KEYS = ("cert_file", "key_file", "client_ca_file")
KEYS = (
    *FILE_KEYS,
    *("cert", "key", "client_ca", "client_auth_type", "client_allowed_sans"),
    *("min_version", "max_version", "cipher_suites", "prefer_server_cipher_suites"),
    "curve_preferences",
)
# Go's other two policies take a certificate unverified, which Python's ssl cannot.
_CLIENT_AUTH = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_CURVES = {
    "CurveP256": "prime256v1",
    "CurveP384": "secp384r1",
    "CurveP521": "secp521r1",
    "X25519": "X25519",
}
# Go's names and OpenSSL's. As in Go, the suites of TLS 1.3 may be listed, and are always on.
_SUITES = {
    f"TLS_ECDHE_{signature}_WITH_{go}": f"ECDHE-{signature}-{openssl}"
    for signature in ("ECDSA", "RSA")
    for go, openssl in {
        "AES_128_GCM_SHA256": "AES128-GCM-SHA256",
        "AES_256_GCM_SHA384": "AES256-GCM-SHA384",
        "CHACHA20_POLY1305_SHA256": "CHACHA20-POLY1305",
        "AES_128_CBC_SHA": "AES128-SHA",
        "AES_256_CBC_SHA": "AES256-SHA",
    }.items()
} | dict.fromkeys(
    ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"), ""
)


class Tls(NamedTuple):
    context: ssl.SSLContext
    allowed_names: Collection[str]  # empty for all

    def allows(self, certificate: Mapping[str, Any] | None) -> bool:
        names = (
            _normal_address(name) if kind == "IP Address" else name
            for kind, name in (certificate or {}).get("subjectAltName", ())
            if kind in ("DNS", "email", "IP Address", "URI")
        )
        return not self.allowed_names or any(name in self.allowed_names for name in names)


def _normal_address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        return text


def parse_tls(fields: Mapping[str, Any], folder: Path) -> Tls:
    """`fields` holds only keys with a value. Relative paths start from `folder`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= getattr(ssl, "OP_NO_RENEGOTIATION", 0)
    _load_identity(context, _pem(fields, "cert", folder), _pem(fields, "key", folder))
    _set_algorithms(context, fields)
    policy = fields.get("client_auth_type", "NoClientCert")
    context.verify_mode = _CLIENT_AUTH[_choice(policy, "client_auth_type", _CLIENT_AUTH)]
    if context.verify_mode == ssl.CERT_NONE:
        for key in fields.keys() & {"client_ca", "client_ca_file", "client_allowed_sans"}:
            raise UserError(f"{key} needs client_auth_type: RequireAndVerifyClientCert")
    else:
        _load_authorities(context, _pem(fields, "client_ca", folder))
    if fields.get("client_allowed_sans") == []:
        raise UserError("client_allowed_sans is empty, which would refuse every client")
    return Tls(context, frozenset(_texts(fields, "client_allowed_sans")))


class _Pem(NamedTuple):
    source: str  # for messages
    text: str


def _pem(fields: Mapping[str, Any], key: str, folder: Path) -> _Pem:
    """The text under `key`, or in the file under `key`_file."""
    given = [each for each in (f"{key}_file", key) if each in fields]
    if len(given) != 1:
        problem = f"both {key}_file and {key}; give one" if given else f"no {key}_file"
        raise UserError(f"tls_server_config has {problem}")
    source, text = given[0], fields[given[0]]
    if not isinstance(text, str) or "\0" in text:
        raise UserError(f"{source} must be text; put it in single quotes")
    if source != key:
        if "-----BEGIN" in text:
            raise UserError(f"{source} must be a path; PEM text goes under {key}")
        source = f"{source} {folder / text}"
        try:
            text = decode((folder / text).read_bytes())
        except OSError as error:
            raise UserError(f"cannot read {source}: {error.strerror}") from None
    label = "PRIVATE KEY" if key == "key" else "CERTIFICATE"
    if f"{label}-----" not in text:
        raise UserError(f"{source} holds no {label.lower()} in PEM form")
    return _Pem(source, text.encode("ascii", "ignore").decode())


@contextlib.contextmanager
def _as_file(text: str) -> Iterator[str]:
    """Python's ssl takes a key only from a path. On Linux, that needs no disk."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with open(os.memfd_create("tls"), "wb", buffering=0) as file:
            file.write(text.encode())
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as private:
            Path(private, "tls.pem").write_bytes(text.encode())
            yield os.path.join(private, "tls.pem")


def _load_identity(context: ssl.SSLContext, certificate: _Pem, key: _Pem) -> None:
    def refuse_to_ask() -> NoReturn:
        raise UserError(f"{key.source} is encrypted; give a key without a passphrase")

    try:
        with _as_file(certificate.text) as certificate_path, _as_file(key.text) as key_path:
            context.load_cert_chain(certificate_path, key_path, refuse_to_ask)
    except OSError as error:
        reason = getattr(error, "reason", None)
        if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise UserError(f"{key.source} is not the key of {certificate.source}") from None
        cause = reason or ("damaged PEM" if isinstance(error, ssl.SSLError) else error.strerror)
        raise UserError(f"cannot load {certificate.source} with {key.source}: {cause}") from None


def _load_authorities(context: ssl.SSLContext, authorities: _Pem) -> None:
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, it need not be a root.
    try:
        context.load_verify_locations(cadata=authorities.text)
    except ssl.SSLError:
        raise UserError(f"cannot load {authorities.source}: damaged PEM") from None


def _set_algorithms(context: ssl.SSLContext, fields: Mapping[str, Any]) -> None:
    lowest = _VERSIONS[_choice(fields.get("min_version", "TLS12"), "min_version", _VERSIONS)]
    highest = _VERSIONS[_choice(fields.get("max_version", "TLS13"), "max_version", _VERSIONS)]
    if lowest > highest:
        raise UserError("min_version is above max_version")
    names = _texts(fields, "cipher_suites")
    suites = [_SUITES[_choice(name, "cipher_suites", _SUITES)] for name in names]
    if suites and not any(suites):
        lowest = _VERSIONS["TLS13"]
        if lowest > highest:
            raise UserError("cipher_suites has no suite for max_version TLS12")
    context.minimum_version, context.maximum_version = lowest, highest
    curves = _texts(fields, "curve_preferences")
    if len(curves) > 1:
        raise UserError("curve_preferences with more than one curve is not supported")
    try:
        if any(suites):
            context.set_ciphers(":".join(filter(None, suites)))
        if curves:
            context.set_ecdh_curve(_CURVES[_choice(curves[0], "curve_preferences", _CURVES)])
    except (ssl.SSLError, ValueError):
        raise UserError(f"{ssl.OPENSSL_VERSION} lacks these cipher_suites or curves") from None
    server_chooses = fields.get("prefer_server_cipher_suites", True)
    if not isinstance(server_chooses, bool):
        raise UserError("prefer_server_cipher_suites must be true or false")
    if not server_chooses:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE


def _choice(value: Any, key: str, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise UserError(f"{key} {value!r:.60} is not supported; use one of {', '.join(known)}")
    return value


def _texts(fields: Mapping[str, Any], key: str) -> list[str]:
    values = fields.get(key, [])
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise UserError(f"{key} must be a list of names, with a '- ' before each")
    return values
