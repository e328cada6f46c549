"""Tenants in the front end: name the caller on arrival, and stamp each item on its way to the scheduler.

The request itself keeps the client's salt, so no namespace reaches a request log or a dump, and a route that sends
the request again, as responses does after a tool call, gets the same namespace again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from sglang_guard import events, metrics
from sglang_guard.engine import compat, exchange, public, run, sharing, tenant_setup
from sglang_guard.engine.compat import cache
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.policy import identity, namespace


class Caller(NamedTuple):
    tenant: bytes = b""
    namespace: str = ""  # given instead of a tenant


def prepare(manager: Any, templates: Any) -> None:
    """What can fail is done here, before the server is ready."""
    manager._guard_public = public.tokenize(manager, templates)
    for label in ("identified", "anonymous"):
        metrics.TENANT_REQUESTS.add(label, amount=0)


class Tenants:
    """`refuse` is the front end's: it raises unless the guard only observes."""

    def __init__(self, manager: Any, role: str, refuse: Function) -> None:
        setup = tenant_setup.current()
        self.boundaries = public.in_effect(manager._guard_public)
        self._secret, self._identifier, self._header = setup.secret, setup.identifier, setup.identifier.header
        self._role, self._refuse = role, refuse
        self._rejects = run.current().settings.tenant_missing == "reject"

    def identify(self, obj: Any, request: Any) -> Caller:
        if exchange.internal.get():
            return Caller(identity.SERVER)
        try:
            tenant = self._identifier.tenant(_lines(request, self._header))
        except identity.BadSignature:
            message = f"The {self._header} header has no valid signature."
            return self._anonymous(obj, "bad_tenant_signature", message)
        if tenant is not None:
            events.count(metrics.TENANT_REQUESTS, "identified")
            return Caller(tenant)
        salt = getattr(obj, "cache_salt", None)
        if self._role == "prefill" and isinstance(salt, str) and salt.startswith(namespace.PASS):
            # Decode has admitted this request already. If the secret has changed since, it only loses the cache.
            carried = self._secret.read_pass(salt, obj.bootstrap_room, obj.input_ids)
            return Caller(namespace=carried or namespace.private())
        needs = "bearer credential" if self._identifier.source == "authorization" else f"{self._header} header"
        return self._anonymous(obj, "no_tenant" if self._rejects else "", f"A request needs exactly one {needs}.")

    def _anonymous(self, obj: Any, reason: str, message: str) -> Caller:
        events.count(metrics.TENANT_REQUESTS, "anonymous")
        if reason:
            self._refuse(obj, reason, message)
        return Caller(namespace=namespace.private())

    def stamp(self, caller: Caller, tokenized: Any) -> None:
        name = caller.namespace or self._secret.namespace(caller.tenant, getattr(tokenized, "cache_salt", None))
        shares = self.boundaries.lengths and namespace.is_tenants(name) and cache.is_plain(tokenized)
        stamp = self._secret.stamp(name, self.boundaries.of(tokenized.input_ids) if shares else 0)
        if hasattr(tokenized, "cache_salt"):
            tokenized.cache_salt = stamp
        else:  # an embedding has no such field, and samples nothing
            tokenized.sampling_params.custom_params = {sharing.STAMP: stamp}


def _lines(request: Any, header: str) -> list[str]:
    """The offline Engine has no request, and gRPC's stand-in for one holds a single value."""
    if request is None:
        return []
    with contextlib.suppress(AttributeError):
        return list(request.headers.getlist(header))
    return [request.headers.get(header) or ""]


def remember(manager: Any, rids: Iterable[str], caller: Caller) -> None:
    for rid in rids:
        manager.rid_to_state[rid]._guard_caller = caller


def _stamp(original: Function) -> Function:
    def _create_tokenized_object(self: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        tokenized = original(self, obj, *args, **kwargs)
        caller = getattr(self.rid_to_state.get(obj.rid), "_guard_caller", None)
        if caller is not None:  # without a stamp it shares with nobody
            self._guard_front.tenants.stamp(caller, tokenized)
        return tokenized

    return _create_tokenized_object


PATCHES = [
    Patch(
        f"{compat.TOKENIZER}:TokenizerManager._create_tokenized_object",
        _stamp,
        "With tenants: stamp each item with its namespace and its public boundary",
        ("self", "obj"),
        called_in=compat.TOKENIZER,
    )
]
