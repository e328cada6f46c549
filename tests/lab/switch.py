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
FLAGS = "--guard-scrub on --guard-kv-digest on"  # a worker must start with all that can be switched


class Mode(enum.IntEnum):
    STOCK = 0
    GUARDED = 1
    SCRUB = 2
    DIGEST = 3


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
    from sglang_guard.engine import patching

    for patch, wrapper in patching.active():
        owner, attribute = patch.locate()
        original = wrapper.__wrapped__  # type: ignore[attr-defined]
        kind = classmethod if isinstance(inspect.getattr_static(owner, attribute), classmethod) else lambda f: f
        setattr(owner, attribute, kind(wrapper if on else original))
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        cells["original"].cell_contents = original if on else _still_called


@functools.cache
def _middleware() -> tuple[Any, Any] | None:
    """The guard's layer of the HTTP app and the one outside it, if this process serves HTTP."""
    from sglang_guard.engine import compat

    outer = sys.modules[compat.HTTP].app.middleware_stack if compat.HTTP in sys.modules else None
    if outer is None:
        return None
    from sglang_guard.engine.web import GuardMiddleware

    while not isinstance(outer.app, GuardMiddleware):
        outer = outer.app
    return outer, outer.app


def _set_middleware(on: bool) -> None:
    if layers := _middleware():
        outer, ours = layers
        outer.app = ours if on else ours._app


@functools.cache
def _pages_at_start() -> tuple[Any, Any, int]:
    from sglang_guard.engine import pages

    return pages.scrubbed, pages.digested, pages.layout


def _set_pages(mode: Mode) -> None:
    from sglang_guard.engine import pages
    from sglang_guard.policy.receipt import NO_DIGEST

    scrubbed, digested, layout = _pages_at_start()
    pages.scrubbed = scrubbed if mode is Mode.SCRUB else None
    pages.digested, pages.layout = (digested, layout) if mode is Mode.DIGEST else (None, NO_DIGEST)
