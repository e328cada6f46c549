"""Where the receipt travels, and the checksum that both legs take.

Each request has a row in SGLang's metadata buffers. The row that holds its room has seven spare cells, and the receipt
lies there. That row travels after the KV, decode already waits for it, and decode clears it between owners.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import MetadataBuffers, Req
from sglang_guard.engine.copies.receipt import inputs
from sglang_guard.engine.hooks.patching import require
from sglang_guard.policy import receipt

_CELLS = struct.Struct("=7Q")


class ReceiptCells:
    """In host memory the cells are reached without torch, which would take longer than the whole check."""

    def __init__(self, buffers: MetadataBuffers) -> None:
        self._tensor = buffers.bootstrap_room
        if (self._tensor[0].numel(), self._tensor.element_size()) != (1 + receipt.CELLS, 8):
            require(["a row of MetadataBuffers.bootstrap_room is no longer 8 cells of 64 bits"])
        self._memory = self._tensor.numpy().data.cast("B") if self._tensor.device.type == "cpu" else None

    def read(self, row: int) -> Sequence[int]:
        if self._memory is None:
            return list(self._tensor[row, 1:].tolist())
        return _CELLS.unpack_from(self._memory, row * 64 + 8)

    def write(self, row: int, cells: Sequence[int]) -> None:
        if self._memory is None:
            self._tensor[row, 1:] = self._tensor.new_tensor(cells)
        else:
            _CELLS.pack_into(self._memory, row * 64 + 8, *cells)


def prompt_checksum(flags: int, req: Req, outputs: Sequence[int] = ()) -> int:
    parts = (req.origin_input_ids, outputs) if outputs else (req.origin_input_ids,)
    if flags & receipt.PADS_MASKED:  # each node derives its own placeholder ids from the media
        import numpy

        masked = (numpy.minimum(numpy.asarray(ids, dtype="int64"), compat.FIRST_PAD_ID) for ids in parts)
        return receipt.checksum(*(array("q", ids.tobytes()) for ids in masked), seed=inputs.embeddings(req))
    return receipt.checksum(*parts, seed=inputs.embeddings(req))
