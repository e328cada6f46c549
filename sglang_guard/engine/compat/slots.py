"""Who holds which slots in a scheduler, how to take them from one request, and the layouts that the ledger knows."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat.protocols import Req, Tensor
from sglang_guard.policy.capacity import Role

WORKER = "sglang.srt.managers.tp_worker"
POOLS = "sglang.srt.mem_cache.memory_pool"
STREAMER = "sglang.srt.managers.scheduler_components.output_streamer"
_BATCH = "sglang.srt.managers.schedule_batch"
# Where each release takes a retracted request's backup
BACKUPS = (
    f"{_BATCH}:retraction_backup",
    f"{_BATCH}:backup_kv_cache",
    "sglang.srt.managers.scheduler_components.request_retirer:backup_kv_cache",
)
# The name of each allocator's free list. Any other class may number its pages in another way.
FREE_LISTS = {
    "TokenToKVPoolAllocator": "free_pages",
    "PagedTokenToKVPoolAllocator": "free_pages",
    "MambaSlotAllocator": "free_slots",
}
_KV_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "DSATokenToKVPool", "SWAKVPool", "HybridLinearKVPool")
_TREES = ("UnifiedRadixCache", "RadixCache", "HiRadixCache", "ChunkCache", "SWAChunkCache")
_SPECULATORS = ("NGRAMWorker", "EAGLEWorkerV2")
_OTHER_WAYS = (
    *("enable_hisparse", "enable_unified_memory", "enable_pdmux", "dllm_algorithm", "elastic_ep_backend"),
    *("enable_unified_cache_external_linker", "enable_lmcache", "enable_flexkv", "radix_cache_backend"),
    "enable_encoder_swa_bounded_replay",
)


class Allocators(NamedTuple):
    full: Any
    window: Any
    states: Any


class Holding(NamedTuple):
    """One row of the table of slots. The prefix cache owns its first `shared` slots."""

    row: int
    shared: int
    length: int
    state: Tensor | None


def allocators(scheduler: Any) -> Allocators:
    both = scheduler.token_to_kv_pool_allocator
    states = getattr(scheduler.req_to_token_pool, "mamba_allocator", None)
    if type(both).__name__ == "SWATokenToKVPoolAllocator":
        return Allocators(both.full_attn_allocator, both.swa_attn_allocator, states)
    return Allocators(both, None, states)


def obstacles(scheduler: Any) -> Iterator[str]:
    """What the ledger has never run with, in words that can follow "with"."""
    args, pools, runner = scheduler.server_args, allocators(scheduler), scheduler.tp_worker.model_runner
    resolved = compat.upstream("sglang.srt.runtime_context", "get_exec")().mamba
    tree, speculator = cache.tree(scheduler), scheduler.draft_worker
    parts = [(pool, FREE_LISTS) for pool in pools] + [(runner.token_to_kv_pool, _KV_POOLS)]
    for part, known in [*parts, (tree, _TREES), (speculator, _SPECULATORS)]:
        if part is not None and type(part).__name__ not in known:
            yield f"a {type(part).__name__}"
    yield from (f"--{flag.replace('_', '-')}" for flag in _OTHER_WAYS if getattr(args, flag, None))
    has_states, transfers = pools.states is not None, getattr(scheduler, "disagg_decode_transfer_queue", None)
    found = {
        f"the device {scheduler.device}": scheduler.device not in ("cpu", "cuda"),
        "pipeline parallelism": args.pp_size > 1,
        "context parallelism": scheduler.attn_cp_group.world_size > 1 or (getattr(args, "dcp_size", 1) or 1) > 1,
        "an encoder-decoder model": scheduler.model_config.is_encoder_decoder,
        "a model that manages its own slots": getattr(scheduler, "uocr_runtime", None) is not None,
        "receiving into host memory": getattr(transfers, "enable_host_receive", False),
        "--hicache-host-memory-mode buffer_only": getattr(tree, "buffer_pipeline", None) is not None,
        "a window's ring": getattr(scheduler.token_to_kv_pool_allocator, "swa_req_ring", False),
        "Mamba's extra_buffer": has_states and not tree.disable and "extra" in resolved.mamba_radix_cache_strategy,
        "Mamba's checkpoint pool": getattr(scheduler.req_to_token_pool, "mamba_ckpt_pool", None) is not None,
        "speculation on a Mamba model": has_states and speculator is not None,
    }
    yield from (name for name, is_there in found.items() if is_there)


def held_by(owner: Any) -> Any:
    """What has the row of a request or of a session. On 0.5.18 that is the owner itself."""
    kv = getattr(owner, "kv", None)
    return kv if hasattr(kv, "req_pool_idx") else owner


def row_of(owner: object) -> int | None:
    row: int | None = held_by(owner).req_pool_idx
    return row


def committed(req: Req) -> int:
    return int(held_by(req).kv_committed_len)


def holdings(scheduler: Any, reqs: Iterable[Any]) -> list[Holding]:
    """Of these requests, and of the streaming sessions, which keep their rows between turns."""
    sessions = getattr(getattr(scheduler.tree_cache, "session", scheduler.tree_cache), "slots", {})
    found = {}
    for owner in (*sessions.values(), *reqs):
        if (row := (held := held_by(owner)).req_pool_idx) is not None and owner.kv is not None:
            found[row] = Holding(row, held.cache_protected_len, owner.kv.kv_allocated_len, held.mamba_pool_idx)
    return list(found.values())


def evict_all(scheduler: Any) -> None:
    """From the prefix cache and its host tier, whatever no request or copy is using."""
    tree, pools = cache.tree(scheduler), allocators(scheduler)
    if not tree.disable:
        wanted = compat.upstream("sglang.srt.mem_cache.base_prefix_cache", "EvictParams")
        tree.evict(wanted(num_tokens=pools.full.size, mamba_num=pools.states.size if pools.states else 0))
        if pools.window is not None:
            compat.upstream("sglang.srt.mem_cache.common", "evict_from_tree_cache")(tree, pools.window.size)
        if getattr(tree, "cache_controller", None) is not None:
            tree.evict_host(tree.cache_controller.mem_pool_host.size)


def copies_under_way(scheduler: Any) -> set[object]:
    """HiCache's. Each keeps a node of the prefix cache from being evicted."""
    kinds = ("queued_backups", "ongoing_write_through", "ongoing_load_back", "ongoing_backup")
    return {(kind, key) for kind in kinds for key in getattr(cache.tree(scheduler), kind, ())}


def is_between_chunks(batch: Any, req: Any) -> bool:
    """Whether this step's result has no token for the request."""
    if hasattr(req, "inflight_middle_chunks"):
        return bool(req.inflight_middle_chunks > 0)
    return batch.forward_mode.is_extend() and req is batch.chunked_req


def can_compute_again(scheduler: Any, req: Any) -> bool:
    """Whether SGLang can drop a step's result for this request and retract it, with nothing of that step left."""
    # A grammar may have taken the step's token already.
    has_more_than_tokens = req.grammar or req.session or req.return_hidden_states or req.input_embeds is not None
    if has_more_than_tokens or getattr(req, "beam_group", None) is not None:
        return False
    if compat.role(scheduler) is Role.PREFILL:
        has_sent = req.start_send_idx != req.disagg_decode_prefix_len
        return not (has_sent or req.pending_bootstrap or req.return_logprob or req.return_sampling_mask)
    if compat.role(scheduler) is Role.DECODE:  # prefill gets only the tokens
        return (
            req.multimodal_inputs is None and req.positional_embed_overrides is None and not compat.skips_transfer(req)
        )
    # Before 1.0.1, the requests behind a retracted one in its batch would get its prompt's logprobs.
    return hasattr(scheduler, "still_in_batch") or not req.return_logprob


def retract(scheduler: Any, req: Any) -> None:
    """Free a request's slots. SGLang then skips its results, but keeps it in its batches."""
    retract_all = compat.upstream(_BATCH, "retract_all")
    parts = inspect.signature(retract_all).parameters.keys() - {"reqs", "offload_kv"}
    backup = {} if "request_retirer" in parts else {"offload_kv": False}
    retract_all(reqs=[req], **{name: getattr(scheduler, name) for name in parts}, **backup)
    if getattr(req, "owner_list", None) is not None:
        req.owner_list._leave([req])


@contextlib.contextmanager
def skipping_retracted(scheduler: Any) -> Iterator[None]:
    """Before 1.0.1, SGLang looks for retracted requests in a result only if it overlaps its steps."""
    processor = scheduler.batch_result_processor
    if hasattr(scheduler, "still_in_batch") or processor.enable_overlap:
        yield
        return
    object.__setattr__(processor, "enable_overlap", True)
    try:
        yield
    finally:
        object.__setattr__(processor, "enable_overlap", False)


def take_out_of_batches(scheduler: Any, reqs: Collection[Req]) -> None:
    for batch in (scheduler.running_batch, scheduler.last_batch):
        if batch is not None and any(req in reqs for req in batch.reqs):
            batch.filter_batch(keep_indices=[i for i, req in enumerate(batch.reqs) if req not in reqs])
            batch.batch_is_full = False


def queue_again(scheduler: Any, req: Any) -> None:
    """For a request that `retract` has freed. Decode asks prefill to compute it again."""
    if compat.role(scheduler) is Role.ORDINARY:
        scheduler._add_request_to_queue(req, is_retracted=True)
        return
    if hasattr(req, "pd_rebootstrap_forced_output_id"):
        req.pd_rebootstrap_forced_output_id, req.pd_rebootstrap_in_progress = req.output_ids.pop(), True
    scheduler.disagg_decode_prealloc_queue.add(req, is_rebootstrap=True)


def prefill_again(scheduler: Any, req: Any) -> None:
    """For a request that prefill has computed, and of which it has sent nothing. Its hand-off stays as it is."""
    if isinstance(sending := getattr(scheduler, "disagg_prefill_inflight_queue", None), list):
        sending.remove(req)
    names = "pending_bootstrap", "start_send_idx", "disagg_decode_prefix_len", "prefill_attempt_count"
    kept, req.prefill_attempt_count = {name: getattr(req, name) for name in names}, -1  # so it waits for no bootstrap
    scheduler.optimistic_release_and_requeue(req)
    for name, value in kept.items():
        setattr(req, name, value)


def send_abort(scheduler: Any, req: Req, finish: dict[str, Any]) -> None:
    abort = compat.upstream(compat.SCHEDULER, "AbortReq")(rid=req.rid, finished_reason=finish)
    getattr(scheduler, "send_abort_output", scheduler.ipc_channels.send_to_tokenizer.send_output)(abort, req)
