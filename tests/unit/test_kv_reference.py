"""What the digest's definition promises. test_kv_paths.py ties the fast paths to it."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.kv.reference import BLOCK_BYTES, KEYS, MASK, digest


def counting(length, start=0):
    return bytes((start + offset) % 251 for offset in range(length))


def noise(length, seed=0):
    return random.Random(seed).randbytes(length)


def flipped(page, *bits):
    return (int.from_bytes(page, "little") ^ sum(1 << bit for bit in bits)).to_bytes(len(page), "little")


def distinct(values):
    values = list(values)
    return len(set(values)) == len(values) > 1


@pytest.mark.parametrize(
    ("buffers", "first", "value"),
    [
        ([], 0, 0),
        ([[b"\0"]], 0, 0x4CE0F5E58A56FCC0),
        ([[b"abc"]], 0, 0x6CADD70D1BC25AFB),
        ([[b"abc"]], 2**40, 0x0F3FB8A4189F6525),
        ([[counting(2048), counting(2048, 1)], [counting(5001, 2), counting(5001, 3)]], 7, 0x462B294EA6ED48E7),
    ],
    ids=["nothing", "zero", "abc", "far", "blocks"],
)
def test_values_never_change_between_releases(buffers, first, value):
    assert digest(buffers, first) == value


def test_the_keys_are_splitmix64_from_seed_0():
    assert KEYS[0][:2] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert distinct(half for key in KEYS[0] + KEYS[1] for half in divmod(key, 2**32))


@given(st.lists(st.binary(min_size=9, max_size=9), max_size=5), st.integers(0, 5), st.integers(0, 2**61))
def test_a_span_is_the_sum_of_its_pieces(pages, cut, first):
    head, tail = pages[:cut], pages[cut:]
    assert digest([pages], first) == (digest([head], first) + digest([tail], first + len(head))) & MASK


@given(st.binary(min_size=1, max_size=40), st.integers(0, 2 * BLOCK_BYTES), st.data())
def test_any_flipped_bit_changes_the_digest(end, length, data):
    page = noise(length) + end
    damaged = flipped(page, data.draw(st.integers(0, 8 * len(page) - 1)))
    assert digest([[damaged]]) != digest([[page]])


def test_the_top_bit_of_a_term_is_its_parity():
    """The certainty of catching one flipped bit rests on this."""
    for seed in range(50):
        page = noise(1 + 41 * seed, seed)
        assert digest([[page]]) >> 63 == int.from_bytes(page, "little").bit_count() % 2


@pytest.mark.parametrize("page", [bytes(64), b"\xff" * 64, noise(64)], ids=["zeros", "ones", "noise"])
def test_no_two_sign_bits_cancel(page):
    """Top bits are where sums of products modulo 2**64 are weakest."""
    pairs = itertools.combinations(range(15, 2 * 8 * len(page), 16), 2)
    both = [page * 2, *(flipped(page * 2, *pair) for pair in itertools.islice(pairs, 0, None, 3))]
    assert distinct(digest([[data[:64], data[64:]]]) for data in both)


def test_a_word_that_zeroes_one_product_still_counts():
    assert distinct(digest([[((high << 32) - KEYS[0][0] & MASK).to_bytes(8, "little")]]) for high in range(64))


@pytest.mark.parametrize("unit", [1, 2, 4, 8, 32, BLOCK_BYTES])
def test_every_order_within_a_page_differs(unit):
    units = [counting(unit, start) for start in range(1, 5)]
    assert distinct(digest([[b"".join(order)]]) for order in itertools.permutations(units))


def test_every_order_of_pages_over_buffers_and_positions_differs():
    pages = [bytes(16), b"\x01" + bytes(15), noise(16), noise(16, 1)]
    assert distinct(digest([order[:2], order[2:]]) for order in itertools.permutations(pages))


def test_every_set_of_lost_pages_differs():
    """Whole layers among them."""
    choices = [(noise(16, seed), bytes(16)) for seed in range(8)]
    assert distinct(digest([pages[:4], pages[4:]]) for pages in itertools.product(*choices))


def test_zero_pages_count():
    shapes = itertools.product(range(1, 4), repeat=3)
    assert distinct([0, *(digest([[bytes(8)] * pages] * buffers, first) for buffers, pages, first in shapes)])
