"""Times all of the guard's code on one request's path, with SGLang's own work left out. Prints JSON.

Each hook wraps a function that does nothing, and is given SGLang's real request objects and metadata buffers.
The same pass without the hooks is timed in turn, and taken off.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import activation, compat, run
from sglang_guard.policy.capacity import Limits
from tests.lab.cluster import free_port
from tests.lab.rig import ROOM, Rig

LENGTHS = (1000, 1_048_576)
_ROOMY = 2 * LENGTHS[-1]
_SCOPE = {"type": "http", "path": "/generate", "headers": [(b"accept", b"*/*")] * 6}


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _hooks(guarded: bool, patches: Any, **originals: Any) -> Any:
    hooks = SimpleNamespace()
    for patch in patches:
        name = patch.name.rpartition(".")[2]
        original = originals.get(name, _nothing)
        setattr(hooks, name, patch.wrap(original) if guarded else original)
    return hooks


def front_end(role: str, ids: list[int], guarded: bool) -> Callable[[], Awaitable[None]]:
    from sglang_guard.engine import front, web

    run.open_folder(1)
    run.publish(run.Report("tokenizer", os.getpid()))
    run.publish(run.Report("scheduler", os.getpid(), limits=Limits(role, _ROOMY, _ROOMY, 1, 0, _ROOMY)))
    port = free_port()  # nothing listens: a request that goes well sends no message
    args = SimpleNamespace(host="127.0.0.1", disaggregation_bootstrap_port=port, disaggregation_transfer_backend="")
    manager = SimpleNamespace(server_args=args, allow_auto_truncate=False)
    obj = compat.upstream(compat.TOKENIZER, "GenerateReqInput")(
        input_ids=ids, stream=True, bootstrap_host="127.0.0.1", bootstrap_port=port, bootstrap_room=ROOM
    )
    obj.normalize_batch_and_arguments()

    async def generate(*_: Any) -> AsyncIterator[Any]:
        hooks._init_req_state(manager, obj)
        hooks._validate_one_request(manager, obj, ids)
        yield {"meta_info": {}}

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await receive()
        await send({"type": "http.response.start", "status": 200})
        async for _ in hooks.generate_request(manager, obj):
            await send({"type": "http.response.body", "body": b"x", "more_body": True})
        await send({"type": "http.response.body"})

    async def wire(*_: Any) -> Any:
        return {"type": "http.request"}

    hooks = _hooks(guarded, front.PATCHES, generate_request=generate)
    middleware: Any = web.GuardMiddleware(app) if guarded else app
    return lambda: middleware(_SCOPE, wire, wire)


def scheduler(role: str, ids: list[int], guarded: bool) -> Callable[[], None]:
    from sglang_guard.engine import door, fence, holding, judging, sending

    rig = Rig()
    rig.hand_off(ids)
    req, entry = rig.prefill_request(ids), rig.reservation(ids)
    ranks = SimpleNamespace(attn_tp_rank=0, attn_cp_rank=0, pp_rank=0)
    owner = SimpleNamespace(ps=ranks, transfer_backend=SimpleNamespace(value="mooncake"))
    door.prepare(owner, Limits(role, _ROOMY, _ROOMY, 1, 0, _ROOMY))
    rig.queue.queue = [entry]
    untouched = dict(vars(entry))

    def poll(_: Any) -> list[int]:
        hooks._apply_metadata_gate(polls := [compat.SUCCESS], [entry], rig.buffers)
        return polls

    def on_prefill() -> None:
        hooks._add_request_to_queue(owner, req)
        hooks.finalize_bootstrap(None, req)
        req.disagg_kv_sender._guard_sent = 0
        hooks.set_buf(rig.buffers, req)
        hooks.send(req.disagg_kv_sender, num_kv_tokens=len(ids))
        hooks.get(None)

    def on_decode() -> None:
        entry.__dict__ = dict(untouched)
        hooks._add_request_to_queue(owner, entry.req)
        hooks.poll(entry.kv_receiver)
        hooks.send_metadata(entry.kv_receiver, (), decode_prefix_len=0)
        hooks.poll(entry.kv_receiver)
        hooks._poll_with_metadata_gate(rig.queue)
        hooks._commit_transfer_to_req(rig.queue, entry)
        hooks.clear(entry.kv_receiver)
        assert not (guarded and entry._guard_refused)

    backend = [sending.backend_patch(Rig), judging.backend_patch(Rig), *holding.patches(Rig)]
    hooks = _hooks(
        guarded,
        [*door.PATCHES, *fence.PATCHES, *sending.PATCHES, *judging.PATCHES, *backend],
        _poll_with_metadata_gate=poll,
        finalize_bootstrap=lambda *_: True,
    )
    return on_prefill if role == "prefill" else on_decode


async def microseconds(role: str, length: int) -> float:
    ids = list(range(length))
    passes = [(front_end(role, ids, guarded), scheduler(role, ids, guarded)) for guarded in (False, True)]
    samples: list[list[float]] = [[], []]
    for _ in range(2000):
        for times, (in_front_end, in_scheduler) in zip(samples, passes, strict=True):
            began = time.perf_counter()
            await in_front_end()
            in_scheduler()
            times.append(time.perf_counter() - began)
    return (statistics.median(samples[1]) - statistics.median(samples[0])) * 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        activation.begin(Settings())
        importlib.import_module(compat.HTTP)
        timings = {
            role.capitalize(): [min(asyncio.run(microseconds(role, length)) for _ in range(5)) for length in LENGTHS]
            for role in ("prefill", "decode")
        }
    print(json.dumps(timings))


if __name__ == "__main__":
    main()
