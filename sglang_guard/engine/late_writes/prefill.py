"""Prefill's side of held pages: stop writing for a room when decode asks, and say so once no write is under way.

Every write is made by a transfer thread, for the chunk that it last took from its queue. A fenced room is
marked as failed before a thread looks at any further chunk of it, and SGLang skips a failed room's chunks.
"""

from __future__ import annotations

import secrets
import threading
import time

import requests

from sglang_guard import http
from sglang_guard.engine import compat
from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.compat.protocols import KVManager
from sglang_guard.engine.late_writes.server import RANK_PATH
from sglang_guard.engine.peer_routes import LONG_POLL_S
from sglang_guard.events import logger
from sglang_guard.policy.fences import RankFences

_LOOK_AGAIN_S = 0.02
_RETRY_S = 0.5
_ABORTED = "Aborted by AbortReq."  # SGLang's words, by which it tells an abort from a fault


class PrefillFences:
    def __init__(self) -> None:
        self.fences = RankFences()
        self.manager: KVManager | None = None  # known once the scheduler is ready
        self._full = False

    @hook(f"{compat.QUEUES}:FastQueue.get")
    def get(self, original: Function, queue: object) -> object:
        """Know which room each transfer thread writes for, and skip fenced rooms."""
        thread = threading.get_ident()
        self.fences.end_write(thread)
        chunk = original(queue)
        room = getattr(chunk, "room", None)
        if room is not None and not self.fences.begin_write(thread, room) and self.manager is not None:
            transfer.fail_room(self.manager, room, "Decode has given up this room's pages.")
        return chunk

    def serve(self, manager: KVManager) -> None:
        """Answer the bootstrap server from a thread, which works on while the scheduler is busy."""
        self.manager = manager
        url = transfer.bootstrap_url(manager) + RANK_PATH
        threading.Thread(target=self._follow, args=(url,), name="sglang-guard-fences", daemon=True).start()

    def stop(self, room: int) -> bool:
        """Fence the room, and say whether this rank has stopped writing for it."""
        assert self.manager is not None
        was_full, self._full = self._full, not self.fences.fence(room)
        if self._full and not was_full:
            logger.warning("sglang-guard: too many rooms are fenced; decode gets no confirmation until some expire.")
        transfer.fail_room(self.manager, room, _ABORTED)
        return not (self._full or self.fences.is_writing(room) or transfer.may_still_land(self.manager, room))

    def _follow(self, url: str) -> None:
        session, rank = http.session(), secrets.token_hex(8)
        stopped: list[int] = []
        while True:
            if (answer := self._exchange(session, url, rank, stopped)) is None:
                time.sleep(_RETRY_S)
            else:
                stopped = answer

    @on_error("fence a room", None)
    def _exchange(self, session: requests.Session, url: str, rank: str, stopped: list[int]) -> list[int] | None:
        try:
            response = session.post(url, json={"rank": rank, "stopped": stopped}, timeout=LONG_POLL_S + 5)
            response.raise_for_status()
        except requests.RequestException:
            return None
        asked = response.json()["rooms"]
        stopped = [room for room in asked if self.stop(room)]
        if asked and not stopped:
            time.sleep(_LOOK_AGAIN_S)
        return stopped
