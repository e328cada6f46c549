"""The digest and the scrub in host memory, compiled by numba when this module is imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64

from sglang_guard.kv import reference
from sglang_guard.kv.layout import Buffer, Pages
from sglang_guard.kv.native import LINE_BYTES, byte_at, compiled, fence, sum_lines, word_at, zero, zero_line
from sglang_guard.kv.reference import BLOCK_BYTES, BLOCK_WORDS, MIX_1, MIX_2

# Taking the GIL back can cost 5 ms, so it is released only for work that lasts about as long.
RELEASE_GIL_BYTES = 64 << 20
# A larger scrub would not stay in the cache, so it goes past it.
STREAM_BYTES = 8 << 20
_PREFETCH_BYTES = 4096

_KEYS = np.array(reference.KEYS, dtype=uint64)
# [lane, n]: what the zeros that pad a block of n words add to that lane.
_PADDING = np.zeros((2, BLOCK_WORDS + 1), dtype=uint64)
_PADDING[:, :-1] = ((_KEYS & uint64(0xFFFFFFFF)) * (_KEYS >> uint64(32)))[:, ::-1].cumsum(axis=1)[:, ::-1]

_DIGEST = "uint64[::1](int64[:, ::1], int64[::1], int64[:, ::1])"
_SCRUB = "void(int64[:, ::1], int64[::1], boolean)"


@compiled("uint64(uint64)")
def _mix(x: Any) -> Any:
    x = (x ^ x >> uint64(30)) * uint64(MIX_1)
    x = (x ^ x >> uint64(27)) * uint64(MIX_2)
    return x ^ x >> uint64(31)


@compiled("uint64(uint64)")
def _halves(x: Any) -> Any:
    return (x & uint64(0xFFFFFFFF)) * (x >> uint64(32))


@compiled("uint64(int64, int64, uint64, int64)")
def _term(address: int, length: int, tag: Any, ahead: int) -> Any:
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
    hashed = _mix(_mix(tag + a + _PADDING[0, words]) + b + _PADDING[1, words])
    return bits & uint64(1 << 63) | hashed >> uint64(1)


@compiled(_DIGEST)
def _digest(buffers: Any, pages: Any, spans: Any) -> Any:
    sums = np.zeros(spans.shape[1], dtype=uint64)
    for buffer in range(len(buffers)):
        base, page_bytes = buffers[buffer, 0], buffers[buffer, 1]
        reach, lead = min(_PREFETCH_BYTES, page_bytes), max(_PREFETCH_BYTES // page_bytes, 1)
        item = 0
        for span in range(len(sums)):
            total = uint64(0)
            for position in range(spans[1, span], spans[1, span] + spans[0, span]):
                page = base + pages[item] * page_bytes
                later = base + pages[min(item + lead, len(pages) - 1)] * page_bytes
                for start in range(0, page_bytes, BLOCK_BYTES):
                    ahead = (page if start + reach < page_bytes else later - page_bytes) + start + reach
                    tag = _mix(uint64(buffer << 32 | start // BLOCK_BYTES)) + uint64(position)
                    total += _term(page + start, min(BLOCK_BYTES, page_bytes - start), tag, ahead)
                item += 1
            sums[span] += total
    return sums


@compiled(_SCRUB)
def _scrub(buffers: Any, pages: Any, stream: bool) -> None:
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


@compiled(_DIGEST, nogil=True)
def _digest_without_gil(buffers: Any, pages: Any, spans: Any) -> Any:
    return _digest(buffers, pages, spans)


@compiled(_SCRUB, nogil=True)
def _scrub_without_gil(buffers: Any, pages: Any, stream: bool) -> None:
    _scrub(buffers, pages, stream)


class CpuPath:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = np.array(buffers, dtype=np.int64).reshape(-1, 2)
        self._page_bytes = sum(buffer.page_bytes for buffer in buffers)

    def digest(self, pages: Pages, counts: Sequence[int], firsts: Sequence[int]) -> list[int]:
        kernel = _digest_without_gil if self._is_long(pages) else _digest
        sums: list[int] = kernel(self._buffers, pages, np.array((counts, firsts), dtype=np.int64)).tolist()
        return sums

    def scrub(self, pages: Pages) -> None:
        kernel = _scrub_without_gil if self._is_long(pages) else _scrub
        kernel(self._buffers, pages, len(pages) * self._page_bytes >= STREAM_BYTES)

    def warm_up(self) -> None:
        """The kernels are compiled already, but numba's first call of one still imports modules."""
        nothing = np.empty(0, dtype=np.int64)
        self.digest(nothing, [], [])
        self.scrub(nothing)

    def _is_long(self, pages: Pages) -> bool:
        return len(pages) * self._page_bytes >= RELEASE_GIL_BYTES
