"""What one prefill rank may write: its fences and leases, which exchange.py explains."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from sglang_guard.policy.exchange import Answer, Notice, Writes
from sglang_guard.policy.table import BoundedTable, Clock

# Decode's addresses may reach prefill after the fence, and the request itself later still. Prefill writes nothing for a
# room during this time, so a router must not reuse rooms.
FENCE_LIFETIME_S = 600.0
MAX_FENCES = 2**18
_MAX_DECODES = 2**16
_Chunk = TypeVar("_Chunk")


class RankFences:
    """The fences and leases of one rank, and the room for which each of its transfer threads is writing.

    A fence needs no lock. A transfer thread records its room and then looks for a fence; the fencing thread records a
    fence and then looks at the rooms. So at least one of them sees the other.
    """

    def __init__(self, clock: Clock = time.monotonic, limit: int = MAX_FENCES) -> None:
        self._clock = clock
        self._fenced: BoundedTable[int, None] = BoundedTable(limit, FENCE_LIFETIME_S, clock)
        self._lease_ends: BoundedTable[str, float] = BoundedTable(_MAX_DECODES)  # by decode rank
        self._writing: dict[int, int] = {}  # by thread
        self._failed: BoundedTable[int, None] = BoundedTable(limit, FENCE_LIFETIME_S, clock)
        self._noting_failure = threading.Lock()
        self._full_until = -math.inf
        self._reported: frozenset[int] = frozenset()

    def write_failed(self, thread: int) -> None:
        """Call this before end_write(), so that the room never looks stopped."""
        if (room := self._writing.get(thread)) is not None:
            with self._noting_failure:
                self._failed.put(room, None)

    def end_write(self, thread: int) -> None:
        self._writing.pop(thread, None)

    def begin_write(self, thread: int, room: int) -> bool:
        """Record this thread's room, and say whether it is free of a fence. Check the room's leases before this."""
        self._writing[thread] = room
        return room not in self._fenced

    def take(self, notices: Iterable[Notice], answer: Answer) -> list[int]:
        """Fence the rooms that these notices give up, and only then take the answer's leases. Returns those rooms."""
        rooms = [room for notice in notices if not notice.status for room in notice.rooms]
        for room in rooms:
            if self._fenced.has_room_for(room):
                self._fenced.put(room, None)
            else:  # no live fence may be dropped, so this rank reports that it cannot fence for a fence's lifetime
                self._full_until = self._clock() + FENCE_LIFETIME_S
        # Leases count from when this rank asked, since it cannot know how long the answer was on its way.
        for decode, seconds in answer.leases.items():
            self._lease_ends.put(decode, max(answer.stamp + seconds, self._lease_ends.get(decode) or -math.inf))
        return rooms

    def is_fenced(self, room: int) -> bool:
        return room in self._fenced

    def writes(self, may_still_land: Callable[[], Iterable[int]] = tuple) -> Writes:
        """What this rank reports to the hub. `may_still_land` gives the rooms of failed writes that SGLang knows of."""
        in_hand = list(self._writing.values())  # a write may outlast its fence
        writing = self._reported = frozenset(room for room in in_hand if room in self._reported or self.is_fenced(room))
        with self._noting_failure:
            failed = [room for room, _ in self._failed.items()]
        unsettled = writing.union(filter(self.is_fenced, [*failed, *may_still_land()]))
        return Writes(self._clock() >= self._full_until, unsettled, writing)

    def has_leases(self, decodes: Iterable[str]) -> bool:
        """Whether all these decode ranks permit a write. One that has never offered a lease, as on stock, does."""
        now = self._clock()
        return all((end := self._lease_ends.get(decode)) is None or now < end for decode in decodes)


class ParkedChunks(Generic[_Chunk]):
    """One transfer thread's chunks that wait for a lease. They keep their order, and hold up no other room's."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self.rooms: dict[int, tuple[float, deque[_Chunk]]] = {}  # by room: when it was parked, and its chunks

    def park(self, room: int, chunk: _Chunk) -> None:
        self.rooms.setdefault(room, (self._clock(), deque()))[1].append(chunk)

    def take(self, may_go: Callable[[int], bool], patience: float) -> tuple[int, _Chunk] | None:
        """The next chunk of a room that may go on, or that has waited for too long."""
        for room, (since, chunks) in self.rooms.items():
            if may_go(room) or self._clock() - since >= patience:
                chunk = chunks.popleft()
                if not chunks:
                    del self.rooms[room]
                return room, chunk
        return None
