"""Before 1.0.1, prefill's transfer thread can die while the worker lives on, so that every later hand-off hangs.

The thread tests whether a room is known and then reads its status. The scheduler may clear the room in between.
"""

from __future__ import annotations

from sglang_guard.engine import compat
from sglang_guard.engine.hooks.patching import Function, hook


class ClearedRooms:
    @hook(f"{compat.CONN}:CommonKVManager.check_status", fixed_in="1.0.1")
    def check_status(self, original: Function, manager: object, bootstrap_room: int) -> object:
        """Let a room that has just been cleared read as failed, as 1.0.1 does. It would end the transfer thread."""
        try:
            return original(manager, bootstrap_room)
        except KeyError:
            return compat.FAILED
