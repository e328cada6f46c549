"""Test and time the guard's GPU kernels on this machine, and print a table to send to the guard's maintainers.

This needs only torch, numpy and Triton. It uses the first visible GPU, which should be idle, and half of its free
memory up to 16 GiB. Without a GPU it runs the same kernels on Triton's interpreter, at tiny sizes. The exit code is 1
if a kernel fails or cannot run. A missed aim is not a failure. `python -m sglang_guard.kv.bench --help` gives the
method of the timings.
"""

import argparse
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from sglang_guard import __version__
from sglang_guard.kv import bench, trials

_PAGE_SIZE = 16
_T = TypeVar("_T")


class Plan(NamedTuple):
    """Where the kernels run, on how many seeds each, and at which sizes they are timed."""

    device: str
    cases: int
    rounds: int
    ledger_rounds: int
    buffers: int
    tokens: int
    requests: int
    lengths: tuple[int, int]  # of the requests in the ledger's short and long step

    def workload(self) -> bench.Workload:
        return bench.Workload(self.device, self.buffers, self.tokens, _PAGE_SIZE, self.rounds, triton=True)


ON_GPU = Plan("cuda", 100, 9, 90, bench.BUFFERS, bench.TOKENS["cuda"], 64, (2048, 128_000))
INTERPRETED = Plan("cpu", 12, 1, 1, 2, 48, 2, (64, 2048))


def _time_digest(plan: Plan) -> list[str]:
    work = plan.workload()
    ours, plain = (_figure(work.gigabytes / seconds) for seconds in work.digest().values())
    return [f"{ours} GB/s", f"plain read: {plain} GB/s", "2,400 GB/s on an H100"]


def _time_scrub(plan: Plan) -> list[str]:
    work = plan.workload()
    ours, plain = (_figure(work.gigabytes / seconds) for seconds in work.scrub().values())
    return [f"{ours} GB/s", f"plain fill: {plain} GB/s", "0.8 of the fill's speed"]


def _time_marks(plan: Plan) -> list[str]:
    ours, digest = (_figure(seconds * 1e6) for seconds in plan.workload().marks(bench.HEAD_BYTES))
    return [f"{ours} µs to mark and check", f"digest: {digest} µs", "1/8 of the digest's time"]


def _time_short_step(plan: Plan) -> list[str]:
    timings = bench.time_ledger(plan.device, plan.requests, plan.lengths[0], 1, plan.ledger_rounds, triton=True)
    ours, plain = (_figure(seconds * 1e6) for seconds in timings)
    return [f"{ours} µs a short step", f"plain read: {plain} µs", "20 µs for 64 requests of 2,048 tokens"]


def _time_long_step(plan: Plan) -> list[str]:
    timings = bench.time_ledger(plan.device, plan.requests, plan.lengths[1], 64, plan.ledger_rounds, triton=True)
    gigabytes = bench.LEDGER_TOKEN_BYTES * plan.requests * plan.lengths[1] / 1e9
    ours, plain = (_figure(gigabytes / seconds) for seconds in timings)
    return [f"{ours} GB/s in a long step", f"plain read: {plain} GB/s", "half the memory's bandwidth for 64 of 128,000"]


_TIMERS: dict[str, list[Callable[[Plan], list[str]]]] = {
    "digest": [_time_digest],
    "scrub": [_time_scrub],
    "marks": [_time_marks],
    "ledger": [_time_short_step, _time_long_step],
}


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _process() -> ProcessPoolExecutor:
    """A process of its own, since a kernel's bad access ends a process or spoils all its later work on CUDA.

    The parent never touches CUDA or imports Triton, so it is safe to fork.
    """
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _attempt(job: Callable[..., _T], *arguments: object) -> _T:
    """Run a job in its process. An error goes to the parent as text, since not every kind can be pickled."""
    try:
        return job(*arguments)
    except Exception as error:  # A compiler or a driver can raise anything.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def _survey() -> tuple[Plan, str]:
    """The plan for this machine, and the lines that describe the machine."""
    import triton

    plan, device, driver = INTERPRETED, f"Triton's interpreter on {platform.machine()}", "none"
    if torch.cuda.is_available():
        # The pool has twice the tokens of a call, and may take half the free memory.
        pages = torch.cuda.mem_get_info()[0] // (4 * ON_GPU.buffers * _PAGE_SIZE * bench.TOKEN_BYTES)
        plan, device = (
            ON_GPU._replace(tokens=min(ON_GPU.tokens, max(pages, 4) * _PAGE_SIZE)),
            torch.cuda.get_device_name(),
        )
        file = Path("/sys/module", "amdgpu" if torch.version.hip else "nvidia", "version")
        driver = file.read_text().strip() if file.exists() else "unknown"
    versions = f"driver {driver}, torch {torch.__version__}, Triton {triton.__version__}, sglang_guard {__version__}"
    return plan, f"Device: {device}\nVersions: {versions}"


def _check(kernel: str, plan: Plan, is_timed: bool) -> tuple[list[list[str]], str | None]:
    """The kernel's rows of the table, and its failure if there is one."""
    passed, speeds, stage = 0, [], ""
    with _process() as process:
        try:
            for seed in range(plan.cases):
                stage = f"at seed {seed}"
                process.submit(_attempt, getattr(trials, kernel), seed, plan.device, True).result()
                passed += 1
            stage = "in its benchmark"
            speeds = [process.submit(_attempt, timer, plan).result() for timer in _TIMERS[kernel] if is_timed]
            result, failure = "passed", None
        except RuntimeError as error:  # This includes the death of the process.
            result, failure = f"FAILED {stage}", f"The {kernel} kernel failed {stage}: {error}"
    rows = [[kernel, result, f"{passed} of {plan.cases}", *speed] for speed in speeds or [["not timed", "", ""]]]
    return rows, failure


def main() -> int:
    argparse.ArgumentParser("python -m sglang_guard.kv.check", description=__doc__).parse_args()
    try:
        with _process() as process:
            plan, machine = process.submit(_attempt, _survey).result()
    except RuntimeError as error:
        raise SystemExit(f"The kernels cannot run on this machine: {error}") from error
    os.environ["TRITON_INTERPRET"] = "1" if plan.device == "cpu" else "0"
    print(machine, flush=True)
    if plan.device == "cpu":
        print("torch finds no GPU, so the kernels run on Triton's interpreter. Its speeds say nothing about a GPU.")
    rows: list[list[str]] = []
    failures: list[str] = []
    for kernel in _TIMERS:
        print(f"Checking the {kernel} kernel ...", file=sys.stderr)
        # The marks' benchmark runs the digest and the scrub too, and must not take the blame for them.
        own_rows, failure = _check(kernel, plan, is_timed=not (failures and kernel == "marks"))
        rows += own_rows
        failures += [failure] if failure else []
    print(f"\n{bench.markdown(['Kernel', 'Result', 'Cases passed', 'Speed', 'Yardstick', 'Aim on a GPU'], *rows)}\n")
    print(
        f"A call takes {plan.tokens:,} tokens in {plan.buffers} buffers, in pages of {_PAGE_SIZE}. The ledger's steps "
        f"have {plan.requests} requests of {plan.lengths[0]:,} and of {plan.lengths[1]:,} tokens."
    )
    print("\n".join(failures) or "All kernels passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
