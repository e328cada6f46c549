"""Admission in the scheduler: a request that is rejected, unpaired or too long never enters the hand-off.

Every rank sees the same requests in the same order, so each decides alone and all agree.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from sglang_guard.engine import commands, compat
from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.records import RequestRecord, record
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.notice import is_length_error, is_room

_SEEN_ONLY_HERE = (Cause.ENGINE_REJECTED, Cause.ADMISSION_ERROR)


class SchedulerAdmission:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._may_be_alone = rank.role is Role.PREFILL and compat.prefill_answers_alone()

    @hook(f"{compat.SCHEDULER}:Scheduler._add_request_to_queue", called_in=compat.SCHEDULER)
    def add_request_to_queue(
        self, original: Function, scheduler: Scheduler, req: Req, is_retracted: bool = False, **kwargs: Any
    ) -> None:
        """Keep rejected, unpaired and over-long requests, and outsiders that skip the transfer, out of the queues."""
        # A retracted request holds resources, which only its queue knows how to release.
        cause = None if is_retracted or req.is_retracted else self._objection(req)
        refused = cause is not None and self._refuse(req, cause)
        if refused and self._rank.role is not Role.ORDINARY and not compat.queues_refuse_rejected():
            compat.retire(scheduler, req)
        else:
            original(scheduler, req, is_retracted, **kwargs)

    @on_error("check a request's admission", Cause.ADMISSION_ERROR)
    def _objection(self, req: Req) -> Cause | None:
        rank = self._rank
        if (abort := compat.abort_of(req)) is not None:
            return Cause.TOO_LONG if is_length_error(abort.message or "") else Cause.ENGINE_REJECTED
        if cause := record(req, RequestRecord).cause:
            return cause
        if len(req.origin_input_ids) > rank.limits.queue_limit:  # a session's prompt grows after the front end's check
            return Cause.TOO_LONG
        if not rank.transfers or (req.bootstrap_host is None and self._may_be_alone):
            return None
        if compat.skips_transfer(req):
            allowed = req.routing_key == commands.mark() or rank.settings.allow_fake_transfer
            return None if allowed else Cause.SKIP_TRANSFER
        if not is_room(req.bootstrap_room) or (rank.role is Role.DECODE and not req.bootstrap_host):
            return Cause.UNPAIRED if req.session is None else Cause.UNPAIRED_SESSION
        return None

    def _refuse(self, req: Req, cause: Cause) -> bool:
        """Report the request, and abort it unless the check only observes."""
        enforced, length = self._rank.settings.enforces(cause.check), len(req.origin_input_ids)
        aborted = compat.abort_of(req) is not None  # by SGLang, which has then dropped the prompt
        # The front end has counted the other leg's refusal and, in observe mode, whatever it saw and let through.
        if cause is not Cause.PEER_REFUSED and (enforced or req.session is not None or cause in _SEEN_ONLY_HERE):
            self._rank.report(req, cause, enforced, req.bootstrap_host, **({} if aborted else {"prompt": length}))
        if enforced and not aborted:
            req.set_finish_with_abort(cause.message or compat.length_error(length, self._rank.limits.queue_limit))
            assert req.to_finish is not None
            req.to_finish.status_code = HTTPStatus(cause.status)
        return enforced
