"""A fast path equals the reference, and touches only its pages.

Runs on the CPU path, and on a CUDA device where there is one. test_kv_gpu.py runs it again in Triton's interpreter.
"""

import ctypes
import mmap
import os

import numpy as np
import pytest
import torch

from sglang_guard.kv import reference, trials
from sglang_guard.kv.pool import Kernel, Pool
from sglang_guard.kv.self_test import SelfTestFailed, self_test

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PAGES = 6

on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
SEEDS = int(os.environ.get("KV_SEEDS", 200))


@pytest.fixture(autouse=True, scope="module")
def _kernels_on_host_memory():
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            patch.setitem(Pool.__init__.__kwdefaults__, "triton", True)
        yield


def noise(*shape, seed=0):
    """No byte is zero, and torch aligns the first to 64 bytes."""
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def expected(buffers, pages, first=0):
    """`buffers` are tensors of bytes with a row for each page."""
    return reference.digest([[buffer[page].cpu().numpy().tobytes() for page in pages] for buffer in buffers], first)


def carve(layout, device):
    """One block of noise, and buffers at the layout's places in it."""
    memory = noise(sum(gap + PAGES * size for gap, size in layout) + 64).to(device)
    buffers, start = [], 0
    for gap, size in layout:
        buffers.append(memory[start + gap : start + gap + PAGES * size].view(PAGES, size))
        start += gap + PAGES * size
    return memory, buffers


@on_each_device
@pytest.mark.parametrize("trial", [trials.digest, trials.scrub, trials.marks])
def test_each_kernel_equals_the_reference_in_any_layout(device, trial):
    for seed in range(SEEDS):
        try:
            trial(seed, device, INTERPRETED)
        except SelfTestFailed as error:
            pytest.fail(f"seed {seed}: {error}")


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(
    ("buffers", "slot", "page_size"),
    [(2, (8, 128), 1), (4, (2, 4), 16), (3, (1, 576), 1), (3, (1, 576), 4)],
    ids=["MHA", "paged MHA", "MLA", "paged MLA"],
)
def test_the_shapes_of_models(device, dtype, buffers, slot, page_size):
    raw = noise(buffers, PAGES * page_size, slot[0], slot[1] * dtype.itemsize).to(device)
    pool, paged, pages = Pool.of(list(raw.view(dtype)), page_size), raw.view(buffers, PAGES, -1), np.array([4])
    assert pool.digest([(pages, 5)]) == [expected(paged, pages, 5)]
    wanted = paged.clone()
    wanted[:, 4] = 0
    pool.scrub(pages)
    assert torch.equal(paged, wanted)


@pytest.mark.parametrize("layout", [[(0, 192), (64, 64)], [(0, 80)], [(16, 128)]], ids=["aligned", "size", "address"])
def test_a_scrub_that_bypasses_the_cache_is_as_exact(monkeypatch, layout):
    monkeypatch.setattr("sglang_guard.kv.cpu.STREAM_BYTES", 0)
    (memory, buffers), (wanted, copies) = carve(layout, "cpu"), carve(layout, "cpu")
    Pool.of(buffers).scrub(np.array([3, 0]))
    for copy in copies:
        copy[[3, 0]] = 0
    assert torch.equal(memory, wanted)


@on_each_device
def test_nans_and_zeros_are_told_apart_by_their_bits(device):
    bits = torch.tensor([[0x7FC0], [0x7FC1], [0xFFC0], [0x7F81], [0], [0x8000]], dtype=torch.uint16, device=device)
    values = bits.view(torch.bfloat16)
    assert values[:4].isnan().all()
    digests = Pool.of([values]).digest([(np.array([page]), 0) for page in range(6)])
    assert digests == [expected([bits.view(torch.uint8)], [page]) for page in range(6)]
    assert len(set(digests)) == 6


@on_each_device
def test_chunks_in_one_pool_add_up_to_the_whole_in_other_slots(device):
    prefill, decode = noise(2, 8, 96).to(device), noise(2, 20, 96, seed=1).to(device)
    sent, reserved = np.array([5, 0, 7]), np.array([19, 2, 11])
    decode[:, reserved] = prefill[:, sent]
    chunks = Pool.of(list(prefill)).digest([(sent[:1], 10), (sent[1:], 11)])
    assert Pool.of(list(decode)).digest([(reserved, 10)]) == [sum(chunks) % 2**64]


@on_each_device
def test_page_numbers_and_offsets_past_32_bits(device):
    buffer, page = noise(1, 128).to(device), 2**32 + 5
    pool = Pool(device, [buffer.data_ptr() - page * 128], [(page + 1) * 128], [128])  # Only its last page exists.
    assert pool.digest([(np.array([page]), 0)]) == [expected([buffer], [0])]
    marked = pool.mark([(np.array([page]), None)])
    assert buffer.view(torch.int64)[0, [0, 8, 15]].tolist() == [marked[0].mark] * 3
    assert pool.marks_left(marked) == [True]
    pool.scrub(np.array([page]))
    assert not buffer.any()


@pytest.mark.parametrize("size", [1, 6, 12, 24, 48, 2051])
def test_nothing_past_the_last_page_is_read(size):
    """The next byte is unmapped, so a failure here is a crash."""
    memory = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    buffer = memory[mmap.PAGESIZE - size : mmap.PAGESIZE].view(1, size).copy_(noise(1, size))
    pool = Pool.of([buffer], step=8)
    assert pool.digest([(np.array([0]), 0)]) == [expected([buffer], [0])]
    assert pool.marks_left(pool.mark([(np.array([0]), None)])) == [size >= 8]


@on_each_device
def test_the_self_test_passes_and_leaves_the_pool_alone(device):
    memory, buffers = carve([(2, 4100), (0, 24), (0, 6)], device)
    before = memory.clone()
    self_test(Pool.of(buffers), Kernel)
    assert torch.equal(memory, before)


@on_each_device
@pytest.mark.parametrize("kernel", Kernel)
def test_the_self_test_fails_a_kernel_that_skips_a_buffer(monkeypatch, device, kernel):
    from sglang_guard.kv.pool import _fast_path

    monkeypatch.setattr(
        "sglang_guard.kv.pool._fast_path", lambda name, buffers, *rest: _fast_path(name, buffers[:-1], *rest)
    )
    with pytest.raises(SelfTestFailed, match=f"the {kernel.value} kernel failed its self-test on {device}.*reference"):
        self_test(Pool.of(carve([(0, 256)] * 3, device)[1]), [kernel])
