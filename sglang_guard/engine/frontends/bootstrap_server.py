"""Serves the peers' routes on prefill's bootstrap port, which every decode can already reach."""

from __future__ import annotations

import functools
from typing import Protocol

from aiohttp import web

from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.late_writes.server import FenceServer
from sglang_guard.engine.peer_abort.server import NoticeServer
from sglang_guard.engine.peer_routes import Route


class _Server(Protocol):
    app: web.Application


def routes(can_fence: bool) -> list[Route]:
    return [*NoticeServer().routes, *(FenceServer().routes if can_fence and run.current().settings.hold_pages else ())]


class BootstrapServer:
    @hook(f"{compat.CONN}:CommonKVBootstrapServer._setup_routes", called_in=compat.CONN)
    def setup_routes(self, original: Function, server: _Server) -> object:
        """Publish prefill's limits; pass notices and fences between the legs."""
        for route in routes(transfer.can_fence(server)):
            server.app.router.add_route(route.method, route.path, functools.partial(_serve, route))
        return original(server)


async def _serve(route: Route, request: web.Request) -> web.Response:
    authorization = request.headers.get("Authorization", "")
    status, headers, text = await route.answer(request.query, await request.read(), authorization)
    return web.Response(status=status, headers=headers, text=text)
