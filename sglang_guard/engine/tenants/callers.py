"""Who is calling a front end, from the headers of the call."""

from __future__ import annotations

import contextvars
import hmac
from dataclasses import dataclass

from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.tenants import setup
from sglang_guard.policy import identity, keys, namespace
from sglang_guard.policy.identity import NOBODY, Headers, Identifier
from sglang_guard.policy.refusal import Cause, Refusal

_FAILED = Refusal(Cause.ADMISSION_ERROR)


@dataclass(slots=True)
class Caller:
    tenant: bytes | Refusal | None = NOBODY  # None if an explicit source finds no name in the headers
    tag: str = ""
    pseudonym: str | None = None
    wants_no_retention: bool = False
    has_admin_key: bool = False
    path: str = ""  # of an HTTP call
    end_user: bytes = b""  # once SGLang has parsed the body
    ending: bytes = b""  # the tag that was added to its keys, and must be taken out of the answer

    def own(self, key: str) -> str:
        """The key under which the worker keeps what this caller calls `key`."""
        if not (ending := keys.ending(key, self.tag)):
            return key
        self.ending = ending.encode()
        return key if key.endswith(ending) else key + ending


current: contextvars.ContextVar[Caller | None] = contextvars.ContextVar("guard_caller", default=None)


class Callers:
    def __init__(self, args: ServerArgs) -> None:
        self._setup = setup.current()
        self._admin_key = (args.admin_api_key or "").encode()
        self._workers_keys = {(args.api_key or "").encode(), self._admin_key}

    def of(self, headers: Headers, path: str = "") -> Caller:
        return self._of(headers, path) or Caller(_FAILED, setup.tags().tag(namespace.private().encode()), path=path)

    @on_error("name a caller", None)
    def _of(self, headers: Headers, path: str) -> Caller | None:
        identifier, secret, presented = self._setup.identifier, self._setup.secret, identity.presented(headers)
        caller = Caller(wants_no_retention=presented.wants_no_retention, path=path)
        if self._admin_key:
            caller.has_admin_key = any(hmac.compare_digest(self._admin_key, each) for each in presented.credentials)
        if identifier.source == "none":
            return caller
        owner = presented.tenant(self._workers_keys)
        if identifier.header:
            wanted = identifier.header.encode()
            caller.tenant = named(identifier, [value.decode("latin-1") for name, value in headers if name == wanted])
            if isinstance(caller.tenant, bytes):
                owner, caller.pseudonym = caller.tenant, secret.pseudonym(caller.tenant)
            else:  # a revoked or badly signed name owns nothing, not even what the callers without a name share
                owner = namespace.private().encode() if caller.tenant else NOBODY
        elif identifier.is_explicit:  # the cache_salt names the tenant later. Keys go by the headers alone.
            caller.tenant = None
        else:
            caller.tenant = owner
            caller.pseudonym = secret.pseudonym(presented.name(self._workers_keys)) if secret.is_set else None
        caller.tag = setup.tags().tag(owner) if owner else ""
        return caller


def named(identifier: Identifier, values: list[str]) -> bytes | Refusal | None:
    """The tenant that an explicit source finds in these values."""
    try:
        return identifier.tenant(values)
    except identity.Revoked:
        return Refusal(Cause.BAD_TENANT_SIGNATURE, f"The tenant in the {identifier.carrier} has been revoked.")
    except identity.BadSignature:
        return Refusal(Cause.BAD_TENANT_SIGNATURE, f"The {identifier.carrier} has no valid signature.")
