"""Tenants in the tokenizer: name the caller on arrival, and stamp each item on its way to the scheduler.

The request itself keeps the client's salt, so no namespace reaches a request log or a dump, and a route that sends
the request again, as responses does after a tool call, gets the same namespace again.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

from sglang_guard import events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine import compat, tracing
from sglang_guard.engine.admission.internal_requests import is_internal
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat.protocols import ApiRequest, TemplateManager, TokenizerManager
from sglang_guard.engine.objection import Objection, each, refuse
from sglang_guard.engine.records import attach_guard, record
from sglang_guard.engine.tenants import media, public_prefixes, setup
from sglang_guard.engine.tenants.scheduler import STAMP
from sglang_guard.policy import identity, namespace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.prefixes import Boundaries


@dataclass(frozen=True, slots=True)
class Caller:
    """The record on a tokenizer's ReqState. With neither field set, the request shares with nobody."""

    tenant: bytes = b""
    namespace: str = ""  # given instead of a tenant

    def remember(self, manager: TokenizerManager, obj: ApiRequest) -> None:
        for rid in each(obj.rid):
            attach_guard(manager.rid_to_state[rid], self)


class Tenants:
    def __init__(
        self, settings: Settings, manager: TokenizerManager, templates: TemplateManager | None, report: run.Report
    ) -> None:
        """What can fail is done here, before the server is ready."""
        self._settings, self._role = settings, compat.role(manager)
        self._setup, self._secret = setup.current(), setup.current().secret
        self._declared = public_prefixes.tokenize(manager, templates)
        report.traits["tenant secret"] = self._secret.fingerprint()
        report.prefix_tokens = [len(ids) for ids in {tuple(ids) for ids in self._declared.values()}]
        for label in ("identified", "anonymous"):
            metrics.TENANT_REQUESTS.add(label, amount=0)
        metrics.PUBLIC_PREFIX_HITS.add(amount=0)

    @functools.cached_property
    def _boundaries(self) -> Boundaries:
        """Known only when the schedulers have said what they can share."""
        return public_prefixes.in_effect(self._declared)

    def identify(self, obj: ApiRequest, request: object) -> Caller:
        """Raises if the request is refused. Called before SGLang splits a batch into its items."""
        media.drop_hashes(obj)
        found = Caller(identity.SERVER) if is_internal.get() else self._caller(obj, request)
        if not self._setup.identifier.header:  # a header's tenant is in the trace already
            tenant = self._secret.pseudonym(found.tenant) if isinstance(found, Caller) and found.tenant else None
            tracing.current.set(tracing.current.get()._replace(tenant=tenant))
        if isinstance(found, Caller):
            return found
        events.count(metrics.TENANT_REQUESTS, "anonymous")
        refuse(self._settings, obj, found)
        return Caller(namespace=namespace.private())

    @on_error("name a request's tenant", Objection(Cause.ADMISSION_ERROR))
    def _caller(self, obj: ApiRequest, request: object) -> Caller | Objection | None:
        identifier, salt = self._setup.identifier, getattr(obj, "cache_salt", None)
        has_pass = self._role is Role.PREFILL and isinstance(salt, str) and salt.startswith(namespace.PASS)
        if identifier.header:
            values = _lines(request, identifier.header)
        else:  # the items of a batch may each have a salt, and must then agree
            values = [] if has_pass else list({one if isinstance(one, str) else "" for one in each(salt)})
        try:
            tenant = identifier.tenant(values)
        except identity.Revoked:
            return Objection(Cause.BAD_TENANT_SIGNATURE, f"The tenant in the {identifier.carrier} has been revoked.")
        except identity.BadSignature:
            return Objection(Cause.BAD_TENANT_SIGNATURE, f"The {identifier.carrier} has no valid signature.")
        if tenant is not None:
            events.count(metrics.TENANT_REQUESTS, "identified")
            return Caller(tenant)
        if has_pass:
            # Decode has admitted this request already. If the secret has changed since, it only loses the cache.
            carried = self._secret.read_pass(str(salt), obj.bootstrap_room, obj.input_ids)
            return Caller(namespace=carried or namespace.private())
        if self._settings.tenant_missing == "reject":
            return Objection(Cause.NO_TENANT, f"A request needs exactly one {identifier.carrier}.")
        return None

    def stamp(self, caller: Caller, tokenized: Any) -> None:
        own_salt = getattr(tokenized, "cache_salt", None) if self._setup.identifier.header else None
        name = caller.namespace or self._secret.namespace(caller.tenant, own_salt)
        shares = self._boundaries.lengths and namespace.is_tenants(name) and cache.is_plain(tokenized)
        if boundary := self._boundaries.of(tokenized.input_ids) if shares else 0:
            events.count(metrics.PUBLIC_PREFIX_HITS)
        stamp = self._secret.stamp(name, boundary)
        if hasattr(tokenized, "cache_salt"):
            tokenized.cache_salt = stamp
        else:  # an embedding has no such field, and samples nothing
            tokenized.sampling_params.custom_params = {STAMP: stamp}


class TokenizerTenants(Tenants):
    @hook(f"{compat.TOKENIZER}:TokenizerManager._create_tokenized_object", called_in=compat.TOKENIZER)
    def create_tokenized_object(
        self, original: Function, manager: TokenizerManager, obj: ApiRequest, *args: Any, **kwargs: Any
    ) -> object:
        """Stamp each item with its namespace and the end of its public prefix."""
        tokenized = original(manager, obj, *args, **kwargs)
        state = manager.rid_to_state.get(str(obj.rid))
        if state is not None and (caller := record(state, Caller)) != Caller():
            self.stamp(caller, tokenized)
        return tokenized


def _lines(request: Any, header: str) -> list[str]:
    """The offline Engine has no request, and gRPC's stand-in for one holds a single value."""
    if request is None:
        return []
    with contextlib.suppress(AttributeError):
        return list(request.headers.getlist(header))
    return [request.headers.get(header) or ""]
