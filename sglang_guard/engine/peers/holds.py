"""Decode's side of held pages: a failed transfer counts as running until prefill can no longer write.

The request stays in SGLang's transfer queue, so it keeps its pages, state slots and metadata row, and SGLang's own
failure branch frees them afterwards. Ranks agree through SGLang's minimum of their poll states. A rank that holds a
request reports HELD, so all learn of the hold in the same step. A hold ends for all ranks when it ends on one, since
prefill fences a room on all of its ranks at once.
"""

from __future__ import annotations

import importlib
import time
from collections.abc import Sequence
from http import HTTPStatus

from sglang_guard import events, metrics
from sglang_guard.engine import compat
from sglang_guard.engine.compat import BOOTSTRAPPING, FAILED, SUCCESS, WAITING, transfer
from sglang_guard.engine.compat.protocols import DecodeRequest, KVManager, Queue, Receiver, Req, Scheduler
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import Part, ReceiverRecord, RequestRecord, record
from sglang_guard.engine.peers.last_in_line import LastInLine
from sglang_guard.engine.peers.prefills import Prefills
from sglang_guard.events import logger
from sglang_guard.policy.holds import OVERDUE_S, WRITE_TIMEOUT_S, Bound, Hold, Outcome, PrefillHolds, end
from sglang_guard.policy.refusal import Cause, Refusal
from sglang_guard.policy.table import BoundedTable

HELD = BOOTSTRAPPING  # the lowest state above FAILED, and one that a request in the transfer queue has left behind
_CLIENT_PATIENCE_S = 0.5  # after this, a held request's client gets its error
_MAX_ENDED = 4096


class DecodeHolds:
    def __init__(self, rank: Rank, prefills: Prefills) -> None:
        self._rank, self._prefills = rank, prefills
        self.last_in_line = LastInLine(rank.scheduler)
        self._agreed: set[int] = set()  # the id() of each receiver that all ranks know to be held
        self._ended: BoundedTable[int, None] = BoundedTable(_MAX_ENDED)  # recent rooms that nobody writes for
        self._timeout = transfer.release_timeout(rank.scheduler)
        self._one_stage = transfer.manager(rank.scheduler).pp_size == 1
        pages = rank.limits.pool // rank.limits.page_size
        self._bound = Bound([pages, *transfer.other_capacities(rank.scheduler)], rank.settings.held_percent)
        self._show()
        metrics.HELD_LIMIT.set(self._bound.limits[0])
        for outcome in Outcome:
            metrics.HOLDS.add(outcome.value, amount=0)

    def polled(self, receiver: Receiver, state: int) -> int:
        """The state to report for a receiver: it keeps a failed transfer's pages, and bounds how many are kept."""
        if state == FAILED:
            return HELD if self._keeps(receiver) else FAILED
        return self._apply_bound(receiver, state) if self._bound.is_reached and WAITING <= state < SUCCESS else state

    def freed(self, receiver: Receiver) -> None:
        incoming = record(receiver, ReceiverRecord)
        if (hold := incoming.hold) is not None and (holds := incoming.holds) is not None:
            if incoming.unconfirmed and incoming.reserved is not None:
                self.last_in_line.add(incoming.reserved)
            incoming.hold = incoming.reserved = None
            holds.remove(hold)
            self._bound.count(hold, -1)
            self._note_ended(receiver)
            self._show()
            self._rank.count(metrics.HOLDS, holds.outcome_of(hold).value)

    @hook(f"{compat.DECODE}:DecodePreallocQueue._active_req_count", called_in=compat.DECODE)
    def active_req_count(self, original: Function, queue: Queue, *args: object, **kwargs: object) -> int:
        """Reserve no decode tokens for a held request, which will never be decoded."""
        # Pipeline stages hear of a hold in different steps, and must still admit the same requests.
        return int(original(queue, *args, **kwargs)) - (len(self._agreed) if self._one_stage else 0)

    @hook(f"{compat.DECODE}:DecodePreallocQueue._update_handshake_waiters", called_in=compat.DECODE)
    def update_handshake_waiters(self, original: Function, queue: Queue, *args: object, **kwargs: object) -> object:
        """While pages are held, poll again the requests that wait for pages, so that failed ones get none."""
        # SGLang would give them the pages that a hold has just freed, and they would be held in their turn.
        for entry in compat.entries(queue) if self._agreed and self._one_stage else ():
            entry.waiting_for_input = False
        return original(queue, *args, **kwargs)

    @hook(f"{compat.LOADS}:SchedulerLoadInquirer.get_loads")
    def get_loads(self, original: Function, *args: object, **kwargs: object) -> object:
        """Report no held request as waiting, or smg would shun this worker. Its pages still count as used."""
        load = original(*args, **kwargs)
        if self._agreed:
            load.num_waiting_reqs = max(0, load.num_waiting_reqs - len(self._agreed))
        return load

    @hook(f"{compat.SCHEDULER}:Scheduler.flush_cache")
    def flush_cache(self, original: Function, scheduler: Scheduler, *args: object, **kwargs: object) -> object:
        """Let a flush or a weight update succeed when only holds keep the worker from being idle."""
        if self._has_only_holds() and scheduler.tree_cache.disable:
            return True  # nothing is cached, and resetting the pool would free the held pages
        self._wait_for_holds()
        return original(scheduler, *args, **kwargs)

    @hook(f"{compat.WEIGHTS}:SchedulerWeightUpdaterManager.release_memory_occupation")
    def release_memory_occupation(self, original: Function, *args: object, **kwargs: object) -> object:
        """Wait for the holds to end before SGLang releases the pool's memory."""
        self._wait_for_holds()
        return original(*args, **kwargs)

    @hook(f"{compat.CONN}:CommonKVManager.is_abort_release_safe", optional=True)
    def is_abort_release_safe(
        self, original: Function, manager: KVManager, bootstrap_room: int, *args: object, **kwargs: object
    ) -> bool:
        """Spare a request whose hold has ended a second wait in SGLang's own deferred release (from 0.5.19)."""
        return bootstrap_room in self._ended or bool(original(manager, bootstrap_room, *args, **kwargs))

    def lets_pages_move(self, holds: PrefillHolds, hold: Hold) -> bool:
        """Unified memory waits for a hold, but for a silent prefill no longer than it would without the guard."""
        hold.outlasts_silence = False
        # The scheduler does nothing else meanwhile, so no /guard/release could end a hold that has no limit.
        if time.monotonic() - hold.since >= max(self._timeout, WRITE_TIMEOUT_S):
            holds.give_up(hold)
        return hold.outcome is not None

    def before_agreement(self, polls: list[int], entries: Sequence[DecodeRequest]) -> None:
        """Correct the poll states before the ranks compare them.

        A request that failed outside its receiver, as in staging, gets a hold too. One without a hold must not read as
        HELD.
        """
        for i, entry in enumerate(entries):
            if polls[i] == FAILED and entry.kv_receiver.poll() != FAILED:
                entry.kv_receiver.abort()
                polls[i] = int(entry.kv_receiver.poll())
            elif polls[i] == HELD and record(entry.kv_receiver, ReceiverRecord).hold is None:
                polls[i] = WAITING

    def after_agreement(self, entry: DecodeRequest, state: int) -> None:
        """Follow the state that the ranks have agreed on, which is FAILED or HELD. All call this in the same step."""
        receiver = entry.kv_receiver
        if state == FAILED:
            if id(receiver) in self._agreed:
                self._agree_on_outcome(receiver)
            self._note_ended(receiver)
        elif id(receiver) not in self._agreed:
            self._agreed.add(id(receiver))
            if receiver.poll() not in (HELD, FAILED):  # it failed on another rank
                receiver.abort()
                receiver.poll()

    def release(self, address: str) -> None:
        if (line := self._prefills.lines.get(address)) is not None:
            logger.warning("sglang-guard: an operator released the pages held for %r", address)
            end(line.holds.open(), Outcome.RELEASED)

    def _agree_on_outcome(self, receiver: Receiver) -> None:
        """Agree on whether a hold ended unconfirmed, since all ranks must then reorder their free pages alike.

        A rank whose own hold has not ended yet has no say.
        """
        incoming = record(receiver, ReceiverRecord)
        unconfirmed = incoming.hold is not None and incoming.hold.outcome not in (None, Outcome.CONFIRMED)
        incoming.unconfirmed = transfer.on_any_rank(self._rank.scheduler, unconfirmed)

    def _note_ended(self, receiver: Receiver) -> None:
        self._agreed.discard(id(receiver))
        self._ended.put(getattr(receiver, "bootstrap_room", 0), None)  # SGLang's fake receiver has no room

    def _keeps(self, receiver: Receiver) -> bool:
        incoming = record(receiver, ReceiverRecord)
        if incoming.reserved is None:  # prefill was never told of any pages
            return False
        if incoming.hold is None or incoming.holds is None:
            line = self._prefills.line(receiver.bootstrap_addr)
            incoming.holds, incoming.hold = line.holds, line.holds.add(receiver.bootstrap_room)
            line.wake()
            self._begin(receiver, incoming.hold, incoming.reserved)
        if incoming.hold.outcome is None:
            self._while_held(receiver, incoming, incoming.holds, incoming.hold)
            incoming.holds.expire(incoming.hold)
        return incoming.hold.outcome is None

    @on_error("count a hold, or find who writes its pages", None)
    def _begin(self, receiver: Receiver, hold: Hold, reserved: Part) -> None:
        hold.occupies = [len(reserved.pages), 1, *transfer.state_sizes(reserved.states)][: len(self._bound.limits)]
        self._bound.count(hold, +1)
        hold.outlasts_silence = not self._bound.is_reached  # so a prefill that has vanished costs less than the bound
        self._show()
        hold.writers = transfer.writers(receiver)

    @on_error("look after a hold", None)
    def _while_held(self, receiver: Receiver, incoming: ReceiverRecord, holds: PrefillHolds, hold: Hold) -> None:
        if not incoming.client_answered and time.monotonic() - hold.since > _CLIENT_PATIENCE_S:
            incoming.client_answered = True
            self._answer_client(receiver)
        if not holds.has_fences and transfer.acknowledged(receiver):
            end([hold], Outcome.CONFIRMED)

    def _answer_client(self, receiver: Receiver) -> None:
        """Send the client its error before the hold ends. SGLang sends a finished request's output only once."""
        if self._rank.speaks and (req := self._request(receiver)) is not None:
            reason = receiver.kv_mgr.failure_records.get(receiver.bootstrap_room, "no reason is known")
            # This is the hooked function, so that a refusal keeps its status.
            abort = importlib.import_module(compat.DECODE).prepare_abort
            abort(req, f"Decode transfer failed: {reason}", HTTPStatus.INTERNAL_SERVER_ERROR)
            self._rank.scheduler.output_streamer.stream_output([req], req.return_logprob)
            logger.warning(
                "sglang-guard: holding the pages of room %d until prefill %r has stopped writing",
                *(receiver.bootstrap_room, receiver.bootstrap_addr),
            )

    @on_error("apply the bound on holds", WAITING)
    def _apply_bound(self, receiver: Receiver, state: int) -> int:
        incoming, line = record(receiver, ReceiverRecord), self._prefills.lines.get(receiver.bootstrap_addr)
        if incoming.reserved is None and not incoming.past_limit and line is not None and line.holds.holds:
            return self._keep_from_pages(receiver, incoming, line.holds)
        return state

    def _keep_from_pages(self, receiver: Receiver, incoming: ReceiverRecord, holds: PrefillHolds) -> int:
        """At the bound, a request waits for its prefill's holds to be confirmed.

        If they are overdue it gets 503, so that the router tries another prefill.
        """
        cause, now = Cause.HELD_LIMIT, time.monotonic()
        enforced = self._rank.settings.enforces(cause.check)
        incoming.at_limit_since = incoming.at_limit_since or now
        # Only the rank that answers the client fails the request, so that the client gets this cause's status.
        if not (
            self._rank.speaks and holds.is_overdue() and (now - incoming.at_limit_since >= OVERDUE_S or not enforced)
        ):
            return BOOTSTRAPPING if enforced else WAITING
        incoming.past_limit = True
        if (req := self._request(receiver)) is not None:
            refusal = Refusal(cause, held_pages=self._bound.occupied[0], limit=self._bound.limits[0])
            self._rank.report(req, refusal, enforced, receiver.bootstrap_addr)
            if enforced:
                record(req, RequestRecord).refusal = refusal
                transfer.fail_room(receiver.kv_mgr, receiver.bootstrap_room, cause.message)
                return FAILED
        return WAITING

    def _has_only_holds(self) -> bool:
        return bool(self._agreed) and transfer.waits_only_for(self._rank.scheduler, len(self._agreed))

    def _wait_for_holds(self) -> None:
        """Block until the holds have ended, since SGLang would fail or crash if it flushed or released the pool now.

        The worker serves nothing meanwhile, and no /guard/release can arrive. So these holds end with the lease, and
        after WRITE_TIMEOUT_S even with --guard-hold-until confirmed. A prefill that says it is writing is still
        awaited.
        """
        deadline = time.monotonic() + WRITE_TIMEOUT_S
        while self._has_only_holds():
            for line in self._prefills.lines.copy().values():
                for hold in line.holds.open():
                    hold.outlasts_silence = False
                    if time.monotonic() > deadline:
                        line.holds.give_up(hold)
            transfer.poll_transfers(self._rank.scheduler)
            time.sleep(0.01)

    def _show(self) -> None:
        if self._rank.speaks:
            events.show(metrics.HELD_PAGES, self._bound.occupied[0], str(transfer.replica(self._rank.scheduler)))

    def _request(self, receiver: Receiver) -> Req | None:
        """The receiver's request. One walk through the queues notes it for every receiver in them."""
        incoming, scheduler = record(receiver, ReceiverRecord), self._rank.scheduler
        for queue in (
            () if incoming.req else (scheduler.disagg_decode_prealloc_queue, scheduler.disagg_decode_transfer_queue)
        ):
            for entry in compat.entries(queue):
                if entry.kv_receiver is not None:
                    record(entry.kv_receiver, ReceiverRecord).req = entry.req
        return incoming.req
