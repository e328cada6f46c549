"""The launching process: start guarded schedulers, and be ready only with their reports and a sound pool."""

from __future__ import annotations

import functools
import os

from sglang_guard.engine import compat, status
from sglang_guard.engine.capacity import pool
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.frontends import adapters
from sglang_guard.engine.frontends.sglang_http import WORKER_APP
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook
from sglang_guard.engine.peers import wire
from sglang_guard.engine.peers.hub import HubServer
from sglang_guard.engine.processes.watcher import Watcher
from sglang_guard.events import logger
from sglang_guard.policy.capacity import explain_shortfall
from sglang_guard.policy.releases import TESTED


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
        *args: object,
        **kwargs: object,
    ) -> object:
        """Start each scheduler guarded; check their reports and the pool."""
        hub = _prepare(server_args)
        guarded = functools.partial(self._run_scheduler, run_scheduler_process_func)
        launched = original(engine, server_args, port_args, guarded, *args, **kwargs)
        wait = launched[0].wait_for_ready

        def wait_for_ready() -> None:
            wait()
            _accept(hub)

        launched[0].wait_for_ready = wait_for_ready
        return launched


class GrpcLauncher:
    @hook(f"{front_ends.GRPC_SERVER}:launch_scheduler_process_only", called_in=front_ends.GRPC_SERVER)
    def launch_schedulers(self, original: Function, server_args: ServerArgs, *args: object, **kwargs: object) -> object:
        """Under smg's gRPC servicer, guard each scheduler as a plugin; check their reports and the pool."""
        hub = _prepare(server_args)
        os.environ["SGLANG_GUARD_ENABLE"] = "1"
        launched = original(server_args, *args, **kwargs)
        _accept(hub)
        return launched


def _prepare(server_args: ServerArgs) -> HubServer | None:
    if compat.version() not in TESTED:
        logger.warning(
            "sglang-guard: SGLang %s is not a tested release (%s). Its structure matches, so the guard runs.",
            compat.version(),
            ", ".join(TESTED),
        )
    adapter, is_first = adapters.current(), server_args.node_rank == 0
    run.open_folder(adapter.tokenizers(server_args) if is_first else 0)
    hub = HubServer(server_args.host) if is_first and server_args.disaggregation_mode == "prefill" else None
    run.update(port=adapter.port(server_args), hub_port=0 if hub is None else hub.port)
    run.update(has_admin_key=bool(server_args.admin_api_key), peer_key=wire.derive_key(server_args.api_key))
    if server_args.nnodes > 1 and compat.is_elastic(server_args):
        run.update(key="")  # these ranks join at any time, so there is no moment at which to hand them a key
    variable = compat.worker_app_variable()
    if variable is not None and variable.get() != WORKER_APP:
        run.update(worker_app=variable.get())
        variable.set(WORKER_APP)
    if adapter.needs_status_server(server_args):
        from sglang_guard.engine.frontends import status_server

        status_server.start(server_args)
    return hub


def _accept(hub: HubServer | None) -> None:
    """Raise unless every scheduler has confirmed its hooks and the pool passes."""
    schedulers = run.reports("scheduler")
    for report in schedulers:
        if report.problem:
            raise SystemExit(report.problem)
    if not schedulers or not all(report.hooks for report in schedulers):
        raise StartupRefused("a scheduler became ready without confirming its hooks.")
    settings = run.current().settings
    pool.check(settings)
    if run.limits().short:
        logger.warning("sglang-guard: %s", explain_shortfall(run.limits()))
    if hub is not None:
        hub.start(len(schedulers))
    status.start_publishing()
    takes_requests = run.current().tokenizers or run.current().status_port
    if settings.watch and takes_requests and run.read_again is not None:
        Watcher(run.read_again, pool.check).start()
