"""A fast path equals the reference, and touches only its pages.

Runs on the CPU path, and on a CUDA device where there is one. test_kv_gpu.py runs it again in Triton's interpreter.
"""

import ctypes
import mmap
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_guard.kv import marks, reference
from sglang_guard.kv.pool import Kernel, Pool
from sglang_guard.kv.self_test import SelfTestFailed, self_test

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PAGES = 6

on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
some_examples = settings(max_examples=int(os.environ.get("KV_EXAMPLES", 100)))


@pytest.fixture(autouse=True, scope="module")
def _kernels_on_host_memory():
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETED:
            from sglang_guard.kv.gpu import GpuPath

            patch.setattr("sglang_guard.kv.pool._fast_path", lambda name, *shape: GpuPath(torch.device(name), *shape))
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


def check(layout, spans, device):
    memory, buffers = carve(layout, device)
    wanted, copies = carve(layout, device)
    pool = Pool.of(buffers)
    assert pool.digest(spans) == [expected(buffers, pages, first) for pages, first in spans]
    assert torch.equal(memory, wanted)
    pool.scrub(spans[0][0])
    for copy in copies:
        copy[spans[0][0].tolist()] = 0
    assert torch.equal(memory, wanted)


@st.composite
def layouts(draw):
    """(bytes before the buffer, bytes of a page) for each buffer, all multiples of one grain."""
    grain = draw(st.sampled_from([16, 8, 4, 2, 1]))
    sizes = st.integers(1, 40) | st.integers(1, 5000 // grain) | st.integers(2048 // grain - 2, 2048 // grain + 2)
    entries = draw(st.lists(st.tuples(st.integers(0, 3), sizes), min_size=1, max_size=4))
    return [(gap * grain, size * grain) for gap, size in entries]


page_numbers = st.builds(np.array, st.lists(st.integers(0, PAGES - 1), max_size=3), st.sampled_from(["i4", "i8"]))


@on_each_device
@some_examples
@given(layouts(), st.lists(st.tuples(page_numbers, st.integers(0, 2**62 - 1)), min_size=1, max_size=3))
def test_any_layout(device, layout, spans):
    check(layout, spans, device)


@on_each_device
@pytest.mark.parametrize(
    "layout",
    [
        *([(grain, 2048 + grain), (0, 3 * grain)] for grain in (16, 8, 4, 2, 1)),
        [(1, 16)],
        [(0, 16)] * 33,
        [(0, 34_000), (0, 48)],
    ],
    ids=["grain 16", "grain 8", "grain 4", "grain 2", "grain 1", "odd address", "many buffers", "large state"],
)
def test_edges_of_words_blocks_and_tiles(device, layout):
    check(layout, [(np.array([PAGES - 1]), 3), (np.array([], "i8"), 9), (np.array([0]), 0)], device)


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
    check(layout, [(np.array([3, 0]), 0)], "cpu")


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


def check_marks(layout, page_size, spans, choose, device):
    """`layout` has (bytes before the buffer, bytes of a row, rows, step). `choose` picks marks that a copy misses."""
    places = [(gap, row_bytes * rows) for gap, row_bytes, rows, _ in layout]
    (memory, buffers), (wanted, copies) = carve(places, device), carve(places, "cpu")
    unmarked, view = wanted.clone(), wanted.numpy().data
    tables = zip(*((buffer.data_ptr(), buffer.nbytes, buffer[0].nbytes) for buffer in buffers), strict=True)
    _, _, row_counts, steps = zip(*layout, strict=True)
    pool = Pool(device, *tables, page_size=page_size, rows=row_counts, step=steps)

    def offsets(pages, tokens):
        tokens = len(pages) * page_size if tokens is None else tokens
        return [
            copy[page].storage_offset() + offset
            for position, page in enumerate(pages.tolist())
            for copy, rows, step in zip(copies, row_counts, steps, strict=True)
            for offset in marks.offsets(
                copy.shape[1], rows, step, min(tokens - position * page_size, page_size), page_size
            )
        ]

    marked = pool.mark(spans[:1]) + pool.mark(spans[1:])
    pairs = [(offsets(*span), record.mark) for span, record in zip(spans, marked, strict=True)]
    for own, mark in pairs:
        marks.write(view, own, mark)
    assert torch.equal(memory.cpu(), wanted)
    assert pool.marks_left(marked) == [bool(own) for own, _ in pairs]

    # The copies land. Where one writes, it brings a near miss: another span's mark, or its own with one bit changed.
    wanted.copy_(unmarked)
    for number, (own, mark) in enumerate(pairs):
        other = marked[-1 if number == 0 else 0].mark
        for index, offset in enumerate(own):
            marks.write(view, [offset], other if index % 2 and other != mark else mark ^ 1 << 4 * (index % 16))
        marks.write(view, choose(own), mark)
    memory.copy_(wanted)
    assert pool.marks_left(marked[::-1]) == [marks.any_left(view, own, mark) for own, mark in pairs][::-1]
    assert torch.equal(memory.cpu(), wanted)


@st.composite
def marked_pools(draw):
    """A layout, its page size, and spans that share no page."""
    grain, page_size = draw(st.sampled_from([8, 4, 2, 1])), draw(st.sampled_from([1, 2, 3, 4, 16]))

    def grains(least, most):
        return st.integers(-(-least // grain), most // grain).map(lambda count: count * grain)

    rows = st.just(page_size) | st.integers(1, page_size)
    entry = st.tuples(grains(0, 24), grains(1, 40) | grains(1, 700), rows, st.just(64) | grains(8, 24) | grains(8, 300))
    free, spans = draw(st.permutations(range(PAGES))), []
    for count in draw(st.lists(st.sampled_from([2, 1, 0]), min_size=1, max_size=3)):
        pages, free = np.array(free[:count], "i4"), free[count:]
        tokens = st.integers(max((count - 1) * page_size + 1, 0), count * page_size)
        spans.append((pages, draw(tokens | st.none())))
    return draw(st.lists(entry, min_size=1, max_size=5)), page_size, spans


@on_each_device
@some_examples
@given(marked_pools(), st.data())
def test_marks_in_any_layout(device, pool, data):
    check_marks(*pool, lambda own: own and data.draw(st.lists(st.sampled_from(own), max_size=1)), device)


@on_each_device
@pytest.mark.parametrize(
    "layout",
    [
        *([(grain, 128 + grain, 4, 16 + grain), (0, 8 + grain, 4, 8)] for grain in (8, 4, 2, 1)),
        [(0, 2048, 4, 64)] * 9,
        [(0, 20_000, 1, 64), (0, 48, 1, 64)],
        [(0, 12_288, 4, 4096), (4, 16_388, 4, 16_384)],
        [(0, 4, 4, 64), (0, 1, 4, 64), (0, 64, 2, 64)],
    ],
    ids=[
        "grain 8",
        "grain 4",
        "grain 2",
        "grain 1",
        "many buffers",
        "large state",
        "large pages",
        "small and shared rows",
    ],
)
def test_marks_at_the_edges_of_rows_runs_and_tiles(device, layout):
    spans = [(np.array([PAGES - 1, 2]), 7), (np.array([], "i8"), 0), (np.array([0]), None), (np.array([3]), 1)]
    check_marks(layout, 4, spans, lambda own: own[-1:] if len(own) % 2 else [], device)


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
        "sglang_guard.kv.pool._fast_path", lambda name, buffers, size: _fast_path(name, buffers[:-1], size)
    )
    with pytest.raises(SelfTestFailed, match=f"the {kernel.value} kernel failed its self-test on {device}.*reference"):
        self_test(Pool.of(carve([(0, 256)] * 3, device)[1]), [kernel])
