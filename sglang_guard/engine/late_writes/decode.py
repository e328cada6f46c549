"""Decode's side of held pages: a failed transfer counts as running until prefill has stopped writing.

The request stays in SGLang's transfer queue, so it keeps its pages, state slots and metadata row, and
SGLang's own failure branch frees them afterwards. Ranks need no agreement of ours: prefill confirms for all
of its ranks at once, so whichever decode rank hears first may fail the request for all.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from sglang_guard import events, metrics
from sglang_guard.engine import compat
from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat import BOOTSTRAPPING, FAILED, TRANSFERRING, WAITING, transfer
from sglang_guard.engine.compat.protocols import DecodeRequest, KVManager, Queue, Receiver, Req
from sglang_guard.engine.late_writes.client import FenceClient
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.records import ReceiverRecord, RequestRecord, record
from sglang_guard.events import logger
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.holds import Hold, Outcome, PrefillHolds, end
from sglang_guard.policy.table import BoundedTable

_LIMIT_PATIENCE_S = 2.0  # a healthy prefill confirms long before, so a tenant's cancellations refuse nobody
_CLIENT_PATIENCE_S = 0.5
_MAX_ENDED = 4096


class DecodeHolds:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self.prefills: dict[str, FenceClient] = {}  # by address; only those with something held
        self._ended: BoundedTable[int, None] = BoundedTable(_MAX_ENDED)  # recent rooms that nobody writes for
        self._limit = max(1, rank.limits.pool // rank.limits.page_size * rank.settings.held_percent // 100)
        self._timeout = transfer.release_timeout(rank.scheduler)
        self._show()
        metrics.HELD_LIMIT.set(self._limit)
        for outcome in Outcome:
            metrics.HOLDS.add(outcome.value, amount=0)

    @hook("{receiver}.poll")
    def poll(self, original: Function, receiver: Receiver) -> int:
        """Keep a failed transfer's pages, and bound how many are kept."""
        state: int = original(receiver)
        if state == FAILED:
            return TRANSFERRING if self._keeps(receiver) else FAILED
        if state == WAITING and self.prefills and record(receiver, ReceiverRecord).reserved is None:
            return self._apply_bound(receiver)
        return state

    @hook("{receiver}.clear", called_in=compat.DECODE)
    def clear(self, original: Function, receiver: Receiver) -> object:
        """End the hold. Called when SGLang frees the request, whichever rank decided that."""
        known = record(receiver, ReceiverRecord)
        if (hold := known.hold) is not None:
            known.hold = known.reserved = None
            holds = self.prefills[receiver.bootstrap_addr].holds
            holds.remove(hold)
            if not len(holds):
                del self.prefills[receiver.bootstrap_addr]
            self.note_ended(hold.room)
            self._show()
            self._rank.count(metrics.HOLDS, (hold.outcome or Outcome.CONFIRMED).value)
        return original(receiver)

    @hook(f"{compat.CONN}:CommonKVManager.is_abort_release_safe", optional=True)
    def is_abort_release_safe(
        self, original: Function, manager: KVManager, bootstrap_room: int, *args: Any, **kwargs: Any
    ) -> bool:
        """Spare a request whose hold has ended a second wait, in SGLang's own deferred release (from 0.5.19)."""
        return bootstrap_room in self._ended or bool(original(manager, bootstrap_room, *args, **kwargs))

    def note_ended(self, room: int) -> None:
        """Every rank notes this at the same step, so that SGLang's deferred release frees the pages on all at once."""
        self._ended.put(room, None)

    def catch_other_failures(self, polls: list[int], entries: Sequence[DecodeRequest]) -> None:
        """Hold the transfers that something other than their receiver has failed, such as the staging buffer."""
        for i, entry in enumerate(entries):
            if polls[i] == FAILED and entry.kv_receiver.poll() != FAILED:
                entry.kv_receiver.abort()
                polls[i] = int(entry.kv_receiver.poll())

    def release(self, address: str) -> None:
        if address in self.prefills:
            logger.warning("sglang-guard: an operator released the pages held for %r", address)
            end(self.prefills[address].holds.open(), Outcome.RELEASED)

    def _keeps(self, receiver: Receiver) -> bool:
        known = record(receiver, ReceiverRecord)
        if known.reserved is None:  # prefill was never told of any pages
            return False
        address = receiver.bootstrap_addr
        if known.hold is None:
            prefill = self.prefills.setdefault(address, FenceClient(address, PrefillHolds(self._timeout)))
            known.hold = prefill.holds.add(receiver.bootstrap_room, len(known.reserved.pages))
            if not self._begin(receiver, known.hold, prefill):
                prefill.holds.has_fences = False
        if known.hold.outcome is None:
            self._look_after(receiver, known)
            self.prefills[address].holds.expire(known.hold)
        return known.hold.outcome is None

    @on_error("ask about a request's pages; holding them until the time-out", False)
    def _begin(self, receiver: Receiver, hold: Hold, prefill: FenceClient) -> bool:
        self._show()
        hold.writers = transfer.writers(receiver)
        prefill.keep_asking()
        return True

    @on_error("look after a hold", None)
    def _look_after(self, receiver: Receiver, known: ReceiverRecord) -> None:
        assert known.hold is not None
        if not known.client_answered and time.monotonic() - known.hold.since > _CLIENT_PATIENCE_S:
            known.client_answered = True
            self._answer_client(receiver)
        if not self.prefills[receiver.bootstrap_addr].holds.has_fences and transfer.acknowledged(receiver):
            end([known.hold], Outcome.CONFIRMED)

    def _answer_client(self, receiver: Receiver) -> None:
        """The client need not wait for the pages. SGLang sends a finished request's output only once."""
        scheduler = self._rank.scheduler
        req = _request(scheduler.disagg_decode_transfer_queue, receiver)
        if req is not None and self._rank.speaks:
            reason = receiver.kv_mgr.failure_records.get(receiver.bootstrap_room, "no reason is known")
            abort = compat.upstream(compat.PD, "prepare_abort")
            abort(req, f"Decode transfer failed: {reason}", HTTPStatus.INTERNAL_SERVER_ERROR)
            scheduler.output_streamer.stream_output([req], req.return_logprob)
            logger.warning(
                "sglang-guard: holding the pages of room %d until prefill %r has stopped writing",
                *(receiver.bootstrap_room, receiver.bootstrap_addr),
            )

    @on_error("apply the bound on held pages", WAITING)
    def _apply_bound(self, receiver: Receiver) -> int:
        """The state of a request that is ready for pages: it waits, then fails, while its prefill is at the limit."""
        prefill, known = self.prefills.get(receiver.bootstrap_addr), record(receiver, ReceiverRecord)
        if prefill is None or prefill.holds.pages < self._limit or known.past_limit:
            return WAITING
        cause, now = Cause.HELD_LIMIT, time.monotonic()
        enforced = self._rank.settings.enforces(cause.check)
        known.at_limit_since = known.at_limit_since or now
        if enforced and now - known.at_limit_since < _LIMIT_PATIENCE_S:
            return BOOTSTRAPPING
        known.past_limit = True
        if (req := _request(self._rank.scheduler.disagg_decode_prealloc_queue, receiver)) is not None:
            counts = {"held_pages": prefill.holds.pages, "limit": self._limit}
            self._rank.report(req, cause, enforced, receiver.bootstrap_addr, **counts)
            if enforced:
                record(req, RequestRecord).cause = cause
                transfer.fail_room(receiver.kv_mgr, receiver.bootstrap_room, cause.message)
                return FAILED
        return WAITING

    def _show(self) -> None:
        if self._rank.speaks:
            pages = sum(prefill.holds.pages for prefill in self.prefills.values())
            events.show(metrics.HELD_PAGES, pages, str(transfer.replica(self._rank.scheduler)))


def _request(queue: Queue, receiver: Receiver) -> Req | None:
    return next((entry.req for entry in compat.entries(queue) if entry.kv_receiver is receiver), None)
