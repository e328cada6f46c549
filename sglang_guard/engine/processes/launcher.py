"""The launching process: start guarded schedulers, and be ready only with their reports and a sound pool."""

from __future__ import annotations

import functools
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat, peer_key, status
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook
from sglang_guard.events import logger
from sglang_guard.policy.capacity import explain_shortfall
from sglang_guard.policy.releases import TESTED

WORKER_APP = "sglang_guard.engine.processes.tokenizer_worker:app"


class Launcher:
    def __init__(self, run_scheduler: Function) -> None:
        """`run_scheduler(original, ...)` becomes the first function of each scheduler process."""
        self._run_scheduler = run_scheduler

    @hook(f"{compat.ENGINE}:Engine._launch_scheduler_processes", called_in=compat.ENGINE)
    def launch_scheduler_processes(
        self,
        original: Function,
        engine: type,
        server_args: ServerArgs,
        port_args: object,
        run_scheduler_process_func: Function,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Start each scheduler guarded; check their reports and the pool."""
        prepare(server_args)
        guarded = functools.partial(self._run_scheduler, run_scheduler_process_func)
        launched = original(engine, server_args, port_args, guarded, *args, **kwargs)
        wait = launched[0].wait_for_ready

        def wait_for_ready() -> None:
            wait()
            accept()

        launched[0].wait_for_ready = wait_for_ready
        return launched


def prepare(server_args: ServerArgs) -> None:
    if compat.version() not in TESTED:
        logger.warning(
            "sglang-guard: SGLang %s is not a tested release (%s). Its structure matches, so the guard runs.",
            compat.version(),
            ", ".join(TESTED),
        )
    front_end = run.current().front_end
    tokenizers = server_args.tokenizer_worker_num if front_end in ("http", "dynamo") else 1
    run.open_folder(tokenizers if server_args.node_rank == 0 else 0)
    port = (front_ends.dynamo_port() if front_end == "dynamo" else None) or server_args.port
    run.update(port=port, has_admin_key=bool(server_args.admin_api_key), peer_key=peer_key.derive(server_args.api_key))
    if server_args.nnodes > 1 and compat.is_elastic(server_args):
        run.update(key="")  # these ranks join at any time, so there is no moment at which to hand them a key
    variable = compat.worker_app_variable()
    if variable is not None and variable.get() != WORKER_APP:
        run.update(worker_app=variable.get())
        variable.set(WORKER_APP)
    if front_end != "http" and (server_args.node_rank == 0 or (front_end == "rust" and front_ends.node_listens())):
        from sglang_guard.engine.frontends import status_server

        status_server.start(server_args)


def accept() -> None:
    """Raise unless every scheduler has confirmed its hooks and the pool passes."""
    schedulers = run.reports("scheduler")
    for report in schedulers:
        if report.problem:
            raise SystemExit(report.problem)
    if not schedulers or not all(report.hooks for report in schedulers):
        raise StartupRefused("a scheduler became ready without confirming its hooks.")
    settings = run.current().settings
    _check_pool(settings)
    if run.limits().short:
        logger.warning("sglang-guard: %s", explain_shortfall(run.limits()))
    status.start_publishing()
    takes_requests = run.current().tokenizers or run.current().status_port
    if settings.watch and takes_requests and run.read_again is not None:
        from sglang_guard.engine.processes.watcher import Watcher

        Watcher(run.read_again, _check_pool).start()


def _check_pool(settings: Settings) -> None:
    limits = run.limits()
    if limits.short and settings.enforces("pool"):
        shortfall = explain_shortfall(limits)
        if limits.input_limit < 1:
            raise StartupRefused(shortfall)
        if settings.pool == "fail":
            raise StartupRefused(
                f"{shortfall}\n        or  --guard-pool clamp, to serve prompts of up to {limits.input_limit} tokens"
            )
