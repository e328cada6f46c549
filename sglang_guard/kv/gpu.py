"""The digest and the scrub in GPU memory: the tables that the kernels read, and their launch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton

from sglang_guard.kv import kernels, reference
from sglang_guard.kv.layout import Buffer, Pages, Unsupported
from sglang_guard.kv.reference import BLOCK_BYTES

WARPS = 4
_WARP_WORDS = 64  # One 16-byte load by each of 32 threads.
_MAX_TILES = 65535  # CUDA's limit on a grid's second dimension.


def tiling(buffers: Sequence[Buffer]) -> dict[str, int]:
    """The kernels' compile-time arguments. They depend on the pool alone, never on a call."""
    words = triton.cdiv(min(max((buffer.page_bytes for buffer in buffers), default=1), BLOCK_BYTES), 8)
    # Few threads to a block make its sums cheap; eight of them still read whole cache lines.
    width = 16 if words > 64 else 8
    return {
        "ROWS": WARPS * _WARP_WORDS // width,
        "WIDTH": width,
        "STEPS": triton.cdiv(words, width),
        "GRAIN": math.gcd(16, *(number for buffer in buffers for number in buffer)),
    }


class GpuPath:
    def __init__(self, device: torch.device, buffers: Sequence[Buffer]) -> None:
        self._tiling = tiling(buffers)
        rows, covered = self._tiling["ROWS"], self._tiling["WIDTH"] * self._tiling["STEPS"]
        self._tiles = max(triton.cdiv(sum(triton.cdiv(size, BLOCK_BYTES) for _, size in buffers), rows), 1)
        if self._tiles > _MAX_TILES:
            raise Unsupported(f"a page of {sum(size for _, size in buffers)} bytes over all buffers is too large")
        blocks = [
            (address + start, size, min(BLOCK_BYTES, size - start), reference.place(number, start // BLOCK_BYTES))
            for number, (address, size) in enumerate(buffers)
            for start in range(0, size, BLOCK_BYTES)
        ]
        blocks += [(0, 0, 0, 0)] * (self._tiles * rows - len(blocks))
        padding = [reference.nh([0] * len(keys[covered:]), keys[covered:]) for keys in reference.KEYS]
        self._blocks = _upload(blocks, device)
        self._keys = _upload([*reference.KEYS[0], *reference.KEYS[1], *padding], device)

    def digest(self, pages: Pages, counts: Sequence[int], firsts: Sequence[int]) -> list[int]:
        spans = len(counts)
        plan = np.zeros(2 * spans + len(pages), dtype=np.int64)
        items, start = plan[2 * spans :], 0
        for span, (count, first) in enumerate(zip(counts, firsts, strict=True)):
            plan[spans + span] = int(first) - start
            np.bitwise_or(pages[start : start + count], span << kernels.PAGE_BITS, out=items[start : start + count])
            start += count
        sums = self._launch(kernels.digest, len(pages), plan, self._blocks, self._keys, spans)[:spans]
        return [value & reference.MASK for value in sums.tolist()]

    def scrub(self, pages: Pages) -> None:
        self._zero(pages, self._blocks)

    def warm_up(self) -> None:
        first = np.zeros(1, dtype=np.int64)
        self.digest(first, [1], [0])
        self._zero(first, torch.zeros_like(self._blocks))  # Blocks of no bytes.

    def _zero(self, pages: Pages, blocks: torch.Tensor) -> None:
        self._launch(kernels.scrub, len(pages), pages, blocks)[0].item()  # A read-back waits for this stream alone.

    def _launch(self, kernel: Any, pages: int, plan: Pages, *arguments: Any) -> torch.Tensor:
        """Queue one upload and one kernel on the current stream of the pool's device. Returns the uploaded plan."""
        with torch.cuda.device_of(self._blocks):
            # CUDA has staged pageable memory by the time that the copy returns, so `plan` need not outlive it.
            uploaded = torch.from_numpy(plan).to(self._blocks.device, non_blocking=True)
            kernel[pages, self._tiles](uploaded, *arguments, **self._tiling, num_warps=WARPS)
        return uploaded


def _upload(values: Sequence[Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.uint64).view(np.int64)).to(device)
