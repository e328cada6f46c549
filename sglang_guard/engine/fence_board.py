"""The fences on prefill's bootstrap server: decode asks here, and each of prefill's ranks answers here."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from aiohttp import web

from sglang_guard.engine import run
from sglang_guard.engine.fence import LONG_POLL_S, RANK_ROUTE
from sglang_guard.policy.notice import MAX_ROOMS, is_room

ROUTE = "/guard/v1/fences"
WAIT_S = 0.25
_LIFETIME_S = 30.0  # since decode last asked; a rank keeps its fence for longer
_MAX_OPEN = 16384


async def _read(request: web.Request, key: str, most: int) -> tuple[Any, list[int]]:
    try:
        data = await request.json()
        rooms = data[key]
        if isinstance(rooms, list) and len(rooms) <= most and all(map(is_room, rooms)):
            return data, rooms
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise web.HTTPBadRequest(text=f"expected a list of up to {most} rooms in '{key}'")


class FenceBoard:
    def __init__(self) -> None:
        self._rooms: OrderedDict[int, tuple[float, set[str]]] = OrderedDict()  # when asked, and who has stopped
        self._ranks: set[str] = set()
        self._schedulers = 0
        self._changed = asyncio.Event()

    def add_routes(self, app: web.Application) -> None:
        app.router.add_post(ROUTE, self.ask)
        app.router.add_post(RANK_ROUTE, self.answer)

    async def ask(self, request: web.Request) -> web.Response:
        """Have every rank fence these rooms. Reply with those for which all have stopped writing."""
        _, rooms = await _read(request, "rooms", MAX_ROOMS)
        now = time.monotonic()
        self._forget(now)
        answers = {}
        for room in rooms:
            answers[room] = self._rooms.pop(room, (now, set()))[1]
            self._rooms[room] = now, answers[room]
        self._announce()
        if not self._schedulers or len(self._ranks) < self._schedulers:
            self._schedulers = len(run.reports("scheduler"))

        def stopped() -> list[int]:
            everyone = max(1, self._schedulers, len(self._ranks))
            return [room for room, ranks in answers.items() if len(ranks) >= everyone]

        await self._wait(stopped, WAIT_S)
        return web.json_response({"stopped": stopped()})

    async def answer(self, request: web.Request) -> web.Response:
        """Note where a rank has stopped, and reply with the rooms that it has yet to answer for."""
        data, rooms = await _read(request, "stopped", _MAX_OPEN + MAX_ROOMS)
        rank = str(data.get("rank"))[:32]
        self._ranks.add(rank)
        for room in self._rooms.keys() & rooms:
            self._rooms[room][1].add(rank)
        self._announce()

        def open_rooms() -> list[int]:
            self._forget(time.monotonic())
            return [room for room, (_, ranks) in self._rooms.items() if rank not in ranks]

        await self._wait(open_rooms, LONG_POLL_S)
        return web.json_response({"rooms": open_rooms()})

    def _forget(self, now: float) -> None:
        while self._rooms and (len(self._rooms) > _MAX_OPEN or next(iter(self._rooms.values()))[0] < now - _LIFETIME_S):
            self._rooms.popitem(last=False)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(asyncio.TimeoutError):
            while not done():
                await asyncio.wait_for(self._changed.wait(), deadline - time.monotonic())
