"""Times all of the guard's code on one request's path, with SGLang's own work left out. Prints JSON.

Each hook wraps a function that does nothing, and is given SGLang's real request objects and metadata buffers.
The same pass without the hooks is timed in turn, and taken off. The marks depend on the model; kv/bench.py times them.
A figure is the best of five medians of 2,000 passes. The processor's caches are warm, so a busy worker takes longer.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any

import msgspec

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.capacity.admission import Admission
from sglang_guard.engine.compat import messages
from sglang_guard.engine.copies.reservations import Reservations
from sglang_guard.engine.frontends.sglang_http import GuardMiddleware
from sglang_guard.engine.frontends.tokenizer import TokenizerGuard
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.hooks.records import ReceiverRecord, record
from sglang_guard.engine.peers.aborts import Aborts
from sglang_guard.engine.peers.endings import Endings
from sglang_guard.engine.peers.fences import PrefillFences
from sglang_guard.engine.peers.holds import DecodeHolds
from sglang_guard.engine.peers.prefills import Prefills
from sglang_guard.engine.processes import activation
from sglang_guard.engine.tenants import setup
from sglang_guard.engine.tenants.scheduler import Namespaces
from sglang_guard.engine.tenants.tokenizer import Tenants
from sglang_guard.engine.upstream_fixes.bad_values import OpenAIRequests
from sglang_guard.policy.capacity import Limits, Role
from sglang_guard.policy.fields import Bounds
from sglang_guard.policy.namespace import Claim
from tests.lab.cluster.processes import free_port
from tests.lab.rig import ROOM, Rig, cpu_stream, ignore, rank_of

LENGTHS = (1000, 1_048_576)
_ROOMY = 2 * LENGTHS[-1]
_SCOPE = {"type": "http", "path": "/generate", "headers": [(b"accept", b"*/*")] * 5 + [(b"authorization", b"Bearer a")]}


def _hooks(guarded: bool, protections: list[object], **originals: Any) -> Any:
    """The protections' hooks by their targets' names, each called through a wrapper as in a worker."""

    def wrapped(call: Any) -> Any:
        return lambda *args, **kwargs: call(*args, **kwargs)

    hooks = SimpleNamespace()
    for protection in protections:
        for patch in patching.declared(type(protection)):
            name = patch.name.rpartition(".")[2]
            original = originals.get(name, ignore)
            setattr(
                hooks, name, wrapped(functools.partial(patch.method, protection, original)) if guarded else original
            )
    return hooks


def front_end(role: Role, ids: list[int], guarded: bool) -> Callable[[], Awaitable[None]]:
    run.open_folder(1)
    run.publish(run.Report(kind="scheduler", limits=Limits(role, _ROOMY, _ROOMY, 1, 0, _ROOMY)))
    port = free_port()  # nothing listens: a request that goes well sends no message
    args = SimpleNamespace(host="127.0.0.1", disaggregation_bootstrap_port=port, disaggregation_transfer_backend="")
    args.disaggregation_mode, args.port, args.api_key, args.admin_api_key = role.value, port, None, None
    args.allow_auto_truncate = False
    manager: Any = SimpleNamespace(server_args=args, is_pause=False, disaggregation_mode=role)
    obj = compat.upstream(compat.TOKENIZER, "GenerateReqInput")(
        input_ids=ids, stream=True, bootstrap_host="127.0.0.1", bootstrap_port=port, bootstrap_room=ROOM
    )
    obj.normalize_batch_and_arguments()
    manager.rid_to_state = {(rid := obj.rid): SimpleNamespace()}

    async def generate(*_: Any) -> AsyncIterator[Any]:
        obj.rid = None
        hooks.normalize_batch_and_arguments(obj)
        hooks._init_req_state(manager, obj)
        await hooks._tokenize_one_request(manager, obj)
        yield {"meta_info": {}}

    async def tokenize(*_: Any) -> object:
        hooks._validate_one_request(manager, obj, ids)
        return hooks._create_tokenized_object(manager, obj)

    def tokenized(*_: Any) -> object:
        return SimpleNamespace(sampling_params=SimpleNamespace(custom_params=None), cache_salt=None)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await receive()
        hooks._validate_request(None, obj)  # these three are a chat's, whose path has the most hooks
        hooks._convert_to_internal_request(None, obj)
        hooks._process_messages(None, obj)
        await send({"type": "http.response.start", "status": 200})
        async for _ in hooks.generate_request(manager, obj):
            await send({"type": "http.response.body", "body": b"x", "more_body": True})
        await send({"type": "http.response.body"})

    async def wire(*_: Any) -> Any:
        return {"type": "http.request"}

    report = run.Report(kind="tokenizer")
    guard = TokenizerGuard(Settings(), manager, Tenants(Settings(), manager, None, report), report)
    hooks = _hooks(
        guarded,
        [guard, OpenAIRequests(Settings())],
        generate_request=generate,
        _tokenize_one_request=tokenize,
        _create_tokenized_object=tokenized,
        normalize_batch_and_arguments=lambda _: setattr(obj, "rid", rid),
    )
    middleware: Any = GuardMiddleware(app) if guarded else app
    middleware._guard = guard
    return lambda: middleware(_SCOPE, wire, wire)


def _message(req: Any) -> Any:
    """The message in which this request would have reached its scheduler."""
    kind = compat.upstream(messages.IO, "TokenizedGenerateReqInput")
    unset = {field.name: None for field in msgspec.structs.fields(kind) if field.required}
    given = {"rid": req.rid, "bootstrap_host": req.bootstrap_host, "bootstrap_room": ROOM, "stream": True}
    req.sampling_params.normalize(None)
    return kind(**unset | given | {"input_ids": req.origin_input_ids, "sampling_params": req.sampling_params})


def scheduler(role: Role, ids: list[int], guarded: bool) -> Callable[[], None]:
    rig = Rig()
    rig.hand_off(ids)
    req, entry = rig.prefill_request(ids), rig.reservation(ids)
    sender, receiver = req.disagg_kv_sender, entry.kv_receiver
    rig.queue.queue = [entry]
    rig.queue.kv_manager = SimpleNamespace(system_dp_rank=0, attn_dp_rank=0, pp_size=1, rank_port=1)
    rig.queue.kv_manager.kv_args = SimpleNamespace(state_data_lens=[], state_item_lens=[])
    rig.queue.kv_manager.transfer_infos = {ROOM: {"session": SimpleNamespace(dst_port=1)}}
    receiver.kv_mgr, receiver.bootstrap_addr = rig.queue.kv_manager, f"127.0.0.1:{(port := free_port())}"
    entry.req.bootstrap_port = port
    rows = SimpleNamespace(available_size=lambda: 8)
    queues = {"disagg_decode_transfer_queue": rig.queue, "disagg_decode_prealloc_queue": rig.queue}
    rank = rank_of(
        SimpleNamespace(
            disaggregation_mode=role, req_to_token_pool=rows, req_to_metadata_buffer_idx_allocator=rows, **queues
        ),
        role,
        Settings(),
        _ROOMY,
    )
    chunk, stamp = SimpleNamespace(room=ROOM), setup.stamps().stamp(Claim("guard-t" + "0" * 32, 0, "0" * 24))
    endings, message = Endings(rank), _message(req)
    admission, prefills = Admission(rank, endings), Prefills(rank, ignore)
    endings.prefills = prefills if role is Role.DECODE else None
    admission._bounds = Bounds(_ROOMY, _ROOMY, 8, 128, None, False)
    assert admission._find_flaw(message) is None

    def poll(_: Any) -> list[int]:
        hooks._apply_metadata_gate(polls := [compat.SUCCESS], [entry], rig.buffers)
        return polls

    def on_prefill() -> None:
        req._guard = sender._guard = None
        hooks.process_input_requests(None, hooks._pull_raw_reqs(None))
        hooks.handle_generate_request(None, message)
        hooks.init_req_max_new_tokens(None, req)
        hooks.__init__(req, "", "", ids, None, cache_salt=stamp)
        hooks._add_request_to_queue(None, req)
        hooks.finalize_bootstrap(None, req)
        hooks.set_buf(rig.buffers, req)
        hooks.send(sender, (), num_kv_tokens=len(ids))
        hooks.get(None)

    def on_decode() -> None:
        entry.req._guard = receiver._guard = None
        hooks.process_input_requests(None, hooks._pull_raw_reqs(None))
        hooks.handle_generate_request(None, message)
        hooks.init_req_max_new_tokens(None, entry.req)
        hooks.__init__(entry.req, "", "", ids, None, cache_salt=stamp)
        hooks._add_request_to_queue(None, entry.req)
        hooks.poll(receiver)
        hooks.send_metadata(receiver, (), decode_prefix_len=0)
        hooks.poll(receiver)
        hooks._poll_with_metadata_gate(rig.queue)
        hooks._commit_transfer_to_req(rig.queue, entry)
        hooks.clear(receiver)
        assert not guarded or record(receiver, ReceiverRecord).handoff.refused is False

    fences = PrefillFences()
    fences.manager = rig.queue.kv_manager
    side = (
        [rig.prefill, fences]
        if role is Role.PREFILL
        else [rig.decode, Reservations(rank, cpu_stream(), DecodeHolds(rank, prefills), None)]
    )
    hooks = _hooks(
        guarded,
        [admission, endings, Aborts(rank, {}), Namespaces(rank.requests.add), *side],
        _pull_raw_reqs=lambda _: [message],
        _poll_with_metadata_gate=poll,
        finalize_bootstrap=lambda *_: True,
        get=lambda _: chunk,
        poll=lambda _: compat.WAITING,
    )
    return on_prefill if role is Role.PREFILL else on_decode


async def microseconds(role: Role, length: int) -> float:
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
            role.value.capitalize(): [
                min(asyncio.run(microseconds(role, length)) for _ in range(5)) for length in LENGTHS
            ]
            for role in (Role.PREFILL, Role.DECODE)
        }
    print(json.dumps(timings))


if __name__ == "__main__":
    main()
