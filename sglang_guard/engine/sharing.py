"""Tenants in the scheduler: each request gets the namespace of its stamp, or one of its own; trees fork by tenant.

A request with a public prefix has the salt NAMESPACE/BOUNDARY/NUMBER for its whole life. Each time one of its keys
enters a tree, a copy goes in its place: under the one public salt, with NUMBER tagged onto the first private token.
To the tree, two tenants are then two prompts that differ at that token, so eviction, locks and chunks are SGLang's
own. A cache class with a method that is not forked shares nothing (see compat.cache), and a key that entered a tree
from elsewhere would still have its tenant's salt.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

from sglang_guard.engine import compat, run, tenant_setup
from sglang_guard.engine.compat import cache
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.events import logger
from sglang_guard.policy import namespace, prefixes

STAMP = "sglang_guard_stamp"  # where an embedding carries it, in custom_params
# In a scheduler's report: what the nodes of one worker must agree on, and the tree's page, or 0 if it cannot share.
AGREED, PAGE = "tenants", "public page"

_PUBLIC = "guard-public"
_numbers = prefixes.Numbers()


def prepare(scheduler: Any) -> dict[str, Any]:
    """The traits for this scheduler's report. The front end sets no boundary unless all can share."""
    if not tenant_setup.is_on():
        return {}
    page = 0
    if run.current().settings.public_prefix and not cache.tree(scheduler).disable:
        if not (obstacle := cache.sharing_obstacle(scheduler)):
            page = cache.tree(scheduler).page_size
        elif compat.speaks_for_ranks(scheduler):
            logger.warning("sglang-guard: public prefixes are off and tenants are fully isolated: %s.", obstacle)
    return {AGREED: tenant_setup.current().secret.fingerprint(), PAGE: page}


def _salt(stamp: object) -> str:
    claim = tenant_setup.current().secret.read_stamp(stamp)
    if claim is None:
        if stamp is not None:
            _warn_once()
        return namespace.private()
    name, boundary = claim
    number = _numbers.of(name) if boundary else None
    return name if number is None else f"{name}/{boundary}/{number}"


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "sglang-guard: a request came with a salt that the front end did not stamp; such requests share no cache. "
        "If the tenant secret has changed since this worker started, restart it."
    )


def _admit(original: Function) -> Function:
    def __init__(self: Any, *args: Any, cache_salt: object = None, **kwargs: Any) -> None:
        if cache_salt is None:
            sampling = args[3] if len(args) > 3 else kwargs.get("sampling_params")
            custom = getattr(sampling, "custom_params", None)
            cache_salt = custom.get(STAMP) if isinstance(custom, dict) else None
        original(self, *args, cache_salt=_salt(cache_salt), **kwargs)

    return __init__


def _add_pass(original: Function) -> Function:
    def build_rebootstrap_payload(self: Any, *args: Any, **kwargs: Any) -> Any:
        payload = original(self, *args, **kwargs)
        name = self.cache_salt.partition("/")[0]
        secret = tenant_setup.current().secret
        return {**payload, "cache_salt": secret.make_pass(name, payload["bootstrap_room"], payload["input_ids"])}

    return build_rebootstrap_payload


def _refuse_storage(_original: Function) -> Function:
    def attach_hicache_storage_wrapped(self: Any, recv_req: Any) -> Any:
        message = f"sglang-guard: on SGLang {compat.version()} a storage tier would not keep tenants apart."
        return compat.upstream(compat.SCHEDULER, "AttachHiCacheStorageReqOutput")(success=False, message=message)

    return attach_hicache_storage_wrapped


def _forked(key: Any) -> Any:
    name, _, fork = (key.cache_salt or "").partition("/")
    if not (fork and namespace.is_tenants(name)):
        return key
    boundary, number = map(int, fork.split("/"))
    forked = copy.copy(key)
    forked.cache_salt, forked.token_ids = _PUBLIC, prefixes.tagged(key.token_ids, boundary, number)
    return forked


def _fork_params(original: Function) -> Function:
    def method(self: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        key = params.key
        params.key = _forked(key)  # in place, because the caller reads what the tree writes to the other fields
        try:
            return original(self, params, *args, **kwargs)
        finally:
            params.key = key

    return method


def _fork_key(original: Function) -> Function:
    def touch_prefix(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, _forked(key), *args, **kwargs)

    return touch_prefix


def fork_patch(target: str) -> Patch:
    wrap, parameter = (_fork_key, "key") if target.endswith(".touch_prefix") else (_fork_params, "params")
    return Patch(target, wrap, "With public prefixes: fork the key by tenant at the boundary", ("self", parameter))


REQUEST_PATCHES = [
    Patch(
        f"{compat.SCHEDULER}:Req.__init__",
        _admit,
        "With tenants: give a request the namespace of its stamp, or one of its own",
        ("self", "rid", "origin_input_text", "origin_input_ids", "sampling_params"),
        ("cache_salt",),
    ),
    Patch(
        f"{compat.SCHEDULER}:Req.build_rebootstrap_payload",
        _add_pass,
        "With tenants: carry the namespace back to prefill",
        ("self",),
        called_in=compat.DECODE,
    ),
]
STORAGE_PATCH = Patch(
    f"{compat.SCHEDULER}:Scheduler.attach_hicache_storage_wrapped",
    _refuse_storage,
    "With tenants, before 0.5.20: refuse to attach a storage tier",
    ("self", "recv_req"),
)


def patches() -> list[Patch]:
    if not tenant_setup.is_on():
        return []
    trees = cache.tree_methods() if run.current().settings.public_prefix else []
    return [*REQUEST_PATCHES, *([] if cache.storage_keeps_salt() else [STORAGE_PATCH]), *map(fork_patch, trees)]
