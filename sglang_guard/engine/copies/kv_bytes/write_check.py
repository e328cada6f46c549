"""The write check and scrub of a hand-off: decode marks or zeroes what it reserves, and prefill must leave no mark.

A *mark* is a random word, written into several places of each page, that a whole copy overwrites. Prefill takes no
part, so the check works between any parallel layouts and behind a stock prefill. Marks cannot see whole but wrong
bytes, a hole between two marks, or a write that lands after the check.

Scrub zeroes every byte, so that an answer after any fault comes from zeros and not from an earlier tenant. That answer
is still wrong, and only the write check or the digest refuses it. Scrub has no observe mode.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

import numpy

from sglang_guard import events, metrics
from sglang_guard.engine.compat import handoff, pools, transfer
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import Receiver
from sglang_guard.engine.copies.kv_bytes import buffers
from sglang_guard.engine.copies.kv_bytes.buffers import Buffer, Component
from sglang_guard.engine.copies.kv_bytes.coverage import Coverage, Span, Treatment
from sglang_guard.engine.copies.kv_bytes.looks import Looks
from sglang_guard.engine.copies.kv_bytes.staging import Staging
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import ReceiverRecord, record
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.kv import marks
from sglang_guard.kv.layout import Later
from sglang_guard.kv.pool import Marked, PageNumbers
from sglang_guard.policy.handoff import Judge, Marks

_TIMED_ONE_IN = 32  # for a short prompt, timing costs as much as marking


class WriteCheck:
    """With scrub alone, it zeroes every component and marks none."""

    def __init__(self, rank: Rank, stream: Stream) -> None:
        scheduler, manager = rank.scheduler, transfer.manager(rank.scheduler)
        self._scheduler, self._page_size = scheduler, manager.kv_args.page_size
        self._dcp_size, self._dcp_rank = manager.dcp_size, manager.dcp_rank
        self._hisparse = scheduler.enable_hisparse
        self.scrubs = rank.settings.scrub
        found = buffers.of_rank(scheduler)
        found.found = list(map(self._by_slot, found.found))
        if getattr(manager.kv_args, "host_kv_data_ptrs", None):
            found.gaps.append("hand-offs that are received into host memory")
        coverage = Coverage(rank, found, stream, self._treat)
        if self.scrubs and coverage.gaps:
            raise StartupRefused(f"--guard-scrub cannot be used with {'; '.join(coverage.gaps)}.")
        self._groups = coverage.groups
        self.state = coverage.state("Decode checks that prefill has written all that it reserved.")
        self._looks, self._steps = Looks(stream, self._queue_check), itertools.count()
        self.staging: Staging | None = None
        self._mark: int | None = None  # a fresh one for each step
        if (allocator := handoff.staging_allocator(scheduler)) is not None:
            # The staging buffer is marked before its next request is known, so all requests then get the same mark.
            self._mark = marks.fresh() if rank.settings.write_check else 0
            self.staging = Staging(stream, allocator, self._mark)
        for result in ("written", "unwritten") if rank.settings.write_check else ():
            metrics.WRITE_CHECKS.add("handoff", result, amount=0)

    def _by_slot(self, buffer: Buffer) -> Buffer:
        """Describe a pooled index's tail by slot, since a hand-off copies only some slots of a request's row."""
        if buffer.component.name != "dsa_tail":
            return buffer
        return buffer._replace(item_bytes=buffer.item_bytes // pools.tail_slots(self._scheduler))

    def _treat(self, buffer: Buffer) -> Treatment:
        component = buffer.component
        # Prefill may have no draft model, or send other heads of it. The served model verifies every draft.
        if component.draft:
            return Treatment.ZERO if self._dcp_size == 1 else Treatment.LEAVE
        if component.registered:
            return Treatment.MARK
        is_numbered = self._dcp_size == 1 and (component.kind is Kind.PAGES or component.state is not None)
        return Treatment.ZERO if is_numbered else Treatment.GAP

    def prepare(self, receivers: Sequence[Receiver]) -> None:
        """Queue the marks and zeros for these reservations, on the current stream."""
        began = time.perf_counter()
        for group in self._groups:
            named = {each: span for each in receivers if len((span := self._span(group.component, each))[0])}
            made = group.prepare(list(named.values()), self.scrubs, self._mark) if named else ()
            for receiver, marked in zip(named, made, strict=True):
                if marked is not None:
                    incoming = record(receiver, ReceiverRecord)
                    incoming.marked, incoming.handoff.marks = (*incoming.marked, marked), None
        if self.scrubs:
            events.time_step("scrub", began)
        else:
            self._sample_time(began)

    def zero(self, receiver: Receiver) -> None:
        """Zero the pages of a request that skips the transfer, and so would leave every mark."""
        for group in self._groups:
            group.pool.scrub(self._span(group.component, receiver)[0])

    def check(self, judge: Judge, arrived: Sequence[ReceiverRecord]) -> None:
        """Look for the marks of hand-offs whose transfer has ended. One that stays undecided comes again next step."""
        for incoming, left in self._looks.advance(judge, arrived):
            found = Marks.ERROR if left is None else Marks.LEFT if left else Marks.NONE_LEFT
            judge.marks_checked(incoming.handoff, found)

    def _span(self, component: Component, receiver: Receiver) -> Span:
        """The items of one component that this hand-off must write. Any more would be another request's."""
        incoming = record(receiver, ReceiverRecord)
        assert incoming.reserved is not None
        pages, _, states = incoming.reserved
        if component.state is None:  # HiSparse receives the KV into host memory, and the index on the device
            indices = incoming.device_pages if self._hisparse and not component.on_host else pages
        else:
            indices = states[component.state] if states and component.state < len(states) else None
        items: PageNumbers = numpy.asarray(() if indices is None else indices, dtype="int64").ravel()
        if component.name == "dsa_tail":
            return _live_slots(items), None
        if component.kind is Kind.WINDOW:
            return items[items > 0], None  # 0 stands for tokens that have left the window's pool
        if component.kind is not Kind.PAGES:
            return items, None
        if incoming.cached and len(items) * component.page_tokens > len(pages) * self._page_size * self._dcp_size:
            items = items[incoming.cached // component.page_tokens :]  # it starts at token 0, in a shared prefix
        if self._dcp_size == 1 or component.page_tokens == self._page_size:
            return items, None
        # Decode context parallelism deals the tokens out to the ranks in turn, and copies by token.
        new_tokens = handoff.reserved_tokens(self._scheduler, receiver) - incoming.cached
        tokens = len(range(self._dcp_rank, new_tokens, self._dcp_size))
        return items[: -(-tokens // self._page_size)], tokens

    def _queue_check(self, due: Sequence[ReceiverRecord]) -> Later[list[bool]]:
        """Queue the search for marks. The result says for each hand-off whether one is left."""
        began = time.perf_counter()
        queued = []
        for group in self._groups:
            spans: dict[int, Marked] = {
                i: span for i, incoming in enumerate(due) for span in incoming.marked if span.pool is group.pool
            }
            if spans:
                queued.append((spans, group.pool.queue_check(list(spans.values()))))
        self._sample_time(began)

        def results() -> list[bool]:
            left = {i for spans, read in queued for i, found in zip(spans, read(), strict=True) if found}
            return [i in left for i in range(len(due))]

        return results

    def _sample_time(self, began: float) -> None:
        if next(self._steps) % _TIMED_ONE_IN < 2:  # a marking, and mostly its check
            events.time_step("write_check", began)


def _live_slots(indices: PageNumbers) -> PageNumbers:
    """The slots of a tail that a hand-off writes.

    A tail is a ring. Its indices are the request's row, the start and length of two runs, and the row's size.
    """
    if not len(indices):
        return indices
    row, first, first_length, second, second_length, size = indices.tolist()
    runs = (*range(first, first + first_length), *range(second, second + second_length))
    return numpy.array([row * size + slot for slot in runs], dtype="int64")
