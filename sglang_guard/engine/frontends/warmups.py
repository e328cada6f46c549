"""Telling SGLang's own warm-ups and health checks from clients' requests.

They skip the transfer by setting an ordinary request field. A client could set it too, and be answered from pages that
nobody wrote. So the guard decides by where a request came from, and never by its id or its content.
"""

from __future__ import annotations

import contextvars
import hmac
import inspect
from collections.abc import Iterable
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.calls import is_internal
from sglang_guard.engine.hooks.patching import Function, hook

HEADER = "x-sglang-guard-warmup"
_RAW_HEADER = HEADER.encode()
_warming = contextvars.ContextVar("guard_warming", default="")  # this server's URL, in the warm-up's thread


def is_signed(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    for name, value in headers:
        if name == _RAW_HEADER:
            return hmac.compare_digest(value, run.current().token.encode())
    return False


class Warmups:
    @hook(f"{compat.HTTP}:_send_disaggregation_warmup_requests", called_in=compat.HTTP)
    async def send_warmup(self, original: Function, *args: object, **kwargs: object) -> object:
        """Sign a prefill's or decode's start-up warm-up with a secret of this launch."""
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["headers"] = {**call.arguments["headers"], HEADER: run.current().token}
        return await original(*call.args, **call.kwargs)

    @hook(f"{compat.HTTP}:execute_warmups", called_in=compat.HTTP)
    async def execute_warmups(self, original: Function, *args: object, **kwargs: object) -> object:
        """Let --warmups skip the transfer."""
        before = is_internal.set(True)
        try:
            return await original(*args, **kwargs)
        finally:
            is_internal.reset(before)

    @hook(f"{compat.HTTP}:_wait_and_warmup")
    def wait_and_warmup(self, original: Function, server_args: ServerArgs, *args: object, **kwargs: object) -> object:
        """Note which thread runs an ordinary server's warm-up, which has no tenant."""
        before = _warming.set(f"{server_args.url()}/")
        try:
            return original(server_args, *args, **kwargs)
        finally:
            _warming.reset(before)

    @hook(f"{compat.HTTP}:requests.post", called_in=compat.HTTP)
    def post(self, original: Function, url: object, *args: object, **kwargs: Any) -> object:
        """Sign an ordinary server's warm-up with a secret of this launch.

        SGLang makes its headers and posts them in one function, so only the post can be wrapped.
        """
        if (own := _warming.get()) and str(url).startswith(own):
            kwargs["headers"] = {**(kwargs.get("headers") or {}), HEADER: run.current().token}
        return original(url, *args, **kwargs)
