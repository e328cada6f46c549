"""How the exchange's messages travel: where a hub listens, and how a rank shows it that it has the same --api-key.

A hub has a ZeroMQ port of its own choosing, like SGLang's ranks and transfer engines. Prefill enters FORMAT << 16 |
port in the bootstrap server's table of rooms, under room 0, which no request may have. A rank reads it from
/query_dp_ranks. Without that entry, the prefill counts as unguarded.

Messages are in MessagePack. A request chooses the address that decode calls, so neither the key nor a token that stands
for it may travel. Instead, each update begins with an HMAC-SHA256 of its body. Whoever can read the traffic can still
repeat an update. With a wrong key decode still serves, but hears nothing from that prefill.
"""

from __future__ import annotations

import hashlib
import hmac
import socket
from typing import Any

import msgspec
import requests
import zmq

from sglang_guard import http
from sglang_guard.policy.exchange import Update
from sglang_guard.policy.releases import FORMAT

OTHER_KEY = b"other key"  # in place of an answer
TIMEOUT_S = 2.0
_MAX_BYTES = 64 << 20
_PROOF_BYTES = 32
_ROOM = 0
_PORTS = 2**16  # the entry holds the format above the port


def derive_key(api_key: str | None) -> str:
    """The key for the HMAC, or nothing without an API key. scrypt makes it costly to test a guess at the API key."""
    if not api_key:
        return ""
    return hashlib.scrypt(api_key.encode(errors="replace"), salt=b"sglang-guard peers", n=2**14, r=8, p=1).hex()


def seal(update: Update, key: str) -> bytes:
    body = msgspec.msgpack.encode(update)
    return hmac.digest(key.encode(), body, "sha256") + body


def unseal(message: bytes, key: str) -> Update | None:
    """None if the sender has another key. A hub without a key admits everybody. ValueError if it is no update."""
    proof, body = message[:_PROOF_BYTES], message[_PROOF_BYTES:]
    if key and not hmac.compare_digest(proof, hmac.digest(key.encode(), body, "sha256")):
        return None
    return msgspec.msgpack.decode(body, type=Update)


def open_socket(kind: int, host: str) -> tuple[zmq.Socket[bytes], str]:
    """A socket, and this host as an endpoint without its port."""
    family, *_, (address, *_) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    made.linger, made.maxmsgsize, made.sndhwm, made.ipv6 = 0, _MAX_BYTES, 16, family == socket.AF_INET6
    return made, f"tcp://[{address}]" if family == socket.AF_INET6 else f"tcp://{address}"


def announce(bootstrap: str, port: int) -> None:
    """Enter the hub's port in the table of rooms. SGLang forgets a room after two minutes, so this must be repeated."""
    _post(bootstrap, "register_dp_rank", {"bootstrap_room": _ROOM, "dp_rank": FORMAT * _PORTS + port})


def locate(bootstrap: str) -> int | None:
    """The port of the hub behind this address, or None if it has none of our format. OSError if it does not say."""
    answer = _post(bootstrap, "query_dp_ranks", {"bootstrap_rooms": [_ROOM]})
    try:
        version, port = divmod(int(answer.json()[str(_ROOM)]), _PORTS)
    except (ValueError, LookupError, TypeError):
        return None
    return port if version == FORMAT else None


def _post(bootstrap: str, route: str, body: dict[str, Any]) -> requests.Response:
    with http.session() as session:
        answer = session.post(f"http://{bootstrap}/{route}", json=body, timeout=TIMEOUT_S, allow_redirects=False)
    if answer.status_code >= 500:
        answer.raise_for_status()
    return answer
