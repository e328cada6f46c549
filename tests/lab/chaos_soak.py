"""The chaos soak: the same requests and the same outages, on a stock fleet and on a guarded one."""

from __future__ import annotations

import asyncio
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import psutil

from tests.lab import chaos, figures, traffic
from tests.lab.client import HUNG, Pair, Reply, busy, eventually, greedy, metric, prompt, together
from tests.lab.cluster import GUARD, STOCK, Cluster, Worker
from tests.lab.network import Network
from tests.lab.traffic import Job

SIDES = {"stock": STOCK, "guarded": GUARD}
MAX_GROWTH_MB = 10
MAX_SUCCESS_GAP = 0.01
DRAIN_S = 45
_NEW_TOKENS = 4
_PROMPTS = [prompt(length, "chaos") for length in range(8, 200, 4)]
_WORKER_FLAGS = "--max-total-tokens 4096"
# By default a router takes minutes to drop a worker or take it back, which would hide what the workers do.
# So would its breakers: a decode's death can open a healthy prefill's, which smg may then never try again.
_ROUTER_FLAGS = "--policy random --health-check-interval-secs 5 --disable-circuit-breaker"
# smg also shuns a worker whose queue it saw above 8, and does not look again while another worker is silent.
_ROUTER_FLAGS += " --disable-worker-overload-protection"
# With a fixed threshold, malloc returns large blocks, so one large batch does not look like a leak.
_ENV = {"GUARD_LAB_STOCK_GC": "1", "GUARD_LAB_FAULTS": "", "MALLOC_MMAP_THRESHOLD_": "131072"}
_ENV["SGLANG_FAILED_SESSION_PROBE_INTERVAL_S"] = "5"  # how soon prefill tries a decode again after a failed write
_OUTCOMES = ("confirmed", "prefill_gone", "lease_expired", "timed_out")
Answers = dict[str, list[int]]


@dataclass(frozen=True)
class Result:
    outcomes: Counter[str]
    longest_stall: float
    slowest_answer: float
    still_held: int
    pairs_serving: int
    crashes: int
    memory_mb: tuple[float, float]  # halfway and at the end
    holds: str

    @property
    def success(self) -> float:
        return self.outcomes["right"] / self.outcomes.total()

    @property
    def growth_mb(self) -> float:
        return self.memory_mb[1] - self.memory_mb[0]

    def rows(self) -> dict[str, object]:
        return {
            "Requests": f"{self.outcomes.total():,}",
            "Answered rightly": f"{self.success:.1%}",
            "Wrong answers": self.outcomes["wrong"],
            "Errors, and requests unanswered after 60 s": f"{self.outcomes['error']}, {self.outcomes['unanswered']}",
            "Longest stall": f"{self.longest_stall:.1f} s",
            "Slowest answer": f"{self.slowest_answer:.1f} s",
            "Tokens and requests still held": self.still_held,
            "Pairs that serve afterwards": f"{self.pairs_serving} of 4",
            "Workers that exited by themselves": self.crashes,
            "Memory growth over the second half": f"{self.growth_mb:+.1f} MB of {self.memory_mb[1]:.0f}",
            "Holds confirmed, prefill gone, lease expired, timed out": self.holds,
        }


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
        "wrong answers": guarded.outcomes["wrong"] > 0,
        "pages or requests were not given back": guarded.still_held > 0,
        "a pair no longer serves": guarded.pairs_serving < 4,
        "a worker exited by itself": guarded.crashes > 0,
        "memory grew": guarded.growth_mb >= MAX_GROWTH_MB + max(0.0, stock.growth_mb if stock else 0.0),
        "fewer requests succeeded than on stock": stock and guarded.success < stock.success - MAX_SUCCESS_GAP,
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


def _run(side: str, release: str, plan: chaos.Schedule, jobs: Sequence[Job], rate: float, answers: Answers) -> Result:
    """The first side to run fills in `answers`, before its first outage."""
    with Network() as network, Cluster(release, launcher=SIDES[side], env=_ENV) as cluster:
        fleet = chaos.Fleet(network, cluster, _WORKER_FLAGS)
        router = cluster.router("smg", *fleet.workers.values(), flags=_ROUTER_FLAGS)
        answers.update(_calm_answers(fleet) | answers)
        print(f"{time.strftime('%X')} {side}: {len(jobs)} requests in {plan.seconds:.0f} s; {router.log_file}")
        memory: list[float] = []
        offered = _offer_meanwhile(router.url, jobs, rate)
        fleet.undergo(plan, halfway=lambda: memory.append(_memory_mb(fleet)))
        replies = offered.result()
        fleet.replace_crashed()
        workers = fleet.workers.values()
        for worker in workers:
            worker.wait()
        eventually(lambda: not any(map(busy, workers)), DRAIN_S)
        held = {worker.log_file.stem: busy(worker) for worker in workers}
        print(f"{time.strftime('%X')} still held: {held}")
        memory.append(_memory_mb(fleet))
        serving = sum(together(lambda pair: _serves(pair, answers), _pairs(fleet)))
        holds = _holds(fleet.workers["decode", 0]) if side == "guarded" else "none"
    outcomes = [judge(job, reply, answers) for job, reply in zip(jobs, replies, strict=True)]
    right = []  # when each was sent, and how long it took
    for i, (outcome, reply) in enumerate(zip(outcomes, replies, strict=True)):
        if outcome == "right":
            right.append((i / rate, reply.seconds))
        else:
            print(
                f"{outcome}: sent at {i / rate:.1f} s, took {reply.seconds:.1f} s: {reply.status} {reply.text[-300:]!r}"
            )
    return Result(
        Counter(outcomes),
        longest_stall([sent + took for sent, took in right], plan.seconds),
        max((took for _, took in right), default=0.0),
        sum(held.values()),
        serving,
        fleet.crashes,
        (memory[0], memory[1]),
        holds,
    )


def soak(release: str, sides: Sequence[str], seed: int, rounds: int, rate: float) -> tuple[str, list[str]]:
    """The table of figures, and the reasons to fail."""
    plan, dice = chaos.schedule(seed, rounds), random.Random(seed)
    prompts = dice.choices(_PROMPTS, k=round(plan.seconds * rate))
    jobs = [Job("honest", greedy(ids, _NEW_TOKENS, stream=dice.random() < 0.5)) for ids in prompts]
    answers: Answers = {}
    results = {side: _run(side, release, plan, jobs, rate, answers) for side in sides}
    title = f"Seed {seed}; {release}; {len(plan.outages)} outages in {plan.seconds:.0f} s; {figures.machine()}"
    columns = [result.rows() for result in results.values()]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    found = faults(results["guarded"], results.get("stock")) if "guarded" in results else []
    return figures.table([title, *map(str.capitalize, sides)], rows), found
