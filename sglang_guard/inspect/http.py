"""How the operator tools send a request: to the given URL only, with a limit on the whole time and on the reply's size.

No proxy, ~/.netrc or cookie is used, and a redirect is returned like any other reply. REQUESTS_CA_BUNDLE names a
private CA.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.connectionpool import HTTPConnectionPool, HTTPSConnectionPool

from sglang_guard.http import session
from sglang_guard.inspect.findings import BadInput

MAX_BYTES = 32 << 20


class NoReply(Exception):
    """No whole reply came. The message completes "The request got ...", and holds no header and no server's text."""


class TimedOut(NoReply):
    pass


class TooLarge(NoReply):
    pass


class TlsFailed(NoReply):
    pass


@dataclass(frozen=True)
class Response:
    url: str
    status: int
    headers: Mapping[str, str]  # names match in any case
    text: str
    seconds: float

    def json(self) -> Any:
        """None unless the body is JSON."""
        return load_json(self.text)


def load_json(text: str) -> Any:
    """None unless it is JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def request(
    url: str, timeout: float, body: Any = None, headers: Mapping[str, str] | None = None, max_bytes: int = MAX_BYTES
) -> Response:
    """`Client.request`, on a connection of its own."""
    with contextlib.closing(Client()) as client:
        return client.request(url, timeout, body, headers, max_bytes)


def ca_bundle() -> str | None:
    """The path in REQUESTS_CA_BUNDLE, if it is set."""
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or None
    if bundle and not os.path.exists(bundle):
        raise BadInput(f"REQUESTS_CA_BUNDLE names {bundle}, which does not exist")
    return bundle


class Client:
    """Keeps connections open between requests, so that timings include no handshake. Threads may share it."""

    def __init__(self) -> None:
        self._session = session()
        self._adapter = HTTPAdapter()
        self._adapter.poolmanager.pool_classes_by_scheme = {"http": _PlainPool, "https": _TlsPool}

    def close(self) -> None:
        self._adapter.close()

    def request(
        self,
        url: str,
        timeout: float,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Response:
        """A GET, or a POST of `body` as JSON. A reply of any status is returned; without one, NoReply is raised.

        `timeout` covers everything from the name's look-up to the last byte. `max_bytes` counts unpacked bytes.
        An https URL raises BadInput if REQUESTS_CA_BUNDLE names nothing.
        """
        verify = (url.lower().startswith("https:") and ca_bundle()) or True
        began = time.monotonic()
        try:
            wanted = requests.Request("GET" if body is None else "POST", url, headers, json=body)
            exchange = _Exchange(self._adapter, self._session.prepare_request(wanted), timeout, verify, max_bytes)
            return exchange.complete()
        except (futures.TimeoutError, OSError, ValueError) as error:  # OSError includes every error of requests
            if time.monotonic() - began >= timeout:
                raise TimedOut(f"no whole reply in {timeout:.{0 if timeout >= 1 else 1}f} s") from None
            if isinstance(error, requests.exceptions.SSLError):
                raise TlsFailed("a TLS error (REQUESTS_CA_BUNDLE names a private CA)") from None
            raise NoReply("a failed or broken connection") from None


class _Exchange(threading.Thread):
    """One request, in a thread that the caller can stop waiting for.

    A socket's time-out starts again with each byte, and does not cover the name's look-up, so it bounds no request.
    """

    def __init__(
        self, adapter: HTTPAdapter, sent: requests.PreparedRequest, timeout: float, verify: str | bool, max_bytes: int
    ) -> None:
        super().__init__(daemon=True)
        self._adapter, self._sent, self._verify = adapter, sent, verify
        self._timeout, self._max_bytes = timeout, max_bytes
        self._outcome: futures.Future[Response] = futures.Future()
        self._socket: socket.socket | None = None
        self._given_up = False

    def complete(self) -> Response:
        self.start()
        try:
            return self._outcome.result(self._timeout)
        finally:
            self._given_up = not self._outcome.done()
            self._hang_up_if_given_up()

    def awaits_reply_on(self, connection: socket.socket) -> None:
        self._socket = connection
        self._hang_up_if_given_up()

    def _hang_up_if_given_up(self) -> None:
        """This ends the thread, and tells the server to stop working on the request."""
        if self._given_up and self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # TLS's own method is not safe during a read

    def run(self) -> None:
        try:
            self._outcome.set_result(self._receive())
        except Exception as error:
            self._outcome.set_exception(error)

    def _receive(self) -> Response:
        began, content = time.monotonic(), bytearray()
        # Straight to the adapter: a session would keep cookies, and read a redirect's body without a limit.
        with self._adapter.send(self._sent, stream=True, timeout=self._timeout, verify=self._verify) as reply:
            for chunk in reply.iter_content(4096):
                content += chunk
                if len(content) > self._max_bytes:
                    raise TooLarge(f"a reply of over {self._max_bytes / 2**20:g} MiB")
        text = content.decode("utf-8-sig", errors="replace")
        return Response(reply.url, reply.status_code, reply.headers, text, time.monotonic() - began)


class _PlainConnection(HTTPConnection):
    """Shows its socket to the exchange that uses it, which requests has no way to do."""

    def getresponse(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(exchange := threading.current_thread(), _Exchange):
            exchange.awaits_reply_on(self.sock)
        return super().getresponse(*args, **kwargs)


class _TlsConnection(_PlainConnection, HTTPSConnection):
    pass


class _PlainPool(HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _TlsConnection
