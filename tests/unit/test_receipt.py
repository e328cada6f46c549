from array import array

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sglang_guard.policy import receipt as policy
from sglang_guard.policy.receipt import Bytes, Passed, Receipt, checksum, decode, encode, judge
from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.releases import FORMAT

rooms = st.integers(1, 2**63 - 1)
counts = st.integers(0, 2**31 - 1)
wide = st.integers(0, 2**63 - 1)
receipts = st.builds(Receipt, counts, counts, wide, st.integers(0, 0xFFFF), wide, counts, wide, counts, counts)
prompts = st.lists(st.integers(0, 200_000), min_size=1, max_size=50)


def test_the_layout_changes_only_with_the_format():
    cells = (0x53474B5600030000, 0x1000000003, 0x7C68B4906E7EA780, 0x0, 0x500000000, 0x0, 29519080396)
    made = encode(42, Receipt(16, 3, checksum([1, 2, 3]), weights=5, media=6))
    assert (FORMAT, made) == (3, cells)


def test_a_receipt_of_another_format_is_told_from_a_damaged_one():
    of_8abe923 = (0x53474B5600010000, 0x1000000003, 0x7C68B4906E7EA780, 0x0, 0x0, 0x0, 0xD6CFF77BBB14C15)
    assert decode(42, of_8abe923) is Cause.OTHER_FORMAT


def test_a_digest_keeps_63_bits():
    assert policy.same_bytes(decode(42, encode(42, Receipt(16, 3, 9, 0, 2**64 - 5, 77))), 2**64 - 5)
    assert decode(42, policy.UNREADABLE) is Cause.UNREADABLE_RECEIPT


@pytest.mark.parametrize(
    ("theirs", "ours", "why"),
    [
        (0, 0, Bytes.NOT_ASKED),
        (0, 6, Bytes.ONE_SIDE_OFF),
        (6, 0, Bytes.ONE_SIDE_OFF),
        (1, 1, Bytes.UNSUPPORTED),
        (1, 6, Bytes.UNSUPPORTED),
        (6, 1, Bytes.UNSUPPORTED),
        (6, 7, Bytes.UNEQUAL_LAYOUT),
        (6, 6, None),
    ],
)
def test_only_equal_layouts_are_compared(theirs, ours, why):
    assert policy.why_not_comparable(theirs, ours) is why


@given(rooms, receipts)
def test_a_receipt_survives_signed_cells(room, receipt):
    cells = encode(room, receipt)
    assert all(0 <= cell < 2**63 for cell in cells)
    assert decode(room, cells) == receipt


@given(rooms, rooms, receipts)
def test_a_receipt_is_bound_to_its_room(room, other, receipt):
    assume(room != other)
    assert decode(other, encode(room, receipt)) is Cause.UNREADABLE_RECEIPT


@given(rooms, receipts, st.integers(0, 6), st.integers(0, 63))
def test_any_flipped_bit_is_noticed(room, receipt, cell, bit):
    cells = list(encode(room, receipt))
    cells[cell] ^= 1 << bit
    assert decode(room, cells) is (Cause.OTHER_FORMAT if cell == 0 and 16 <= bit < 32 else Cause.UNREADABLE_RECEIPT)


@given(rooms, receipts, st.integers(1, 6))
def test_a_half_written_row_is_unreadable(room, receipt, written):
    assert decode(room, encode(room, receipt)[:written] + (0,) * (7 - written)) is Cause.UNREADABLE_RECEIPT


def test_zeros_are_no_receipt_and_negative_cells_are_unreadable():
    assert decode(1, (0,) * 7) is Cause.MISSING_RECEIPT
    assert decode(1, (encode(1, Receipt(0, 1, 1))[0], -1, 0, 0, 0, 0, 0)) is Cause.UNREADABLE_RECEIPT


@given(prompts, st.integers(0, 50))
def test_the_checksum_ignores_container_and_split(ids, cut):
    assert checksum(ids) == checksum(array("q", ids)) == checksum(array("i", ids[:cut]), ids[cut:])


@given(prompts, prompts, st.integers(0, 50))
def test_only_the_whole_same_prompt_is_verified(sent, reserved, held):
    held = min(held, len(sent), len(reserved))
    receipt = Receipt(held, len(sent) - held, checksum(sent))
    assert judge(receipt, held, len(sent), checksum(sent)) is Passed.VERIFIED
    assert judge(receipt, held + 1, len(sent) + 1, checksum(sent)) is Cause.COUNT_MISMATCH
    assert judge(receipt, held, len(sent), checksum([*sent[:-1], sent[-1] + 1])) is Cause.CHECKSUM_MISMATCH
    if len(sent) != len(reserved):
        assert judge(receipt, held, len(reserved), checksum(reserved)) is Cause.COUNT_MISMATCH


@given(st.integers(0, 3), st.integers(0, 3), wide, wide)
def test_the_adapter_and_both_checksums_share_one_cell(name, other, ids, rest):
    sent = decode(1, encode(1, Receipt(0, 1, 1, metadata=policy.pack(name, ids, rest))))
    assert policy.judge_metadata(sent, name, ids, rest) is Passed.VERIFIED
    assert policy.judge_metadata(sent, name, ids + 1, rest) is Cause.METADATA_MISMATCH
    assert policy.judge_metadata(sent, name, ids, rest + 1) is Cause.METADATA_MISMATCH
    assert policy.judge_metadata(sent, name, ids, None) is Passed.VERIFIED
    assert (policy.judge_metadata(sent, other, ids, rest) is Cause.ADAPTER_MISMATCH) == (name != other)


@pytest.mark.parametrize(
    ("field", "verdict"), [("weights", Cause.WEIGHTS_MISMATCH), ("media", Cause.CHECKSUM_MISMATCH)]
)
def test_weights_and_media_are_compared_where_both_legs_know_them(field, verdict):
    def between(theirs, ours):
        return judge(Receipt(0, 1, 1, **{field: theirs}), 0, 1, 1, **{field: ours})

    assert between(5, 6) is verdict
    assert {between(*pair) for pair in [(5, 5), (5, policy.UNKNOWN), (policy.UNKNOWN, 6)]} == {Passed.VERIFIED}
