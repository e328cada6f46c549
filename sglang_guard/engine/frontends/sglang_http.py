"""The guard on SGLang's HTTP server: its own routes, readiness, the advertised limit, and held statuses."""

from __future__ import annotations

import asyncio
import functools
import json

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sglang_guard.engine import compat, status
from sglang_guard.engine.frontends import held_response, operator_routes, relayed
from sglang_guard.engine.frontends.held_response import HeldResponse
from sglang_guard.engine.frontends.tokenizer import TokenizerGuard
from sglang_guard.engine.frontends.warmups import is_signed
from sglang_guard.engine.hooks import calls, commands, run
from sglang_guard.engine.hooks.calls import is_internal
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.tenants import callers, keys
from sglang_guard.engine.upstream_fixes.bad_values import refusal_for_body

WORKER_APP = "sglang_guard.engine.processes.tokenizer_worker:app"

_HEALTH = ("/health", "/health_generate")
_GENERATING = frozenset(
    {"/generate", "/invocations", "/vertex_generate", "/api/chat", "/api/generate"}
    | {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"}
)


def add_to(app: FastAPI) -> None:
    operator_routes.add(app, lambda command, argument: commands.send(_guard().intake.send, command, argument))
    # Innermost: behind the API key, and after a compressed body has been unpacked.
    app.user_middleware.append(Middleware(GuardMiddleware))


def _guard() -> TokenizerGuard:
    guard: TokenizerGuard = compat.upstream(compat.HTTP, "get_global_state")().tokenizer_manager._guard
    return guard


class TokenizerWorkers:
    @hook(f"{compat.HTTP}:uvicorn.run")
    def uvicorn_run(self, original: Function, app: object, *args: object, **kwargs: object) -> object:
        """With several tokenizer workers, make each import the guarded app."""
        return original(WORKER_APP if app == run.current().worker_app else app, *args, **kwargs)


class GuardMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._settings = run.current().settings
        self._ready = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, _taking_revisions(send) if self._settings.watch else send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")) if scope["type"] == "http" else ""
        caller, trace = self._guard.tenants.callers.of(scope["headers"], path), calls.trace_of(scope["headers"])
        send = keys.untagging(caller, send)
        response = HeldResponse(scope, receive, send, self._holds(), _tell_peer) if path in _GENERATING else None
        calls.trace.set(trace._replace(tenant=caller.pseudonym) if caller.pseudonym else trace)
        # Set for every request, since a server may hand one request's context on to the next on a connection.
        # The health handler builds its own request and reads no body.
        internal = path in _HEALTH or is_signed(scope["headers"])
        before = held_response.current.set(response), is_internal.set(internal), callers.current.set(caller)
        try:
            if response is not None:
                await self._generate(scope, response)
            elif path in _HEALTH and not self._is_ready():
                waiting = {"error": "a tokenizer worker has not confirmed its hooks"}
                await JSONResponse(waiting, 503)(scope, receive, send)
            elif path in _HEALTH and status.is_past_bound():
                await JSONResponse({"error": status.PAST_BOUND}, 503)(scope, receive, send)
            elif path.startswith("/v1/models") and self._clamps():
                await self._app(scope, receive, _advertising(run.limits().input_limit, send))
            else:
                await self._app(scope, receive, send)
        finally:
            held_response.current.reset(before[0])
            is_internal.reset(before[1])
            callers.current.reset(before[2])

    async def _generate(self, scope: Scope, response: HeldResponse) -> None:
        try:
            await self._app(scope, response.receive, response.send)
            if response.hung_up:
                response.tell_peer(400)
        except Exception as error:
            status_code = 500
            if (refusal := refusal_for_body(error)) is not None:
                calls.report(None, refusal, enforced := self._settings.enforces("admission"))
                if enforced:
                    response.refuse(refusal)
                    status_code = refusal.status_code
            response.tell_peer(status_code)
            await response.answer_refusal()
            if not response.replaced:
                raise

    def _holds(self) -> bool:
        """Whether a status waits for the front end's checks. Not while the tokenizer is paused, which may last long."""
        return self._settings.enforces("admission") and not self._guard.manager.is_pause

    @functools.cached_property
    def _guard(self) -> TokenizerGuard:
        return _guard()

    def _clamps(self) -> bool:
        return self._settings.pool == "clamp" and self._settings.enforces("pool") and run.limits().short

    def _is_ready(self) -> bool:
        self._ready = self._ready or status.is_confirmed()
        return self._ready


def _tell_peer(body: bytes, status: int) -> None:
    _guard().intake.tell_of_early_refusal(body, status)


def _taking_revisions(send: Send) -> Send:
    """Listen for revisions once the server has started. Only then has this process both a loop and a tokenizer."""

    async def pass_on(message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            relayed.listen(_guard().intake.send, _guard().report, asyncio.get_running_loop().call_soon_threadsafe)
        await send(message)

    return pass_on


def _advertising(limit: int, send: Send) -> Send:
    """Pass on a model list, or one model's card, with the real limit as max_model_len.

    This is one worker's limit. A pair serves only the lower of its two, and sglang-router's own list gives none.
    """
    start: Message = {}
    body = bytearray()

    async def edit(message: Message) -> None:
        start.update(message if message["type"] == "http.response.start" else {})
        body.extend(message.get("body", b""))
        if start["status"] != 200:
            await send(message)
        elif message["type"] == "http.response.body" and not message.get("more_body"):
            listing = json.loads(body)
            for card in listing.get("data", [listing]):
                if card.get("max_model_len") is not None:
                    card["max_model_len"] = limit
            edited = JSONResponse(listing)
            await send({**start, "headers": edited.raw_headers})
            await send({**message, "body": edited.body})

    return edit
