"""The digest, the scrub and the marks in GPU memory: the tables that the kernels read, and their launch.

A call takes one upload and one launch for all its spans, and never waits for the device. The kernels are compiled for
a pool, so no request causes a compilation. One oddly aligned buffer narrows the accesses of its whole pool. A page over
all buffers may have about 2 GiB, or 1 GiB of first rows if they are marked at every 64 bytes.
"""

import math
from collections.abc import Sequence, Sized
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import triton

from sglang_guard.kv import kernels, mark_kernels, marks, reference
from sglang_guard.kv.layout import Buffer, Later, MarkedSpans, Pages, Unsupported
from sglang_guard.kv.marks import MARK_BYTES
from sglang_guard.kv.reference import BLOCK_BYTES

WARPS = 4
_WARP_THREADS = 32
_WARP_WORDS = 2 * _WARP_THREADS  # What a warp reads when each thread makes one 16-byte load.
_THREAD_MARKS = 2
_MAX_TILES = 65535  # CUDA's limit on a grid's second dimension.


def tiling(buffers: Sequence[Buffer]) -> dict[str, int]:
    """The compile-time arguments of the digest and the scrub. They depend on the pool alone, never on a call."""
    words = triton.cdiv(min(max((buffer.page_bytes for buffer in buffers), default=1), BLOCK_BYTES), 8)
    # The fewer threads share a block, the cheaper it is to add up their sums. Eight still read whole cache lines.
    width = 16 if words > 64 else 8
    return {
        "ROWS": WARPS * _WARP_WORDS // width,
        "WIDTH": width,
        "STEPS": triton.cdiv(words, width),
        "GRAIN": math.gcd(16, *(number for buffer in buffers for number in (buffer.address, buffer.page_bytes))),
    }


def mark_tiling(buffers: Sequence[Buffer], page_size: int) -> dict[str, int]:
    """The compile-time arguments of the marking and the check."""
    longest = max((len(offsets) for buffer in buffers for offsets in _mark_offsets(buffer)), default=1)
    width = min(triton.next_power_of_2(longest), _WARP_THREADS)
    distances = (number for address, size, rows, step in buffers for number in (address, size // rows, step))
    return {
        "RUNS": WARPS * _WARP_THREADS * _THREAD_MARKS // width,
        "WIDTH": width,
        "GRAIN": math.gcd(MARK_BYTES, *distances),
        "PAGE_SIZE": page_size,
    }


def _mark_offsets(buffer: Buffer) -> tuple[range, range]:
    """The offsets in a page at which a mark may start, besides its last word."""
    row_bytes = buffer.page_bytes // buffer.rows
    return marks.first_row(row_bytes, buffer.step), marks.later_rows(buffer.page_bytes, row_bytes)


class _Table(NamedTuple):
    """A kernel's description of one page over all buffers. Each program takes one tile: a fixed number of entries."""

    entries: torch.Tensor
    tiles: int
    tiling: dict[str, int]


class GpuPath:
    def __init__(self, device: torch.device, buffers: Sequence[Buffer], page_size: int = 1) -> None:
        self._buffers, self._page_size = buffers, page_size
        shape = tiling(buffers)
        covered = shape["WIDTH"] * shape["STEPS"]
        padding = [reference.nh([0] * len(keys[covered:]), keys[covered:]) for keys in reference.KEYS]
        self._keys = _upload([*reference.KEYS[0], *reference.KEYS[1], *padding], device)
        self._device = self._keys.device  # With its index, so that every thread means the same GPU.
        tiles = self._tiles(sum(triton.cdiv(buffer.page_bytes, BLOCK_BYTES) for buffer in buffers), shape["ROWS"])
        blocks = [
            (address + start, size, min(BLOCK_BYTES, size - start), reference.place(number, start // BLOCK_BYTES))
            for number, (address, size, _, _) in enumerate(buffers)
            for start in range(0, size, BLOCK_BYTES)
        ]
        blocks += [(0, 0, 0, 0)] * (tiles * shape["ROWS"] - len(blocks))
        self._blocks = _Table(_upload(blocks, self._device), tiles, shape)

    @cached_property
    def _runs(self) -> _Table:
        """The table of the mark kernels. A pool that is never marked does not spend device memory on it."""
        shape = mark_tiling(self._buffers, self._page_size)
        runs = [
            (buffer.address, buffer.page_bytes // buffer.rows, buffer.rows, offsets.step, start, offsets.stop)
            for buffer in self._buffers
            for offsets in _mark_offsets(buffer)
            for start in offsets[:: shape["WIDTH"]]
        ]
        tiles = self._tiles(len(runs), shape["RUNS"])
        runs += [(0, 0, 0, 0, 0, 0)] * (tiles * shape["RUNS"] - len(runs))
        return _Table(_upload(runs, self._device), tiles, shape)

    def digest(self, pages: Pages, counts: Sequence[int], firsts: Sequence[int]) -> Later[list[int]]:
        plan = _plan(pages, counts, np.array(firsts, dtype=np.int64) - np.cumsum(counts) + counts)
        sums = _download(self._launch(kernels.digest, self._blocks, len(pages), plan, self._keys, len(counts)), counts)
        return lambda: [value & reference.MASK for value in sums.tolist()]

    def scrub(self, pages: Pages) -> None:
        self._launch(kernels.scrub, self._blocks, len(pages), pages)

    def mark(self, pages: Pages, spans: MarkedSpans) -> None:
        self._visit_marks(mark_kernels.mark, pages, spans)

    def marks_left(self, pages: Pages, spans: MarkedSpans) -> Later[list[bool]]:
        found = _download(self._visit_marks(mark_kernels.check, pages, spans), spans.counts)
        return lambda: [bool(value) for value in found.tolist()]

    def _visit_marks(self, kernel: triton.JITFunction, pages: Pages, spans: MarkedSpans) -> torch.Tensor:
        plan = _plan(pages, spans.counts, np.cumsum(spans.counts) - 1, spans.last_tokens, spans.marks)
        return self._launch(kernel, self._runs, len(pages), plan, len(spans.counts))

    def _launch(
        self, kernel: triton.JITFunction, table: _Table, pages: int, plan: Pages, *arguments: torch.Tensor | int
    ) -> torch.Tensor:
        """Queue one upload and one kernel on the current stream of the pool's device. Returns the uploaded plan."""
        with torch.cuda.device_of(table.entries):
            staged = torch.from_numpy(plan)
            if table.entries.is_cuda:
                # An upload from pageable memory may wait for the stream. torch keeps this copy until it has been read.
                staged = staged.pin_memory()
            uploaded = staged.to(self._device, non_blocking=True)
            kernel[pages, table.tiles](uploaded, table.entries, *arguments, **table.tiling, num_warps=WARPS)
        return uploaded

    def _tiles(self, entries: int, tile_entries: int) -> int:
        tiles: int = max(triton.cdiv(entries, tile_entries), 1)
        if tiles > _MAX_TILES:
            page_bytes = sum(buffer.page_bytes for buffer in self._buffers)
            raise Unsupported(f"a page of {page_bytes} bytes over all buffers is too large")
        return tiles


def _plan(pages: Pages, counts: Sequence[int], *columns: Sequence[int] | Pages) -> Pages:
    """All that a call uploads, in one array.

    First comes a zero for each span, where the kernel puts that span's result. Then come the columns, each with a
    number for each span. Last comes span << PAGE_BITS | page for each page.
    """
    spans = np.repeat(np.arange(len(counts)) << kernels.PAGE_BITS, counts)
    return np.concatenate([np.zeros(len(counts), dtype=np.int64), *columns, spans | pages], dtype=np.int64)


def _download(plan: torch.Tensor, spans: Sized) -> torch.Tensor:
    """Queue a copy of the spans' results to the host. A copy into pageable memory would wait for the stream."""
    results = torch.empty(len(spans), dtype=torch.int64, device="cpu", pin_memory=plan.is_cuda)
    return results.copy_(plan[: len(spans)], non_blocking=True)


def _upload(values: Sequence[int] | Sequence[tuple[int, ...]], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(values, dtype=np.uint64).view(np.int64)).to(device)
