"""Requests of which nothing may stay in a KV cache once they have ended.

SGLang has a flag that keeps its health checks out of the prefix cache, and so out of the host's and storage's tiers
beneath it. These hooks cover the two places in which that flag is not enough.
"""

from __future__ import annotations

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.tenants.callers import Caller
from sglang_guard.policy.identity import NO_RETENTION_SUFFIX

_SUFFIX = NO_RETENTION_SUFFIX.encode()
_CHUNKS = "sglang.srt.mem_cache.chunk_cache"
_OFFLOAD = "sglang.srt.disaggregation.decode_kvcache_offload_manager:DecodeKVCacheOffloadManager"


def is_refused(caller: Caller, salt: object) -> bool:
    """Whether the caller refuses retention: by a header, or by the end of its tenant's name or of its cache_salt."""
    by_name = isinstance(caller.tenant, bytes) and caller.tenant.endswith(_SUFFIX)
    return caller.wants_no_retention or by_name or (isinstance(salt, str) and salt.endswith(NO_RETENTION_SUFFIX))


def keep_out(req: Req) -> None:
    """Let no more of this request's KV enter a cache."""
    record(req, RequestRecord).retained, req.skip_radix_cache_insert = False, True


class NoRetention:
    @hook(*(f"{module}:maybe_cache_unfinished_req" for module in (compat.SCHEDULER, compat.PREFILL)), optional=True)
    def after_chunk(self, original: Function, req: Req, tree_cache: object, **kwargs: object) -> None:
        """Keep the chunks of a request without retention out of the cache. Before 0.5.22, SGLang would repeat one."""
        if kwargs.get("chunked") and not record(req, RequestRecord).retained:
            compat.upstream(_CHUNKS, "ChunkCache").cache_unfinished_req(tree_cache, req, **kwargs)
        else:
            original(req, tree_cache, **kwargs)

    @hook(f"{_OFFLOAD}.offload_kv_cache")
    def offload(self, original: Function, manager: object, req: Req) -> object:
        """Keep a request without retention out of the storage to which decode offloads KV."""
        return record(req, RequestRecord).retained and original(manager, req)
