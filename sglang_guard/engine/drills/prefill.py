"""Prefill withholds one write, for a drill's room that the holder of the admin key has named."""

from __future__ import annotations

from sglang_guard.engine.rank import Rank
from sglang_guard.policy.table import BoundedTable

_MAX_ROOMS = 64
_LIFETIME_S = 60.0


class Withholder:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._rooms: BoundedTable[int, None] = BoundedTable(_MAX_ROOMS, _LIFETIME_S)

    def withhold(self, room: int) -> None:
        self._rooms.put(room, None)
