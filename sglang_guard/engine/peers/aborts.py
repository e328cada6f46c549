"""Ending exactly the requests that are meant, in whichever queue or batch SGLang keeps them.

SGLang's abort knows all those places. But it ends every request whose id *begins with* the given one, and clients
choose ids. It also walks every request each time. So the guard calls it once for all the aborts that arrive together,
with the start that their ids share, and for the length of the call hides the other requests from that comparison.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.messages import HEALTH_CHECK_ID, IO
from sglang_guard.engine.compat.protocols import AbortReq, Req, Scheduler
from sglang_guard.engine.hooks import commands
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.policy import keys

_BATCH = "BatchTokenizedGenerateReqInput"


def for_own_group(command: Command, argument: object) -> object:
    """A command for this data-parallel group, in the form of an empty batch.

    Before 1.0.1, only a request is sure to reach the group's other ranks.
    """
    return compat.upstream(IO, _BATCH)(batch=[], rids=[commands.spelled(command, argument)])


class _Unmatched(str):
    """An id that behaves as before, except that SGLang's startswith() never matches it."""

    def startswith(self, *args: object) -> bool:
        return False


class Aborts:
    def __init__(self, rank: Rank, others: Mapping[Command, Callable[[str], None]]) -> None:
        """`others` carries out the commands that end no request."""
        self._rank, self._others = rank, others
        self._abort, self._batch = compat.upstream(IO, "AbortReq"), compat.upstream(IO, _BATCH)

    @hook(f"{compat.SCHEDULER}:Scheduler.process_input_requests", called_in=compat.SCHEDULER)
    def process_input_requests(self, original: Function, scheduler: Scheduler, recv_reqs: list[object]) -> object:
        """Join consecutive aborts and commands into one batch, which costs one walk through the queues."""
        if not recv_reqs or {self._abort, self._batch}.isdisjoint(map(type, recv_reqs)):
            return original(scheduler, recv_reqs)
        joined: list[object] = []
        for can_join, run in itertools.groupby(recv_reqs, lambda message: bool(self._id_in(message))):
            if can_join:
                commands.send(joined.append, Command.BATCH, json.dumps(list(map(self._id_in, run))))
            else:
                joined += run
        return original(scheduler, joined)

    @hook(f"{compat.SCHEDULER}:Scheduler.abort_request")
    def abort_request(self, original: Function, scheduler: Scheduler, recv_req: AbortReq) -> None:
        """Abort a request by its whole id, not by its start, and carry out the guard's commands."""
        if (found := commands.parse(recv_req.rid)) is not None:
            self._carry_out(original, json.loads(found[1]) if found[0] is Command.BATCH else [recv_req.rid])
        elif recv_req.rid and not recv_req.abort_all:
            self._abort_only(original, recv_req, {req for req in self._rank.requests if req.rid == recv_req.rid})
        else:
            original(scheduler, recv_req)

    def _id_in(self, message: Any) -> str:
        """The id in a plain abort or a command, or nothing. SGLang treats a health check's abort specially."""
        if type(message) is self._batch:
            return "" if message.batch or not message.rids else str(message.rids[0])
        if type(message) is not self._abort or message.abort_all or message.finished_reason or message.abort_message:
            return ""
        return "" if message.rid.startswith(HEALTH_CHECK_ID) else str(message.rid)

    def _carry_out(self, abort_request: Function, batch: list[str]) -> None:
        ids, rooms, starts = set(), set(), []
        for rid in batch:
            match commands.parse(rid):
                case Command.WITHDRAW, argument:
                    rooms.update(json.loads(argument))
                case Command.ABORT_PREFIX, argument:
                    starts.append(argument.partition(":")[::2])
                case command, argument:
                    self._others.get(command, lambda _: None)(argument)
                case _:
                    ids.add(rid)
        if not (ids or rooms or starts):
            return
        targets = {req for req in self._rank.requests if req.rid in ids or req.bootstrap_room in rooms}
        targets.update(req for owner, start in starts for req in self._rank.requests if _is_named(req, owner, start))
        found = sorted({req.rid for req in targets})
        if self._rank.scheduler.mm_receiver is not None:  # what waits for an encoder has no Req whose id we can hide
            found = sorted(ids.union(found))
        elif found:
            found = [os.path.commonprefix(found)]  # noqa: RUF071 - these are no paths
        for start in found:
            self._abort_only(abort_request, commands.abort_message(start), targets)

    def _abort_only(self, abort_request: Function, message: AbortReq, targets: Collection[Req]) -> None:
        others = [
            (req, req.rid) for req in self._rank.requests if req.rid.startswith(message.rid) and req not in targets
        ]
        for req, rid in others:
            req.rid = _Unmatched(rid)
        try:
            abort_request(self._rank.scheduler, message)
        finally:
            for req, rid in others:
                req.rid = rid


def _is_named(req: Req, owner: str, start: str) -> bool:
    return owner in ("*", record(req, RequestRecord).owner) and keys.untagged(req.rid).startswith(start)
