"""The command that checks a GPU, on Triton's interpreter and with only torch, numpy and Triton to import."""

import os
import subprocess
import sys

import pytest
import torch

from sglang_guard import __version__
from sglang_guard.kv import check

# A module that is None in sys.modules looks as if it were not installed.
PROGRAM = """
import sys
from importlib import metadata
from re import match

def canonical(name):
    return match(r"[\\w.-]+", name)[0].lower().replace("_", "-")

kept, wanted = {"sglang-guard"}, ["torch", "numpy", "triton"]
installed = metadata.packages_distributions()
known = {canonical(name) for names in installed.values() for name in names}
while wanted:
    if (name := canonical(wanted.pop())) in known - kept:
        kept.add(name)
        wanted += [each for each in metadata.requires(name) or () if "extra ==" not in each]
blocked = {module for module, names in installed.items() if kept.isdisjoint(map(canonical, names))}
assert {"numba", "pydantic", "pytest", "hypothesis"} <= blocked
sys.modules.update(dict.fromkeys(blocked - sys.modules.keys() | {"sglang"}))

from sglang_guard.kv import check
"""
FEW_CASES = "check.INTERPRETED = check.INTERPRETED._replace(cases=2, buffers=1, requests=1, lengths=(4, 64))"
SCRUB_DOES_NOTHING_THE_SECOND_TIME = """
import itertools
calls, scrub = itertools.count(), check.bench.Pool.scrub
check.bench.Pool.scrub = lambda pool, pages: next(calls) or scrub(pool, pages)
"""
DIGEST_CRASHES = "import os; check.bench.Pool.digest = lambda *_: os._exit(1)"


def run(*changes):
    program = "\n".join([PROGRAM, *changes, "sys.exit(check.main())"])
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


def table(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"][2:]


@pytest.mark.full
def test_every_kernel_passes():
    done = run()
    assert done.returncode == 0, done.stdout + done.stderr
    rows, kernels = table(done.stdout), ["digest", "scrub", "marks", "ledger", "ledger"]
    assert [row[:3] for row in rows] == [[kernel, "passed", "12 of 12"] for kernel in kernels]
    assert all(row[3][0].isdigit() and row[4] and row[5] for row in rows)


@pytest.mark.full
def test_a_broken_kernel_is_named_with_its_seed_and_the_others_pass():
    done = run(FEW_CASES, SCRUB_DOES_NOTHING_THE_SECOND_TIME)
    results = [row[1] for row in table(done.stdout)]
    assert results == ["passed", "FAILED at seed 1", "passed", "passed", "passed"], done.stdout + done.stderr
    assert done.returncode == 1
    assert "The scrub kernel failed at seed 1: SelfTestFailed" in done.stdout
    for words in ("Device: Triton's interpreter", f"sglang_guard {__version__}", "speeds say nothing about a GPU"):
        assert words in done.stdout


@pytest.mark.full
def test_a_kernel_that_crashes_its_process_does_not_stop_the_others():
    done = run(FEW_CASES, DIGEST_CRASHES)
    assert [row[1] for row in table(done.stdout)] == ["FAILED at seed 0", *["passed"] * 4], done.stdout + done.stderr
    assert done.returncode == 1


@pytest.mark.parametrize(("free_gib", "tokens"), [(78, 65536), (8, 16384), (0, 64)])
def test_on_a_gpu_the_pool_takes_at_most_half_the_free_memory(monkeypatch, free_gib, tokens):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100")
    plan, machine = check._survey()
    assert (plan.device, plan.tokens) == ("cuda", tokens)
    assert machine.startswith("Device: NVIDIA H100\nVersions: driver ")
