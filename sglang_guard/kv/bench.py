"""Time the digest, the scrub, the marks and the ledger beside plain reads and fills of as many bytes.

On CUDA this needs torch, numpy and Triton. On a CPU it needs numba in place of Triton, and uses one core.

The pool has the shape of Llama 8B, and holds random bits. A call takes a random half of its pages in random order.
Nothing is timed before its result has been checked. A figure is the median of 9 whole calls by the wall clock, with
their upload and read-back, and each call takes turns with its yardsticks. The ledger gets 90 calls, and the cost of a
small call is the median of 1,000. The marks' speed counts all the bytes of the marked pages.

The digest aims at 2.4 TB/s on an H100, and on a CPU at 0.8 of a plain read of the same pages. The scrub aims at 0.8 of
a plain fill. A step of the ledger on a GPU aims at 20 µs for 64 requests of 2,048 tokens, and at half the memory's
bandwidth for 64 of 128,000. Marking and checking aim at an eighth of the digest's time, from pages of 16 tokens on.
Memory moves a whole cache line for each mark, so at 16 tokens that aim needs a step of one head. On a CPU, pages of a
few KiB in each buffer miss it too, because translating a page's address then costs more than its marks.
"""

from __future__ import annotations

import argparse
import statistics
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from sglang_guard.kv import ledger_reference, reference
from sglang_guard.kv.layout import Pages
from sglang_guard.kv.ledger import Ledger, Sizes
from sglang_guard.kv.marks import DEFAULT_STEP
from sglang_guard.kv.pool import Kernel, Marked, Pool, Unsupported
from sglang_guard.kv.self_test import self_test

BUFFERS, TOKEN_BYTES = 64, 2048  # Llama 8B: K and V of 32 layers, 8 heads of 128 in bf16.
HEAD_BYTES = 256
PAGE_SIZES = (1, 16, 64)
LEDGER_STEPS = ((8, 256, 1), (64, 2048, 1), (64, 2048, 64), (64, 128_000, 64))  # requests, tokens, page size
LEDGER_TOKEN_BYTES = 12  # A step reads each token's slot number and tag.
PLAIN_READ, PLAIN_FILL = "Plain read, contiguous", "Plain fill, contiguous"
TOKENS = {"cpu": 2048, "cuda": 65536}

Work = Mapping[str, Callable[[], object]]


class Workload:
    """A pool and the pages of a call. Each method checks a kernel, then gives the seconds of it and its yardsticks."""

    def __init__(
        self, device: str, buffers: int, tokens: int, page_size: int, rounds: int, triton: bool = False
    ) -> None:
        self._memory = torch.empty((buffers, 2 * tokens, TOKEN_BYTES), dtype=torch.uint8, device=device)
        words = self._memory.view(-1).view(torch.int64).random_(-(2**63), None)
        self._half, self._paged = words[: len(words) // 2], self._memory.view(buffers, -1, page_size * TOKEN_BYTES)
        self._pages = np.random.default_rng(page_size).permutation(2 * tokens // page_size)[: tokens // page_size]
        self._pool = Pool.of(list(self._memory), page_size, triton=triton)
        self._time = partial(_time, rounds=rounds, device=device)
        self.gigabytes = self._half.nbytes / 1e9

    def digest(self) -> dict[str, float]:
        """The reference is slow, so it takes two pages. The whole span must then equal the sum of its pieces."""
        pool, pages = self._pool, self._pages
        contents = [[page.tobytes() for page in buffer] for buffer in self._paged[:, pages[:2].tolist()].cpu().numpy()]
        pieces = pool.digest([(pages[start : start + 2], start) for start in range(0, len(pages), 2)])
        if pieces[0] != reference.digest(contents) or pool.digest([(pages, 0)]) != [sum(pieces) & reference.MASK]:
            raise RuntimeError("the digest differs from the reference")
        reads = {PLAIN_READ: self._half.sum} if pool.triton or self._half.is_cuda else _host_reads(self._paged, pages)
        return self._time({"Digest": lambda: pool.digest([(pages, 0)]), **reads})

    def scrub(self) -> dict[str, float]:
        pages, half, bystander = self._pages, self._half, self._paged[:, self._pages[2]].clone()
        self._pool.scrub(pages[:2])
        if self._paged[:, pages[:2].tolist()].any() or not torch.equal(self._paged[:, pages[2]], bystander):
            raise RuntimeError("the scrub did not zero exactly its pages")
        fill = half.zero_ if half.is_cuda else lambda: half.numpy().view("u1").fill(0)  # torch would use many threads
        return self._time({"Scrub": lambda: self._pool.scrub(pages), PLAIN_FILL: fill})

    def marks(self, step: int) -> tuple[float, float]:
        """Seconds to mark and check the pages, and seconds to digest them."""
        pool, pages = (
            Pool.of(list(self._memory), self._pool.page_size, step=step, triton=self._pool.triton),
            self._pages,
        )
        self_test(pool, [Kernel.MARKS])
        marked: list[Marked] = []

        def check() -> None:
            if pool.marks_left([marked.pop()]) != [False]:
                raise RuntimeError("the check found marks in pages that were overwritten")

        # The scrub stands for the copy. It and the digest each push the marks' lines out of the cache.
        work: Work = {
            "mark": lambda: marked.extend(pool.mark([(pages, None)])),
            "copy": lambda: pool.scrub(pages),
            "check": check,
            "digest": lambda: pool.digest([(pages, 0)]),
        }
        seconds = self._time(work)
        return seconds["mark"] + seconds["check"], seconds["digest"]


def time_ledger(
    device: str, requests: int, tokens: int, page_size: int, rounds: int, triton: bool = False
) -> tuple[float, float]:
    """Seconds for a step that adds the last token to each request, and for a plain read of as many bytes."""
    pages = 1 + torch.randperm(requests * tokens // page_size, generator=torch.Generator().manual_seed(0))
    table = (pages[:, None] * page_size + torch.arange(page_size)).view(requests, tokens).int().to(device)
    ledger = Ledger(table, Sizes(requests * tokens + page_size), triton=triton, key=1)
    tags, account = ledger_reference.imply(range(tokens - 1), 1, 0, 0, key=1)
    ledger.open(range(requests), [account] * requests)
    ledger.tags[table[:, :-1].long()] = ledger.upload(tags)
    rows, lengths = ledger.upload(range(requests)), ledger.upload([tokens - 1] * requests)
    # A step that writes no tags can be repeated.
    step = ledger_reference.Step(rows, lengths, *ledger.even(requests, 1), rows, table[:, -1].long(), tags=False)
    if any(ledger.step(step).tolist()):
        raise RuntimeError("the ledger failed a row that holds its own tokens")
    words = torch.zeros(LEDGER_TOKEN_BYTES * requests * tokens // 8, dtype=torch.int64, device=device)
    read = words.sum if words.is_cuda else words.numpy().sum  # torch would use many threads
    seconds = _time({"step": lambda: ledger.step(step), "read": read}, rounds, device)
    return seconds["step"], seconds["read"]


def render(device: str = "cpu", tokens: int | None = None, rounds: int = 9) -> str:
    """Check the kernels, measure them, and return the figures as Markdown."""
    small, tokens = _small_calls(device), tokens or TOKENS[device]
    columns = [_speeds(Workload(device, BUFFERS, tokens, page_size, rounds)) for page_size in PAGE_SIZES]
    name = torch.cuda.get_device_name() if device == "cuda" else "One CPU core"
    speeds = [[f"{name}, {tokens:,} tokens, GB/s", *(f"Page size {page_size}" for page_size in PAGE_SIZES)]]
    speeds += [[row, *(column[row] for column in columns)] for row in columns[0]]
    steps = [["The ledger's step, µs", "Step", f"Plain read of its {LEDGER_TOKEN_BYTES} bytes a token", "GB/s"]]
    for requests, length, page_size in LEDGER_STEPS:
        step, read = time_ledger(device, requests, length, page_size, 10 * rounds)
        figures = (
            f"{each:,.1f}" for each in (step * 1e6, read * 1e6, LEDGER_TOKEN_BYTES * requests * length / step / 1e9)
        )
        steps.append([f"{requests} requests of {length:,} tokens, pages of {page_size}", *figures])
    return (
        f"{markdown(*speeds)}\n\nA call for 64 pages of 128 bytes in 4 buffers takes {small['digest']:.1f} µs to "
        f"digest and {small['scrub']:.1f} µs to scrub. Marking and then checking them takes {small['marks']:.1f} µs."
        f"\n\n{markdown(*steps)}"
    )


def markdown(header: Sequence[str], *rows: Sequence[str]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def _speeds(work: Workload) -> dict[str, str]:
    """One column of the table."""
    column = {}
    for timings in (work.digest(), work.scrub()):
        (name, ours), *yardsticks = timings.items()
        column[name] = f"{work.gigabytes / ours:,.1f}"
        for other, seconds in yardsticks:
            column[other] = f"{work.gigabytes / seconds:,.1f} ({name.lower()}: {seconds / ours:.2f} of it)"
    for name, step in (("Mark and check, each head", HEAD_BYTES), ("Mark and check, every 64 bytes", DEFAULT_STEP)):
        marking, digest = work.marks(step)
        column[name] = f"{work.gigabytes / marking:,.1f} ({marking / digest:.3f} of the digest's time)"
    return column


def _host_reads(paged: torch.Tensor, pages: Pages) -> Work:
    import numba

    def read(words: NDArray[np.int64], pages: Pages) -> int:
        bits = 0
        for buffer in range(len(words)):
            for page in pages:
                for index in range(words.shape[2]):
                    bits ^= words[buffer, page, index]
        return bits

    kernel, words = numba.njit(read), paged.view(torch.int64).numpy()
    halves, first = words.reshape(1, 2, -1), np.zeros(1, dtype=np.int64)
    return {
        "Plain read, same pages": lambda: kernel(words, pages),
        PLAIN_READ: lambda: kernel(halves, first),
        "zlib's Adler-32, contiguous": lambda: zlib.adler32(halves[0, 0]),
    }


def _small_calls(device: str) -> dict[str, float]:
    """Microseconds a call, on a pool so small that it stays in the cache."""
    pool = Pool.of([torch.ones((128, 128), dtype=torch.uint8, device=device) for _ in range(4)])
    pages = np.arange(0, 128, 2, dtype=np.int32)
    work: Work = {
        "digest": lambda: pool.digest([(pages, 0)]),
        "scrub": lambda: pool.scrub(pages),
        "marks": lambda: pool.marks_left(pool.mark([(pages, None)])),
    }
    return {name: seconds * 1e6 for name, seconds in _time(work, 1000, device).items()}


def _time(work: Work, rounds: int, device: str) -> dict[str, float]:
    """Median seconds of each job. The jobs take turns, so that a change in the machine's speed affects all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + rounds):
        for name, job in work.items():
            start = time.perf_counter()
            job()
            if device == "cuda":
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m sglang_guard.kv.bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=TOKENS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--tokens", type=int, help=f"tokens a call; the pool takes 256 KiB for each (default: {TOKENS})"
    )
    options = parser.parse_args()
    if options.tokens is not None and (options.tokens < 256 or options.tokens % max(PAGE_SIZES)):
        parser.error(f"--tokens must be a multiple of {max(PAGE_SIZES)}, and at least 256")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    try:
        print(render(options.device, options.tokens))
    except (Unsupported, RuntimeError) as error:  # torch reports a lack of memory as a RuntimeError.
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
