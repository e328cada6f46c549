"""What marks catch and what they let pass, on copies shaped like SGLang's; and the self-test of the kernels."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.kv import cpu, marks
from sglang_guard.kv.pool import Kernel, Pool, Unsupported
from sglang_guard.kv.self_test import SelfTestFailed, self_test

PAGES = np.array([2, 0])


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def test_marks_use_every_allowed_byte_and_no_other():
    words = np.array([marks.fresh() for _ in range(2000)], "<u8")
    assert len(set(words)) == len(words)
    for column in words.view("u1").reshape(-1, 8).T:
        assert set(column) == set(range(0x01, 0x38))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_a_mark_reads_as_small_finite_numbers(dtype):
    values = torch.tensor(marks.BYTE_VALUES, dtype=torch.uint8)
    numbers = torch.cartesian_prod(values, values).repeat(1, 2).view(dtype).float()
    assert ((numbers > 0) & (numbers < 1)).all()


@pytest.mark.parametrize(
    ("shape", "tokens", "expected"),
    [
        ((4 * 192, 4, 64), 4, [0, 64, 128, 760]),
        ((4 * 192, 4, 64), 1, [0, 64, 128, 184]),
        ((4 * 76, 4, 64), 1, [0, 68]),
        ((4 * 68, 4, 64), 2, [0, 128]),
        ((4 * 4, 4, 64), 4, [0, 8]),
        ((4 * 4, 4, 64), 1, []),
        ((2 * 64, 2, 64), 3, [0, 56]),
        ((128, 1, 64), 3, []),
    ],
    ids=["whole", "one token", "overlap", "no room", "small rows", "under a word", "two tokens a row", "one row"],
)
def test_where_marks_go_in_a_page_of_four_tokens(shape, tokens, expected):
    assert marks.offsets(*shape, tokens, 4) == expected


@given(st.integers(1, 8), st.integers(8, 300), st.integers(1, 8), st.booleans(), st.data())
def test_a_copy_by_token_passes_unless_it_loses_a_head_or_its_end(heads, head_bytes, tokens, default_step, data):
    memory = zeros(2, 3 * 4, heads, head_bytes)
    pool = Pool.of(list(memory), 4, step=64 if default_step and head_bytes >= 71 else head_bytes)
    slots = (PAGES[:, None] * 4 + np.arange(4)).ravel()[:tokens]
    written = torch.zeros_like(memory, dtype=torch.bool)
    written[:, slots] = True
    layer, head = data.draw(st.integers(0, 1)), data.draw(st.integers(0, heads - 1))
    for lost in (None, (layer, slice(None), head), (layer, slots[-1], -1, slice(-8, None))):
        memory.zero_()
        marked = pool.mark([(PAGES[: -(-tokens // 4)], tokens)])
        assert not memory[~written].any()
        landed = written.clone()
        if lost:
            landed[lost] = False
        memory[landed] = 0xFF
        assert pool.marks_left(marked) == [lost is not None]


@pytest.mark.parametrize("lost", range(4))
def test_a_lost_head_shows_in_a_head_major_page_and_in_a_state_slot(lost):
    pages, slots = zeros(3, 4, 16, 32), zeros(3, 4, 24, 8)
    head_major = Pool("cpu", [pages.data_ptr()], [pages.nbytes], [pages[0].nbytes], page_size=16, rows=1, step=16 * 32)
    for memory, pool in [(pages, head_major), (slots, Pool.of([slots], step=24 * 8))]:
        marked = pool.mark([(np.array([1]), None), (np.array([2]), None)])
        memory[1] = 0xFF
        memory[2, [head for head in range(4) if head != lost]] = 0xFF
        assert pool.marks_left(marked) == [False, True]


def test_old_marks_in_the_source_raise_no_alarm_even_when_both_workers_have_one_seed():
    source, destination = zeros(4, 256), zeros(4, 256)
    for memory in (source, destination):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        pool = Pool.of([memory])
        marked = pool.mark([(PAGES, None)])
    destination.copy_(source)
    assert destination.any()
    assert pool.marks_left(marked) == [False]


def test_a_record_keeps_its_own_page_numbers_and_belongs_to_its_pool():
    memory, pages = zeros(4, 64), np.array([1])
    pool = Pool.of([memory])
    marked = pool.mark([(pages, None)])
    pages[0] = 2
    assert pool.marks_left(marked) == [True]
    with pytest.raises(ValueError, match="the pool that marked it"):
        Pool.of([memory]).marks_left(marked)


@pytest.mark.parametrize(("pages", "tokens"), [(2, 4), (2, 9), (1, 0), (0, 1), (0, -1), (1, -1)])
def test_tokens_must_end_in_the_last_page(pages, tokens):
    memory = zeros(12, 64)
    with pytest.raises(ValueError, match="do not end in the last"):
        Pool.of([memory], 4).mark([(np.array([1]), None), (PAGES[:pages], tokens)])
    assert not memory.any()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"page_size": 0}, "0 tokens"),
        ({"page_size": 3}, "3 equal rows"),
        ({"rows": 0}, "0 equal rows"),
        ({"rows": [1, 1]}, "2 row counts for 1 buffers"),
        ({"step": 7}, "every 7 bytes"),
        ({"step": []}, "0 steps"),
    ],
)
def test_an_impossible_shape_is_refused(shape, cause):
    with pytest.raises(Unsupported, match=cause):
        Pool("cpu", [64], [64], [64], **shape)


def test_empty_spans_and_empty_pools_pass():
    pool = Pool.of([zeros(4, 0), zeros(4, 8), zeros(4, 7)])
    assert pool.marks_left(pool.mark([])) == []
    assert pool.marks_left(pool.mark([(np.array([]), None), (np.array([]), 0)])) == [False, False]
    hollow = Pool("cpu", [], [], [])
    self_test(hollow, Kernel)
    assert hollow.marks_left(hollow.mark([(PAGES, None)])) == [False]


@pytest.mark.parametrize(("rows", "row_bytes", "step"), [(128, 2048, 256), (1, 1 << 21, 1 << 20), (64, 4100, 4100)])
def test_every_rdma_slice_of_a_write_holds_a_mark(rows, row_bytes, step):
    """Mooncake cuts a run of pages into slices of 64 KiB, counted from the run's start."""
    memory = zeros(4, rows * row_bytes)
    pool, run = Pool.of([memory], rows=rows, step=step), memory[1:].view(-1)
    for lost in range(0, len(run), 64 << 10):
        marked = pool.mark([(np.array([1, 2, 3]), None)])
        run[:lost], run[lost + (64 << 10) :] = 0, 0
        assert pool.marks_left(marked) == [True], lost


def test_the_self_test_uses_the_pool_itself_and_leaves_it_as_it_was():
    memory = torch.randint(0, 256, (2, 32, 192), dtype=torch.uint8)
    before, pool = memory.clone(), Pool.of(list(memory), 16)
    self_test(pool, Kernel)
    assert torch.equal(memory, before)
    pool._path._buffers[1, 0] = before.data_ptr()  # as if the kernels could not reach the last buffer
    for kernel in Kernel:
        with pytest.raises(SelfTestFailed):
            self_test(pool, [kernel])


def whole_pages(spans):
    return spans._replace(last_tokens=[16] * len(spans.counts))


def one_token(spans):
    return spans._replace(last_tokens=[1] * len(spans.counts))


BROKEN = {
    "digest ignores positions": ("digest", lambda real, pages, counts, firsts: real(pages, counts, [0] * len(firsts))),
    "scrub misses a page": ("scrub", lambda real, pages: real(pages[1:])),
    "scrub zeroes another page": ("scrub", lambda real, pages: real(np.append(pages, 0))),
    "mark does nothing": ("mark", lambda *_: None),
    "mark passes the last token": ("mark", lambda real, pages, spans: real(pages, whole_pages(spans))),
    "check finds nothing": ("marks_left", lambda _real, _pages, spans: lambda: [False] * len(spans.counts)),
    "check always finds": ("marks_left", lambda _real, _pages, spans: lambda: [True] * len(spans.counts)),
    "check misses the last word": ("marks_left", lambda real, pages, spans: real(pages, one_token(spans))),
    "check mixes up spans": ("marks_left", lambda real, pages, spans: lambda: real(pages, spans)()[::-1]),
    "check cannot run": ("marks_left", lambda *_: 1 / 0),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_the_self_test_names_a_broken_kernel_and_tests_only_those_asked_for(monkeypatch, fault):
    method, broken = BROKEN[fault]
    kernel, real = Kernel.MARKS if "mark" in method else Kernel(method), getattr(cpu.CpuPath, method)
    monkeypatch.setattr(cpu.CpuPath, method, lambda path, *given: broken(real.__get__(path), *given))
    pool = Pool.of(list(zeros(2, 32, 192)), 16)
    self_test(pool, set(Kernel) - {kernel})
    with pytest.raises(SelfTestFailed, match=f"the {kernel.value} kernel failed its self-test on cpu"):
        self_test(pool, Kernel)
