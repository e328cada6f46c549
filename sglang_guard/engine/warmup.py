"""Telling SGLang's own warm-ups from clients' requests, by where they come from."""

from __future__ import annotations

import contextvars
import hmac
import inspect
from typing import Any

from starlette.types import Scope

from sglang_guard.engine import compat, exchange, run
from sglang_guard.engine.patching import Function, Patch

_HEADER = b"x-sglang-guard-warmup"
_warming: contextvars.ContextVar[str] = contextvars.ContextVar("guard_warming", default="")  # this server's URL


def is_signed(scope: Scope) -> bool:
    for name, value in scope.get("headers", ()):
        if name == _HEADER:
            return hmac.compare_digest(value, run.current().token.encode())
    return False


def _sign_warmup(original: Function) -> Function:
    async def _send_disaggregation_warmup_requests(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["headers"] = {
            **call.arguments["headers"],
            _HEADER.decode(): run.current().token,
        }
        return await original(*call.args, **call.kwargs)

    return _send_disaggregation_warmup_requests


def _note_warmup(original: Function) -> Function:
    def _wait_and_warmup(server_args: Any, *args: Any, **kwargs: Any) -> Any:
        mark = _warming.set(f"{server_args.url()}/")
        try:
            return original(server_args, *args, **kwargs)
        finally:
            _warming.reset(mark)

    return _wait_and_warmup


def _sign_post(original: Function) -> Function:
    """An ordinary server's warm-up makes its headers and posts them in one function. Only the post can be wrapped."""

    def post(url: Any, *args: Any, **kwargs: Any) -> Any:
        if (own := _warming.get()) and str(url).startswith(own):
            kwargs["headers"] = {**(kwargs.get("headers") or {}), _HEADER.decode(): run.current().token}
        return original(url, *args, **kwargs)

    return post


def _trust_warmups(original: Function) -> Function:
    async def execute_warmups(*args: Any, **kwargs: Any) -> Any:
        mark = exchange.internal.set(True)
        try:
            return await original(*args, **kwargs)
        finally:
            exchange.internal.reset(mark)

    return execute_warmups


PATCHES = [
    Patch(
        f"{compat.HTTP}:_send_disaggregation_warmup_requests",
        _sign_warmup,
        "Sign the start-up warm-up with a secret of this launch",
        keywords=("headers",),
        called_in=compat.HTTP,
    ),
    Patch(
        f"{compat.HTTP}:execute_warmups",
        _trust_warmups,
        "Let --warmups skip the transfer",
        called_in=compat.HTTP,
    ),
]
TENANT_PATCHES = [
    Patch(f"{compat.HTTP}:_wait_and_warmup", _note_warmup, "With tenants: know the warm-up's thread", ("server_args",)),
    Patch(
        f"{compat.HTTP}:requests.post",
        _sign_post,
        "With tenants: sign an ordinary server's warm-up, which has no tenant",
        ("url",),
        called_in=compat.HTTP,
    ),
]
