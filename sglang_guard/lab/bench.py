"""`make bench`: stock against guarded in one interleaved run, on the tiny model, where the guard's share is largest.

Both clusters stay up, and the one not being measured is frozen, so only one ever runs.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import signal
import statistics
import subprocess
import time
from collections.abc import Sequence

import aiohttp
from scipy import stats

from sglang_guard.lab import figures, home
from sglang_guard.lab.client import greedy, prompt
from sglang_guard.lab.cluster import GUARD, STOCK, Cluster, Process
from sglang_guard.policy.releases import TESTED

PROMPT_TOKENS, NEW_TOKENS, AT_ONCE = 64, 4, 16
REQUESTS_PER_TURN = {"throughput": 48, "first token": 12}
_FLAGS = "--max-total-tokens 4096"
# A worker that wakes from its freeze must not close a connection as idle just when the router uses it.
_PLAIN = {"GUARD_LAB_FAULTS": "", "GUARD_LAB_STOCK_GC": "1", "SGLANG_TIMEOUT_KEEP_ALIVE": "3600"}


async def turn(url: str, seed: object) -> tuple[float, float]:
    """Requests per second under load, and the median time to first token without."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        slots = asyncio.Semaphore(AT_ONCE)

        async def first_token(ids: list[int], new_tokens: int) -> float:
            async with slots:
                began = time.perf_counter()
                async with session.post(f"{url}/generate", json=greedy(ids, new_tokens, stream=True)) as response:
                    if b"output_ids" not in (line := await response.content.readline()):
                        raise RuntimeError(f"not a token: {line!r}")
                    waited = time.perf_counter() - began
                    await response.read()
                    return waited

        def prompts(kind: str) -> list[list[int]]:
            return [prompt(PROMPT_TOKENS, (seed, kind, i)) for i in range(REQUESTS_PER_TURN[kind])]

        await first_token(prompt(PROMPT_TOKENS, seed), 1)  # wakes the cluster
        waits = [await first_token(ids, 1) for ids in prompts("first token")]
        load = prompts("throughput")
        began = time.perf_counter()
        await asyncio.gather(*(first_token(ids, NEW_TOKENS) for ids in load))
        return len(load) / (time.perf_counter() - began), statistics.median(waits)


def measure(release: str, rounds: int, guarded_first: bool) -> list[list[tuple[float, float]]]:
    """Stock's turns and the guard's, from one start of each cluster."""
    turns: list[list[tuple[float, float]]] = [[], []]
    with Cluster(release, env=_PLAIN) as cluster:
        arms: dict[int, list[Process]] = {}

        def signal_arm(arm: int, number: int) -> None:
            for process in arms[arm]:
                process.signal(number)

        for arm in (1, 0) if guarded_first else (0, 1):
            workers = [cluster.worker(role, _FLAGS, launcher=(STOCK, GUARD)[arm]) for role in ("prefill", "decode")]
            arms[arm] = [
                *workers,
                router := cluster.router("sglang-router", *workers, flags="--disable-health-check"),
            ]
            for warm_up in range(3):
                asyncio.run(turn(router.url, ("warm-up", warm_up)))
            signal_arm(arm, signal.SIGSTOP)
        for index in range(rounds):
            for arm in (0, 1) if index % 2 else (1, 0):
                signal_arm(arm, signal.SIGCONT)
                turns[arm].append(asyncio.run(turn(arms[arm][-1].url, index)))
                signal_arm(arm, signal.SIGSTOP)
            stock, guarded = (f"{arm[-1][0]:.1f}/s, {arm[-1][1] * 1e3:.1f} ms" for arm in turns)
            print(f"round {index + 1} of {rounds}: stock {stock}; guarded {guarded}", flush=True)
    return turns


def ratio(stock: Sequence[float], guarded: Sequence[float]) -> str:
    """The geometric mean of guarded / stock over paired turns, with its 95% confidence interval."""
    logs = [math.log(ours / theirs) for theirs, ours in zip(stock, guarded, strict=True)]
    mean = statistics.fmean(logs)
    low, high = stats.t.interval(0.95, len(logs) - 1, mean, stats.sem(logs))
    return f"{math.exp(mean):.3f} ({math.exp(low):.3f} to {math.exp(high):.3f})"


def end_to_end(release: str, starts: int, rounds: int) -> str:
    runs = [measure(release, rounds, guarded_first=bool(start % 2)) for start in range(starts)]
    rows = []
    for column, (name, scale) in enumerate([("Requests per second", 1), ("Median time to first token, ms", 1e3)]):
        by_start = [[[figure[column] for figure in arm] for arm in run] for run in runs]
        stock, guarded = ([value for run in by_start for value in run[arm]] for arm in (0, 1))
        medians = [f"{statistics.median(values) * scale:.1f}" for values in (stock, guarded)]
        rows.append([name, *medians, ratio(stock, guarded), ", ".join(ratio(*run).split()[0] for run in by_start)])
    header = [
        f"{starts} starts of {rounds} rounds",
        "Stock",
        "Guarded",
        "Ratio (95% interval)",
        "Ratio by start",
    ]
    return figures.table(header, rows)


def own_time(release: str) -> str:
    command = [str(home.PYTHON), "-m", "sglang_guard.lab.own_time"]
    output = subprocess.run(command, env=home.environment(release), check=True, stdout=subprocess.PIPE).stdout
    timings = json.loads(output.splitlines()[-1])
    rows = [[name, *(f"{value:.1f}" for value in values)] for name, values in timings.items()]
    return figures.table(["The guard's own time per request, µs", "1,000 tokens", "1,048,576 tokens"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=TESTED, default=TESTED[-1])
    parser.add_argument("--starts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args()
    parts = [own_time(args.release), end_to_end(args.release, args.starts, args.rounds)]
    figures.publish("figures.md", "bench", "\n\n".join([f"SGLang {args.release}; {figures.machine()}.", *parts]))


if __name__ == "__main__":
    main()
