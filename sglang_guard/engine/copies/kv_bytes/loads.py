"""The write check and scrub for HiCache's loads from host memory.

SGLang enters a load's pages in its prefix cache first, and copies them later, during the forward pass. The check
follows the copy on the guard's own stream, and its verdict is read before the step's tokens. The ownership ledger then
has the readers of a lost load computed again.

Without the ledger, or if the forward pass would overwrite a loaded Mamba state, the copy runs and is checked before the
cache hears of the pages. A bad load then looks to SGLang like one that found no room, and it computes the prefix.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.local_copies import Controller, Span, Transfer
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import DecodeRequest, Indices, Req
from sglang_guard.engine.copies.kv_bytes.local_copies import LocalCopies
from sglang_guard.engine.copies.kv_bytes.storage_reads import StorageReads
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.kv.layout import Later
from sglang_guard.kv.pool import Marked
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.local_copies import Copy, Found, cause_of
from sglang_guard.policy.refusal import Refusal


class _Load(NamedTuple):
    spans: list[Span]
    marked: list[Marked] | None
    copied: Any = None  # SGLang's event, once it has started the copy
    checked: Any = None  # our event, which follows the check
    found: Later[Found] = lambda: Found.ERROR


class Loads:
    def __init__(self, copies: LocalCopies, storage: StorageReads | None) -> None:
        self._copies, self._storage = copies, storage
        self._req: Req  # whose prefix is being loaded
        self._stream, self._is_decode = Stream(copies.rank.scheduler), copies.rank.role is Role.DECODE
        self._queued: list[_Load] = []
        self._started: list[_Load] = []

    @hook(f"{cache.UNIFIED}:UnifiedRadixCache.init_load_back")
    @hook(f"{sglang.HIRADIX}:HiRadixCache.init_load_back", optional=True)
    def init_load_back(self, original: Function, tree: object, params: Any) -> object:
        """Note which request a load from host memory is for."""
        self._req = params.req
        try:
            return original(tree, params)
        finally:
            del self._req

    @hook(f"{sglang.HYBRID}:HybridCacheController.load", f"{sglang.CONTROLLER}:HiCacheController.load")
    def load(self, original: Function, controller: Controller, *args: object, **kwargs: Any) -> Indices | None:
        """Mark or zero a load's pages. If the check cannot wait, copy them at once, and undo a lost load."""
        transfers: Sequence[Transfer] = kwargs.get("extra_pools") or ()
        allocated = [transfer for transfer in transfers if transfer.device_indices is None]
        if (slots := original(controller, *args, **kwargs)) is None:
            return None
        spans = sglang.of_load(slots, transfers)
        marked = self._prepare(spans)
        if self._copies.checks and self._copies.has_ledger and all(span.kind is not Kind.MAMBA for span in spans):
            self._queued.append(_Load(spans, marked))
            return slots
        if self._copies.checks:
            sglang.load_now(controller)
        (refusal,) = self._copies.judge([self._req], [self._copies.inspect(marked)], recomputed=not self._is_decode)
        if refusal is None:
            return slots
        sglang.undo_load(controller, slots, allocated, started=self._copies.checks)
        self._refuse_on_decode(self._req, refusal)
        return None

    @hook(f"{sglang.CONTROLLER}:HiCacheController.start_loading")
    def start_loading(self, original: Function, controller: Controller) -> object:
        """Queue the write check of each load from host memory behind its copy."""
        result, (queued, self._queued) = original(controller), (self._queued, [])
        if queued and (findings := self._copies.findings) is not None:
            copied = controller.ack_load_queue[-1].finish_event
            self._started += [self._queue_check(load, copied) or load for load in queued]
            findings.before_result = self._judge_started
        return result

    @hook(f"{sglang.BATCH}:ScheduleBatch.prepare_for_extend")
    def prepare_for_extend(self, original: Function, batch: Any) -> object:
        """Report each request of a new batch whose read from storage left a mark, and whose prefix is now computed."""
        self._judge_reads(batch.reqs)
        return original(batch)

    @hook(f"{sglang.DECODE_LOADS}:DecodeHiCacheTransferMixin._try_hicache_queue_load_back")
    def queue_load_back(self, original: Function, queue: object, dr: DecodeRequest) -> object:
        """On decode, abort a request whose load is refused, so that its pages are held."""
        req_record = record(dr.req, RequestRecord)
        if req_record.refusal is not None:
            return False
        queued = original(queue, dr)
        if queued or sglang.has_failed(dr):
            self._judge_reads([dr.req])
        if req_record.refusal is not None:
            sglang.fail_by_receiver(dr)
        return queued

    @on_error("prepare the pages of a load", None)
    def _prepare(self, spans: Sequence[Span]) -> list[Marked]:
        return self._copies.prepare(spans)

    @on_error("queue the check of a load", None)
    def _queue_check(self, load: _Load, copied: object) -> _Load:
        self._stream.follow(copied)
        with self._stream.current():
            found = self._copies.queue_inspection(load.marked)
        return load._replace(copied=copied, checked=self._stream.event(), found=found)

    def _judge_started(self) -> None:
        findings = self._copies.findings
        assert findings is not None
        started, self._started = self._started, []
        for load, found in zip(started, self._copies.agree(list(map(self._found, started))), strict=True):
            if found is Found.UNDER_WAY:
                self._started.append(load)
            elif (cause := cause_of(Copy.LOAD, found)) is not None:
                findings.lose(load.spans, cause)
        findings.before_result = self._judge_started if self._started else None

    @on_error("look for marks after a load", Found.ERROR)
    def _found(self, load: _Load) -> Found:
        """What the check found. Only on decode can the copy still be running; no request starts before it ends."""
        if load.copied is not None:
            if self._is_decode and not load.copied.query():
                return Found.UNDER_WAY
            load.checked.synchronize()
        return load.found()

    def _judge_reads(self, reqs: Sequence[Req]) -> None:
        if self._storage is not None and self._storage.checks and sglang.has_storage(self._copies.rank.scheduler):
            found = [self._storage.take_finding(req.rid) for req in reqs]
            for req, refusal in zip(reqs, self._copies.judge(reqs, found, not self._is_decode), strict=True):
                self._refuse_on_decode(req, refusal)

    def _refuse_on_decode(self, req: Req, refusal: Refusal | None) -> None:
        """Decode must refuse: it has told prefill not to send this prefix, and cannot compute it itself."""
        if refusal is not None and self._is_decode:
            record(req, RequestRecord).refusal = refusal
