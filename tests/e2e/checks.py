"""What every shape must pass."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from sglang_guard.policy.releases import TESTED
from tests.lab import scenarios
from tests.lab.client import busy, eventually, greedy, metric, post, prompt
from tests.lab.faults import Fault

BYTES = "--guard-write-check on --guard-scrub on --guard-kv-digest on"
PAGED = "--page-size 16 --chunked-prefill-size 64"
EVERY_RELEASE = [*(pytest.param(release, marks=pytest.mark.full) for release in TESTED[:-1]), TESTED[-1]]


def status(worker):
    return requests.get(f"{worker.url}/guard/status").json()


def states(worker):
    return {name: protection["state"] for name, protection in status(worker)["protections"].items()}


def handoffs(decode, result):
    return metric(decode.url, "sglang_guard_handoffs_total", result=result)


def digests(decode, result):
    return metric(decode.url, "sglang_guard_kv_digests_total", result=result)


def cancel(pair, length):
    """Send decode's leg alone, and abort it once it has pages, so that prefill has their addresses."""
    body = greedy(prompt(length), rid=secrets.token_hex(), **pair.room())
    before = used(pair.decode)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, f"{pair.decode.url}/generate", body)
        if shows_load(pair.decode):
            assert eventually(lambda: used(pair.decode) > before or reply.done(), 20)
        else:
            time.sleep(1)
        post(f"{pair.decode.url}/abort_request", {"rid": body["rid"]})
        return reply.result()


def shows_load(worker):
    """0.5.18 and a pipeline do not update their load while they only wait for transfers."""
    return not (worker.name.startswith("0.5.18") or "--pp-size" in worker.child.args)


def used(worker):
    return sum(load["num_used_tokens"] for load in requests.get(f"{worker.url}/v1/loads").json()["loads"])


def exercise(pair, answers, faults=()):
    before = handoffs(pair.decode, "verified"), metric(pair.decode.url, "sglang_guard_rejections_total")
    assert scenarios.honest_answers(pair) == answers
    assert handoffs(pair.decode, "verified") == before[0] + scenarios.HONEST_HANDOFFS
    assert metric(pair.decode.url, "sglang_guard_rejections_total") == before[1]
    for fault, refusal in [
        (Fault.CUT_PROMPT, 400),
        (Fault.PREFILL_REJECTS, 400),
        (Fault.DECODE_REJECTS, 400),
        (Fault.GARBLE_RECEIPT, 500),
        *faults,
    ]:
        for stream in (False, True):
            reply = pair.ask(greedy(prompt(100, stream, fault), stream=stream))
            assert (reply.status, reply.seconds < 10) == (refusal, True), (fault, reply)
    confirmed = metric(pair.decode.url, "sglang_guard_holds_total", outcome="confirmed")
    assert eventually(lambda: not busy(pair.decode), 10)
    cancel(pair, 100)
    assert eventually(lambda: metric(pair.decode.url, "sglang_guard_holds_total", outcome="confirmed") > confirmed, 20)
    assert pair.ask(greedy(prompt(70, "one")), greedy(prompt(70, "another"))).status == 500
    assert pair.ask(greedy(prompt(200, "longer")), greedy(prompt(40, "shorter"))).status == 400
    assert pair.ask(scenarios.HONEST["one page"]).tokens == answers["one page"]
    assert eventually(lambda: not busy(pair.decode) and not busy(pair.prefill), 5)
