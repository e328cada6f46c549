"""The guard's own small server, for a worker that lacks SGLang's Python HTTP server. It runs in the launcher."""

from __future__ import annotations

import functools
import os
import socket
import threading

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Response

from sglang_guard import metrics, ports
from sglang_guard.engine import status
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.frontends import drill_requests, operator_routes
from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.events import logger


def start(args: ServerArgs) -> None:
    """Start the server. This is called before the model loads, so that a port that is taken is found at once."""
    listener = _listen(args.host)
    run.update(status_port=listener.getsockname()[1])
    config = uvicorn.Config(_app(args), log_config=None, access_log=False, lifespan="off", loop="none", ws="none")
    serve = uvicorn.Server(config).run
    threading.Thread(target=serve, args=([listener],), name="sglang-guard-server", daemon=True).start()
    logger.info("sglang-guard: the status server listens on port %d", run.current().status_port)


def _listen(host: str) -> socket.socket:
    chosen, family = run.current().settings.status_port, socket.AF_INET6 if ":" in host else socket.AF_INET
    port = chosen or ports.default_status_port(run.current().port)
    bind = functools.partial(socket.create_server, family=family, dualstack_ipv6=host == "::")
    try:
        return bind((host, port))
    except (OSError, OverflowError) as error:
        problem = f"the status server cannot listen on port {port} ({error}). Choose one with --guard-status-port."
        if chosen:
            raise StartupRefused(problem) from None
        # No protection needs this server, so that is no reason to refuse the start.
        logger.warning("sglang-guard: %s Meanwhile it takes a free one.", problem)
        return bind((host, 0))


def _app(args: ServerArgs) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(_require_schedulers)])
    arguments = {"server_args": front_ends.public_arguments(args)}
    operator_routes.add(app, commands.relay, lambda: status.describe() | arguments)
    drill_requests.add_to(app)
    app.add_api_route("/health", _health)
    app.add_api_route("/metrics", _metrics)
    front_ends.require_keys(app, args)
    return app


def _require_schedulers() -> None:
    if not status.is_publishing():
        raise HTTPException(503, "The worker is starting.")


def _health() -> Response:
    if not status.is_confirmed():
        raise HTTPException(503, "A process that takes requests in has not confirmed its hooks.")
    if status.is_past_bound():
        raise HTTPException(503, status.PAST_BOUND)
    return Response()


def _metrics() -> Response:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        raise HTTPException(404, "This worker was not started with --enable-metrics.")
    return Response(metrics.page(), media_type="text/plain; version=0.0.4")
