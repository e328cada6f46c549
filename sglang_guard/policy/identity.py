"""Who a request's tenant is, from one header or from its cache_salt."""

from __future__ import annotations

import hashlib
import hmac
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

SERVER = b"server"  # the tenant of SGLang's own health checks and warm-ups

_GROUP_LINE = re.compile(r"([0-9a-fA-F]{64})\s+(\S.*)")
_SIGNATURE = re.compile(r"\.[0-9a-fA-F]{64}$")
_OF_NOTHING = hashlib.sha256().digest()


class BadSignature(ValueError):
    """The tenant's name is there, and no signing key signed it."""


class Revoked(BadSignature):
    """The signature is good, and the operator has revoked the name."""


@dataclass(frozen=True)
class Identifier:
    """Tenants of different kinds begin with different words, so that no credential can spell a group's name."""

    source: str  # authorization, cache-salt or header:NAME
    groups: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)  # by SHA-256 of the credential
    signing_keys: Sequence[bytes] = field(default=(), repr=False)
    revoked: Collection[bytes] = field(default=(), repr=False)  # names

    @property
    def header(self) -> str:
        """Empty if the tenant is not named by a header."""
        return "" if self.source == "cache-salt" else self.source.removeprefix("header:")

    @property
    def carrier(self) -> str:
        return {"authorization": "bearer credential", "cache-salt": "cache_salt"}.get(
            self.source, f"{self.header} header"
        )

    def tenant(self, values: Sequence[str]) -> bytes | None:
        """The tenant, given each line of the header. Of two lines one may be the client's own, so neither counts."""
        if len(values) != 1:
            return None
        name = values[0].encode("latin-1" if self.header else "utf-8", "backslashreplace").strip()  # as it was sent
        if self.source == "authorization":
            scheme, _, credential = name.partition(b" ")
            name = credential.strip() if scheme.lower() == b"bearer" else b""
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
        if digest == _OF_NOTHING:
            raise ValueError(f"line {number}: this is the SHA-256 of an empty credential")
        if groups.setdefault(digest, tenant) != tenant:
            raise ValueError(f"line {number}: an earlier line gives this credential to another tenant")
    return groups
