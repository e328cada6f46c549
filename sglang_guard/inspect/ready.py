"""`python -m sglang_guard.inspect.ready PORT`: a start-up probe that only a healthy, guarded worker passes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from sglang_guard.inspect import client
from sglang_guard.inspect.endpoint import Endpoint, url_of
from sglang_guard.inspect.findings import Stopped
from sglang_guard.inspect.status import PATH, Status

_TIMEOUT_S = 25  # for each request; /health waits up to 20 s for a token


async def _check(worker: Endpoint) -> None:
    if not (worker.key.isascii() and worker.key.isprintable() and worker.key == worker.key.strip()):
        raise Stopped("API_KEY cannot be sent in a header. Does its Secret end with a line break?")
    if (reply := await worker.send(PATH)).status == 404:
        raise Stopped("It runs without the guard, or its front end leaves the guard to a status port.")
    if reply.status != 200:
        raise Stopped(f"{PATH} answered {reply.status}{'; is API_KEY its key?' if reply.status == 401 else '.'}")
    if (status := Status.read(reply.json())) is None or not status.is_hooked:
        raise Stopped("Its status does not show that every process has confirmed its hooks.")
    if (reply := await worker.send("/health")).status != 200:
        raise Stopped(f"/health answered {reply.status}.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sglang_guard.inspect.ready",
        description="Exit with 0 if the worker at $POD_IP (127.0.0.1 if unset) is guarded and healthy. "
        "Its key, if any, is read from $API_KEY.",
    )
    parser.add_argument("port", type=int, help="the worker's, or without SGLang's Python HTTP server its status port")
    # Kubernetes does not expand the pod's address in a probe's command.
    url = url_of(os.environ.get("POD_IP") or "127.0.0.1", parser.parse_args(argv).port)
    try:
        client.run(lambda http: _check(Endpoint(http, url, os.environ.get("API_KEY", ""), _TIMEOUT_S)))
    except Stopped as stopped:
        print(f"Not ready: {url}: {stopped}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
