"""SGLang's real hand-off classes, wired up without a model or a network.

For the contract tests and for timing the hooks. Needs one release on the path.
"""

from __future__ import annotations

import functools
import inspect
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.boot import patching
from sglang_guard.engine.kv_bytes.preparation import Preparation
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.receipt.decode import DecodeReceipts
from sglang_guard.engine.receipt.prefill import PrefillReceipts
from sglang_guard.policy.capacity import Limits, Role
from sglang_guard.policy.handoff import Finding
from tests.lab import home

ROOM = 4242


@functools.cache
def runtime() -> Any:
    """Publish SGLang's configuration and open a process group of one."""
    import torch.distributed as dist

    flags = [
        "--model-path",
        str(home.model_folder("llama")),
        "--device",
        "cpu",
        "--attention-backend",
        "torch_native",
    ]
    args = compat.upstream(compat.ARGS, "prepare_server_args")(flags)
    getattr(args, "resolve_once", lambda: None)()
    compat.upstream("sglang.srt.runtime_context", "publish")(args, role="scheduler")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return args


def ignore(*args: Any, **kwargs: Any) -> None:
    """Where a transfer engine would take over."""


def rank_of(scheduler: Any, role: Role, settings: Settings, tokens: int = 1024) -> Rank:
    """A rank that speaks for its worker, around as much of a scheduler as the caller needs."""
    rank = object.__new__(Rank)
    rank.scheduler, rank.settings, rank.role, rank.transfers, rank.speaks = scheduler, settings, role, True, True
    rank.limits = Limits(role, tokens, tokens, 1, 0, tokens)
    return rank


class Rig:
    """One metadata row stands for both ends of the wire. The newest rig's receipts are the ones in effect."""

    def __init__(
        self, settings: Settings | None = None, scrub: Any = None, digest: Any = None, write_check: Any = None
    ) -> None:
        import torch

        args = runtime()
        buffers = compat.upstream(compat.PD, "MetadataBuffers")
        later = {"max_sampling_mask_tokens": 0, "kv_checksum_enabled": True}.items()
        known = inspect.signature(buffers).parameters
        self.buffers = buffers(2, 8, torch.float32, **{name: value for name, value in later if name in known})
        scheduler = SimpleNamespace(server_args=args, enable_decode_hicache=False, disagg_metadata_buffers=self.buffers)
        self.prefill = PrefillReceipts(rank_of(scheduler, Role.PREFILL, settings or Settings()), digest)
        preparation = None if scrub is None and write_check is None else Preparation(scrub, write_check)
        rank = rank_of(scheduler, Role.DECODE, settings or Settings())
        self.decode = DecodeReceipts(rank, None, preparation, digest, ignore, write_check)
        patching.attach(self.prefill, self.decode)
        self.queue = object.__new__(compat.upstream(compat.DECODE, "DecodeTransferQueue"))
        vars(self.queue).update(metadata_buffers=self.buffers, scheduler=scheduler, gloo_group=None)

    def request(self, ids: Sequence[int]) -> Any:
        sampling = compat.upstream("sglang.srt.sampling.sampling_params", "SamplingParams")()
        pairing = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": ROOM}
        return compat.upstream(compat.SCHEDULER, "Req")("rig", "", array("q", ids), sampling, **pairing)

    def prefill_request(self, ids: Sequence[int], held: int = 0) -> Any:
        req = self.request(ids)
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
        receiver = SimpleNamespace(poll=lambda: compat.SUCCESS, clear=ignore, bootstrap_addr="127.0.0.1:1")
        self.decode.send_metadata(ignore, receiver, (), decode_prefix_len=held)
        return compat.upstream(compat.DECODE, "DecodeRequest")(self.request(ids), receiver, metadata_buffer_index=0)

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
