"""The scheduler's part in ending a request: exactly that one, in whichever queue or batch SGLang keeps it.

SGLang's abort knows all those places, but ends every request whose id *begins with* the given one, and clients choose
ids. So the guard calls it, and for the length of the call hides the others from that comparison.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import AbortReq, Req, Scheduler
from sglang_guard.engine.hooks import commands
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.policy import keys
from sglang_guard.policy.refusal import Cause


class _Unmatched(str):
    """The same id in every use, except that it begins with nothing."""

    def startswith(self, *args: Any) -> bool:
        return False


def _is_named(req: Req, owner: str, start: str) -> bool:
    return owner in ("*", record(req, RequestRecord).owner) and keys.untagged(req.rid).startswith(start)


class SchedulerAborts:
    def __init__(self, rank: Rank, others: Mapping[Command, Callable[[str], None]]) -> None:
        """`others` carries out the commands that end no request."""
        self._rank, self._others = rank, others
        # Ranks may differ in which finished requests are still here. No abort finds those, so the ranks agree.
        self._requests: weakref.WeakSet[Req] = weakref.WeakSet()

    @hook(f"{compat.SCHEDULER}:validate_input_length", called_in=compat.SCHEDULER)
    def validate_input_length(self, original: Function, req: Req, *args: Any, **kwargs: Any) -> object:
        """Know the scheduler's requests. Each passes here once, before it enters any queue."""
        self._requests.add(req)
        return original(req, *args, **kwargs)

    @hook(f"{compat.SCHEDULER}:Scheduler.abort_request")
    def abort_request(self, original: Function, scheduler: Scheduler, recv_req: AbortReq) -> None:
        """Abort a request by its whole id, and carry out the front end's commands."""
        match commands.parse(recv_req.rid):
            case Command.WITHDRAW, room:
                self._withdraw(original, room)
            case Command.ABORT_PREFIX, argument:
                owner, _, start = argument.partition(":")
                self._abort_each(original, {req for req in self._requests if _is_named(req, owner, start)})
            case command, argument:
                if command in self._others:
                    self._others[command](argument)
            case _ if recv_req.rid and not recv_req.abort_all:
                self._abort_only(original, recv_req, lambda req: req.rid == recv_req.rid)
            case _:
                original(scheduler, recv_req)

    def _withdraw(self, abort_request: Function, room: str) -> None:
        targets = {req for req in self._requests if str(req.bootstrap_room) == room}
        for req in targets.intersection(self._rank.scheduler.grammar_manager.grammar_queue):
            # Its grammar may be what the other leg refused. Admission ends it once that is known, with any error.
            record(req, RequestRecord).cause = Cause.PEER_REFUSED
            targets.remove(req)
        self._abort_each(abort_request, targets)

    def _abort_each(self, abort_request: Function, targets: set[Req]) -> None:
        for rid in sorted({req.rid for req in targets}):
            self._abort_only(abort_request, commands.abort_message(rid), targets.__contains__)

    def _abort_only(self, abort_request: Function, message: AbortReq, is_target: Callable[[Req], bool]) -> None:
        others = [(req, req.rid) for req in self._requests if req.rid.startswith(message.rid) and not is_target(req)]
        for req, rid in others:
            req.rid = _Unmatched(rid)
        try:
            abort_request(self._rank.scheduler, message)
        finally:
            for req, rid in others:
                req.rid = rid
