"""Run a pool's kernels on scratch memory and on the pool itself, and compare what they do with the reference.

A worker does this at start-up, on the stream that it will use, because the kernels may never have run on its kind of
device. It tests results on a quiet device. It does not test speed, or the order of work between streams.
"""

import random
from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from sglang_guard.kv import marks, reference
from sglang_guard.kv.layout import Buffer, Kernel
from sglang_guard.kv.pool import Marked, PageNumbers, Pool

# A scratch buffer's address equals the real one's modulo this, since alignment chooses among a kernel's variants.
_ALIGNMENT = 64
# Buffers that repeat an earlier one's shape are tested until a page over all buffers has this many bytes.
_ENOUGH_BYTES = 1 << 20


class SelfTestFailed(RuntimeError):
    """A kernel did not run on this device, or gave another result than the reference."""


def self_test(pool: Pool, kernels: Collection[Kernel]) -> None:
    """Test these kernels on the current stream, and so compile them. Raises SelfTestFailed.

    The scratch pool has every shape and alignment of buffer that `pool` has, so it runs the same compiled code. It has
    four pages, and leaves out most repeated buffers of a large pool. One page of `pool` itself is then used and put
    back as it was, so nothing else may use the pool meanwhile.
    """
    for kernel in kernels if pool.buffers else ():
        try:
            _test_on_scratch(pool, kernel)
            _test_in_place(pool, kernel)
        except Exception as error:  # A compiler or a driver can raise anything.
            message = f"the {kernel.value} kernel failed its self-test on {pool.device}: {error}"
            raise SelfTestFailed(message) from error


class Scratch:
    """A small pool of random bytes, and a copy in host memory for the reference to work on.

    Only the alignment of each buffer's address is used. The compare methods raise SelfTestFailed. Besides a kernel's
    result they compare every byte, including the other pages and the gaps between buffers.
    """

    def __init__(
        self, buffers: Sequence[Buffer], pages: int, page_size: int, device: torch.device | str, triton: bool, seed: int
    ) -> None:
        self._dice = random.Random(seed)
        size = sum(pages * buffer.page_bytes + 2 * _ALIGNMENT for buffer in buffers) + _ALIGNMENT
        noise = self._dice.randbytes(size).replace(b"\0", b"\1")  # A zero would hide a byte that the scrub missed.
        self._expected = np.frombuffer(bytearray(noise), dtype=np.uint8)
        self.memory = torch.tensor(self._expected, device=device)
        base, end, self._starts = self.memory.data_ptr(), 0, []
        for buffer in buffers:
            self._starts.append(end + _ALIGNMENT + (buffer.address - base - end) % _ALIGNMENT)
            end = self._starts[-1] + pages * buffer.page_bytes
        _, page_bytes, rows, steps = zip(*buffers, strict=True)
        addresses, sizes = [base + start for start in self._starts], [pages * size for size in page_bytes]
        self.pool = Pool(
            device, addresses, sizes, page_bytes, page_size=page_size, rows=rows, step=steps, triton=triton
        )

    def compare_digest(self, spans: Sequence[tuple[PageNumbers, int]]) -> None:
        expected = [
            reference.digest(zip(*(map(bytes, self._page(page)) for page in pages.tolist()), strict=True), first)
            for pages, first in spans
        ]
        _require_result(self.pool.digest(spans), expected)
        self._require_expected_bytes()

    def compare_scrub(self, pages: PageNumbers) -> None:
        self.pool.scrub(pages)
        for page in pages.tolist():
            for buffer in self._page(page):
                buffer.fill(0)
        self._require_expected_bytes()

    def compare_marks(self, spans: Sequence[tuple[PageNumbers, int | None]], thorough: bool = False) -> None:
        """Mark spans that share no page. Check them with all marks left, and after copies that each miss one mark."""
        one, other = (
            int.from_bytes(self._dice.sample(marks.BYTE_VALUES, marks.MARK_BYTES), "little") for _ in range(2)
        )
        marked = self.pool.mark(spans[:2], mark=one) + self.pool.mark(spans[2:], mark=other)
        offsets, memory = [self._mark_offsets(span) for span in marked], self._expected.data

        def check() -> None:
            expected = [marks.any_left(memory, own, span.mark) for own, span in zip(offsets, marked, strict=True)]
            _require_result(self.pool.marks_left(marked[::-1]), expected[::-1])
            self._require_expected_bytes()

        written = [(offset, span.mark) for own, span in zip(offsets, marked, strict=True) for offset in own]
        for offset, mark in written:
            marks.write(memory, [offset], mark)
        check()
        # The copies bring near misses: the other call's mark, or the span's own with one bit changed.
        for index, (offset, mark) in enumerate(written):
            marks.write(memory, [offset], mark ^ (one ^ other if index % 2 else 1 << 2 * (index % 32)))
        copied = self._expected.copy()
        misses = [self._dice.sample(written, min(len(written), 1)), written[-1:]]
        if thorough:  # the first mark, the first span's last, the last but one, and none
            misses += [written[:1], written[: len(offsets[0])][-1:], written[-2:-1], []]
        for missed in misses:
            self._expected[:] = copied
            for offset, mark in missed:
                marks.write(memory, [offset], mark)
            self.memory.copy_(torch.from_numpy(self._expected))
            check()

    def _page(self, page: int) -> list[NDArray[np.uint8]]:
        """This page of each buffer, as views of the reference's copy."""
        return [
            self._expected[start + page * buffer.page_bytes :][: buffer.page_bytes]
            for start, buffer in zip(self._starts, self.pool.buffers, strict=True)
        ]

    def _mark_offsets(self, span: Marked) -> list[int]:
        """The offsets in `memory` at which the reference puts this span's marks."""
        page_size, last = self.pool.page_size, len(span.pages) - 1
        return [
            start + page * size + offset
            for position, page in enumerate(span.pages.tolist())
            for start, (_, size, rows, step) in zip(self._starts, self.pool.buffers, strict=True)
            for offset in marks.offsets(
                size, rows, step, span.last_tokens if position == last else page_size, page_size
            )
        ]

    def _require_expected_bytes(self) -> None:
        if wrong := np.count_nonzero(self.memory.cpu().numpy() != self._expected):
            raise SelfTestFailed(f"{wrong} bytes of scratch memory differ from the reference")


def _scratch_like(pool: Pool) -> Scratch:
    chosen, shapes, page_bytes = [], set(), 0
    for buffer in pool.buffers:
        shape = buffer._replace(address=buffer.address % _ALIGNMENT)
        if shape not in shapes or page_bytes < _ENOUGH_BYTES:
            chosen.append(buffer)
            shapes.add(shape)
            page_bytes += buffer.page_bytes
    return Scratch(chosen, 4, pool.page_size, pool.device, pool.triton, seed=0)


def _require_result(found: Sequence[int], expected: Sequence[int]) -> None:
    if found != expected:
        raise SelfTestFailed(f"it gave {found} where the reference gives {expected}")


def _test_on_scratch(pool: Pool, kernel: Kernel) -> None:
    scratch, two, one = _scratch_like(pool), np.array([3, 0]), np.array([2])
    if kernel is Kernel.DIGEST:
        scratch.compare_digest([(two, 2**40), (one, 5)])
    elif kernel is Kernel.SCRUB:
        scratch.compare_scrub(np.array([3, 1]))
    else:  # The first span ends in a part-filled page.
        scratch.compare_marks([(two, pool.page_size + (pool.page_size + 1) // 2), (one, None)], thorough=True)


def _test_in_place(pool: Pool, kernel: Kernel) -> None:
    """Show that the pool's own addresses can be reached, in every buffer."""
    numbers = np.array([min(1, pool.capacity - 1)])
    page = pool.page(int(numbers[0]))
    saved = [buffer.cpu().clone() for buffer in page]  # on the host, since the device may have no memory left
    try:
        for buffer in page:
            buffer.fill_(0xFF)
        if kernel is Kernel.SCRUB:
            pool.scrub(numbers)
            _require_result([int(buffer.max()) for buffer in page], [0] * len(page))
        elif kernel is Kernel.MARKS:
            (span,) = pool.mark([(numbers, None)])
            _require_result(
                pool.marks_left([span]), [any(each.page_bytes >= marks.MARK_BYTES for each in pool.buffers)]
            )
            for buffer, (_, size, rows, step) in zip(page, pool.buffers, strict=True):
                expected = bytearray(b"\xff") * size
                marks.write(memoryview(expected), marks.offsets(size, rows, step, 1, 1), span.mark)
                if buffer.cpu().numpy().tobytes() != expected:
                    raise SelfTestFailed("the marks in the pool differ from the reference")
                buffer.fill_(0xFF)
            _require_result(pool.marks_left([span]), [False])
        else:
            before = pool.digest([(numbers, 0)])
            page[-1][-1:].zero_()
            if pool.digest([(numbers, 0)]) == before:
                raise SelfTestFailed("it missed a changed byte in the pool")
    finally:
        for buffer, contents in zip(page, saved, strict=True):
            buffer.copy_(contents)
        pool.wait()
