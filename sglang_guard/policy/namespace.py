"""Cache namespaces, and the two proofs that carry one from process to process.

A namespace is no credential. SGLang publishes it in KV events, and a client that sends one back as its salt only
subdivides its own. The *stamp* takes a namespace from the front end to the scheduler, and the *pass* takes it from
decode to prefill on re-bootstrap. Neither can be made from a namespace without the secret.
"""

from __future__ import annotations

import hashlib
import hmac
import secrets
from array import array
from collections.abc import Sequence

PASS = "guard-pass:"
_TENANT, _PRIVATE = "guard-t", "guard-p"
_DIGITS = 32  # 128 bits


def private() -> str:
    """A namespace that no other request has or will have."""
    return _PRIVATE + secrets.token_hex(_DIGITS // 2)


def is_tenants(namespace: str) -> bool:
    return namespace.startswith(_TENANT)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # JSON can spell half a surrogate pair


class Secret:
    """Each use has its own first word, so that no result of one is valid for another."""

    def __init__(self, secret: bytes) -> None:
        self._keyed = hmac.new(secret, digestmod=hashlib.sha256)

    def _mac(self, message: bytes) -> str:
        mac = self._keyed.copy()
        mac.update(message)
        return mac.hexdigest()[:_DIGITS]

    def equals(self, key: bytes) -> bool:
        return self._mac(b"") == Secret(key)._mac(b"")

    def fingerprint(self) -> str:
        """Enough to see that two workers have different secrets."""
        return self._mac(b"fingerprint")[:8]

    def pseudonym(self, tenant: bytes) -> str:
        """A tenant's name for logs. Without the secret, nobody can test a guess at it."""
        return self._mac(b"pseudonym " + tenant)[:16]

    def namespace(self, tenant: bytes, salt: str | None = None) -> str:
        return _TENANT + self._mac(b"namespace %d %b%b" % (len(tenant), tenant, _bytes(salt or "")))

    def stamp(self, namespace: str, boundary: int = 0) -> str:
        """`boundary` is how many leading tokens of the prompt are public."""
        claim = f"{namespace}:{boundary}"
        return f"{claim}:{self._mac(b'stamp ' + _bytes(claim))}"

    def read_stamp(self, stamp: object) -> tuple[str, int] | None:
        """The namespace and the boundary, or None unless a front end with this secret made the stamp."""
        if not isinstance(stamp, str):
            return None
        claim, _, proof = stamp.rpartition(":")
        if not hmac.compare_digest(_bytes(proof), self._mac(b"stamp " + _bytes(claim)).encode()):
            return None
        namespace, _, boundary = claim.rpartition(":")
        return namespace, int(boundary)

    def make_pass(self, namespace: str, room: int, ids: Sequence[int]) -> str:
        """Good for one prompt in one room, so one that is read from a request log cannot test another prompt."""
        message = b"pass %d %d %b%b" % (room, len(ids), array("q", ids).tobytes(), _bytes(namespace))
        return f"{PASS}{namespace}:{self._mac(message)}"

    def read_pass(self, given: str, room: int, ids: Sequence[int]) -> str | None:
        namespace = given.removeprefix(PASS).rpartition(":")[0]
        try:
            expected = self.make_pass(namespace, room, ids)
        except (TypeError, OverflowError):  # no room or no ids, or not integers
            return None
        return namespace if hmac.compare_digest(_bytes(given), _bytes(expected)) else None
