"""SGLang's real hand-off classes, wired up without a model or a network.

For the contract tests and for timing the hooks. Needs one release on the path.
"""

from __future__ import annotations

import inspect
import weakref
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.copies.receipt.decode import DecodeReceipts
from sglang_guard.engine.copies.receipt.prefill import PrefillReceipts
from sglang_guard.engine.copies.reservations import Reservations
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.policy.capacity import Limits, Role
from sglang_guard.policy.handoff import Finding
from tests.lab import home

ROOM = 4242
_CONTEXT = "sglang.srt.runtime_context"


_published: list[Any] = []


def runtime(*more_flags: str) -> Any:
    """Publish SGLang's configuration and open a process group of one. Only the first call does anything."""
    import torch.distributed as dist

    if _published:
        return _published[0]
    flags = [
        "--model-path",
        str(home.model_folder("llama")),
        "--device",
        "cpu",
        "--attention-backend",
        "torch_native",
        *more_flags,
    ]
    args = compat.upstream(compat.ARGS, "prepare_server_args")(flags)
    getattr(args, "resolve_once", lambda: None)()
    place = {"ranks": compat.upstream(_CONTEXT, "SpawnRanks")(0)} if compat.has(_CONTEXT, "SpawnRanks") else {}
    compat.upstream(_CONTEXT, "publish")(args, role="scheduler", **place)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _published.append(args)
    return args


def parallel_groups() -> None:
    """SGLang's groups of ranks, each of this process alone."""
    state = "sglang.srt.distributed.parallel_state"
    compat.upstream(state, "init_distributed_environment")(1, 0, local_rank=0, backend="gloo")
    compat.upstream(state, "initialize_model_parallel")()
    start = compat.upstream("sglang.srt.layers.dp_attention", "initialize_dp_attention")
    model = SimpleNamespace(hf_config=None, hidden_size=8, dtype=None)
    start(runtime(), *[model] * ("model_config" in inspect.signature(start).parameters))


def metadata_buffers() -> Any:
    import torch

    buffers = compat.upstream(compat.PD, "MetadataBuffers")
    later = {"max_sampling_mask_tokens": 0, "kv_checksum_enabled": True}.items()
    known = inspect.signature(buffers).parameters
    return buffers(2, 8, torch.float32, **{name: value for name, value in later if name in known})


def request(ids: Sequence[int]) -> Any:
    sampling = compat.upstream("sglang.srt.sampling.sampling_params", "SamplingParams")()
    pairing = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": ROOM}
    return compat.upstream(compat.SCHEDULER, "Req")("rig", "", array("q", ids), sampling, **pairing)


def ignore(*args: Any, **kwargs: Any) -> None:
    """Where a transfer engine would take over."""


def rank_of(scheduler: Any, role: Role, settings: Settings, tokens: int = 1024) -> Rank:
    """A rank that speaks for its worker, around as much of a scheduler as the caller needs."""
    rank = object.__new__(Rank)
    rank.scheduler, rank.settings, rank.role, rank.transfers, rank.speaks = scheduler, settings, role, True, True
    rank.requests, rank.differences = weakref.WeakSet(), {}
    rank.limits = Limits(role, tokens, tokens, 1, 0, tokens)
    return rank


class Receiver:
    """Stands for the back end's receiver once its transfer has ended."""

    bootstrap_addr, bootstrap_room, clear = "127.0.0.1:1", ROOM, ignore

    def poll(self) -> int:
        return compat.SUCCESS


def cpu_stream() -> Stream:
    import torch

    return Stream(SimpleNamespace(device="cpu", device_module=torch.cpu))


class Rig:
    """One metadata row stands for both ends of the wire. The newest rig's receipts are the ones in effect."""

    def __init__(self, settings: Settings | None = None, digest: Any = None, write_check: Any = None) -> None:
        args = runtime()
        self.buffers = metadata_buffers()
        scheduler = SimpleNamespace(server_args=args, enable_decode_hicache=False, disagg_metadata_buffers=self.buffers)
        weights: Any = SimpleNamespace(identity=7, adapter_of=lambda req: 0)
        self.weights = weights
        self.prefill = PrefillReceipts(rank_of(scheduler, Role.PREFILL, settings or Settings()), weights, digest)
        rank = rank_of(scheduler, Role.DECODE, settings or Settings())
        self.decode = DecodeReceipts(rank, weights, None, digest, ignore, write_check)
        self.reservations = Reservations(rank, cpu_stream(), None, write_check)
        patching.attach(self.prefill, self.decode, self.reservations)
        self.queue = object.__new__(compat.upstream(compat.DECODE, "DecodeTransferQueue"))
        vars(self.queue).update(metadata_buffers=self.buffers, scheduler=scheduler, gloo_group=None)

    def prefill_request(self, ids: Sequence[int], held: int = 0) -> Any:
        req = request(ids)
        req.output_ids.append(1)
        req.metadata_buffer_index, req.disagg_decode_prefix_len = 0, held
        req.disagg_kv_sender = SimpleNamespace(bootstrap_room=ROOM)
        return req

    def hand_off(self, ids: Sequence[int], chunks: Sequence[int] = (), held: int = 0, **fields: Any) -> None:
        req = self.prefill_request(ids, held)
        vars(req).update(fields)
        *earlier, last = chunks or [len(ids)]
        for tokens in earlier:
            self.prefill.send(ignore, req.disagg_kv_sender, (), num_kv_tokens=tokens)
        self.buffers.set_buf(req)
        self.prefill.send(ignore, req.disagg_kv_sender, (), num_kv_tokens=last)

    def reservation(self, ids: Sequence[int], held: int = 0) -> Any:
        receiver: Any = Receiver()
        self.reservations.send_metadata(ignore, receiver, (), decode_prefix_len=held)
        self.reservations.poll(Receiver.poll, receiver)
        return compat.upstream(compat.DECODE, "DecodeRequest")(request(ids), receiver, metadata_buffer_index=0)

    def _enqueue(self, entry: Any) -> None:
        self.queue.queue = SimpleNamespace(items=lambda: [entry]) if hasattr(self.queue, "request_lists") else [entry]

    def poll(self, entry: Any) -> Any:
        self._enqueue(entry)
        return self.queue._poll_with_metadata_gate()

    def reduce(self, entry: Any) -> Finding | None:
        """The finding that comes out of SGLang's reduction over the ranks, before the guard acts on it."""
        self._enqueue(entry)
        (state,) = type(self.queue)._poll_with_metadata_gate.__wrapped__(self.queue)
        return None if state == compat.TRANSFERRING else self.decode.judge.findings[state - compat.SUCCESS]
