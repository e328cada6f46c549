"""Prefill's side of "no late writes": stop writing for a room, and say so once no write is under way.

Every write is made by a transfer thread, for the chunk that it last took from its queue. A fenced room is
marked as failed before a thread looks at any further chunk of it, and SGLang skips those.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections import OrderedDict
from typing import Any

import requests

from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.events import logger

RANK_ROUTE = "/guard/v1/fences/rank"
LONG_POLL_S = 10.0
# Decode's addresses may reach prefill after the fence, and the request itself later still.
_LIFETIME_S = 600.0
_MAX_ROOMS = 65536
_LOOK_AGAIN_S = 0.02
_RETRY_S = 0.5


class Fences:
    """One rank's fences. No lock: each side writes its own record before it reads the other's."""

    def __init__(self) -> None:
        self.manager: Any = None
        self._until: OrderedDict[int, float] = OrderedDict()  # by room
        self._writing: dict[int, int | None] = {}  # the room, by thread

    def take(self, get: Function, queue: Any) -> Any:
        thread = threading.get_ident()
        self._writing[thread] = None
        chunk = get(queue)
        room = self._writing[thread] = getattr(chunk, "room", None)
        if room is not None and self._until.get(room, 0) > time.monotonic():
            transfer.fail_room(self.manager, room, "Aborted by AbortReq.")
        return chunk

    def stop(self, room: int) -> bool:
        """Fence the room, and say whether this rank has stopped writing for it."""
        now = time.monotonic()
        self._until[room] = now + _LIFETIME_S
        self._until.move_to_end(room)
        while len(self._until) > _MAX_ROOMS or next(iter(self._until.values())) < now:
            self._until.popitem(last=False)
        transfer.fail_room(self.manager, room, "Aborted by AbortReq.")
        return room not in list(self._writing.values()) and not transfer.may_still_land(self.manager, room)


_fences = Fences()


def serve(manager: Any) -> None:
    """Answer the bootstrap server's requests from a thread, which works on while the scheduler is busy."""
    _fences.manager = manager
    url = transfer.bootstrap_url(manager) + RANK_ROUTE
    threading.Thread(target=_follow, args=(url,), name="sglang-guard-fences", daemon=True).start()


def _follow(url: str) -> None:
    session = requests.Session()
    session.trust_env = False
    rank = secrets.token_hex(8)
    stopped: list[int] = []
    while True:
        try:
            response = session.post(url, json={"rank": rank, "stopped": stopped}, timeout=LONG_POLL_S + 5)
            response.raise_for_status()
            asked = response.json()["rooms"]
            stopped = [room for room in asked if _fences.stop(room)]
            if asked and not stopped:
                time.sleep(_LOOK_AGAIN_S)
        except Exception as error:  # decode holds its pages for as long as this thread is silent
            if not isinstance(error, requests.RequestException):
                logger.exception("sglang-guard: cannot fence a room")
            time.sleep(_RETRY_S)


def _watch(original: Function) -> Function:
    def get(self: Any) -> Any:
        return _fences.take(original, self)

    return get


# Applied before the transfer threads start, since each then waits inside this function.
PATCHES = [
    Patch(
        f"{compat.QUEUES}:FastQueue.get",
        _watch,
        "Know which room each transfer thread writes for; skip fenced rooms",
        ("self",),
    )
]
