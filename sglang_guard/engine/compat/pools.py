"""What SGLang's pool objects hold, read from their tensors and not from the code that copies them.

This listing gives the heads' strides, and shows a buffer that SGLang does not register. Pools are told by their exact
class, since a subclass may keep further buffers or number its slots differently. Of any other, only the scales are
listed.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.policy.capacity import Role

_CONFIG = "sglang.srt.configs.model_config"
_CONV_STEP = 64  # a convolution's state has no heads, and ranks split it by channel


class Kind(enum.Enum):
    """Buffers of one kind share their numbering."""

    PAGES = enum.auto()  # by the pages of a request's tokens
    WINDOW = enum.auto()  # by the pages of the sliding window's pool
    MAMBA = enum.auto()  # by the request's slot in the Mamba pool
    REQUEST = enum.auto()  # by the request's row
    OWN = enum.auto()  # in a way that only a hand-off's indices give


class Array(NamedTuple):
    """One buffer. kv.pool.Pool defines `rows` and `step`."""

    kind: Kind
    tensor: Any
    rows: int  # of the tensor in a page
    step: int
    name: str = "KV"


def target(scheduler: Any) -> Any:
    return scheduler.tp_worker.model_runner.token_to_kv_pool


def draft(scheduler: Any) -> Any:
    """The draft model's pool, if it has one of its own."""
    worker = getattr(scheduler, "draft_worker", None)
    pool = None if worker is None else worker.primary_draft_kv_pool
    return None if pool is target(scheduler) else pool


def of_target(scheduler: Any) -> Iterator[Array]:
    """The served model's buffers."""
    yield from of_kv_pool(target(scheduler))
    states = getattr(scheduler.req_to_token_pool, "mamba_pool", None)
    if type(states).__name__ == "MambaPool":
        yield from of_mamba_pool(states)


def of_kv_pool(pool: Any, kind: Kind = Kind.PAGES) -> Iterator[Array]:
    match type(pool).__name__:
        case "SWAKVPool":
            yield from of_kv_pool(pool.full_kv_pool)
            yield from of_kv_pool(pool.swa_kv_pool, Kind.WINDOW)
        case "HybridLinearKVPool":  # its Mamba pool is the one that the request pool has
            yield from of_kv_pool(pool.full_kv_pool)
        case "MHATokenToKVPool":
            yield from _keys_and_values(pool, kind)
        case "MLATokenToKVPool":
            yield from _latents(pool, kind)
        case "DSATokenToKVPool":
            yield from _latents(pool, kind)
            yield from _index(pool, kind)
    yield from _scales(pool, kind)


def of_mamba_pool(pool: Any) -> Iterator[Array]:
    """The convolution and temporal states. The pool's other tensors are working space that no copy carries."""
    for layers in pool.mamba_cache.conv:
        yield from (Array(Kind.MAMBA, layer, 1, _CONV_STEP) for layer in layers)
    yield from (Array(Kind.MAMBA, layer, 1, layer[:1, :1].nbytes) for layer in pool.mamba_cache.temporal)


def _keys_and_values(pool: Any, kind: Kind) -> Iterator[Array]:
    if getattr(pool, "k_scale_buffer", None) is None and pool.kv_cache_layout in ("nhd", "hnd", "vectorized_5d"):
        # The first is (tokens, heads, ...), and the others are (pages, heads, ...).
        rows = pool.page_size if pool.kv_cache_layout == "nhd" else 1
        yield from (Array(kind, tensor, rows, tensor[:1, :1].nbytes) for tensor in (*pool.k_buffer, *pool.v_buffer))


def _latents(pool: Any, kind: Kind) -> Iterator[Array]:
    return (Array(kind, tensor, pool.page_size, tensor[:1].nbytes) for tensor in pool.kv_buffer)


def _index(pool: Any, kind: Kind) -> Iterator[Array]:
    """A row of the index is a page: the keys of all its tokens, then their scales."""
    if getattr(pool, "index_page_size", pool.page_size) == pool.page_size and not getattr(pool, "index_k_fp4", False):
        yield from (Array(kind, each, 1, each[:1].nbytes, "index") for each in pool.index_k_with_scale_buffer)


def _scales(pool: Any, kind: Kind) -> Iterator[Array]:
    """The scales of a 4-bit cache, which some releases keep by slot and do not register."""
    for name in ("k_scale_buffer", "v_scale_buffer", "kv_scale_buffer"):
        for tensor in getattr(pool, name, None) or ():
            rows, rest = divmod(len(tensor), pool.size // pool.page_size + 1)
            if rows and not rest:
                yield Array(kind, tensor, rows, tensor[:1].nbytes, "scales")


def addresses(pool: Any) -> set[int]:
    """The address of every buffer that a pool of any class offers for registration."""
    found: set[int] = set()
    for name in dir(type(pool)):
        if name.startswith("get_") and name.endswith("_buf_infos"):
            with contextlib.suppress(Exception):  # a pool has these methods for parts that it may lack
                found.update(getattr(pool, name)()[0])
    return found


def storages(holder: object, depth: int = 4) -> Iterator[range]:
    """The memory of each tensor that a pool of any class keeps, itself or in its parts."""
    if hasattr(holder, "untyped_storage"):
        storage = holder.untyped_storage()
        yield range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    elif depth and (isinstance(holder, list) or type(holder).__module__.startswith("sglang.srt.mem_cache")):
        for part in holder if isinstance(holder, list) else getattr(holder, "__dict__", {}).values():
            yield from storages(part, depth - 1)


def _full_attention(scheduler: Any) -> Any:
    return getattr(target(scheduler), "full_kv_pool", target(scheduler))


def unread_indexes(scheduler: Any) -> set[int]:
    """The addresses of the indexes of DSA layers that use an earlier layer's top-k.

    Nothing reads them and a newer prefill does not send them, so they get neither marks nor zeros.
    """
    pool, config = _full_attention(scheduler), scheduler.model_config.hf_config
    if not (hasattr(pool, "index_k_with_scale_buffer") and compat.upstream(_CONFIG, "is_deepseek_dsa")(config)):
        return set()
    indexes, skips = pool.index_k_with_scale_buffer, compat.upstream(_CONFIG, "dsa_layer_skips_topk")
    layers = getattr(target(scheduler), "full_attention_layer_id_mapping", None)  # of a Mamba hybrid
    layers = layers or range(pool.start_layer, pool.start_layer + len(indexes))
    return {index.data_ptr() for layer, index in zip(layers, indexes, strict=False) if skips(config, layer)}


def index_page_tokens(page_size: int) -> int:
    """The tokens to a page of DSA's index. From 1.0.1, decode context parallelism may share it out like the KV."""
    name = "dsa_index_k_page_tokens"
    return int(compat.upstream(compat.DECODE, name)(page_size)) if compat.has(compat.DECODE, name) else page_size


def tail_slots(scheduler: Any) -> int:
    """The slots in a request's row of a pooled index's tail."""
    pool = _full_attention(scheduler)
    return int(pool.index_kpool + getattr(pool, "tail_extra_slots", 0))


def in_host_memory(scheduler: Any) -> set[int]:
    """The addresses of the buffers that HiSparse registers in place of the device's."""
    return addresses(scheduler.hisparse_coordinator.mem_pool_host) if scheduler.enable_hisparse else set()


def registered(scheduler: Any) -> Any:
    """The buffers that this rank has registered for hand-offs. For an ordinary server, those that a decode would."""
    if compat.role(scheduler) is not Role.ORDINARY:
        return transfer.manager(scheduler).kv_args
    args, pool = compat.upstream("sglang.srt.disaggregation.base.conn", "KVArgs")(), target(scheduler)
    args.page_size, add_states = pool.page_size, compat.upstream(compat.PD, "setup_state_kv_args")
    args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = pool.get_contiguous_buf_infos()
    if compat.has(compat.DECODE, "kv_storage_of"):
        pools = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator
        add_states(args, compat.upstream(compat.DECODE, "kv_storage_of")(*pools))
    else:
        add_states(args, pool, req_to_token_pool=scheduler.req_to_token_pool)
    return args
