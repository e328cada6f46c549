"""Serves the peers' routes on prefill's bootstrap port, which every decode can already reach."""

from __future__ import annotations

import functools
import json
from typing import Protocol

from aiohttp import web

from sglang_guard.engine import compat
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import Function, hook
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.late_writes.server import FenceServer
from sglang_guard.engine.peer_abort.server import NoticeServer
from sglang_guard.engine.peer_routes import NotReady, Route


class _Server(Protocol):
    app: web.Application


class BootstrapServer:
    @hook(f"{compat.CONN}:CommonKVBootstrapServer._setup_routes", called_in=compat.CONN)
    def setup_routes(self, original: Function, server: _Server) -> object:
        """Publish prefill's limits; pass notices and fences between the legs."""
        fences = run.current().settings.hold_pages and transfer.can_fence(server)
        for route in [*NoticeServer().routes, *(FenceServer().routes if fences else ())]:
            server.app.router.add_route(route.method, route.path, functools.partial(_serve, route))
        return original(server)


async def _serve(route: Route, request: web.Request) -> web.Response:
    try:
        given = dict(request.query) if route.method == "GET" else json.loads(await request.read())
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        answer = await route.handler(given)
    except (ValueError, RecursionError) as error:
        raise web.HTTPBadRequest(text=str(error)[:200]) from None
    except NotReady:
        raise web.HTTPServiceUnavailable(text="starting") from None
    return web.Response(status=204) if answer is None else web.json_response(answer)
