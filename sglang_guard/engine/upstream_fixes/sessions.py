"""A turn that replaces others in an SGLang session. It can end the scheduler before 1.0.1, which refuses such turns."""

from __future__ import annotations

from typing import Any

from sglang_guard.engine.hooks.patching import Function, hook


class _Turns(dict[str, Any]):
    """A session's turns, by id. SGLang deletes them as it walks them, and deletes an id once for each turn with it."""

    def items(self) -> Any:
        return list(super().items())

    def __delitem__(self, rid: str) -> None:
        self.pop(rid, None)


class Sessions:
    @hook("sglang.srt.session.session_controller:Session.__init__", fixed_in="1.0.1")
    def open(self, original: Function, session: Any, *args: object, **kwargs: object) -> None:
        """Keep the scheduler alive when a turn replaces all of a session's turns, or two that have one id."""
        original(session, *args, **kwargs)
        if hasattr(session, "req_nodes"):
            session.req_nodes = _Turns(session.req_nodes)
