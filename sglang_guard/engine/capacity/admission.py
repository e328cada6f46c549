"""Admission in the scheduler: a request that is rejected, unpaired, too long or flawed is never computed.

Every rank sees the same requests in the same order, so each decides alone and all agree.
"""

from __future__ import annotations

import functools
from http import HTTPStatus
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.capacity import windows
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.messages import LOGPROBS, XGRAMMAR, Message
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.compat.windows import pool_size
from sglang_guard.engine.hooks import commands, run, tracing
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.objection import Objection
from sglang_guard.engine.upstream_fixes import dead_ends, fields
from sglang_guard.events import Trace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.fields import Bounds
from sglang_guard.policy.notice import is_length_error, is_room
from sglang_guard.policy.refusal import Cause

_FAILED = Objection(Cause.ADMISSION_ERROR)
_SEEN_ONLY_HERE = (Cause.ENGINE_REJECTED, Cause.ADMISSION_ERROR, Cause.EMPTY_PROMPT, Cause.DEAD_END)


class SchedulerAdmission:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._may_be_alone = rank.role is Role.PREFILL and compat.prefill_answers_alone()
        self._sees_first = run.current().front_end == "rust"  # no Python code has checked the request before
        self._window_pool = pool_size(rank.scheduler)
        self._flaw: Objection | None = None  # of the message that SGLang is taking in
        self._rider: tuple[Trace, int] | None = None  # likewise

    @property
    def _enforced(self) -> bool:
        return self._rank.settings.enforces("admission")

    @functools.cached_property
    def _bounds(self) -> Bounds:
        return messages.bounds(self._rank.scheduler, self._rank.role)

    @hook(f"{compat.SCHEDULER}:Scheduler.handle_generate_request")
    @hook(f"{compat.SCHEDULER}:Scheduler.handle_embedding_request")
    def handle_request(self, original: Function, scheduler: Scheduler, recv_req: Message, **kwargs: Any) -> object:
        """Refuse a request with a value that would end the scheduler, before SGLang reads it."""
        self._rider = tracing.detach(recv_req)
        self._flaw = self._find_flaw(recv_req)
        try:
            refused = self._flaw is not None and self._enforced
            return original(scheduler, messages.stand_in(recv_req) if refused else recv_req, **kwargs)
        finally:
            self._flaw, self._rider = None, None

    @hook(f"{compat.SCHEDULER}:Scheduler._add_request_to_queue", called_in=compat.SCHEDULER)
    def add_request_to_queue(
        self, original: Function, scheduler: Scheduler, req: Req, is_retracted: bool = False, **kwargs: Any
    ) -> None:
        """Keep rejected, unpaired and over-long requests, and outsiders that skip the transfer, out of the queues."""
        self._note(req)
        # A retracted request holds resources, which only its queue knows how to release.
        refused = not (is_retracted or req.is_retracted) and self._turns_away(req)
        if refused and self._rank.role is not Role.ORDINARY and not compat.queues_refuse_rejected():
            compat.retire(scheduler, req)
        else:
            original(scheduler, req, is_retracted, **kwargs)

    @hook(f"{compat.SCHEDULER}:Scheduler.init_req_max_new_tokens", called_in=compat.SCHEDULER)
    def init_req(self, original: Function, scheduler: Scheduler, req: Req, *args: Any, **kwargs: Any) -> object:
        """Give a new request its trace, before it may have to wait for its grammar."""
        self._note(req)
        return original(scheduler, req, *args, **kwargs)

    @hook(f"{LOGPROBS}:get_token_ids_logprobs", called_in=LOGPROBS)
    def get_token_ids_logprobs(self, original: Function, *args: Any, **kwargs: Any) -> object:
        """Let a request with token_ids_logprob share a batch. Before 1.0.1 that ends the scheduler."""
        values, ids = original(*args, **kwargs)
        tensor = next((row for row in values if not isinstance(row, list)), None)
        return values if tensor is None else [row if len(row) else tensor[:0] for row in values], ids

    @hook(f"{XGRAMMAR}:XGrammarGrammar.fill_vocab_mask", optional=True)
    def fill_vocab_mask(self, original: Function, matcher: object, vocab_mask: Any, idx: int) -> None:
        """Keep the sampler alive at a step where a request's constraints allow no token."""
        original(matcher, vocab_mask, idx)
        if (watch := dead_ends.record_of(matcher)) is not None and self._may_be_stuck(watch, vocab_mask, idx):
            # The sampler may then draw any token. The grammar rejects a wrong one, on every rank.
            vocab_mask.numpy()[idx] = -1

    @hook(f"{XGRAMMAR}:XGrammarGrammar.accept_token", optional=True)
    def accept_token(self, original: Function, matcher: object, token: int) -> None:
        """End that request with 400. A token that breaks a grammar for another reason stays SGLang's 500."""
        try:
            original(matcher, token)
        except ValueError:
            if not self._end_if_stuck(matcher):
                raise

    def _note(self, req: Req) -> None:
        """Called while SGLang takes the request in, which every rank and stage does at the same place in the stream."""
        if self._rider is not None:
            known = record(req, RequestRecord)
            (known.trace, known.media), known.settings = self._rider, self._rank.revised

    def _turns_away(self, req: Req) -> bool:
        """Each check has its own mode, so one that only observes must not hide a later one."""
        cause = None if self._flaw else self._objection(req)
        objection = Objection(cause) if cause else self._flaw or self._objection_of_window(req)
        if objection is not None and self._refuse(req, objection.cause, objection.message):
            return True
        return self._skips_without_leave(req) and self._refuse(req, Cause.SKIP_TRANSFER)

    @on_error("tell whether a request skips the transfer", True)
    def _skips_without_leave(self, req: Req) -> bool:
        rank = self._rank
        allowed = req.routing_key == commands.mark() or rank.settings.allow_fake_transfer
        return rank.transfers and compat.skips_transfer(req) and not allowed

    @on_error("check a request against the sliding window's pool", _FAILED)
    def _objection_of_window(self, req: Req) -> Objection | None:
        return windows.objection(self._rank, self._window_pool, req) if self._window_pool else None

    @on_error("look for a dead end", True)
    def _may_be_stuck(self, watch: dead_ends.GrammarRecord, vocab_mask: object, row: int) -> bool:
        return watch.allows_nothing(vocab_mask, row)

    @on_error("look for a dead end", False)
    def _end_if_stuck(self, matcher: object) -> bool:
        watch = dead_ends.record_of(matcher)
        if watch is None or not watch.was_stuck(matcher):
            return False
        if compat.abort_of(watch.req) is None:
            self._rank.report(watch.req, Cause.DEAD_END, True, watch.req.bootstrap_host)
            messages.abort_running(watch.req, Cause.DEAD_END.message, HTTPStatus(Cause.DEAD_END.status))
        return True

    @on_error("check a request's fields", _FAILED)
    def _find_flaw(self, message: Message) -> Objection | None:
        flaw = fields.flaw(message, self._bounds, convert=self._enforced)
        if flaw is not None and self._enforced:
            messages.release_media(message)
        return None if flaw is None else Objection(Cause.INVALID_REQUEST, flaw)

    @on_error("check a request's admission", Cause.ADMISSION_ERROR)
    def _objection(self, req: Req) -> Cause | None:
        rank = self._rank
        if (abort := compat.abort_of(req)) is not None:
            return Cause.TOO_LONG if is_length_error(abort.message or "") else Cause.ENGINE_REJECTED
        if cause := record(req, RequestRecord).cause:
            return cause
        if len(req.origin_input_ids) > rank.limits.queue_limit:  # a session's prompt grows after the front end's check
            return Cause.TOO_LONG
        if not req.origin_input_ids:  # known only now, since a session's turn may add nothing
            return Cause.EMPTY_PROMPT
        if dead_ends.is_constrained(req):
            # Speculative decoding tries a grammar on tokens that may never be written.
            keep_watching = self._enforced and messages.decodes_one_by_one(rank.scheduler)
            if dead_ends.cannot_begin(req, self._bounds.vocabulary, keep_watching):
                return Cause.DEAD_END
        if not rank.transfers or compat.skips_transfer(req) or (req.bootstrap_host is None and self._may_be_alone):
            return None
        if not is_room(req.bootstrap_room) or (rank.role is Role.DECODE and not req.bootstrap_host):
            return Cause.UNPAIRED if req.session is None else Cause.UNPAIRED_SESSION
        return None

    def _refuse(self, req: Req, cause: Cause, flaw: str = "") -> bool:
        """Report the request, and abort it unless the check only observes."""
        enforced, length = self._rank.settings.enforces(cause.check), len(req.origin_input_ids)
        aborted = compat.abort_of(req) is not None  # by SGLang, which has then dropped the prompt
        # The front end has counted the other leg's refusal and, in observe mode, whatever it saw and let through.
        if cause is not Cause.PEER_REFUSED and (
            enforced or flaw or self._sees_first or req.session is not None or cause in _SEEN_ONLY_HERE
        ):
            self._rank.report(
                req, cause, enforced, req.bootstrap_host, **({} if aborted or flaw else {"prompt": length})
            )
        if enforced and not aborted:
            message = flaw or cause.message or compat.length_error(length, self._rank.limits.queue_limit)
            req.set_finish_with_abort(message)
            assert req.to_finish is not None
            req.to_finish.status_code = HTTPStatus(cause.status)
        return enforced
