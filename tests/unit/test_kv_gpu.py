"""The Triton kernels, without a GPU."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang_guard.kv import kernels, ledger_kernels, mark_kernels
from sglang_guard.kv.gpu import WARPS, GpuPath, mark_tiling, tiling
from sglang_guard.kv.layout import Buffer, Kernel, MarkedSpans, Unsupported
from sglang_guard.kv.ledger import Ledger, Sizes
from sglang_guard.kv.ledger_reference import Step
from sglang_guard.kv.pool import Pool
from sglang_guard.kv.self_test import _scratch_like

CPU = torch.device("cpu")
ALL = (kernels.digest, kernels.scrub, mark_kernels.mark, mark_kernels.check, ledger_kernels.step)


@pytest.mark.parametrize("seeds", ["12", pytest.param("100", marks=pytest.mark.full)])
def test_the_kernels_equal_the_reference_in_the_interpreter(seeds):
    """Triton chooses the interpreter when it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", str(Path(__file__).with_name("test_kv_paths.py")), "-k", "not bypass"]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "KV_SEEDS": seeds}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture
def built(request, monkeypatch, tmp_path):
    """Each launch goes through Triton as for a GPU, and stops short of running. Lists what a kernel compiled to."""
    target = GPUTarget(*getattr(request, "param", ("cuda", 90, 32)))  # an H100
    gpu = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", lambda kernel, grid: partial(kernel.warmup, grid=grid))
    for kernel in ALL:
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    return lambda kernel: list(kernel.device_caches[0][0].values())


def launch(path, wanted):
    """Call each of these kernels once, which compiles it."""
    page, span = np.zeros(1, np.int64), MarkedSpans([1], [1], [7])
    if Kernel.DIGEST in wanted:
        path.digest(page, [1], [0])
    if Kernel.SCRUB in wanted:
        path.scrub(page)
    if Kernel.MARKS in wanted:
        path.mark(page, span)
        path.marks_left(page, span)


def instructions(binary):
    return re.findall(r"^\S+\t(?:@!?U?P\d )?([A-Z][\w.]*)", binary.asm["sass"], re.MULTILINE)


@pytest.mark.parametrize(
    "built",
    [("cuda", 90, 32), ("cuda", 100, 32), ("hip", "gfx942", 64), ("hip", "gfx950", 64)],
    ids=["H100", "B200", "MI300", "MI350"],
    indirect=True,
)
def test_every_kernel_compiles_for_nvidia_and_amd(built):
    """For GLM's pool: FP8 latents and an index, in pages of 64 tokens."""
    launch(GpuPath(CPU, [Buffer(2**40, 41984, 64, 656), Buffer(2**41, 8448, 1, 8448)], 64), list(Kernel))
    ledger = Ledger(torch.zeros(64, 2**17, dtype=torch.int32), Sizes(2**20), triton=True)
    for entries, flags in ((1, (True, True)), (16, (True, False)), (17, (False, True))):  # all get the one binary
        ledger.step(Step(*[torch.ones(entries + 1, dtype=torch.int32)[1:]] * 6, *flags))
    assert [[binary.kernel[:4] for binary in built(kernel)] for kernel in ALL] == [[b"\x7fELF"]] * len(ALL)


def test_a_llama_pool_compiles_to_wide_loads_and_little_arithmetic(built):
    buffers = [Buffer(2**40 + (number << 30), 2048) for number in range(64)]
    launch(GpuPath(CPU, buffers), [Kernel.DIGEST, Kernel.SCRUB])
    (digest,), (scrub,) = (map(instructions, built(kernel)) for kernel in (kernels.digest, kernels.scrub))
    thread_bytes = tiling(buffers)["ROWS"] * 2048 // (32 * WARPS)
    assert digest.count("LDG.E.128") == 3 * thread_bytes // 16  # The data, and two keys for each word.
    assert not [name for name in digest if name.startswith("STL")], "registers spill"
    assert len(digest) < 3 * thread_bytes  # An H100 can issue about 10 for each byte that it can read.
    assert [name for name in scrub if name.startswith("ST")] == ["STG.E.128"] * (thread_bytes // 16)


@pytest.mark.parametrize("grain", [8, 4, 2, 1])
def test_no_access_is_wider_than_the_pool_is_aligned(built, grain):
    """The interpreter forgives a misaligned access. A GPU does not."""
    launch(GpuPath(CPU, [Buffer(2**40, 64), Buffer(2**41 + grain, 64)]), [Kernel.DIGEST, Kernel.SCRUB])
    (digest,), (scrub,) = built(kernels.digest), built(kernels.scrub)
    masked = re.findall(r"@%p\d+ (?:ld|st)\.global(\S+)", digest.asm["ptx"] + scrub.asm["ptx"])
    assert set(masked) == {f".b{8 * grain}"}


def test_nothing_compiles_after_the_first_call(built):
    """Triton would specialise on a 1, on a multiple of 16 and on a pointer's alignment."""
    path = GpuPath(CPU, [Buffer(2**40, 128)] * 4)
    launch(path, list(Kernel))
    warm = list(map(built, ALL))
    for spans in (1, 2, 3, 16):
        pages = np.arange(spans * spans)
        path.digest(pages, [spans] * spans, [2**40] * spans)
        path.scrub(pages)
        marked = MarkedSpans([spans] * spans, [1] * spans, [2**60] * spans)
        path.mark(pages, marked)
        path.marks_left(pages, marked)
    assert list(map(built, ALL)) == warm
    assert list(map(len, warm)) == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("odd", "grain"),
    [
        (Buffer(2**41, 32768, 16), 8),
        (Buffer(2**41 + 4, 64), 4),
        (Buffer(2**41, 160, 16), 2),
        (Buffer(2**41, 64, 1, 9), 1),
    ],
    ids=["Llama", "address", "row", "step"],
)
def test_no_mark_is_accessed_more_widely_than_it_is_aligned(built, odd, grain):
    launch(GpuPath(CPU, [Buffer(2**40, 32768, 16), odd], 16), [Kernel.MARKS])
    (mark,), (check,) = built(mark_kernels.mark), built(mark_kernels.check)
    masked = (
        re.findall(r"@%p\d+ st\.global(\S+)", mark.asm["ptx"]),
        re.findall(r"@%p\d+ ld\.global(\S+)", check.asm["ptx"]),
    )
    assert list(map(set, masked)) == [{f".b{8 * grain}"}] * 2
    assert not [name for name in instructions(mark) + instructions(check) if name.startswith(("STL", "ATOM", "RED"))]


def test_a_batch_takes_one_launch_and_reads_nothing_back_until_it_is_asked_to(monkeypatch):
    path, steps = GpuPath(CPU, [Buffer(2**40, 128)] * 4), []
    monkeypatch.setattr(triton.JITFunction, "__getitem__", lambda *_: lambda *_, **__: steps.append("launch"))
    for name in ("item", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, lambda _: steps.append("read") or [])
    pages, spans = np.arange(6), MarkedSpans([1, 2, 3], [1] * 3, [7] * 3)
    for call in (partial(path.mark, pages, spans), partial(path.scrub, pages)):
        steps.clear()
        call()
        assert steps == ["launch"]
    for call in (partial(path.marks_left, pages, spans), partial(path.digest, pages, spans.counts, [0] * 3)):
        steps.clear()
        result = call()
        assert steps == ["launch"]
        result()
        assert steps == ["launch", "read"]


@pytest.mark.parametrize(
    "buffers",
    [
        [Buffer(2**40 + (layer << 30), 64 * 1152, 64) for layer in range(61)],
        [Buffer(2**40 + (layer << 30), 64 * 1152, 64) for layer in range(60)] + [Buffer(2**41 + 2, 64 * 4100, 64, 10)],
    ],
    ids=["MLA", "one odd buffer last"],
)
def test_the_self_tests_scratch_pool_has_the_real_ones_tiling(buffers):
    addresses, sizes, rows, steps = zip(*buffers, strict=True)
    scratch = _scratch_like(Pool("cpu", addresses, sizes, sizes, page_size=64, rows=rows, step=steps))
    assert tiling(scratch.pool.buffers) == tiling(buffers)
    assert mark_tiling(scratch.pool.buffers, scratch.pool.page_size) == mark_tiling(buffers, 64)
    assert scratch.memory.nbytes < 6 << 20


def test_a_page_beyond_the_grid_is_refused():
    with pytest.raises(Unsupported, match="too large"):
        GpuPath(CPU, [Buffer(2**40, 2**31)])
