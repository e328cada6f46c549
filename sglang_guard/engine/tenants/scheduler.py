"""Tenants in the scheduler: each request gets the namespace of its stamp; trees fork by tenant.

A request with a public prefix has the salt NAMESPACE/BOUNDARY/NUMBER for its whole life. Each time one of its keys
enters a tree, a copy goes in its place: under the one public salt, with NUMBER tagged onto the first private token.
To the tree, two tenants are then two prompts that differ at that token, so eviction, locks and chunks are SGLang's
own. A cache class with a method that is not forked shares nothing (see compat.cache), and a key that entered a tree
from elsewhere would still have its tenant's salt.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.tenants import setup
from sglang_guard.engine.tenants.retention import NoRetention
from sglang_guard.events import logger
from sglang_guard.policy import namespace, prefixes
from sglang_guard.policy.identity import UNGUESSABLE_SALT
from sglang_guard.policy.namespace import Claim
from sglang_guard.policy.protections import Protection, active, off, unavailable

STAMP = "sglang_guard_stamp"  # where an embedding carries its stamp, in custom_params
_PUBLIC = "guard-public"
_TREES = f"{cache.RADIX}:RadixCache", f"{cache.UNIFIED}:UnifiedRadixCache"


def protections_for(settings: Settings) -> list[type]:
    mixes_tenants = settings.tenant_source != "none" and not cache.storage_keeps_salt()
    kinds = {NoRetention: True, NoStorage: mixes_tenants, ForkedTrees: settings.public_prefix}
    return [kind for kind, wanted in kinds.items() if wanted]


def protections(rank: Rank, report: run.Report) -> list[object]:
    """Build the protections, and report whether this rank can share public prefixes. All must, or none does."""
    report.traits["tenant secret"] = setup.current().secret.fingerprint()
    report.protections["tenants"] = _state(rank)
    if not rank.settings.public_prefix:
        state = off("No --guard-public-prefix is set.")
    elif cache.tree(rank.scheduler).disable:
        state = off("This worker has no prefix cache.")
    elif obstacle := cache.sharing_obstacle(rank.scheduler):
        state = unavailable(f"Tenants are fully isolated, because {obstacle}.")
        if rank.speaks:
            logger.warning("sglang-guard: public prefixes are off and tenants are fully isolated: %s.", obstacle)
    else:
        state, report.public_page = active("The prefix cache can share."), cache.tree(rank.scheduler).page_size
    report.protections["public_prefixes"] = state
    return [Namespaces(rank.requests.add), *(kind() for kind in protections_for(rank.settings))]


def _state(rank: Rank) -> Protection:
    front_end = run.current().front_end
    if rank.settings.tenant_source == "none":
        return off("--guard-tenant-source is none.")
    if front_end.identity == "nothing" and cache.tree(rank.scheduler).disable:
        return off("This worker has no prefix cache.")
    if front_end.identity == "nothing":
        return unavailable(
            f"{front_end.title} passes no identity on, so all callers share one prefix cache. "
            "Keep them apart with --disable-radix-cache, or accept that with --guard-tenant-source none."
        )
    if front_end.identity == "headers":
        return active("Each tenant has a prefix cache of its own, and its own requests, sessions and responses.")
    if front_end.identity == "a replaceable salt" and rank.settings.tenant_source == "auto":
        return active(
            f"Each cache_salt of {UNGUESSABLE_SALT} characters or more has a prefix cache of its own. A request with a "
            "shorter one hits nothing, since a client could send another's in x-tenant-id."
        )
    return active("Each cache_salt has a prefix cache of its own. This front end passes no other identity on.")


class Namespaces:
    def __init__(self, register: Callable[[Req], None] = lambda _: None) -> None:
        """`register` is called with each new request, so that aborts can find it."""
        self._register = register
        self._secret, self._numbers = setup.current().secret, prefixes.Numbers()
        self._needs_stamp = setup.current().identifier.is_explicit

    @hook(f"{compat.SCHEDULER}:Req.__init__")
    def init_req(
        self,
        original: Function,
        req: Req,
        rid: str,
        origin_input_text: object,
        origin_input_ids: object,
        sampling_params: object,
        *args: object,
        cache_salt: object = None,
        **kwargs: object,
    ) -> None:
        """Give a request the namespace of its stamp, and a cache key that stands for no other KV."""
        if cache_salt is None and isinstance(custom := getattr(sampling_params, "custom_params", None), dict):
            cache_salt = custom.get(STAMP)
        claim = self._claim(cache_salt)
        if kwargs.get("extra_key"):
            kwargs["extra_key"] = f"{kwargs['extra_key']}|"  # SGLang appends the adapter's id without a separator
        salt = self._salt(claim)
        original(req, rid, origin_input_text, origin_input_ids, sampling_params, *args, cache_salt=salt, **kwargs)
        self._register(req)
        if cache.has_own_embeddings(req):  # SGLang would cache this KV under the tokens alone
            req.extra_key = (req.extra_key or "") + namespace.private()
        if claim.owner or not claim.retained:
            req_record = record(req, RequestRecord)
            req_record.owner, req_record.retained = claim.owner, claim.retained
            req.skip_radix_cache_insert |= not claim.retained

    @hook(f"{compat.SCHEDULER}:Req.build_rebootstrap_payload", called_in=compat.DECODE)
    def build_rebootstrap_payload(
        self, original: Function, req: Req, *args: object, **kwargs: object
    ) -> dict[str, object]:
        """Carry the namespace back to prefill, when decode asks it to compute a request again."""
        payload, name = original(req, *args, **kwargs), req.cache_salt or ""
        if not record(req, RequestRecord).retained:
            payload["cache_salt"] = namespace.PASS  # prefill keeps nothing of a request whose pass is no good
        elif name.startswith(namespace.OURS):
            room, ids = payload["bootstrap_room"], payload["input_ids"]
            payload["cache_salt"] = self._secret.make_pass(name.partition("/")[0], room, ids)
        return dict(payload)

    def _claim(self, stamp: object) -> Claim:
        """What the front end's stamp says. A request with any other salt gets a namespace that nobody shares."""
        if stamp is None:
            return Claim(namespace.private() if self._needs_stamp else "")
        if (claim := self._read(stamp)) is None:
            _warn_once()
        return claim or Claim(namespace.private())

    @on_error("read a request's stamp", None)
    def _read(self, stamp: object) -> Claim | None:
        return setup.stamps().read_stamp(stamp)

    def _salt(self, claim: Claim) -> str | None:
        number = self._numbers.of(claim.namespace) if claim.boundary else None
        return (claim.namespace or None) if number is None else f"{claim.namespace}/{claim.boundary}/{number}"


@functools.cache
def _warn_once() -> None:
    logger.warning("sglang-guard: a request came with a salt that no front end has stamped; it shares no cache.")


class NoStorage:
    @hook(f"{compat.SCHEDULER}:Scheduler.attach_hicache_storage_wrapped")
    def attach_storage(self, original: Function, scheduler: Scheduler, recv_req: object) -> object:
        """Before 0.5.20, refuse to attach a storage tier, whose keys would not hold the namespace."""
        message = f"sglang-guard: on SGLang {compat.version()} a storage tier would not keep tenants apart."
        return compat.upstream(compat.SCHEDULER, "AttachHiCacheStorageReqOutput")(success=False, message=message)


class ForkedTrees:
    @hook(*(f"{tree}.{method}" for tree in _TREES for method in ("match_prefix", "insert")))
    @hook(*(f"{tree}._match_tree" for tree in _TREES), optional=True)
    def with_params(self, original: Function, tree: object, params: Any, *args: object, **kwargs: object) -> object:
        """With public prefixes, fork a cache key by tenant where its public part ends."""
        key = params.key
        params.key = _forked(key)  # in place, because the caller reads what the tree writes to the other fields
        try:
            return original(tree, params, *args, **kwargs)
        finally:
            params.key = key

    @hook(*(f"{tree}.touch_prefix" for tree in _TREES), optional=True)
    def with_key(self, original: Function, tree: object, key: object, *args: object, **kwargs: object) -> object:
        """With public prefixes, fork the bare key that touch_prefix takes (from 0.5.22)."""
        return original(tree, _forked(key), *args, **kwargs)


def public_length(req: Req) -> int:
    """How many of a request's tokens it shares with other tenants."""
    name, _, fork = (req.cache_salt or "").partition("/")
    return int(fork.partition("/")[0]) if fork and namespace.is_tenants(name) else 0


def _forked(key: Any) -> object:
    name, _, fork = (key.cache_salt or "").partition("/")
    if not (fork and namespace.is_tenants(name)):
        return key
    boundary, number = map(int, fork.split("/"))
    forked = copy.copy(key)
    forked.cache_salt, forked.token_ids = _PUBLIC, prefixes.tagged(key.token_ids, boundary, number)
    return forked
