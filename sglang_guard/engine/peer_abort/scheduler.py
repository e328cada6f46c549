"""The scheduler's part in ending a request whose other leg has refused it."""

from __future__ import annotations

from sglang_guard.engine import commands, compat
from sglang_guard.engine.boot.patching import Function, hook
from sglang_guard.engine.commands import Command
from sglang_guard.engine.compat.protocols import AbortReq, Req, Scheduler
from sglang_guard.engine.late_writes.decode import DecodeHolds
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.records import RequestRecord, record
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.causes import Cause


class SchedulerAborts:
    def __init__(self, rank: Rank, holds: DecodeHolds | None) -> None:
        self._rank, self._holds = rank, holds

    @hook(f"{compat.SCHEDULER}:Scheduler.abort_request")
    def abort_request(self, original: Function, scheduler: Scheduler, recv_req: AbortReq) -> None:
        """Carry out the front end's commands: end exactly one room's request, or release held pages."""
        match commands.parse(recv_req.rid):
            case Command.WITHDRAW, room:
                self._withdraw(original, recv_req, room)
            case Command.RELEASE, address if self._holds is not None:
                self._holds.release(address)
            case _:
                original(scheduler, recv_req)

    def _withdraw(self, abort_request: Function, message: AbortReq, room: str) -> None:
        scheduler = self._rank.scheduler
        for req in scheduler.grammar_manager.grammar_queue:
            if str(req.bootstrap_room) == room:
                record(req, RequestRecord).cause = Cause.PEER_REFUSED  # admission refuses it once its grammar is ready
        # SGLang aborts every request whose id *starts with* the given one, and clients choose ids. Lending
        # the message's id to the one request makes SGLang's own abort exact.
        targets = [(req, req.rid) for req in self._awaiting_peer() if str(req.bootstrap_room) == room]
        for req, _ in targets:
            req.rid = message.rid
        try:
            abort_request(scheduler, message)
        finally:
            for req, rid in targets:
                req.rid = rid

    def _awaiting_peer(self) -> list[Req]:
        scheduler = self._rank.scheduler
        if self._rank.role is Role.PREFILL:
            # Past this queue decode has given it pages, so it ends by itself or through SGLang's own abort message.
            return list(compat.entries(scheduler.disagg_prefill_bootstrap_queue))
        queues = (scheduler.disagg_decode_prealloc_queue, scheduler.disagg_decode_transfer_queue)
        return [entry.req for queue in queues for entry in compat.entries(queue)]
