"""What becomes of a request that has failed the ledger's check: it is *struck*, and nothing more of it gets out.

A struck request runs on until the step that would give it a token, and that token is dropped. If what the request
has sent so far stands, it is retracted and computed again, apart from every cache. Otherwise it is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from sglang_guard import events, metrics
from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages, slots
from sglang_guard.engine.compat.local_copies import Span, largest
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.ownership.repair import Repair
from sglang_guard.engine.ownership.steps import Steps
from sglang_guard.engine.tenants import retention
from sglang_guard.kv.ledger_reference import ERASED
from sglang_guard.policy import namespace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause, Refusal

_PREFILL = f"{compat.PREFILL}:SchedulerDisaggregationPrefillMixin"
_ATTEMPTS = 2  # to compute one request again


class Findings:
    def __init__(self, rank: Rank, steps: Steps, repair: Repair, give_up: Callable[[], None]) -> None:
        """`give_up` is called if the worker's first request fails."""
        self._rank, self._steps, self._repair, self._give_up = rank, steps, repair, give_up
        self.before_result: Callable[[], None] | None = None
        self._struck: dict[Req, bool] = {}  # whether each is to be computed again; in the same order on every rank
        self._retracted: list[Req] = []  # until their last step has ended
        self._first: int | None = None  # the id() of the worker's first request, or 0 once another has run
        steps.drilled = self._mark_as_drill

    @property
    def recomputes(self) -> bool:
        return self._steps.is_on and self._rank.settings.enforces("ownership") and not self._repair.is_past_bound

    @hook(f"{compat.SCHEDULER}:Scheduler.process_batch_result", called_in=compat.SCHEDULER)
    def process_batch_result(self, original: Function, scheduler: Scheduler, batch: Any, result: object) -> object:
        """Read the ledger's findings for a step before SGLang reads its tokens."""
        if self.before_result is not None:
            self.before_result()
        if self._steps.is_on and batch.reqs:
            self._read(batch)
        if not self._struck:
            return original(scheduler, batch, result)
        for req in batch.reqs:
            if req in self._struck and not (req.finished() or req.is_retracted or slots.is_between_chunks(batch, req)):
                self._drop_token(req)
        with slots.skipping_retracted(scheduler):
            return original(scheduler, batch, result)

    @hook(f"{slots.STREAMER}:SchedulerOutputStreamer.stream_output")
    def stream_output(self, original: Function, streamer: object, reqs: list[Any], *args: object, **kw: object) -> None:
        """Send only the refusal for a request that has failed the ledger's check. SGLang would add its last token."""
        if self._struck:
            for req in reqs:
                if req in self._struck and req.finished() and not req.finished_output:
                    req.finished_output = True
                    slots.send_abort(self._rank.scheduler, req, self._refusal(req).as_finish())
            reqs = [req for req in reqs if req not in self._struck]
        original(streamer, reqs, *args, **kw)

    @hook(f"{_PREFILL}.send_kv", f"{_PREFILL}.send_kv_chunk", optional=True)
    def send_kv(self, original: Function, scheduler: Scheduler, req: Req, *args: object, **kwargs: object) -> None:
        """Send decode no more KV, and so no receipt, for a request that has failed the ledger's check."""
        if req not in self._struck:
            original(scheduler, req, *args, **kwargs)

    @hook(f"{compat.SCHEDULER}:Scheduler.process_input_requests", called_in=compat.SCHEDULER)
    def between_steps(self, original: Function, scheduler: Scheduler, recv_reqs: list[object]) -> object:
        """Queue again the requests that have failed the ledger's check, and repair the cache and the free lists."""
        if self._struck:
            self._queue_again()
        if self._repair.is_under_way:
            self._repair.go_on(is_awaited=any(slots.row_of(req) is not None for req in self._struck))
        return original(scheduler, recv_reqs)

    def lose(self, spans: Iterable[Span], cause: Cause) -> None:
        """A copy into these slots was lost. Strike its readers in the steps in flight; later ones fail by the tags."""
        ledger = self._steps.ledger
        places = torch.cat([each.slots + ledger.sizes.slots * (each.kind is Kind.WINDOW) for each in spans])
        spoiled = [places]
        for req in dict.fromkeys(req for step in self._steps.in_flight.values() for req in step.reqs):
            if (row := slots.row_of(req)) is not None:
                own = ledger.places(row, 0, slots.committed(req))
                hits = torch.isin(own, places).any(0).nonzero()
                spoiled += [own[:, int(hits[0]) :].flatten()] if len(hits) else []
                if largest(self._rank.scheduler, [len(hits)])[0]:
                    self._strike([req], cause)
        self._steps.queued.append(lambda: ledger.fill(torch.cat(spoiled), ERASED))
        self._repair.begin()

    def _read(self, batch: Any) -> None:
        if (checked := self._steps.in_flight.pop(batch.forward_iter, None)) is None:
            if not (batch.forward_mode.is_prebuilt() or batch.forward_mode.is_idle()):  # nothing has checked this step
                self._found(batch, batch.reqs)
            return
        if checked.event is not None:
            checked.event.synchronize()  # earlier in the stream than what SGLang waits for next
        if self._first != 0:
            only = id(checked.reqs[0]) if len(checked.reqs) == 1 else 0
            self._first = only if self._first in (None, only) else 0
        if self._rank.speaks:
            events.count(metrics.OWNERSHIP_STEPS)
        if any(failed := checked.failed.tolist()):
            self._found(batch, [req for req, has_failed in zip(checked.reqs, failed, strict=False) if has_failed])

    def _found(self, batch: Any, reqs: list[Req]) -> None:
        if self._first != 0 and not any(record(req, RequestRecord).is_drill for req in reqs):
            # No other request has used the pool, so nothing can leak. It is the guard that has misjudged the layout.
            return self._give_up()
        for req in reqs:
            req_record = record(req, RequestRecord)
            if req.is_retracted and self._rank.role is Role.DECODE:  # its backup was taken meanwhile
                req_record.lost = req_record.lost or (None if req in self._struck else Cause.OWNERSHIP)
            # Beams swap their rows at each step, and only the device knows which tokens each has.
            elif not (req.is_retracted or (getattr(req, "beam_group", None) and batch.forward_mode.is_decode())):
                self._strike([req], req_record.lost or Cause.OWNERSHIP)

    def _strike(self, reqs: Iterable[Req], cause: Cause) -> None:
        for req in reqs:
            req_record = record(req, RequestRecord)
            if req in self._struck or req.finished() or req_record.is_observed:
                continue
            if not self._rank.settings.enforces("ownership"):
                req_record.is_observed = True
                self._rank.report(req, Refusal(cause), False, None)
                continue
            # A lost restore touches no other request, and recurs only as often as SGLang retracts this one.
            if cause is not Cause.UNWRITTEN_RESTORE:
                req_record.attempts += 1
                if not req_record.is_drill:
                    self._repair.begin()
            is_resumable = req_record.attempts <= _ATTEMPTS and slots.can_compute_again(self._rank.scheduler, req)
            self._struck[req] = again = self.recomputes and is_resumable
            req_record.lost = cause
            retention.keep_out(req)
            self._rank.report(req, Refusal(cause), True, None, recomputed=again)
            if not again:
                req_record.refusal = Refusal(cause)
                if self._rank.role is Role.PREFILL:
                    req.disagg_kv_sender.abort()

    def _drop_token(self, req: Req) -> None:
        if self._rank.role is Role.PREFILL:  # there a token leaves only with the KV, which send_kv() withholds
            return
        if self._struck[req] and req.to_finish is None:
            slots.retract(self._rank.scheduler, req)
            self._retracted.append(req)
        else:
            messages.finish_with(req, self._refusal(req))

    def _refusal(self, req: Req) -> Refusal:
        req_record = record(req, RequestRecord)
        return req_record.refusal or Refusal(req_record.lost or Cause.OWNERSHIP)

    @on_error("queue a struck request again", None)
    def _queue_again(self) -> None:
        scheduler, running = self._rank.scheduler, {req for step in self._steps.in_flight.values() for req in step.reqs}
        slots.take_out_of_batches(scheduler, self._retracted)
        for req, again in list(self._struck.items()):
            is_computed = self._rank.role is Role.PREFILL and again and len(req.output_ids) and not compat.abort_of(req)
            if req in running or not (is_computed or slots.row_of(req) is None):
                continue
            del self._struck[req]
            record(req, RequestRecord).lost = None
            if is_computed:
                slots.prefill_again(scheduler, req)
            req.extra_key = (req.extra_key or "") + namespace.private()
            if req in self._retracted:
                self._retracted.remove(req)
                slots.queue_again(scheduler, req)

    def _mark_as_drill(self, req: Req) -> None:
        record(req, RequestRecord).is_drill = True
        retention.keep_out(req)
