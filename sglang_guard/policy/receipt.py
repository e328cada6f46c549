"""The receipt that prefill sends with each hand-off, and decode's verdict on it.

It shows that prefill meant to send the right tokens; the write check shows that their bytes arrived. It fills cells 1
to 7 of the request's row in MetadataBuffers.bootstrap_room, which a stock decode ignores. Each cell is an integer below
2**63, and seven zeros mean that there is no receipt. A *short hash* has 31 bits, and is 0 if it is unknown.

  1  0x53474B56 << 32 | FORMAT << 16 | flags
  2  the tokens that decode already held << 32 | the tokens sent
  3  XXH3-64 of the prompt's ids as 64-bit integers, less its top bit. The seed is a hash of any embeddings that the
     client gave.
  4  the KV digest of the pages sent, plus 2i + 3 times that of state i (counted from 0), modulo 2**63
  5  a short hash of the weights << 32 | the layout. That is NO_DIGEST, UNSUPPORTED_LAYOUT, NOT_TAKEN, or a short hash
     of the page size, each buffer's bytes per page, the windows' lengths and, without MLA, the tensor-parallel size.
  6  three fields of 21 bits, from the top: a hash of the LoRA adapter, or 0 for none; a checksum of the metadata's
     token ids; a checksum of its other buffers. Each misses a difference once in two million.
  7  a short hash of the media << 32 | the low 32 bits of XXH3-64 of the room, cells 1 to 6 and that short hash, as
     little-endian 64-bit integers
"""

from __future__ import annotations

import enum
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.releases import FORMAT

CELLS = 7
# Flags:
PADS_MASKED = 1  # multimodal placeholders, the ids from 1,000,000 up, were all hashed as 1,000,000
MEDIA_AS_SENT = 2  # `media` is of the media as the client sent them, and not of what SGLang has made of them
LOGPROBS, HIDDEN_STATES, SAMPLING_MASK = 4, 8, 16  # cell 6 also covers these optional metadata buffers

NO_DIGEST, UNSUPPORTED_LAYOUT = 0, 1  # in place of a layout: the digest is off, or cannot apply on this worker
NOT_TAKEN = 2  # likewise: decode has another layout, so prefill saved itself the work
UNKNOWN = 0  # in place of a short hash
UNREADABLE = (1,) * CELLS  # what prefill sends if it cannot make a receipt; zeros would mean "no guard here"

_MAGIC = 0x53474B56  # "SGKV". No later format may move this or the format's number.
_HEADER = _MAGIC << 16 | FORMAT  # the low 16 bits of the cell are flags
_SIGNED = 2**63 - 1  # some devices hold the cells as int64
_LOW = 2**32 - 1
_FIELD_BITS = 21  # cell 6 has three fields
_FIELD = (1 << _FIELD_BITS) - 1
_CHECKED = struct.Struct("<8Q")


class Receipt(NamedTuple):
    start: int  # tokens that decode already held, as prefill understood it
    sent: int  # tokens handed to the transfer back end
    checksum: int  # of the prompt's tokens and embeddings
    flags: int = 0
    digest: int = 0  # of the KV bytes
    layout: int = NO_DIGEST  # digests can be compared only between equal layouts
    metadata: int = 0  # what pack() makes of the adapter and the metadata buffers
    weights: int = UNKNOWN  # a short hash
    media: int = UNKNOWN  # a short hash


class Passed(enum.Enum):
    """The verdicts that are no cause for a refusal, weakest first."""

    UNVERIFIED = "unverified"
    SKIPPED = "skipped"
    VERIFIED = "verified"

    __hash__ = object.__hash__

    def __init__(self, label: str) -> None:
        self.label = label


Verdict = Cause | Passed


class Bytes(enum.Enum):
    """What is known of a hand-off's KV bytes, worst first."""

    NOT_ASKED = "not_asked"
    MISMATCH = "mismatch"
    UNSUPPORTED = "unsupported"
    UNEQUAL_LAYOUT = "unequal_layout"
    ONE_SIDE_OFF = "one_side_off"
    VERIFIED = "verified"

    __hash__ = object.__hash__


def checksum(*parts: Sequence[int], seed: int = 0) -> int:
    """Hash token ids as one run of 64-bit integers. An array('q') is read where it lies."""
    if len(parts) == 1:  # the usual case, and quicker without a hash object
        return xxh3_64_intdigest(_as_array(parts[0]), seed) & _SIGNED
    state = xxh3_64(seed=seed)
    for ids in parts:
        state.update(_as_array(ids))
    return state.intdigest() & _SIGNED


def _as_array(ids: Sequence[int]) -> array[int]:
    return ids if isinstance(ids, array) and ids.typecode == "q" else array("q", ids)


def short_hash(data: bytes) -> int:
    """A hash of 31 bits that is none of the special values above."""
    return xxh3_64_intdigest(data) % (2**31 - 3) + 3


def encode(room: int, receipt: Receipt) -> tuple[int, ...]:
    start, sent, prompt, flags, digest, layout, metadata, weights, media = receipt
    body = (_HEADER << 16 | flags, start << 32 | sent, prompt, digest & _SIGNED, weights << 32 | layout, metadata)
    return (*body, _last_cell(room, body, media))


def decode(room: int, cells: Sequence[int]) -> Receipt | Verdict:
    """Read the cells for this room, or say why they hold no receipt."""
    header, counts, prompt, digest, weights, metadata, last = cells
    if header >> 16 != _HEADER:
        if header >> 32 == _MAGIC:
            return Cause.OTHER_FORMAT
        return Cause.UNREADABLE_RECEIPT if any(cells) else Cause.MISSING_RECEIPT
    if min(cells) < 0 or last != _last_cell(room, cells[:6], media := last >> 32):
        return Cause.UNREADABLE_RECEIPT
    flags, layout = header & 0xFFFF, weights & _LOW
    return Receipt(counts >> 32, counts & _LOW, prompt, flags, digest, layout, metadata, weights >> 32, media)


def judge(
    receipt: Receipt, held: int, length: int, prompt_checksum: int, media: int = UNKNOWN, weights: int = UNKNOWN
) -> Verdict:
    """Compare a receipt with a reservation of `length` tokens, of which decode `held` the first."""
    if receipt.start != held or receipt.sent != length - held:
        return Cause.COUNT_MISMATCH
    if receipt.checksum != prompt_checksum or _differ(receipt.media, media):
        return Cause.CHECKSUM_MISMATCH
    return Cause.WEIGHTS_MISMATCH if _differ(receipt.weights, weights) else Passed.VERIFIED


def _differ(theirs: int, ours: int) -> bool:
    return theirs != ours and UNKNOWN not in (theirs, ours)


def pack(adapter: int, ids: int, rest: int) -> int:
    """The adapter's short hash, and the checksums of the metadata's token ids and of its rest, in one cell."""
    return (_adapter_field(adapter) << _FIELD_BITS | ids & _FIELD) << _FIELD_BITS | rest & _FIELD


def judge_metadata(receipt: Receipt, adapter: int, ids: int, rest: int | None) -> Verdict:
    """Compare a receipt with what decode holds. `rest` is None where it cannot be compared."""
    if receipt.metadata >> 2 * _FIELD_BITS != _adapter_field(adapter):
        return Cause.ADAPTER_MISMATCH
    if (receipt.metadata >> _FIELD_BITS ^ ids) & _FIELD or (rest is not None and (receipt.metadata ^ rest) & _FIELD):
        return Cause.METADATA_MISMATCH
    return Passed.VERIFIED


def _adapter_field(adapter: int) -> int:
    """Zero only for no adapter."""
    return adapter and adapter % _FIELD + 1


def why_not_comparable(theirs: int, ours: int) -> Bytes | None:
    """Why the digests of two layouts cannot be compared, or None if they can.

    Such a hand-off is served without the comparison, and counted under this reason.
    """
    if ours == NO_DIGEST:
        return Bytes.NOT_ASKED if theirs == NO_DIGEST else Bytes.ONE_SIDE_OFF
    if theirs == NO_DIGEST:
        return Bytes.ONE_SIDE_OFF
    if UNSUPPORTED_LAYOUT in (theirs, ours):
        return Bytes.UNSUPPORTED
    return None if theirs == ours else Bytes.UNEQUAL_LAYOUT


def same_bytes(receipt: Receipt, digest: int) -> bool:
    return receipt.digest == digest & _SIGNED


def _last_cell(room: int, body: Sequence[int], media: int) -> int:
    """The media, and a checksum that binds the whole receipt to its room."""
    return media << 32 | xxh3_64_intdigest(_CHECKED.pack(room, *body, media)) & _LOW
