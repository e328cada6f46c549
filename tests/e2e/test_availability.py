"""What a router and the other tenants see of a fault. `make soak` has whole fleets under many."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.lab.cluster.client import HUNG, Pair, breaker_openings, busy, eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import GUARD, STOCK, Cluster, chart_router_flags
from tests.lab.faults.injected import LOSSY

full = pytest.mark.full
ROOMY = "--max-total-tokens 4096"
ROUTERS = ("sglang-router", "smg")


def waiting(worker):
    return sum(load["num_waiting_reqs"] for load in requests.get(f"{worker.url}/v1/loads").json()["loads"])


def stream(router, seed):
    try:
        return post(f"{router.url}/generate", greedy(prompt(20, seed), 2, stream=True), 20)
    except requests.RequestException:  # a worker has died under it
        return None


@pytest.mark.parametrize("launcher", [GUARD, pytest.param(STOCK, marks=full)], ids=["guarded", "stock"])
@pytest.mark.parametrize("killed", ["decode", pytest.param("prefill", marks=full)])
def test_a_worker_that_is_killed_under_streams_takes_no_other_out(killed, launcher):
    """Behind each router's own defaults. The schedulers stand still, so every stream is waiting for its first token."""
    with Cluster("1.0.1", launcher=launcher) as cluster, ThreadPoolExecutor(80) as pool:
        victim, spare, other = (
            cluster.worker(role, ROOMY) for role in (killed, killed, *{"prefill", "decode"} - {killed})
        )
        routers = [cluster.router(kind, victim, spare, other) for kind in ROUTERS]
        schedulers = [process for worker in (victim, spare) for process in worker.family()[1:]]
        for process in schedulers:
            process.send_signal(signal.SIGSTOP)
        for i in range(80):
            pool.submit(stream, routers[i % 2], i)
        time.sleep(2)
        victim.stop()
        for process in spare.family()[1:]:
            process.send_signal(signal.SIGCONT)
        time.sleep(1)
        for router in routers:
            assert breaker_openings(router, other) == breaker_openings(router, spare) == 0
            replies = list(pool.map(lambda i, router=router: stream(router, i), range(4)))
            assert sum(reply is not None and reply.verdict == 200 for reply in replies) >= 3, replies


def test_held_pages_are_no_waiting_requests_and_a_lossy_prefill_takes_no_decode_out():
    with Cluster("1.0.1") as cluster, ThreadPoolExecutor(12) as pool:
        lossy, sound = cluster.worker("prefill", ROOMY, env={LOSSY: "1"}), cluster.worker("prefill", ROOMY)
        decode = cluster.worker("decode", ROOMY)
        routers = [cluster.router(kind, lossy, sound, decode, flags=chart_router_flags(kind)) for kind in ROUTERS]
        expected = Pair(sound, decode).ask(body := greedy(prompt(40))).tokens
        for router in routers:
            before = metric(decode.url, "sglang_guard_handoffs_total", result="missing_receipt")
            assert [post(f"{router.url}/generate", body).tokens for _ in range(12)] == [expected] * 12
            assert metric(decode.url, "sglang_guard_handoffs_total", result="missing_receipt") >= before + 10

        sound.signal(signal.SIGSTOP)
        legs = [pool.submit(post, f"{decode.url}/generate", body | Pair(sound, decode).room()) for _ in range(12)]
        assert eventually(lambda: waiting(decode) == 12, 10)
        post(f"{decode.url}/abort_request", {"abort_all": True})
        assert [leg.result().status for leg in legs] == [500] * 12
        assert eventually(lambda: waiting(decode) == 0, 5)
        assert metric(decode.url, "sglang_guard_held_pages") == 12 * 40


def abandoned(launcher, prompts):
    """The CPU seconds of each scheduler, from a batch's arrival until a bystander is served and nothing is left.
    Stock takes over ten minutes for 20,000 prompts, so it is cut short, which only makes its figure smaller."""
    with Cluster("1.0.1", launcher=launcher) as cluster:
        pair = Pair(cluster.worker("prefill", ROOMY), cluster.worker("decode", ROOMY))
        cluster.wait()
        pair.ask(greedy(prompt(5)))
        workers = pair.prefill, pair.decode
        schedulers = [max(worker.family()[1:], key=lambda process: process.num_threads()) for worker in workers]
        before = [sum(process.cpu_times()[:2]) for process in schedulers]
        legs = pair.legs(greedy([prompt(2, i) for i in range(prompts)], 500), timeout=2)
        assert [leg.status for leg in legs] == [HUNG, HUNG]
        is_served = pair.ask(greedy(prompt(5)), timeout=120).status == 200
        assert (is_served and eventually(lambda: not any(map(busy, workers)), 120)) or launcher == STOCK
        return [sum(process.cpu_times()[:2]) - start for process, start in zip(schedulers, before, strict=True)]


@full
@pytest.mark.parametrize("prompts", [2000, 20_000])
def test_an_abandoned_batch_costs_the_schedulers_about_what_it_does_on_stock(prompts):
    stock, guarded = (abandoned(launcher, prompts) for launcher in (STOCK, GUARD))
    print(f"{prompts} prompts; seconds in prefill and decode: stock {stock}, guarded {guarded}")
    assert all(ours <= 1.25 * theirs for ours, theirs in zip(guarded, stock, strict=True))
