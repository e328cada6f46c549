"""The steady soak: seeded traffic with hang-ups, over-long prompts and injected faults, through a real router.

Every answer is compared with stock's. A rejection on one leg and a prompt cut short must give 400. The router's retry
must hide the other faults, except in a stream, which has begun with 200 and must end with the refusal and no token.
A false alarm is any other failure of a request that stock answers, or a refusal beyond the number of injected faults,
even one that a retry hides. Memory is the private memory of all schedulers and tokenizers, SGLang's own included.

The write check counts no hand-off whose whole prompt was in decode's cache. Under load, a lost write strikes whichever
chunk is written next; if that request is refused or abandoned anyway, the loss is not counted.
"""

from __future__ import annotations

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import psutil
import requests

from tests.lab.cluster.client import (
    HUNG,
    Reply,
    breaker_openings,
    busy,
    eventually,
    greedy,
    metric,
    post,
    prompt,
    together,
)
from tests.lab.cluster.processes import STOCK, Cluster, Worker
from tests.lab.cluster.traffic import Job, drive
from tests.lab.faults.injected import Fault
from tests.lab.measure import figures

AT_ONCE = 32
MAX_GROWTH_MB = 10
_NGRAM = (
    "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4 --speculative-ngram-max-bfs-breadth 1 "
    "--attention-backend triton"
)
_RETRACTING = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "7"}  # one request in every seventh step
_HONEST = [prompt(length, "soak") for length in range(4, 124, 2)]
_SHARING = [prompt(40, ("prefix", i % 3)) + prompt(2 + i, "rest") for i in range(30)]
_FAULTED = {"one leg rejects": 3, "cut prompt": 3, "wrong token": 1, "lost write": 1}
_MIX = {"honest": 68, "shared prefix": 15, "hang-up": 5, "over-long": 4, **_FAULTED}
_FOUND_AS = {"wrong token": ("checksum_mismatch",), "lost write": ("write_check", "kv_digest")}
_RIGHT = ("as expected", "ended stream")
_REFUSED = ("over-long", "one leg rejects", "cut prompt")


@dataclass(frozen=True)
class Fleet:
    release: str
    router: str = "sglang-router"
    flags: str = ""
    on_decode: str = ""
    decode_env: Mapping[str, str] = field(default_factory=lambda: _RETRACTING)
    remark: str = ""
    slow: bool = False  # Triton's interpreter runs its attention, so it gets a hundredth of the requests, 4 at once


FLEETS = {
    "defaults": Fleet("0.5.19"),
    "bytes": Fleet(
        "1.0.1",
        "smg",
        "--guard-scrub on --guard-kv-digest on --page-size 16",
        "--disaggregation-decode-enable-radix-cache",
    ),
    "ngram": Fleet("1.0.1", "smg", "", _NGRAM, {"GUARD_LAB_SHIMS": "ngram streams"}, ", NGRAM", slow=True),
}


def plan(count: int, seed: int) -> list[Job]:
    dice = random.Random(seed)
    jobs = []
    for i, kind in enumerate(dice.choices(list(_MIX), list(_MIX.values()), k=count)):
        ids = {
            "shared prefix": dice.choice(_SHARING),
            "over-long": prompt(dice.randrange(507, 1100), i),
            "one leg rejects": prompt(30, i, dice.choice([Fault.PREFILL_REJECTS, Fault.DECODE_REJECTS])),
            "cut prompt": prompt(30, i, Fault.CUT_PROMPT),
            "wrong token": prompt(30, i, Fault.WRONG_TOKEN_ONCE),
            "lost write": prompt(30, i, dice.choice([Fault.LOSE_PAGE, Fault.TEAR_LAYER])),
        }.get(kind, dice.choice(_HONEST))
        body = greedy(ids, 3, stream=dice.random() < 0.5)
        jobs.append(Job(kind, body, dice.uniform(0.002, 0.5) if kind == "hang-up" else None))
    return jobs


def judge(job: Job, reply: Reply, answers: dict[str, list[int]]) -> str:
    if reply.status == HUNG:
        return "as expected" if job.kind == "hang-up" else "hang"
    expected = answers.get(str(job.body["input_ids"]))
    if expected is None:
        return {400: "as expected", 200: "wrong answer"}.get(reply.verdict, "wrong status")
    if reply.verdict != 200:
        return "ended stream" if _is_ended_by_fault(job, reply) else "false alarm"
    return "as expected" if reply.json().get("output_ids") == expected else "wrong answer"


def _is_ended_by_fault(job: Job, reply: Reply) -> bool:
    if (reply.status, reply.verdict) != (200, 500) or reply.has_tokens:
        return False
    reason = reply.json().get("meta_info", {}).get("finish_reason", {}).get("err_type")
    return reason in (*_FOUND_AS["lost write"], *_FOUND_AS.get(job.kind, ()))


def _needless_refusals(decode: Worker, kinds: Counter[str]) -> int:
    refused = {
        kind: sum(metric(decode.url, "sglang_guard_rejections_total", reason=reason) for reason in reasons)
        for kind, reasons in _FOUND_AS.items()
    }
    return sum(max(0, int(count) - kinds[kind]) for kind, count in refused.items())


def stock_answers(release: str, jobs: Sequence[Job]) -> dict[str, list[int]]:
    prompts = {str(job.body["input_ids"]): job.body["input_ids"] for job in jobs if job.kind not in _REFUSED}
    with Cluster(release, launcher=STOCK, env={"GUARD_LAB_FAULTS": ""}) as cluster:
        server = cluster.worker("ordinary")
        cluster.wait()
        answers = together(lambda ids: post(f"{server.url}/generate", greedy(ids, 3)).tokens, prompts.values(), 4)
        return dict(zip(prompts, answers, strict=True))


def memory_mb(workers: Sequence[Worker]) -> float:
    """Private memory of the processes that the guard runs in, SGLang's own included."""
    statuses = [requests.get(f"{worker.url}/guard/status", timeout=10).json() for worker in workers]
    pids = [process["pid"] for status in statuses for process in status["processes"]]
    return float(sum(psutil.Process(pid).memory_full_info().uss for pid in pids)) / 2**20


def _caught(decode: Worker) -> dict[str, object]:
    """What decode has checked and found, by its own account."""

    def counts(name: str, *results: str, **labels: str) -> str:
        return ", ".join(f"{metric(decode.url, name, result=result, **labels):.0f}" for result in results)

    def copies(copy: str) -> str:
        return counts("sglang_guard_write_checks_total", "written", "unwritten", copy=copy)

    handoffs = counts("sglang_guard_handoffs_total", "verified", "count_mismatch", "checksum_mismatch")
    return {
        "Hand-offs verified, count mismatch, checksum mismatch": handoffs,
        "Retractions": sum(map(int, re.findall(r"#retracted_reqs: (\d+)", decode.log()))),
        "Write check: hand-offs written, unwritten": copies("handoff"),
        "Write check: restores written, unwritten": copies("restore"),
    }


def _run(fleet: Fleet, jobs: Sequence[Job], answers: dict[str, list[int]]) -> tuple[dict[str, object], list[str]]:
    count, kinds = len(jobs), Counter(job.kind for job in jobs)
    outcomes: Counter[str] = Counter()
    memory = []
    flags, env = fleet.flags, {"GUARD_LAB_STOCK_GC": "1"}
    with Cluster(fleet.release) as cluster:
        workers = (
            cluster.worker("prefill", f"{flags} --guard-pool clamp", env=env),
            cluster.worker(
                "decode", f"{flags} {fleet.on_decode} --max-total-tokens 4096", env={**env, **fleet.decode_env}
            ),
        )
        router = cluster.router(fleet.router, *workers)
        for tenth in range(10):
            part = jobs[tenth * count // 10 : (tenth + 1) * count // 10]
            replies = asyncio.run(drive(router.url, part, 4 if fleet.slow else AT_ONCE))
            for job, reply in zip(part, replies, strict=True):
                outcomes[outcome := judge(job, reply, answers)] += 1
                if outcome not in _RIGHT:
                    print(f"{outcome}: {job.kind}: {reply}")
            memory.append(memory_mb(workers))
            print(
                f"{time.strftime('%X')} {outcomes.total()} requests: {dict(outcomes)}, {memory[-1]:.0f} MB", flush=True
            )
        eventually(lambda: not any(map(busy, workers)), 40)
        held, opened = sum(map(busy, workers)), breaker_openings(router)
        caught, needless = _caught(workers[1]), _needless_refusals(workers[1], kinds)
    growth = memory[-1] - memory[4]
    results: dict[str, object] = {
        "Requests": f"{count:,}",
        "Of which hang-ups, over-long, faulted": (
            f"{kinds['hang-up']}, {kinds['over-long']}, {sum(kinds[kind] for kind in _FAULTED)}"
        ),
        "Lost writes among the faults": kinds["lost write"],
        **caught,
        "Streams ended by an injected fault": outcomes["ended stream"],
        "False alarms": outcomes["false alarm"] + needless,
        "Wrong answers or statuses": outcomes["wrong answer"] + outcomes["wrong status"],
        "Hangs": outcomes["hang"],
        "Breakers opened": opened,
        "Tokens and requests still held": held,
        "Memory growth over the second half": f"{growth:+.1f} MB of {memory[-1]:.0f}",
    }
    found = {
        "not every request ended as expected": sum(outcomes[each] for each in _RIGHT) != count,
        "more hand-offs were refused than had a fault": needless,
        "pages or requests were not given back": held,
        "a breaker opened": opened,
        "memory grew": growth >= MAX_GROWTH_MB and not fleet.slow,  # too few requests to warm it up
    }
    return results, [f"{fleet.release}{fleet.remark}: {fault}" for fault, holds in found.items() if holds]


def soak(fleets: Sequence[Fleet], count: int, seed: int) -> tuple[str, list[str]]:
    """The table of figures, and the reasons to fail."""
    plans = [(each, plan(max(10, count // 100) if each.slow else count, seed)) for each in fleets]
    answers = {
        release: stock_answers(release, [job for fleet, jobs in plans if fleet.release == release for job in jobs])
        for release in dict.fromkeys(fleet.release for fleet in fleets)
    }
    results, faults = zip(*(_run(fleet, jobs, answers[fleet.release]) for fleet, jobs in plans), strict=True)
    text = figures.table(
        [
            f"Seed {seed}; {figures.machine()}",
            *(f"{each.release} behind {each.router}{each.remark}" for each in fleets),
        ],
        [[name, *(result[name] for result in results)] for name in results[0]],
    )
    return text, [fault for found in faults for fault in found]
