"""The identity of a model's weights: a hash of samples of every tensor, whatever file or update it came from.

A copy of a checkpoint has the same identity in another folder and at another tensor-parallel size, and a fine-tune has
another. Sampling bounds the cost: 100,000 tensors take at most 1.2 GB of reads, whatever their size. A change that
touches none of the sampled bytes, such as an edit of a few rows, is missed.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from xxhash import xxh3_64_intdigest

from sglang_guard.policy import receipt

WINDOW_BYTES = 4096

Samples = dict[str, int]  # by the tensor's name in the checkpoint


def windows(size: int) -> list[range]:
    """The bytes of a tensor that are read: all of a small one, or else its start, middle and end."""
    if size <= 3 * WINDOW_BYTES:
        return [range(size)]
    return [range(start, start + WINDOW_BYTES) for start in (0, (size - WINDOW_BYTES) // 2, size - WINDOW_BYTES)]


def sample(shape: Sequence[int], contents: bytes) -> int:
    return xxh3_64_intdigest(json.dumps(list(shape)).encode() + contents)


def identity(samples: Samples | None, config: Mapping[str, object]) -> int:
    """A short hash of the samples and of `config`, the settings that change what the same tensors compute."""
    return receipt.short_hash(json.dumps([samples, config], sort_keys=True).encode()) if samples else receipt.UNKNOWN


def declared(*names: str) -> int:
    """The identity of whatever weights go by these names."""
    return receipt.short_hash(json.dumps(names).encode())
