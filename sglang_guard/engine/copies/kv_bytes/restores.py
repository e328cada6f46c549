"""The write check and scrub for decode's restore of a retracted request, from either kind of backup."""

from __future__ import annotations

from sglang_guard.engine import compat
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.engine.copies.kv_bytes.local_copies import LocalCopies
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.kv.pool import Marked
from sglang_guard.policy.local_copies import Copy, cause_of


class Restores:
    def __init__(self, copies: LocalCopies) -> None:
        self._copies = copies

    @hook(f"{compat.DECODE}:restore_kv_cache", called_in=compat.DECODE, optional=True)
    @hook(f"{compat.DECODE}:retraction_restore", called_in=compat.DECODE, optional=True)
    def restore_kv_cache(self, original: Function, req: Req, *args: object, **kwargs: object) -> None:
        """Mark or zero a resumed request's pages, and look for marks after its restore."""
        marked = self._prepare(req)
        original(req, *args, **kwargs)  # it waits for the copy, or makes this stream wait
        (found,) = self._copies.agree([self._copies.inspect(marked)])
        if self._copies.has_ledger and (cause := cause_of(Copy.RESTORE, found)) is not None:
            record(req, RequestRecord).lost = cause  # the ledger leaves its slots untagged, and so computes it again
        elif (refusal := self._copies.refusal(req, found)) is not None:
            # SGLang ends it on its way into the running batch, before any forward pass.
            messages.finish_with(req, refusal)
            req.skip_radix_cache_insert = True

    @on_error("prepare the pages of a restore", None)
    def _prepare(self, req: Req) -> list[Marked]:
        return self._copies.prepare(sglang.of_restore(self._copies.rank.scheduler, req))
