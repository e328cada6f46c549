"""What restores and loads share: marking or zeroing a destination, and the ranks' verdict on the copy."""

from __future__ import annotations

import time
from collections.abc import Sequence

from sglang_guard import events, metrics
from sglang_guard.engine.compat import local_copies as sglang
from sglang_guard.engine.compat.local_copies import Span
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import Indices, Req
from sglang_guard.engine.copies.kv_bytes.coverage import Group
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.ownership.findings import Findings
from sglang_guard.kv.layout import Later
from sglang_guard.kv.pool import Marked
from sglang_guard.policy.local_copies import COUNTED, Copy, Found, cause_of
from sglang_guard.policy.refusal import Refusal


class LocalCopies:
    """One kind of copy on one rank."""

    def __init__(self, rank: Rank, copy: Copy, groups: Sequence[Group], findings: Findings | None = None) -> None:
        self.rank, self._copy, self._groups, self.findings = rank, copy, groups, findings
        self.checks = any(group.marks for group in groups)  # if not, it only zeroes
        for found in COUNTED if self.checks else ():
            self._count(found, 0)  # or increase() would miss the first of each

    @property
    def has_ledger(self) -> bool:
        """Whether the ownership ledger would withhold the output of a lost copy's reader, and compute it again."""
        return self.findings is not None and self.findings.recomputes and self.rank.settings.enforces("write_check")

    def prepare(self, spans: Sequence[Span]) -> list[Marked]:
        """Mark or zero the destination of a copy that has not started."""
        sglang.follow_forward(self.rank.scheduler)
        marked = []
        for group in self._groups:
            for kind, slots in spans:
                if kind is group.component.kind and len(slots):
                    marked += self.prepare_group(group, slots)
        return marked

    def prepare_group(self, group: Group, slots: Indices) -> list[Marked]:
        began, component = time.perf_counter(), group.component
        page_tokens = component.page_tokens if component.kind in (Kind.PAGES, Kind.WINDOW) else 1
        span = sglang.pages(slots, page_tokens), len(slots) if len(slots) % page_tokens else None
        (marked,) = group.prepare([span], self.rank.settings.scrub)
        if self.rank.settings.scrub:
            events.time_step("scrub", began)
        return [] if marked is None else [marked]

    @on_error("look for marks after a copy", Found.ERROR)
    def inspect(self, marked: Sequence[Marked] | None) -> Found:
        """What this rank finds once the copy has ended. None means that its destination could not be prepared."""
        found = self.queue_inspection(marked)
        for span in marked[-1:] if marked else ():
            span.pool.wait()
        return found()

    def queue_inspection(self, marked: Sequence[Marked] | None) -> Later[Found]:
        if not marked:
            return lambda: Found.ERROR if marked is None else Found.NO_COPY
        began = time.perf_counter()
        results = [span.pool.queue_check([span]) for span in marked]
        events.time_step("write_check", began)
        return lambda: Found.UNWRITTEN if any(read()[0] for read in results) else Found.WRITTEN

    def agree(self, found: Sequence[Found]) -> list[Found]:
        """The worst that any rank has found in each copy. It is also counted in the metrics."""
        agreed = list(map(Found, sglang.largest(self.rank.scheduler, found)))
        for worst in agreed:
            self._count(worst, 1)
        return agreed

    def judge(self, reqs: Sequence[Req], found: Sequence[Found], recomputed: bool = False) -> list[Refusal | None]:
        """Agree with the other ranks, report, and return each request's refusal, if it has one."""
        return [self.refusal(req, worst, recomputed) for req, worst in zip(reqs, self.agree(found), strict=True)]

    def refusal(self, req: Req, found: Found, recomputed: bool = False) -> Refusal | None:
        if (cause := cause_of(self._copy, found)) is None:
            return None
        enforced = self.rank.settings.enforces(cause.check)
        self.rank.report(req, refusal := Refusal(cause), enforced, None, recomputed and enforced)
        return refusal if enforced else None

    @on_error("count a write check", None)
    def _count(self, found: Found, amount: int) -> None:
        if self.rank.speaks and found in COUNTED:
            metrics.WRITE_CHECKS.add(self._copy.value, COUNTED[found], amount=amount)
