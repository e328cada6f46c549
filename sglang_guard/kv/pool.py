"""A KV pool as raw memory. Every argument is checked here, before a fast path follows a pointer."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from sglang_guard.kv import marks
from sglang_guard.kv.layout import Buffer, FastPath, Kernel, Later, MarkedSpans, Pages, Unsupported
from sglang_guard.kv.marks import DEFAULT_STEP, MARK_BYTES, SPACING

__all__ = ["Kernel", "Marked", "Pool", "Unsupported"]

PageNumbers = NDArray[np.integer]
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True, eq=False)
class Marked:
    """One span that Pool.mark() has marked. Keep it until the copy has ended, then give it to Pool.marks_left()."""

    pool: Pool
    pages: Pages
    last_tokens: int
    mark: int


class Pool:
    """Page p of buffer i is the page_bytes[i] bytes at addresses[i] + p * page_bytes[i].

    The three lists are those of SGLang's get_contiguous_buf_infos(). The caller keeps the memory alive. Buffers whose
    pages hold no bytes are left out, as if they were not listed. Buffers that number their pages differently, such as
    KV pages and state slots, need a Pool each. Raises Unsupported for an impossible layout, and for a device without a
    fast path. On CUDA, all work is queued on the calling thread's current stream. Only digest(), marks_left() and
    wait() wait for it. With `triton`, host memory gets the GPU's kernels, which then need Triton's interpreter.

    The other arguments only say where marks go. `rows` and `step` are one number, or a number for each buffer.

    page_size: the tokens in a page.
    rows: how many equal rows a page is cut into, in token order. The default is `page_size`, a row for each token. A
        buffer that compresses four tokens into a row has page_size // 4. Give 1 where a token's bytes do not lie
        together, as in a head-major page or DSA's index, which keeps all keys before all scales. A pool of state slots
        has a page_size of 1, and so one row.
    step: the bytes from mark to mark in a page's first row, at least 8. A slice of that row holds a mark if it starts
        at a multiple of `step` and has 8 bytes, or if it has step + 7 bytes. The best step is the size of one head in
        a row, since every rank's slice consists of whole heads and fewer marks take less time. A step above
        marks.SPACING is lowered to that.
    """

    def __init__(
        self,
        device: torch.device | str,
        addresses: Sequence[int],
        sizes: Sequence[int],
        page_bytes: Sequence[int],
        *,
        page_size: int = 1,
        rows: int | Sequence[int] | None = None,
        step: int | Sequence[int] = DEFAULT_STEP,
        triton: bool = False,
    ) -> None:
        if not len(addresses) == len(sizes) == len(page_bytes):
            raise Unsupported(f"{len(addresses)} addresses, {len(sizes)} sizes and {len(page_bytes)} page sizes")
        self.page_size = operator.index(page_size)
        if self.page_size < 1:
            raise Unsupported(f"a page cannot have {page_size} tokens")
        row_counts = _for_each_buffer("row counts", page_size if rows is None else rows, len(addresses))
        steps = _for_each_buffer("steps", step, len(addresses))
        buffers, capacities = [], []
        for number, entry in enumerate(zip(sizes, addresses, page_bytes, row_counts, steps, strict=True)):
            size, *fields = map(operator.index, entry)
            buffer = Buffer(*fields)
            if buffer.page_bytes:
                _require_possible(number, buffer, size)
                buffers.append(buffer._replace(step=min(buffer.step, SPACING)))
                capacities.append(size // buffer.page_bytes)
        self.device, self.triton = device, triton
        self.buffers = tuple(buffers)
        self.capacity = min(capacities, default=2**63)
        self._path = _fast_path(device, buffers, self.page_size, triton)
        self._tensors: Sequence[torch.Tensor] = ()

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], page_size: int = 1, **options: Any) -> Pool:
        """A pool over tensors whose first dimension counts slots, `page_size` to a page. It keeps them alive."""
        if len({tensor.device for tensor in tensors}) != 1 or not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("a pool needs contiguous tensors on one device")
        pool = cls(
            tensors[0].device,
            [tensor.data_ptr() for tensor in tensors],
            [tensor.nbytes for tensor in tensors],
            [tensor[:1].nbytes * page_size for tensor in tensors],
            page_size=page_size,
            **options,
        )
        pool._tensors = tuple(tensors)
        return pool

    def digest(self, spans: Sequence[tuple[PageNumbers, int]]) -> list[int]:
        """One unsigned 64-bit digest for each (page numbers, the first page's position in its request).

        A span's digest is the sum, modulo 2**64, of the digests of its pieces.
        """
        return self._awaited(self.queue_digest(spans))

    def queue_digest(self, spans: Sequence[tuple[PageNumbers, int]]) -> Later[list[int]]:
        """Like digest(), but does not wait for the device."""
        counts, firsts = [], []
        for pages, first in spans:
            if not 0 <= operator.index(first) < 2**62:
                raise ValueError(f"a span cannot start at position {first}")
            counts.append(len(pages))
            firsts.append(first)
        checked = self._checked([pages for pages, _ in spans])
        return self._path.digest(checked, counts, firsts) if self._has_bytes(checked) else lambda: [0] * len(spans)

    def scrub(self, pages: PageNumbers) -> None:
        """Zero these pages in every buffer. A device only queues the work, as mark() describes."""
        checked = self._checked([pages])
        if self._has_bytes(checked):
            self._path.scrub(checked)

    def mark(self, spans: Sequence[tuple[PageNumbers, int | None]], *, mark: int | None = None) -> list[Marked]:
        """Write a fresh mark into the pages that copies are about to fill, and return a record for each span.

        A span is (page numbers in token order, tokens). `tokens` is None if the copy writes whole pages. Otherwise the
        copy writes that many tokens from the start of the first page, and they must end within the last page. That
        page is marked only in the rows that those tokens fill, so not at all in a buffer of one row.

        Marking destroys what the pages held, including the marks of an earlier call. Scrub first, then mark. A caller
        may give the `mark`, from marks.fresh(), if no copy's source can hold it.

        A device only queues the work. That is enough before a copy on the same stream. Any other writer, such as a peer
        or another stream, must not start before the work has ended: marks that land after the copy would damage it.
        """
        counts = [len(pages) for pages, _ in spans]
        last_tokens = [self._last_tokens(len(pages), tokens) for pages, tokens in spans]
        checked, mark = self._checked([pages for pages, _ in spans]), mark or marks.fresh()
        if self._has_bytes(checked):
            self._path.mark(checked, MarkedSpans(counts, last_tokens, [mark] * len(spans)))
        records, start = [], 0
        for count, tokens in zip(counts, last_tokens, strict=True):
            records.append(Marked(self, checked[start : start + count], tokens, mark))
            start += count
        return records

    def marks_left(self, spans: Sequence[Marked]) -> list[bool]:
        """For each span, whether any of its marks is still there, which means that its copy missed some bytes.

        The spans may come from different calls of this pool's mark(). The copies must have ended, or be queued ahead
        on the same stream. This changes no byte.
        """
        return self._awaited(self.queue_check(spans))

    def queue_check(self, spans: Sequence[Marked]) -> Later[list[bool]]:
        """Like marks_left(), but does not wait for the device."""
        if any(span.pool is not self for span in spans):
            raise ValueError("a span must be checked by the pool that marked it")
        # mark() has checked these pages, and has kept them in a copy of its own.
        checked = spans[0].pages if len(spans) == 1 else self._checked([span.pages for span in spans])
        if not self._has_bytes(checked):
            return lambda: [False] * len(spans)
        counts, last_tokens = [len(span.pages) for span in spans], [span.last_tokens for span in spans]
        return self._path.marks_left(checked, MarkedSpans(counts, last_tokens, [span.mark for span in spans]))

    def wait(self) -> None:
        """Wait for the work on the current stream, and for no other."""
        if torch.device(self.device).type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def page(self, number: int) -> list[torch.Tensor]:
        """This page of each buffer, as bytes in place."""
        self._checked([np.array([number])])
        return [_bytes_at(address + number * size, size, self.device) for address, size, _, _ in self.buffers]

    def _awaited(self, result: Later[_T]) -> _T:
        self.wait()
        return result()

    def _last_tokens(self, pages: int, tokens: int | None) -> int:
        """How many tokens the last page of a span receives."""
        if tokens is None:
            return self.page_size
        last = operator.index(tokens) - (pages - 1) * self.page_size
        if tokens < 0 or not 0 < last <= self.page_size:
            raise ValueError(f"{tokens} tokens do not end in the last of {pages} pages of {self.page_size}")
        return last

    def _has_bytes(self, pages: Pages) -> bool:
        return bool(len(pages) and self.buffers)

    def _checked(self, arrays: Sequence[PageNumbers]) -> Pages:
        """The page numbers in one private copy, which no other thread can change after the check."""
        arrays = [array for array in arrays if len(array)]
        if not arrays:
            return np.empty(0, dtype=np.int64)
        for array in arrays:
            if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype.kind not in "iu":
                raise TypeError("page numbers must be a one-dimensional numpy array of integers")
        pages: Pages = np.concatenate(arrays, dtype=np.int64)
        worst = pages.view(np.uint64).argmax()  # Read as unsigned, a negative number is larger than any valid one.
        if not 0 <= pages.item(worst) < self.capacity:
            raise IndexError(f"page {pages[worst]} is outside a pool of {self.capacity} pages")
        return pages


def _bytes_at(address: int, size: int, device: torch.device | str) -> torch.Tensor:
    if torch.device(device).type == "cpu":
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _for_each_buffer(name: str, given: int | Sequence[int], buffers: int) -> Sequence[int]:
    if isinstance(given, int | np.integer):
        return [given] * buffers
    if len(given) != buffers:
        raise Unsupported(f"{len(given)} {name} for {buffers} buffers")
    return given


def _require_possible(number: int, buffer: Buffer, size: int) -> None:
    address, page_bytes, rows, step = buffer
    if not (0 < page_bytes <= size and 0 < address < 2**63 - size):
        raise Unsupported(f"buffer {number} has no page of {page_bytes} bytes: {size} bytes at {address:#x}")
    if rows < 1 or page_bytes % rows:
        raise Unsupported(f"buffer {number} cannot have {rows} equal rows in a page of {page_bytes} bytes")
    if not MARK_BYTES <= step < 2**40:
        raise Unsupported(f"buffer {number} cannot have a mark of {MARK_BYTES} bytes at every {step} bytes of a page")


def _fast_path(device: torch.device | str, buffers: Sequence[Buffer], page_size: int, triton: bool) -> FastPath:
    kind = str(device).partition(":")[0]  # torch.device() refuses a name whose plugin is not loaded.
    try:
        if kind == "cpu" and not triton:
            from sglang_guard.kv.cpu import CpuPath

            return CpuPath(buffers, page_size)
        if kind == "cpu" or (kind == "cuda" and torch.cuda.is_available()):
            from sglang_guard.kv.gpu import GpuPath

            return GpuPath(torch.device(device), buffers, page_size)
    except ImportError as error:
        raise Unsupported(f"no KV kernels on {device}: {error}") from error
    raise Unsupported(f"no KV kernels on {device}: they need a CPU or a working CUDA device")
