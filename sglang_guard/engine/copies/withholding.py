"""Prefill withholds one write, for a drill's room that the holder of the admin key has named.

A chunk loses its last page on its way to the transfer thread. The receipt has counted that page and the digest has read
it, and the transport reports success for the rest. To decode this is a write that was lost.
"""

from __future__ import annotations

import threading
from typing import Any

from sglang_guard import drill_rooms, metrics
from sglang_guard.engine import compat
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.events import logger
from sglang_guard.policy.table import BoundedTable

_MAX_ROOMS = 64
_LIFETIME_S = 3600.0  # a drill's request may wait behind real traffic


class Withholder:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._rooms: BoundedTable[int, bool] = BoundedTable(_MAX_ROOMS, _LIFETIME_S)
        self._lock = threading.Lock()  # a transfer thread puts back a chunk that has to wait

    def withhold(self, room: int) -> None:
        with self._lock:
            self._rooms.put(room, True)

    @hook(f"{compat.QUEUES}:FastQueue.put")
    def put(self, original: Function, queue: object, item: object) -> object:
        """With --guard-drills on, take one page out of a chunk of a drill's request."""
        if drill_rooms.is_drill(getattr(item, "room", None)):
            self._shorten(item)
        return original(queue, item)

    @on_error("withhold a drill's write", None)
    def _shorten(self, chunk: Any) -> None:
        # A chunk must keep a page: with NIXL, decode may wait for the notification that travels with its write.
        if (kept := len(chunk.prefill_kv_indices) - 1) < 1:
            return
        with self._lock:
            if not self._rooms.pop(chunk.room):
                return
        first = chunk.index_slice.start
        chunk.prefill_kv_indices, chunk.index_slice = chunk.prefill_kv_indices[:kept], slice(first, first + kept)
        self._rank.count(metrics.DRILL_HANDOFFS, drill_rooms.WITHHELD)
        logger.info("sglang-guard: withheld one page of the drill's request in room %d", chunk.room)
