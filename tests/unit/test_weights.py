"""The identity of a checkpoint, and of a request's media."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from sglang_guard.engine.copies.receipt import inputs
from sglang_guard.engine.ownership import checkpoints
from sglang_guard.policy import receipt, weights


def tensors():
    random = torch.Generator().manual_seed(0)
    shapes = {"embed": (512, 64), "layer.q": (128, 128), "layer.norm": (64,), "scale": ()}
    return {name: torch.randn(shape, generator=random).bfloat16() for name, shape in shapes.items()}


def identity(folder, *shards, save=save_file, suffix="safetensors"):
    paths = [str(folder / f"{len(os.listdir(folder))}-{i}.{suffix}") for i in range(len(shards))]
    for shard, path in zip(shards, paths, strict=True):
        save(shard, path)
    return weights.identity(checkpoints.of_files(paths), {})


def test_the_same_tensors_are_the_same_weights_in_any_files_or_in_none(tmp_path):
    whole = tensors()
    shards = [dict([each]) for each in reversed(whole.items())]
    live = weights.identity({name: checkpoints.of_tensor(tensor) for name, tensor in whole.items()}, {})
    found = {
        identity(tmp_path, whole),
        identity(tmp_path, *shards),
        identity(tmp_path, whole, save=torch.save, suffix="bin"),
    }
    assert (found, live != receipt.UNKNOWN) == ({live}, True)


@pytest.mark.parametrize("name", tensors())
def test_a_fine_tune_of_one_tensor_is_not(tmp_path, name):
    tuned = tensors()
    tuned[name].view(-1).view(torch.int16)[::100] ^= 1  # the last bit of one number in a hundred
    assert identity(tmp_path, tuned) != identity(tmp_path, tensors())


def test_a_checkpoint_of_700_gb_costs_three_small_reads_a_tensor(tmp_path, monkeypatch):
    size, count, reads = 700 * 10**9 // 1000, 1000, []
    header = {f"expert.{i}": {"shape": [size], "data_offsets": [i * size, (i + 1) * size]} for i in range(count)}
    (path := tmp_path / "model.safetensors").write_bytes(
        len(text := json.dumps(header).encode()).to_bytes(8, "little") + text
    )
    monkeypatch.setattr(os, "pread", lambda file, length, offset: reads.append(length) or bytes(length))
    assert (len(checkpoints.of_files([str(path)])), reads) == (count, [4096] * 3 * count)


def test_media_go_by_what_the_client_sent():
    def sent(**fields):
        return inputs.media_as_sent(SimpleNamespace(**fields))

    same = [["data:a"], "data:a", [SimpleNamespace(url="data:a", detail="auto")], [{"url": "data:a"}]]
    others = [{"image_data": ["data:b"]}, {"image_data": ["data:", "a"]}, {"image_data": "data:a", "audio_data": b"x"}]
    assert len({sent(image_data=each) for each in same} | {sent(**each) for each in others} | {receipt.UNKNOWN}) == 5
    assert sent(image_data=None) == sent(image_data=["data:a", torch.ones(1)]) == receipt.UNKNOWN
