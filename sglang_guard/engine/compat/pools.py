"""What SGLang's pool objects hold, read from their tensors and not from the code that copies them.

Pools are told by their exact class. A subclass may keep further buffers or number its slots differently, so it is
reported as unknown.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang_guard.engine.compat.protocols import Scheduler

_CONV_STEP = 64  # a convolution's state has no heads, and ranks split it by channel


class Kind(enum.Enum):
    """Buffers of one kind share their numbering."""

    PAGES = "KV pages"  # K and V, MLA's latent and DSA's index
    WINDOW = "sliding-window pages"
    MAMBA = "Mamba state"


class Array(NamedTuple):
    """One buffer. kv.pool.Pool defines `page_size`, `rows` and `step`."""

    kind: Kind
    tensor: Any
    page_size: int
    rows: int
    step: int


def of_target(scheduler: Scheduler) -> Iterator[Array | str]:
    """The served model's buffers. A string names a part that cannot be described."""
    runner = scheduler.tp_worker.model_runner  # type: ignore[attr-defined]
    yield from of_kv_pool(runner.token_to_kv_pool)
    if (states := getattr(runner.req_to_token_pool, "mamba_pool", None)) is not None:
        yield from of_mamba_pool(states)


def of_draft(scheduler: Scheduler) -> Iterator[Array | str]:
    """The draft model's, if it has a pool of its own."""
    worker: Any = getattr(scheduler, "draft_worker", None)
    pool = None if worker is None else worker.primary_draft_kv_pool
    if pool is not None and pool is not scheduler.tp_worker.model_runner.token_to_kv_pool:  # type: ignore[attr-defined]
        yield from of_kv_pool(pool)
        if len(worker._draft_model_runners()) > 1:
            yield "the pools of its further layers"


def of_kv_pool(pool: Any, kind: Kind = Kind.PAGES) -> Iterator[Array | str]:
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
        case name:
            yield f"a pool of the class {name}"


def of_mamba_pool(pool: Any) -> Iterator[Array | str]:
    """Its other tensors, for speculation and replay, are working space that no copy carries."""
    if type(pool).__name__ != "MambaPool":
        yield f"a pool of the class {type(pool).__name__}"
        return
    for layers in pool.mamba_cache.conv:
        yield from (Array(Kind.MAMBA, layer, 1, 1, _CONV_STEP) for layer in layers)
    yield from (Array(Kind.MAMBA, layer, 1, 1, layer[:1, :1].nbytes) for layer in pool.mamba_cache.temporal)
    yield from (f"a state of the class {type(other).__name__}" for other in getattr(pool, "_slot_siblings", ()))


def _keys_and_values(pool: Any, kind: Kind) -> Iterator[Array | str]:
    if getattr(pool, "k_scale_buffer", None) is not None:
        yield "a KV cache with block scales"
    elif pool.kv_cache_layout in ("nhd", "hnd", "vectorized_5d"):
        # The first is (tokens, heads, ...), and the others are (pages, heads, ...).
        rows = pool.page_size if pool.kv_cache_layout == "nhd" else 1
        for tensor in (*pool.k_buffer, *pool.v_buffer):
            yield Array(kind, tensor, pool.page_size, rows, tensor[:1, :1].nbytes)
    else:
        yield f"a KV cache in the layout {pool.kv_cache_layout}"


def _latents(pool: Any, kind: Kind) -> Iterator[Array]:
    return (Array(kind, tensor, pool.page_size, pool.page_size, tensor[:1].nbytes) for tensor in pool.kv_buffer)


def _index(pool: Any, kind: Kind) -> Iterator[Array | str]:
    """A row of the index is a page: the keys of all its tokens, then their scales."""
    if getattr(pool, "index_page_size", pool.page_size) != pool.page_size or getattr(pool, "index_k_fp4", False):
        yield "a pooled, replicated or 4-bit DSA index"
    else:
        for tensor in pool.index_k_with_scale_buffer:
            yield Array(kind, tensor, pool.page_size, 1, tensor[:1].nbytes)
