"""Workers that restore and load KV on a CPU, and the traffic that makes them."""

from __future__ import annotations

import contextlib
import secrets
from pathlib import Path
from typing import Any

import requests

from tests.lab.cluster.client import PATIENCE_S, Body, Pair, Reply, greedy, post, prompt
from tests.lab.cluster.processes import Worker
from tests.lab.faults import copy_faults
from tests.lab.faults.copy_faults import CopyFault

_PLAIN_COPIES = "--hicache-io-backend direct --hicache-mem-layout layer_first --page-size 16"
HICACHE = f"--enable-hierarchical-cache {_PLAIN_COPIES} --hicache-ratio 32"
HOST_POOL = f"--disaggregation-decode-retraction-backup host_pool {_PLAIN_COPIES} --hicache-ratio 2"
RETRACTING = {"SGLANG_TEST_RETRACT": "1"}  # every third step retracts one request, if two or more are running
Server = Pair | Worker


class Faults:
    """The switch for the faults of the workers that are started with its `env`."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"fault-{secrets.token_hex(4)}"

    def env(self, shims: str = "", **more: str) -> dict[str, str]:
        return {copy_faults.VARIABLE: str(self._file), "GUARD_LAB_SHIMS": f"streams {shims}", **more}

    def striking(self, fault: CopyFault | None) -> contextlib.AbstractContextManager[Any]:
        return copy_faults.striking(self._file, fault) if fault else contextlib.nullcontext()


def ask(server: Server, body: Body, timeout: float = PATIENCE_S) -> Reply:
    if isinstance(server, Pair):
        return server.ask(body, timeout=timeout)
    return post(f"{server.url}/generate", body, timeout)


def evict(server: Server, tenant: object, prompts: int = 3) -> None:
    """Push what is cached out to host memory, and leave this tenant's state in the pool."""
    for i in range(prompts):
        ask(server, greedy(prompt(464, (tenant, i)), 1)).tokens  # noqa: B018 - raises unless it was served


def is_decoding(decode: Worker) -> bool:
    return any(load["num_running_reqs"] for load in requests.get(f"{decode.url}/v1/loads", timeout=10).json()["loads"])
