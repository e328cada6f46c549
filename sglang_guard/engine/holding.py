"""Decode's side of "no late writes": a failed transfer counts as running until prefill has stopped writing.

The request stays in SGLang's transfer queue, so it keeps its pages, state slots and metadata row, and
SGLang's own failure branch frees them afterwards. Ranks need no agreement of ours: prefill confirms for all
of its ranks at once, so whichever decode rank hears first may fail the request for all.
"""

from __future__ import annotations

import time
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

from sglang_guard import events, metrics
from sglang_guard.engine import compat, run
from sglang_guard.engine.compat import BOOTSTRAPPING, FAILED, TRANSFERRING, WAITING, transfer
from sglang_guard.engine.holds import OUTCOMES, Hold, Holds
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.events import logger

AT_LIMIT = "Too many KV pages are held for this request's prefill worker."
RELEASE = "sglang-guard-release:"  # with this launch's secret and an address, the id in an AbortReq
_LIMIT_PATIENCE_S = 2.0  # a healthy prefill confirms long before, so a tenant's cancellations refuse nobody
_CLIENT_PATIENCE_S = 0.5
_MAX_STOPPED = 4096


class Keeper:
    """What one decode rank holds."""

    def __init__(self, scheduler: Any) -> None:
        settings, limits = run.current().settings, compat.limits(scheduler)
        self.prefills: dict[str, Holds] = {}  # only those with something held
        self.stopped: OrderedDict[int, None] = OrderedDict()  # recent rooms that nobody writes for
        self._scheduler = scheduler
        self._limit = max(1, limits.pool // limits.page_size * settings.held_percent // 100)
        self._enforced = settings.enforces("admission")
        self._speaks = compat.speaks_for_ranks(scheduler)
        self._rank = str(transfer.replica(scheduler))
        self._timeout = transfer.release_timeout(scheduler)
        self._show()
        metrics.HELD_LIMIT.set(self._limit)
        for outcome in OUTCOMES:
            metrics.HOLDS.add(outcome, amount=0)

    def keeps(self, receiver: Any) -> bool:
        """Whether the pages of this failed transfer must stay out of use."""
        try:
            return self._keeps(receiver)
        except Exception:  # it would kill the scheduler, so hold for as long as SGLang's own release would
            if not hasattr(receiver, "_guard_blind_until"):
                logger.exception("sglang-guard: cannot ask about a request's pages; holding them until the time-out")
                receiver._guard_blind_until = time.monotonic() + self._timeout
            if time.monotonic() < receiver._guard_blind_until:
                return True
            if hold := getattr(receiver, "_guard_hold", None):
                hold.outcome = hold.outcome or "timed_out"
            return False

    def _keeps(self, receiver: Any) -> bool:
        pages = getattr(receiver, "_guard_pages", None)
        if pages is None:  # prefill was never told of any
            return False
        address, room = receiver.bootstrap_addr, receiver.bootstrap_room
        hold: Hold | None = getattr(receiver, "_guard_hold", None)
        if hold is None:
            hold = receiver._guard_hold = Hold(room, pages, transfer.writers(receiver))
            if address not in self.prefills:
                self.prefills[address] = Holds(address, self.prefills.pop)
            self.prefills[address].add(hold)
            self._show()
        if not hold.outcome:
            self.prefills[address].keep_asking()
            age = time.monotonic() - hold.since
            if age > _CLIENT_PATIENCE_S and not hasattr(receiver, "_guard_answered"):
                receiver._guard_answered = True
                self._answer_client(receiver)
            if not self.prefills[address].unguarded:
                return True
            if transfer.acknowledged(receiver):
                hold.outcome = "confirmed"
            elif age >= self._timeout:
                hold.outcome = "timed_out"
            else:
                return True
        return False

    def note_stopped(self, room: int) -> None:
        """Every rank notes this at the same step, so that SGLang's deferred release frees the pages on all at once."""
        self.stopped[room] = None
        if len(self.stopped) > _MAX_STOPPED:
            self.stopped.popitem(last=False)

    def forget(self, receiver: Any) -> None:
        """SGLang is done with the request, on this rank's word or another's."""
        hold = receiver._guard_hold
        receiver._guard_hold = receiver._guard_pages = None
        self.prefills[receiver.bootstrap_addr].remove(hold)
        self.note_stopped(hold.room)
        self._show()
        if self._speaks:
            events.count(metrics.HOLDS, hold.outcome or "confirmed")

    def gate(self, receiver: Any) -> int:
        """The state of a request that is ready for pages: it waits, then fails, while its prefill is at the limit."""
        holds = self.prefills.get(receiver.bootstrap_addr)
        if holds is None or holds.pages < self._limit or hasattr(receiver, "_guard_let_in"):
            return WAITING
        now = time.monotonic()
        if self._enforced and now - vars(receiver).setdefault("_guard_gated", now) < _LIMIT_PATIENCE_S:
            return BOOTSTRAPPING
        receiver._guard_let_in = True
        if self._speaks:
            req = self._request(self._scheduler.disagg_decode_prealloc_queue, receiver)
            counts = {"held_pages": holds.pages, "limit": self._limit}
            rid, room = getattr(req, "rid", None), receiver.bootstrap_room
            events.report(events.Refusal("held_limit", self._enforced, rid, room, holds.address, counts))
        if not self._enforced:
            return WAITING
        transfer.fail_room(receiver.kv_mgr, receiver.bootstrap_room, AT_LIMIT)  # the ticket makes it a 503
        return FAILED

    def release(self, address: str) -> None:
        if address in self.prefills:
            logger.warning("sglang-guard: an operator released the pages held for %r", address)
            self.prefills[address].end_all("released")

    @staticmethod
    def _request(queue: Any, receiver: Any) -> Any:
        return next((entry.req for entry in compat.entries(queue.queue) if entry.kv_receiver is receiver), None)

    def _answer_client(self, receiver: Any) -> None:
        """The client need not wait for the pages. SGLang sends a finished request's output only once."""
        req = self._request(self._scheduler.disagg_decode_transfer_queue, receiver)
        if req is not None and self._speaks:
            reason = receiver.kv_mgr.failure_records.get(receiver.bootstrap_room, "no reason is known")
            abort = compat.upstream(compat.PD, "prepare_abort")
            abort(req, f"Decode transfer failed: {reason}", HTTPStatus.INTERNAL_SERVER_ERROR)
            self._scheduler.output_streamer.stream_output([req], req.return_logprob)
            logger.warning(
                "sglang-guard: holding the pages of room %d until prefill %r has stopped writing",
                *(receiver.bootstrap_room, receiver.bootstrap_addr),
            )

    def _show(self) -> None:
        if self._speaks:
            events.show(metrics.HELD_PAGES, sum(holds.pages for holds in self.prefills.values()), self._rank)


keeper: Keeper | None = None


def _hold(original: Function) -> Function:
    def poll(self: Any) -> Any:
        state = original(self)
        if state == FAILED:
            return TRANSFERRING if keeper and keeper.keeps(self) else state
        if keeper and keeper.prefills and state == WAITING and getattr(self, "_guard_pages", None) is None:
            try:
                return keeper.gate(self)
            except Exception:  # it would kill the scheduler
                logger.exception("sglang-guard: cannot apply the bound on held pages")
        return state

    return poll


def intercept(polls: list[int], entries: Any) -> None:
    """Hold the transfers that something other than their receiver has failed, such as the staging buffer."""
    for i, entry in enumerate(entries):
        if keeper and polls[i] == FAILED and entry.kv_receiver.poll() != FAILED:
            entry.kv_receiver.abort()
            polls[i] = int(entry.kv_receiver.poll())


def _let_go(original: Function) -> Function:
    def clear(self: Any) -> Any:
        if keeper and getattr(self, "_guard_hold", None):
            keeper.forget(self)
        return original(self)

    return clear


def _skip_second_wait(original: Function) -> Function:
    def is_abort_release_safe(self: Any, bootstrap_room: int, *args: Any, **kwargs: Any) -> Any:
        return (keeper and bootstrap_room in keeper.stopped) or original(self, bootstrap_room, *args, **kwargs)

    return is_abort_release_safe


def patches(receiver: type) -> list[Patch]:
    name = f"{receiver.__module__}:{receiver.__name__}"
    return [
        Patch(f"{name}.poll", _hold, "Keep a failed transfer's pages; bound how many are kept", ("self",)),
        Patch(f"{name}.clear", _let_go, "End the hold", ("self",), called_in=compat.DECODE),
    ]


DEFERRED_RELEASE = Patch(
    f"{compat.CONN}:CommonKVManager.is_abort_release_safe",
    _skip_second_wait,
    "Let prefill's confirmation stand in for a lost acknowledgement (from 0.5.19)",
    ("self", "bootstrap_room"),
)
