"""Prefill's side of held pages: begin no write for a fenced room or without a lease, and say when writing has stopped.

Every write is made by a transfer thread, for the chunk that it last took from its queue. A room that must not be
written is marked as failed before the thread sees its chunk, and SGLang skips a failed room's chunks.
"""

from __future__ import annotations

import threading
import time
from typing import Any, Protocol

import requests

from sglang_guard import http
from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import KVManager
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.late_writes.server import RANK_PATH, RANK_POLL_S
from sglang_guard.engine.peer_port import PeerRoute
from sglang_guard.engine.peer_routes import Json
from sglang_guard.events import logger
from sglang_guard.policy.fences import ParkedChunks, Progress, RankFences

LEASE_PATIENCE_S = 10.0  # how long a chunk waits for a lapsed lease to be renewed
_RETRY_S = 0.5
_ABORTED = "Aborted by AbortReq."  # SGLang's words, by which it tells an abort from a fault
_WAKE = object()  # in a queue: look at the parked chunks again


class _ChunkQueue(Protocol):
    def put(self, item: object) -> None: ...


class PrefillFences:
    def __init__(self) -> None:
        self.fences = RankFences()
        self.manager: KVManager | None = None  # known once the scheduler is ready
        self._parked: dict[_ChunkQueue, ParkedChunks[object]] = {}  # each transfer thread has a queue of its own
        self._full = False
        self._failures_before: dict[int, int] = {}  # by thread: the failed writes when it took its chunk

    @hook(f"{compat.QUEUES}:FastQueue.get")
    def get(self, original: Function, queue: _ChunkQueue) -> object:
        """Know which room each transfer thread writes for; keep back chunks that have a fence or no lease."""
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
    def record_failure(self, original: Function, manager: KVManager, *args: Any, **kwargs: Any) -> object:
        """Know of a NIXL write that has failed. Before 0.5.22 the chunk's other writes may then still be running."""
        if transfer.fails_by_record(manager):
            self.fences.write_failed(threading.get_ident())
        return original(manager, *args, **kwargs)

    def serve(self, manager: KVManager) -> None:
        """Answer the bootstrap server from a thread, which works on while the scheduler is busy."""
        self.manager = manager
        arguments = PeerRoute(transfer.bootstrap_url(manager) + RANK_PATH), transfer.place(manager)
        threading.Thread(target=self._follow, args=arguments, name="sglang-guard-fences", daemon=True).start()

    def stop(self, room: int) -> Progress:
        """Fence the room, and say whether this rank has stopped writing for it."""
        assert self.manager is not None
        was_full, self._full = self._full, not self.fences.fence(room)
        if self._full and not was_full:
            logger.warning("sglang-guard: too many rooms are fenced; decode gets no confirmation until some expire.")
        transfer.fail_room(self.manager, room, _ABORTED)
        progress = self.fences.progress(room)
        if progress is Progress.STOPPED and (self._full or transfer.may_still_land(self.manager, room)):
            return Progress.UNSETTLED
        return progress

    def _failed_writes(self) -> int:
        assert self.manager is not None
        return transfer.failed_writes(self.manager)

    @on_error("find a room's leases", False)
    def _has_leases(self, room: int) -> bool:
        assert self.manager is not None
        return self.fences.has_leases(transfer.decodes_of(self.manager, room))

    def _need_not_wait(self, room: int) -> bool:
        return self._has_leases(room) or self.fences.is_fenced(room)

    def _follow(self, route: PeerRoute, rank: str) -> None:
        session = http.session()
        progress: Json = {"rank": rank, "rooms": [], "seen": ("", 0)}
        while True:
            if (answer := self._exchange(session, route, progress)) is None:
                time.sleep(_RETRY_S)
            else:
                progress = {"rank": rank, **answer}
            for queue, parked in list(self._parked.items()):
                if parked.rooms:
                    queue.put(_WAKE)

    @on_error("fence a room", None)
    def _exchange(self, session: requests.Session, route: PeerRoute, progress: Json) -> Json | None:
        asked_at = time.monotonic()
        try:
            response = route.post(session, progress, RANK_POLL_S + 5)
            response.raise_for_status()
        except requests.RequestException:
            return None
        answer = response.json()
        rooms = [(room, self.stop(room).value) for room in answer["rooms"]]
        self.fences.renew(asked_at, answer["leases"])  # only now that the rooms are fenced
        return {"rooms": rooms, "seen": answer["seen"]}
