"""An abort that a caller asks for ends that tenant's requests alone."""

from __future__ import annotations

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import TokenizerManager
from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.hooks.records import record
from sglang_guard.engine.tenants import callers
from sglang_guard.engine.tenants.callers import Caller
from sglang_guard.engine.tenants.tokenizer import Tenancy
from sglang_guard.policy import keys


class OwnAborts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @hook(f"{compat.TOKENIZER}:TokenizerManager.abort_request")
    def abort_request(
        self, original: Function, manager: TokenizerManager, rid: str = "", *args: object, **kwargs: object
    ) -> None:
        """Limit a caller's abort to its own tenant's requests, unless it has the admin key."""
        if commands.reads_as_one(rid):
            return
        # A call that has not come over HTTP is the embedding program's, or a router's.
        caller, everything = callers.current.get() or Caller(has_admin_key=True), kwargs.get("abort_all")
        if everything:  # SGLang itself also aborts everything, for a pause or an update of the weights
            is_limited = caller.path == "/abort_request" and not self._may_abort_any(caller)
        else:
            is_limited = bool(rid) and "abort_all" in kwargs  # SGLang passes this keyword only for a caller's abort
        if is_limited:
            self._abort_own(original, manager, caller, "" if everything else rid)
        else:
            original(manager, rid, *args, **kwargs)

    def _may_abort_any(self, caller: Caller) -> bool:
        return caller.has_admin_key or self._settings.tenant_source == "none"

    def _abort_own(self, abort_request: Function, manager: TokenizerManager, caller: Caller, start: str) -> None:
        """End the caller's requests whose ids begin with `start`.

        As on stock, a server with one tokenizer does so only if `start` is itself the id of a request.
        """
        owner = "*" if self._may_abort_any(caller) else caller.tag
        own = {
            rid: keys.untagged(rid)
            for rid, state in manager.rid_to_state.items()
            if str(rid).startswith(start) and owner in ("*", record(state, Tenancy).caller.tag)
        }
        if not start or start in own.values():
            for rid in own:
                abort_request(manager, rid)
        elif (rid := caller.own(start)) not in manager.rid_to_state:  # it may be another tokenizer's, or on its way
            abort_request(manager, rid)
        if run.current().tokenizers > 1:
            commands.send(manager._dispatch_to_scheduler, commands.Command.ABORT_PREFIX, f"{owner}:{start}")
