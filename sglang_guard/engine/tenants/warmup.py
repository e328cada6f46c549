"""An ordinary server's warm-up has no tenant, so it is signed as the server's own request."""

from __future__ import annotations

import contextvars
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.frontends.warmups import HEADER
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, hook

_warming = contextvars.ContextVar("guard_warming", default="")  # this server's URL, in the warm-up's thread


class OrdinaryWarmup:
    @hook(f"{compat.HTTP}:_wait_and_warmup")
    def wait_and_warmup(self, original: Function, server_args: ServerArgs, *args: Any, **kwargs: Any) -> object:
        """Know the warm-up's thread."""
        before = _warming.set(f"{server_args.url()}/")
        try:
            return original(server_args, *args, **kwargs)
        finally:
            _warming.reset(before)

    @hook(f"{compat.HTTP}:requests.post", called_in=compat.HTTP)
    def post(self, original: Function, url: object, *args: Any, **kwargs: Any) -> object:
        """Sign the warm-up. It makes its headers and posts them in one function, so only the post can be wrapped."""
        if (own := _warming.get()) and str(url).startswith(own):
            kwargs["headers"] = {**(kwargs.get("headers") or {}), HEADER: run.current().token}
        return original(url, *args, **kwargs)
