"""The digest, the scrub and the marks in host memory, compiled by numba when this module is imported.

A call runs on the caller's thread. `buffers` has a layout.Buffer in each row, and `spans` has a column for each span.
"""

from collections.abc import Sequence

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from sglang_guard.kv import reference
from sglang_guard.kv.layout import Buffer, Later, MarkedSpans, Pages
from sglang_guard.kv.marks import MARK_BYTES, SPACING
from sglang_guard.kv.native import (
    LINE_BYTES,
    byte_at,
    compiled,
    fence,
    prefetch,
    set_word,
    sum_lines,
    word_at,
    zero,
    zero_line,
)
from sglang_guard.kv.reference import BLOCK_BYTES, BLOCK_WORDS, MIX_1, MIX_2

Table = NDArray[np.int64]
Flags = NDArray[np.bool_]

# Taking the GIL back can cost 5 ms, so it is released only for work that lasts about as long.
RELEASE_GIL_BYTES = 64 << 20
# A scrub of this size would not fit in the cache, so its stores bypass the cache.
STREAM_BYTES = 8 << 20
_PREFETCH_BYTES = 4096
# Marks lie too far apart for the processor to foresee, so those of a later page are prefetched.
_PREFETCH_PAGES = 4

_KEYS = np.array(reference.KEYS, dtype=uint64)
# A short block is padded with zeros. _PADDING[k, n] is what they add to NH sum k of a block of n words.
_PADDING = np.zeros((2, BLOCK_WORDS + 1), dtype=uint64)
_PADDING[:, :-1] = ((_KEYS & uint64(0xFFFFFFFF)) * (_KEYS >> uint64(32)))[:, ::-1].cumsum(axis=1)[:, ::-1]

_DIGEST = "uint64[::1](int64[:, ::1], int64[::1], int64[:, ::1])"
_SCRUB = "void(int64[:, ::1], int64[::1], boolean)"
_MARKS = "boolean[::1](int64[:, ::1], int64[::1], int64[::1], int64[:, ::1], int64, boolean)"


@compiled("uint64(uint64)")
def _mix(x: uint64) -> uint64:
    x = (x ^ x >> uint64(30)) * uint64(MIX_1)
    x = (x ^ x >> uint64(27)) * uint64(MIX_2)
    return x ^ x >> uint64(31)


@compiled("uint64(uint64)")
def _halves(x: uint64) -> uint64:
    return (x & uint64(0xFFFFFFFF)) * (x >> uint64(32))


@compiled("uint64(int64, int64, uint64, int64)")
def _term(address: int, length: int, salt: uint64, ahead: int) -> uint64:
    """reference.term() of the block at `address`. Meanwhile the memory at `ahead` is prefetched."""
    a, b, bits = sum_lines(address, length // LINE_BYTES, ahead)
    words = length // LINE_BYTES * (LINE_BYTES // 8)
    while 8 * words < length:
        word = uint64(0)
        if 8 * words + 8 <= length:
            word = word_at(address + 8 * words)
        else:
            for offset in range(length - 1, 8 * words - 1, -1):
                word = word << uint64(8) | byte_at(address + offset)
        a += _halves(word + _KEYS[0, words])
        b += _halves(word + _KEYS[1, words])
        bits ^= word
        words += 1
    for shift in (1, 2, 4, 8, 16, 32):
        bits ^= bits << uint64(shift)
    hashed = _mix(_mix(salt + a + _PADDING[0, words]) + b + _PADDING[1, words])
    return uint64(bits & uint64(1 << 63) | hashed >> uint64(1))


@compiled(_DIGEST)
def _digest(buffers: Table, pages: Pages, spans: Table) -> NDArray[uint64]:
    sums = np.zeros(spans.shape[1], dtype=uint64)
    for buffer in range(len(buffers)):
        base, page_bytes = buffers[buffer, 0], buffers[buffer, 1]
        # The prefetch runs `reach` bytes ahead. Past a page's end, it goes on in the page `lead` places later.
        reach, lead = min(_PREFETCH_BYTES, page_bytes), max(_PREFETCH_BYTES // page_bytes, 1)
        item = 0
        for span in range(len(sums)):
            total = uint64(0)
            for position in range(spans[1, span], spans[1, span] + spans[0, span]):
                page = base + pages[item] * page_bytes
                later = base + pages[min(item + lead, len(pages) - 1)] * page_bytes
                for start in range(0, page_bytes, BLOCK_BYTES):
                    ahead = (page if start + reach < page_bytes else later - page_bytes) + start + reach
                    salt = _mix(uint64(buffer << 32 | start // BLOCK_BYTES)) + uint64(position)
                    total += _term(page + start, min(BLOCK_BYTES, page_bytes - start), salt, ahead)
                item += 1
            sums[span] += total
    return sums


@compiled(_SCRUB)
def _scrub(buffers: Table, pages: Pages, stream: bool) -> None:
    for buffer in range(len(buffers)):
        base, page_bytes = buffers[buffer, 0], buffers[buffer, 1]
        for page in pages:
            start = base + page * page_bytes
            if stream and (start | page_bytes) % LINE_BYTES == 0:
                for line in range(start, start + page_bytes, LINE_BYTES):
                    zero_line(line)
            else:
                zero(start, page_bytes)
    fence()


@compiled("boolean(int64, int64, int64, int64, uint64, int64, boolean)")
def _visit_page(page: int, written: int, row_bytes: int, step: int, mark: uint64, later: int, write: bool) -> bool:
    """Write or look for the marks in a page's first `written` bytes, and prefetch those of the page at `later`."""
    last = written - MARK_BYTES
    if last < 0:
        return False
    prefetch(later + last)
    offset, end = 0, min(max(row_bytes, MARK_BYTES), last) - MARK_BYTES
    spaced = range((row_bytes + SPACING - 1) // SPACING * SPACING, last - MARK_BYTES + 1, SPACING)
    if write:
        while offset <= end:
            prefetch(later + offset)
            set_word(page + offset, mark)
            offset += step
        for offset in spaced:
            set_word(page + offset, mark)
        set_word(page + last, mark)
        return False
    found: bool = word_at(page + last) == mark
    while offset <= end:
        prefetch(later + offset)
        found |= word_at(page + offset) == mark
        offset += step
    for offset in spaced:
        found |= word_at(page + offset) == mark
    return found


@compiled(_MARKS)
def _visit_marks(buffers: Table, pages: Pages, order: Pages, spans: Table, page_size: int, write: bool) -> Flags:
    """Write the marks, or else say for each span whether one is left.

    `spans` is a MarkedSpans. Pages are visited in the given order, which the caller makes that of their addresses:
    most of the time goes into translating addresses, and neighbouring pages share that work.
    """
    count, left = len(pages), np.zeros(spans.shape[1], dtype=np.bool_)
    # `given` has each page's span and tokens. `plan` has its number, span, tokens and mark, in the order of the visits.
    given, plan = np.empty((count, 2), dtype=np.int64), np.empty((count, 4), dtype=np.int64)
    item = 0
    for span in range(len(left)):
        for remaining in range(spans[0, span], 0, -1):
            given[item, 0], given[item, 1] = span, page_size if remaining > 1 else spans[1, span]
            item += 1
    for turn, item in enumerate(order):
        span = given[item, 0]
        plan[turn, 0], plan[turn, 1], plan[turn, 2], plan[turn, 3] = pages[item], span, given[item, 1], spans[2, span]

    lead = min(_PREFETCH_PAGES, count)
    for buffer in range(len(buffers)):
        base, page_bytes, rows, step = buffers[buffer, 0], buffers[buffer, 1], buffers[buffer, 2], buffers[buffer, 3]
        row_bytes, following = page_bytes // rows, min(buffer + 1, len(buffers) - 1)
        for turn in range(count):
            if turn + lead < count:
                later = base + plan[turn + lead, 0] * page_bytes
            else:
                later = buffers[following, 0] + plan[turn + lead - count, 0] * buffers[following, 1]
            page, tokens, mark = base + plan[turn, 0] * page_bytes, plan[turn, 2], uint64(plan[turn, 3])
            written = page_bytes if tokens == page_size else tokens * rows // page_size * row_bytes
            if _visit_page(page, written, row_bytes, step, mark, later, write):
                left[plan[turn, 1]] = True
    fence()
    return left


# numba's cache does not tell `nogil` apart, so each kernel needs a second function for it.
@compiled(_DIGEST, nogil=True)
def _digest_without_gil(buffers: Table, pages: Pages, spans: Table) -> NDArray[uint64]:
    return _digest(buffers, pages, spans)


@compiled(_SCRUB, nogil=True)
def _scrub_without_gil(buffers: Table, pages: Pages, stream: bool) -> None:
    _scrub(buffers, pages, stream)


@compiled(_MARKS, nogil=True)
def _visit_marks_without_gil(
    buffers: Table, pages: Pages, order: Pages, spans: Table, page_size: int, write: bool
) -> Flags:
    return _visit_marks(buffers, pages, order, spans, page_size, write)


class CpuPath:
    def __init__(self, buffers: Sequence[Buffer], page_size: int) -> None:
        self._buffers = np.array(buffers, dtype=np.int64).reshape(-1, len(Buffer._fields))
        self._page_size = page_size
        self._page_bytes = sum(buffer.page_bytes for buffer in buffers)
        # The traffic that one page's marks cause: memory moves a whole cache line for each.
        self._marked_bytes = sum(
            (size // rows // max(step, LINE_BYTES) + size // SPACING + 1) * LINE_BYTES
            for _, size, rows, step in buffers
        )

    def digest(self, pages: Pages, counts: Sequence[int], firsts: Sequence[int]) -> Later[list[int]]:
        kernel = _digest_without_gil if self._is_long(pages) else _digest
        return kernel(self._buffers, pages, np.array((counts, firsts), dtype=np.int64)).tolist

    def scrub(self, pages: Pages) -> None:
        kernel = _scrub_without_gil if self._is_long(pages) else _scrub
        kernel(self._buffers, pages, len(pages) * self._page_bytes >= STREAM_BYTES)

    def mark(self, pages: Pages, spans: MarkedSpans) -> None:
        self._visit_marks(pages, spans, write=True)

    def marks_left(self, pages: Pages, spans: MarkedSpans) -> Later[list[bool]]:
        return self._visit_marks(pages, spans, write=False).tolist

    def _visit_marks(self, pages: Pages, spans: MarkedSpans, write: bool) -> Flags:
        kernel = _visit_marks_without_gil if len(pages) * self._marked_bytes >= RELEASE_GIL_BYTES else _visit_marks
        return kernel(self._buffers, pages, pages.argsort(), np.array(spans, dtype=np.int64), self._page_size, write)

    def _is_long(self, pages: Pages) -> bool:
        return len(pages) * self._page_bytes >= RELEASE_GIL_BYTES
