"""Telling SGLang's own warm-ups and health checks from clients' requests, by where they come from."""

from __future__ import annotations

import contextvars
import hmac
import inspect
from collections.abc import Iterable
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, hook

HEADER = "x-sglang-guard-warmup"
_RAW_HEADER = HEADER.encode()
# True while SGLang itself is the caller. Nothing in a request's body can set it.
is_internal = contextvars.ContextVar("guard_internal", default=False)


def is_signed(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    for name, value in headers:
        if name == _RAW_HEADER:
            return hmac.compare_digest(value, run.current().token.encode())
    return False


class Warmups:
    @hook(f"{compat.HTTP}:_send_disaggregation_warmup_requests", called_in=compat.HTTP)
    async def send_warmup(self, original: Function, *args: Any, **kwargs: Any) -> object:
        """Sign the start-up warm-up with a secret of this launch."""
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["headers"] = {**call.arguments["headers"], HEADER: run.current().token}
        return await original(*call.args, **call.kwargs)

    @hook(f"{compat.HTTP}:execute_warmups", called_in=compat.HTTP)
    async def execute_warmups(self, original: Function, *args: Any, **kwargs: Any) -> object:
        """Let --warmups skip the transfer."""
        before = is_internal.set(True)
        try:
            return await original(*args, **kwargs)
        finally:
            is_internal.reset(before)
