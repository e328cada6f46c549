"""The receipt that prefill sends with each hand-off, and decode's verdict on it.

docs/internals.md gives the format. Neighbouring releases exchange it, so version 1 never changes.
"""

from __future__ import annotations

import enum
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

CELLS = 7
# Flags:
PADS_MASKED = 1  # multimodal placeholder ids were made equal before hashing
ADAPTER = 2  # the receipt names the LoRA adapter, or says that there was none
FIRST_TOKEN, LOGPROBS, HIDDEN_STATES, SAMPLING_MASK = 4, 8, 16, 32  # the metadata buffers that it has checksums of
DRAFT_KV = 64  # prefill sent a draft model's KV too

NO_DIGEST, UNSUPPORTED_LAYOUT = 0, 1  # in place of a layout
NOT_TAKEN = 3  # likewise: decode has another layout, so prefill saved itself the work
UNREADABLE = (1,) * CELLS  # what prefill sends if it cannot make a receipt; zeros would mean "no guard here"

_HEADER = 0x53474B56_0001  # "SGKV", version 1; the low 16 bits of the cell are flags
_SIGNED = 2**63 - 1  # some devices hold the cells as int64
_FIELD_BITS = 21  # cell 6 has three fields
_FIELD = (1 << _FIELD_BITS) - 1
_CHECKED = struct.Struct("<7Q")


class Receipt(NamedTuple):
    start: int  # tokens that decode already held, as prefill understood it
    sent: int  # tokens handed to the transfer back end
    checksum: int
    flags: int = 0
    digest: int = 0  # of the KV bytes
    layout: int = NO_DIGEST  # digests can be compared only between equal layouts
    metadata: int = 0  # what pack() makes of the adapter and the metadata buffers


class Verdict(enum.Enum):
    """What decode makes of a hand-off, worst first. Faults of the fleet come before a tenant's."""

    GUARD_ERROR = "guard_error"
    SCRUB_ERROR = "scrub_error"
    DIGEST_ERROR = "digest_error"
    DIGEST_MISMATCH = "digest_mismatch"
    UNREADABLE_RECEIPT = "unreadable_receipt"
    MISSING_RECEIPT = "missing_receipt"
    METADATA_MISMATCH = "metadata_mismatch"
    ADAPTER_MISMATCH = "adapter_mismatch"
    CHECKSUM_MISMATCH = "checksum_mismatch"
    COUNT_MISMATCH = "count_mismatch"
    UNVERIFIED = "unverified"
    SKIPPED = "skipped"
    VERIFIED = "verified"

    __hash__ = object.__hash__  # Enum's own is written in Python, and each hand-off looks its verdict up several times

    def __init__(self, name: str) -> None:
        self.label = "guard_error" if name.endswith("_error") else name


class Bytes(enum.Enum):
    """What is known of a hand-off's KV bytes, worst first."""

    NOT_ASKED = "not_asked"
    MISMATCH = "mismatch"
    UNSUPPORTED = "unsupported"
    UNEQUAL_LAYOUT = "unequal_layout"
    ONE_SIDE_OFF = "one_side_off"
    VERIFIED = "verified"

    __hash__ = object.__hash__


def checksum(*parts: Sequence[int]) -> int:
    """Hash token ids as one run of 64-bit integers. An array('q') is read where it lies."""
    if len(parts) == 1:  # the usual case, and quicker without a hash object
        return xxh3_64_intdigest(_as_array(parts[0])) & _SIGNED
    state = xxh3_64()
    for ids in parts:
        state.update(_as_array(ids))
    return state.intdigest() & _SIGNED


def _as_array(ids: Sequence[int]) -> array[int]:
    return ids if isinstance(ids, array) and ids.typecode == "q" else array("q", ids)


def encode(room: int, receipt: Receipt) -> tuple[int, ...]:
    start, sent, prompt, flags, digest, layout, metadata = receipt
    body = (_HEADER << 16 | flags, start << 32 | sent, prompt, digest & _SIGNED, layout, metadata)
    return (*body, _self_check(room, body))


def decode(room: int, cells: Sequence[int]) -> Receipt | Verdict:
    """Read the cells for this room, or say why they hold no receipt. Unknown flags are ignored."""
    if not any(cells):
        return Verdict.MISSING_RECEIPT
    if cells[0] >> 16 != _HEADER or min(cells) < 0 or cells[6] != _self_check(room, cells[:6]):
        return Verdict.UNREADABLE_RECEIPT
    return Receipt(cells[1] >> 32, cells[1] & 0xFFFF_FFFF, cells[2], cells[0] & 0xFFFF, cells[3], cells[4], cells[5])


def judge(receipt: Receipt, held: int, length: int, prompt_checksum: int) -> Verdict:
    """Compare a receipt with a reservation of `length` tokens, of which decode `held` the first."""
    if receipt.start != held or receipt.sent != length - held:
        return Verdict.COUNT_MISMATCH
    return Verdict.VERIFIED if receipt.checksum == prompt_checksum else Verdict.CHECKSUM_MISMATCH


def pack(adapter: str, ids: int, rest: int) -> int:
    """The adapter's name, and the checksums of the metadata's token ids and of its rest, in one cell."""
    return (_adapter_field(adapter) << _FIELD_BITS | ids & _FIELD) << _FIELD_BITS | rest & _FIELD


def judge_metadata(receipt: Receipt, adapter: str, ids: int | None, rest: int | None) -> Verdict:
    """Compare a receipt with what decode holds. A checksum is None where the two cannot be compared."""
    if receipt.flags & ADAPTER and receipt.metadata >> 2 * _FIELD_BITS != _adapter_field(adapter):
        return Verdict.ADAPTER_MISMATCH
    if ids is not None and (receipt.metadata >> _FIELD_BITS ^ ids) & _FIELD:
        return Verdict.METADATA_MISMATCH
    if rest is not None and (receipt.metadata ^ rest) & _FIELD:
        return Verdict.METADATA_MISMATCH
    return Verdict.VERIFIED


def _adapter_field(name: str) -> int:
    """Zero only for no adapter."""
    return xxh3_64_intdigest(name.encode(errors="backslashreplace")) % _FIELD + 1 if name else 0


def why_not_comparable(theirs: int, ours: int) -> Bytes | None:
    """Why the digests of two layouts cannot be compared, or None if they can."""
    if ours == NO_DIGEST:
        return Bytes.NOT_ASKED if theirs == NO_DIGEST else Bytes.ONE_SIDE_OFF
    if theirs == NO_DIGEST:
        return Bytes.ONE_SIDE_OFF
    if UNSUPPORTED_LAYOUT in (theirs, ours):
        return Bytes.UNSUPPORTED
    return None if theirs == ours else Bytes.UNEQUAL_LAYOUT


def same_bytes(receipt: Receipt, digest: int) -> bool:
    return receipt.digest == digest & _SIGNED


def _self_check(room: int, body: Sequence[int]) -> int:
    return xxh3_64_intdigest(_CHECKED.pack(room, *body)) & _SIGNED
