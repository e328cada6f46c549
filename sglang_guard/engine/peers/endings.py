"""Ending the other leg, and ending this one with the other's status.

A front end sees each of its requests end, and has its scheduler send a notice. On the other leg, the rank that takes
requests in hears of it and puts a command among them, so that all ranks end the request in the same step. That leg
answers with the refusal's status, with 400 after a hang-up, and with 500 after an abort.

A notice cannot carry a reason in words. So a leg that has one first finishes its own checks, such as compiling the
grammar, and a client whose request is wrong learns why, whichever leg noticed first.
"""

from __future__ import annotations

import json
from collections import deque
from http import HTTPStatus
from typing import Any

import msgspec

from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages, transfer
from sglang_guard.engine.compat.protocols import AbortReq, Req
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.engine.peers import aborts
from sglang_guard.engine.peers.line import Line
from sglang_guard.engine.peers.prefills import Prefills
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.exchange import LIFETIME_S, MAX_ROOMS, Notice, is_room
from sglang_guard.policy.refusal import Cause, Refusal
from sglang_guard.policy.table import BoundedTable


class Endings:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._other = rank, "decode" if rank.role is Role.PREFILL else "prefill"
        self.inbox: deque[Notice] = deque(maxlen=MAX_ROOMS)  # the lines' threads fill it
        self.own_hub: Line | None = None  # on prefill
        self.prefills: Prefills | None = None  # on decode
        self._heard: BoundedTable[int, Notice] = BoundedTable(MAX_ROOMS, LIFETIME_S)  # by room; its request may be late
        self._due: list[int] = []  # the rooms for the next command
        self._reported: Notice | None = None

    @on_error("follow a request's other leg", None)
    def admit(self, req: Req) -> None:
        """End a request that is too long for its prefill, or whose other leg has already ended.

        This follows the leg's own checks, so that a request that fails one of those gets that reason.
        """
        if not (self._rank.transfers and is_room(req.bootstrap_room)) or compat.skips_transfer(req):
            return
        limit, peer = None, req.bootstrap_host
        if self.prefills is not None and peer:
            line = self.prefills.line(transfer.address(peer, req.bootstrap_port or 0), req)
            limit = line.limits.input_limit if line.limits and self._rank.speaks else None
        if limit is not None and (length := len(req.origin_input_ids)) > limit:
            refusal = Refusal(Cause.TOO_LONG, compat.length_error(length, limit), prompt=length, limit=limit)
            self._rank.report(req, refusal, self._rank.settings.enforces("admission"), peer)
            self._withdraw(req, refusal)
        elif (notice := self._heard.get(req.bootstrap_room)) is not None:
            self._follow(req, notice)

    @on_error("tell the other leg of a refusal", None)
    def tell(self, req: Req, refusal: Refusal) -> None:
        """Tell the other leg of the scheduler's own refusal. The front end's notice follows, but lacks the cause."""
        if self._rank.speaks and is_room(req.bootstrap_room) and not compat.skips_transfer(req):
            self._tell(req.bootstrap_host, req.bootstrap_port, Notice.of(refusal, [req.bootstrap_room]))

    @on_error("tell the other leg of a refusal", None)
    def pass_on(self, argument: str) -> None:
        """Send the notice in a front end's TELL command."""
        if self._rank.speaks and transfer.is_first_to_hear(self._rank.scheduler):
            host, port, notice = json.loads(argument)
            self._tell(host, port, msgspec.convert(notice, Notice))

    @hook(f"{compat.RECEIVER}:SchedulerRequestReceiver._pull_raw_reqs", called_in=compat.RECEIVER)
    def pull(self, original: Function, receiver: object) -> object:
        """Put the rooms that the other leg has ended among the new requests, which SGLang sends to every rank."""
        pulled = original(receiver)
        if self.inbox:
            self._read_inbox()
        if self._due:
            rooms, self._due = self._due, []
            pulled.append(aborts.for_own_group(Command.WITHDRAW, rooms))
        return pulled

    @hook(f"{compat.PREFILL}:prepare_abort", called_in=compat.PREFILL)
    @hook(f"{compat.DECODE}:prepare_abort", called_in=compat.DECODE)
    def prepare_abort(self, original: Function, req: Req, error_message: str, status_code: int | None = None) -> None:
        """Give a transfer that the guard or the other leg has ended the refusal's status, not SGLang's 500."""
        if (refusal := self._refusal_of(req)) is None:
            original(req, error_message, status_code)
        else:
            original(req, str(refusal), HTTPStatus(refusal.status_code))
            assert req.finished_reason is not None
            req.finished_reason.err_type = refusal.cause.label
            self.tell(req, refusal)

    @hook(f"{compat.OUTPUTS}:SenderWrapper.send_output")
    def send_output(self, original: Function, sender: object, output: Any, recv_obj: Any = None) -> None:
        """Give the refusal's status to a request that ends in SGLang's waiting queue, or between two chunks."""
        if hasattr(output, "abort_all") and hasattr(recv_obj, "origin_input_ids"):
            self.amend(output, recv_obj)
        original(sender, output, recv_obj)

    def amend(self, abort: AbortReq, req: Req) -> None:
        if (refusal := record(req, RequestRecord).refusal) is not None:
            abort.finished_reason = refusal.as_finish()

    @on_error("tell whose fault a failed transfer is", None)
    def _refusal_of(self, req: Req) -> Refusal | None:
        if self.inbox:  # SGLang may have noticed the other leg's end before our command has come round
            self._read_inbox()
        req_record, rank = record(req, RequestRecord), self._rank
        if (
            req_record.refusal is None
            and rank.role is Role.DECODE
            and messages.names_no_prefill_rank(rank.scheduler, req)
        ):
            refusal = Refusal(Cause.NO_SUCH_RANK)
            rank.report(req, refusal, enforced := rank.settings.enforces("admission"), req.bootstrap_host)
            req_record.refusal = refusal if enforced else None
        return req_record.refusal

    def _tell(self, host: str | None, port: int | None, notice: Notice) -> None:
        notice.rooms = [room for room in notice.rooms if room not in self._heard]
        if notice.rooms and self.own_hub is not None:
            self.own_hub.tell(notice)
        elif notice.rooms and self.prefills is not None and host:
            self.prefills.line(transfer.address(host, port or 0)).tell(notice)

    @on_error("hear of the other leg's refusals", None)
    def _read_inbox(self) -> None:
        news: dict[int, Notice] = {}
        for notice in [self.inbox.popleft() for _ in range(len(self.inbox))]:
            for room in notice.rooms:
                if room not in self._heard:  # the first notice has the best reason
                    self._heard.put(room, news.setdefault(room, notice))
        scheduler, is_decode = self._rank.scheduler, self._rank.role is Role.DECODE
        states = transfer.manager(scheduler).request_status
        # The other leg may have refused the grammar. So a request that is still compiling one is left to admit().
        compiling = set(scheduler.grammar_manager.grammar_queue)
        for req in [req for req in self._rank.requests if req.bootstrap_room in news] if news else ():
            is_handed_off = len(req.output_ids) if is_decode else states.get(req.bootstrap_room) == compat.SUCCESS
            if not (is_handed_off or req in compiling or compat.abort_of(req) or req.finished()):
                self._follow(req, news[req.bootstrap_room])

    def _follow(self, req: Req, notice: Notice) -> None:
        if record(req, RequestRecord).refusal is not None:
            return
        if notice is not self._reported:  # once for a batch
            self._reported, enforced = notice, self._rank.settings.enforces("admission")
            self._rank.report(req, Refusal(Cause.PEER_REFUSED), enforced, req.bootstrap_host)
        length, limit = notice.lengths or (0, 0)
        too_long = Refusal(Cause.TOO_LONG, compat.length_error(length, limit)) if length > limit else None
        self._withdraw(req, too_long or notice.refusal(self._other))

    def _withdraw(self, req: Req, refusal: Refusal) -> None:
        if self._rank.settings.enforces("admission"):
            record(req, RequestRecord).refusal = refusal
            self._due.append(req.bootstrap_room)
