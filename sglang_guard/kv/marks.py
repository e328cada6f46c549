"""The definition of the write check's marks, in plain Python.

A mark is an 8-byte word that is written into a page before a copy should fill it. If the mark is still there
afterwards, the copy missed those bytes. This needs nothing from the sender, and no common layout. A gap between two
marks goes unseen, as when one rank's slice stops in the middle of the last page and another rank writes the last word.

A check looks only for its own mark, so a source page may hold an older one. There are 55**8 marks, so a copied word
equals the one in use at most about once in 2**46. Marks never travel between workers, so a release may change them.
"""

import os

MARK_BYTES = 8
DEFAULT_STEP = 64
# Mooncake cuts an RDMA write into slices of 64 KiB, and each can be lost alone. With this spacing, each holds a mark.
SPACING = 16 << 10
# A word made of these bytes is small, finite and not zero in fp8, fp16, bf16 and fp32, at any alignment.
BYTE_VALUES = range(0x01, 0x38)
_OTHER_BYTES = bytes(value for value in range(256) if value not in BYTE_VALUES)


def fresh() -> int:
    """A new mark, from the operating system's random source.

    A copy's source may hold an old mark, even another worker's, and the new one must differ from it. SGLang gives its
    ranks one seed, so Python's, numpy's and torch's generators could all repeat another process's marks.
    """
    allowed = b""
    while len(allowed) < MARK_BYTES:
        allowed += os.urandom(64).translate(None, _OTHER_BYTES)
    return int.from_bytes(allowed[:MARK_BYTES], "little")


def offsets(page_bytes: int, rows: int, step: int, tokens: int, page_size: int) -> list[int]:
    """Where the marks start in a page of one buffer, when the copy writes `tokens` of the page's `page_size` tokens.

    A row is the part of the page that holds one token. Between unequal TP sizes, each sending rank writes its own slice
    of every row, so the first row has a mark at every `step` bytes. The later rows have one at every SPACING bytes. The
    last word of the last row that the tokens fill has one too, which shows a write that was cut short. That mark
    replaces any other that it would overlap.
    """
    row_bytes = page_bytes // rows
    last = tokens * rows // page_size * row_bytes - MARK_BYTES
    if last < 0:
        return []
    before_last = (*first_row(row_bytes, step), *later_rows(page_bytes, row_bytes))
    return [offset for offset in before_last if offset + MARK_BYTES <= last] + [last]


def first_row(row_bytes: int, step: int) -> range:
    return range(0, max(row_bytes - MARK_BYTES, 0) + 1, step)


def later_rows(page_bytes: int, row_bytes: int) -> range:
    return range(-(-row_bytes // SPACING) * SPACING, page_bytes, SPACING)


def write(page: memoryview, places: list[int], mark: int) -> None:
    for offset in places:
        page[offset : offset + MARK_BYTES] = mark.to_bytes(MARK_BYTES, "little")


def any_left(page: memoryview, places: list[int], mark: int) -> bool:
    return any(page[offset : offset + MARK_BYTES] == mark.to_bytes(MARK_BYTES, "little") for offset in places)
