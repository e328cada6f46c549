"""Dynamo's real frontend and workers on loopback. They find each other through files.

`python -m tests.lab.cluster.dynamo COMPONENT` sends the request on its standard input straight to a worker.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import requests

from tests.lab import home
from tests.lab.cluster.processes import Cluster, Process, Worker, free_port

RELEASE = "0.5.21"  # the one that this Dynamo pins
_FOLDER = home.STACKS / "dynamo"


def _variables(registry: Path) -> dict[str, str]:
    hosts = {f"DYN_{name}_HOST": home.LOOPBACK for name in ("SYSTEM", "TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE")}
    planes = {"DYN_DISCOVERY_BACKEND": "file", "DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq"}
    return {**hosts, **planes, "DYN_FILE_KV": str(registry)}


class DynamoWorker(Worker):
    """`url` is Dynamo's own server for health checks and metrics."""

    def __init__(
        self, role: str, flags: str, registry: Path, guarded: bool, env: Mapping[str, str], code: Path = _FOLDER
    ) -> None:
        self.port, self.bootstrap_port = free_port(), free_port()
        own = {"DYN_SYSTEM_PORT": str(self.port), "DYN_HEALTH_CHECK_ENABLED": "true", "DYN_CANARY_WAIT_TIME": "2"}
        own |= {"SGLANG_GUARD_ENABLE": "1" if guarded else "0", "GUARD_LAB_SHIMS": "operators"}
        variables = {**_variables(registry), **own, **env}
        options: dict[str, Any] = {"launcher": ("-m", "dynamo.sglang"), "path": [code], "fork": False}
        super().__init__(role, flags, release=RELEASE, env=variables, replaces=self, front_end="dynamo", **options)

    def is_ready(self) -> bool:
        try:
            return requests.get(f"{self.url}/health", timeout=5).ok
        except requests.RequestException:
            return False


class Frontend(Process):
    def __init__(self, registry: Path) -> None:
        port = free_port()
        command = [str(home.PYTHON), "-m", "dynamo.frontend", "--http-host", home.LOOPBACK, "--http-port", str(port)]
        self.variables = home.environment(RELEASE, _FOLDER) | _variables(registry)
        super().__init__("dynamo-frontend", port, command, self.variables)

    def is_ready(self) -> bool:
        try:
            body: Any = {"model": "lab", "prompt": "Hello", "max_tokens": 2}
            return requests.post(f"{self.url}/v1/completions", json=body, timeout=20).ok
        except requests.RequestException:
            return False

    def send_past(self, component: str, request: Mapping[str, object]) -> str:
        """What a worker answers to a request that has not come through the frontend."""
        command = [str(home.PYTHON), "-m", __name__, component]
        given = json.dumps(request)
        done = subprocess.run(command, input=given, env=self.variables, capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr


def start(
    cluster: Cluster, registry: Path, flags: Mapping[str, str], guarded: bool = True, env: Mapping[str, str] = {}
) -> tuple[DynamoWorker, DynamoWorker, Frontend]:
    """`flags` are by role."""
    prefill, decode = (cluster.start(DynamoWorker(role, flags[role], registry, guarded, env)) for role in flags)
    cluster.wait()
    frontend = cluster.start(Frontend(registry))
    cluster.wait()
    return prefill, decode, frontend


async def _send(component: str) -> None:
    runtime, _ = importlib.import_module("dynamo.common.utils.runtime").create_runtime("file", "tcp", "zmq")
    client = await runtime.endpoint(f"dynamo.{component}.generate").client()
    await client.wait_for_instances()
    async for output in await client.generate(json.load(sys.stdin)):
        print(output.data())


if __name__ == "__main__":
    asyncio.run(_send(sys.argv[1]))
