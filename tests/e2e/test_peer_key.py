"""The exchange between the legs, on workers whose API keys are equal, differ, or are missing on one side."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from sglang_guard.inspect.status import State, Status
from sglang_guard.policy.exchange import Notice
from tests.lab.cluster import stranger
from tests.lab.cluster.client import Pair, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster.processes import Cluster, free_port
from tests.lab.faults.injected import Fault

pytestmark = pytest.mark.full
OLD, NEW = "made-up-old-key", "made-up-new-key"
ROOMY = "--max-total-tokens 2048"
WORDS = "A stranger's own words."


def start(cluster, role, key, flags="", **options):
    worker = cluster.worker(role, f"{ROOMY} {flags}" + (f" --api-key {key}" if key else ""), **options)
    worker.headers = {"Authorization": f"Bearer {key}"} if key else {}
    return worker


def status(worker):
    return Status.read(requests.get(f"{worker.guard_url}/guard/status", headers=worker.headers).json())


def legs(prefill, decode, first=None):
    body = greedy(prompt(100, first=first), **Pair(prefill, decode).room())
    replies = together(lambda leg: post(f"{leg.url}/generate", body, headers=leg.headers), [prefill, decode])
    return [reply.status for reply in replies]


def strangers_notice(prefill, decode):
    """Whether a notice without a key is heard, and prefill's answer to the request that it names."""
    body = greedy(prompt(100), **Pair(prefill, decode).room())
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, f"{prefill.url}/generate", body, headers=prefill.headers)
        is_heard = bool(
            stranger.tell(prefill.address, prefill.bootstrap_port, Notice([body["bootstrap_room"]], 400, WORDS))
        )
        if not is_heard:
            post(f"{decode.url}/generate", body, headers=decode.headers)
        return is_heard, reply.result()


def all_is_in_effect(prefill, decode):
    assert [legs(prefill, decode, first) for first in (None, Fault.PREFILL_REJECTS)] == [[200, 200], [400, 400]]
    # Pages that decode has reserved, for a request that prefill then refuses.
    body = greedy(prompt(100, first=Fault.PREFILL_REJECTS), **Pair(prefill, decode).room())
    before = metric(decode.guard_url, "sglang_guard_holds_total", outcome="confirmed")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, f"{decode.url}/generate", body, headers=decode.headers)
        assert not eventually(reply.done, 2)
        assert post(f"{prefill.url}/generate", body, headers=prefill.headers).status == reply.result().status == 400
    assert eventually(lambda: metric(decode.guard_url, "sglang_guard_holds_total", outcome="confirmed") > before, 10)
    assert status(decode).state("hold_pages") is State.ACTIVE


@pytest.mark.parametrize("front_end", ["http", "rust"])
def test_a_key_is_added_and_then_rotated(front_end):
    with Cluster("1.0.1", front_end=front_end) as cluster:
        prefill, decode = start(cluster, "prefill", None), start(cluster, "decode", OLD)
        cluster.wait()
        all_is_in_effect(prefill, decode)
        answer, reply = strangers_notice(prefill, decode)
        assert (answer, reply.status, WORDS in reply.text + decode.log() + prefill.log()) == (True, 400, False)

        prefill.stop()
        prefill = start(cluster, "prefill", OLD)
        cluster.wait()
        all_is_in_effect(prefill, decode)
        answer, reply = strangers_notice(prefill, decode)
        assert (answer, reply.status) == (False, 200)

        for key in (NEW, None):
            decode.stop()
            decode = start(cluster, "decode", key)
            cluster.wait()
            foreseen = status(decode).beside([status(prefill)]).state("hold_pages")
            assert foreseen is (State.ACTIVE if key else State.UNAVAILABLE)
            assert [legs(prefill, decode) for _ in range(3)] == [[200, 200]] * 3
            assert eventually(lambda d=decode: "--api-key" in status(d).protections["hold_pages"].reason, 10)
            assert decode.log().count("neither hears of the other's refusals") == 1


def test_only_the_first_node_of_a_worker_needs_the_key():
    with Cluster("1.0.1", env={"SGLANG_CPU_OMP_THREADS_BIND": "0"}) as cluster:
        flags = f"--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()} --node-rank"
        prefill = start(cluster, "prefill", OLD, f"{flags} 0")
        cluster.launch("prefill", f"{ROOMY} {flags} 1 --disaggregation-bootstrap-port {prefill.bootstrap_port}")
        decode = start(cluster, "decode", OLD, "--tp-size 2", env={"SGLANG_CPU_OMP_THREADS_BIND": "0|1"})
        cluster.wait()
        all_is_in_effect(prefill, decode)
