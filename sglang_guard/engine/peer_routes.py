"""The routes through which workers talk to each other, apart from any web framework."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

LONG_POLL_S = 10.0
Json = Mapping[str, Any]


class NotReady(Exception):
    """The worker is still starting. The caller gets 503."""


@dataclass(frozen=True)
class Route:
    """The handler takes a GET's query or a POST's body, and raises ValueError for a 400. None is answered with 204."""

    method: str
    path: str
    handler: Callable[[Json], Awaitable[Json | None]]


class Changes:
    """Lets a long poll sleep until another request has changed something."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(asyncio.TimeoutError):
            while not done():
                await asyncio.wait_for(self._event.wait(), deadline - time.monotonic())
