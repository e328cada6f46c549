"""What restores and loads share: scrubbing and marking a destination, and the ranks' verdict on the copy."""

from __future__ import annotations

import time
from collections.abc import Sequence

from sglang_guard import events, metrics
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.local_copies import Span
from sglang_guard.engine.compat.protocols import Indices, Req
from sglang_guard.engine.kv_bytes.buffers import Group
from sglang_guard.engine.rank import Rank
from sglang_guard.kv.pool import Marked, Pool
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.local_copies import COUNTED, Copy, Found, cause_of


class LocalCopies:
    """One kind of copy on one rank. Without `checks` it only scrubs."""

    def __init__(self, rank: Rank, copy: Copy, groups: Sequence[Group], checks: bool) -> None:
        self.rank, self.checks = rank, checks
        self._copy, self._groups = copy, groups
        for found in COUNTED if checks else ():
            self._count(found, 0)  # or increase() would miss the first of each

    def prepare(self, spans: Sequence[Span]) -> list[Marked]:
        """Scrub and mark the destination of a copy that has not started."""
        sglang.follow_forward(self.rank.scheduler)
        marked = []
        for group in self._groups:
            for kind, slots in spans:
                if kind is group.kind and len(slots):
                    marked += self.prepare_pool(group.pool, slots)
        return marked

    def prepare_pool(self, pool: Pool, slots: Indices) -> list[Marked]:
        pages = sglang.pages(slots, pool.page_size)
        if self.rank.settings.scrub:
            began = time.perf_counter()
            pool.scrub(pages, wait=False)
            events.time_step("scrub", began)
        return pool.mark([(pages, len(slots))]) if self.checks else []

    @on_error("look for marks after a copy", Found.ERROR)
    def inspect(self, marked: Sequence[Marked] | None) -> Found:
        """What this rank finds once the copy has ended. None means that marking failed."""
        if marked is None:
            return Found.ERROR
        began = time.perf_counter()
        unwritten = any(span.pool.marks_left([span])[0] for span in marked)
        events.time_step("write", began)
        return Found.UNWRITTEN if unwritten else Found.WRITTEN

    def judge(self, reqs: Sequence[Req], found: Sequence[Found]) -> list[Cause | None]:
        """Agree with the other ranks, report, and return for each request the cause to refuse it with, if any."""
        agreed = sglang.largest(self.rank.scheduler, found)
        return [self._refusal(req, Found(worst)) for req, worst in zip(reqs, agreed, strict=True)]

    def _refusal(self, req: Req, found: Found) -> Cause | None:
        self._count(found, 1)
        if (cause := cause_of(self._copy, found)) is None:
            return None
        self.rank.report(req, cause, enforced := self.rank.settings.enforces(cause.check), None)
        return cause if enforced else None

    @on_error("count a write check", None)
    def _count(self, found: Found, amount: int) -> None:
        if self.rank.speaks and found in COUNTED:
            metrics.WRITE_CHECKS.add(self._copy.value, COUNTED[found], amount=amount)
