"""How a worker shows a prefill that it has the same --api-key.

A request chooses the address that decode calls, so neither the key nor a token that stands for it may travel. Each
message has a proof that holds for that message alone.
"""

from __future__ import annotations

import hashlib
import hmac
import json
from collections.abc import Mapping

from sglang_guard.engine.hooks import run

_SCHEME = "SGLang-Guard"
CHALLENGE = {"WWW-Authenticate": _SCHEME}  # tells this 401 from that of a server which lacks the route


def derive(api_key: str | None) -> str:
    """Slow, so that a proof is no cheap way to test a guess at the API key. Empty without one."""
    if not api_key:
        return ""
    return hashlib.scrypt(api_key.encode(errors="replace"), salt=b"sglang-guard peers", n=2**14, r=8, p=1).hex()


def headers(path: str, query: Mapping[str, object], body: bytes) -> dict[str, str]:
    """For a message from this worker."""
    found = {"Content-Type": "application/json"}
    if key := run.current().peer_key:
        target = json.dumps([path, sorted((name, str(value)) for name, value in query.items())]).encode()
        found["Authorization"] = f"{_SCHEME} {hmac.digest(key.encode(), target + body, 'sha256').hex()}"
    return found


def admits(path: str, query: Mapping[str, str], body: bytes, authorization: str) -> bool:
    """A worker without a key admits everybody."""
    expected = headers(path, query, body).get("Authorization")
    return expected is None or hmac.compare_digest(expected.encode(), authorization.encode(errors="replace"))


def is_refusal(response_headers: Mapping[str, str]) -> bool:
    return response_headers.get("WWW-Authenticate") == _SCHEME
