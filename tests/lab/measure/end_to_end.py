"""Stock against guarded, taking turns in one cluster. On the two-layer model the guard's share is largest.

Two starts of the same stock cluster differ by about 5% for as long as they run, which would hide a cost of 1%. So the
guard is switched in and out of the same processes, and its memory and idle threads weigh on stock too. In each round,
each arm takes one turn, in random order. Every request is streamed and has a new prompt.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import os
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

import aiohttp
import requests
from scipy.stats import mstats
from tqdm import tqdm

from tests.lab.cluster.client import Pair, greedy, prompt
from tests.lab.cluster.processes import Cluster, Worker
from tests.lab.measure import figures, switch
from tests.lab.measure.switch import Mode

PROMPT_TOKENS, AT_ONCE = 64, 16
_FIRST_TOKEN_ROUNDS = 2  # for each round of throughput
_TRIMMED = 0.2  # at each end: other users of the machine slow single turns by a quarter
_PLAIN = {"GUARD_LAB_FAULTS": "", "GUARD_LAB_STOCK_GC": "1"}
ARMS = {
    "Stock": Mode.STOCK,
    "Stock again": Mode.STOCK,
    "Guarded": Mode.GUARDED,
    "Without the write check": Mode.NO_WRITE_CHECK,
    "Without the ledger": Mode.NO_LEDGER,
    "With scrub": Mode.SCRUB,
    "With digest": Mode.DIGEST,
}
COMPARISONS = [("Stock again", "Stock"), ("Guarded", "Stock"), *((name, "Guarded") for name in list(ARMS)[3:])]
Turns = dict[str, list[float]]
_seeds = itertools.count()


class Load(NamedTuple):
    requests: int
    new_tokens: int


class Loads(NamedTuple):
    """What one turn sends. The machine's speed drifts, so the turns of a slower model send less."""

    short: Load
    long: Load  # the ledger's cost is paid at each step
    one_by_one: int


LOADS = {"llama": Loads(Load(32, 4), Load(4, 64), 5), "smollm": Loads(Load(3, 4), Load(1, 16), 1)}


class Bench(NamedTuple):
    pair: Pair
    url: str
    set_mode: Callable[[Mode], None]


def _processes(worker: Worker) -> list[tuple[str, int]]:
    listed = requests.get(f"{worker.url}/guard/status", timeout=30).json()["processes"]
    return [(process["kind"], process["pid"]) for process in listed]


def _place(worker: Worker, core: int) -> None:
    """Give a worker one core, on which its scheduler, which spins while it waits, gives way to all else."""
    for process in worker.family():
        for thread in process.threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})
    for kind, pid in _processes(worker):
        if kind == "scheduler":
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


@contextlib.contextmanager
def serve(release: str, router: str = "sglang-router", model: str = "llama") -> Iterator[Bench]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(
            release, model=model, own_sessions=False, fork=False, env={**_PLAIN, switch.VARIABLE: folder}
        ) as cluster,
    ):
        workers = [cluster.worker(role, f"--max-total-tokens 4096 {switch.FLAGS}") for role in ("prefill", "decode")]
        url = cluster.router(router, *workers, flags="--disable-health-check").url
        asyncio.run(throughput(url, LOADS[model].short))  # some threads start with the first request
        for worker, core in zip(workers, itertools.cycle(sorted(os.sched_getaffinity(0)))):
            _place(worker, core)
        pids = [pid for worker in workers for _, pid in _processes(worker)]
        yield Bench(Pair(*workers), url, functools.partial(switch.set_mode, folder, pids))


def _session() -> aiohttp.ClientSession:
    # On a connection that is used again, sglang-router's first chunk waits 40 ms for an ACK, which would hide any cost.
    connector = aiohttp.TCPConnector(limit=AT_ONCE, force_close=True)
    return aiohttp.ClientSession(connector=connector, raise_for_status=True, timeout=aiohttp.ClientTimeout(120))


async def _ask(session: aiohttp.ClientSession, url: str, new_tokens: int) -> float:
    # No prompt may begin like a cached one. A turn without the ledger leaves entries that have no tags.
    body = greedy(prompt(PROMPT_TOKENS, seed := next(_seeds), first=100 + seed % 39_000), new_tokens, stream=True)
    began = time.perf_counter()
    async with session.post(f"{url}/generate", json=body) as response:
        if b"output_ids" not in (line := await response.content.readline()):
            raise RuntimeError(f"not a token: {line!r}")
        waited = time.perf_counter() - began
        await response.read()
        return waited


async def first_token(url: str, count: int) -> float:
    """The median wait, in seconds. The first request after a switch is left out."""
    async with _session() as session:
        return statistics.median([await _ask(session, url, 1) for _ in range(1 + count)][1:])


async def throughput(url: str, load: Load) -> float:
    """Requests a second."""
    async with _session() as session:
        began = time.perf_counter()
        await asyncio.gather(*(_ask(session, url, load.new_tokens) for _ in range(load.requests)))
        return load.requests / (time.perf_counter() - began)


def take_turns(bench: Bench, turn: Callable[[], Awaitable[float]], rounds: int, arms: int) -> Turns:
    shuffle = random.Random(0)
    turns: Turns = {name: [] for name in list(ARMS)[:arms]}

    async def all_rounds() -> None:
        for _ in tqdm(range(rounds), disable=None):
            for name in shuffle.sample(list(turns), arms):
                bench.set_mode(ARMS[name])
                turns[name].append(await turn())

    asyncio.run(all_rounds())
    return turns


def ratio(base: Sequence[float], other: Sequence[float]) -> str:
    """The trimmed geometric mean of other / base over paired turns, with its 95% confidence interval."""
    logs = [math.log(ours / theirs) for theirs, ours in zip(base, other, strict=True)]
    low, high = mstats.trimmed_mean_ci(logs, limits=(_TRIMMED, _TRIMMED))
    return f"{math.exp((low + high) / 2):.3f} ({math.exp(low):.3f} to {math.exp(high):.3f})"


def report(release: str, router: str, rounds: int, model: str) -> str:
    arms = len(ARMS) if model == "llama" else 3  # on a real model, single protections are lost in the noise
    with serve(release, router, model) as bench:
        loads = LOADS[model]
        rates = take_turns(bench, lambda: throughput(bench.url, loads.short), rounds, arms)
        long_rates = take_turns(bench, lambda: throughput(bench.url, loads.long), rounds, arms)
        waits = take_turns(bench, lambda: first_token(bench.url, loads.one_by_one), _FIRST_TOKEN_ROUNDS * rounds, arms)
    rows = [
        [f"{name}, against {base.lower()}", *(ratio(turns[base], turns[name]) for turns in (rates, long_rates, waits))]
        for name, base in COMPARISONS[: arms - 1]
    ]
    rate, wait = (statistics.median(turns["Stock"]) for turns in (rates, waits))
    table = figures.table(
        ["Ratio (95% interval)", "Throughput", "With long outputs", "Median time to first token"], rows
    )
    stock = f"Stock served {rate:.1f} requests a second, and its first token took {wait * 1e3:.1f} ms"
    return f"{table}\n\n{stock} ({release} behind {router}; {rounds} and {len(waits['Stock'])} rounds)."
