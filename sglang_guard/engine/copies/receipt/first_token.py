"""Checksums of the metadata buffers that hold the first token and what goes with it.

Each buffer travels in a write of its own, and decode does not clear them between requests. A lost write would hand a
request its predecessor's data. The receipt's flags say which buffers prefill filled.
"""

from __future__ import annotations

from typing import Any

from xxhash import xxh3_64_intdigest

from sglang_guard.engine.compat.protocols import MetadataBuffers, Req, Tensor
from sglang_guard.policy.receipt import HIDDEN_STATES, LOGPROBS, SAMPLING_MASK

_ALWAYS = 0
# The token ids, which are the same on every rank of a prefill.
_IDS: dict[int, tuple[str, ...]] = {_ALWAYS: ("output_ids",), LOGPROBS: ("output_top_logprobs_idx",)}
# The rest, in which ranks may differ. A release or a setting may lack some of these buffers.
_REST = {
    _ALWAYS: ("cached_tokens", "output_customized_info_len", "output_customized_info"),
    LOGPROBS: ("output_token_logprobs_val", "output_token_logprobs_idx", "output_top_logprobs_val"),
    HIDDEN_STATES: ("output_topk_p", "output_topk_index", "output_hidden_states", "output_dsa_topk_indices"),
    SAMPLING_MASK: (
        "output_token_sampling_mask_len",
        "output_token_sampling_mask_idx",
        "output_token_sampling_logprobs",
    ),
}
_Rows = list[Any]  # for each buffer, something that gives the bytes of a row by its number


class FirstToken:
    """In host memory the rows are read without torch, which would take longer than the whole check."""

    def __init__(self, buffers: MetadataBuffers) -> None:
        self._buffers = buffers
        self._chosen: dict[int, tuple[_Rows, _Rows]] = {}  # by flags

    def prepare(self, req: Req) -> int:
        """Call this before prefill fills a row. Returns the flags of the buffers that the row will hold."""
        flags = _ALWAYS
        if req.return_logprob:
            flags |= LOGPROBS
            # SGLang fills only the start of this row, and each rank has other leftovers in the rest.
            self._buffers.output_top_logprobs_idx[req.metadata_buffer_index] = 0  # type: ignore[attr-defined]
        if req.hidden_states_tensor is not None:
            flags |= HIDDEN_STATES
        if getattr(req, "return_sampling_mask", False):
            flags |= SAMPLING_MASK
        return flags

    def checksums(self, row: int, flags: int) -> tuple[int, int]:
        """The checksums of a row's token ids, and of its other buffers."""
        if flags not in self._chosen:
            self._chosen[flags] = self._rows(_IDS, flags), self._rows(_REST, flags)
        ids, rest = self._chosen[flags]
        return _checksum(ids, row), _checksum(rest, row)

    def _rows(self, names: dict[int, tuple[str, ...]], flags: int) -> _Rows:
        import torch

        tensors = (self._buffer(name) for flag in names if flags & flag == flag for name in names[flag])
        found = [tensor.view(torch.uint8) for tensor in tensors if tensor is not None and tensor.numel()]
        return [tensor.numpy() if tensor.device.type == "cpu" else _OnDevice(tensor) for tensor in found]

    def _buffer(self, name: str) -> Any:
        tensor: Any = getattr(self._buffers, name, None)
        # The first token is one cell. The rest of its row is padding, which the diffs in patches/ write to later.
        return tensor[:, :1] if name == "output_ids" else tensor


class _OnDevice:
    """Some transports keep the buffers on the device. SGLang's own reads of a row wait for it too."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, row: int) -> Any:
        return self._tensor[row].cpu().numpy()


def _checksum(buffers: _Rows, row: int) -> int:
    checksum = 0
    for rows in buffers:
        checksum = xxh3_64_intdigest(rows[row], checksum)
    return checksum
