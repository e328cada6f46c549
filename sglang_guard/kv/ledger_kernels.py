# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs
# Triton would read Python annotations as its own types, so the kernels have none.
"""The ledger's step as one Triton kernel. See ledger_reference.py.

It is launched twice, because every claim must be in place before any row is read, and only the end of a launch is a
barrier for all programs. To claim, program i takes entry i. To settle, programs (i, 0) to (i, n) each sum a share of
its row, and the last to arrive compares the sum and writes the tags. No argument is specialised, so it compiles once.
"""

import triton
import triton.language as tl

from sglang_guard.kv import ledger_reference as ref

BLOCK, WARPS = 1024, 8

_TOTAL, _LAST, _LENGTH, _FAILED = map(tl.constexpr, (ref.TOTAL, ref.LAST, ref.LENGTH, ref.FAILED))
_BOUNDARY, _TENANT, _SEEN, _ARRIVED = map(tl.constexpr, (ref.BOUNDARY, ref.TENANT, ref.SEEN, ref.ARRIVED))
_SLOTS, _WINDOW_SLOTS, _STATE_SLOTS = map(tl.constexpr, (ref.SLOTS, ref.WINDOW_SLOTS, ref.STATE_SLOTS))
_WINDOW, _KEY, _COLUMNS, _MULTIPLIER = map(tl.constexpr, (ref.WINDOW, ref.KEY, ref.COLUMNS, ref.MULTIPLIER))
_ERASED, _CLEARED, _ON_TRUST = map(tl.constexpr, (ref.ERASED, ref.CLEARED, ref.ON_TRUST))
_RESERVED, _CLAIMED = map(tl.constexpr, (ref.RESERVED, ref.CLAIMED))
_VARYING = ["rows", "lengths", "counts", "offsets", "tokens", "slots", "found", "claims", "checks", "writes_tags"]


@triton.jit
def _mix(number):
    number = number * _MULTIPLIER
    return number ^ (number.to(tl.uint64) >> 32).to(tl.int64)


@triton.jit
def _place(slot, first, size):
    return tl.where((slot > 0) & (slot < size), first + slot, 0)


@triton.jit
def _in_window(place, to_window, sizes):
    windows = tl.load(sizes + _WINDOW_SLOTS)
    return _place(tl.load(to_window + place, (place > 0) & (windows > 0), other=0), tl.load(sizes + _SLOTS), windows)


@triton.jit
def _take(tags, accounts, place, is_wanted, row, ROWS: tl.constexpr):
    """Claim these places. Gives what they held, and fails this row and any other that has claimed one."""
    is_taken = is_wanted & (place > 0)
    # The exchange goes through a raw address, because Triton cannot compile one in AMD's buffers.
    pointers = (tags.to(tl.int64) + 8 * place).to(tl.pointer_type(tl.int64))
    old = tl.atomic_xchg(pointers, tl.zeros_like(place) + _CLAIMED + row, is_taken)
    is_busy = is_taken & (old >= _RESERVED) & (old < _CLAIMED + ROWS)
    tl.store(accounts + (old - _CLAIMED) * _COLUMNS + _FAILED, 1, is_busy & (old >= _CLAIMED))
    tl.store(accounts + row * _COLUMNS + _FAILED + tl.zeros_like(place), 1, is_busy | (is_wanted & (place == 0)))
    return old


@triton.jit
def _seen(tags, own, to_window, sizes, start, BLOCK: tl.constexpr):
    """This program's share of a row's sum. A window's slot with the wrong tag adds 1, so that the sum differs."""
    size, total = tl.load(sizes + _SLOTS), tl.zeros((BLOCK,), tl.int64)
    window_start = tl.where(tl.load(sizes + _WINDOW_SLOTS) > 0, start - tl.load(sizes + _WINDOW) + 1, start + BLOCK)
    first = tl.program_id(1).to(tl.int64) * BLOCK
    while first < start:
        position = first + tl.arange(0, BLOCK)
        place = _place(tl.load(own + position, position < start, other=0).to(tl.int64), 0, size)
        tag = tl.load(tags + place)
        total += tl.where(position < start, _mix(tag + position), 0)
        if first + BLOCK > window_start:
            other = _in_window(place, to_window, sizes)
            held = tl.load(tags + other)
            differs = (other == 0) | ((held != tag) & (held != _ON_TRUST))
            total += (differs & (position >= window_start) & (position < start)).to(tl.int64)
        first += tl.num_programs(1) * BLOCK
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_VARYING)
def step(
    tags, accounts, table, to_window, to_state, sizes,
    rows, lengths, counts, offsets, tokens, slots, checks, writes_tags, found, claims,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0)
    row, count, offset = tl.load(rows + i), tl.load(counts + i), tl.load(offsets + i)
    if (row < 0) | (row >= ROWS):
        tl.store(found + i, 1)
        return
    account, own = accounts + row * _COLUMNS, table + row * WIDTH
    size, windows, states = tl.load(sizes + _SLOTS), tl.load(sizes + _WINDOW_SLOTS), tl.load(sizes + _STATE_SLOTS)
    start, last, lane = tl.load(account + _LENGTH), tl.load(account + _LAST), tl.arange(0, BLOCK)
    state = _place(tl.load(to_state + row, states > 0, other=0).to(tl.int64), size + windows, states)
    done = tl.zeros((), tl.int64)
    if claims:
        tl.store(account + _FAILED, 1, start + count * writes_tags != tl.load(lengths + i))
        while done < count:
            is_new, position = done + lane < count, start + done + lane
            slot = tl.load(slots + offset + done + lane, is_new, other=0)
            listed = tl.load(own + position, is_new & (position < WIDTH), other=-1)
            tl.store(account + _FAILED + tl.zeros_like(lane), 1, is_new & (listed != slot))
            place = _place(slot, 0, size)
            _take(tags, accounts, place, is_new, row, ROWS)
            _take(tags, accounts, _in_window(place, to_window, sizes), (place > 0) & (windows > 0), row, ROWS)
            done += BLOCK
        old = _take(tags, accounts, state, states > 0, row, ROWS)
        tl.store(account + _FAILED, 1, (states > 0) & (old != tl.where(start > 0, last, _CLEARED)) & (old != _ON_TRUST))
        return
    total, failed = tl.load(account + _TOTAL), tl.load(account + _FAILED)
    if checks:
        tl.atomic_add(account + _SEEN, _seen(tags, own, to_window, sizes, tl.minimum(start, WIDTH), BLOCK))
        if tl.atomic_add(account + _ARRIVED, 1) != tl.num_programs(1) - 1:
            return
        failed |= (tl.atomic_and(account + _SEEN, 0) != total).to(tl.int64)
        tl.store(account + _ARRIVED, 0)
    is_good = (failed == 0) & (writes_tags != 0)
    while done < count:
        is_new, position = done + lane < count, start + done + lane
        token = tl.load(tokens + offset + done + lane, is_new, other=0)
        term = _mix(_mix(_mix(token ^ tl.load(sizes + _KEY)) + position))
        term += tl.where(position == tl.load(account + _BOUNDARY), tl.load(account + _TENANT), 0)
        term = tl.where(is_new, term, 0)
        tag = last + tl.cumsum(term, 0)
        last, total = last + tl.sum(term, 0), total + tl.sum(tl.where(is_new, _mix(tag + position), 0), 0)
        place = _place(tl.load(slots + offset + done + lane, is_new, other=0), 0, size)
        other = _in_window(place, to_window, sizes)
        tl.store(tags + place, tl.where(is_good, tag, _ERASED), place > 0)
        tl.store(tags + other, tl.where(is_good, tag, _ERASED), other > 0)
        done += BLOCK
    tl.debug_barrier()  # every thread has read the account before one changes it
    tl.store(tags + state, tl.where(is_good, last, _ERASED), state > 0)
    tl.store(account + _TOTAL, total, is_good)
    tl.store(account + _LAST, last, is_good)
    tl.store(account + _LENGTH, start + count, is_good)
    tl.store(account + _FAILED, failed)
    tl.store(found + i, failed)
