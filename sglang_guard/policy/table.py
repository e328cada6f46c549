"""The bounded table behind everything that the guard remembers."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Clock = Callable[[], float]  # monotonic seconds
_K = TypeVar("_K")
_V = TypeVar("_V")


class BoundedTable(Generic[_K, _V]):
    """Forgets an entry `lifetime` seconds after it was last put, and the oldest entry when there are too many.

    One thread may write while others call `get` or use `in`.
    """

    def __init__(self, limit: int, lifetime: float = math.inf, clock: Clock = time.monotonic) -> None:
        self._limit, self._lifetime, self._clock = limit, lifetime, clock
        self._entries: OrderedDict[_K, tuple[float, _V]] = OrderedDict()

    def put(self, key: _K, value: _V) -> None:
        self._entries[key] = self._clock() + self._lifetime, value
        self._entries.move_to_end(key)
        if len(self) > self._limit:
            self._entries.popitem(last=False)

    def has_room_for(self, key: _K) -> bool:
        """Whether putting this key would leave every live entry in place."""
        return key in self or len(self) < self._limit

    def get(self, key: _K) -> _V | None:
        entry = self._entries.get(key)
        return entry[1] if entry and entry[0] > self._clock() else None

    def pop(self, key: _K) -> _V | None:
        entry = self._entries.pop(key, None)
        return entry[1] if entry and entry[0] > self._clock() else None

    def items(self) -> list[tuple[_K, _V]]:
        """Oldest first."""
        self._drop_expired()
        return [(key, value) for key, (_, value) in self._entries.items()]

    def __contains__(self, key: _K) -> bool:
        entry = self._entries.get(key)
        return entry is not None and entry[0] > self._clock()

    def __len__(self) -> int:
        self._drop_expired()
        return len(self._entries)

    def _drop_expired(self) -> None:
        now = self._clock()
        while self._entries and next(iter(self._entries.values()))[0] <= now:
            self._entries.popitem(last=False)
