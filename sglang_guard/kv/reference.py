"""The definition of the KV digest, in plain integers modulo 2**64.

Digests travel between the legs, so a change of any value needs a new policy.releases.FORMAT.

Buffers are numbered in SGLang's order, without those whose pages hold no bytes. A page's *position* is its index among
the request's pages. Each page of each buffer is cut into *blocks*, and the digest is the sum of a term for each block,
so prefill can take it chunk by chunk. Slot numbers do not enter it. Two pools' digests are comparable only if the pools
have the same buffers and the same bytes to a page.

An odd number of flipped bits within one block is never missed: the block's parity is the top bit of its term, and the
other 63 bits cannot change by enough to cancel it. Any other difference, such as lost or swapped pages, is missed about
once in 2**62. That is an estimate, too small to measure. With random keys, both NH sums miss a change once in 2**64.
Folding them into 64 bits adds 2**-64, and keeping 63 bits adds 2**-63. This takes the fixed keys for random and mix()
for a random permutation, which suits damage that does not depend on the keys.

The keys are public, so the digest is no defence against someone who can write to the pool or the wire. It cannot see a
write that lands afterwards, or bytes that were already wrong on prefill.
"""

import struct
from collections.abc import Iterable

BLOCK_BYTES = 2048
BLOCK_WORDS = BLOCK_BYTES // 8
MASK = 2**64 - 1
MIX_1, MIX_2 = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def mix(x: int) -> int:
    """SplitMix64's finaliser, a bijection on 64 bits."""
    x &= MASK
    x = (x ^ x >> 30) * MIX_1 & MASK
    x = (x ^ x >> 27) * MIX_2 & MASK
    return x ^ x >> 31


# The keys are the first outputs of SplitMix64 from seed 0.
_STREAM = [mix(n * 0x9E3779B97F4A7C15) for n in range(1, 2 * BLOCK_WORDS + 1)]
KEYS = _STREAM[:BLOCK_WORDS], _STREAM[BLOCK_WORDS:]


def nh(words: Iterable[int], keys: Iterable[int]) -> int:
    """NH, the hash inside UMAC: add its key to each word, multiply the two halves, and sum."""
    keyed = (word + key & MASK for word, key in zip(words, keys, strict=True))
    return sum((x & 0xFFFFFFFF) * (x >> 32) for x in keyed) & MASK


def place(buffer: int, block: int) -> int:
    """A hash of where a block lies in its page, so that blocks and buffers cannot change places unseen."""
    return mix(buffer << 32 | block)


def term(data: bytes, buffer: int, block: int, position: int) -> int:
    """What one block adds to the digest: the parity of its bits as the top bit, then 63 bits of hash."""
    words = struct.unpack(f"<{BLOCK_WORDS}Q", data.ljust(BLOCK_BYTES, b"\0"))
    a, b = (nh(words, keys) for keys in KEYS)
    parity = sum(word.bit_count() for word in words) % 2
    return parity << 63 | mix(mix(place(buffer, block) + position + a) + b) >> 1


def digest(buffers: Iterable[Iterable[bytes]], first: int = 0) -> int:
    """The digest of a span, given as each buffer's pages in token order, from position `first`."""
    total = 0
    for buffer, pages in enumerate(buffers):
        for position, page in enumerate(pages, first):
            for block, start in enumerate(range(0, len(page), BLOCK_BYTES)):
                total += term(page[start : start + BLOCK_BYTES], buffer, block, position)
    return total & MASK
