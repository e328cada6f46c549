"""The command that checks a GPU, on Triton's interpreter and with only torch, numpy and Triton to import."""

import os
import subprocess
import sys

import pytest

from sglang_guard import __version__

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
# The digest crashes its process, and the scrub misses a page from its second case on. Nothing is timed.
BREAKAGE = """
import itertools, os
from sglang_guard.kv.pool import Pool
check._TIMERS.update(marks=[], ledger=[])
calls, scrub = itertools.count(), Pool.scrub
Pool.digest = lambda *_: os._exit(1)
Pool.scrub = lambda pool, pages: scrub(pool, pages[pages != pages[0]] if next(calls) else pages)
"""


def run(*changes):
    program = "\n".join([PROGRAM, *changes, "sys.exit(check.main())"])
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


def table(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"][2:]


@pytest.mark.parametrize(
    ("change", "cases"), [(FEW_CASES, 2), pytest.param("", 12, marks=pytest.mark.full)], ids=["few cases", "all cases"]
)
def test_every_kernel_passes_and_the_output_says_that_there_is_no_gpu(change, cases):
    done = run(change)
    assert done.returncode == 0, done.stdout + done.stderr
    rows, kernels = table(done.stdout), ["digest", "scrub", "marks", "ledger", "ledger"]
    assert [row[:3] for row in rows] == [[kernel, "passed", f"{cases} of {cases}"] for kernel in kernels]
    assert all(row[3][0].isdigit() and row[4] and row[5] for row in rows)
    for words in ("Device: Triton's interpreter", f"sglang_guard {__version__}", "speeds say nothing about a GPU"):
        assert words in done.stdout


def test_a_broken_kernel_is_named_with_its_seed_and_the_others_are_still_checked():
    done = run(FEW_CASES, BREAKAGE)
    assert done.returncode == 1
    results = [row[1] for row in table(done.stdout)]
    assert results == ["FAILED at seed 0", "FAILED at seed 1", "passed", "passed"], done.stdout + done.stderr
    assert "The scrub kernel failed at seed 1: SelfTestFailed" in done.stdout
    assert "All kernels passed" not in done.stdout
