"""Reads a submitted job's outbox through Ray's dashboard, by the way that its submitter took."""

import http.client
import json
import os
import ssl
import urllib.parse
import urllib.request
from typing import Any

from ray_memory_exporter.agent.plan import outbox_name, receipt_uri

_TIMEOUT_SECONDS = 10.0
_MOST_BYTES = 16 << 20


class Dashboard:
    """Its methods raise OSError if Ray does not answer, and return None if it refuses."""

    def __init__(self, way: dict[str, Any], submission: str, plan_id: str) -> None:
        url = urllib.parse.urlsplit(way["url"])
        self.url = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        self._headers = way["headers"] | {"Accept-Encoding": "identity"}
        self.submission, self._plan_id, self.node_id = submission, plan_id, ""
        # No handler follows redirects, which would take the token elsewhere.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.ProxyHandler(way["proxies"]))
        self._opener.add_handler(urllib.request.HTTPHandler())
        if url.scheme == "https":
            context = _tls_context(way["authorities"])
            self._opener.add_handler(urllib.request.HTTPSHandler(context=context))

    def job(self) -> dict[str, Any] | None:
        """Returns Ray's record of the job, or None if that has been deleted.

        It also notes the node on which the job's command runs.
        """
        job = self._json(f"/api/jobs/{urllib.parse.quote(self.submission)}", needs_answer=True)
        self.node_id = (job or {}).get("driver_node_id") or self.node_id
        return job

    def node(self) -> dict[str, Any] | None:
        """Returns Ray's record of that node."""
        filters = {
            "filter_keys": "node_id",
            "filter_predicates": "=",
            "filter_values": self.node_id,
        }
        answer = self._json(f"/api/v0/nodes?{urllib.parse.urlencode(filters)}")
        return next(iter(answer["data"]["result"]["result"]), None) if answer else None

    def read(self, name: str) -> bytes | None:
        if not self.node_id:
            return None
        file = f"{outbox_name(self._plan_id)}/{name}"
        query = urllib.parse.urlencode({"node_id": self.node_id, "filename": file, "lines": -1})
        return self._request(f"/api/v0/logs/file?{query}")

    def send_receipt(self) -> None:
        path = f"/api/packages/{receipt_uri(self._plan_id).replace('://', '/')}"
        self._request(path)  # Ray removes a package ten minutes after it was asked for.
        self._request(path, b"1")

    def _json(self, path: str, needs_answer: bool = False) -> dict[str, Any] | None:
        content = self._request(path, needs_answer=needs_answer)
        try:
            return dict(json.loads(content)) if content else None
        except ValueError:  # such as a proxy's page for logging in
            raise ConnectionError from None

    def _request(
        self, path: str, put: bytes | None = None, needs_answer: bool = False
    ) -> bytes | None:
        """With `needs_answer`, only "not found" is a refusal. An expired token tells nothing."""
        method = "PUT" if put else "GET"
        request = urllib.request.Request(self.url + path, put, self._headers, method=method)
        try:
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
                is_from_a_proxy = response.status in (502, 503, 504)
                if is_from_a_proxy or (needs_answer and response.status not in (200, 404)):
                    raise ConnectionError
                return bytes(response.read(_MOST_BYTES)) if response.status == 200 else None
        except http.client.HTTPException:
            raise ConnectionError from None


def _tls_context(authorities: str | bool) -> ssl.SSLContext:
    if isinstance(authorities, str):
        if os.path.isdir(authorities):
            return ssl.create_default_context(capath=authorities)
        return ssl.create_default_context(cafile=authorities)
    context = ssl.create_default_context()  # The job was submitted with `--verify false`.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
