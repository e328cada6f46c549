"""Pages of 16, chunks, overlap, lpm, batched tokenizing, a decode cache, few metadata rows, scrub and digest."""

import re

import pytest
import requests

from tests.e2e.checks import BYTES, EVERY_RELEASE, PAGED, digests, exercise, handoffs
from tests.lab.cluster.client import Pair, greedy, prompt, together
from tests.lab.cluster.processes import Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault


@pytest.fixture(scope="module", params=EVERY_RELEASE)
def pair(request, answers):
    flags = f"{BYTES} {PAGED} --schedule-policy lpm --enable-dynamic-batch-tokenizer --max-running-requests 4"
    with Cluster(request.param, overlap=True, env={"GUARD_LAB_SHIMS": "streams"}) as cluster:
        prefill = cluster.worker("prefill", f"{flags} --guard-pool clamp")
        decode = cluster.worker("decode", f"{flags} --max-total-tokens 1056 --disaggregation-decode-enable-radix-cache")
        cluster.wait()
        yield Pair(prefill, decode)


def test_honest_and_bad(pair, answers):
    exercise(pair, answers, [(Fault.LOSE_KV, 500)])
    assert digests(pair.decode, "verified") == handoffs(pair.decode, "verified")


def test_a_prefix_that_decode_holds_is_allowed_for_and_not_scrubbed(pair):
    stem = prompt(96, "held")
    first = pair.ask(greedy(stem + prompt(10)))
    assert pair.ask(greedy(stem + prompt(10))).tokens == first.tokens
    assert pair.ask(greedy(stem + prompt(20)), greedy(stem + prompt(40), rid="held")).status == 400
    assert re.search(r'"held".*"held": 96, "reserved": 40, "sent": 20', pair.decode.log())


def test_a_prefix_longer_than_prefills_prompt_is_a_400_and_no_hang(pair):
    stem = prompt(96, "outgrown")  # as when prefill truncates, or its session has a shorter history
    pair.ask(greedy(stem + prompt(10)))
    for _ in range(10):  # on 1.0.1, SGLang's own message to decode could overtake the notice
        legs = pair.legs(greedy(stem[:40]), greedy(stem + prompt(20)), timeout=3)
        assert [leg.status for leg in legs] == [400, 400]


def test_nothing_of_a_refused_hand_off_is_cached(pair):
    mine, theirs = greedy(prompt(96, "mine"), rid="mine"), greedy(prompt(96, "theirs"))
    for _ in range(2):
        assert pair.ask(theirs, mine).status == 500
    assert re.findall(r'"mine".*"held": (\d+)', pair.decode.log()) == ["0", "0"]


def test_the_limit_is_the_longest_prompt_that_prefill_can_schedule(pair):
    limit = requests.get(f"{pair.prefill.url}/guard/status").json()["input_limit_tokens"]
    statuses = [pair.ask(greedy(prompt(length), 2), timeout=10).status for length in (limit, limit + 1)]
    assert (limit, statuses) == (480, [200, 400])


@pytest.mark.full
def test_reused_rows_raise_no_false_alarm(pair):
    before = handoffs(pair.decode, "verified")
    replies = together(lambda i: pair.ask(greedy(prompt(3 + i % 5, i % 20), 1), timeout=120).tokens, range(500))
    assert replies == replies[:20] * 25
    assert handoffs(pair.decode, "verified") == before + 500


def test_a_first_turn_is_served_or_refused_at_once(pair, answers):
    session = scenarios.open_session(pair.prefill, pair.decode)
    reply = pair.ask(scenarios.HONEST["one page"] | {"session_params": {"id": session}})
    if "cannot disaggregate sessions" in reply.text:
        assert (reply.status, pair.decode.name.startswith(("0.5.18", "0.5.19"))) == (400, True)
    else:
        assert reply.tokens == answers["one page"]
