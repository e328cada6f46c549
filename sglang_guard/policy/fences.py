"""Prefill's side of held pages. To fence a room is to begin no further write for it."""

from __future__ import annotations

import time
from collections.abc import Iterable

from sglang_guard.policy.table import BoundedTable, Clock

# Decode's addresses may reach prefill after the fence, and the request itself later still.
FENCE_LIFETIME_S = 600.0
MAX_FENCES = 2**18
REQUEST_LIFETIME_S = 30.0  # since decode last asked
MAX_REQUESTS = 16384


class RankFences:
    """The fences of one rank, and the room for which each of its transfer threads is writing.

    There is no lock. A transfer thread records its room and then looks for a fence; the fencing thread records a fence
    and then looks at the rooms. So at least one of them sees the other.
    """

    def __init__(self, clock: Clock = time.monotonic, limit: int = MAX_FENCES) -> None:
        self._fenced: BoundedTable[int, None] = BoundedTable(limit, FENCE_LIFETIME_S, clock)
        self._writing: dict[int, int] = {}  # by thread

    def end_write(self, thread: int) -> None:
        self._writing.pop(thread, None)

    def begin_write(self, thread: int, room: int) -> bool:
        """Say whether the thread may write for this room."""
        self._writing[thread] = room
        return room not in self._fenced

    def fence(self, room: int) -> bool:
        """Say whether the room is now fenced. A full table takes no new fence, since it must not drop a live one."""
        if fits := self._fenced.has_room_for(room):
            self._fenced.put(room, None)
        return fits

    def is_writing(self, room: int) -> bool:
        return room in list(self._writing.values())


class FenceRequests:
    """The rooms that decodes have asked one prefill worker to fence, and which of its ranks have stopped for each."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._stopped: BoundedTable[int, set[str]] = BoundedTable(MAX_REQUESTS, REQUEST_LIFETIME_S, clock)
        self.ranks: set[str] = set()

    def ask(self, rooms: Iterable[int]) -> None:
        for room in rooms:
            self._stopped.put(room, self._stopped.get(room) or set())

    def answer(self, rank: str, stopped: Iterable[int]) -> None:
        self.ranks.add(rank)
        for room in stopped:
            if (ranks := self._stopped.get(room)) is not None:
                ranks.add(rank)

    def open_for(self, rank: str) -> list[int]:
        return [room for room, ranks in self._stopped.items() if rank not in ranks]

    def stopped(self, rooms: Iterable[int], schedulers: int) -> list[int]:
        """Those of the rooms for which every rank has stopped. `schedulers` is how many ranks the worker started."""
        everyone = max(1, schedulers, len(self.ranks))
        return [room for room in rooms if len(self._stopped.get(room) or ()) >= everyone]
