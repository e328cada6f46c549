"""What every shape must pass."""

from sglang_guard.lab import scenarios
from sglang_guard.lab.client import busy, eventually, greedy, metric, prompt
from sglang_guard.lab.faults import Fault

PAGED = "--page-size 16 --chunked-prefill-size 64"


def handoffs(decode, result):
    return metric(decode.url, "sglang_guard_handoffs_total", result=result)


def exercise(pair, answers, faults=()):
    before = handoffs(pair.decode, "verified"), metric(pair.decode.url, "sglang_guard_rejections_total")
    assert scenarios.honest_answers(pair) == answers
    assert handoffs(pair.decode, "verified") == before[0] + scenarios.HONEST_HANDOFFS
    assert metric(pair.decode.url, "sglang_guard_rejections_total") == before[1]
    for fault, status in [
        (Fault.CUT_PROMPT, 400),
        (Fault.PREFILL_REJECTS, 400),
        (Fault.DECODE_REJECTS, 400),
        (Fault.GARBLE_RECEIPT, 500),
        *faults,
    ]:
        for stream in (False, True):
            reply = pair.ask(greedy(prompt(100, stream, fault), stream=stream))
            assert (reply.status, reply.seconds < 10) == (status, True), (fault, reply)
    assert pair.ask(greedy(prompt(70, "one")), greedy(prompt(70, "another"))).status == 500
    assert pair.ask(greedy(prompt(200, "longer")), greedy(prompt(40, "shorter"))).status == 400
    assert pair.ask(scenarios.HONEST["one page"]).tokens == answers["one page"]
    assert eventually(lambda: not busy(pair.decode) and not busy(pair.prefill), 5)
