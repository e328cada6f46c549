"""The checks that stand between a caller and raw pointers, and the CPU path's own duties."""

import gc
import sys
import weakref

import numba
import numpy as np
import pytest
import torch

from sglang_guard.kv import bench, cpu, native, reference
from sglang_guard.kv.pool import Pool, Unsupported


@pytest.fixture
def buffers():
    """The second has 4 whole pages of 2 slots, and half of a fifth."""
    return [torch.ones((slots, 8), dtype=torch.uint8) for slots in (12, 9)]


@pytest.mark.parametrize(
    ("page", "dtype"), [(4, "i4"), (-1, "i4"), (-1, "i8"), (2**32, "i8"), (-(2**63), "i8"), (2**64 - 1, "u8")]
)
def test_a_page_outside_the_shortest_buffer_is_refused_before_any_is_touched(buffers, page, dtype):
    pool, pages = Pool.of(buffers, 2), np.array([0, page, 3], dtype)
    with pytest.raises(IndexError, match="outside a pool of 4 pages"):
        pool.digest([(np.array([1]), 0), (pages, 0)])
    with pytest.raises(IndexError, match="outside a pool of 4 pages"):
        pool.scrub(pages)
    with pytest.raises(IndexError, match="outside a pool of 4 pages"):
        pool.mark([(np.array([1]), None), (pages, None)])
    assert all((buffer == 1).all() for buffer in buffers)


@pytest.mark.parametrize(
    "pages", [np.array([1.0]), np.array([True]), np.array([[1]]), [1], torch.tensor([1])], ids=repr
)
def test_page_numbers_are_a_flat_array_of_integers(buffers, pages):
    with pytest.raises(TypeError, match="page numbers"):
        Pool.of(buffers).digest([(pages, 0)])
    with pytest.raises(TypeError, match="page numbers"):
        Pool.of(buffers).scrub(pages)


def test_strided_read_only_and_mixed_arrays_read_like_plain_ones(buffers):
    buffers[0][:, 0] = torch.arange(12)
    odd = [np.arange(4)[::-2], np.frombuffer(bytes([3, 1]), "u1"), np.array([3, 1], ">i4"), np.array([3, 1], "u8")]
    pool = Pool.of(buffers)
    assert pool.digest([(pages, np.int32(2)) for pages in odd]) == pool.digest([(np.array([3, 1]), 2)]) * 4


@pytest.mark.parametrize(("first", "error"), [(-1, ValueError), (2**62, ValueError), (1.5, TypeError)])
def test_a_bad_position_is_refused(buffers, first, error):
    with pytest.raises(error, match=r"position|integer"):
        Pool.of(buffers).digest([(np.array([0]), first)])


def test_no_pages_digest_to_zero(buffers):
    pool = Pool.of(buffers)
    pool.scrub(np.array([]))
    assert (pool.digest([]), pool.digest([(np.array([]), 5)])) == ([], [0])


def test_buffers_without_bytes_are_left_out(buffers):
    spans, hollow = [(np.array([2, 8]), 0)], torch.empty((1, 0))
    assert Pool.of([hollow, buffers[0], hollow, buffers[1]]).digest(spans) == Pool.of(buffers).digest(spans)
    pool = Pool("cpu", [], [], [])
    pool.scrub(spans[0][0])
    assert pool.digest(spans) == [0]


@pytest.mark.parametrize(
    "layout", [([64], [8], [8, 8]), ([0], [8], [8]), ([64], [7], [8]), ([64], [8], [-8]), ([2**63 - 8], [16], [8])]
)
def test_an_impossible_layout_is_refused(layout):
    with pytest.raises(Unsupported, match="page"):
        Pool("cpu", *layout)


@pytest.mark.parametrize("tensors", [[], [torch.ones(4, 4).T], [torch.ones(4), torch.ones(4, device="meta")]])
def test_tensors_must_be_contiguous_and_on_one_device(tensors):
    with pytest.raises(ValueError, match="contiguous tensors on one device"):
        Pool.of(tensors)


def test_a_pool_keeps_its_tensors_alive():
    tensors = [torch.ones(4)]
    pool, watched = Pool.of(tensors), weakref.ref(tensors.pop())
    gc.collect()
    assert watched() is not None
    del pool
    assert watched() is None


@pytest.mark.parametrize("device", ["npu:0", "xpu", torch.device("meta"), "cuda:0"], ids=str)
def test_a_device_without_a_fast_path_is_unsupported(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(Unsupported, match=str(device)):
        Pool(device, [64], [8], [8])


def test_a_missing_compiler_is_unsupported(monkeypatch, buffers):
    monkeypatch.delitem(sys.modules, "sglang_guard.kv.cpu")
    monkeypatch.delitem(sys.modules, "sglang_guard.kv.native")
    monkeypatch.setitem(sys.modules, "numba", None)
    with pytest.raises(Unsupported, match="numba"):
        Pool.of(buffers)


def successor(x):
    return x + 1


def test_compiling_survives_a_cache_that_is_torn_or_cannot_be_written(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    build = native.compiled("int64(int64)")
    build(successor)
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert build(successor)(1) == 2

    def read_only(*_arguments, **_options):
        raise PermissionError

    monkeypatch.setattr("tempfile.TemporaryFile", read_only)  # How numba tries a folder. Root ignores modes.
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(successor, cache=True)
    assert build(successor)(1) == 2


@pytest.mark.parametrize(("limit", "unused"), [(33, "_{}_without_gil"), (32, "_{}")])
def test_only_long_calls_release_the_gil(monkeypatch, buffers, limit, unused):
    monkeypatch.setattr(cpu, "RELEASE_GIL_BYTES", limit)
    for job in ("digest", "scrub"):
        assert getattr(cpu, f"_{job}_without_gil").targetoptions["nogil"]
        assert not getattr(cpu, f"_{job}").targetoptions["nogil"]
        monkeypatch.setattr(cpu, unused.format(job), None)
    pool, pages = Pool.of(buffers), np.array([0, 1])
    assert pool.digest([(pages, 0)]) == [reference.digest([[b"\1" * 8] * 2] * 2)]
    pool.scrub(pages)
    assert not any(buffer[:2].any() for buffer in buffers)


def test_the_benchmark_prints_a_table(monkeypatch):
    monkeypatch.setattr(bench, "BUFFERS", 2)
    header, _, *rows = bench.render(tokens=256, rounds=1).split("\n\n")[0].splitlines()
    assert {row.count("|") for row in rows} == {header.count("|")}
    assert all(
        any(name in row for row in rows) for name in ("Digest", "Scrub", "Adler-32", "same pages", "fill", "Mark")
    )


@pytest.mark.parametrize(
    ("job", "wrong"),
    [
        ("digest", lambda _path, _pages, counts, _firsts: lambda: [0] * len(counts)),
        ("scrub", lambda *_, **__: None),
        ("mark", lambda *_: None),
    ],
)
def test_the_benchmark_times_no_path_that_is_wrong(monkeypatch, job, wrong):
    monkeypatch.setattr(bench, "BUFFERS", 2)
    monkeypatch.setattr(cpu.CpuPath, job, wrong)
    with pytest.raises(RuntimeError, match=job):
        bench.render(tokens=256, rounds=1)
