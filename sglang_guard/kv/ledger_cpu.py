"""The ledger's step in host memory, compiled by numba when this module is imported. See ledger_reference.py."""

import numpy as np

from sglang_guard.kv import ledger_reference as ref
from sglang_guard.kv.ledger_reference import CLAIMED, CLEARED, ERASED, FAILED, ON_TRUST, RESERVED, Array
from sglang_guard.kv.native import compiled

_LIST = "int64[::1]"
_BOOK = f"{_LIST}, int64[:, ::1], int32[:, ::1], {_LIST}, int32[::1], {_LIST}"


@compiled("int64(int64)")
def _mix(number: int) -> int:
    number *= ref.MULTIPLIER
    return number ^ (number >> 32 & 0xFFFFFFFF)


@compiled("int64(int64, int64, int64)")
def _place(slot: int, first: int, size: int) -> int:
    return first + slot if (slot > 0) & (slot < size) else 0


@compiled(f"void({_LIST}, int64, int64)")
def _put(tags: Array, place: int, tag: int) -> None:
    if place:
        tags[place] = tag


@compiled(f"int64({_LIST}, int64[:, ::1], int64, int64)")
def _take(tags: Array, accounts: Array, place: int, row: int) -> int:
    old: int = tags[place]
    if place == 0 or RESERVED <= old < CLAIMED + len(accounts):
        accounts[row, FAILED] = 1
    if place:
        tags[place] = CLAIMED + row
        if CLAIMED <= old < CLAIMED + len(accounts):
            accounts[old - CLAIMED, FAILED] = 1
    return old


@compiled(f"int64({_LIST}, int64, int64, int64, int64)")
def imply(tokens: Array, tag: int, boundary: int, tenant: int, key: int) -> int:
    """Replace a request's first tokens by their tags, which follow the seed `tag`. Returns the row's sum."""
    total = 0
    for position in range(len(tokens)):
        tag += _mix(_mix(_mix(tokens[position] ^ key) + position)) + (tenant if position == boundary else 0)
        tokens[position] = tag
        total += _mix(tag + position)
    return total


@compiled(f"{_LIST}({_BOOK}, {', '.join([_LIST] * 6)}, boolean, boolean)")
def step(
    tags: Array,
    accounts: Array,
    table: Array,
    to_window: Array,
    to_state: Array,
    sizes: Array,
    rows: Array,
    lengths: Array,
    counts: Array,
    offsets: Array,
    tokens: Array,
    slots: Array,
    checks: bool,
    writes_tags: bool,
) -> Array:
    size, windows, states = sizes[ref.SLOTS], sizes[ref.WINDOW_SLOTS], sizes[ref.STATE_SLOTS]
    width, found = table.shape[1], np.ones(len(rows), np.int64)
    for i in range(len(rows)):
        if rows[i] < 0 or rows[i] >= len(accounts) or offsets[i] + counts[i] > min(len(tokens), len(slots)):
            return found
    for i in range(len(rows) if checks else 0):  # Claim the new slots.
        row = rows[i]
        start = accounts[row, ref.LENGTH]
        fails = start + counts[i] * writes_tags != lengths[i]
        for j in range(counts[i]):
            slot = slots[offsets[i] + j]
            fails |= start + j >= width or table[row, start + j] != slot
            place = _place(slot, 0, size)
            _take(tags, accounts, place, row)
            if windows and place:
                _take(tags, accounts, _place(to_window[place], size, windows), row)
        if states:
            old = _take(tags, accounts, _place(to_state[row], size + windows, states), row)
            fails |= old != (accounts[row, ref.LAST] if start else CLEARED) and old != ON_TRUST
        accounts[row, FAILED] |= fails
    for row in rows if checks else rows[:0]:  # Compare each row's sum.
        start, total, fails, own = min(accounts[row, ref.LENGTH], width), 0, False, table[row]
        for position in range(start):
            total += _mix(tags[np.uint64(_place(own[position], 0, size))] + position)
        for position in range(max(0, start - sizes[ref.WINDOW] + 1), start if windows else 0):
            place = _place(own[position], 0, size)
            other = _place(to_window[place], size, windows) if place else 0
            fails |= other == 0 or (tags[other] != tags[place] and tags[other] != ON_TRUST)
        accounts[row, FAILED] |= fails or total != accounts[row, ref.TOTAL]
    for i in range(len(rows)):  # Write the tags.
        account = accounts[rows[i]]
        total, tag, start = account[ref.TOTAL], account[ref.LAST], account[ref.LENGTH]
        is_good = writes_tags and not account[FAILED]
        for j in range(counts[i]):
            tag += _mix(_mix(_mix(tokens[offsets[i] + j] ^ sizes[ref.KEY]) + start + j))
            tag += account[ref.TENANT] if start + j == account[ref.BOUNDARY] else 0
            total += _mix(tag + start + j)
            place = _place(slots[offsets[i] + j], 0, size)
            _put(tags, place, tag if is_good else ERASED)
            if windows and place:
                _put(tags, _place(to_window[place], size, windows), tag if is_good else ERASED)
        if states:
            _put(tags, _place(to_state[rows[i]], size + windows, states), tag if is_good else ERASED)
        if is_good:
            account[ref.TOTAL], account[ref.LAST], account[ref.LENGTH] = total, tag, start + counts[i]
        found[i] = account[FAILED]
    return found
