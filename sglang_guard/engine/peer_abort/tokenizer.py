"""Ending the other leg, in SGLang's tokenizer."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import commands, compat
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import Function, hook
from sglang_guard.engine.compat.protocols import ApiRequest, TokenizerManager
from sglang_guard.engine.peer_abort.requests import Aborts, Output


class TokenizerAborts(Aborts):
    def __init__(self, settings: Settings, manager: TokenizerManager, traits: Mapping[str, object]) -> None:
        super().__init__(settings, manager.server_args, traits, lambda message: manager._dispatch_to_scheduler(message))

    @hook(f"{compat.TOKENIZER}:TokenizerManager.generate_request")
    def generate_request(
        self, original: Function, manager: TokenizerManager, obj: ApiRequest, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Output, None]:
        """Follow a request to its first output; end it when its other leg refuses."""
        return self.follow(obj, original(manager, obj, *args, **kwargs))

    @hook(f"{compat.TOKENIZER}:TokenizerManager.abort_request")
    def abort_request(
        self, original: Function, manager: TokenizerManager, rid: str = "", *args: Any, **kwargs: Any
    ) -> None:
        """Let an abort that a caller asks for, such as /abort_request, still end every id that begins with its own."""
        original(manager, rid, *args, **kwargs)
        asked = rid and "abort_all" in kwargs  # SGLang passes that on from a caller, and never gives it on a hang-up
        # A lone tokenizer passes on no abort of an id that it does not know.
        if asked and self.enforced and (rid in manager.rid_to_state or run.current().tokenizers > 1):
            commands.send(self.send, commands.Command.ABORT_PREFIX, rid)
