"""Ending the other leg, in a scheduler that has a Rust listener. There is no tokenizer to do it.

policy/request.py makes the decisions, on the scheduler's thread. A thread of ours talks to prefill.
"""

from __future__ import annotations

import asyncio
import collections
import functools
import threading
from dataclasses import dataclass
from typing import Any

from yarl import URL

from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import AbortReq, ApiRequest
from sglang_guard.engine.hooks import commands, tracing
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.objection import Refused, report
from sglang_guard.engine.peer_abort.client import NoticeClient, Prefill
from sglang_guard.events import NO_TRACE, Trace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.notice import Notice, is_room
from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.request import ABORTED, HUNG_UP, Failure, Leg

Finish = dict[str, Any]


@dataclass(slots=True)
class _Waiting:
    """Named as a request's fields, for the log. The request itself would keep its prompt in memory."""

    rid: str
    bootstrap_host: Any
    bootstrap_port: Any
    bootstrap_room: int
    leg: Leg
    prefill: Prefill | None = None
    trace: Trace = NO_TRACE


class RustAborts:
    def __init__(self, rank: Rank, traits: dict[str, int | str]) -> None:
        self.waiting: dict[str, _Waiting] = {}  # by id, which Rust makes unique
        self.for_schedulers: collections.deque[AbortReq] = collections.deque()
        self.loop = asyncio.new_event_loop()
        self._rank, self._client = rank, NoticeClient(rank.role, traits)
        self._rooms: set[int] = set()
        is_prefill = rank.transfers and rank.role is Role.PREFILL
        self._own = URL(transfer.bootstrap_url(transfer.manager(rank.scheduler))) if is_prefill else None
        threading.Thread(target=self.loop.run_forever, name="sglang-guard-notices", daemon=True).start()

    def has_peer(self, obj: ApiRequest) -> bool:
        """The scheduler's admission refuses a request that should have one and has not."""
        return (
            self._rank.transfers
            and obj.bootstrap_host not in (None, compat.fake_host())
            and is_room(obj.bootstrap_room)
        )

    def in_use(self, room: int) -> bool:
        return room in self._rooms

    def follow(self, obj: ApiRequest) -> None:
        leg = Leg(self._rank.settings.enforces("admission"))
        leg.rooms = 1
        waiting = _Waiting(str(obj.rid), obj.bootstrap_host, obj.bootstrap_port, obj.bootstrap_room, leg)
        self.waiting[waiting.rid] = waiting
        self._rooms.add(waiting.bootstrap_room)
        self.loop.call_soon_threadsafe(self._listen, waiting)

    def note_trace(self, rid: str) -> None:
        if rid in self.waiting:
            self.waiting[rid].trace = tracing.current.get()

    def hang_up(self, rid: str) -> None:
        """Rust has aborted the request, because its client has gone or asked for that."""
        if (waiting := self._take(rid)) is not None and self._rank.settings.enforces("admission"):
            self.loop.call_soon_threadsafe(self._tell_peer, waiting, HUNG_UP)

    def settle(self, rid: str, finish: Finish | None) -> Finish | None:
        """Note a request's first output, and return how it ends: as the other leg did, if that is why."""
        if (waiting := self._take(rid)) is None or not finish or finish.get("type") != "abort":
            return finish
        own = Failure(int(finish["status_code"]), finish["message"]) if finish.get("status_code") else ABORTED
        failure, by_peer, tell_peer, _ = waiting.leg.end(compat.with_proper_status(own))
        if by_peer:
            report(waiting, Cause.PEER_REFUSED, True, trace=waiting.trace)
        if tell_peer:
            self.loop.call_soon_threadsafe(self._tell_peer, waiting, failure)
        if failure is ABORTED:
            return finish
        return Refused(*failure).as_finish()

    def _take(self, rid: str) -> _Waiting | None:
        if (waiting := self.waiting.pop(rid, None)) is not None:
            self._rooms.discard(waiting.bootstrap_room)
            self.loop.call_soon_threadsafe(self._client.inbox.stop_listening, waiting.bootstrap_room)
        return waiting

    def _listen(self, waiting: _Waiting) -> None:
        default = self._rank.scheduler.server_args.disaggregation_bootstrap_port
        host, port = waiting.bootstrap_host, waiting.bootstrap_port or default
        try:
            waiting.prefill = self._client.prefill(*((self._own.host, self._own.port) if self._own else (host, port)))
        except ValueError:  # not an address, so SGLang's handshake fails it
            return
        self._client.inbox.listen(waiting.bootstrap_room, functools.partial(self._hear, waiting))

    def _hear(self, waiting: _Waiting, notice: Notice) -> None:
        if not waiting.leg.hear(notice):
            return
        if waiting.leg.interrupt_in() is None:
            report(waiting, Cause.PEER_REFUSED, False, trace=waiting.trace)
        else:
            commands.send(self.for_schedulers.append, commands.Command.WITHDRAW, waiting.bootstrap_room)

    def _tell_peer(self, waiting: _Waiting, failure: Failure) -> None:
        if waiting.prefill is not None:
            self._client.tell(waiting.prefill, [waiting.bootstrap_room], *failure)
