"""Admission in the scheduler: a request that is rejected, unpaired, too long or flawed is never computed.

Up to 0.5.19, SGLang hands off a one-token placeholder for a request that it has rejected, and reports success.
Every rank sees the same requests in the same order, so each decides alone and all agree.
"""

from __future__ import annotations

import functools
from http import HTTPStatus

from sglang_guard.engine import compat
from sglang_guard.engine.capacity import windows
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.messages import Message
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.compat.windows import pool_size
from sglang_guard.engine.hooks import calls, commands, run
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.peers.endings import Endings
from sglang_guard.engine.upstream_fixes import dead_ends, fields
from sglang_guard.events import Trace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.exchange import is_room
from sglang_guard.policy.fields import Bounds
from sglang_guard.policy.refusal import Cause, Refusal

_FAILED = Refusal(Cause.ADMISSION_ERROR)
_SEEN_BY_THE_FRONT_END = (Cause.TOO_LONG, Cause.UNPAIRED, Cause.UNPAIRED_SESSION, Cause.SKIP_TRANSFER)


class Admission:
    def __init__(self, rank: Rank, endings: Endings) -> None:
        self._rank, self._endings = rank, endings
        self._may_be_alone = rank.role is Role.PREFILL and compat.prefill_answers_alone()
        self._window_pool = pool_size(rank.scheduler)
        # These three describe the message that SGLang is taking in.
        self._flaw: Refusal | None = None
        self._trace_and_media: tuple[Trace, int] | None = None
        self._length = 0  # of its prompt, which SGLang drops when it rejects a request

    @property
    def _enforced(self) -> bool:
        return self._rank.settings.enforces("admission")

    @functools.cached_property
    def _bounds(self) -> Bounds:
        return messages.bounds(self._rank.scheduler, self._rank.role)

    @hook(f"{compat.SCHEDULER}:Scheduler.handle_generate_request")
    @hook(f"{compat.SCHEDULER}:Scheduler.handle_embedding_request")
    def handle_request(self, original: Function, scheduler: Scheduler, recv_req: Message, **kwargs: object) -> object:
        """Refuse a request with a value that would end the scheduler, before SGLang reads it."""
        self._trace_and_media, self._length = calls.detach_trace(recv_req), len(recv_req.input_ids or ())
        self._flaw = self._find_flaw(recv_req)
        try:
            refused = self._flaw is not None and self._enforced
            return original(scheduler, messages.stand_in(recv_req) if refused else recv_req, **kwargs)
        finally:
            self._flaw, self._trace_and_media, self._length = None, None, 0

    @hook(f"{compat.SCHEDULER}:Scheduler.init_req_max_new_tokens", called_in=compat.SCHEDULER)
    def init_req(self, original: Function, scheduler: Scheduler, req: Req, *args: object, **kwargs: object) -> object:
        """Give a new request its trace, before it may have to wait for its grammar."""
        self._note(req)
        return original(scheduler, req, *args, **kwargs)

    @hook(f"{compat.SCHEDULER}:Scheduler._add_request_to_queue", called_in=compat.SCHEDULER)
    def add_request_to_queue(
        self, original: Function, scheduler: Scheduler, req: Req, is_retracted: bool = False, **kwargs: object
    ) -> None:
        """Keep rejected, unpaired and over-long requests, and outsiders that skip the transfer, out of the queues."""
        self._note(req)
        # A retracted request holds resources, which only its queue knows how to release.
        if not (is_retracted or req.is_retracted):
            if not self._turns_away(req):
                self._endings.admit(req)
            elif self._rank.role is not Role.ORDINARY and not compat.queues_refuse_rejected():
                return compat.retire(scheduler, req)
        original(scheduler, req, is_retracted, **kwargs)

    def _note(self, req: Req) -> None:
        """Give a request the trace, media and settings that it arrived with.

        Every rank and stage takes a request in at the same place among the commands, so all note the same settings.
        """
        if self._trace_and_media is not None:
            req_record = record(req, RequestRecord)
            (req_record.trace, req_record.media), req_record.settings = self._trace_and_media, self._rank.revised
            self._length = max(self._length, len(req.origin_input_ids))  # a session's turn has grown by now

    def _turns_away(self, req: Req) -> bool:
        """Whether the request is refused. A check that only observes must not hide a later one that enforces."""
        if (refusal := self._flaw or self._refusal(req)) is not None and self._refuse(req, refusal):
            return True
        return self._skips_without_leave(req) and self._refuse(req, Refusal(Cause.SKIP_TRANSFER))

    @on_error("tell whether a request skips the transfer", True)
    def _skips_without_leave(self, req: Req) -> bool:
        if not (self._rank.transfers and compat.skips_transfer(req)):
            return False
        return not (req.routing_key == commands.mark() or self._rank.settings.allow_fake_transfer)

    @on_error("check a request's fields", _FAILED)
    def _find_flaw(self, message: Message) -> Refusal | None:
        scheduler = self._rank.scheduler
        if (flaw := fields.flaw(message, self._bounds, convert=self._enforced)) is not None:
            refusal = Refusal(Cause.INVALID_REQUEST, flaw)
        elif compat.refuses_priority(scheduler, message):
            refusal = Refusal(Cause.NO_PRIORITIES)
        else:
            return None
        if self._enforced:
            messages.release_media(message)
        return refusal

    @on_error("check a request's admission", _FAILED)
    def _refusal(self, req: Req) -> Refusal | None:
        rank, length, limits = self._rank, len(req.origin_input_ids), self._rank.limits
        if compat.abort_of(req) is not None:
            if self._length > limits.engine_limit:
                return Refusal(Cause.TOO_LONG, prompt=self._length, limit=limits.engine_limit)
            return Refusal(Cause.ENGINE_REJECTED)
        if length > limits.queue_limit:  # a session's prompt grows after the front end's check
            message = compat.length_error(length, limits.queue_limit)
            return Refusal(Cause.TOO_LONG, message, prompt=length, limit=limits.queue_limit)
        if not length:  # known only now, since a session's turn may add nothing
            return Refusal(Cause.EMPTY_PROMPT)
        if dead_ends.is_constrained(req):
            # Speculative decoding tries a grammar on tokens that may never be written.
            keep_watching = self._enforced and messages.decodes_one_by_one(rank.scheduler)
            if dead_ends.cannot_begin(req, self._bounds.vocabulary, keep_watching):
                return Refusal(Cause.DEAD_END, prompt=length)
        is_alone = (
            not rank.transfers or compat.skips_transfer(req) or (req.bootstrap_host is None and self._may_be_alone)
        )
        if not is_alone and (not is_room(req.bootstrap_room) or (rank.role is Role.DECODE and not req.bootstrap_host)):
            return Refusal(Cause.UNPAIRED if req.session is None else Cause.UNPAIRED_SESSION, prompt=length)
        return windows.refusal(rank, self._window_pool, req) if self._window_pool else None

    def _refuse(self, req: Req, refusal: Refusal) -> bool:
        """Report the request, and abort it unless the check only observes."""
        enforced = self._rank.settings.enforces(refusal.cause.check)
        # In observe mode the front end has already counted the causes that it can see.
        is_counted = refusal.cause in _SEEN_BY_THE_FRONT_END and run.current().front_end.checks_lengths
        if enforced or not is_counted or req.session is not None:
            self._rank.report(req, refusal, enforced, req.bootstrap_host)
        if enforced and compat.abort_of(req) is None:
            req.set_finish_with_abort(str(refusal))
            assert req.to_finish is not None
            req.to_finish.status_code = HTTPStatus(refusal.status_code)
        if enforced:
            if (abort := compat.abort_of(req)) is not None:
                abort.err_type = refusal.cause.label
            self._endings.tell(req, refusal)
        return enforced
