"""The chaos soak: the same requests and outages on a stock and a guarded fleet, behind each router.

Two prefills and two decodes serve for about three minutes, each in a network namespace of its own. Each role is frozen,
partitioned, killed and restarted once. A prefill's outage outlasts a hold, and a decode's a lease. Every answer is
compared with the fleet's own before its first outage, and those with stock's. A stall is a time in which the whole
fleet gives no right answer. Which requests meet an outage depends on the router's random choices, so success differs by
several points between runs with one seed.
"""

from __future__ import annotations

import asyncio
import itertools
import multiprocessing
import random
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from tests.lab.cluster import traffic
from tests.lab.cluster.client import HUNG, Pair, Reply, busy, eventually, greedy, metric, prompt, together, used
from tests.lab.cluster.network import Network
from tests.lab.cluster.processes import GUARD, STOCK, Cluster, Worker, chart_router_flags
from tests.lab.cluster.traffic import Job
from tests.lab.faults import chaos
from tests.lab.measure import figures

SIDES = {"stock": STOCK, "guarded": GUARD}
ROUTERS = ("sglang-router", "smg")
SETTINGS = ("defaults", "chart")
MAX_GROWTH_MB = 10
DRAIN_S = 45
# If a decode dies before it could reach prefill, nobody can tell prefill, and smg keeps that leg of a stream open. Such
# a request has no pages, and ends by SGLang's time-out, as on stock.
_BOOTSTRAP_TIMEOUT_S = 300
_NEW_TOKENS = 4
_PROMPTS = [prompt(length, "chaos") for length in range(8, 200, 4)]
_WORKER_FLAGS = "--max-total-tokens 4096"
# With a fixed threshold, malloc returns large blocks, so one large batch does not look like a leak.
_ENV = {"GUARD_LAB_STOCK_GC": "1", "GUARD_LAB_FAULTS": "", "MALLOC_MMAP_THRESHOLD_": "131072"}
_ENV["SGLANG_FAILED_SESSION_PROBE_INTERVAL_S"] = "5"  # how soon prefill tries a decode again after a failed write
_OUTCOMES = ("confirmed", "prefill_gone", "lease_expired", "timed_out")
Answers = dict[str, list[int]]


class Case(NamedTuple):
    router: str
    settings: str
    seed: int
    side: str


@dataclass(frozen=True)
class Result:
    outcomes: Counter[str]
    longest_stall: float
    still_held: int
    pairs_serving: int
    crashes: int
    memory_mb: tuple[float, float]  # halfway and at the end
    answers: Answers  # before the first outage

    @property
    def success(self) -> float:
        return self.outcomes["right"] / self.outcomes.total()

    @property
    def growth_mb(self) -> float:
        return self.memory_mb[1] - self.memory_mb[0]


def judge(job: Job, reply: Reply, answers: Answers) -> str:
    """A stream that breaks off is an error, but the tokens that it did deliver must be right."""
    if reply.status != 200:
        return "unanswered" if reply.status == HUNG else "error"
    expected = answers[str(job.body["input_ids"])]
    tokens = (reply.json().get("output_ids") or []) if "{" in reply.text else []
    if tokens != expected[: len(tokens)]:
        return "wrong"
    return "right" if tokens == expected else "error"


def longest_stall(answered_at: Sequence[float], seconds: float) -> float:
    """The longest time without a right answer, while requests were being offered."""
    times = [0.0, *sorted(at for at in answered_at if at < seconds), seconds]
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def faults(guarded: Result, stock: Result | None) -> list[str]:
    """Why the guarded fleet fails the soak."""
    found = {
        "wrong answers": guarded.outcomes["wrong"] > 0 or (stock and guarded.answers != stock.answers),
        "pages or requests were not given back": guarded.still_held > 0,
        "a pair no longer serves": guarded.pairs_serving < 4,
        "a worker exited by itself": guarded.crashes > 0,
        "memory grew": guarded.growth_mb >= MAX_GROWTH_MB + max(0.0, stock.growth_mb if stock else 0.0),
        "fewer requests succeeded than on stock": stock and guarded.success < stock.success,
    }
    return [fault for fault, holds in found.items() if holds]


def _memory_mb(fleet: chaos.Fleet) -> float:
    family: list[psutil.Process] = [each for place in chaos.NEVER_ENDED for each in fleet.workers[place].family()]
    return float(sum(process.memory_full_info().uss for process in family)) / 2**20


def _pairs(fleet: chaos.Fleet) -> list[Pair]:
    return [Pair(fleet.workers["prefill", p], fleet.workers["decode", d]) for p in range(2) for d in range(2)]


def _calm_answers(fleet: chaos.Fleet) -> Answers:
    """Asking also warms every pair up."""
    sends = zip(itertools.cycle(_pairs(fleet)), _PROMPTS)
    return dict(together(lambda send: (str(send[1]), send[0].ask(greedy(send[1], _NEW_TOKENS)).tokens), sends))


def _serves(pair: Pair, answers: Answers) -> bool:
    job = Job("honest", greedy(_PROMPTS[0], _NEW_TOKENS))
    return eventually(lambda: judge(job, pair.ask(job.body, timeout=10), answers) == "right", 20)


def _holds(decode: Worker) -> str:
    return ", ".join(f"{metric(decode.url, 'sglang_guard_holds_total', outcome=how):.0f}" for how in _OUTCOMES)


def _offer_meanwhile(url: str, jobs: Sequence[Job], rate: float) -> Future[list[Reply]]:
    """In a daemon thread, which Ctrl-C need not wait for."""
    replies: Future[list[Reply]] = Future()

    def work() -> None:
        try:
            replies.set_result(asyncio.run(traffic.offer(url, jobs, rate)))
        except Exception as error:
            replies.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return replies


def run(case: Case, release: str, rounds: int, rate: float) -> Result:
    plan, dice, side = chaos.schedule(case.seed, rounds), random.Random(case.seed), case.side
    prompts = dice.choices(_PROMPTS, k=round(plan.seconds * rate))
    jobs = [Job("honest", greedy(ids, _NEW_TOKENS, stream=dice.random() < 0.5)) for ids in prompts]
    with Network() as network, Cluster(release, launcher=SIDES[side], env=_ENV) as cluster:
        fleet = chaos.Fleet(network, cluster, _WORKER_FLAGS)
        flags = chart_router_flags(case.router) if case.settings == "chart" else ""
        router = cluster.router(case.router, *fleet.workers.values(), flags=flags)
        answers = _calm_answers(fleet)
        print(f"{time.strftime('%X')} {case}: {len(jobs)} requests in {plan.seconds:.0f} s; {router.log_file}")
        memory: list[float] = []
        offered = _offer_meanwhile(router.url, jobs, rate)
        fleet.undergo(plan, halfway=lambda: memory.append(_memory_mb(fleet)))
        replies = offered.result()
        fleet.replace_crashed()
        workers = fleet.workers.values()
        for worker in workers:
            worker.wait()
        eventually(lambda: not any(map(busy, workers)), DRAIN_S)
        if side == "guarded" and not any(map(used, workers)):
            eventually(lambda: not any(map(busy, workers)), _BOOTSTRAP_TIMEOUT_S)
        held = {worker.log_file.stem: busy(worker) for worker in workers}
        print(f"{time.strftime('%X')} still held: {held}")
        memory.append(_memory_mb(fleet))
        serving = sum(together(lambda pair: _serves(pair, answers), _pairs(fleet)))
        if side == "guarded":
            print(f"Holds {', '.join(_OUTCOMES)}: {_holds(fleet.workers['decode', 0])}")
    outcomes = [judge(job, reply, answers) for job, reply in zip(jobs, replies, strict=True)]
    right = []  # when each was sent, and how long it took
    for i, (outcome, reply) in enumerate(zip(outcomes, replies, strict=True)):
        if outcome == "right":
            right.append((i / rate, reply.seconds))
        else:
            shown = reply.text[-300:]
            if outcome == "wrong":
                shown = f"{reply.json()['output_ids']} for {answers[str(jobs[i].body['input_ids'])]}"
            print(
                f"{case.side} {outcome}: sent at {i / rate:.1f} s, took {reply.seconds:.1f} s: {reply.status} {shown!r}"
            )
    return Result(
        Counter(outcomes),
        longest_stall([sent + took for sent, took in right], plan.seconds),
        sum(held.values()),
        serving,
        fleet.crashes,
        (memory[0], memory[1]),
        answers,
    )


def summary(results: Mapping[Case, Result], release: str) -> tuple[str, list[str]]:
    """The table of figures, and the reasons to fail. Each cell has the stock fleet's figure, then the guarded one's."""
    rows, found = [], []
    for (router, settings, seed), cases in itertools.groupby(results, lambda case: case[:3]):
        sides = {case.side: results[case] for case in cases}
        cells = [
            (f"{each.success:.1%}", each.outcomes["wrong"], f"{each.longest_stall:.0f} s", each.still_held)
            for each in sides.values()
        ]
        rows.append(
            [f"{router}, {settings}, seed {seed}", *(", ".join(map(str, cell)) for cell in zip(*cells, strict=True))]
        )
        if "guarded" in sides:
            found += [f"{rows[-1][0]}: {fault}" for fault in faults(sides["guarded"], sides.get("stock"))]
    header = [f"{release}; {figures.machine()}", "Answered rightly", "Wrong answers", "Longest stall", "Still held"]
    return figures.table(header, rows), found


def soak(cases: Sequence[Case], release: str, rounds: int, rate: float) -> tuple[str, list[str]]:
    """Two fleets run at a time, so both sides of a case share the same minutes. A fork would share their ports too."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as lanes:
        results: dict[Case, Result] = {}
        for _, sides in itertools.groupby(cases, lambda case: case[:3]):
            running = {case: lanes.submit(run, case, release, rounds, rate) for case in sides}
            results |= {case: future.result() for case, future in running.items()}
            print(summary(results, release)[0].splitlines()[-1], flush=True)
        return summary(results, release)
