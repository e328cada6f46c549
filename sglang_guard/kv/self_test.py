"""Run a pool's kernels on scratch memory and on the pool itself, and compare what they do with the reference."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from sglang_guard.kv import marks, reference
from sglang_guard.kv.layout import Buffer, Kernel
from sglang_guard.kv.pool import Marked, Pool

__all__ = ["SelfTestFailed", "self_test"]

_PAGES = 4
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
    tests = {Kernel.DIGEST: _test_digest, Kernel.SCRUB: _test_scrub, Kernel.MARKS: _test_marks}
    for kernel in kernels:
        test = tests[kernel]
        try:
            if pool.buffers:
                test(_Scratch(pool))
                _test_in_place(pool, kernel)
        except Exception as error:  # A compiler or a driver can raise anything.
            message = f"the {kernel.value} kernel failed its self-test on {pool.device}: {error}"
            raise SelfTestFailed(message) from error


class _Scratch:
    """A small pool of random bytes, and a copy in host memory for the reference to work on."""

    def __init__(self, real: Pool) -> None:
        buffers = _sample(real.buffers)
        size = sum(_PAGES * buffer.page_bytes + 2 * _ALIGNMENT for buffer in buffers) + _ALIGNMENT
        self.expected = np.frombuffer(bytearray(np.random.default_rng(0).bytes(size)), dtype=np.uint8)
        self.memory = torch.tensor(self.expected, device=real.device)
        base, end, self._starts = self.memory.data_ptr(), 0, []
        for buffer in buffers:
            # The gap before each buffer shows a write outside it.
            self._starts.append(end + _ALIGNMENT + (buffer.address - base - end) % _ALIGNMENT)
            end = self._starts[-1] + _PAGES * buffer.page_bytes
        self.pool = Pool(
            real.device,
            [base + start for start in self._starts],
            [_PAGES * buffer.page_bytes for buffer in buffers],
            [buffer.page_bytes for buffer in buffers],
            page_size=real.page_size,
            rows=[buffer.rows for buffer in buffers],
            step=[buffer.step for buffer in buffers],
        )

    def page(self, page: int) -> list[NDArray[np.uint8]]:
        """This page of each buffer, as views of `expected`."""
        return [
            self.expected[start + page * buffer.page_bytes :][: buffer.page_bytes]
            for start, buffer in zip(self._starts, self.pool.buffers, strict=True)
        ]

    def mark_places(self, span: Marked) -> list[int]:
        """The offsets in `memory` at which the reference puts this span's marks."""
        page_size = self.pool.page_size
        tokens = [page_size] * (len(span.pages) - 1) + [span.last_tokens]
        return [
            start + page * size + offset
            for page, count in zip(span.pages.tolist(), tokens, strict=True)
            for start, (_, size, rows, step) in zip(self._starts, self.pool.buffers, strict=True)
            for offset in marks.offsets(size, rows, step, count, page_size)
        ]

    def upload(self) -> None:
        self.memory.copy_(torch.from_numpy(self.expected))

    def require_expected_bytes(self) -> None:
        if wrong := np.count_nonzero(self.memory.cpu().numpy() != self.expected):
            raise SelfTestFailed(f"{wrong} bytes of scratch memory differ from the reference")


def _sample(buffers: Sequence[Buffer]) -> list[Buffer]:
    chosen, shapes, page_bytes = [], set(), 0
    for buffer in buffers:
        shape = buffer._replace(address=buffer.address % _ALIGNMENT)
        if shape not in shapes or page_bytes < _ENOUGH_BYTES:
            chosen.append(buffer)
            shapes.add(shape)
            page_bytes += buffer.page_bytes
    return chosen


def _require_result(found: Sequence[int], expected: Sequence[int]) -> None:
    if found != expected:
        raise SelfTestFailed(f"it gave {found} where the reference gives {expected}")


def _test_in_place(pool: Pool, kernel: Kernel) -> None:
    """Show that the pool's own addresses can be reached, in every buffer."""
    numbers = np.array([min(1, pool.capacity - 1)])
    page = pool.page(int(numbers[0]))
    saved = [buffer.cpu().clone() for buffer in page]  # a pool may have been given the last of the device's memory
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


def _test_digest(scratch: _Scratch) -> None:
    spans = [(np.array([3, 0]), 2**40), (np.array([2]), 5)]
    expected = [
        reference.digest(zip(*(map(bytes, scratch.page(page)) for page in pages), strict=True), first)
        for pages, first in spans
    ]
    _require_result(scratch.pool.digest(spans), expected)
    scratch.require_expected_bytes()


def _test_scrub(scratch: _Scratch) -> None:
    scratch.pool.scrub(np.array([3, 1]))
    for page in (*scratch.page(3), *scratch.page(1)):
        page.fill(0)
    scratch.require_expected_bytes()


def _test_marks(scratch: _Scratch) -> None:
    pool, unmarked, memory = scratch.pool, scratch.expected.copy(), scratch.expected.data
    # One span ends in a part-filled page, and the other is a whole page.
    spans = pool.mark([(np.array([3, 0]), pool.page_size + (pool.page_size + 1) // 2), (np.array([2]), None)])
    places = [scratch.mark_places(span) for span in spans]

    def compare() -> None:
        expected = [marks.any_left(memory, own, span.mark) for own, span in zip(places, spans, strict=True)]
        _require_result(pool.marks_left(spans), expected)
        scratch.require_expected_bytes()

    for own, span in zip(places, spans, strict=True):
        marks.write(memory, own, span.mark)
    compare()
    # Then come copies that miss one mark, at the start, middle or end of a span, and a copy that misses none.
    first, second = places
    for missed in (first[:1], first[-1:], second[len(second) // 2 :][:1], second[-2:-1], second[-1:], []):
        scratch.expected[:] = unmarked
        marks.write(memory, missed, spans[0].mark)
        scratch.upload()
        compare()
