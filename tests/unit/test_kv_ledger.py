"""The ledger's two kernels against the reference, and what each kind of slip does to a row."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from sglang_guard.kv import ledger_reference, ledger_trial
from sglang_guard.kv.ledger import Ledger, Owner, Sizes
from sglang_guard.kv.ledger_reference import ON_TRUST, Step

ASTER, BIRCH = Owner(1, 0, 2), Owner(1, 0, 3)


def test_the_cpu_kernel_agrees_with_the_reference():
    passed, failed = np.sum([ledger_trial.run(seed, "cpu") for seed in range(200)], axis=0)
    assert min(passed, failed) > 300


@pytest.mark.parametrize("count", [0, 1, 50])
def test_the_tags_that_tokens_imply_agree_with_the_reference(count):
    tokens, owner = np.random.default_rng(count).integers(2**40, size=count), Owner(2**62, 7, 2**61)
    expected = ledger_reference.imply(tokens.tolist(), *owner, key=99)
    account = Ledger(torch.zeros(1, 1, dtype=torch.int32), Sizes(2), key=99).imply(tokens, owner)
    assert (tokens.tolist(), account) == expected


@pytest.mark.parametrize("seeds", [3, pytest.param(100, marks=pytest.mark.full)])
def test_the_triton_kernel_agrees_with_it_in_the_interpreter(seeds):
    """Small blocks, so that several programs share a row."""
    program = (
        "from sglang_guard.kv import ledger_kernels, ledger_trial; ledger_kernels.BLOCK = 8;"
        f"assert sum(ledger_trial.run(seed, 'cpu', triton=True)[1] for seed in range({seeds}))"
    )
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.fixture
def ledger():
    """Aster's row 0 holds the tokens 5, 6, 7 in the slots 1, 2, 3."""
    made = Ledger(torch.zeros(3, 8, dtype=torch.int32), Sizes(20))
    assert extend(made, (0, ASTER, [], [5, 6, 7], [1, 2, 3])) == [0]
    return made


def extend(ledger, *entries):
    """Each entry has a row, its owner, the tokens that it takes from the cache, its new tokens and all its slots."""
    for row, owner, cached, _, slots in entries:
        ledger.book.table[row, : len(slots)] = torch.tensor(slots)
        ledger.open([row], [ledger.imply(np.array(cached, np.int64), owner)])
    rows, _, cached, new, slots = zip(*entries, strict=True)
    written = [each[len(prefix) :] for prefix, each in zip(cached, slots, strict=True)]
    spans = ledger.uneven(list(map(len, new)))
    step = Step(np.array(rows), np.array(list(map(len, slots))), *spans, np.concatenate(new), np.concatenate(written))
    return ledger.step(step).tolist()


@pytest.mark.parametrize(
    ("owner", "cached", "slots", "fails"),
    [
        (ASTER, [5, 6], [1, 2, 9], 0),
        (BIRCH, [5, 6], [1, 2, 9], 1),
        (Owner(4, 0, 2), [5, 6], [1, 2, 9], 1),  # other weights
        (ASTER, [5, 8], [1, 2, 9], 1),
        (ASTER, [5, 6], [2, 1, 9], 1),
        (ASTER, [5, 6], [1, 2, 2], 1),
        (ASTER, [5, 6], [1, 2, 20], 1),
    ],
)
def test_a_row_passes_only_with_its_own_tokens_in_order(ledger, owner, cached, slots, fails):
    assert extend(ledger, (1, owner, cached, [4], slots)) == [fails]


def test_tenants_share_a_public_prefix_and_nothing_after_it(ledger):
    aster, birch = Owner(1, 2, 2), Owner(1, 2, 3)
    assert extend(ledger, (0, aster, [], [5, 6, 7], [1, 2, 3])) == [0]
    assert extend(ledger, (1, birch, [5, 6], [7], [1, 2, 9]), (2, birch, [5, 6, 7], [4], [1, 2, 3, 8])) == [0, 1]


def test_two_writers_of_a_slot_both_fail_and_so_does_its_reader_in_that_step(ledger):
    assert extend(ledger, (1, ASTER, [], [4], [9]), (2, BIRCH, [], [4], [9])) == [1, 1]
    assert extend(ledger, (0, ASTER, [5, 6, 7], [4], [1, 2, 3, 8]), (1, BIRCH, [], [4], [2])) == [1, 0]


def test_what_a_failed_row_has_written_suits_nobody(ledger):
    assert extend(ledger, (1, ASTER, [5, 6], [7], [1, 3, 9])) == [1]
    assert extend(ledger, (2, ASTER, [5, 6, 7], [4], [1, 2, 9, 8])) == [1]


@pytest.mark.parametrize(("reservations", "intruder", "fails"), [(1, False, 0), (2, False, 1), (1, True, 1)])
def test_a_reserved_slot_counts_only_if_nobody_else_was_given_it(ledger, reservations, intruder, fails):
    places, tags = torch.tensor([10, 11]), np.array([5, 6])
    ledger.imply(tags, BIRCH)
    for _ in range(reservations):
        ledger.reserve(places)
    if intruder:
        assert extend(ledger, (2, ASTER, [], [4], [11])) == [1]
    ledger.deliver(places, tags)
    assert extend(ledger, (1, BIRCH, [5, 6], [4], [10, 11, 12])) == [fails]


def test_only_slots_from_storage_are_adopted(ledger):
    tags = np.array([8, 9])
    ledger.imply(tags, BIRCH)
    ledger.fill([10], ON_TRUST)
    ledger.adopt(torch.tensor([10, 2]), tags)
    assert extend(ledger, (1, BIRCH, [8], [4], [10, 12]), (2, BIRCH, [8, 9], [4], [10, 2, 13])) == [0, 1]


def test_the_self_test_leaves_the_table_as_it_was(ledger):
    before = ledger.book.table.clone()
    assert (ledger.self_test(), torch.equal(ledger.book.table, before)) == (True, True)
