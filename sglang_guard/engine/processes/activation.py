"""Which process gets which hooks, and when.

SGLang reads variables as it is imported, and sets some while it parses its arguments. So nothing here
imports it: each group of hooks waits until SGLang imports that part itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.processes import hook_lists


def begin(settings: Settings, read_again: Callable[[], Settings] | None = None) -> None:
    """Guard this process and the server that it launches."""
    run.start(run.Run(settings=settings))
    run.read_again = read_again
    _arm()


def resume() -> bool:
    """Guard this process as part of a server that is already being launched, if it is."""
    if resumed := run.resume():
        _arm()
    return resumed


def run_scheduler(original: patching.Function, *args: object, **kwargs: object) -> None:
    """A scheduler process starts here, whether or not it would load our plugin."""
    if not resume():
        raise patching.StartupRefused("this scheduler did not inherit its launcher's environment")
    run.publish(run.Report(kind="scheduler"))  # so that the launcher notices if it never confirms its hooks
    original(*args, **kwargs)


@functools.cache
def _arm() -> None:
    register_post_import_hook(_guard_arguments, compat.ARGS)
    register_post_import_hook(_guard_scheduler, compat.SCHEDULER)
    register_post_import_hook(_guard_engine, compat.ENGINE)
    register_post_import_hook(_guard_http, compat.HTTP)
    register_post_import_hook(_guard_grpc, front_ends.GRPC_SERVER)
    register_post_import_hook(_guard_dynamo, front_ends.DYNAMO_WORKER)
    register_post_import_hook(_refuse_ray, front_ends.RAY)


def _guard_arguments(_module: ModuleType) -> None:
    from sglang_guard.engine.processes.preflight import Preflight

    patching.attach(Preflight())


def _guard_scheduler(_module: ModuleType) -> None:
    from sglang_guard.engine.processes.scheduler import SchedulerStart

    SchedulerStart(run.current().settings).install()


def _guard_engine(_module: ModuleType) -> None:
    from sglang_guard.engine.processes.launcher import Launcher
    from sglang_guard.engine.processes.tokenizer import TokenizerStart

    patching.install(*hook_lists.early(hook_lists.TOKENIZER))
    patching.attach(Launcher(run_scheduler), TokenizerStart(run.current().settings))


def _guard_http(module: ModuleType) -> None:
    from sglang_guard.engine.frontends import sglang_http
    from sglang_guard.engine.frontends.warmups import Warmups
    from sglang_guard.engine.tenants.keys import HttpKeys
    from sglang_guard.engine.upstream_fixes.bad_values import OpenAIRequests
    from sglang_guard.engine.upstream_fixes.responses import FailedResponses

    patching.attach(Warmups(), sglang_http.TokenizerWorkers(), HttpKeys())
    patching.attach(OpenAIRequests(run.current().settings), FailedResponses())
    sglang_http.add_to(module.app)


def _guard_grpc(_module: ModuleType) -> None:
    from sglang_guard.engine.frontends.smg_grpc import GrpcRequests, GrpcStart
    from sglang_guard.engine.processes.launcher import GrpcLauncher

    patching.install(GrpcRequests)
    patching.attach(GrpcLauncher(), GrpcStart())


def _guard_dynamo(_module: ModuleType) -> None:
    from sglang_guard.engine.frontends.dynamo import DynamoWorker

    patching.attach(DynamoWorker())


def _refuse_ray(_module: ModuleType) -> None:
    from sglang_guard.engine.processes.preflight import NoRay

    patching.attach(NoRay())
