"""The write check of a hand-off: decode marks what it reserves, and prefill's writes must leave no mark."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy

from sglang_guard import events, metrics
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.compat.protocols import Indices, Receiver
from sglang_guard.engine.kv_bytes.buffers import Group, Kind, listed
from sglang_guard.engine.kv_bytes.registered import own_slots
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.records import ReceiverRecord, record
from sglang_guard.events import logger
from sglang_guard.kv import marks
from sglang_guard.kv.pool import Marked
from sglang_guard.policy import receipt
from sglang_guard.policy.handoff import Judge, Marks
from sglang_guard.policy.protections import by_mode, unavailable

_STATE_TYPES = {Kind.WINDOW: "swa", Kind.MAMBA: "mamba"}


class WriteCheck:
    def __init__(self, rank: Rank) -> None:
        manager = transfer.manager(rank.scheduler)
        self._groups: list[tuple[Group, int | None]] = []  # each with the state whose indices it takes, if any
        self._tp_size = manager.attn_tp_size
        self._device, self._stream = rank.scheduler.device_module, handoff.own_stream(rank.scheduler)
        # The staging buffer is marked before its next request is known, so all requests then get the same mark.
        self.fixed_mark = None if handoff.staging_allocator(rank.scheduler) is None else marks.fresh()
        if reason := transfer.why_not_in_place(rank.scheduler):
            missed = [reason]
        elif handoff.moves_pages(rank.scheduler):
            missed = [handoff.MOVING_PAGES]
        else:
            missed = [*listed(rank).unlisted, *self._choose(rank)]
            self._replicated = handoff.is_replicated(rank.scheduler)
        self.state = by_mode(rank.settings, "write", "Decode checks that prefill has written all that it reserved.")
        if missed:
            self.state = unavailable(f"The write check cannot cover {'; '.join(missed)}.")
            logger.warning("sglang-guard: %s", self.state.reason)
        for result in ("written", "unwritten"):
            metrics.WRITE_CHECKS.add("handoff", result, amount=0)

    def _choose(self, rank: Rank) -> list[str]:
        """Find which indices of a hand-off number each group, and name the groups that have none."""
        args, missed = transfer.manager(rank.scheduler).kv_args, []
        states = [kind.value for kind in args.state_types]
        for group in listed(rank).groups:
            if group.draft:
                # A draft's window or ring is not numbered by the hand-off's pages, and it cannot change an answer.
                if group.kind is Kind.PAGES and group.pool.buffers[0].address in args.kv_data_ptrs:
                    self._groups.append((group, None))
            elif group.kind is Kind.PAGES:
                self._groups.append((group, None))
            elif states.count(_STATE_TYPES[group.kind]) == 1:
                self._groups.append((group, states.index(_STATE_TYPES[group.kind])))
            else:
                missed.append(f"{group.kind.value}, for which a hand-off names no slots")
        return missed

    @on_error("mark a request's pages", False)
    def mark(self, receivers: Sequence[Receiver]) -> bool:
        """Every back end writes whole pages. The marks are in place on return, since a peer follows no stream."""
        began = time.perf_counter()
        batches = [(group, self._spans(receivers, group, state)) for group, state in self._groups]
        batches = [(group, spans) for group, spans in batches if spans]
        with self._device.stream(self._stream):
            for group, spans in batches:
                made = group.pool.mark(
                    [(slots, None) for _, slots in spans], wait=group is batches[-1][0], mark=self.fixed_mark
                )
                for (known, _), marked in zip(spans, made, strict=True):
                    known.marked = (*known.marked, (group, marked))
                    known.handoff.marks = None
        if batches:
            events.time_step("write", began)
        return True

    def _spans(
        self, receivers: Sequence[Receiver], group: Group, state: int | None
    ) -> list[tuple[ReceiverRecord, Indices]]:
        spans = []
        for receiver in receivers:
            known = record(receiver, ReceiverRecord)
            # Between unequal tensor-parallel sizes, releases differ in which heads of a draft model they send.
            sent = not group.draft or self._replicated or handoff.prefill_tp_size(receiver) == self._tp_size
            if sent and (part := known.reserved) is not None:
                slots = part.pages if state is None else own_slots(part, state, group.kind is Kind.WINDOW)
                if len(slots):
                    spans.append((known, numpy.asarray(slots)))
        return spans

    def check(self, judge: Judge, arrived: Sequence[ReceiverRecord]) -> None:
        """All the hand-offs that finish in one step are checked together."""
        if arrived:
            for known, found in zip(arrived, self._look(arrived) or [Marks.ERROR] * len(arrived), strict=True):
                judge.marks_checked(known.handoff, found)

    @on_error("look for marks", None)
    def _look(self, arrived: Sequence[ReceiverRecord]) -> list[Marks]:
        began, found = time.perf_counter(), [Marks.NONE_LEFT] * len(arrived)
        batches: dict[Group, dict[int, Marked]] = {}
        for i, known in enumerate(arrived):
            sent = known.handoff.receipt
            for group, span in known.marked:
                # Decode may be alone in having a draft model. Only a receipt can say that prefill has one too.
                if not group.draft or (sent is not None and sent.flags & receipt.DRAFT_KV):
                    batches.setdefault(group, {})[i] = span
        with self._device.stream(self._stream):
            for group, spans in batches.items():
                for i, left in zip(spans, group.pool.marks_left(list(spans.values())), strict=True):
                    if left:
                        found[i] = Marks.LEFT
        events.time_step("write", began)
        return found
