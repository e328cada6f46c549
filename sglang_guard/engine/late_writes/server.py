"""The fence routes of a prefill worker: decode asks here, and each of prefill's ranks answers here."""

from __future__ import annotations

from sglang_guard.engine.boot import run
from sglang_guard.engine.peer_routes import LONG_POLL_S, Changes, Json, Route
from sglang_guard.policy.fences import MAX_REQUESTS, FenceRequests
from sglang_guard.policy.notice import MAX_ROOMS, is_room

PATH, RANK_PATH = "/guard/v1/fences", "/guard/v1/fences/rank"
WAIT_S = 0.25


class FenceServer:
    def __init__(self) -> None:
        self._requests, self._changes = FenceRequests(), Changes()
        self._schedulers = 0
        self.routes = [Route("POST", PATH, self._ask), Route("POST", RANK_PATH, self._answer)]

    async def _ask(self, body: Json) -> Json:
        """Have every rank fence these rooms. Reply with those for which all have stopped writing."""
        rooms = _rooms(body, "rooms", MAX_ROOMS)
        self._requests.ask(rooms)
        self._changes.announce()
        if not self._schedulers or len(self._requests.ranks) < self._schedulers:
            self._schedulers = len(run.reports("scheduler"))
        await self._changes.wait_until(lambda: self._requests.stopped(rooms, self._schedulers), WAIT_S)
        return {"stopped": self._requests.stopped(rooms, self._schedulers)}

    async def _answer(self, body: Json) -> Json:
        """Note where a rank has stopped, and reply with the rooms that it has yet to answer for."""
        rank = str(body.get("rank"))[:32]
        self._requests.answer(rank, _rooms(body, "stopped", MAX_REQUESTS))
        self._changes.announce()
        await self._changes.wait_until(lambda: self._requests.open_for(rank), LONG_POLL_S)
        return {"rooms": self._requests.open_for(rank)}


def _rooms(body: Json, key: str, most: int) -> list[int]:
    rooms = body.get(key)
    if not (isinstance(rooms, list) and len(rooms) <= most and all(map(is_room, rooms))):
        raise ValueError(f"expected a list of up to {most} rooms in '{key}'")
    return rooms
