"""What HiCache and host-pool retraction need to run on a plain CPU, with the flags in tests/lab/local_copies.py."""

import sys
from typing import Any

from cpu_shims import _on_import


def _transfer_kv_direct(src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices.long()] = source[src_indices.long()]


def _with_plain_copies(pools: Any) -> None:
    """Leave the host pool unpinned, and stand in for the one copy kernel of the direct back end's layer_first."""
    import torch

    zeros = torch.zeros
    torch.zeros = lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs)
    sys.modules["sglang.srt.mem_cache.pool_host.common"]._cuda_host_register = lambda *args, **kwargs: None
    pools.transfer_kv_direct = _transfer_kv_direct


def hicache() -> None:
    for kind in ("mha", "mla"):
        _on_import(f"sglang.srt.mem_cache.pool_host.{kind}")(_with_plain_copies)()
