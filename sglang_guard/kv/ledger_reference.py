"""What one step of the ownership ledger does, in plain Python. Both kernels must agree with it.

Each slot has a *tag*: a seed plus a keyed hash of each token and position up to its own. The tags of the KV slots, of a
sliding window's slots and of Mamba's states lie in one array, in that order. Each row of the table of slots has an
*account*, with the sum that the row's tags must have.

A step first *claims* the slots that it will write, so that two rows that write one slot both fail, as does a row that
reads a claimed slot. It then *settles* each row: it compares the sum, and tags the new slots or erases their claims.
A *place* is an index into the array of tags. An *entry* is one request's part of a step.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

Array = Any  # A numpy array or torch tensor of 64-bit integers. Book.table and Book.to_state have 32 bits.

# Tags that stand for no tokens:
ERASED, CLEARED, ON_TRUST = 0, 1, 2  # CLEARED is an empty state. ON_TRUST came from storage, which keeps no tags.
RESERVED, SPOILED = 3, 4  # One copy is on its way into a RESERVED slot, and more than one into a SPOILED slot.
CLAIMED = 5  # A slot that a row has claimed has the tag CLAIMED + row.

# The columns of an account. TOTAL is the sum, LAST the last tag, and LENGTH the number of tokens. At the position
# BOUNDARY, where a public prefix ends, TENANT is added to the tags. SEEN and ARRIVED are the Triton kernel's scratch.
TOTAL, LAST, LENGTH, FAILED, BOUNDARY, TENANT, SEEN, ARRIVED = range(COLUMNS := 8)
SLOTS, WINDOW_SLOTS, STATE_SLOTS, WINDOW, KEY = range(5)  # the entries of `sizes`
MULTIPLIER = -0x61C8864680B583EB


class Book(NamedTuple):
    """The ledger's own arrays, and SGLang's tables of slots."""

    tags: Array
    accounts: Array
    table: Array  # req_to_token: the slot of each row and position
    to_window: Array  # each slot's counterpart in the sliding window's pool
    to_state: Array  # the slot of each row's state
    sizes: Array


class Step(NamedTuple):
    """Entry i appends counts[i] tokens to rows[i]. They and their slots start at offsets[i] of `tokens` and `slots`."""

    rows: Array
    lengths: Array  # each row's length according to SGLang, which includes the new tokens only if `tags` is set
    counts: Array
    offsets: Array
    tokens: Array
    slots: Array
    checks: bool = True  # False when the step only tags accepted drafts, whose rows have been checked already
    tags: bool = True  # False when the step verifies drafts, since it is not yet known which will stay


def signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def mix(number: int) -> int:
    number = signed(number * MULTIPLIER)
    return number ^ (number >> 32 & 0xFFFFFFFF)


def term(token: int, position: int, key: int) -> int:
    return mix(mix(mix(token ^ key) + position))


def weight(tag: int, position: int) -> int:
    """What a tag adds to its row's sum. It depends on the position, or slots could change places unseen."""
    return mix(tag + position)


def imply(tokens: Iterable[int], tag: int, boundary: int, tenant: int, key: int) -> tuple[list[int], list[int]]:
    """The tags of a request's first tokens, which follow the seed `tag`, and the account of a row that holds them."""
    tags, total = [], 0
    for position, token in enumerate(tokens):
        tag = signed(tag + term(token, position, key) + tenant * (position == boundary))
        total = signed(total + weight(tag, position))
        tags.append(tag)
    return tags, [total, tag, len(tags), 0, boundary, tenant, 0, 0]


def step(book: Book, batch: Step) -> list[int]:
    """Returns 1 for each row that has failed, in this step or since its account was opened."""
    rows = [int(row) for row in batch.rows]
    for i, row in enumerate(rows if batch.checks else ()):
        _claim(book, batch, i, row)
    for row in rows if batch.checks else ():
        book.accounts[row, FAILED] |= not _reads_its_own(book, row)
    for i, row in enumerate(rows):
        _write(book, batch, i, row)
    return [int(book.accounts[row, FAILED]) for row in rows]


def _places(book: Book, slot: int) -> list[int]:
    """Where a slot's tags are. Slot 0 is SGLang's padding, and like any slot outside its pool it has the place 0."""
    slots, window_slots = int(book.sizes[SLOTS]), int(book.sizes[WINDOW_SLOTS])
    if not 0 < slot < slots:
        return [0]
    in_window = [int(book.to_window[slot])] if window_slots else []
    return [slot, *(slots + each if 0 < each < window_slots else 0 for each in in_window)]


def _state_places(book: Book, row: int) -> list[int]:
    slots, window_slots, state_slots = map(int, book.sizes[:WINDOW])
    states = [int(book.to_state[row])] if state_slots else []
    return [slots + window_slots + each if 0 < each < state_slots else 0 for each in states]


def _take(book: Book, place: int, row: int) -> int:
    """Claim a place and return its old tag. If it was reserved or claimed, this row and the earlier claimant fail."""
    old = int(book.tags[place])
    if not place or RESERVED <= old < CLAIMED + len(book.accounts):
        book.accounts[row, FAILED] = 1
    if place and CLAIMED <= old < CLAIMED + len(book.accounts):
        book.accounts[old - CLAIMED, FAILED] = 1
    book.tags[place] = CLAIMED + row if place else old
    return old


def _claim(book: Book, batch: Step, i: int, row: int) -> None:
    account, count, offset = book.accounts[row], int(batch.counts[i]), int(batch.offsets[i])
    start = int(account[LENGTH])
    account[FAILED] |= start + count * batch.tags != batch.lengths[i]
    for position, slot in enumerate(map(int, batch.slots[offset : offset + count]), start):
        account[FAILED] |= position >= book.table.shape[1] or book.table[row, position] != slot
        for place in _places(book, slot):
            _take(book, place, row)
    for place in _state_places(book, row):
        if _take(book, place, row) not in (account[LAST] if start else CLEARED, ON_TRUST):
            account[FAILED] = 1


def _reads_its_own(book: Book, row: int) -> bool:
    start, total = int(book.accounts[row, LENGTH]), 0
    for position, slot in enumerate(map(int, book.table[row, :start])):
        place, *in_window = _places(book, slot)
        total += weight(tag := int(book.tags[place]), position)
        for each in in_window if position > start - book.sizes[WINDOW] else ():
            if not each or book.tags[each] not in (tag, ON_TRUST):
                return False
    return bool(signed(total) == book.accounts[row, TOTAL])


def _write(book: Book, batch: Step, i: int, row: int) -> None:
    account, count, offset = book.accounts[row], int(batch.counts[i]), int(batch.offsets[i])
    total, tag, start, failed, boundary, tenant = map(int, account[:SEEN])
    is_good = batch.tags and not failed
    for position, at in enumerate(range(offset, offset + count), start):
        tag = signed(
            tag + term(int(batch.tokens[at]), position, int(book.sizes[KEY])) + tenant * (position == boundary)
        )
        total = signed(total + weight(tag, position))
        for place in filter(None, _places(book, int(batch.slots[at]))):
            book.tags[place] = tag if is_good else ERASED
    for place in filter(None, _state_places(book, row)):
        book.tags[place] = tag if is_good else ERASED
    if is_good:
        account[TOTAL], account[LAST], account[LENGTH] = total, tag, start + count
