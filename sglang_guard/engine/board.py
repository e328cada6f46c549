"""The notice board on prefill's bootstrap server: prefill's limits, and each leg's recent refusals.

Only decode knows its peer's address, so both legs post here and follow the feed. The routes are new ones,
because an unknown key in /route breaks a stock decode.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import time
from collections import deque
from dataclasses import asdict
from typing import Any

from aiohttp import web

from sglang_guard.engine import compat, run
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.fence_board import FenceBoard
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.policy.notice import LIFETIME_S, Notice

ROUTE = "/guard/v1/notices"
LONG_POLL_S = 10.0
_MAX_NOTICES = 4096


class Board:
    def __init__(self) -> None:
        self._boot = secrets.token_hex(8)  # tells followers that this is a new process
        self._notices: deque[tuple[int, float, Notice]] = deque(maxlen=_MAX_NOTICES)
        self._count = 0
        self._posted = asyncio.Event()
        self._node: dict[str, Any] | None = None

    async def post(self, request: web.Request) -> web.Response:
        try:
            notice = Notice.parse(await request.json())
        except (ValueError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not a notice: {type(error).__name__}") from None
        self._count += 1
        self._notices.append((self._count, time.monotonic(), notice))
        self._posted.set()
        self._posted = asyncio.Event()
        return web.Response(status=204)

    async def follow(self, request: web.Request) -> web.Response:
        """Answer with the notices after a cursor, waiting for one if there is none."""
        node = self._describe()
        after = 0
        if request.query.get("boot") == self._boot:
            try:
                after = int(request.query.get("after", ""))
            except ValueError:
                raise web.HTTPBadRequest(text="after must be a number") from None
            if after == self._count:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._posted.wait(), LONG_POLL_S)
        oldest = time.monotonic() - LIFETIME_S
        fresh = []
        for number, posted, notice in reversed(self._notices):
            if number <= after or posted < oldest:
                break
            fresh.append(asdict(notice))
        return web.json_response({"boot": self._boot, "after": self._count, "node": node, "notices": fresh})

    def _describe(self) -> dict[str, Any]:
        if self._node is None:
            schedulers, tokenizers = run.reports("scheduler"), run.reports("tokenizer")
            if not (tokenizers and schedulers and all(report.limits for report in schedulers)):
                raise web.HTTPServiceUnavailable(text="starting")
            binding = run.current().settings.enforces("admission") and not tokenizers[0].truncates
            self._node = {
                "input_limit": run.limits().input_limit,
                "refuses_longer": binding,
                "traits": tokenizers[0].traits,
            }
        return self._node


def _add_routes(original: Function) -> Function:
    def _setup_routes(self: Any) -> Any:
        board = Board()
        self.app.router.add_get(ROUTE, board.follow)
        self.app.router.add_post(ROUTE, board.post)
        if run.current().settings.hold_pages and transfer.can_fence(self):
            FenceBoard().add_routes(self.app)
        return original(self)

    return _setup_routes


PATCHES = [
    Patch(
        f"{compat.CONN}:CommonKVBootstrapServer._setup_routes",
        _add_routes,
        "Publish prefill's limits; pass refusals and fences between the legs",
        ("self",),
        called_in=compat.CONN,
    )
]
