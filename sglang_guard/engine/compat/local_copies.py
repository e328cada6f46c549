"""Where SGLang's restores and HiCache's loads write, and the configurations in which the guard cannot tell.

Each obstacle is in words that can follow "cannot cover".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy
import torch
import torch.distributed as dist

from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache, pools
from sglang_guard.engine.compat.pools import Kind
from sglang_guard.engine.compat.protocols import DecodeRequest, Indices
from sglang_guard.engine.compat.slots import held_by
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.local_copies import Copy

CONTROLLER = "sglang.srt.managers.cache_controller"
HYBRID = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller"
HIRADIX = "sglang.srt.mem_cache.hiradix_cache"  # the tree of most models on 0.5.18
DECODE_LOADS = "sglang.srt.disaggregation.decode_hicache_mixin"
HOST_POOLS = "sglang.srt.mem_cache.pool_host"
BATCH = "sglang.srt.managers.schedule_batch"

# With these allocators a slot is a row of the pool, and never moves. That is not so with unified memory or HiSparse.
_ALLOCATORS = {f"{kind}TokenToKVPoolAllocator" for kind in ("", "Paged", "SWA", "PureSWA")}
_OWN_NUMBERS = {"swa": Kind.WINDOW, "mamba": Kind.MAMBA}  # by HiCache's names for its pools
_HOST_POOLS = ("MHATokenToKVPoolHost", "MLATokenToKVPoolHost", "DSAIndexerPoolHost")
_HOST_LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_head")


class Transfer(Protocol):
    """The part of a copy that concerns one of HiCache's pools, other than the main one."""

    name: object
    host_indices: Indices | None
    indices_from_pool: object
    device_indices: Indices | None


class Controller(Protocol):
    """HiCache's cache controller."""

    load_queue: list[Any]
    ack_load_queue: list[Any]
    mem_pool_host: Any
    mem_pool_device_allocator: Any

    def start_loading(self) -> int: ...


class Span(NamedTuple):
    """Slots that a copy must fill, in token order from the start of a page."""

    kind: Kind
    slots: Indices


def controller(scheduler: Any) -> Controller:
    found: Controller = cache.tree(scheduler).cache_controller
    return found


def backup_kind() -> str:
    """cpu_tensor, host_pool or none. SGLang chooses one at start-up if the flag does not."""
    disaggregation = compat.upstream("sglang.srt.runtime_context", "get_disagg")()
    return str(disaggregation.disaggregation_decode_retraction_backup)


def makes_restores(scheduler: Any) -> bool:
    """Whether this rank restores retracted requests. DeepSeek-V4's pool, for one, has no backup in CPU tensors."""
    if compat.role(scheduler) is not Role.DECODE or backup_kind() == "none":
        return False
    unwritten = compat.upstream("sglang.srt.mem_cache.memory_pool", "KVCache.load_cpu_copy")
    return (
        backup_kind() != "cpu_tensor" or getattr(type(pools.target(scheduler)), "load_cpu_copy", None) is not unwritten
    )


def makes_loads(scheduler: Any) -> bool:
    if compat.role(scheduler).value == "decode":
        return bool(scheduler.enable_decode_hicache or other_loader(scheduler))
    return bool(scheduler.enable_hierarchical_cache or other_loader(scheduler))


def other_loader(scheduler: Any) -> str:
    """The flag of a cache that fills the pool without HiCache's controller, or nothing."""
    flags = ("enable_unified_cache_external_linker", "enable_lmcache", "enable_flexkv", "radix_cache_backend")
    return next((f"--{flag.replace('_', '-')}" for flag in flags if getattr(scheduler.server_args, flag, None)), "")


def slot_obstacles(scheduler: Any) -> Iterator[str]:
    """Why a slot's number does not say where in the pool its bytes are."""
    allocator = scheduler.token_to_kv_pool_allocator
    if (name := type(allocator).__name__) not in _ALLOCATORS:
        yield f"an allocator of the class {name}"


def slots_of(scheduler: Any, kind: Kind) -> int | None:
    """How many slots the allocator of a paged kind has."""
    allocator = scheduler.token_to_kv_pool_allocator
    name = {Kind.PAGES: "full_attn_allocator", Kind.WINDOW: "swa_attn_allocator"}.get(kind)
    return None if name is None else int(getattr(allocator, name, allocator).size)


def deals_tokens_out(scheduler: Any) -> bool:
    """Whether each rank holds only a share of each of the allocator's pages, as under decode context parallelism."""
    return bool(scheduler.token_to_kv_pool_allocator.page_size != pools.target(scheduler).page_size)


def load_obstacles(scheduler: Any) -> Iterator[str]:
    """The ways of loading a prefix that take another path than the guard's hooks. Restores are still checked."""
    tree = cache.tree(scheduler)
    if flag := other_loader(scheduler):
        yield f"the loads of {flag}"
    elif (name := type(tree).__name__) not in ("UnifiedRadixCache", "HiRadixCache"):
        yield f"a cache of the class {name}"
    elif (name := type(tree.cache_controller).__name__) not in ("HybridCacheController", "HiCacheController"):
        yield f"a cache controller of the class {name}"
    elif getattr(tree, "buffer_pipeline", None) is not None:
        yield "--hicache-host-memory-mode buffer_only"
    elif (states := _entries(tree.cache_controller).get("mamba")) and (
        states.device_pool is not scheduler.req_to_token_pool.mamba_pool
    ):
        yield "Mamba checkpoints in a pool of their own"


def is_pipelined(scheduler: Any) -> bool:
    return bool(scheduler.server_args.pp_size > 1)


def _entries(found: Controller) -> dict[str, Any]:
    return {str(name): entry for name, entry in getattr(found.mem_pool_host, "entry_map", {}).items()}


def carries_index(scheduler: Any, copy: Copy) -> bool:
    """Whether this kind of copy fills DSA's index. One from host memory does so only if that has a pool for it."""
    if copy is Copy.RESTORE and backup_kind() == "cpu_tensor":
        return True
    return "indexer" in _entries(controller(scheduler))


def of_restore(scheduler: Any, req: Any) -> list[Span]:
    """What a resumed request will read: each token but its last, the last window of those, and its state."""
    held = held_by(req)
    tokens = req.seqlen - 1
    slots = scheduler.req_to_token_pool.req_to_token[held.req_pool_idx, :tokens].long()
    spans = [Span(Kind.PAGES, slots), Span(Kind.REQUEST, torch.tensor([int(held.req_pool_idx)], device="cpu"))]
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    if hasattr(scheduler.token_to_kv_pool_allocator, "swa_attn_allocator"):
        start = max(0, tokens - scheduler.sliding_window_size) // pool.page_size * pool.page_size
        window = pool.translate_loc_from_full_to_swa(slots[start:])
        spans.append(Span(Kind.WINDOW, window[window > 0]))  # 0 stands for a token that has left the window pool
    if held.mamba_pool_idx is not None:
        spans.append(Span(Kind.MAMBA, held.mamba_pool_idx.reshape(1)))
    return spans


def of_load(slots: Indices, transfers: Sequence[Transfer]) -> list[Span]:
    """A load's destination. Any pool without numbers of its own uses those of the KV pages."""
    own = [(_OWN_NUMBERS.get(str(transfer.name)), transfer.device_indices) for transfer in transfers]
    return [Span(Kind.PAGES, slots), *(Span(kind, found) for kind, found in own if kind and found is not None)]


def pages(slots: Indices, page_size: int) -> Any:
    return numpy.asarray(slots[::page_size].cpu()) // page_size


def follow_forward(scheduler: Any) -> None:
    """Order this stream's next work after the step in flight, which may still write for a page's last owner.

    Restores and loads start after whatever this stream has queued, so marks queued here cannot land on their bytes.
    """
    if scheduler.device != "cpu" and (forward := getattr(scheduler, "forward_stream", None)) is not None:
        scheduler.device_module.current_stream().wait_stream(forward)


def load_now(found: Controller) -> None:
    found.start_loading()
    found.ack_load_queue[-1].finish_event.synchronize()


def undo_load(found: Controller, slots: Indices, allocated: Sequence[Transfer], started: bool) -> None:
    """Leave the controller as if it had found no room for its last load. If that has `started`, it must have ended."""
    (found.ack_load_queue if started else found.load_queue).pop()
    allocator = found.mem_pool_device_allocator
    getattr(allocator, "full_attn_allocator", allocator).free(slots)
    for transfer in allocated:
        if str(transfer.name) in _OWN_NUMBERS and transfer.device_indices is not None:
            entry = _entries(found)[str(transfer.name)]
            (entry.device_free_fn or entry.device_pool.free)(transfer.device_indices)
        transfer.device_indices = None


def has_failed(entry: Any) -> bool:
    """Whether decode has given up loading the prefix that it promised prefill."""
    return bool(entry.hicache_restore_status.name == "FAILED")


def fail_by_receiver(entry: DecodeRequest) -> None:
    """Fail a request through its receiver, so that its pages are held.

    Before 0.5.22 a failed load frees them at once, although prefill may still be writing them.
    """
    entry.hicache_restore_status = compat.upstream(DECODE_LOADS, "HiCacheRestoreResult").PENDING  # type: ignore[attr-defined]
    entry.kv_receiver.abort()


def largest(scheduler: Any, values: Sequence[int]) -> list[int]:
    """Each value's maximum over the ranks that share this rank's requests. All of them must call this."""
    found = torch.tensor(values, dtype=torch.int32, device="cpu")
    for group in (scheduler.attn_tp_cpu_group, scheduler.attn_cp_cpu_group):
        if group is not None and dist.get_world_size(group) > 1:
            dist.all_reduce(found, op=dist.ReduceOp.MAX, group=group)
    return list(found.tolist())


def has_storage(scheduler: Any) -> bool:
    """Whether HiCache has a storage tier now. One can be attached and detached while the worker runs."""
    return bool(scheduler.enable_hicache_storage)


def host_pools(found: Controller) -> dict[str, Any]:
    """HiCache's pools in host memory, by name."""
    return {name: entry.host_pool for name, entry in _entries(found).items()} or {"kv": found.mem_pool_host}


def zero_host_pages(pool: Any, slots: Indices) -> None:
    """Zero these host pages in any layout, through the two methods with which a storage back end fills a page."""
    blank = pool.get_dummy_flat_data_page()
    for slot in slots[:: pool.page_size].tolist():
        pool.set_from_flat_data_page(slot, blank)


def host_buffers(name: str, pool: Any) -> tuple[list[int], list[int], list[int]] | None:
    """The addresses, sizes and bytes to a page of a host pool that storage fills with the KV pages, if known."""
    if name in (*_OWN_NUMBERS, "draft", "draft_swa", "draft_indexer"):
        return None
    if type(pool).__name__ not in _HOST_POOLS or pool.layout not in _HOST_LAYOUTS:
        return None
    try:
        (first, sizes), (second, _) = (
            pool.get_page_buffer_meta(torch.arange(pool.page_size) + page * pool.page_size) for page in (0, 1)
        )
    except (AttributeError, ValueError):  # it has no memory on this rank, or cannot name a page's addresses
        return None
    if [after - before for before, after in zip(first, second, strict=True)] != list(sizes):
        return None
    return first, [size * (pool.size // pool.page_size) for size in sizes], sizes
