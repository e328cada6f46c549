"""One decode and two prefills, of which one is cut off: it keeps running, and its packets are dropped."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab.cluster.client import Pair, busy, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster.network import Network
from tests.lab.cluster.processes import Cluster

pytestmark = pytest.mark.full
POOL = 4096
ROOMS, LENGTH, WITHIN_BOUND = 8, 440, 2


@pytest.fixture
def fleet():
    with Network() as network, Cluster("1.0.1") as cluster:
        hosts = [network.host() for _ in range(3)]
        distant, healthy, decode = (
            cluster.worker(role, f"--max-total-tokens {POOL}", host=host)
            for role, host in zip(("prefill", "prefill", "decode"), hosts, strict=True)
        )
        cluster.wait()
        yield hosts[0], Pair(distant, decode), Pair(healthy, decode)


def send(worker, body):
    return post(f"{worker.url}/generate", body, timeout=90)


def test_a_prefill_that_is_cut_off_stops_nobody_and_writes_nothing_when_it_is_back(fleet):
    host, distant, healthy = fleet
    decode = healthy.decode
    bystanders = [greedy(prompt(900, i), 30) for i in range(4)]  # together they take most of the pool
    expected = together(lambda body: healthy.ask(body).tokens, bystanders)
    small_answer = healthy.ask(small := greedy(prompt(50))).tokens
    assert distant.ask(bystanders[0]).tokens == expected[0]

    def send_from_its_own_host(body):
        with host.entered():
            return send(distant.prefill, body)

    bodies = [greedy(prompt(LENGTH, i), **distant.room()) for i in range(ROOMS)]
    with ThreadPoolExecutor(2 * ROOMS) as pool:
        on_decode = [pool.submit(send, decode, body) for body in bodies]
        assert eventually(lambda: busy(decode) >= ROOMS * LENGTH, 20)
        time.sleep(1)  # for the addresses of those pages to reach prefill
        host.cut_off()
        cut_at = time.monotonic()
        assert post(f"{distant.prefill.url}/flush_cache", {}, timeout=1).text == ""  # not even a refusal

        assert eventually(lambda: metric(decode.url, "sglang_guard_held_pages") == ROOMS * LENGTH, 25)
        assert healthy.ask(small).tokens == small_answer
        assert metric(decode.url, "sglang_guard_held_pages") == ROOMS * LENGTH  # so it did not wait for them
        assert healthy.ask(bystanders[0], timeout=45).tokens == expected[0]
        assert time.monotonic() - cut_at < 45
        assert [leg.result().status for leg in on_decode] == [500] * ROOMS
        assert eventually(lambda: metric(decode.url, "sglang_guard_held_pages") == WITHIN_BOUND * LENGTH, 5)
        ended = [metric(decode.url, "sglang_guard_holds_total", outcome=how) for how in ("lease_expired", "timed_out")]
        assert ended == [ROOMS - WITHIN_BOUND, 0]

        # Prefill has the addresses. It gets half of the requests just before it is back, and half just after.
        on_prefill = [pool.submit(send_from_its_own_host, body) for body in bodies[::2]]
        time.sleep(2)
        answers = pool.submit(lambda: [together(lambda b: healthy.ask(b).tokens, bystanders) for _ in range(3)])
        assert eventually(lambda: busy(decode) > POOL / 2, 20)
        host.reconnect()
        on_prefill += [pool.submit(send, distant.prefill, body) for body in bodies[1::2]]
        assert answers.result() == [expected] * 3
        replies = [leg.result() for leg in on_prefill]
        assert [reply for reply in replies if not reply.text or '"type":"length"' in reply.text] == []

    assert together(lambda body: distant.ask(body).tokens, bystanders) == expected
    assert eventually(lambda: not any(map(busy, (distant.prefill, healthy.prefill, decode))), 10)
