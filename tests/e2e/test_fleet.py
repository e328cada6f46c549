"""The incident's set-up under `--guard-pool clamp`, beside stock, on the oldest faulty and the newest release."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
import requests

from sglang_guard import __version__
from tests.e2e.checks import handoffs
from tests.lab.cluster import stranger
from tests.lab.cluster.client import HUNG, Pair, busy, eventually, greedy, metric, post, prompt, together, used
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault

LIMIT = {"0.5.19": 505, "1.0.1": 506}
ROUTERS = ["sglang-router", "smg"]
LONG_TEXT = "rain " * 700
TOO_LONG = r"Input length \(\d+ tokens\) exceeds the maximum allowed length \(506 tokens\)"
# The scenario, and its outcome on stock 0.5.19, on stock 1.0.1 and with the guard.
FAULTS = [
    ("over_long", "leaks", "hangs", "400"),
    ("prefill_rejects", "leaks", "hangs", "400"),
    ("decode_rejects", "400", "hangs", "400"),
    ("auto_truncate", "leaks", "leaks", "400"),
    ("shorter_prefill", "leaks", "leaks", "400"),
    ("longer_prefill", "leaks", "leaks", "400"),
    ("equal_length", "leaks", "leaks", "500"),
    ("skip_path", "leaks", "leaks", "400"),
    ("lost_write", "leaks", "leaks", "500"),
    ("lost_layer", "leaks", "leaks", "500"),
    ("late_write", "leaks", "leaks", "correct"),
    ("parallel_samples", "hangs|crashes", "400", "400"),
    ("second_turn", "crashes", "leaks", "400"),
]


def refusal_of(router, text="Hello", **fields):
    """What OpenAI's client shows of a chat that is refused."""
    with (
        openai.OpenAI(base_url=f"{router.url}/v1", api_key="made-up", max_retries=0, timeout=30) as client,
        pytest.raises(openai.BadRequestError) as refusal,
    ):
        client.chat.completions.create(model="lab", messages=[{"role": "user", "content": text}], **fields)
    return refusal.value.message


def bad_schema(name):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"$ref": f"#/{name}"}}}


def after_a_hang_up(pair):
    """The status of job-10, which waits on decode while the client of job-1 hangs up."""

    def aborts():
        with contextlib.suppress(KeyError):  # no sample before the first
            return metric(pair.decode.url, "sglang:num_aborted_requests_total")
        return 0

    url, before = f"{pair.decode.url}/generate", aborts()
    bystander = greedy(prompt(50), rid="job-10", **pair.room())
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(post, url, bystander)
        assert post(url, greedy(prompt(50), rid="job-1", **pair.room()), timeout=0.5).status == HUNG
        assert eventually(lambda: aborts() > before, 10)
        if not eventually(reply.done, 1.5):
            post(f"{pair.prefill.url}/generate", bystander)
        return reply.result().status


@pytest.fixture(scope="module", params=list(LIMIT))
def fleet(request):
    with Cluster(request.param, launcher=STOCK) as cluster:
        stock = scenarios.Fleet(cluster)
        measured = SimpleNamespace(answers=scenarios.honest_answers(stock.pair), outcomes={})
        measured.streamed_refusal = refusal_of(stock.router, LONG_TEXT * 2, stream=True)
        measured.bad_schema = refusal_of(stock.router, response_format=bad_schema("nope"))
        measured.after_a_hang_up = after_a_hang_up(stock.pair)
        for scenario in scenarios.SCENARIOS:
            if scenario.__name__ in ("advertised_limit", *(case[0] for case in FAULTS)):
                outcome = stock.run(scenario)
                for _ in range(3):  # a late write can fall between two of the other requests
                    if scenario is scenarios.late_write and outcome != "leaks":
                        outcome = stock.run(scenario)
                measured.outcomes[scenario.__name__] = outcome
    with Cluster(request.param) as cluster:
        fleet = scenarios.Fleet(cluster, "--guard-pool clamp")
        fleet.release, fleet.stock = request.param, measured
        fleet.routers = {
            "sglang-router": fleet.router,
            "smg": cluster.router("smg", fleet.prefill, fleet.decode),
        }
        fleet.pair.ask(greedy(prompt(5)))  # decode has now met this prefill
        yield fleet


@pytest.fixture(autouse=True)
def every_page_comes_back(fleet):
    yield
    assert eventually(lambda: not busy(fleet.decode) and not busy(fleet.prefill), 10)


def rejections(worker, **labels):
    return metric(worker.url, "sglang_guard_rejections_total", **labels)


def notices(fleet):
    """What prefill's ranks have told their hub lately."""
    return [notice for _, notice in stranger.tell(fleet.prefill.address, fleet.prefill.bootstrap_port).notices]


def test_honest_requests_get_stocks_answers_and_count_once(fleet):
    verified, refused = handoffs(fleet.decode, "verified"), rejections(fleet.decode)
    assert scenarios.honest_answers(fleet.pair) == fleet.stock.answers
    assert handoffs(fleet.decode, "verified") - verified == scenarios.HONEST_HANDOFFS
    assert rejections(fleet.decode) == refused


@pytest.mark.parametrize(
    ("scenario", "stock_old", "stock_new", "guarded"),
    FAULTS,
)
def test_stock_shows_the_fault_and_the_guard_stops_it(fleet, scenario, stock_old, stock_new, guarded):
    assert fleet.stock.outcomes[scenario] in (stock_old if fleet.release == "0.5.19" else stock_new).split("|")
    assert fleet.run(getattr(scenarios, scenario)) == guarded


def test_the_real_limit_is_advertised(fleet):
    assert fleet.stock.outcomes["advertised_limit"] == "says 1024"
    assert requests.get(f"{fleet.prefill.url}/v1/models").json()["data"][0]["max_model_len"] == LIMIT[fleet.release]
    assert requests.get(f"{fleet.prefill.url}/v1/models/lab").json()["max_model_len"] == LIMIT[fleet.release]
    assert requests.get(f"{fleet.prefill.url}/v1/models/other").status_code == 404
    assert requests.get(f"{fleet.decode.url}/v1/models").json()["data"][0]["max_model_len"] == 1024


def test_every_length_is_answered_from_its_own_pages_or_refused_by_both(fleet):
    for length in [*range(500, 513), 700, *range(1015, 1031)]:
        legs = fleet.pair.legs(greedy(prompt(length), 2))
        if length <= LIMIT[fleet.release]:
            assert [leg.status for leg in legs] == [200, 200]
            fleet.pair.fill(f"tenant {length}")
            assert fleet.pair.ask(greedy(prompt(length), 2)).tokens == legs[1].tokens
        else:
            assert [leg.status for leg in legs] == [400, 400], length
            assert all(re.search("maximum allowed length|context length", leg.text) for leg in legs)


def test_decode_refuses_by_itself_what_its_prefill_cannot_hold(fleet):
    before = rejections(fleet.decode, reason="too_long")
    reply = post(f"{fleet.decode.url}/generate", greedy(prompt(700), **fleet.pair.room()))
    assert reply.status == 400
    assert re.search(TOO_LONG, reply.text)
    assert rejections(fleet.decode, reason="too_long") == before + 1


OVER_LONG = {
    "ids": ("/generate", greedy(prompt(700))),
    "text": ("/generate", {"text": LONG_TEXT, "sampling_params": {"max_new_tokens": 2}}),
    "batch": ("/generate", greedy([prompt(10), prompt(700), prompt(20)])),
    "text batch": ("/generate", {"text": ["rain", LONG_TEXT], "sampling_params": {"max_new_tokens": 2}}),
    "completions": ("/v1/completions", {"model": "lab", "prompt": LONG_TEXT, "max_tokens": 2}),
    "completions batch": (
        "/v1/completions",
        {"model": "lab", "prompt": ["rain", LONG_TEXT], "max_tokens": 2},
    ),
    "chat": ("/v1/chat/completions", {"model": "lab", "messages": [{"role": "user", "content": LONG_TEXT}]}),
    "responses": (
        "/v1/responses",
        {"model": "lab", "input": LONG_TEXT, "max_output_tokens": 2, "store": False},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", OVER_LONG)
def test_over_long_is_a_400_in_sglangs_words_before_any_stream(fleet, shape, stream):
    path, body = OVER_LONG[shape]
    body = {**body, "stream": stream}
    _, on_decode = replies = fleet.pair.legs(body, path=path)
    if (shape, fleet.release) == ("responses", "0.5.19"):  # it drops the room, so decode has no peer to ask
        reply = replies.pop()
        assert reply.json()["response"]["status"] == "failed" if stream else reply.status == 400
    if shape in ("ids", "text", "completions", "chat"):  # what both routers pass on to a PD fleet
        replies += [post(router.url + path, body) for router in fleet.routers.values()]
    for reply in replies:
        # Decode's own pool holds the prompt. Where SGLang starts a stream at once, it has done so by now.
        is_late = stream and reply is on_decode and path in ("/generate", "/v1/responses")
        assert (reply.status, reply.seconds < 2) == (200 if is_late else 400, True), reply
        assert re.search(TOO_LONG, reply.text)


@pytest.mark.parametrize("via", [*ROUTERS, "completions"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", [Fault.PREFILL_REJECTS, Fault.DECODE_REJECTS, Fault.CUT_PROMPT], ids=lambda f: f.name)
def test_one_legs_refusal_reaches_the_client_in_two_seconds(fleet, via, stream, fault):
    ids = prompt(300, first=fault)
    if via in ROUTERS:
        replies = [post(f"{fleet.routers[via].url}/generate", greedy(ids, stream=stream))]
    else:  # routers take only text on this route; a cut prompt is no fault to prefill
        body = {"model": "lab", "prompt": ids, "max_tokens": 2, "stream": stream}
        replies = fleet.pair.legs(body, path="/v1/completions")[fault == Fault.CUT_PROMPT :]
    assert [(reply.verdict, reply.seconds < 2) for reply in replies] == [(400, True)] * len(replies), replies


@pytest.mark.parametrize("refusing", [0, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    "flaw",
    [{"temperature": "warm"}, {"temperature": -1}, {"regex": "(unclosed"}],
    ids=["in the handler", "in the tokenizer", "in the scheduler"],
)
def test_a_refusal_at_any_stage_ends_the_other_leg(fleet, refusing, flaw):
    good = {
        "model": "lab",
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 2,
        "stream": True,
    }
    bodies = [good, good]
    bodies[refusing] = {**good, **flaw}
    legs = fleet.pair.legs(*bodies, path="/v1/chat/completions")
    assert [(leg.status, leg.seconds < 2) for leg in legs] == [(400, True)] * 2, legs
    assert "worker refused this request" in legs[1 - refusing].text


def test_a_refusal_waits_for_a_leg_that_arrives_late(fleet):
    room = fleet.pair.room()
    assert post(f"{fleet.decode.url}/generate", greedy(prompt(700), **room)).status == 400
    time.sleep(0.5)
    assert post(f"{fleet.prefill.url}/generate", greedy(prompt(7), **room), timeout=2).status == 400


def test_ending_a_request_spares_one_whose_id_starts_with_its_id(fleet):
    room, body = fleet.pair.room(), greedy(prompt(50), rid="order-10")

    def send(leg):
        if leg == "decode":
            return post(f"{fleet.decode.url}/generate", {**body, **room})
        time.sleep(0.2)
        assert fleet.pair.ask(greedy(prompt(50, first=Fault.PREFILL_REJECTS), rid="order-1")).status == 400
        return post(f"{fleet.prefill.url}/generate", {**body, **room})

    assert together(send, ["decode", "prefill"])[0].tokens == fleet.pair.ask(greedy(prompt(50))).tokens


def test_a_hang_up_spares_a_request_whose_id_starts_with_its_id(fleet):
    assert (fleet.stock.after_a_hang_up, after_a_hang_up(fleet.pair)) == (500, 200)


@pytest.mark.parametrize("abort", [{"rid": "run-1"}, {"abort_all": True}], ids=["by prefix", "all"])
def test_an_abort_that_is_asked_for_keeps_its_reach(fleet, abort):
    bodies = [greedy(prompt(50), rid=rid, **fleet.pair.room()) for rid in ("run-1", "run-10")]
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(post, f"{fleet.decode.url}/generate", body) for body in bodies]
        assert eventually(lambda: used(fleet.decode) >= 100, 10)
        post(f"{fleet.decode.url}/abort_request", abort)
        assert [reply.result().status for reply in replies] == [500, 500]


def test_the_router_cuts_stocks_refusal_of_a_stream_short(fleet):
    assert fleet.stock.streamed_refusal.count("{") > fleet.stock.streamed_refusal.count("}")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("router", ROUTERS)
def test_openais_client_shows_a_refusal_whole(fleet, router, stream):
    for text, fields, reason in [
        (LONG_TEXT, {}, rf"{TOO_LONG}.*auto-truncate\."),
        (LONG_TEXT * 2, {}, r"\(1420 tokens\).*context length"),
        ("Hello", {"extra_body": {"regex": "(unclosed"}}, "Failed to compile regex"),
    ]:
        shown = refusal_of(fleet.routers[router], text, stream=stream, **fields)
        assert re.search(reason, shown), shown
        assert shown.count("{") == shown.count("}"), shown


@pytest.mark.parametrize("text", [LONG_TEXT, LONG_TEXT * 2], ids=["for prefill", "for both"])
@pytest.mark.parametrize("router", ROUTERS)
def test_the_clients_parse_the_refusal_of_an_over_long_stream(fleet, router, text):
    chat = {"model": "lab", "messages": [{"role": "user", "content": text}], "max_tokens": 2, "stream": True}
    url, options = fleet.routers[router].url, {"api_key": "made-up", "max_retries": 0, "timeout": 30}
    for _ in range(3):  # either leg may be the first
        with openai.OpenAI(base_url=f"{url}/v1", **options) as client, pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**chat)
        assert re.search(r"\(\d+ tokens\)", refusal.value.body["message"])
    if (router, fleet.release) == ("smg", "1.0.1"):  # no other pair has this route in PD mode
        with (
            anthropic.Anthropic(base_url=url, **options) as client,
            pytest.raises(anthropic.BadRequestError) as refusal,
        ):
            client.messages.create(**chat)
        assert re.match(r"Prefill server error.*\(\d+ tokens\)", refusal.value.body["error"]["message"])


@pytest.mark.parametrize("router", ROUTERS)
def test_a_bad_schema_gets_its_compile_error_every_time(fleet, router):
    assert "Failed to compile json grammar" in fleet.stock.bad_schema
    for i in range(8):  # a new name each time, since a worker remembers the error
        name = f"nope-{router}-{i}"
        shown = refusal_of(fleet.routers[router], response_format=bad_schema(name), stream=i % 2 == 1)
        assert ("Failed to compile json grammar" in shown, name in shown) == (True, True), shown


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("decode", "prefill")], ids="-".join)
def test_a_leg_that_has_the_others_notice_still_finds_its_own_reason(fleet, roles):
    name = f"nougat-{roles[0]}"
    body = greedy(prompt(9), sampling={"json_schema": json.dumps({"$ref": f"#/{name}"})}, **fleet.pair.room())
    for role in roles:
        reply = post(f"{getattr(fleet, role).url}/generate", body)
        assert (reply.status, name in reply.text) == (400, True), reply
        time.sleep(0.5)  # for the notice to arrive
    assert name not in repr(notices(fleet))
    assert roles[0] == "decode" or any(body["bootstrap_room"] in notice.rooms for notice in notices(fleet))


@pytest.mark.parametrize("router", ROUTERS)
def test_refusals_open_no_breaker(fleet, router):
    url = f"{fleet.routers[router].url}/generate"
    faults = [None, Fault.PREFILL_REJECTS, Fault.DECODE_REJECTS, Fault.CUT_PROMPT]
    bodies = [greedy(prompt(40, i, fault) if fault else prompt(700, i)) for fault in faults for i in range(30)]
    assert {reply.status for reply in together(lambda body: post(url, body), bodies, 10)} == {400}
    assert post(url, scenarios.HONEST["one page"]).tokens == fleet.stock.answers["one page"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fault", "result"),
    [
        (Fault.ERASE_RECEIPT, "missing_receipt"),
        (Fault.GARBLE_RECEIPT, "unreadable_receipt"),
        (Fault.WRONG_TOKEN_ONCE, "checksum_mismatch"),
    ],
)
def test_a_fault_of_the_fleet_is_a_500_for_that_request_alone(fleet, fault, result, stream):
    before = handoffs(fleet.decode, result)
    bodies = [greedy(prompt(60, stream, fault), stream=stream), scenarios.HONEST["one page"]]
    refused, neighbour = together(fleet.pair.ask, bodies)
    assert (refused.verdict, refused.has_tokens) == (500, False)
    assert neighbour.tokens == fleet.stock.answers["one page"]
    assert handoffs(fleet.decode, result) == before + 1


def test_a_row_that_never_lands_ends_the_request(fleet):
    reply = fleet.pair.ask(greedy(prompt(60, first=Fault.LOSE_ROW)))
    assert (reply.status, "sent no receipt" in reply.text) == (500, True)


@pytest.mark.parametrize("router", ROUTERS)
def test_the_routers_retry_hides_a_passing_fault(fleet, router):
    body, before = greedy(prompt(60, router, Fault.WRONG_TOKEN_ONCE)), handoffs(fleet.decode, "checksum_mismatch")
    assert post(f"{fleet.routers[router].url}/generate", body).tokens == fleet.pair.ask(body).tokens
    assert handoffs(fleet.decode, "checksum_mismatch") == before + 1


def test_a_streamed_batch_has_no_token_of_an_item_that_is_refused(fleet):
    reply = fleet.pair.ask(greedy([prompt(10), prompt(400, first=Fault.CUT_PROMPT)], stream=True))
    events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    (refused,) = [event for event in events if event["index"] == 1]
    assert (refused["meta_info"]["finish_reason"]["status_code"], refused["output_ids"]) == (400, [])


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", greedy([0], 1, rid="HEALTH_CHECK_1")),
        ("/generate", greedy([10, 11, 12, 13], 8, routed_dp_rank=0, routing_key="sglang-guard-internal")),
        ("/generate", greedy(prompt(9), stream=True)),
        ("/generate", greedy([prompt(9), prompt(9)], bootstrap_host=["127.0.0.1", "2.2.2.2"])),
        ("/v1/completions", {"model": "lab", "prompt": "Hello"}),
        ("/v1/chat/completions", {"model": "lab", "messages": [{"role": "user", "content": "Hello"}]}),
    ],
    ids=["like a health check", "like the warm-up", "stream", "one of a batch", "completions", "chat"],
)
def test_no_outside_request_may_skip_the_transfer(fleet, role, path, body):
    body = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0, **body}
    reply = post(getattr(fleet, role).url + path, body, headers={"x-sglang-guard-warmup": "0" * 64})
    assert (reply.status, "reserved" in reply.text) == (400, True), reply


def test_health_checks_work_and_are_counted_apart(fleet):
    before = handoffs(fleet.decode, "verified"), handoffs(fleet.decode, "skipped")
    urls = [worker.url + path for worker in (fleet.prefill, fleet.decode) for path in ("/health", "/health_generate")]
    assert together(lambda url: requests.get(url).status_code, urls) == [200] * 4
    assert handoffs(fleet.decode, "verified") == before[0]
    assert handoffs(fleet.decode, "skipped") > before[1]


@pytest.mark.parametrize(
    "fields",
    [
        {"bootstrap_room": 0},
        {"bootstrap_room": -1},
        {"bootstrap_room": 2**63},
        {"bootstrap_port": 70000},
        {"bootstrap_host": None},
    ],
)
def test_an_unusable_pairing_is_a_400(fleet, fields):
    reply = post(f"{fleet.decode.url}/generate", greedy(prompt(9), **fleet.pair.room() | fields))
    assert (reply.status, "through the router" in reply.text) == (400, True)


def test_a_room_in_use_is_refused_and_its_first_owner_unharmed(fleet):
    body = {**scenarios.HONEST["one page"], **fleet.pair.room()}

    def send(step):
        time.sleep(0.2 * step)
        return post(f"{(fleet.prefill if step == 2 else fleet.decode).url}/generate", body)

    first, second, _ = together(send, range(3))
    assert (first.tokens, second.status) == (fleet.stock.answers["one page"], 400)


def test_a_refusal_is_one_log_line_without_content(fleet):
    room = fleet.pair.room()
    body = {"text": "marzipan " * 300, "sampling_params": {"max_new_tokens": 2}, "rid": "logged", **room}
    assert (
        Pair(fleet.truncating, fleet.decode).ask(body | {"bootstrap_port": fleet.truncating.bootstrap_port}).status
        == 400
    )
    (line,) = re.findall(r'sglang_guard refusal (.*"logged".*)', fleet.decode.log())
    logged = json.loads(line)
    assert logged["counts"]["sent"] == 506 < logged["counts"]["reserved"]
    assert (logged["reason"], logged["room"]) == ("count_mismatch", room["bootstrap_room"])
    assert logged["peer"] == f"127.0.0.1:{fleet.truncating.bootstrap_port}"
    assert "marzipan" not in fleet.decode.log() + requests.get(f"{fleet.decode.url}/metrics").text


def test_status_and_gauges(fleet):
    status = requests.get(f"{fleet.prefill.url}/guard/status").json()
    assert (status["version"], status["sglang_version"], status["role"]) == (
        __version__,
        fleet.release,
        "prefill",
    )
    assert (status["settings"]["pool"], status["pool_short"], status["sglang_tested"]) == (
        "clamp",
        True,
        True,
    )
    for name, value in {"pool": 512, "context": 1024, "input_limit": LIMIT[fleet.release]}.items():
        assert status[f"{name}_tokens"] == metric(fleet.prefill.url, f"sglang_guard_{name}_tokens") == value
    hooks = {process["kind"]: process["hooks"] for process in status["processes"]}
    assert "MooncakeKVSender.send" in hooks["scheduler"]
    assert "TokenizerManager.generate_request" in hooks["tokenizer"]
    assert {process["pid"] for process in status["processes"]} <= {process.pid for process in fleet.prefill.family()}
    assert metric(fleet.decode.url, "sglang_guard_capacity_tokens") == 1400 - 32
    assert metric(fleet.decode.url, "sglang_guard_info", role="decode", sglang_version=fleet.release) == 1
    assert metric(fleet.decode.url, "sglang_guard_untested_sglang") == 0


def test_the_hub_ignores_rubbish(fleet):
    for message in (b"", b"\xff", bytes(32) + b"\x91" * 100_000, bytes(32) + b"\x81\xa1x" + b"\x91" * 100_000):
        assert stranger.send(fleet.prefill.address, fleet.prefill.bootstrap_port, message, 0.1) is None
    assert stranger.tell(fleet.prefill.address, fleet.prefill.bootstrap_port).limits.input_limit == LIMIT[fleet.release]
    assert "cannot pass messages" not in fleet.prefill.log()
