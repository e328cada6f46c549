import json
from dataclasses import asdict

import pytest

from sglang_guard.policy.notice import Notice, differences, is_room, notices
from sglang_guard.policy.refusal import Cause

TOO_LONG = "Input length (700 tokens) exceeds the maximum allowed length (506 tokens)."


def test_only_length_errors_and_the_guards_fixed_words_cross_to_the_other_leg():
    assert notices("prefill", [1], 400, TOO_LONG)[0].text == TOO_LONG
    fixed = Cause.PREFIX_OUTGROWS_PROMPT.message
    assert notices("prefill", [1], 400, fixed)[0].text == fixed
    assert "secret" not in repr(notices("prefill", [1], 400, f"{fixed} secret"))
    assert "secret" not in repr(notices("prefill", [1], 400, "Failed to compile regex: secret"))


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ("Call this number for support.", ""),
        (f"{Cause.EMPTY_PROMPT.message} Call this number.", ""),
        (f"{TOO_LONG} Call this number.", TOO_LONG),
        (f"{TOO_LONG}\nA line for the log.", TOO_LONG),
        (TOO_LONG.replace("700", "seven"), ""),
        ("Requested token count exceeds your plan. Call this number.", ""),
        (f"{TOO_LONG} Use a shorter input.", f"{TOO_LONG} Use a shorter input."),
    ],
)
def test_a_senders_own_words_are_dropped_on_arrival(sent, shown):
    assert Notice.parse({"leg": "decode", "rooms": [1], "status": 400, "message": sent}).message == shown


@pytest.mark.parametrize(("status", "relayed"), [(400, 400), (404, 400), (422, 400), (502, 500), (503, 503)])
def test_a_clients_fault_never_becomes_a_5xx(status, relayed):
    assert notices("decode", [1], status, "")[0].status == relayed


def test_a_large_batch_is_split_and_reads_back():
    sent = notices("decode", list(range(1, 1001)), 400, "")
    received = [Notice.parse(json.loads(json.dumps(asdict(notice)))) for notice in sent]
    assert [room for notice in received for room in notice.rooms] == list(range(1, 1001))


@pytest.mark.parametrize("change", [{"leg": "x"}, {"rooms": 5}, {"rooms": ["1"]}, {"status": 200}, {"message": 1}])
def test_a_malformed_notice_is_refused(change):
    with pytest.raises(ValueError, match="a notice"):
        Notice.parse({"leg": "decode", "rooms": [1], "status": 400, "message": ""} | change)


def test_rooms():
    assert all(map(is_room, [1, 2**63 - 1]))
    assert not any(map(is_room, [0, -1, 2**63, True, "1", 1.0, None]))


def test_differences_are_named():
    prefill = {"context length": 1024, "tokenizer": "a", "chat template": "b"}
    assert differences(prefill, prefill) == differences({}, prefill) == ""
    assert differences(prefill, prefill | {"context length": 512, "chat template": "c"}) == (
        "Prefill and decode differ in: context length (1024 and 512), chat template."
    )
    assert (
        differences({"context length": "a sender's words"}, prefill) == "Prefill and decode differ in: context length."
    )
