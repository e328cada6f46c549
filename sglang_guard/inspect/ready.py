"""`python -m sglang_guard.inspect.ready PORT`: a start-up probe that only a healthy, guarded worker passes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import requests

from sglang_guard.inspect.findings import printable


class Failure(Exception):
    """A server did not answer as it should. The message holds no key."""


class Caller:
    """Calls servers inside a cluster: with the key in $API_KEY, and never through a proxy."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        key = os.environ.get("API_KEY", "")
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise Failure("API_KEY cannot be sent in a header. Does its Secret end with a line break?")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def call(self, url: str, body: Any = None, headers: Mapping[str, str] | None = None) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False
            try:
                return session.request(
                    "GET" if body is None else "POST",
                    url,
                    json=body,
                    headers={**self._headers, **(headers or {})},
                    timeout=self._timeout,
                    allow_redirects=False,
                )
            except requests.RequestException as error:
                raise Failure(f"no answer from {url} ({type(error).__name__})") from None

    def read(self, url: str) -> dict[str, Any]:
        return json_object(self.call(url))

    def guard_status(self, worker: str) -> dict[str, Any]:
        """The worker's /guard/status, if each of its processes has hooks."""
        response = self.call(f"{worker}/guard/status")
        if response.status_code == 404:
            raise Failure(f"{worker} runs without the guard")
        status = json_object(response)
        if not status.get("processes") or not all(process["hooks"] for process in status["processes"]):
            raise Failure(f"a process of {worker} has not confirmed its hooks")
        return status


def json_object(response: requests.Response) -> dict[str, Any]:
    if response.status_code != 200:
        hint = "; is API_KEY its key?" if response.status_code == 401 else f": {response.text[:200]}"
        raise Failure(f"{response.url} answered {response.status_code}{hint}")
    try:
        value = response.json()
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise Failure(f"{response.url} did not answer with a JSON object")
    return value


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sglang_guard.inspect.ready",
        description="Exit with 0 if the worker at $POD_IP (127.0.0.1 if unset) is guarded and healthy. "
        "Its key, if any, is read from $API_KEY.",
    )
    parser.add_argument("port", type=int)
    # Kubernetes does not expand the pod's address in a probe's command.
    host = os.environ.get("POD_IP") or "127.0.0.1"
    worker = f"http://{f'[{host}]' if ':' in host else host}:{parser.parse_args(argv).port}"
    try:
        caller = Caller(timeout=25)  # /health waits up to 20 s for a token
        caller.guard_status(worker)
        if (status := caller.call(f"{worker}/health").status_code) != 200:
            raise Failure(f"{worker}/health answered {status}")
    except Failure as failure:
        print(f"Not ready: {printable(failure)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
