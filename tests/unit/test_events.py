import json

from sglang_guard import events
from sglang_guard.policy.handoff import RESULTS
from sglang_guard.policy.receipt import Passed
from sglang_guard.policy.refusal import Cause, Refusal


def test_a_refusal_is_one_line_whatever_the_client_sent(caplog):
    events.report(Refusal(Cause.TOO_LONG, prompt=700), True, 'a"\n\x1b[2J' + "x" * 999, 7, "p\r:1")
    (line,) = caplog.messages
    assert line.isprintable()
    fields = json.loads(line.removeprefix("sglang_guard refusal "))
    assert len(fields.pop("request_id")) == 128
    assert fields == {
        "reason": "too_long",
        "enforced": True,
        "room": 7,
        "peer": "p\r:1",
        "counts": {"prompt": 700},
    }


def test_every_bad_verdict_is_a_known_reason():
    assert set(RESULTS) - set(events.REASONS) == {passed.label for passed in Passed}
