"""Tenants in a front end: name each request's tenant on arrival, and stamp each item on its way to the scheduler.

The request itself keeps the client's salt, so no namespace reaches a request log or a dump, and a route that sends
the request again, as responses does after a tool call, gets the same namespace again.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from sglang_guard import drill_rooms, events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat.protocols import ApiRequest, TemplateManager, TokenizerManager
from sglang_guard.engine.hooks import calls, run
from sglang_guard.engine.hooks.calls import each, refuse
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.tenants import callers, media, public_prefixes, retention, setup
from sglang_guard.engine.tenants.callers import Caller, Callers
from sglang_guard.engine.tenants.scheduler import STAMP
from sglang_guard.policy import identity, namespace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.identity import NOBODY, TENANT_HEADER, UNGUESSABLE_SALT
from sglang_guard.policy.namespace import Claim
from sglang_guard.policy.prefixes import Boundaries
from sglang_guard.policy.refusal import Cause, Refusal
from sglang_guard.policy.revision import fingerprint
from sglang_guard.policy.sightings import Sightings

_AS_ON_STOCK = Claim()  # needs no stamp


def _as_sent(salt: str) -> bytes:
    return salt.encode(errors="backslashreplace").strip()


@dataclass(frozen=True, slots=True)
class Tenancy:
    """The record on a tokenizer's ReqState. With neither a tenant nor a namespace, it shares with nobody."""

    caller: Caller = dataclasses.field(default_factory=Caller)
    tenant: bytes | None = None
    namespace: str = ""  # given instead of a tenant
    is_counted: bool = False  # among the tenants that this worker has seen

    def remember(self, manager: TokenizerManager, obj: ApiRequest) -> None:
        for rid in each(obj.rid):
            attach_guard(manager.rid_to_state[rid], self)


class Tenants:
    def __init__(
        self, settings: Settings, manager: TokenizerManager, templates: TemplateManager | None, report: run.Report
    ) -> None:
        """What can fail is done here, before the server is ready."""
        self._settings, self._report, self._sightings = settings, report, Sightings()
        self._is_prefill = manager.server_args.disaggregation_mode == Role.PREFILL.value
        self._setup, self._secret, self.callers = setup.current(), setup.current().secret, Callers(manager.server_args)
        is_replaceable = run.current().front_end.identity == "a replaceable salt" and settings.tenant_source == "auto"
        self._shortest_salt = UNGUESSABLE_SALT if is_replaceable else 0
        self._declared = public_prefixes.tokenize(manager, templates)
        report.traits["tenant secret"] = self._secret.fingerprint()
        report.tenant_fingerprint = fingerprint(self._setup.identifier)
        report.prefix_tokens = [len(ids) for ids in {tuple(ids) for ids in self._declared.values()}]
        for label in ("identified", "anonymous"):
            metrics.TENANT_REQUESTS.add(label, amount=0)
        metrics.PUBLIC_PREFIX_HITS.add(amount=0)

    @functools.cached_property
    def _boundaries(self) -> Boundaries:
        """Known only when the schedulers have said what they can share."""
        return public_prefixes.in_effect(self._declared)

    def identify(self, obj: ApiRequest, request: Any = None) -> Tenancy:
        """Raises if the request is refused. Called before SGLang splits a batch into its items."""
        media.drop_hashes(obj)
        if calls.is_internal.get():
            return Tenancy(tenant=identity.SERVER if self._setup.identifier.is_explicit else NOBODY)
        caller = callers.current.get() or self.callers.of(self._headers(request))
        if drill_rooms.is_drill(getattr(obj, "bootstrap_room", None)):  # an alert watches the counter
            found = self._drills_own(obj, caller) or self._tenancy(obj, caller)
        else:
            found = self._tenancy(obj, caller)
            events.count(metrics.TENANT_REQUESTS, "identified" if getattr(found, "tenant", None) else "anonymous")
        if isinstance(found, Tenancy):
            return found
        refuse(self._settings, obj, found)
        return Tenancy(caller)

    def _drills_own(self, obj: ApiRequest, caller: Caller) -> Tenancy | None:
        """A drill has no signing key, so a salt stands for each of its tenants.

        Where every request must name a tenant, that exception takes --guard-drills on.
        """
        salt, settings = getattr(obj, "cache_salt", None), self._settings
        is_allowed = caller.tenant is None and (settings.tenant_missing == "isolate" or settings.drills)
        if is_allowed and isinstance(salt, str) and salt.startswith(drill_rooms.NAME):
            return Tenancy(caller, b"drill " + _as_sent(salt))
        return None

    def _headers(self, request: Any) -> identity.Headers:
        """The offline Engine has no request, and the stand-in that SGLang's own gRPC server gives has a mapping."""
        names = {
            "authorization",
            "x-api-key",
            TENANT_HEADER,
            identity.NO_RETENTION_HEADER,
            self._setup.identifier.header,
        }
        values = () if request is None else ((name, request.headers.get(name)) for name in names)
        return [(name.encode(), value.encode()) for name, value in values if value]

    @on_error("name a request's tenant", Refusal(Cause.ADMISSION_ERROR))
    def _tenancy(self, obj: ApiRequest, caller: Caller) -> Tenancy | Refusal:
        identifier, salt, tenant = self._setup.identifier, getattr(obj, "cache_salt", None), caller.tenant
        has_pass = self._is_prefill and isinstance(salt, str) and salt.startswith(namespace.PASS)
        if identifier.source == "cache-salt" and not has_pass:  # the items of a batch may each have one, and must agree
            tenant = callers.named(identifier, list({one if isinstance(one, str) else "" for one in each(salt)}))
            if isinstance(tenant, bytes):
                caller = dataclasses.replace(caller, tenant=tenant)
                calls.trace.set(calls.trace.get()._replace(tenant=self._secret.pseudonym(tenant)))
        elif identifier.source == "auto" and isinstance(tenant, bytes):
            tenant += caller.end_user
            if salt and isinstance(salt, str) and run.current().front_end.identity != "headers":  # it is all there is
                calls.trace.set(calls.trace.get()._replace(tenant=self._secret.pseudonym(b"single " + _as_sent(salt))))
        if isinstance(tenant, Refusal):
            return tenant
        if has_pass and not tenant:
            # Decode has admitted this request already. If the pass is no good, it only loses the cache.
            carried = self._secret.read_pass(str(salt), obj.bootstrap_room, obj.input_ids)
            return Tenancy(dataclasses.replace(caller, wants_no_retention=not carried), namespace=carried or "")
        is_named = tenant or identifier.source == "none" or (salt and not identifier.is_explicit)
        if not is_named and self._settings.tenant_missing == "reject":
            needed = f"exactly one {identifier.carrier}" if identifier.is_explicit else f"a key or {TENANT_HEADER}"
            return Refusal(Cause.NO_TENANT, f"A request needs {needed}.")
        return Tenancy(caller, tenant, is_counted=tenant is not None)

    def stamp(self, tenancy: Tenancy, tokenized: Any) -> None:
        own_salt = getattr(tokenized, "cache_salt", None)
        retained = not retention.is_refused(tenancy.caller, own_salt)
        name = self._namespace(tenancy, None if self._setup.identifier.source == "cache-salt" else own_salt)
        shares = self._boundaries.lengths and not namespace.is_private(name)
        is_drill = drill_rooms.is_drill(getattr(tokenized, "bootstrap_room", None))  # whose tenants are made up
        if tenancy.is_counted and not is_drill and self._sightings.note(name):
            self._report_sightings()
        if boundary := self._boundaries.of(tokenized.input_ids) if shares and cache.is_plain(tokenized) else 0:
            events.count(metrics.PUBLIC_PREFIX_HITS)
            name = name if namespace.is_tenants(name) else self._secret.namespace(NOBODY, name)
        claim = Claim(name, boundary, tenancy.caller.tag, retained)
        stamp = None if claim == _AS_ON_STOCK else setup.stamps().stamp(claim)
        if hasattr(tokenized, "cache_salt"):
            tokenized.cache_salt = stamp
            if isinstance(custom := tokenized.sampling_params.custom_params, dict):
                custom.pop(STAMP, None)  # which only a client can have put there
        else:  # an embedding has no such field, and samples nothing
            tokenized.sampling_params.custom_params = stamp and {STAMP: stamp}

    def _namespace(self, tenancy: Tenancy, own_salt: str | None) -> str:
        if tenancy.tenant is None or (own_salt and len(own_salt) < self._shortest_salt):
            return tenancy.namespace or namespace.private()
        if tenancy.tenant == NOBODY and not (own_salt or "").startswith(namespace.OURS):
            return own_salt or ""  # so that KV events keep the hashes that routers predict
        return self._secret.namespace(tenancy.tenant, own_salt)

    @on_error("report how many tenants there are", None)
    def _report_sightings(self) -> None:
        self._report.tenants_seen = [self._secret.namespace(NOBODY, name) for name in self._sightings.recent]
        run.publish(self._report)
