"""Prefill's side of held pages: begin no write for a fenced room or without a lease, and say when writing has stopped.

Every write is made by a transfer thread, for the chunk that it last took from its queue. A room that must not be
written is marked as failed before the thread sees its chunk, and SGLang skips a failed room's chunks.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Protocol

from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import KVManager
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.peers import wire
from sglang_guard.engine.peers.line import Deliver, Line
from sglang_guard.events import logger
from sglang_guard.policy.exchange import Answer, Link, Notice, Update, Writes
from sglang_guard.policy.fences import ParkedChunks, RankFences

LEASE_PATIENCE_S = 10.0  # a chunk waits this long for a lapsed lease to be renewed, and then its request fails
_ANNOUNCE_EVERY_S = 10.0
_ABORTED = "Aborted by AbortReq."  # SGLang's words, by which it tells an abort from a fault
_WAKE = object()  # in a queue: look at the parked chunks again


class _ChunkQueue(Protocol):
    def put(self, item: object) -> None: ...


class PrefillFences:
    def __init__(self) -> None:
        self.fences = RankFences()
        self.manager: KVManager | None = None  # known once the scheduler is ready, if this rank fences
        self._parked: dict[_ChunkQueue, ParkedChunks[object]] = {}  # each transfer thread has a queue of its own
        self._full = False
        self._failures_before: dict[int, int] = {}  # by thread: the failed writes when it took its chunk

    @hook(f"{compat.QUEUES}:FastQueue.get")
    def get(self, original: Function, queue: _ChunkQueue) -> object:
        """Note which room each transfer thread writes for. Fail a fenced room, and park a chunk that has no lease."""
        thread = threading.get_ident()
        if thread in self._failures_before and self._failures_before.pop(thread) != self._failed_writes():
            self.fences.write_failed(thread)
        self.fences.end_write(thread)
        parked = self._parked.get(queue) or self._parked.setdefault(queue, ParkedChunks())
        while (found := parked.take(self._need_not_wait, LEASE_PATIENCE_S)) is None:
            chunk = original(queue)
            room = getattr(chunk, "room", None)
            if room is None or self.manager is None:
                if chunk is not _WAKE:
                    return chunk
            elif room in parked.rooms or not self._need_not_wait(room):
                parked.park(room, chunk)
            else:
                found = room, chunk
                break
        room, chunk = found
        assert self.manager is not None
        if not self._has_leases(room):
            transfer.fail_room(self.manager, room, "Decode has been silent for too long to be written to.")
        if not self.fences.begin_write(thread, room):
            self.fences.end_write(thread)
            transfer.fail_room(self.manager, room, "Decode has given up this room's pages.")
        self._failures_before[thread] = self._failed_writes()
        return chunk

    @hook(f"{compat.CONN}:CommonKVManager.record_failure")
    def record_failure(self, original: Function, manager: KVManager, *args: object, **kwargs: object) -> object:
        """Note a NIXL write that has failed. Before 0.5.22 the chunk's other writes may then still be running."""
        if transfer.fails_by_record(manager):
            self.fences.write_failed(threading.get_ident())
        return original(manager, *args, **kwargs)

    def take(self, notices: list[Notice], answer: Answer) -> None:
        if self.manager is not None:
            for room in self.fences.take(notices, answer):
                transfer.fail_room(self.manager, room, _ABORTED)  # unlike a fence, this never expires

    def writes(self) -> Writes:
        if (manager := self.manager) is None:
            return Writes(can_fence=False)
        writes = self.fences.writes(lambda: transfer.may_still_land(manager))
        was_full, self._full = self._full, not writes.can_fence
        if self._full and not was_full:
            logger.warning("sglang-guard: too many rooms are fenced; decode gets no confirmation until some expire.")
        return writes

    def wake_parked(self) -> None:
        for queue, parked in list(self._parked.items()):
            if parked.rooms:
                queue.put(_WAKE)

    def _failed_writes(self) -> int:
        assert self.manager is not None
        return transfer.failed_writes(self.manager)

    @on_error("find a room's leases", False)
    def _has_leases(self, room: int) -> bool:
        assert self.manager is not None
        return self.fences.has_leases(transfer.decodes_of(self.manager, room))

    def _need_not_wait(self, room: int) -> bool:
        return self._has_leases(room) or self.fences.is_fenced(room)


class ToOwnHub(Line):
    """A prefill rank's line."""

    def __init__(self, rank: Rank, fences: PrefillFences, deliver: Deliver) -> None:
        link = Link(transfer.place(transfer.manager(rank.scheduler)), listens=True)
        super().__init__(transfer.own_address(rank.scheduler), link, deliver if rank.speaks else lambda _: None)
        self._fences, self._hub_port, self._announce_at = fences, run.current().hub_port if rank.speaks else 0, 0.0

    def is_wanted(self) -> bool:
        """Always. The thread calls this in each round, so it also wakes parked chunks and repeats the announcement."""
        self._fences.wake_parked()
        if self._hub_port and time.monotonic() >= self._announce_at:
            with contextlib.suppress(OSError):
                wire.announce(self.address, self._hub_port)
                self._announce_at = time.monotonic() + _ANNOUNCE_EVERY_S
        return True

    def update(self) -> Update:
        return self.link.update(self._fences.writes())

    def heard(self, answer: Answer, notices: list[Notice]) -> None:
        self._fences.take(notices, answer)
