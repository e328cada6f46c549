"""The address of a worker or a router, and the operator's keys for it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from sglang_guard import small_files
from sglang_guard.inspect.client import Client, Response
from sglang_guard.inspect.findings import BadInput, Stopped

KEY_VARIABLE = "SGLANG_API_KEY"
ROUTER_KEY_VARIABLE = "SGLANG_ROUTER_KEY"
# For each scheme that a worker may have, its status server's. A key that travels under TLS stays under it.
_SCHEMES = {"http": "http", "https": "https", "grpc": "http", "grpcs": "https"}


class NeedsRouterKey(Stopped):
    """A router has a key of its own for its control plane, which includes the list of workers."""


def address(text: str) -> str:
    """A URL without its OpenAI suffix. The error does not repeat it, since it may hold a credential."""
    try:
        parts = urlsplit(text := text.strip())
        usable = parts.scheme in _SCHEMES and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not text.isprintable() or re.search(r"[ \\]", text):
        raise BadInput("a URL must look like http://HOST:PORT, https://HOST/v1 or grpc://HOST:PORT")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BadInput("a URL must have no user, query or fragment; give keys in a variable or a file")
    path = re.sub(r"(/v1)?(/chat/completions|/completions|/models)?/*$", "", parts.path, count=1)
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def url_of(host: str, port: object, scheme: str = "http") -> str:
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def read_keys(path: str) -> list[str]:
    try:
        keys = small_files.read_keys(path)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    if not keys:
        raise BadInput(f"{path} holds no key")
    return keys


def checked_key(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]{1,8192}", key := key.strip()):
        raise BadInput(f"{source}: a key must be one word of printable ASCII, without 'Bearer'")
    return key


def read_key(path: str | None, variable: str) -> str:
    """The key in this file, or else in this variable. Empty if there is none."""
    key = "\n".join(read_keys(path)) if path else os.environ.get(variable, "").strip()
    return key and checked_key(key, path or variable)


@dataclass(frozen=True, repr=False)
class Endpoint:
    client: Client
    url: str
    key: str
    timeout: float
    gets_keys: bool = True  # false for a host that only a router has named, unless the operator trusts those

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        parts = urlsplit(self.url)
        return parts.port or (443 if parts.scheme.endswith("s") else 80)

    def on_port(self, port: int) -> Endpoint:
        """An HTTP server on the same host."""
        return replace(self, url=url_of(self.host, port, _SCHEMES[urlsplit(self.url).scheme]))

    async def send(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Response:
        key = {"authorization": f"Bearer {self.key}"} if self.key and self.gets_keys else {}
        return await self.client.request(self.url + path, self.timeout, body, key | (headers or {}))

    async def fetch(self, path: str) -> Response:
        """A reply with 200, 404 or 405. Any other raises Stopped."""
        reply = await self.send(path)
        answered = f"{path} answered {reply.status}."
        if reply.status == 401 and "control-plane" in reply.headers.get("WWW-Authenticate", ""):
            remedy = f"Set {ROUTER_KEY_VARIABLE} to the router's control-plane key, or give --router-key-file."
            raise NeedsRouterKey(answered, remedy)
        if reply.status in (401, 403) and self.key and not self.gets_keys:
            raise Stopped(answered, "Only the router named this address. Name it too, or add --send-key-to-workers.")
        if reply.status in (401, 403):
            raise Stopped(answered, "Check the key." if self.key else f"Set {KEY_VARIABLE}, or give --api-key-file.")
        if 300 <= reply.status < 400:
            raise Stopped(f"{path} redirects, and no redirect is followed.", "Give the final address.")
        if reply.status not in (200, 404, 405):
            raise Stopped(answered)
        return reply

    async def get(self, path: str) -> dict[str, Any]:
        """Empty if there is no such JSON route."""
        reply = await self.fetch(path)
        return value if reply.status == 200 and isinstance(value := reply.json(), dict) else {}
