"""The scheduler's door: a request that is rejected, unpaired or too long never enters the hand-off.

Every rank sees the same requests in the same order, so each decides alone and all agree.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import Any, NamedTuple

from sglang_guard import events
from sglang_guard.config import Check
from sglang_guard.engine import compat, holding, run
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.events import logger
from sglang_guard.policy.notice import is_length_error, is_room

# The front end puts this in routing_key once it has seen that a request is SGLang's own. It is no secret:
# the front end refuses every other request that skips the transfer. If that hook is ever bypassed, the
# warm-up arrives without the mark and the server never turns healthy.
INTERNAL = "sglang-guard-internal"
WITHDRAW = "sglang-guard-withdraw:"  # with a room, the id in an AbortReq
SKIP_MESSAGE = "This bootstrap_host is reserved for the server's own health checks."
UNPAIRED_MESSAGE = (
    "A disaggregated request needs a bootstrap_host, a valid bootstrap_port and a bootstrap_room from 1 to "
    "2**63 - 1. Send it through the router."
)


class _Objection(NamedTuple):
    reason: str
    check: Check
    message: str = ""  # empty if SGLang has already aborted the request
    status: int = 400


class _Door:
    def __init__(self, scheduler: Any, limits: Any) -> None:
        self.settings = run.current().settings
        self.role = limits.role
        self.queue_limit = limits.queue_limit
        self.speaks = compat.speaks_for_ranks(scheduler)
        self.is_aborted = compat.upstream(compat.PD, "is_aborted")
        self.fake_backend = self.role != "ordinary" and scheduler.transfer_backend.value == "fake"
        self.may_be_alone = self.role == "prefill" and compat.prefill_answers_alone()

    def objection(self, req: Any) -> _Objection | None:
        ending = req.finished_reason or req.to_finish
        if ending is not None and self.is_aborted(req):
            message = ending.message or ""
            return _Objection("too_long" if is_length_error(message) else "engine_rejected", "admission")
        if hasattr(req, "_guard_withdrawn"):
            return _Objection("peer_refused", "admission", "The other leg refused this request.")
        length = len(req.origin_input_ids)
        if length > self.queue_limit:  # grown since the front end saw it, as a session's prompt does
            return _Objection("too_long", "admission", compat.length_error(length, self.queue_limit))
        if self.role == "ordinary" or self.fake_backend:
            return None
        if compat.skips_transfer(req, fake_backend=False):
            if req.routing_key == INTERNAL or self.settings.allow_fake_transfer:
                return None
            return _Objection("skip_transfer", "skip", SKIP_MESSAGE)
        if req.bootstrap_host is None and self.may_be_alone:
            return None
        if not is_room(req.bootstrap_room) or (self.role == "decode" and not req.bootstrap_host):
            if req.session is not None:
                return _Objection("unpaired", "admission", "This SGLang release cannot disaggregate sessions.")
            return _Objection("unpaired", "admission", UNPAIRED_MESSAGE)
        return None

    def refuses(self, req: Any) -> bool:
        try:
            objection = self.objection(req)
        except Exception:
            logger.exception("sglang-guard: the admission check failed")
            objection = _Objection("guard_error", "admission", "The admission check failed.", 500)
        if objection is None:
            return False
        enforced = self.settings.enforces(objection.check)
        # In observe mode the front end has already counted what it could see, and let it through.
        counted = hasattr(req, "_guard_withdrawn") or (
            not enforced and req.session is None and objection.reason not in ("engine_rejected", "guard_error")
        )
        if self.speaks and not counted:
            # A request that SGLang has aborted has lost its prompt.
            counts = {"prompt": len(req.origin_input_ids)} if objection.message else {}
            events.report(
                events.Refusal(objection.reason, enforced, req.rid, req.bootstrap_room, req.bootstrap_host, counts)
            )
        if enforced and objection.message:
            req.set_finish_with_abort(objection.message)
            req.to_finish.status_code = HTTPStatus(objection.status)
        return enforced


def prepare(scheduler: Any, limits: Any) -> None:
    scheduler._guard_door = _Door(scheduler, limits)


def _admit(original: Function) -> Function:
    def _add_request_to_queue(self: Any, req: Any, is_retracted: bool = False, **kwargs: Any) -> Any:
        door = self._guard_door
        # A retracted request holds resources, which only its queue knows how to release.
        if not (is_retracted or req.is_retracted) and door.refuses(req):  # noqa: SIM102
            if door.role != "ordinary" and not compat.queues_refuse_rejected():
                return compat.retire(self, req)
        return original(self, req, is_retracted, **kwargs)

    return _add_request_to_queue


def _awaiting_peer(scheduler: Any) -> list[Any]:
    if compat.role(scheduler) == "prefill":
        # Past this queue decode has given it pages, so it ends by itself or through SGLang's own abort message.
        return list(compat.entries(scheduler.disagg_prefill_bootstrap_queue.queue))
    queues = (scheduler.disagg_decode_prealloc_queue, scheduler.disagg_decode_transfer_queue)
    return [entry.req for queue in queues for entry in compat.entries(queue.queue)]


def _withdraw(original: Function) -> Function:
    def abort_request(self: Any, recv_req: Any) -> Any:
        if holding.keeper and recv_req.rid.startswith(release := f"{holding.RELEASE}{run.current().token}:"):
            return holding.keeper.release(recv_req.rid.removeprefix(release))
        if not recv_req.rid.startswith(WITHDRAW) or compat.role(self) == "ordinary":
            return original(self, recv_req)
        room = recv_req.rid.removeprefix(WITHDRAW)
        for req in self.grammar_manager.grammar_queue:
            if str(req.bootstrap_room) == room:
                req._guard_withdrawn = True  # the door turns it away once its grammar is ready
        # SGLang aborts every request whose id *starts with* the given one, and clients choose ids. Lending
        # the message's id to the one request makes SGLang's own abort exact.
        targets = [(req, req.rid) for req in _awaiting_peer(self) if str(req.bootstrap_room) == room]
        for req, _ in targets:
            req.rid = recv_req.rid
        try:
            return original(self, recv_req)
        finally:
            for req, rid in targets:
                req.rid = rid

    return abort_request


PATCHES = [
    Patch(
        f"{compat.SCHEDULER}:Scheduler._add_request_to_queue",
        _admit,
        "Keep rejected, unpaired and over-long requests out of the hand-off",
        ("self", "req", "is_retracted"),
        called_in=compat.SCHEDULER,
    ),
    Patch(
        f"{compat.SCHEDULER}:Scheduler.abort_request",
        _withdraw,
        "End exactly the request whose other leg refused; release held pages for an operator",
        ("self", "recv_req"),
    ),
]
