"""What HiCache and host-pool retraction need to run on a plain CPU, with the flags in faults/local_copies.py."""

import sys
from typing import Any

from cpu_shims import _on_import


def _transfer_kv_direct(src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices.long()] = source[src_indices.long()]


def _in_host(slots: Any, layer: int, page_size: int) -> Any:
    """The index of one layer's slots in a host buffer of the layout page_first_direct."""
    return slots.long() // page_size, layer, slots.long() % page_size


def _load_layer(
    src_ptrs: Any, dst_ptrs: Any, src_indices: Any, dst_indices: Any, layer_id: int, page_size: int
) -> None:
    for host, device in zip(src_ptrs, dst_ptrs, strict=True):
        device[dst_indices.long()] = host[_in_host(src_indices, layer_id, page_size)]


def _back_up_layers(src_ptrs: Any, dst_ptrs: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    layers = len(src_ptrs) // len(dst_ptrs)
    for i, device in enumerate(src_ptrs):
        dst_ptrs[i // layers][_in_host(dst_indices, i % layers, page_size)] = device[src_indices.long()]


def _with_plain_copies(pools: Any) -> None:
    """Leave the host pool unpinned, and stand in for the copy kernels of the direct back end."""
    import torch

    zeros = torch.zeros
    torch.zeros = lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs)
    sys.modules["sglang.srt.mem_cache.pool_host.common"]._cuda_host_register = lambda *args, **kwargs: None
    pools.transfer_kv_direct = _transfer_kv_direct
    pools.transfer_kv_per_layer_direct_pf_lf = _load_layer
    pools.transfer_kv_all_layer_direct_lf_pf = _back_up_layers


def hicache() -> None:
    for kind in ("mha", "mla", "dsa", "mamba"):
        _on_import(f"sglang.srt.mem_cache.pool_host.{kind}")(_with_plain_copies)()
