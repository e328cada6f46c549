"""`make soak`: seeded traffic with hang-ups, over-long prompts and injected faults, through the real router."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import random
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
import psutil
import requests

from sglang_guard.policy.releases import TESTED
from tests.lab import figures
from tests.lab.client import (
    HUNG,
    Body,
    Pair,
    Reply,
    busy,
    eventually,
    greedy,
    metric,
    prompt,
    together,
)
from tests.lab.cluster import STOCK, Cluster, Router, Worker
from tests.lab.faults import Fault

AT_ONCE = 32
HANG_S = 60
MAX_GROWTH_MB = 10
_FLEETS = [("0.5.19", "sglang-router", ""), ("1.0.1", "smg", "--guard-scrub on --guard-kv-digest on")]
_HONEST = [prompt(length, "soak") for length in range(4, 124, 2)]
_MIX = {"honest": 84, "hang-up": 5, "over-long": 4, "one leg rejects": 3, "cut prompt": 3, "wrong token": 1}


@dataclass(frozen=True)
class Job:
    kind: str
    body: Body
    hang_up_after: float | None = None


def plan(count: int, seed: int) -> list[Job]:
    dice = random.Random(seed)
    jobs = []
    for i, kind in enumerate(dice.choices(list(_MIX), list(_MIX.values()), k=count)):
        ids = {
            "over-long": prompt(dice.randrange(507, 1100), i),
            "one leg rejects": prompt(30, i, dice.choice([Fault.PREFILL_REJECTS, Fault.DECODE_REJECTS])),
            "cut prompt": prompt(30, i, Fault.CUT_PROMPT),
            "wrong token": prompt(30, i, Fault.WRONG_TOKEN_ONCE),
        }.get(kind, dice.choice(_HONEST))
        body = greedy(ids, 3, stream=dice.random() < 0.5)
        jobs.append(Job(kind, body, dice.uniform(0.002, 0.5) if kind == "hang-up" else None))
    return jobs


async def drive(url: str, jobs: Sequence[Job]) -> list[Reply]:
    slots = asyncio.Semaphore(AT_ONCE)

    async def send(session: aiohttp.ClientSession, job: Job) -> Reply:
        async with slots:
            began = time.monotonic()
            patience = aiohttp.ClientTimeout(total=job.hang_up_after or HANG_S)
            with contextlib.suppress(asyncio.TimeoutError):
                async with session.post(f"{url}/generate", json=job.body, timeout=patience) as response:
                    return Reply(response.status, await response.text(), time.monotonic() - began)
            return Reply(HUNG, "", time.monotonic() - began)

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(send(session, job) for job in jobs))


def judge(job: Job, reply: Reply, answers: dict[str, list[int]]) -> str:
    if reply.status == HUNG:
        return "as expected" if job.kind == "hang-up" else "hang"
    expected = answers.get(str(job.body["input_ids"]))
    if expected is None:
        return {400: "as expected", 200: "wrong answer"}.get(reply.status, "wrong status")
    if reply.status != 200:
        return "false alarm"
    return "as expected" if reply.json().get("output_ids") == expected else "wrong answer"


def stock_answers(release: str, jobs: Sequence[Job]) -> dict[str, list[int]]:
    prompts = _HONEST + [job.body["input_ids"] for job in jobs if job.kind == "wrong token"]
    with Cluster(release, launcher=STOCK, env={"GUARD_LAB_FAULTS": ""}) as cluster:
        pair = Pair(cluster.worker("prefill"), cluster.worker("decode"))
        cluster.wait()
        return dict(together(lambda ids: (str(ids), pair.ask(greedy(ids, 3)).tokens), prompts, 4))


def memory_mb(workers: Sequence[Worker]) -> float:
    """Private memory of the processes that the guard runs in, SGLang's own included."""
    statuses = [requests.get(f"{worker.url}/guard/status", timeout=10).json() for worker in workers]
    pids = [process["pid"] for status in statuses for process in status["processes"]]
    return float(sum(psutil.Process(pid).memory_full_info().uss for pid in pids)) / 2**20


def breaker_openings(router: Router) -> int:
    text = requests.get(f"{router.metrics_url}/metrics", timeout=10).text
    if "smg_worker_cb_state" not in text:
        raise RuntimeError("the router no longer reports its breakers")
    return sum(map(int, re.findall(r'^smg_worker_cb_transitions_total\{.*to="open".*\} (\d+)', text, re.M)))


def soak(release: str, router_kind: str, flags: str, count: int, seed: int) -> tuple[dict[str, object], bool]:
    """The figures, and whether they pass."""
    jobs = plan(count, seed)
    answers = stock_answers(release, jobs)
    outcomes: Counter[str] = Counter()
    memory = []
    with Cluster(release, env={"GUARD_LAB_STOCK_GC": "1"}) as cluster:
        workers = (
            cluster.worker("prefill", f"{flags} --guard-pool clamp"),
            cluster.worker("decode", f"{flags} --max-total-tokens 4096"),
        )
        router = cluster.router(router_kind, *workers)
        for tenth in range(10):
            part = jobs[tenth * count // 10 : (tenth + 1) * count // 10]
            for job, reply in zip(part, asyncio.run(drive(router.url, part)), strict=True):
                outcomes[outcome := judge(job, reply, answers)] += 1
                if outcome != "as expected":
                    print(f"{outcome}: {job.kind}: {reply}")
            memory.append(memory_mb(workers))
            print(f"{outcomes.total()} requests: {dict(outcomes)}, {memory[-1]:.0f} MB", flush=True)
        eventually(lambda: not any(map(busy, workers)), 40)
        held, opened = sum(map(busy, workers)), breaker_openings(router)
        caught = [
            int(metric(workers[1].url, "sglang_guard_handoffs_total", result=result))
            for result in ("verified", "count_mismatch", "checksum_mismatch")
        ]
    growth = memory[-1] - memory[4]
    results: dict[str, object] = {
        "Requests": f"{count:,}",
        "Of which hang-ups, over-long, faulted": ", ".join(
            str(sum(job.kind in kinds for job in jobs))
            for kinds in (["hang-up"], ["over-long"], ["one leg rejects", "cut prompt", "wrong token"])
        ),
        "Hand-offs verified, count mismatch, checksum mismatch": ", ".join(map(str, caught)),
        "False alarms": outcomes["false alarm"],
        "Wrong answers or statuses": outcomes["wrong answer"] + outcomes["wrong status"],
        "Hangs": outcomes["hang"],
        "Breakers opened": opened,
        "Tokens and requests still held": held,
        "Memory growth over the second half": f"{growth:+.1f} MB of {memory[-1]:.0f}",
    }
    return results, outcomes["as expected"] == count and not held and not opened and growth < MAX_GROWTH_MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--release", choices=TESTED, help="soak only this one, and leave the docs alone")
    args = parser.parse_args()
    fleets = [(args.release, "sglang-router", "")] if args.release else _FLEETS
    runs = [soak(release, router, flags, args.requests, args.seed) for release, router, flags in fleets]
    results, passed = zip(*runs, strict=True)
    text = figures.table(
        [f"Seed {args.seed}; {figures.machine()}", *(f"{release} behind {router}" for release, router, _ in fleets)],
        [[name, *(result[name] for result in results)] for name in results[0]],
    )
    if args.release:
        print(text)
    else:
        figures.publish("figures.md", "soak", text)
    if not all(passed):
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
