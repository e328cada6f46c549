import asyncio

import pytest

from sglang_guard.config import Settings
from sglang_guard.engine import peer_key
from sglang_guard.engine.hooks import run
from sglang_guard.engine.peer_routes import Route

KEY = "made-up-key"
MESSAGE = "/notices", {"after": "1"}, b'{"rooms": [1]}'


@pytest.fixture
def become(monkeypatch):
    def become(api_key):
        monkeypatch.setattr(run, "_current", run.Run(settings=Settings(), peer_key=peer_key.derive(api_key)))

    return become


def answer(authorization, path, query, body):
    async def handler(given):
        if "rooms" not in given:
            raise ValueError(given)

    return asyncio.run(Route("POST", path, handler).answer(query, body, authorization))


@pytest.mark.parametrize(
    ("sender", "prefill", "status"),
    [(KEY, KEY, 204), (None, None, 204), (KEY, None, 204), (None, KEY, 401), ("another", KEY, 401)],
)
def test_a_prefill_with_a_key_hears_only_workers_with_that_key(become, sender, prefill, status):
    become(sender)
    proof = peer_key.headers(*MESSAGE).get("Authorization", "")
    become(prefill)
    found, headers, _ = answer(proof, *MESSAGE)
    assert (found, peer_key.is_refusal(headers)) == (status, status == 401)


def test_what_travels_holds_no_key_and_is_good_for_no_other_message(become):
    become(KEY)
    path, query, body = MESSAGE
    proof = peer_key.headers(*MESSAGE)["Authorization"]
    assert (KEY in proof, run.current().peer_key in proof) == (False, False)
    others = [("/fences", query, body), (path, {"after": "0"}, body), (path, query, b'{"rooms": [2]}')]
    assert [answer(proof, *other)[0] for other in others] == [401] * 3
    assert [answer(odd, *MESSAGE)[0] for odd in (f"Bearer {KEY}", "\udcff é")] == [401] * 2


def test_an_error_quotes_nothing(become):
    become(None)
    status, _, text = answer("", "/notices", {}, b'{"words": "of the sender"}')
    assert (status, "sender" in text) == (400, False)
