"""The roll-out in docs/deploy.md, forwards and back, under traffic through one router."""

import threading
from types import SimpleNamespace

import pytest
import requests

from tests.e2e.checks import cancel, handoffs, states
from tests.lab.cluster.client import Pair, eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults.injected import Fault
from tests.lab.faults.scenarios import IMPATIENT

OBSERVE = "--guard-mode observe"


@pytest.fixture(scope="module")
def fleet():
    with Cluster("0.5.19") as cluster:
        workers = {
            "stock prefill": cluster.worker("prefill", launcher=STOCK),
            "stock decode": cluster.worker("decode", launcher=STOCK),
            "observing prefill": cluster.worker("prefill", OBSERVE),
            "observing decode": cluster.worker("decode", OBSERVE),
            "optional decode": cluster.worker(
                "decode", "--guard-receipts optional --guard-kv-digest on", env=IMPATIENT
            ),
            "prefill": cluster.worker("prefill", "--guard-pool clamp"),
            "decode": cluster.worker("decode"),
        }
        router = cluster.router("sglang-router", workers["stock prefill"], workers["stock decode"])
        yield SimpleNamespace(workers=workers, router=router, pair=lambda *names: Pair(*map(workers.get, names)))


@pytest.mark.full
def test_upgrade_and_rollback_lose_no_request(fleet):
    body, url = greedy(prompt(30)), fleet.router.url
    expected = post(f"{url}/generate", body).tokens
    replies, done = [], threading.Event()

    def traffic():
        while not done.is_set():
            replies.append(post(f"{url}/generate", body))

    def listed():
        return {worker["url"]: worker for worker in requests.get(f"{url}/workers").json()["workers"]}

    def serve_a_while():
        target = len(replies) + 10
        assert eventually(lambda: len(replies) >= target, 20)

    def replace(old, new):
        entry = {"url": new.url, "worker_type": new.role, "bootstrap_port": new.bootstrap_port}
        assert post(f"{url}/workers", entry).status in (200, 202)
        assert eventually(lambda: listed().get(new.url, {}).get("is_healthy"), 30)
        serve_a_while()
        assert requests.delete(f"{url}/workers/{listed()[old.url]['id']}").ok
        assert eventually(lambda: old.url not in listed(), 30)
        serve_a_while()

    steps = [
        ("stock prefill", "observing prefill"),
        ("stock decode", "observing decode"),
        ("observing decode", "decode"),
        ("observing prefill", "prefill"),
    ]
    (thread := threading.Thread(target=traffic)).start()
    try:
        for old, new in [*steps, *(step[::-1] for step in reversed(steps))]:
            replace(fleet.workers[old], fleet.workers[new])
    finally:
        done.set()
        thread.join()
    assert all(reply.tokens == expected for reply in replies)
    for name in ("observing decode", "decode"):
        assert handoffs(fleet.workers[name], "verified") >= 10
    for name in ("observing prefill", "observing decode"):
        assert metric(fleet.workers[name].url, "sglang_guard_would_reject_total") == 0


def test_a_stock_prefill_is_refused_unless_receipts_are_optional(fleet):
    body = greedy(prompt(30))
    refused = fleet.pair("stock prefill", "decode").ask(body)
    assert (refused.status, "sent no receipt" in refused.text) == (500, True)
    lenient = fleet.pair("stock prefill", "optional decode")
    assert lenient.ask(body).tokens == fleet.pair("stock prefill", "stock decode").ask(body).tokens
    assert (handoffs(lenient.decode, "unverified"), handoffs(lenient.decode, "verified")) == (1, 0)
    assert (states(lenient.decode)["receipt"], states(lenient.decode)["kv_digest"]) == ("observing", "unavailable")
    gauge = {"protection": "kv_digest", "state": "unavailable"}
    assert eventually(lambda: metric(lenient.decode.url, "sglang_guard_protection", **gauge), 10)


def test_pages_are_held_for_a_stock_prefill_until_the_time_out(fleet):
    pair = fleet.pair("stock prefill", "optional decode")
    cancel(pair, 100)
    assert eventually(lambda: metric(pair.decode.url, "sglang_guard_holds_total", outcome="timed_out") == 1, 20)
    assert metric(pair.decode.url, "sglang_guard_held_pages") == 0
    assert states(pair.decode)["hold_pages"] == "unavailable"


@pytest.mark.parametrize(("fault", "status"), [(Fault.CUT_PROMPT, 400), (Fault.GARBLE_RECEIPT, 500)])
def test_an_optional_receipt_that_is_there_is_still_judged(fleet, fault, status):
    assert fleet.pair("prefill", "optional decode").ask(greedy(prompt(30, first=fault))).status == status


def test_observe_counts_what_enforce_would_refuse_and_refuses_nothing(fleet):
    pair, stock = (
        fleet.pair("observing prefill", "observing decode"),
        fleet.pair("stock prefill", "stock decode"),
    )
    for body in (
        greedy(prompt(700)),
        greedy(prompt(30, first=Fault.PREFILL_REJECTS)),
        greedy(prompt(700), stream=True),
    ):
        assert [leg.status for leg in pair.legs(body)] == [leg.status for leg in stock.legs(body)]
    assert post(f"{pair.decode.url}/generate", greedy([5], bootstrap_host="2.2.2.2", bootstrap_room=1)).status == 200

    def would(worker, reason):
        return metric(worker.url, "sglang_guard_would_reject_total", reason=reason)

    assert (would(pair.prefill, "too_long"), would(pair.prefill, "engine_rejected")) == (2, 1)
    assert (would(pair.decode, "count_mismatch"), would(pair.decode, "skip")) == (3, 1)
    assert metric(pair.decode.url, "sglang_guard_rejections_total") == 0
    assert '"reason": "count_mismatch", "enforced": false' in pair.decode.log()
    assert "smaller than its context" in pair.prefill.log()
    assert metric(pair.prefill.url, "sglang_guard_enforcing") == 0


@pytest.mark.full
def test_observe_counts_a_prompt_past_the_pool_that_sglang_refuses_itself():
    with Cluster("1.0.1") as cluster:
        prefill = cluster.worker("prefill", f"{OBSERVE} --guard-pool clamp")
        cluster.wait()
        reply = post(f"{prefill.url}/generate", greedy(prompt(700), bootstrap_host="127.0.0.1", bootstrap_room=1))
        assert (reply.status, metric(prefill.url, "sglang_guard_would_reject_total", reason="too_long")) == (400, 1)
