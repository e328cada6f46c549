"""Time the digest, the scrub, the marks and the ledger beside plain reads and fills. docs/digest.md has the method."""

from __future__ import annotations

import argparse
import statistics
import time
import zlib
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from sglang_guard.kv import reference
from sglang_guard.kv.layout import Pages
from sglang_guard.kv.ledger import Ledger, Owner, Sizes
from sglang_guard.kv.ledger_reference import Step
from sglang_guard.kv.marks import DEFAULT_STEP
from sglang_guard.kv.pool import Kernel, Marked, Pool, Unsupported
from sglang_guard.kv.self_test import self_test

BUFFERS, TOKEN_BYTES = 64, 2048  # Llama 8B: K and V of 32 layers, 8 heads of 128 in bf16.
HEAD_BYTES = 256
PAGE_SIZES = (1, 16, 64)
LEDGER_STEPS = ((8, 256, 1), (64, 2048, 1), (64, 2048, 64), (64, 128_000, 64))  # requests, tokens, page size
TOKENS = {"cpu": 2048, "cuda": 65536}

Work = Mapping[str, Callable[[], object]]


def render(device: str = "cpu", tokens: int | None = None, rounds: int = 9) -> str:
    """Check the fast path against the reference, measure it, and return the figures as Markdown."""
    where = torch.device(device)
    small = _small_calls(where)
    tokens = tokens or TOKENS[where.type]
    memory = torch.empty((BUFFERS, 2 * tokens, TOKEN_BYTES), dtype=torch.uint8, device=where)
    columns = [_speeds(memory, page_size, rounds) for page_size in PAGE_SIZES]
    name = torch.cuda.get_device_name(where) if where.type == "cuda" else "One CPU core"
    lines = [
        [f"{name}, {tokens:,} tokens, GB/s", *(f"Page size {page_size}" for page_size in PAGE_SIZES)],
        ["---"] * (1 + len(columns)),
        *([row, *(column[row] for column in columns)] for row in columns[0]),
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return (
        f"{table}\n\nA call for 64 pages of 128 bytes in 4 buffers takes {small['digest']:.1f} µs to digest and "
        f"{small['scrub']:.1f} µs to scrub. Marking and then checking them takes {small['marks']:.1f} µs."
        f"\n\n{_ledger_table(where, rounds)}"
    )


def _ledger_table(device: torch.device, rounds: int) -> str:
    lines = [
        "| The ledger's step, µs | Step | Plain read of its 12 bytes a token | GB/s |",
        "| --- | --- | --- | --- |",
    ]
    for requests, tokens, page_size in LEDGER_STEPS:
        seconds = _time_ledger(device, requests, tokens, page_size, rounds)
        cells = f"{seconds['step'] * 1e6:,.1f} | {seconds['read'] * 1e6:,.1f}"
        speed = 12 * requests * tokens / seconds["step"] / 1e9
        lines.append(f"| {requests} requests of {tokens:,} tokens, pages of {page_size} | {cells} | {speed:,.1f} |")
    return "\n".join(lines)


def _time_ledger(device: torch.device, requests: int, tokens: int, page_size: int, rounds: int) -> dict[str, float]:
    """A step of one token for each request, whose pages lie anywhere in the pool. Each round takes the same one."""
    pages = 1 + torch.randperm(requests * tokens // page_size, generator=torch.Generator().manual_seed(0))
    table = (pages[:, None] * page_size + torch.arange(page_size)).view(requests, tokens).int().to(device)
    ledger = Ledger(table, Sizes(requests * tokens + page_size))
    tags = np.arange(tokens - 1)
    ledger.open(range(requests), [ledger.imply(tags, Owner(1))] * requests)
    ledger.tags[table[:, :-1].long()] = ledger.upload(tags)
    rows, lengths = ledger.upload(range(requests)), ledger.upload([tokens - 1] * requests)
    step = Step(rows, lengths, *ledger.even(requests, 1), rows, table[:, -1].long(), tags=False)
    if any(ledger.step(step).tolist()):
        raise RuntimeError("the ledger failed a row that holds its own tokens")
    words = torch.zeros(12 * requests * tokens // 8, dtype=torch.int64, device=device)
    read = words.sum if words.is_cuda else words.numpy().sum  # torch would take several threads
    return _time({"step": lambda: ledger.step(step), "read": read}, 10 * rounds, device)


def _speeds(memory: torch.Tensor, page_size: int, rounds: int) -> dict[str, str]:
    """One column: a random half of the pool's pages, in random order."""
    paged = memory.view(BUFFERS, -1, page_size * TOKEN_BYTES)
    pages = np.random.default_rng(page_size).permutation(paged.shape[1])[: paged.shape[1] // 2]
    words = memory.view(-1).view(torch.int64)
    words.random_(-(2**63), None)
    pool = Pool.of(list(paged))
    _verify(pool, paged, pages)

    half = words[: len(words) // 2]
    reads: Work = {"Plain read, contiguous": half.sum} if memory.is_cuda else _host_reads(paged, pages)
    # torch would fill host memory with several threads.
    fills: Work = {"Plain fill, contiguous": half.zero_ if memory.is_cuda else lambda: half.numpy().view("u1").fill(0)}
    column = {}
    for name, ours, others in (
        ("Digest", lambda: pool.digest([(pages, 0)]), reads),
        ("Scrub", lambda: pool.scrub(pages), fills),
    ):
        seconds = _time({name: ours, **others}, rounds, memory.device)
        column[name] = f"{half.nbytes / seconds[name] / 1e9:,.1f}"
        for other in others:
            ratio = seconds[other] / seconds[name]
            column[other] = f"{half.nbytes / seconds[other] / 1e9:,.1f} ({name.lower()}: {ratio:.2f} of it)"
    for name, step in (("Mark and check, each head", HEAD_BYTES), ("Mark and check, every 64 bytes", DEFAULT_STEP)):
        marking, digest = _time_marks(Pool.of(list(memory), page_size, step=step), pages, rounds, memory.device)
        column[name] = f"{half.nbytes / marking / 1e9:,.1f} ({marking / digest:.3f} of the digest's time)"
    return column


def _time_marks(pool: Pool, pages: Pages, rounds: int, device: torch.device) -> tuple[float, float]:
    """Seconds to mark and check the pages, and seconds to digest them."""
    self_test(pool, [Kernel.MARKS])
    marked: list[Marked] = []

    def mark() -> None:
        marked[:] = pool.mark([(pages, None)])

    def check() -> None:
        if pool.marks_left(marked) != [False]:
            raise RuntimeError("the check found marks in pages that were overwritten")

    # The scrub stands for the copy. It and the digest each push the marks' lines out of the cache.
    work: Work = {
        "mark": mark,
        "copy": lambda: pool.scrub(pages),
        "check": check,
        "digest": lambda: pool.digest([(pages, 0)]),
    }
    seconds = _time(work, rounds, device)
    return seconds["mark"] + seconds["check"], seconds["digest"]


def _verify(pool: Pool, paged: torch.Tensor, pages: Pages) -> None:
    """The reference is slow, so it takes two pages. The whole span must then equal the sum of its pieces."""
    sample, bystander = pages[:2], paged[:, pages[2]].clone()
    contents = [[page.tobytes() for page in buffer] for buffer in paged[:, sample.tolist()].cpu().numpy()]
    pieces = pool.digest([(pages[start : start + 2], start) for start in range(0, len(pages), 2)])
    if pieces[0] != reference.digest(contents) or pool.digest([(pages, 0)]) != [sum(pieces) & reference.MASK]:
        raise RuntimeError("the digest differs from the reference")
    pool.scrub(sample)
    if paged[:, sample.tolist()].any() or not torch.equal(paged[:, pages[2]], bystander):
        raise RuntimeError("the scrub did not zero exactly its pages")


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
        "Plain read, contiguous": lambda: kernel(halves, first),
        "zlib's Adler-32, contiguous": lambda: zlib.adler32(halves[0, 0]),
    }


def _small_calls(device: torch.device) -> dict[str, float]:
    """Microseconds a call, where the bytes hardly count."""
    pool = Pool.of([torch.ones((128, 128), dtype=torch.uint8, device=device) for _ in range(4)])
    pages = np.arange(0, 128, 2, dtype=np.int32)
    work: Work = {
        "digest": lambda: pool.digest([(pages, 0)]),
        "scrub": lambda: pool.scrub(pages),
        "marks": lambda: pool.marks_left(pool.mark([(pages, None)])),
    }
    return {name: seconds * 1e6 for name, seconds in _time(work, 1000, device).items()}


def _time(work: Work, rounds: int, device: torch.device) -> dict[str, float]:
    """Median seconds of each job. The jobs take turns, so that a change in the machine's speed affects all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + rounds):
        for name, job in work.items():
            start = time.perf_counter()
            job()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sglang_guard.kv.bench", description=__doc__)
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
