"""The guard on SGLang's HTTP app: /guard/status, readiness, the advertised limit, and held statuses."""

from __future__ import annotations

import json
from typing import Any

import psutil
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sglang_guard import __version__
from sglang_guard.config import CHECKS
from sglang_guard.engine import compat, exchange, patching, run, startup, tenant_setup, warmup
from sglang_guard.engine.exchange import Exchange
from sglang_guard.engine.front import Front
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.events import logger
from sglang_guard.policy.releases import TESTED

_HEALTH = ("/health", "/health_generate")
_GENERATING = frozenset(
    {"/generate", "/invocations", "/vertex_generate", "/api/chat", "/api/generate"}
    | {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"}
)


def install(app: FastAPI) -> None:
    patching.apply([*PATCHES, *(warmup.TENANT_PATCHES if tenant_setup.is_on() else [])])
    app.add_api_route("/guard/status", status, methods=["GET"], response_model=None)
    # Innermost: behind the API key, and after a compressed body has been unpacked.
    app.user_middleware.append(Middleware(GuardMiddleware))


def _front() -> Front:
    return Front.of(compat.upstream(compat.HTTP, "get_global_state")().tokenizer_manager)


def _tokenizers() -> list[run.Report]:
    return [report for report in run.reports("tokenizer") if psutil.pid_exists(report.pid)]


async def status() -> dict[str, Any]:
    """Versions, settings, limits and the active hooks of each process."""
    settings, limits = run.current().settings, run.limits()
    return {
        "version": __version__,
        "sglang_version": compat.version(),
        "sglang_tested": compat.version() in TESTED,
        "role": limits.role,
        "settings": settings.model_dump(mode="json"),
        "enforcing": {check: settings.enforces(check) for check in CHECKS},
        "pool_tokens": limits.pool,
        "capacity_tokens": limits.capacity,
        "context_tokens": limits.context,
        "input_limit_tokens": limits.input_limit,
        "pool_short": limits.short,
        "public_prefix_tokens": tenants.boundaries.lengths if (tenants := _front().tenants) else [],
        "processes": [
            {"kind": report.kind, "pid": report.pid, "remote": report.node > 0, "hooks": report.hooks}
            for report in [*_tokenizers(), *run.reports("scheduler")]
        ],
    }


class GuardMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._settings = run.current().settings
        self._hold = self._settings.enforces("admission") or self._settings.enforces("receipt")
        self._ready = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", "")) if scope["type"] == "http" else ""
        current = Exchange(scope, receive, send, _tell_peer, self._hold) if path in _GENERATING else None
        # Set for every request, since a server may hand one request's context on to the next on a connection.
        # The health handler builds its own request and reads no body.
        marks = exchange.current.set(current), exchange.internal.set(path in _HEALTH or warmup.is_signed(scope))
        try:
            if current is not None:
                await self._app(scope, current.receive, current.send)
                if current.hung_up:
                    _tell_peer(current, 400)
            elif path in _HEALTH and not self._is_ready():
                waiting = {"error": "a tokenizer worker has not confirmed its hooks"}
                await JSONResponse(waiting, 503)(scope, receive, send)
            elif path.startswith("/v1/models") and self._clamps():
                await self._app(scope, receive, _advertising(run.limits().input_limit, send))
            else:
                await self._app(scope, receive, send)
        except Exception:
            if current is None or not await _answer_failure(current):
                raise
        finally:
            exchange.current.reset(marks[0])
            exchange.internal.reset(marks[1])

    def _clamps(self) -> bool:
        return self._settings.pool == "clamp" and self._settings.enforces("pool") and run.limits().short

    def _is_ready(self) -> bool:
        self._ready = self._ready or len(_tokenizers()) >= run.current().tokenizers
        return self._ready


async def _answer_failure(failed: Exchange) -> bool:
    """Say whether a refusal has gone out in place of the handler's exception."""
    if failed.refusal is None:
        _tell_peer(failed, 500)
    await failed.answer_refusal()
    return failed.replaced


def _tell_peer(refused: Exchange, status: int) -> None:
    if refused.body is not None:  # otherwise it reached the engine, and its ticket has told the peer
        body, refused.body = refused.body, None
        try:
            _front().tell_peer_of(body, status)
        except Exception:  # the client's own answer must still go out
            logger.exception("sglang-guard: cannot tell the other leg of a refusal")


def _advertising(limit: int, send: Send) -> Send:
    """Pass on a model list, or one model's card, with the real limit as max_model_len."""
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


def _guard_workers(original: Function) -> Function:
    def uvicorn_run(app: Any, *args: Any, **kwargs: Any) -> Any:
        return original(startup.WORKER_APP if app == run.current().worker_app else app, *args, **kwargs)

    return uvicorn_run


PATCHES = [
    *warmup.PATCHES,
    Patch(f"{compat.HTTP}:uvicorn.run", _guard_workers, "Start each tokenizer worker guarded", ("app",)),
]
