"""Where the receipt travels, and the checksum that both legs take.

The receipt lies in the seven spare cells of the metadata row that holds the room. That row travels after
the KV, decode already waits for it, and decode clears it between owners.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_guard.engine import compat
from sglang_guard.policy import receipt

_CELLS = struct.Struct("=7Q")


class Part(NamedTuple):
    """What one chunk, or one whole hand-off, covers."""

    pages: Any
    first: int  # the position of its first page in the hand-off
    states: Sequence[Any] | None


class Rows:
    """The receipt cells of a MetadataBuffers. In host memory they are reached without torch, which is slow."""

    def __init__(self, buffers: Any) -> None:
        self._tensor = buffers.bootstrap_room
        self._memory = self._tensor.numpy().data.cast("B") if self._tensor.device.type == "cpu" else None

    def read(self, row: int) -> Sequence[int]:
        if self._memory is None:
            return self._tensor[row, 1:].tolist()  # type: ignore[no-any-return]
        return _CELLS.unpack_from(self._memory, row * 64 + 8)

    def write(self, row: int, cells: Sequence[int]) -> None:
        if self._memory is None:
            self._tensor[row, 1:] = self._tensor.new_tensor(cells)
        else:
            _CELLS.pack_into(self._memory, row * 64 + 8, *cells)


def rows_of(buffers: Any) -> Rows:
    rows: Rows | None = getattr(buffers, "_guard_rows", None)
    if rows is None:
        rows = buffers._guard_rows = Rows(buffers)
    return rows


def prompt_checksum(flags: int, prompt: Sequence[int], outputs: Sequence[int] = ()) -> int:
    if flags & receipt.PADS_MASKED:  # each node derives its own placeholder ids from the media
        import numpy

        masked = [numpy.minimum(numpy.asarray(ids, dtype="int64"), compat.FIRST_PAD_ID) for ids in (prompt, outputs)]
        return receipt.checksum(*(array("q", ids.tobytes()) for ids in masked))
    return receipt.checksum(prompt, outputs) if outputs else receipt.checksum(prompt)
