"""`make bench`: stock against guarded in one interleaved run, on the tiny model, where the guard's share is largest.

All clusters stay up, and those not being measured are frozen, so only one ever runs.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence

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
ARMS = {
    "Stock": (STOCK, ""),
    "A second stock cluster": (STOCK, ""),
    "Guarded": (GUARD, ""),
    "With scrub": (GUARD, "--guard-scrub on"),
    "With digest": (GUARD, "--guard-kv-digest on"),
}
COMPARISONS = [
    ("A second stock cluster", "Stock"),
    ("Guarded", "Stock"),
    ("With scrub", "Guarded"),
    ("With digest", "Guarded"),
]
Turns = dict[str, list[tuple[float, float]]]


async def turn(url: str, seed: object) -> tuple[float, float]:
    """Requests per second under load, and the median time to first token without."""
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(30)) as session:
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


def measure(release: str, rounds: int, start: int) -> Turns:
    """Each arm's turns, from one start of its cluster."""
    shuffle = random.Random(start)
    turns: Turns = {name: [] for name in ARMS}
    with Cluster(release, env=_PLAIN) as cluster:
        arms: dict[str, list[Process]] = {}

        def signal_arm(name: str, number: int) -> None:
            for process in arms[name]:
                process.signal(number)

        for name in shuffle.sample(list(ARMS), len(ARMS)):
            launcher, flags = ARMS[name]
            workers = [cluster.worker(role, f"{_FLAGS} {flags}", launcher=launcher) for role in ("prefill", "decode")]
            arms[name] = [*workers, router := cluster.router("sglang-router", *workers, flags="--disable-health-check")]
            asyncio.run(turn(router.url, "warm-up"))
            signal_arm(name, signal.SIGSTOP)
        for index in range(rounds):
            for name in shuffle.sample(list(ARMS), len(ARMS)):
                signal_arm(name, signal.SIGCONT)
                turns[name].append(asyncio.run(turn(arms[name][-1].url, index)))
                signal_arm(name, signal.SIGSTOP)
            latest = (f"{arm[-1][0]:.1f}/s {arm[-1][1] * 1e3:.1f} ms" for arm in turns.values())
            print(f"round {index + 1} of {rounds}: {'; '.join(latest)}", flush=True)
    return turns


def ratio(base: Sequence[float], other: Sequence[float]) -> str:
    """The geometric mean of other / base over paired turns, with its 95% confidence interval."""
    logs = [math.log(ours / theirs) for theirs, ours in zip(base, other, strict=True)]
    mean = statistics.fmean(logs)
    low, high = stats.t.interval(0.95, len(logs) - 1, mean, stats.sem(logs))
    return f"{math.exp(mean):.3f} ({math.exp(low):.3f} to {math.exp(high):.3f})"


def end_to_end(release: str, starts: int, rounds: int) -> str:
    runs = [measure(release, rounds, start) for start in range(starts)]

    def series(name: str, column: int) -> list[float]:
        return [figure[column] for run in runs for figure in run[name]]

    rows = [
        [f"{name}, against {base.lower()}", *(ratio(series(base, column), series(name, column)) for column in (0, 1))]
        for name, base in COMPARISONS
    ]
    rate, wait = (statistics.median(series("Stock", column)) for column in (0, 1))
    table = figures.table(["Ratio (95% interval)", "Throughput", "Median time to first token"], rows)
    stock = f"Stock served {rate:.1f} requests a second, and its first token took {wait * 1e3:.1f} ms"
    return f"{table}\n\n{stock} (starts: {starts}; rounds in each: {rounds})."


def own_time(release: str) -> str:
    command = [str(home.PYTHON), "-m", "sglang_guard.lab.own_time"]
    output = subprocess.run(command, env=home.environment(release), check=True, stdout=subprocess.PIPE).stdout
    timings = json.loads(output.splitlines()[-1])
    rows = [[name, *(f"{value:.1f}" for value in values)] for name, values in timings.items()]
    return figures.table(["The guard's own time per request, µs", "1,000 tokens", "1,048,576 tokens"], rows)


def kv_speeds() -> str:
    command = [str(home.PYTHON), "-m", "sglang_guard.kv.bench"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=TESTED, default=TESTED[-1])
    parser.add_argument("--starts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--only", nargs="+", choices=("own-time", "kv", "end-to-end"))
    args = parser.parse_args()
    parts: dict[str, Callable[[], str]] = {
        "own-time": lambda: f"SGLang {args.release}; {figures.machine()}.\n\n{own_time(args.release)}",
        "kv": kv_speeds,
        "end-to-end": lambda: end_to_end(args.release, args.starts, args.rounds),
    }
    for name in args.only or parts:
        figures.publish("figures.md", name, parts[name]())


if __name__ == "__main__":
    main()
