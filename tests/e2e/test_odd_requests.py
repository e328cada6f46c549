"""One request cannot kill a worker or open a breaker: known cases beside stock SGLang, then seeded ones."""

import contextlib
import itertools
import json
import re

import pytest
import requests

from tests.lab.cluster.client import Pair, eventually, greedy, metric, post, together
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import fuzz, odd_requests
from tests.lab.faults.odd_requests import PLAIN

CHAT = "/v1/chat/completions"


def generate(sampling=None, **fields):
    return "/generate", {"text": "rain on", "sampling_params": {"max_new_tokens": 8, **(sampling or {})}, **fields}


def chat(**fields):
    return CHAT, {**PLAIN[CHAT], "max_tokens": 8, "temperature": 0, **fields}


# Each request, with a pattern that its refusal must contain.
REFUSED = {
    "empty text": (generate(text=""), "empty"),
    "an empty item": (("/generate", greedy([[5, 6], []])), "empty"),
    "an empty batch": (generate(text=[]), "empty"),
    "a list for one flag": (generate(return_hidden_states=[False]), "return_hidden_states"),
    "an id past the vocabulary": (("/generate", greedy([5, 60000])), "vocabulary"),
    "a negative id": (("/generate", greedy([5, -1])), "vocabulary"),
    "a placeholder without an image": (("/generate", greedy([5, 1_000_001])), "vocabulary"),
    "a stop id past the vocabulary": (generate({"stop_token_ids": [60000], "min_new_tokens": 2}), "vocabulary"),
    "more top logprobs than tokens": (generate(return_logprob=True, top_logprobs_num=60000), "logprobs"),
    "logprobs from before the prompt": (generate(return_logprob=True, logprob_start_len=-2), "logprob_start_len"),
    "a regex that ends before min_tokens": (chat(regex="(yes|no)", min_tokens=5), "No token satisfies"),
    "the same, sampled": (chat(regex="(yes|no)", min_tokens=5, temperature=1), "No token satisfies"),
    "the same, at the first token": (chat(ebnf='root ::= ""', min_tokens=5, temperature=1), "No token satisfies"),
    "a template argument of SGLang's own": (chat(chat_template_kwargs={"tokenize": False}), "tokenize"),
    "an unknown sampling parameter": (generate({"rain": 1}), "rain"),
    "a schema that is no string": (generate({"json_schema": {"type": "object"}}), "json_schema|a string"),
    "a penalty that overflows": (generate({"repetition_penalty": 1e-40}), "repetition_penalty"),
    "a label that the metrics lack": (generate(custom_labels={"rain": "on"}), "custom_labels"),
    "a label that is not Unicode": (generate(custom_labels={"model_name": "\ud800"}), "Unicode|surrogate"),
    "the id of a health check": (generate(rid="HEALTH_CHECK_rain"), "HEALTH_CHECK"),
}
TOO_MANY_FOR_THE_ROW = generate(return_logprob=True, top_logprobs_num=129)
SERVED = {
    "the last id": ("/generate", greedy([0, odd_requests.VOCABULARY - 1])),
    "a regex that can go on": chat(regex="[a-z]+", min_tokens=5),
    "a regex that ends": chat(regex="(yes|no)"),
    "all the top logprobs that fit": generate(return_logprob=True, top_logprobs_num=128),
    "an adapter's id, which a server without LoRA ignores": generate(lora_id="rain"),
    "a banned token": chat(logit_bias={"7": -1e30}),
}


@pytest.fixture(scope="module", params=["0.5.19", pytest.param("1.0.1", marks=pytest.mark.full)])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(release):
    with fuzz.started(release) as fleet:
        yield fleet


def everywhere(fleet, route, body):
    """The replies of the ordinary server, of prefill's leg and of decode's."""
    return [post(fleet.ordinary.url + route, body), *fleet.pair.legs(body, path=route)]


@pytest.mark.parametrize("case", REFUSED)
def test_the_request_alone_is_refused(fleet, case):
    (route, body), words = REFUSED[case]
    ordinary, _, decode = everywhere(fleet, route, body)  # prefill may have finished its part
    assert (ordinary.status, decode.status) == (400, 400), (ordinary, decode)
    assert re.search(words, ordinary.text)
    assert fleet.damage() == []


def test_refusals_are_counted_and_open_no_breaker(fleet):
    before = metric(fleet.pair.decode.url, "sglang_guard_rejections_total", reason="invalid_request")
    cases = [REFUSED["a regex that ends before min_tokens"][0], REFUSED["a template argument of SGLang's own"][0]]
    replies = together(lambda case: post(fleet.router.url + case[0], case[1]), cases * 12)
    assert {reply.status for reply in replies} == {400}
    assert metric(fleet.pair.decode.url, "sglang_guard_rejections_total", reason="invalid_request") >= before + 12
    assert fleet.damage() == []


def test_only_a_hand_off_limits_top_logprobs(fleet):
    assert [reply.status for reply in everywhere(fleet, *TOO_MANY_FOR_THE_ROW)] == [200, 400, 400]


def test_a_rank_that_prefill_lacks_is_the_clients_fault(fleet):
    assert [reply.status for reply in fleet.pair.legs(generate(disagg_prefill_dp_rank=3)[1])] == [400, 400]


@pytest.mark.parametrize("case", SERVED)
def test_what_stock_serves_is_served(fleet, case):
    assert [reply.status for reply in everywhere(fleet, *SERVED[case])] == [200, 200, 200]


def test_a_whole_number_with_a_point_is_read_as_stock_reads_it(fleet, release):
    status = {"0.5.19": 200, "1.0.1": 400}[release]
    assert [reply.status for reply in everywhere(fleet, *generate({"top_k": 5.0}))] == [status] * 3


def test_the_scores_of_no_labels_are_refused(fleet):
    reply = post(f"{fleet.ordinary.url}/v1/score", {**PLAIN["/v1/score"], "label_token_ids": []})
    assert (reply.status, "label_token_ids" in reply.text) == (400, True)


def replace_turns(server, rid):
    """The reply to a turn that replaces the whole session, or what follows one turn: here, two turns with one id."""
    session = post(f"{server.url}/open_session", {"capacity_of_str_len": 1000}).json()
    for name, parent in (("first", None), ("next", "first"), ("next", "first")):
        turn = greedy([5, 6], 2, rid=name, session_params={"id": session, "rid": parent})
        assert post(f"{server.url}/generate", turn).status == 200
    last = greedy([7, 8], 2, session_params={"id": session, "rid": rid, "replace": True})
    reply = post(f"{server.url}/generate", last, 10)
    post(f"{server.url}/close_session", {"session_id": session})
    return reply


@pytest.mark.parametrize("rid", [None, "first"])
def test_a_turn_can_replace_others(fleet, release, rid):
    assert replace_turns(fleet.ordinary, rid).status == {"0.5.19": 200, "1.0.1": 400}[release]
    assert fleet.damage() == []


def test_logprobs_of_given_ids_can_share_a_batch(fleet):
    given, plain = greedy([5, 6], 40, return_logprob=True, token_ids_logprob=[9]), greedy([7, 8], 40)
    replies = together(lambda body: post(f"{fleet.ordinary.url}/generate", body), [given, plain] * 4)
    assert [len(reply.tokens) for reply in replies] == [40] * 8
    assert [[entry[1] for entry in step] for step in replies[0].json()["meta_info"]["output_token_ids_logprobs"]] == [
        [9]
    ] * 40


@pytest.mark.parametrize("count", [fuzz.BATCH, pytest.param(5000, marks=pytest.mark.full)])
def test_seeded_requests_do_no_damage(fleet, release, count, tmp_path):
    findings = fuzz.campaign(fleet, release, count, release, tmp_path)
    assert not findings.failures, "\n".join(findings.failures[:20])
    assert count / 4 < findings.served < count * 3 / 4  # or the generator no longer reaches both sides of the limits


def test_seeded_requests_name_nothing_outside_the_test(fleet, release, tmp_path):
    generator = odd_requests.Generator(odd_requests.schemas(fleet.ordinary.url, release), tmp_path, release)
    text = json.dumps([body for _, body in itertools.islice(generator, 5000)])
    assert "lora_path" in text
    assert "image_data" in text
    for known in (f"{tmp_path}/missing", "data:image/png", "#/nope"):
        text = text.replace(known, "")
    assert not [word for word in ("/", '_host"', '_port"', '_ipc"', "encoder_urls", "server_url") if word in text]


def ends(worker, send):
    """Whether what `send` does ends this stock worker."""
    with contextlib.suppress(requests.RequestException):
        send()
    return eventually(lambda: "hit an exception" in worker.log(), 30)


@pytest.mark.full
def test_stock_fails_on_chats_and_dies_of_ids_or_no_text():
    with Cluster("1.0.1", launcher=STOCK) as cluster:
        first, second = cluster.worker("ordinary"), cluster.worker("ordinary")
        cluster.wait()
        for case in ("a regex that ends before min_tokens", "a template argument of SGLang's own"):
            assert post(first.url + CHAT, REFUSED[case][0][1]).status == 500, case
        for case, (route, body) in SERVED.items():
            assert post(first.url + route, body).status == 200, case
        assert ends(first, lambda: post(f"{first.url}/generate", REFUSED["an id past the vocabulary"][0][1], 5))
        assert ends(second, lambda: post(f"{second.url}/generate", REFUSED["empty text"][0][1], 5))


@pytest.mark.full
@pytest.mark.parametrize("rid", [None, "first"])
def test_stock_dies_of_a_turn_that_replaces_others(rid):
    with Cluster("0.5.19", launcher=STOCK) as cluster:
        server = cluster.worker("ordinary")
        cluster.wait()
        assert ends(server, lambda: replace_turns(server, rid))


@pytest.mark.full
def test_stock_prefill_dies_of_129_top_logprobs():
    with Cluster("0.5.19", launcher=STOCK) as cluster:
        pair = Pair(cluster.worker("prefill"), cluster.worker("decode"))
        cluster.wait()
        assert ends(pair.prefill, lambda: pair.legs(TOO_MANY_FOR_THE_ROW[1], timeout=5))
        assert "exceeds disaggregation metadata capacity" in pair.prefill.log()
