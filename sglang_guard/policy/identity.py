"""Who a request's tenant is, from every identity that it has, from one header, or from its cache_salt."""

from __future__ import annotations

import functools
import hashlib
import hmac
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

SERVER = b"server"  # the tenant of SGLang's own health checks and warm-ups
NOBODY = b""  # without an explicit source, the one tenant of all callers who have no identity
TENANT_HEADER = "x-request-id-tenant"  # both routers pass on only the headers that begin like this
NO_RETENTION_HEADER = "x-request-id-no-retention"
NO_RETENTION_SUFFIX = "+no-retention"  # of a tenant's name or of a cache_salt
# Dynamo lets a client's x-tenant-id header replace the salt, and the worker cannot tell. So a salt counts there only if
# it has this many characters, which makes it as hard to guess as a key.
UNGUESSABLE_SALT = 32

Headers = Iterable[tuple[bytes, bytes]]

_TENANT, _NO_RETENTION = TENANT_HEADER.encode(), NO_RETENTION_HEADER.encode()
_GROUP_LINE = re.compile(r"([0-9a-fA-F]{64})\s+(\S.*)")
_SIGNATURE = re.compile(r"\.[0-9a-fA-F]{64}$")
_EMPTY_SHA256 = hashlib.sha256().digest()


class BadSignature(ValueError):
    """The tenant's name is there, and no signing key signed it."""


class Revoked(BadSignature):
    """The signature is good, and the operator has revoked the name."""


class Presented(NamedTuple):
    """What a request's headers say of its caller."""

    credentials: set[bytes]
    names: list[bytes]
    wants_no_retention: bool

    def tenant(self, workers_keys: Set[bytes]) -> bytes:
        """The tenant under the source `auto`.

        Every identity counts, so what a client adds can only narrow its tenant. The worker's own keys name nobody.
        """
        credentials = self.credentials - workers_keys
        return b"auto %r %r" % (sorted(credentials), self.names) if credentials or self.names else NOBODY

    def name(self, workers_keys: Set[bytes]) -> bytes | None:
        """The tenant for a pseudonym: what an explicit source would make of the header, or else of the credential."""
        return next((b"single " + name for name in self.names or sorted(self.credentials - workers_keys)), None)


def presented(headers: Headers) -> Presented:
    credentials, names, wants_no_retention = set(), [], False
    for name, value in headers:
        if name == b"authorization":
            credentials.add(bearer(value) or value.strip())
        elif name == b"x-api-key":
            credentials.add(value.strip())
        elif name == _TENANT and (value := value.strip()):
            names.append(value)
            wants_no_retention |= value.endswith(NO_RETENTION_SUFFIX.encode())
        elif name == _NO_RETENTION:
            wants_no_retention = True
    credentials.discard(b"")
    return Presented(credentials, names, wants_no_retention)


def bearer(authorization: bytes) -> bytes:
    scheme, _, credential = authorization.strip().partition(b" ")
    return credential.strip() if scheme.lower() == b"bearer" else b""


def end_user(body: object) -> bytes:
    """The end user in OpenAI's or Anthropic's fields of a body. The same value in another field is another user."""
    if not isinstance(body, dict):
        return b""
    metadata = body.get("metadata")
    fields = body.get("user"), body.get("safety_identifier"), isinstance(metadata, dict) and metadata.get("user_id")
    return b" user %r" % [field or None for field in fields] if any(fields) else b""


@dataclass(frozen=True)
class Identifier:
    """Finds the tenant under an *explicit* source: one header, or the cache_salt.

    A tenant begins with "group" or "single", so that no credential can spell a group's name.
    """

    source: str
    groups: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)  # by SHA-256 of the credential
    signing_keys: Sequence[bytes] = field(default=(), repr=False)
    revoked: Collection[bytes] = field(default=(), repr=False)  # names, without their signatures

    @functools.cached_property
    def is_explicit(self) -> bool:
        return self.source not in ("auto", "none")

    @functools.cached_property
    def header(self) -> str:
        """Empty unless the tenant is named by one header."""
        return self.source.removeprefix("header:") if self.is_explicit and self.source != "cache-salt" else ""

    @property
    def carrier(self) -> str:
        carriers = {"authorization": "bearer credential", "cache-salt": "cache_salt"}
        return carriers.get(self.source, f"{self.header} header")

    def tenant(self, values: Sequence[str]) -> bytes | None:
        """The tenant, given each value of the header. Of two values one may be the client's, so neither counts."""
        if len(values) != 1:
            return None
        name = values[0].encode("latin-1" if self.header else "utf-8", "backslashreplace").strip()  # as it was sent
        if self.source == "authorization":
            name = bearer(name)
        if not name:
            return None
        if self.signing_keys:
            name = self._verified(name)
        if self.groups and (group := self.groups.get(hashlib.sha256(name).digest())):
            return b"group " + group
        return b"single " + name

    def _verified(self, value: bytes) -> bytes:
        name, _, signature = value.rpartition(b".")
        for key in self.signing_keys:
            if name and hmac.compare_digest(signature.lower(), hmac.digest(key, name, "sha256").hex().encode()):
                if name in self.revoked:
                    raise Revoked
                return name
        raise BadSignature


def parse_revoked(text: str) -> frozenset[bytes]:
    """One name a line. A whole signed value stands for its name."""
    lines = (line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#"))
    return frozenset(name.encode() for line in lines for name in (line, _SIGNATURE.sub("", line)))


def parse_groups(text: str) -> dict[bytes, bytes]:
    """Lines of `SHA256 TENANT`. An error names the line and never quotes it: it may hold a credential."""
    groups: dict[bytes, bytes] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        match = _GROUP_LINE.fullmatch(line)
        if match is None or match[2] in ("-", "*-"):  # what sha256sum prints for a pipe; it would join everybody
            raise ValueError(f"line {number}: expected a credential's SHA-256 in 64 hex digits, a space and a tenant")
        digest, tenant = bytes.fromhex(match[1]), match[2].encode()
        if digest == _EMPTY_SHA256:
            raise ValueError(f"line {number}: this is the SHA-256 of an empty credential")
        if groups.setdefault(digest, tenant) != tenant:
            raise ValueError(f"line {number}: an earlier line gives this credential to another tenant")
    return groups
