"""Faults in the copies that a worker makes into its own pool, injected beneath the guard.

A restore or a load does not know its prompt, so a file selects the fault: it strikes for as long as the file names it.
Only the last tensor-parallel rank is struck.
"""

from __future__ import annotations

import contextlib
import enum
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

VARIABLE = "GUARD_LAB_COPY_FAULT"  # the file


class CopyFault(enum.Enum):
    # These strike a restore from either kind of backup, and a load from host memory.
    LOSE_ALL = enum.auto()
    LOSE_LAYER = enum.auto()
    LOSE_PAGE = enum.auto()
    CUT_SHORT = enum.auto()  # the last page and a half
    LOSE_STATE = enum.auto()  # the Mamba state alone
    # These strike a read from storage.
    LOSE_READ = enum.auto()  # the back end reports pages that it has not read
    LOSE_HOST_PAGE = enum.auto()  # they are read, and never put into the host pool


@contextlib.contextmanager
def striking(file: Path, fault: CopyFault) -> Iterator[None]:
    file.write_text(fault.name)
    try:
        yield
    finally:
        file.unlink()


def arm() -> None:
    register_post_import_hook(_in_device_pools, "sglang.srt.mem_cache.memory_pool")
    register_post_import_hook(_in_host_pool("MHATokenToKVPoolHost"), "sglang.srt.mem_cache.pool_host.mha")
    register_post_import_hook(_in_host_pool("MLATokenToKVPoolHost"), "sglang.srt.mem_cache.pool_host.mla")
    register_post_import_hook(_in_host_states, "sglang.srt.mem_cache.pool_host.mamba")
    register_post_import_hook(_in_storage, "sglang.srt.mem_cache.hicache_storage")


def _current() -> CopyFault | None:
    import torch.distributed as dist

    file = Path(os.environ[VARIABLE])
    return CopyFault[file.read_text()] if file.exists() and dist.get_rank() == dist.get_world_size() - 1 else None


def _lost(slots: Any, page_size: int, last_layer: bool) -> Any:
    """The slots of one layer that the copy fails to write."""
    lost: dict[CopyFault | None, Any] = {
        CopyFault.LOSE_ALL: slots,
        CopyFault.LOSE_LAYER: slots if last_layer else slots[:0],
        CopyFault.LOSE_PAGE: slots[:page_size],
        CopyFault.CUT_SHORT: slots[-page_size - page_size // 2 :],
    }
    return lost.get(_current(), slots[:0]).long()


@contextlib.contextmanager
def _losing(pool: Any, layers: Any, slots: Any) -> Iterator[None]:
    """Put back what the lost slots held before the copy."""
    buffers = [pool.kv_buffer] if hasattr(pool, "kv_lora_rank") else [pool.k_buffer, pool.v_buffer]
    lost = {layer: _lost(slots, pool.page_size, layer == pool.layer_num - 1) for layer in layers}
    before = [(each[layer], rows, each[layer][rows]) for each in buffers for layer, rows in lost.items()]
    yield
    for tensor, rows, values in before:
        tensor[rows] = values


def _load_state(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    if _current() not in (CopyFault.LOSE_ALL, CopyFault.LOSE_STATE):
        wrapped(*args, **kwargs)


def _in_host_states(module: Any) -> None:
    wrap_function_wrapper(module, "MambaPoolHost.load_to_device_per_layer", _load_state)


def _in_device_pools(module: Any) -> None:
    def load_cpu_copy(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> None:
        with _losing(pool, range(pool.layer_num), args[1]):
            wrapped(*args, **kwargs)

    for kind in ("MHATokenToKVPool", "MLATokenToKVPool"):
        wrap_function_wrapper(module, f"{kind}.load_cpu_copy", load_cpu_copy)
    wrap_function_wrapper(module, "MambaPool.load_cpu_copy", _load_state)


def _in_host_pool(kind: str) -> Any:
    def load(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        pool, _, slots, layer = args[:4]
        with _losing(pool, [layer], slots):
            wrapped(*args, **kwargs)

    def put(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        if _current() is not CopyFault.LOSE_HOST_PAGE:
            wrapped(*args, **kwargs)

    def install(module: Any) -> None:
        wrap_function_wrapper(module, f"{kind}.load_to_device_per_layer", load)
        wrap_function_wrapper(module, f"{kind}.set_from_flat_data_page", put)

    return install


def _in_storage(module: Any) -> None:
    def read(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return args[1] if _current() is CopyFault.LOSE_READ else wrapped(*args, **kwargs)

    wrap_function_wrapper(module, "HiCacheFile.batch_get", read)
