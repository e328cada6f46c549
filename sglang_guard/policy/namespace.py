"""Cache namespaces, and the two proofs that carry one from process to process.

A namespace is no credential. SGLang publishes it in KV events, and a client that sends one back as its salt only
subdivides its own. The *stamp* takes a namespace from the front end to the scheduler, and the *pass* takes it from
decode to prefill on re-bootstrap. Each has a MAC, so neither can be made from a namespace alone.

A namespace also seeds the block hashes in KV events. A router that predicts hits by hashing a prompt's tokens cannot
match those of a named tenant: it loses its cache affinity, and the answers stay right.

Without a secret file the secret is empty. Every worker then still derives the same namespaces, which a shared storage
tier needs. No pass is then accepted, and prefill caches nothing of a request that it computes again.
"""

from __future__ import annotations

import hashlib
import hmac
import secrets
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from sglang_guard.policy.keys import TAG_DIGITS

OURS = "guard-"  # the start of every salt that the guard makes
PASS = f"{OURS}pass:"
_TENANT, _PRIVATE = f"{OURS}t", f"{OURS}p"
_DIGITS = 32  # 128 bits


def private() -> str:
    """A namespace that no other request has or will have."""
    return _PRIVATE + secrets.token_hex(_DIGITS // 2)


def is_private(namespace: str) -> bool:
    return namespace.startswith(_PRIVATE)


def is_tenants(namespace: str) -> bool:
    return namespace.startswith(_TENANT)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # JSON can spell half a surrogate pair


class Claim(NamedTuple):
    """What a front end tells the scheduler of one request."""

    namespace: str = ""  # the tree's salt. Callers without an identity have none, or their own.
    boundary: int = 0  # how many leading tokens of the prompt are public
    owner: str = ""  # the tag of the tenant who may abort it
    retained: bool = True


class LaunchKey:
    """Makes the tags and stamps, which stay inside one worker.

    It uses BLAKE2, which takes a third of an HMAC's time, because every request needs it.
    """

    def __init__(self, key: str) -> None:
        self._keyed = hashlib.blake2s(key=hashlib.sha256(key.encode()).digest(), digest_size=TAG_DIGITS // 2)

    def _mac(self, message: bytes) -> str:
        mac = self._keyed.copy()
        mac.update(message)
        return mac.hexdigest()

    def tag(self, tenant: bytes) -> str:
        return self._mac(b"tag " + tenant)

    def stamp(self, claim: Claim) -> str:
        spelled = f"{claim.boundary}:{claim.owner}:{claim.retained:d}:{claim.namespace}"
        return f"{spelled}:{self._mac(b'stamp ' + _bytes(spelled))}"

    def read_stamp(self, stamp: object) -> Claim | None:
        """None unless a front end with this key made the stamp."""
        if not isinstance(stamp, str):
            return None
        spelled, _, proof = stamp.rpartition(":")
        if not hmac.compare_digest(_bytes(proof), self._mac(b"stamp " + _bytes(spelled)).encode()):
            return None
        boundary, owner, retained, namespace = spelled.split(":", 3)
        return Claim(namespace, int(boundary), owner, retained == "1")


class Secret:
    """Makes the namespaces, pseudonyms and passes, on which all workers must agree.

    Each use begins its message with a word of its own, so no result is valid for another use.
    """

    def __init__(self, secret: bytes) -> None:
        self._keyed, self.is_set = hmac.new(secret, digestmod=hashlib.sha256), bool(secret)

    def _mac(self, message: bytes) -> str:
        mac = self._keyed.copy()
        mac.update(message)
        return mac.hexdigest()[:_DIGITS]

    def equals(self, key: bytes) -> bool:
        return self._mac(b"") == Secret(key)._mac(b"")

    def fingerprint(self) -> str:
        """Enough to see that two workers have different secrets."""
        return self._mac(b"fingerprint")[:8]

    def pseudonym(self, tenant: bytes | None) -> str | None:
        """A tenant's name for logs. Without a secret there is none, since anybody could test a guess at it."""
        return self._mac(b"pseudonym " + tenant)[:16] if tenant and self.is_set else None

    def namespace(self, tenant: bytes, salt: str | None = None) -> str:
        return _TENANT + self._mac(b"namespace %d %b%b" % (len(tenant), tenant, _bytes(salt or "")))

    def make_pass(self, namespace: str, room: int, ids: Sequence[int]) -> str:
        """A pass holds for one prompt in one room, so a reader of a request log cannot test another prompt with it."""
        message = b"pass %d %d %b%b" % (room, len(ids), array("q", ids).tobytes(), _bytes(namespace))
        return f"{PASS}{namespace}:{self._mac(message)}"

    def read_pass(self, given: str, room: int, ids: Sequence[int]) -> str | None:
        namespace = given.removeprefix(PASS).rpartition(":")[0]
        try:
            expected = self.make_pass(namespace, room, ids)
        except (TypeError, OverflowError):  # no room or no ids, or not integers
            return None
        return namespace if self.is_set and hmac.compare_digest(_bytes(given), _bytes(expected)) else None
