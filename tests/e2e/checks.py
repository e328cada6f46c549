"""What every shape must pass."""

import base64
import io
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from PIL import Image

from sglang_guard.policy.releases import TESTED
from tests.lab.cluster.client import HUNG, busy, eventually, greedy, metric, post, prompt, used
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault

BYTES = "--guard-scrub on --guard-kv-digest on"
PAGED = "--page-size 16 --chunked-prefill-size 64"
TWO_CORES = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
PROMPTLY_S = 2
REFUSED_S = PROMPTLY_S + 2  # decode gives bytes that are late 2 s to land
EVERY_RELEASE = [*(pytest.param(release, marks=pytest.mark.full) for release in TESTED[:-1]), TESTED[-1]]


def picture(colour, size=(56, 56)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return {
        "text": "<|vision_start|><|image_pad|><|vision_end|>What is this?",
        "image_data": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        "sampling_params": {"temperature": 0, "max_new_tokens": 6},
    }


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


def is_idle(*workers):
    return eventually(lambda: not any(map(busy, workers)), 10)


def serves_honestly(pair, answers):
    before = handoffs(pair.decode, "verified"), metric(pair.decode.url, "sglang_guard_rejections_total")
    assert scenarios.honest_answers(pair) == answers
    assert handoffs(pair.decode, "verified") == before[0] + scenarios.HONEST_HANDOFFS
    assert metric(pair.decode.url, "sglang_guard_rejections_total") == before[1]


def refuses(pair, refusal, body, decode_body=None, within=REFUSED_S, patience=10):
    """Decode's reply. A fault is knowable once the first leg has ended, and the other has `within` from then."""
    prefill, decode = pair.legs(body, decode_body, timeout=patience)
    assert (decode.verdict, decode.has_tokens) == (refusal, False), (body["input_ids"][0], decode)
    assert prefill.status != HUNG
    assert abs(decode.seconds - prefill.seconds) < within, (body["input_ids"][0], prefill, decode)
    return decode


def refuses_faults(pair, faults=(), length=100, streams=(False, True), **limits):
    """`faults` has further ones, each with its status."""
    for fault, refusal in [
        (Fault.CUT_PROMPT, 400),
        (Fault.PREFILL_REJECTS, 400),
        (Fault.DECODE_REJECTS, 400),
        (Fault.GARBLE_RECEIPT, 500),
        *faults,
    ]:
        for stream in streams:
            refuses(pair, refusal, greedy(prompt(length, stream, fault), stream=stream), **limits)
    refuses(pair, 500, greedy(prompt(length, "one")), greedy(prompt(length, "another")), **limits)
    refuses(pair, 400, greedy(prompt(2 * length, "longer")), greedy(prompt(length // 2, "shorter")), **limits)


def holds_until_confirmed(pair):
    assert eventually(lambda: not busy(pair.decode), 10)
    confirmed = metric(pair.decode.url, "sglang_guard_holds_total", outcome="confirmed")
    cancel(pair, 100)
    assert eventually(lambda: metric(pair.decode.url, "sglang_guard_holds_total", outcome="confirmed") > confirmed, 20)


def recovers(pair, answers):
    """It still serves, and every page is back."""
    assert pair.ask(scenarios.HONEST["one page"]).tokens == answers["one page"]
    assert eventually(lambda: not busy(pair.decode) and not busy(pair.prefill), 5)


def exercise(pair, answers, faults=(), within=10, **options):
    serves_honestly(pair, answers)
    refuses_faults(pair, faults, within=within, **options)
    holds_until_confirmed(pair)
    recovers(pair, answers)


def write_checks(worker, result, copy="handoff"):
    return metric(worker.url, "sglang_guard_write_checks_total", copy=copy, result=result)


def depends_on_the_neighbour(pair, body):
    outputs = []
    for tenant in ("aster", "birch"):
        pair.fill(tenant)
        outputs.append(pair.ask(body).tokens)
    return outputs[0] != outputs[1]
