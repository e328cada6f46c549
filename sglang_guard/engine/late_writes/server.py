"""The fence routes of a prefill worker: decode asks here, and each of prefill's ranks answers here."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

from sglang_guard.engine.hooks import run
from sglang_guard.engine.peer_routes import Changes, Json, NotReady, Route
from sglang_guard.policy.fences import FenceRegistry, Progress
from sglang_guard.policy.notice import MAX_ROOMS
from sglang_guard.policy.releases import FORMAT

PATH = f"/guard/v{FORMAT}/fences"
RANK_PATH = f"{PATH}/rank"
WAIT_S = 0.25
RANK_POLL_S = 1.0  # a rank's leases are up to twice this much shorter than the registry's
_LOOK_AGAIN_S = 0.05
_Room = Annotated[int, Field(strict=True, gt=0, lt=2**63)]


class _FromDecode(BaseModel):
    rooms: list[_Room] = Field(max_length=MAX_ROOMS)
    decode: str | None = Field(default=None, max_length=256)  # who offers a lease
    stamp: tuple[str, Annotated[float, Field(allow_inf_nan=False)]] | None = None


class _FromRank(BaseModel):
    rank: str = Field(max_length=64)
    rooms: list[tuple[_Room, Progress]]
    seen: tuple[str, int]  # the boot and version of the last answer that it has acted on


class FenceServer:
    def __init__(self) -> None:
        self._registry, self._changes = FenceRegistry(), Changes()
        self._counted = False
        self.routes = [Route("POST", PATH, self._ask), Route("POST", RANK_PATH, self._answer)]

    async def _ask(self, body: Json) -> Json:
        """Have every rank fence these rooms, and renew the lease. Reply with how far they have got."""
        asked, registry = _FromDecode.model_validate(body), self._registry
        self._count_ranks()
        if not registry.ask(asked.rooms):
            raise NotReady
        if asked.decode is not None:
            registry.renew(asked.decode, asked.stamp)
        self._changes.announce()

        def is_leased() -> bool:
            return asked.decode is not None and registry.is_leased(asked.decode)

        await self._changes.wait_until(lambda: registry.stopped(asked.rooms) if asked.rooms else is_leased(), WAIT_S)
        return {
            "stopped": registry.stopped(asked.rooms),
            "fenced": registry.fenced(asked.rooms),
            "unsettled": registry.unsettled(asked.rooms),
            "writing": registry.writing(asked.rooms),
            "leased": is_leased(),
            "stamp": registry.stamp(),
        }

    async def _answer(self, body: Json) -> Json:
        """Note a rank's progress, and reply with the rooms for which it has yet to stop, and with the leases."""
        given, registry = _FromRank.model_validate(body), self._registry
        self._count_ranks()
        boot, version = given.seen
        registry.answer(given.rank, version if boot == registry.boot else -1, rooms := dict(given.rooms))
        self._changes.announce()
        patience = _LOOK_AGAIN_S if Progress.WRITING in rooms.values() else RANK_POLL_S
        await self._changes.wait_until(lambda: registry.has_news_for(given.rank), patience)
        seen = registry.boot, registry.version
        return {"rooms": registry.open_for(given.rank), "leases": registry.seconds_left(), "seen": seen}

    def _count_ranks(self) -> None:
        """Once, when all are ready. A rank that replaces another later has a report of its own, and is not one more."""
        if not self._counted:
            schedulers = run.reports("scheduler")
            if not (schedulers and all(report.hooks for report in schedulers)):
                raise NotReady
            self._registry.started_ranks, self._counted = len(schedulers), True
