"""The write check and scrub for HiCache's loads from host memory.

SGLang enters a load's pages in its prefix cache first, and copies them later, during the forward pass. Here the copy
runs and is checked before the cache hears of the pages. A bad load then looks to SGLang like one that found no room. No
other request can have shared its pages, nothing is computed from them, and the host's copy stays for the retry.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sglang_guard.engine.compat import cache, messages
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.local_copies import Controller, Transfer
from sglang_guard.engine.compat.protocols import DecodeRequest, Indices, Req
from sglang_guard.engine.copies.kv_bytes.local_copies import LocalCopies
from sglang_guard.engine.copies.kv_bytes.storage_reads import StorageReads
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.kv.pool import Marked
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Refusal


class Loads:
    def __init__(self, copies: LocalCopies, storage: StorageReads | None) -> None:
        self._copies, self._storage = copies, storage
        self._req: Req  # whose prefix is being loaded

    @hook(f"{cache.UNIFIED}:UnifiedRadixCache.init_load_back")
    @hook(f"{sglang.HIRADIX}:HiRadixCache.init_load_back", optional=True)
    def init_load_back(self, original: Function, tree: object, params: Any) -> object:
        """Know which request a load is for."""
        self._req = params.req
        try:
            return original(tree, params)
        finally:
            del self._req

    @hook(f"{sglang.HYBRID}:HybridCacheController.load", f"{sglang.CONTROLLER}:HiCacheController.load")
    def load(self, original: Function, controller: Controller, *args: object, **kwargs: Any) -> Indices | None:
        """Mark or zero a load's pages. Copy marked ones at once. If a mark is left, take the pages back and refuse."""
        transfers: Sequence[Transfer] = kwargs.get("extra_pools") or ()
        allocated = [transfer for transfer in transfers if transfer.device_indices is None]
        if (slots := original(controller, *args, **kwargs)) is None:
            return None
        marked = self._prepare(slots, transfers)
        if self._copies.checks:
            sglang.load_now(controller)
        (refusal,) = self._copies.judge([self._req], [self._copies.inspect(marked)])
        if refusal is not None:
            sglang.undo_load(controller, slots, allocated, started=self._copies.checks)
            self._refuse(self._req, refusal)
            return None
        return slots

    @hook(f"{sglang.BATCH}:ScheduleBatch.prepare_for_extend")
    def prepare_for_extend(self, original: Function, batch: Any) -> object:
        """Refuse the requests of a new batch for which a read from storage left a mark."""
        self._judge_reads(batch.reqs)
        return original(batch)

    @hook(f"{sglang.DECODE_LOADS}:DecodeHiCacheTransferMixin._try_hicache_queue_load_back")
    def queue_load_back(self, original: Function, queue: object, dr: DecodeRequest) -> object:
        """On decode, end a request whose load is refused as an abort would, so that its pages are held."""
        known = record(dr.req, RequestRecord)
        if known.refusal is not None:
            return False
        queued = original(queue, dr)
        if queued or sglang.has_failed(dr):
            self._judge_reads([dr.req])
        if known.refusal is not None:
            sglang.fail_by_receiver(dr)
        return queued

    @on_error("prepare the pages of a load", None)
    def _prepare(self, slots: Indices, transfers: Sequence[Transfer]) -> list[Marked]:
        return self._copies.prepare(sglang.of_load(slots, transfers))

    def _judge_reads(self, reqs: Sequence[Req]) -> None:
        if self._storage is not None and self._storage.checks and sglang.has_storage(self._copies.rank.scheduler):
            refusals = self._copies.judge(reqs, [self._storage.take_finding(req.rid) for req in reqs])
            for req, refusal in zip(reqs, refusals, strict=True):
                if refusal is not None:
                    self._refuse(req, refusal)

    def _refuse(self, req: Req, refusal: Refusal) -> None:
        """Prefill and an ordinary server still compute the prefix, which puts good pages in the cache."""
        record(req, RequestRecord).refusal = refusal
        if self._copies.rank.role is Role.PREFILL:
            req.disagg_kv_sender.abort()
        elif self._copies.rank.role is Role.ORDINARY:
            messages.finish_with(req, refusal)
