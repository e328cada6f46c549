"""A prefill, a decode and their routers on any of the front ends that lack SGLang's Python HTTP server."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.lab import home
from tests.lab.cluster import dynamo
from tests.lab.cluster.client import PATIENCE_S, Reply, greedy, post, prompt, together
from tests.lab.cluster.processes import GUARD, STOCK, Cluster, Process, Worker

_SKIP = {"bootstrap_host": "2.2.2.2", "bootstrap_port": 1, "bootstrap_room": 7}
_NO_BREAKER = "--disable-circuit-breaker --disable-retries"  # the tests inject many faults in a row
_GRPC_CALL = """
import json, sys, grpc
from smg_grpc_proto import sglang_scheduler_pb2 as messages, sglang_scheduler_pb2_grpc as services
stub = services.SglangSchedulerStub(grpc.insecure_channel(sys.argv[1]))
print(list(stub.Generate(messages.GenerateRequest(**json.loads(sys.argv[2])), timeout=20)))
"""


class Fleet:
    """The guard's settings are variables, since Dynamo takes no flags of ours."""

    def __init__(
        self,
        cluster: Cluster,
        front_end: str,
        settings: Mapping[str, str] | None,
        flags: str = "",
        decode_flags: str = "",
    ) -> None:
        """Without `settings` the fleet is stock."""
        self.front_end, self.release = front_end, cluster.release
        env = {f"SGLANG_GUARD_{name.upper()}": value for name, value in (settings or {}).items()}
        by_role = {"prefill": flags, "decode": f"{flags} {decode_flags}"}
        self.prefill: Worker
        self.decode: Worker
        self.routers: list[Process]
        if front_end == "dynamo":
            registry = Path(tempfile.mkdtemp(dir=home.HOME / "logs"))
            self.prefill, self.decode, frontend = dynamo.start(cluster, registry, by_role, settings is not None, env)
            self.routers = [frontend]
        else:
            options = {"front_end": front_end, "env": env, "launcher": STOCK if settings is None else GUARD}
            self.prefill, self.decode = (cluster.worker(role, by_role[role], **options) for role in by_role)
            kinds = ["smg", "sglang-router"] if front_end == "rust" else ["smg"]
            self.routers = [cluster.router(kind, self.prefill, self.decode, flags=_NO_BREAKER) for kind in kinds]

    def ask(self, ids: list[int], router: Process | None = None, timeout: float = PATIENCE_S, **fields: Any) -> Reply:
        headers = fields.pop("headers", None)
        url = (router or self.routers[0]).url
        if self.front_end == "dynamo":
            body = {"model": "lab", "prompt": ids, "max_tokens": 6, "temperature": 0, "ignore_eos": True}
            return post(f"{url}/v1/completions", body | fields, timeout, headers)
        return post(f"{url}/generate", greedy(ids) | {"model": "lab", **fields}, timeout, headers)

    def text(self, ids: list[int], router: Process | None = None) -> str:
        reply = self.ask(ids, router)
        if reply.status != 200:
            raise AssertionError(f"expected an answer, got {reply}")
        answer = reply.json()
        answer = answer[0] if isinstance(answer, list) else answer
        return str((answer.get("choices") or [answer])[0]["text"])

    def fill(self, tenant: str) -> None:
        """Leave one tenant's state in nearly all pages of both pools. It waits if any request still holds its own."""
        together(lambda i: self.text(prompt(425, (tenant, i))), range(3))

    def skip_transfer(self) -> str:
        """What decode answers to a client that reaches it directly and selects the health checks' path."""
        ids, router = prompt(40), self.routers[0]
        if isinstance(router, dynamo.Frontend):
            request = {"token_ids": ids, "stop_conditions": {"max_tokens": 2}, "sampling_options": {}}
            return router.send_past("backend", request | {"bootstrap_info": _SKIP, "_HEALTH_CHECK": True})
        if self.front_end == "rust":
            return post(f"{self.decode.url}/generate", greedy(ids) | _SKIP).text
        sampling: Any = {"max_new_tokens": 2, "n": 1, "top_p": 1, "top_k": 1, "repetition_penalty": 1}
        call = {"request_id": "WARMUP_1", "tokenized": {"input_ids": ids}, "sampling_params": sampling}
        arguments = self.decode.url.removeprefix("http://"), json.dumps(call | {"disaggregated_params": _SKIP})
        env = home.variables([home.grpc_servicer(self.release)])
        done = subprocess.run([home.PYTHON, "-c", _GRPC_CALL, *arguments], env=env, capture_output=True, text=True)
        return done.stdout + done.stderr
