"""Scrub, digest and held pages. test_fleet.py shows stock leaking from the same faults."""

import functools
import json
import signal
import time
from types import SimpleNamespace

import pytest
import requests

from sglang_guard.policy.exchange import Notice
from tests.e2e.checks import BYTES, cancel, digests, handoffs, states, status
from tests.lab.cluster import stranger
from tests.lab.cluster.client import Pair, busy, eventually, greedy, metric, post, prompt, together, used
from tests.lab.cluster.processes import Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault

ONCE = [Fault.TEAR_LAYER, Fault.LOSE_PAGE, Fault.SWAP_PAGES, Fault.FLIP_BIT]
PREFILL = "--guard-pool clamp --guard-kv-digest on"
LIMIT = 342  # a quarter of decode's pool


@pytest.fixture(scope="module", params=[pytest.param("0.5.18", marks=pytest.mark.full), "1.0.1"])
def fleet(request):
    env = {**scenarios.IMPATIENT, "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "2"}
    with Cluster(request.param, env=env) as cluster:
        prefill = cluster.worker("prefill", PREFILL)
        decode = cluster.worker("decode", f"{BYTES} --max-total-tokens {4 * LIMIT}")
        observing = "--guard-mode observe --guard-scrub on --guard-write-check off --guard-hold-until confirmed"
        observer = cluster.worker("decode", f"{observing} --admin-api-key made-up")
        router = cluster.router("sglang-router", prefill, decode, flags="--disable-health-check")
        yield SimpleNamespace(
            pair=Pair(prefill, decode), scrubbing=Pair(prefill, observer), router=router, cluster=cluster
        )


def held(decode):
    return metric(decode.url, "sglang_guard_held_pages")


def holds(decode, outcome):
    return metric(decode.url, "sglang_guard_holds_total", outcome=outcome)


def test_honest_requests_get_stocks_answers_and_are_byte_verified(fleet, answers):
    before = digests(fleet.pair.decode, "verified")
    assert scenarios.honest_answers(fleet.pair) == answers
    assert digests(fleet.pair.decode, "verified") == before + scenarios.HONEST_HANDOFFS


def test_with_one_side_off_nothing_counts_as_byte_verified(fleet, answers):
    decode = fleet.scrubbing.decode
    before = digests(decode, "one_side_off")
    assert scenarios.honest_answers(fleet.scrubbing) == answers
    assert digests(decode, "one_side_off") == before + scenarios.HONEST_HANDOFFS
    assert metric(decode.url, "sglang_guard_kv_digests_total") == digests(decode, "one_side_off")


def test_status_gauges_and_log_agree_on_what_is_in_effect(fleet):
    prefill, decode, observer = fleet.pair.prefill, fleet.pair.decode, fleet.scrubbing.decode
    for pair in (fleet.pair, fleet.scrubbing):
        assert pair.ask(greedy(prompt(5))).status == 200
    checks, unused = (
        ["pool", "admission", "receipt", "skip", "weights", "ownership"],
        ["public_prefixes", "write_check_loads", "side_stores"],
    )
    writes = ["write_check", "write_check_restores"]
    for worker, expected in {
        prefill: {"active": [*checks, "hold_pages", "kv_digest", "tenants"], "off": ["scrub", *writes, *unused]},
        decode: {"active": [*checks, "hold_pages", "scrub", "kv_digest", "tenants", *writes], "off": unused},
        observer: {
            "observing": checks,
            "active": ["hold_pages", "scrub", "tenants"],
            "off": ["kv_digest", *writes, *unused],
        },
    }.items():
        assert states(worker) == {name: state for state, names in expected.items() for name in names}
        line = f"sglang-guard protections: {json.dumps(status(worker)['protections'])}"
        assert eventually(lambda worker=worker, line=line: line in worker.log(), 10)
        for name, state in states(worker).items():
            gauge = functools.partial(metric, worker.url, "sglang_guard_protection", protection=name)
            assert gauge(state=state) == gauge() == 1
    for worker, comparable in ((decode, True), (observer, False)):
        known = {each["address"]: each["bytes_comparable"] for each in status(worker)["prefills"]}
        assert known[f"127.0.0.1:{prefill.bootstrap_port}"] is comparable
    assert status(prefill)["kv_layout"] == status(decode)["kv_layout"] != status(observer)["kv_layout"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", [Fault.LOSE_KV, Fault.LOSE_LAYER, *ONCE], ids=lambda fault: fault.name)
def test_damaged_bytes_are_refused_before_any_token(fleet, fault, stream):
    before = digests(fleet.pair.decode, "mismatch"), handoffs(fleet.pair.decode, "kv_digest")
    reply = fleet.pair.ask(greedy(prompt(80, stream, fault), stream=stream))
    assert (reply.verdict, "KV bytes differ" in reply.text, reply.has_tokens) == (500, True, False)
    after = digests(fleet.pair.decode, "mismatch"), handoffs(fleet.pair.decode, "kv_digest")
    assert after == (before[0] + 1, before[1] + 1)


def test_the_routers_retry_hides_a_flipped_bit(fleet):
    body, before = greedy(prompt(80, "routed", Fault.FLIP_BIT)), digests(fleet.pair.decode, "mismatch")
    assert post(f"{fleet.router.url}/generate", body).tokens == fleet.pair.ask(body).tokens
    assert digests(fleet.pair.decode, "mismatch") == before + 1


def test_no_false_alarm_under_load(fleet):
    before = digests(fleet.pair.decode, "verified")
    together(lambda i: fleet.pair.ask(greedy(prompt(5 + 7 * (i % 30), i % 40), 2), timeout=120).tokens, range(120))
    assert digests(fleet.pair.decode, "verified") == before + 120


@pytest.mark.parametrize("path", ["every write lost", "transfer skipped"])
def test_scrubbed_pages_say_nothing_of_earlier_tenants(fleet, path):
    outputs = []
    for tenant in ("aster", "birch"):
        fleet.scrubbing.fill(tenant)
        body = greedy(prompt(400, first=Fault.LOSE_KV), 8, return_logprob=True, rid=f"same-{path}")
        if path == "every write lost":
            reply = fleet.scrubbing.ask(body)
        else:
            body |= {"bootstrap_host": "2.2.2.2", "bootstrap_room": 7}
            reply = post(f"{fleet.scrubbing.decode.url}/generate", body)
        outputs.append((reply.tokens, reply.json()["meta_info"]["output_token_logprobs"][1:]))
    assert outputs[0] == outputs[1]


def test_a_tenant_who_cancels_in_a_loop_refuses_nobody(fleet, answers):
    decode, confirmed = fleet.pair.decode, holds(fleet.pair.decode, "confirmed")
    for _ in range(6):
        assert eventually(lambda: not busy(decode), 10)
        cancel(fleet.pair, 500)
        assert fleet.pair.ask(scenarios.HONEST["one page"]).tokens == answers["one page"]
    assert eventually(lambda: holds(decode, "confirmed") == confirmed + 6, 10)
    assert (held(decode), metric(decode.url, "sglang_guard_rejections_total", reason="held_limit")) == (0, 0)


def test_a_request_that_reaches_prefill_after_its_fence_is_not_written(fleet):
    room = fleet.pair.room()
    assert stranger.tell(
        fleet.pair.prefill.address, fleet.pair.prefill.bootstrap_port, Notice([room["bootstrap_room"]])
    )
    time.sleep(0.5)
    before = handoffs(fleet.pair.decode, "verified")
    legs = fleet.pair.legs(greedy(prompt(50), **room))
    assert ([leg.status for leg in legs], handoffs(fleet.pair.decode, "verified")) == ([500, 500], before)


def freeze_schedulers(prefill, number):
    for process in prefill.family()[1:]:
        process.send_signal(number)


def test_pages_stay_held_up_to_a_bound_until_prefill_confirms(fleet, answers):
    prefill, decode = fleet.pair.prefill, fleet.pair.decode
    other = Pair(fleet.cluster.worker("prefill", PREFILL), decode)
    fleet.cluster.wait()
    assert eventually(lambda: not busy(decode), 10)
    freeze_schedulers(prefill, signal.SIGSTOP)
    try:
        statuses = [cancel(fleet.pair, 200).status for _ in range(2)]
        refused = post(f"{decode.url}/generate", greedy(prompt(9), **fleet.pair.room()))
        assert (statuses, refused.status, "held" in refused.text) == ([500, 500], 503, True)
        assert (held(decode), metric(decode.url, "sglang_guard_held_pages_limit")) == (400, LIMIT)
        # This is long after SGLang's own time-out. By its own count it has not freed them.
        assert other.ask(greedy(prompt(5), 20)).status == 200  # 0.5.18 refreshes that count every 15 steps
        assert 400 <= used(decode) <= 400 + 5 + 20
    finally:
        other.prefill.stop()
        freeze_schedulers(prefill, signal.SIGCONT)
    assert eventually(lambda: held(decode) == 0 and not busy(decode), 20)
    assert fleet.pair.ask(scenarios.HONEST["one page"]).tokens == answers["one page"]


@pytest.mark.full
def test_without_a_limit_silence_frees_nothing_but_an_operator_or_a_death_does(fleet):
    prefill, decodes = fleet.cluster.worker("prefill", PREFILL), [fleet.scrubbing.decode, fleet.pair.decode]
    fleet.cluster.wait()
    pairs = [Pair(prefill, decode) for decode in decodes]
    assert [pair.ask(greedy(prompt(5))).status for pair in pairs] == [200, 200]
    prefill.signal(signal.SIGSTOP)
    replies = together(
        lambda pair: post(f"{pair.decode.url}/generate", greedy(prompt(400), **pair.room()), timeout=120), pairs
    )
    assert [(reply.status, "Lost connection" in reply.text) for reply in replies] == [(500, True)] * 2
    assert [held(decode) for decode in decodes] == [400, 400]  # past the bound
    assert eventually(lambda: holds(decodes[1], "lease_expired") == 1, 30)
    time.sleep(2)
    assert [held(decode) for decode in decodes] == [400, 0]

    url, admin = f"{decodes[0].url}/guard/release?prefill=", {"Authorization": "Bearer made-up"}
    assert requests.post(f"{url}nowhere", headers=admin).status_code == 400
    assert requests.post(f"{url}127.0.0.1:{prefill.bootstrap_port}").status_code == 401
    assert requests.post(f"{url}127.0.0.1:{prefill.bootstrap_port}", headers=admin).status_code == 202
    assert eventually(lambda: holds(decodes[0], "released") == 1, 20)

    prefill.signal(signal.SIGCONT)
    assert pairs[0].ask(greedy(prompt(5))).status == 200
    prefill.signal(signal.SIGSTOP)
    cancel(pairs[0], 100)
    prefill.stop()
    assert eventually(lambda: holds(decodes[0], "prefill_gone") == 1, 30)
    assert eventually(lambda: not any(held(decode) or busy(decode) for decode in decodes), 10)
