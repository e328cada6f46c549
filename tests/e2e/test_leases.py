"""One decode and two prefills, of which one goes silent. test_bytes.py shows holds that have no limit."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.lab import home
from tests.lab.cluster.client import Pair, busy, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster.processes import GUARD, STOCK, Cluster
from tests.lab.faults.injected import LONG_STALL_S, Fault
from tests.lab.faults.scenarios import HONEST

full = pytest.mark.full
FLEETS = [
    pytest.param(("0.5.19", "mooncake", ""), id="0.5.19"),
    pytest.param(("1.0.1", "nixl", "--disaggregation-decode-enable-radix-cache"), id="1.0.1-nixl", marks=full),
    pytest.param(("1.0.1", "mooncake", "--tp-size 2"), id="1.0.1-tp2", marks=full),
]


@pytest.fixture(scope="module", params=FLEETS)
def started(request):
    release, backend, on_decode = request.param
    flags = f"--max-total-tokens 4096 --disaggregation-transfer-backend {backend}"
    with Cluster(release) as cluster:
        env = {"GUARD_LAB_SHIMS": "nixl"} if backend == "nixl" else {}
        silent = cluster.worker("prefill", flags, env=env)
        # Mooncake over TCP cannot queue the many small writes of long prompts between unequal sizes.
        if "--tp-size" in on_decode:
            flags, env = f"{flags} --tp-size 2", {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        healthy = cluster.worker("prefill", flags, env=env)
        decode = cluster.worker("decode", f"{flags} {on_decode} --admin-api-key made-up", env=env)
        cluster.wait()
        yield SimpleNamespace(silent=Pair(silent, decode), healthy=Pair(healthy, decode), decode=decode)


@pytest.fixture
def fleet(started, answers):
    """Both prefills serve before and after each test."""

    def serve():
        for pair in (started.silent, started.healthy):
            assert pair.ask(HONEST["one page"]).tokens == answers["one page"]
        assert eventually(lambda: not busy(started.decode) and not held(started.decode), 10)

    serve()
    yield started
    started.silent.prefill.signal(signal.SIGCONT)
    serve()


def held(decode):
    return metric(decode.url, "sglang_guard_held_pages")


def holds(decode, outcome):
    return metric(decode.url, "sglang_guard_holds_total", outcome=outcome)


def administer(decode, route, body):
    return post(f"{decode.url}/{route}", body, 45, {"Authorization": "Bearer made-up"}).status


def send(worker, body):
    return post(f"{worker.url}/generate", body, timeout=90)


def test_a_frozen_prefill_stops_nobody_and_writes_nothing_when_it_thaws(fleet, answers):
    silent, decode = fleet.silent.prefill, fleet.decode
    before = holds(decode, "lease_expired"), holds(decode, "timed_out")
    bodies = [greedy(prompt(400, i), **fleet.silent.room()) for i in range(14)]
    patient = {**HONEST["one page"], **fleet.healthy.room()}
    with ThreadPoolExecutor(40) as pool:
        waiting = pool.submit(send, decode, patient)  # its prefill leg comes after more than two leases
        time.sleep(0.5)
        silent.signal(signal.SIGSTOP)
        frozen_at = time.monotonic()
        on_prefill = [pool.submit(send, silent, body) for body in bodies]
        assert {reply.status for reply in together(lambda body: send(decode, body), bodies)} <= {500, 503}
        assert held(decode) > 3000
        small = fleet.healthy.ask(HONEST["a page and a token"])
        assert (small.tokens, held(decode) > 3000) == (answers["a page and a token"], True)
        assert fleet.healthy.ask(greedy(prompt(900)), timeout=45).status == 200
        assert time.monotonic() - frozen_at < 45
        assert eventually(lambda: held(decode) == 800, 5)  # those that fit within the bound
        assert (holds(decode, "lease_expired") >= before[0] + 6, holds(decode, "timed_out")) == (True, before[1])
        assert send(fleet.healthy.prefill, patient).status == 200
        assert waiting.result().tokens == answers["one page"]

        # The thawed prefill finds the requests and decode's addresses in its buffers.
        bystanders = [greedy(prompt(900, i), 30) for i in range(4)]
        expected = together(lambda body: fleet.healthy.ask(body).tokens, bystanders)
        pool.submit(lambda: (time.sleep(0.5), silent.signal(signal.SIGCONT)))
        for _ in range(2):
            assert together(lambda body: fleet.healthy.ask(body).tokens, bystanders) == expected
        post(f"{silent.url}/abort_request", {"abort_all": True})
        assert [leg.result().text for leg in on_prefill if '"type":"length"' in leg.result().text] == []


def test_small_holds_take_only_their_pages_and_maintenance_goes_on(fleet, answers):
    decode = fleet.decode
    fleet.silent.prefill.signal(signal.SIGSTOP)
    bodies = [greedy(prompt(4, i), rid=f"small-{i}", **fleet.silent.room()) for i in range(120)]
    with ThreadPoolExecutor(120) as pool:
        replies = pool.map(lambda body: send(decode, body), bodies)
        assert eventually(lambda: busy(decode) > 400, 10)
        administer(decode, "abort_request", {"abort_all": True})
        assert len(list(replies)) == 120
    assert fleet.healthy.ask(greedy(prompt(900))).status == 200
    assert held(decode) > 400  # so it was served while they were held

    weights = {"model_path": str(home.model_folder("llama"))}
    assert administer(decode, "flush_cache", {}) == 200
    assert administer(decode, "update_weights_from_disk", weights) == 200
    assert fleet.healthy.ask(HONEST["one page"]).tokens == answers["one page"]


@full
def test_memory_is_released_when_the_holds_have_ended(fleet):
    fleet.silent.prefill.signal(signal.SIGSTOP)
    assert send(fleet.decode, greedy(prompt(100), **fleet.silent.room())).status == 500
    assert held(fleet.decode) == 100
    for step in ("release", "resume"):
        assert administer(fleet.decode, f"{step}_memory_occupation", {"tags": ["kv_cache"]}) == 200
        assert held(fleet.decode) == 0


@full
def test_prefill_writes_nothing_for_a_decode_whose_lease_has_lapsed(fleet):
    """A frozen decode asks for no fence, so only the lease can stop this write."""
    body = greedy(prompt(50), **fleet.silent.room())
    with ThreadPoolExecutor(1) as pool:
        on_decode = pool.submit(send, fleet.decode, body)
        time.sleep(2)
        fleet.decode.signal(signal.SIGSTOP)
        try:
            time.sleep(16)
            on_prefill = send(fleet.silent.prefill, body)
        finally:
            fleet.decode.signal(signal.SIGCONT)
        assert (on_prefill.status, "silent for too long" in on_prefill.text) == (500, True)
        assert on_decode.result().status == 500


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_write_that_stalls_past_every_time_out_reaches_no_new_owner(release):
    """Each decode's bystanders come through a prefill of their own, and between them use nearly every free page."""
    with Cluster(release) as cluster:
        pools = "--max-total-tokens 1400"
        healthy = cluster.worker("prefill", pools)
        stock, guarded = (
            Pair(cluster.worker("prefill", pools, launcher=launcher), cluster.worker("decode", launcher=launcher))
            for launcher in (STOCK, GUARD)
        )
        cluster.wait()
        bystanders = [greedy(prompt(280, i), 60) for i in range(4)]

        def wrong_answers(pair):
            other = Pair(healthy, pair.decode)
            expected = [other.ask(body).tokens for body in bystanders]
            landed = time.monotonic() + LONG_STALL_S + 2

            def keep_asking(i):
                answers = []
                while time.monotonic() < landed:
                    answers.append(other.ask(bystanders[i]).tokens)
                return sum(answer != expected[i] for answer in answers)

            with ThreadPoolExecutor(1) as pool:
                pool.submit(pair.legs, greedy(prompt(500, first=Fault.STALL_KV_LONG), rid="stalled"), timeout=90)
                time.sleep(2)
                post(f"{pair.decode.url}/abort_request", {"rid": "stalled"})
                return sum(together(keep_asking, range(4)))

        assert wrong_answers(stock) > 0
        assert wrong_answers(guarded) == 0
        assert eventually(lambda: holds(guarded.decode, "confirmed") == 1, 10)
        assert metric(guarded.decode.url, "sglang_guard_holds_total") == 1


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_write_that_prefill_can_never_confirm_is_held_until_the_time_out(release, answers):
    """Prefill stays healthy and keeps its lease. SGLang fails the decode's session until a probe has reached it."""
    pool = "--max-total-tokens 4096"
    probes = {"SGLANG_ENABLE_FAILED_SESSION_PROBE": "1", "SGLANG_FAILED_SESSION_PROBE_INTERVAL_S": "1"}
    with Cluster(release, env=probes) as cluster:
        pair = Pair(cluster.worker("prefill", pool), decode := cluster.worker("decode", pool))
        cluster.wait()
        began = time.monotonic()
        assert [leg.status for leg in pair.legs(greedy(prompt(100, first=Fault.FAIL_KV)))] == [500, 500]
        assert eventually(lambda: "recovered via probe" in pair.prefill.log(), 15)
        assert pair.ask(HONEST["one page"]).tokens == answers["one page"]
        assert held(decode) == 100

        assert eventually(lambda: not held(decode), 45)
        assert 30 <= time.monotonic() - began < 45
        assert [holds(decode, how) for how in ("timed_out", "lease_expired", "confirmed")] == [1, 0, 0]
        assert eventually(lambda: not busy(decode) and not busy(pair.prefill), 10)
        assert pair.ask(HONEST["one page"]).tokens == answers["one page"]
