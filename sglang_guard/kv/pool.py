"""A KV pool as raw memory. Every argument is checked here, before a fast path follows a pointer."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sglang_guard.kv.layout import Buffer, FastPath, Pages, Unsupported

__all__ = ["Pool", "Unsupported"]


class Pool:
    """Page p of buffer i is the page_bytes[i] bytes at addresses[i] + p * page_bytes[i].

    The arguments are those of SGLang's get_contiguous_buf_infos(). The caller keeps the memory alive. Buffers whose
    pages hold no bytes are left out, as if they were not listed. Raises Unsupported for an impossible layout, and for
    a device without a fast path.
    """

    def __init__(
        self, device: torch.device | str, addresses: Sequence[int], sizes: Sequence[int], page_bytes: Sequence[int]
    ) -> None:
        if not len(addresses) == len(sizes) == len(page_bytes):
            raise Unsupported(f"{len(addresses)} addresses, {len(sizes)} sizes and {len(page_bytes)} page sizes")
        buffers, capacities = [], []
        for number, entry in enumerate(zip(addresses, sizes, page_bytes, strict=True)):
            address, size, stride = map(operator.index, entry)
            if stride == 0:
                continue
            if not (0 < stride <= size and 0 < address < 2**63 - size):
                raise Unsupported(f"buffer {number} has no page of {stride} bytes: {size} bytes at {address:#x}")
            buffers.append(Buffer(address, stride))
            capacities.append(size // stride)
        self._capacity = min(capacities, default=2**63)
        self._path = _fast_path(device, buffers)
        self._hollow = not buffers
        self._tensors: Sequence[torch.Tensor] = ()

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], page_size: int = 1) -> Pool:
        """A pool over tensors whose first dimension counts slots, `page_size` to a page. It keeps them alive."""
        if len({tensor.device for tensor in tensors}) != 1 or not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("a pool needs contiguous tensors on one device")
        if page_size < 1:
            raise ValueError(f"a page cannot have {page_size} slots")
        pool = cls(
            tensors[0].device,
            [tensor.data_ptr() for tensor in tensors],
            [tensor.nbytes for tensor in tensors],
            [tensor[:1].nbytes * page_size for tensor in tensors],
        )
        pool._tensors = tuple(tensors)
        return pool

    def digest(self, spans: Sequence[tuple[NDArray[np.integer[Any]], int]]) -> list[int]:
        """One unsigned 64-bit digest for each (page numbers, logical position of the first page).

        A span's digest is the sum, modulo 2**64, of the digests of its pieces.
        """
        counts, firsts = [], []
        for pages, first in spans:
            if not 0 <= operator.index(first) < 2**62:
                raise ValueError(f"a span cannot start at position {first}")
            counts.append(len(pages))
            firsts.append(first)
        if not any(counts):
            return [0] * len(spans)
        checked = self._checked([pages for pages, _ in spans if len(pages)])
        return [0] * len(spans) if self._hollow else self._path.digest(checked, counts, firsts)

    def scrub(self, pages: NDArray[np.integer[Any]]) -> None:
        """Zero these pages in every buffer. The device has finished when this returns."""
        if len(pages):
            checked = self._checked([pages])
            if not self._hollow:
                self._path.scrub(checked)

    def warm_up(self) -> None:
        """Compile all that this pool will ever run. Changes no byte of it."""
        self._path.warm_up()

    def _checked(self, arrays: Sequence[NDArray[np.integer[Any]]]) -> Pages:
        """The page numbers in one private copy, which no other thread can change after the check."""
        for array in arrays:
            if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype.kind not in "iu":
                raise TypeError("page numbers must be a one-dimensional numpy array of integers")
        pages: Pages = np.concatenate(arrays, dtype=np.int64)
        worst = pages.view(np.uint64).argmax()  # Unsigned, a negative number is the largest.
        if not 0 <= pages.item(worst) < self._capacity:
            raise IndexError(f"page {pages[worst]} is outside a pool of {self._capacity} pages")
        return pages


def _fast_path(device: torch.device | str, buffers: Sequence[Buffer]) -> FastPath:
    kind = str(device).partition(":")[0]  # torch.device() refuses a name whose plugin is not loaded.
    try:
        if kind == "cpu":
            from sglang_guard.kv.cpu import CpuPath

            return CpuPath(buffers)
        if kind == "cuda" and torch.cuda.is_available():
            from sglang_guard.kv.gpu import GpuPath

            return GpuPath(torch.device(device), buffers)
    except ImportError as error:
        raise Unsupported(f"no KV digest or scrub on {device}: {error}") from error
    raise Unsupported(f"no KV digest or scrub on {device}: they need a CPU or a working CUDA device")
