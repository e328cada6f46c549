"""Which process gets which patches, and when.

SGLang reads variables as it is imported, and sets some while it parses its arguments. So nothing here
imports it: each group of patches waits until SGLang imports that part itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from sglang_guard.config import Settings
from sglang_guard.engine import compat, patching, run


def begin(settings: Settings) -> None:
    """Guard this process and the server that it launches."""
    run.start(run.Run(settings))
    _arm()


def resume() -> bool:
    """Guard this process as part of a server that is already being launched, if it is."""
    if run.resume():
        _arm()
        return True
    return False


def run_scheduler(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A scheduler process starts here, whether or not it would load our plugin."""
    from sglang_guard.engine import confirmation

    if not resume():
        raise patching.StartupRefused("this scheduler did not inherit its launcher's environment")
    confirmation.announce()
    original(*args, **kwargs)


@functools.cache
def _arm() -> None:
    register_post_import_hook(_guard_arguments, compat.ARGS)
    register_post_import_hook(_guard_scheduler, compat.SCHEDULER)
    register_post_import_hook(_guard_engine, compat.ENGINE)
    register_post_import_hook(_guard_http, compat.HTTP)


def _guard_arguments(_module: Any) -> None:
    from sglang_guard.engine import preflight

    patching.apply(preflight.PATCHES)


def _guard_scheduler(_module: Any) -> None:
    from sglang_guard.engine import confirmation

    patches = confirmation.scheduler_patches()
    patching.require([*(patch.problem() for patch in patches), *compat.broken_assumptions()])
    patching.apply(patches)


def _guard_engine(_module: Any) -> None:
    from sglang_guard.engine import board, confirmation, startup

    patching.apply([startup.patch(run_scheduler), *confirmation.tokenizer_patches(), *board.PATCHES])


def _guard_http(module: Any) -> None:
    from sglang_guard.engine import release, web

    web.install(module.app)
    release.install(module.app)
