# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs
# Triton would read Python annotations as its own types, so the kernels have none.
"""The Triton kernels of the digest and the scrub.

The table `blocks` describes one page over all buffers. It has a row for each block, with four numbers: the block's
address in page 0, the bytes from one page to the next, the block's length, and its reference.place(). Rows of length 0
fill the last tile.

Program (i, t) takes the i-th page of the call and the t-th tile, which is a group of ROWS blocks. It walks those blocks
side by side, in STEPS steps of WIDTH words, and no block is spread over two warps. A GPU faults on a misaligned access,
so no access is wider than GRAIN bytes, a number up to 16 that divides every address and length.

An H100 can issue about 10 instructions for each byte that it can read. For a pool like Llama 8B's, a test holds the
digest to fewer than 3, with 16-byte loads and no spilled registers. Pages of under 1 KiB in a buffer cost more.
"""

import triton
import triton.language as tl

from sglang_guard.kv import reference

PAGE_BITS = 40

_PAGE_BITS = tl.constexpr(PAGE_BITS)
_WORDS = tl.constexpr(reference.BLOCK_WORDS)
_MIX_1 = tl.constexpr(reference.MIX_1)
_MIX_2 = tl.constexpr(reference.MIX_2)


@triton.jit
def _mix(x):
    x = (x ^ x >> 30) * _MIX_1
    x = (x ^ x >> 27) * _MIX_2
    return x ^ x >> 31


@triton.jit
def _halves(x):
    return (x & 0xFFFFFFFF) * (x >> 32)


@triton.jit
def _locate(blocks, page, ROWS: tl.constexpr, GRAIN: tl.constexpr):
    """This program's rows of the table, a pointer to each block, and each length in those pointers' units."""
    rows = blocks + 4 * (tl.program_id(1) * ROWS + tl.arange(0, ROWS))
    addresses = tl.load(rows) + page * tl.load(rows + 1)
    grains = tl.load(rows + 2).to(tl.int32) // GRAIN
    if GRAIN >= 8:
        # Triton loses this hint, and the 16-byte accesses, if the cast moves into a function of its own.
        starts = tl.multiple_of(addresses.to(tl.pointer_type(tl.uint64)), GRAIN)
        grains *= GRAIN // 8
    elif GRAIN == 4:
        starts = addresses.to(tl.pointer_type(tl.uint32))
    elif GRAIN == 2:
        starts = addresses.to(tl.pointer_type(tl.uint16))
    else:
        starts = addresses.to(tl.pointer_type(tl.uint8))
    return rows, starts[:, None], grains[:, None]


@triton.jit(do_not_specialize=["spans"])
def digest(
    plan, blocks, keys, spans, ROWS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, GRAIN: tl.constexpr
):
    """Add up each span's terms.

    `plan` has three parts. The first is a zero for each span, which receives its sum. The second is a number for each
    span that, added to a page's index within the call, gives the page's position. The third is span << PAGE_BITS | page
    for each page. `keys` holds the keys of both NH sums, then what the zeros beyond STEPS * WIDTH words add to each.
    """
    PARTS: tl.constexpr = (8 + GRAIN - 1) // GRAIN
    item = tl.load(plan + 2 * spans + tl.program_id(0))
    span = item >> _PAGE_BITS
    rows, starts, lengths = _locate(blocks, item - (span << _PAGE_BITS), ROWS, GRAIN)
    keys = keys.to(tl.pointer_type(tl.uint64))
    a = tl.zeros((ROWS, WIDTH), tl.uint64)
    b = tl.zeros((ROWS, WIDTH), tl.uint64)
    bits = tl.zeros((ROWS, WIDTH), tl.uint32)
    for step in tl.static_range(STEPS):
        columns = step * WIDTH + tl.arange(0, WIDTH)[None, :]
        words = tl.zeros((ROWS, WIDTH), tl.uint64)
        for part in tl.static_range(PARTS):
            at = columns * PARTS + part
            words |= tl.load(starts + at, at < lengths, other=0).to(tl.uint64) << (8 * GRAIN * part)
        a += _halves(words + tl.load(keys + columns))
        b += _halves(words + tl.load(keys + _WORDS + columns))
        bits ^= words.to(tl.uint32) ^ (words >> 32).to(tl.uint32)
    position = tl.load(plan + spans + span) + tl.program_id(0)
    salts = (tl.load(rows + 3) + position).to(tl.uint64) + tl.load(keys + 2 * _WORDS)
    hashes = _mix(_mix(salts + tl.sum(a, 1)) + tl.sum(b, 1) + tl.load(keys + 2 * _WORDS + 1))
    total = tl.sum(tl.where(tl.load(rows + 2) > 0, hashes >> 1, 0))
    # A term's top bit is its block's parity. Adding top bits is an XOR, so one parity of the whole tile does as well.
    parity = tl.xor_sum(tl.xor_sum(bits, 0), 0)
    for shift in tl.static_range(5):
        parity ^= parity >> (1 << shift)
    tl.atomic_add(plan + span, (total + (parity.to(tl.uint64) << 63)).to(tl.int64), sem="relaxed")


@triton.jit
def scrub(pages, blocks, ROWS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, GRAIN: tl.constexpr):
    PARTS: tl.constexpr = (8 + GRAIN - 1) // GRAIN
    _, starts, lengths = _locate(blocks, tl.load(pages + tl.program_id(0)), ROWS, GRAIN)
    for step in tl.static_range(STEPS * PARTS):
        at = step * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(starts + at, 0, at < lengths)
