"""The digest and the scrub in host memory, compiled by numba when this module is imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import uint64

from sglang_guard.kv import reference
from sglang_guard.kv.layout import Buffer, Pages
from sglang_guard.kv.native import byte_at, compiled, prefetch, word_at, zero
from sglang_guard.kv.reference import BLOCK_BYTES, BLOCK_WORDS, MIX_1, MIX_2

# Taking the GIL back can cost 5 ms, so it is released only for work that lasts about as long.
RELEASE_GIL_BYTES = 64 << 20

_KEYS = np.array(reference.KEYS, dtype=uint64)
# [lane, n]: what the zeros that pad a block of n words add to that lane.
_PADDING = np.zeros((2, BLOCK_WORDS + 1), dtype=uint64)
_PADDING[:, :-1] = ((_KEYS & uint64(0xFFFFFFFF)) * (_KEYS >> uint64(32)))[:, ::-1].cumsum(axis=1)[:, ::-1]

_DIGEST = "uint64[::1](int64[:, ::1], int64[::1], int64[:, ::1])"
_SCRUB = "void(int64[:, ::1], int64[::1])"


@compiled("uint64(uint64)")
def _mix(x: Any) -> Any:
    x = (x ^ x >> uint64(30)) * uint64(MIX_1)
    x = (x ^ x >> uint64(27)) * uint64(MIX_2)
    return x ^ x >> uint64(31)


@compiled("uint64(uint64)")
def _halves(x: Any) -> Any:
    return (x & uint64(0xFFFFFFFF)) * (x >> uint64(32))


@compiled("uint64(int64, int64, uint64)")
def _term(address: int, length: int, tag: Any) -> Any:
    a = b = bits = uint64(0)
    words = length >> 3
    for index in range(words):
        word = word_at(address, index)
        a += _halves(word + _KEYS[0, index])
        b += _halves(word + _KEYS[1, index])
        bits ^= word
    if length & 7:
        word = uint64(0)
        for index in range(length & 7):
            word |= byte_at(address, 8 * words + index) << uint64(8 * index)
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
        item = 0
        for span in range(len(sums)):
            for position in range(spans[1, span], spans[1, span] + spans[0, span]):
                page = base + pages[item] * page_bytes
                item += 1
                following = base + pages[min(item, len(pages) - 1)] * page_bytes
                for start in range(0, page_bytes, BLOCK_BYTES):
                    length = min(BLOCK_BYTES, page_bytes - start)
                    ahead = following if start + length == page_bytes else page + start + length
                    for line in range(0, length, 64):
                        prefetch(ahead, line)
                    place = _mix(uint64(buffer << 32 | start // BLOCK_BYTES))
                    sums[span] += _term(page + start, length, place + uint64(position))
    return sums


@compiled(_SCRUB)
def _scrub(buffers: Any, pages: Any) -> None:
    for buffer in range(len(buffers)):
        base, page_bytes = buffers[buffer, 0], buffers[buffer, 1]
        for page in pages:
            zero(base + page * page_bytes, page_bytes)


@compiled(_DIGEST, nogil=True)
def _digest_without_gil(buffers: Any, pages: Any, spans: Any) -> Any:
    return _digest(buffers, pages, spans)


@compiled(_SCRUB, nogil=True)
def _scrub_without_gil(buffers: Any, pages: Any) -> None:
    _scrub(buffers, pages)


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
        kernel(self._buffers, pages)

    def warm_up(self) -> None:
        """The kernels are compiled already, but numba's first call of one still imports modules."""
        nothing = np.empty(0, dtype=np.int64)
        self.digest(nothing, [], [])
        self.scrub(nothing)

    def _is_long(self, pages: Pages) -> bool:
        return len(pages) * self._page_bytes >= RELEASE_GIL_BYTES
