"""The one HTTP client of the operator tools: to the given URL only, with limits on the whole time and on the size.

No proxy, ~/.netrc or cookie is used, and a redirect is returned like any other reply.
"""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import functools
import json
import os
import ssl
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from sglang_guard.inspect.findings import BadInput, Stopped

MAX_BYTES = 32 << 20
BACK_OFF_S = (1, 2, 4, 8, 16, 32)
MAX_WAIT_S = 120
_IDLE_S = 2  # uvicorn closes a connection after 5 s, and a request that met that moment would be lost
_T = TypeVar("_T")


class NoReply(Stopped):
    """No whole reply came. `what` came instead, in words that hold no header and no server's text."""

    def __init__(self, what: str, remedy: str = "") -> None:
        super().__init__(f"The request got {what}.", remedy)
        self.what = what


class TimedOut(NoReply):
    pass


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]  # names match in any case
    text: str
    seconds: float

    def json(self) -> Any:
        return load_json(self.text)


class Client:
    """Keeps connections open between requests, so that timings include no handshake."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def request(
        self, url: str, timeout: float, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Response:
        """A GET, or a POST of `body` as JSON. A server that sheds load is waited for, as long as it asks."""
        for pause in (*BACK_OFF_S, float("inf")):
            reply = await self._once(url, timeout, body, headers)
            if not (reply.status == 429 or (reply.status == 503 and "Retry-After" in reply.headers)):
                return reply
            if (wait := max(pause, _retry_after(reply))) > MAX_WAIT_S:
                break
            print(f"HTTP {reply.status}: waiting {wait:.0f} s", file=sys.stderr)
            await asyncio.sleep(wait)
        raise Stopped(f"The server keeps answering HTTP {reply.status}.", "Try later, or raise the key's rate limit.")

    async def _once(self, url: str, timeout: float, body: Any, headers: Mapping[str, str] | None) -> Response:
        options: dict[str, Any] = {"json": body, "headers": headers, "timeout": aiohttp.ClientTimeout(timeout)}
        options |= {"ssl": _trust(os.environ.get("REQUESTS_CA_BUNDLE", ""))} if url.startswith("https:") else {}
        method, began, content = "GET" if body is None else "POST", time.monotonic(), bytearray()
        try:
            async with self._session.request(method, url, allow_redirects=False, **options) as reply:
                async for chunk in reply.content.iter_any():
                    content += chunk
                    if len(content) > MAX_BYTES:
                        raise NoReply(f"a reply of over {MAX_BYTES >> 20} MiB")
        except asyncio.TimeoutError:
            raise TimedOut(f"no whole reply in {timeout:.{int(timeout < 1)}f} s", "Raise --timeout.") from None
        except aiohttp.ClientSSLError:
            raise NoReply("a TLS error", "REQUESTS_CA_BUNDLE names a private CA.") from None
        except (aiohttp.ClientError, OSError, ValueError):
            raise NoReply("a failed or broken connection", "Check that the address can be reached.") from None
        return Response(reply.status, reply.headers, content.decode("utf-8-sig", "replace"), time.monotonic() - began)


def run(work: Callable[[Client], Awaitable[_T]]) -> _T:
    """Do a command's work with a client of its own."""

    async def with_a_client() -> _T:
        connector = aiohttp.TCPConnector(limit=256, keepalive_timeout=_IDLE_S)
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
            return await work(Client(session))

    return asyncio.run(with_a_client())


@functools.cache
def _trust(bundle: str) -> ssl.SSLContext:
    try:
        if os.path.isdir(bundle):
            return ssl.create_default_context(capath=bundle)
        return ssl.create_default_context(cafile=bundle or None)
    except OSError:
        raise BadInput(f"REQUESTS_CA_BUNDLE names {bundle}, which does not exist or holds no certificate") from None


def _retry_after(reply: Response) -> float:
    """The header holds a number of seconds, or a date."""
    asked = reply.headers.get("Retry-After", "").strip()
    with contextlib.suppress(ValueError, OverflowError):
        return float(asked) if asked.isdecimal() else email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
    return 0


def load_json(text: str) -> Any:
    """None unless it is JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def at(value: Any, *path: str | int) -> Any:
    """What a server's JSON holds at this path, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def count(value: Any) -> int:
    """A server's count of something, or 0 if that is not what it gave."""
    return value if type(value) is int and 0 < value < 2**40 else 0
