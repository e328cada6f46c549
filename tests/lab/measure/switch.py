"""Takes the guard out of a running lab worker and puts it back, so that one process can be timed both ways.

Switch only while the worker is idle. A serving process has no such switch: only the lab's sitecustomize starts it.
"""

from __future__ import annotations

import enum
import functools
import inspect
import os
import socket
import sys
import threading
from collections.abc import Iterable
from typing import Any

VARIABLE = "GUARD_LAB_SWITCH"  # a folder, for a socket of each process
FLAGS = "--guard-scrub on --guard-kv-digest on"  # all that can be switched

# The scheduler's dispatcher keeps this method from start-up. So its wrapper stays, and calls the original at once.
_DISPATCHED = ("handle_generate_request",)
_calls: dict[object, Any] = {}  # what each wrapper calls when the guard is in


class Mode(enum.IntEnum):
    STOCK = 0
    GUARDED = 1
    SCRUB = 2
    DIGEST = 3
    NO_WRITE_CHECK = 4
    NO_LEDGER = 5


def set_mode(folder: str, pids: Iterable[int], mode: Mode) -> None:
    for pid in pids:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(f"{folder}/{pid}")
            connection.sendall(bytes([mode]))
            if not connection.recv(1):
                raise RuntimeError(f"process {pid} did not switch to {mode.name}; see its log")


def listen() -> None:
    server = socket.socket(socket.AF_UNIX)
    server.bind(f"{os.environ[VARIABLE]}/{os.getpid()}")
    server.listen()

    def serve() -> None:
        while True:
            with server.accept()[0] as connection:
                mode = Mode(connection.recv(1)[0])
                _set_hooks(mode is not Mode.STOCK)
                _set_middleware(mode is not Mode.STOCK)
                _set_pages(mode)
                connection.sendall(b"!")

    threading.Thread(target=serve, daemon=True).start()


def _still_called(*_: Any, **__: Any) -> None:
    raise RuntimeError("SGLang has kept a reference to a hook that was taken out, so this is not stock")


def _set_hooks(on: bool) -> None:
    from sglang_guard.engine.hooks import patching

    # Of several wrappers on one target, the last is the outermost, and the first has SGLang's own function.
    for (owner, attribute, _), wrapper in patching.wrappers.items() if on else reversed(patching.wrappers.items()):
        found = inspect.getattr_static(owner, attribute)
        kind = type(found) if isinstance(found, classmethod | staticmethod) else lambda f: f
        setattr(owner, attribute, kind(wrapper.function if on else wrapper.original))
        hooked = _calls.setdefault(wrapper, wrapper.call)
        wrapper.call = hooked if on else wrapper.original if attribute in _DISPATCHED else _still_called


@functools.cache
def _middleware() -> tuple[Any, Any] | None:
    """The guard's layer of the HTTP app and the one outside it, if this process serves HTTP."""
    from sglang_guard.engine import compat

    outer = sys.modules[compat.HTTP].app.middleware_stack if compat.HTTP in sys.modules else None
    if outer is None:
        return None
    from sglang_guard.engine.frontends.sglang_http import GuardMiddleware

    while not isinstance(outer.app, GuardMiddleware):
        outer = outer.app
    return outer, outer.app


def _set_middleware(on: bool) -> None:
    if layers := _middleware():
        outer, ours = layers
        outer.app = ours if on else ours._app


@functools.cache
def _protections() -> list[tuple[Any, dict[str, Any]]]:
    """What has hooks in this process, with its attributes as they were at the start."""
    owners = {call.args[0] for call in _calls.values() if isinstance(call, functools.partial)}
    return [(owner, dict(getattr(owner, "__dict__", {}))) for owner in owners]


def _set_pages(mode: Mode) -> None:
    from sglang_guard.policy.receipt import NO_DIGEST

    for protection, at_start in _protections():
        if "digest" in at_start:
            protection.digest = at_start["digest"] if mode is Mode.DIGEST else None
        if "in_flight" in at_start:
            protection.is_on = mode is not Mode.NO_LEDGER
        if "judge" in at_start:
            protection.judge.layout = protection.digest.layout if protection.digest else NO_DIGEST
        if write_check := at_start.get("write_check"):
            protection.write_check = None if mode is Mode.NO_WRITE_CHECK else write_check
            write_check.scrubs = mode is Mode.SCRUB
