"""Samples of a checkpoint's tensors, from its files or as they pass into a model.

The model's own parameters would not do: each rank holds another share of them, in a layout that suits its kernels.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sglang_guard.engine.compat.protocols import Tensor
from sglang_guard.policy import weights
from sglang_guard.policy.weights import Samples

_READERS = 16  # a network file system answers many small reads at once


def of_files(paths: Sequence[str]) -> Samples:
    with ThreadPoolExecutor(_READERS) as readers:
        return {name: sample for found in readers.map(_of_file, paths) for name, sample in found.items()}


def of_tensor(tensor: Tensor) -> int:
    import torch

    contents = tensor.detach().contiguous().view(-1).view(torch.uint8)
    parts = [contents[window.start : window.stop] for window in weights.windows(len(contents))]
    return weights.sample(tensor.shape, torch.cat(parts).cpu().numpy().tobytes())


def _of_file(path: str) -> Samples:
    if not path.endswith(".safetensors"):
        import torch

        return {name: of_tensor(each) for name, each in torch.load(path, "cpu", weights_only=True, mmap=True).items()}
    # The safetensors library would map the file, and each sample would then read ahead by 128 KiB or more.
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)
        samples = {}
        for name, entry in header.items():
            start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
            parts = (os.pread(file.fileno(), len(each), start + each.start) for each in weights.windows(end - start))
            samples[name] = weights.sample(entry["shape"], b"".join(parts))
        return samples
