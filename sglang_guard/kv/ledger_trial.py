"""Random traffic on which a ledger's kernel must agree with the reference at every step.

Most seeds include *slips*: the mistakes in SGLang's tables of slots that the ledger exists to find.
"""

from __future__ import annotations

import random

import numpy as np
import torch

from sglang_guard.kv import ledger_reference as reference
from sglang_guard.kv.ledger import Ledger, Owner, Sizes
from sglang_guard.kv.ledger_reference import CLEARED, FAILED, ON_TRUST, RESERVED, Book, Step
from sglang_guard.kv.self_test import SelfTestFailed

ROWS, STEPS = 4, 6


def run(seed: int, device: str, triton: bool = False, longest: int = 12) -> tuple[int, int]:
    """Returns how many rows have passed a check, and how many have failed one. `longest` bounds a step's tokens."""
    dice, key, width = random.Random(seed), reference.mix(seed + 1), STEPS * longest
    slots = ROWS * width + 1
    sizes = Sizes(slots, slots * dice.randrange(2), (ROWS + 1) * dice.randrange(2), dice.randint(1, 2 * longest))
    table = torch.tensor(dice.sample(range(1, slots), ROWS * width), dtype=torch.int32).view(ROWS, width)
    to_window = torch.tensor([0, *dice.sample(range(1, slots), slots - 1)])
    to_state = torch.arange(1, ROWS + 1, dtype=torch.int32)
    ledger = Ledger(table.to(device), sizes, to_window.to(device), to_state.to(device), triton=triton, key=key)
    ledger.fill(range(slots + sizes.window_slots, sum(sizes[:3])), CLEARED)
    owners = [Owner(dice.getrandbits(63), dice.randrange(longest), dice.getrandbits(63)) for _ in range(ROWS)]
    ledger.open(range(ROWS), [reference.imply([], *owner, key)[1] for owner in owners])
    held: list[list[int]] = [[] for _ in range(ROWS)]
    is_honest, findings = dice.random() < 0.3, []
    for _ in range(STEPS):
        rows, has_drafts = dice.sample(range(ROWS), dice.randint(1, ROWS)), dice.random() < 0.3
        counts = [dice.randint(1, longest) for _ in rows]
        if not is_honest and dice.random() < 0.5:
            _slip(dice, ledger, dice.choice(rows), [len(each) for each in held])
        tokens = [[dice.randrange(2 ** dice.choice((17, 40))) for _ in range(count)] for count in counts]
        written = [ledger.book.table[row, len(held[row]) :][:count] for row, count in zip(rows, counts, strict=True)]
        lengths = [len(held[row]) + count * (not has_drafts) for row, count in zip(rows, counts, strict=True)]
        lists = rows, lengths, counts, np.cumsum(counts) - counts, np.concatenate(tokens)
        step = Step._make([*map(ledger.upload, lists), torch.cat(written).long(), True, not has_drafts])
        found = _compare(ledger, step)
        if has_drafts:
            counts = [dice.randint(1, count) for count in counts]
            found = _compare(ledger, step._replace(counts=ledger.upload(counts), checks=False, tags=True))
        for row, count, new, has_failed in zip(rows, counts, tokens, found, strict=True):
            held[row] += [] if has_failed else new[:count]
            _, implied = reference.imply(held[row], *owners[row], key)
            if (has_failed and is_honest) or ledger.accounts[row, :FAILED].tolist() != implied[:FAILED]:
                raise SelfTestFailed(f"the account of row {row} is not what its tokens imply")
        findings += found
    return findings.count(0), findings.count(1)


def _slip(dice: random.Random, ledger: Ledger, row: int, lengths: list[int]) -> None:
    book, position, other = ledger.book, dice.randint(0, lengths[row]), dice.randrange(ROWS)
    slot = max(0, min(int(book.table[row, position]), ledger.sizes.slots - 1))
    match dice.randrange(6):
        case 0:
            book.table[row, position] = book.table[other, dice.randint(0, lengths[other])]
        case 1:  # two writers of one slot
            book.table[row, lengths[row]] = book.table[other, lengths[other]]
        case 2:
            book.table[row, position] = dice.choice((0, -1, 2**31 - 1))
        case 3:
            book.to_window[slot] = dice.choice((0, dice.randrange(ledger.sizes.slots)))
        case 4:
            book.to_state[row] = book.to_state[other]
        case _:
            book.tags[dice.choice((slot or 1, dice.randrange(1, len(book.tags))))] = dice.choice((RESERVED, ON_TRUST))


def _compare(ledger: Ledger, step: Step) -> list[int]:
    book = Book._make(each.cpu().numpy().copy() for each in ledger.book)
    expected = reference.step(book, Step._make([*(each.cpu().numpy() for each in step[:6]), *step[6:]]))
    found: list[int] = ledger.step(step).tolist()
    accounts = ledger.accounts.cpu().numpy()
    if found != expected or (ledger.tags.cpu().numpy() != book.tags).any() or (accounts != book.accounts).any():
        raise SelfTestFailed(f"the kernel found {found} and the reference {expected}, or their tags differ")
    return found
