"""The Rust front end, smg's gRPC mode and Dynamo, each behind its real routers."""

import contextlib
import functools
import re
import shutil
import time

import pytest
import requests

from sglang_guard.policy.refusal import Cause
from tests.e2e.tenants import SECRET, SIGNING_KEY, body_for, files, signed
from tests.lab import home
from tests.lab.cluster import dynamo
from tests.lab.cluster.client import HUNG, Pair, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster.front_ends import Fleet
from tests.lab.cluster.processes import STOCK, Cluster, free_port
from tests.lab.faults.injected import STALL_S, Fault

full = pytest.mark.full
ADMIN = {"Authorization": "Bearer made-up-admin"}
FLEETS = [
    ("rust", "1.0.1"),
    *(pytest.param(each, marks=full) for each in [("rust", "0.5.23"), ("dynamo", "0.5.21")]),
    *(pytest.param(("grpc", release), marks=full) for release in ("0.5.18", "0.5.20", "0.5.21", "0.5.23")),
]
FAULTS = {
    "over-long": (prompt(700), 400, "exceeds the maximum allowed length"),
    "short": (prompt(100, first=Fault.CUT_PROMPT), 400, Cause.COUNT_MISMATCH.message),
    "swapped": (prompt(100, first=Fault.WRONG_TOKEN_ONCE), 500, Cause.CHECKSUM_MISMATCH.message),
    "lost": (prompt(100, first=Fault.LOSE_KV), 500, Cause.UNWRITTEN_HANDOFF.message),
}


@pytest.fixture(scope="module", params=FLEETS, ids="-".join)
def fleet(request, tmp_path_factory):
    front_end, release = request.param
    folder = tmp_path_factory.mktemp("tenants")
    tenants = {"tenant_source": "cache-salt"}
    for name, text in {"secret": SECRET, "signing_key": SIGNING_KEY}.items():
        (folder / name).write_text(text)
        tenants[f"tenant_{name}_file"] = str(folder / name)
    with Cluster(release) as cluster:
        gateways = "--gateway-workers 2" if front_end == "dynamo" else ""
        settings = {"pool": "clamp", "write_check": "on", **({} if front_end == "grpc" else tenants)}
        yield Fleet(cluster, front_end, settings, decode_flags=f"{gateways} --admin-api-key made-up-admin")


def status(worker):
    return requests.get(f"{worker.guard_url}/guard/status").json()


def count(worker, name, **labels):
    return metric(worker.guard_url, f"sglang_guard_{name}", **labels)


def test_it_passes_its_own_warm_up_and_health_checks_without_a_refusal(fleet):
    for worker in (fleet.prefill, fleet.decode):
        assert requests.get(f"{worker.guard_url}/health").ok
        assert (count(worker, "rejections_total"), count(worker, "would_reject_total")) == (0, 0)
        assert "sglang_guard refusal" not in worker.log()
    assert eventually(lambda: count(fleet.decode, "handoffs_total", result="skipped") > 0, 30)


def test_the_status_server_says_what_is_in_effect(fleet):
    found = status(fleet.decode)
    assert (found["front_end"], found["port"]) == (fleet.front_end, fleet.decode.port)
    names = ("pool", "admission", "receipt", "skip", "hold_pages", "write_check")
    assert {found["protections"][name]["state"] for name in names} == {"active"}
    kinds = [process["kind"] for process in found["processes"] if process["hooks"]]
    assert kinds == ["tokenizer"] * (2 if fleet.front_end == "dynamo" else 1) + ["scheduler"]
    assert (found["server_args"]["max_total_tokens"], "made-up-admin" in str(found)) == (1400, False)
    assert "this front end advertises the whole context" in status(fleet.prefill)["protections"]["pool"]["reason"]
    release = f"{fleet.decode.guard_url}/guard/release?prefill=127.0.0.1:1"
    assert [post(release, {}, headers=headers).status for headers in (None, ADMIN)] == [401, 202]


def test_honest_requests_get_stocks_answers(fleet, answers):
    import tokenizers

    words = tokenizers.Tokenizer.from_file(str(home.model_folder("llama") / "tokenizer.json"))
    for router in fleet.routers:
        before = count(fleet.decode, "handoffs_total", result="verified")
        for name, length in {"one page": 16, "several chunks": 203}.items():
            assert fleet.text(prompt(length), router) == words.decode(answers[name])
        assert count(fleet.decode, "handoffs_total", result="verified") == before + 2


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refused_at_once(fleet, name):
    ids, expected, words = FAULTS[name]
    for i, router in enumerate(fleet.routers):
        whole, stream = (fleet.ask([*ids[:-1], 200 + 2 * i + s], router, stream=bool(s)) for s in (0, 1))
        assert (whole.status, whole.seconds < 5) == (expected, True), whole
        assert (stream.status, stream.seconds < 5) == (expected if fleet.front_end == "grpc" else 200, True), stream
        if expected == 400 or fleet.front_end != "dynamo":  # which keeps the reason for a 500 to its log
            assert words in whole.text
            assert words in stream.text
        assert not re.search(r'"text": ?"[^"]', stream.text)


def test_an_outsider_cannot_skip_the_transfer(fleet):
    assert Cause.SKIP_TRANSFER.message.split("'")[0] in fleet.skip_transfer()
    assert count(fleet.decode, "rejections_total", reason="skip") == 1


@pytest.mark.parametrize("fault", [Fault.PREFILL_REJECTS, Fault.DECODE_REJECTS], ids=lambda fault: fault.name)
def test_a_refusal_ends_the_other_leg(fleet, fault):
    """sglang-router waits for both legs. Behind any router, legs that lived on would leave no pages for the fill."""
    replies = together(lambda i: fleet.ask(prompt(450, i, fault), fleet.routers[-1]), range(3))
    assert [(reply.status, reply.seconds < 5) for reply in replies] == [(400, True)] * 3, replies
    fleet.fill(fault.name)


def hits_on_prefill(fleet, **fields):
    before = metric(fleet.prefill.url, "sglang:cached_tokens_total")
    assert fleet.ask(prompt(120, "salted"), **fields).status == 200
    time.sleep(0.5)  # prefill counts a request after decode has it
    return metric(fleet.prefill.url, "sglang:cached_tokens_total") > before


@full
@pytest.mark.parametrize(("front_end", "release"), [("dynamo", "0.5.21"), ("rust", "1.0.1"), ("grpc", "0.5.23")])
def test_with_no_setting_each_front_end_uses_the_identity_that_arrives(front_end, release):
    def salt(value):
        return {"nvext": {"cache_salt": value}} if front_end == "dynamo" else {"cache_salt": value}

    with Cluster(release) as cluster:
        fleet = Fleet(cluster, front_end, {"pool": "clamp"})
        for _ in range(2):
            fleet.ask(prompt(120, "salted"))
        time.sleep(0.5)
        state = status(fleet.prefill)["protections"]["tenants"]
        if front_end == "grpc":  # whose port serves no metrics
            assert (state["state"], "passes no identity on" in state["reason"]) == ("unavailable", True)
            return
        assert hits_on_prefill(fleet)
        assert (state["state"], "have it set a cache_salt" in state["reason"]) == ("active", True)
        aster, birch = salt(signed("aster")), salt(signed("birch"))
        assert [hits_on_prefill(fleet, **who) for who in (aster, aster, birch)] == [False, True, False]
        hits_on_prefill(fleet, **salt("aster"))
        assert not hits_on_prefill(fleet, **salt("birch"), headers={"x-tenant-id": "aster"})


def test_a_signed_cache_salt_names_the_tenant(fleet):
    if fleet.front_end == "grpc":  # which has no such field; test_startup.py shows that it refuses a tenant source
        assert status(fleet.prefill)["protections"]["tenants"]["state"] == "unavailable"
        return

    is_cached = functools.partial(hits_on_prefill, fleet)

    def salt(value):
        return {"nvext": {"cache_salt": value}} if fleet.front_end == "dynamo" else {"cache_salt": value}

    aster, birch = salt(signed("aster")), salt(signed("birch"))
    for _ in range(2):
        fleet.ask(prompt(120, "salted"), **aster)
    time.sleep(0.5)
    assert [is_cached(**who) for who in (aster, birch, birch, {}, {})] == [True, False, True, False, False]
    forged = fleet.ask(prompt(120, "salted"), **salt("aster"))
    assert (forged.status, "cache_salt has no valid signature" in forged.text) == (400, True), forged


def hold(fleet):
    """Hang up while prefill's write is stalled."""
    assert eventually(lambda: count(fleet.decode, "held_pages") == 0, 20)
    assert fleet.ask(prompt(500, first=Fault.STALL_KV), timeout=STALL_S / 2).status == HUNG
    assert eventually(lambda: count(fleet.decode, "held_pages") == 500, STALL_S)


def test_pages_are_held_until_a_late_write_has_landed(fleet):
    expected, before = fleet.text(prompt(280)), count(fleet.decode, "holds_total", outcome="confirmed")
    hold(fleet)
    assert fleet.text(prompt(280)) == expected
    assert eventually(lambda: count(fleet.decode, "holds_total", outcome="confirmed") == before + 1, 10)
    assert status(fleet.decode)["protections"]["hold_pages"]["state"] == "active"


def test_an_operator_can_release_pages_and_they_return_when_prefill_dies(fleet):
    hold(fleet)
    address = f"{fleet.prefill.address}:{fleet.prefill.bootstrap_port}"
    post(f"{fleet.decode.guard_url}/guard/release?prefill={address}", {}, headers=ADMIN)
    assert eventually(lambda: "an operator released the pages" in fleet.decode.log(), 5)
    fleet.fill("after the release")
    hold(fleet)
    fleet.prefill.stop()
    assert eventually(lambda: count(fleet.decode, "holds_total", outcome="prefill_gone") == 1, 20)
    assert count(fleet.decode, "held_pages") == 0


@full
@pytest.mark.parametrize(("front_end", "release"), [("rust", "1.0.1"), ("grpc", "0.5.21"), ("dynamo", "0.5.21")])
def test_stock_answers_a_short_hand_off_from_a_neighbours_pages(front_end, release):
    with Cluster(release) as cluster:
        stock, texts = Fleet(cluster, front_end, None), set()
        for neighbour in ("aster", "birch"):
            stock.fill(neighbour)
            texts.add(stock.text(prompt(400, first=Fault.CUT_PROMPT)))
        assert len(texts) == 2


SKIPPING = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
RUST_WARMUP = {"text": "The capital city of France is", "sampling_params": {"temperature": 0, "max_new_tokens": 8}}


def keep_skipping(worker):
    """What a worker answers to requests that skip the transfer, from when it first listens until it is healthy."""
    replies = []
    while not worker.is_ready():
        assert worker.child.poll() is None, worker.log()[-3000:]
        with contextlib.suppress(requests.ConnectionError):
            replies.append(post(f"{worker.url}/generate", greedy(prompt(40), 8) | SKIPPING, 200))
        time.sleep(0.01)
    return replies


@full
@pytest.mark.parametrize("release", ["0.5.23", "1.0.1"])
def test_on_rust_only_the_warm_up_and_health_checks_skip_the_transfer(release):
    late = [greedy(prompt(40), rid=rid) for rid in ("HEALTH_CHECK_1", f"HEALTH_CHECK_{'0' * 32}")]
    late += [RUST_WARMUP, greedy(prompt(40), routing_key="sglang-guard-")]
    with Cluster(release, front_end="rust") as cluster:
        stock, guarded = cluster.launch("decode", launcher=STOCK), cluster.launch("decode")
        early = together(keep_skipping, (stock, guarded))
        assert [{reply.status for reply in replies} for replies in early] == [{200}, {400}]
        assert Cause.SKIP_TRANSFER.message.split("'")[0] in early[1][0].text
        statuses = [
            [post(f"{each.url}/generate", body | SKIPPING).status for body in late] for each in (stock, guarded)
        ]
        assert statuses == [[200] * 4 if release == "0.5.23" else [400, 400, 200, 200], [400] * 4]
        assert requests.get(f"{guarded.url}/health_generate").ok


@full
@pytest.mark.parametrize("release", ["0.5.23", "1.0.1"])
@pytest.mark.parametrize(
    ("role", "flags", "options"),
    [
        ("decode", "--skip-tokenizer-init", {}),
        ("prefill", "--guard-pool clamp", {"model": "multimodal", "env": {"GUARD_LAB_SHIMS": "operators"}}),
    ],
    ids=["no tokenizer", "multimodal"],
)
def test_each_form_of_rusts_warm_up_passes(release, role, flags, options, tmp_path):
    template = tmp_path / "image.jinja"  # the lab's own takes only text
    template.write_text("<|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}")
    with Cluster(release, front_end="rust") as cluster:
        worker = cluster.worker(role, f"{flags} --chat-template {template}", **options)
        cluster.wait()
        assert (count(worker, "rejections_total"), "sglang_guard refusal" in worker.log()) == (0, False)


@full
def test_on_rust_the_operators_warm_ups_skip_the_transfer_and_no_client_does_meanwhile(tmp_path):
    """SGLang's own --warmups are too long for the lab's context, so this copy has a short one."""
    copy = home.copy_release("1.0.1", tmp_path)
    source = copy / "sglang/srt/entrypoints/warmup.py"
    source.write_text(source.read_text().replace("trange(1, 512)", "trange(1, 9)").replace("2**16", "2**15"))
    with Cluster("1.0.1", front_end="rust", path=[copy]) as cluster:
        decode = cluster.launch("decode", "--warmups voice_chat")
        assert {reply.status for reply in keep_skipping(decode)} == {400}
        assert count(decode, "handoffs_total", result="skipped") >= 9


@full
def test_a_check_that_only_observes_does_not_hide_the_one_for_skipping():
    """With Rust, only the scheduler checks. It finds this prompt too long for the pool, and lets that through."""
    with Cluster("1.0.1", front_end="rust") as cluster:
        decode = cluster.worker("decode", "--max-total-tokens 512 --guard-pool clamp --guard-checks admission=observe")
        cluster.wait()
        reply = post(f"{decode.url}/generate", greedy(prompt(490)) | SKIPPING, 10)
        assert (reply.status, Cause.SKIP_TRANSFER.message.split("'")[0] in reply.text) == (400, True), reply
        assert count(decode, "would_reject_total", reason="too_long") == 1


@full
def test_rust_with_dp_attention_an_api_key_and_other_status_ports():
    """Each data-parallel group has a listener. Decode finds prefill's status server from either one's address."""
    env = {"GUARD_LAB_SHIMS": "mla dp_attention", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    flags, key = (
        "--tp-size 2 --attn-dp-size 2 --api-key made-up --max-total-tokens 2048",
        {"Authorization": "Bearer made-up"},
    )
    with Cluster("1.0.1", model="mla", env=env, front_end="rust") as cluster:
        port = free_port()
        prefill, decode = (
            cluster.worker("prefill", f"{flags} --guard-status-port {port}"),
            cluster.worker("decode", flags),
        )
        cluster.wait()
        assert requests.get(f"{decode.guard_url}/guard/status").status_code == 401
        assert requests.get(f"http://{prefill.address}:{port}/guard/status", headers=key).json()["role"] == "prefill"
        for rank in (0, 1):
            urls = [f"http://{worker.address}:{worker.port + rank}/generate" for worker in (prefill, decode)]
            for first, expected in [(None, 200), (Fault.PREFILL_REJECTS, 400), (Fault.DECODE_REJECTS, 400)]:
                room = Pair(prefill, decode).room() | {"bootstrap_port": prefill.port + rank}
                body = greedy(prompt(100, rank, first), disagg_prefill_dp_rank=rank, **room)
                replies = together(lambda url, body=body: post(url, body, headers=key), urls)
                assert [reply.status for reply in replies] == [expected] * 2, replies
        assert count(decode, "handoffs_total", result="verified") == 2
        assert eventually(lambda: count(decode, "held_pages") == 0, 10)
        found = requests.get(f"{decode.guard_url}/guard/status", headers=key).json()
        assert (found["protections"]["hold_pages"]["state"], count(decode, "holds_total", outcome="timed_out")) == (
            "active",
            0,
        )


@full
def test_a_gateway_worker_without_hooks_is_never_reported_as_active(tmp_path):
    """This copy of Dynamo starts its gateway workers in a way that the guard does not know."""
    copy = shutil.copytree(home.STACKS / "dynamo", tmp_path / "dynamo")
    source = copy / "dynamo/sglang/gateway.py"
    source.write_text(source.read_text().replace('[sys.executable, "-m"', '[sys.executable, "-u", "-m"'))
    with Cluster(dynamo.RELEASE) as cluster:
        worker = cluster.start(
            dynamo.DynamoWorker("decode", "--gateway-workers 2", tmp_path / "registry", True, {}, copy)
        )
        assert eventually(lambda: worker.log().count("attached via") == 2, 600)
        assert (requests.get(f"{worker.guard_url}/health").status_code, "is active" in worker.log()) == (503, False)
        assert status(worker)["protections"]["admission"]["state"] == "unavailable"


@full
def test_which_routers_pass_a_cache_salt_on(tmp_path):
    """What docs/tenants.md says of routers."""
    flags = f"{files(tmp_path, public=False)} --guard-tenant-source cache-salt"
    flags += " --guard-tenant-missing reject --guard-pool clamp"
    routes, passed = ("/generate", "/v1/completions", "/v1/chat/completions"), {}
    for front_end in ("http", "rust"):
        with Cluster("1.0.1", front_end=front_end) as cluster:
            workers = cluster.worker("prefill", flags), cluster.worker("decode", flags)
            for kind in ("smg", "sglang-router"):
                url = cluster.router(kind, *workers).url
                replies = {path: post(url + path, body_for(path, "Hello") | {"cache_salt": "aster"}) for path in routes}
                assert all(reply.status == 200 or "exactly one cache_salt" in reply.text for reply in replies.values())
                passed[front_end, kind] = [path for path, reply in replies.items() if reply.status == 200]
    assert passed == {
        ("http", "smg"): list(routes),
        ("http", "sglang-router"): ["/v1/completions"],
        ("rust", "smg"): ["/generate", "/v1/chat/completions"],
        ("rust", "sglang-router"): [],
    }


@full
def test_a_rust_prefill_serves_fences_under_mooncakes_other_name():
    with Cluster("1.0.1") as cluster:
        fleet = Fleet(cluster, "rust", {"pool": "clamp"}, "--disaggregation-transfer-backend mooncake_tcp")
        hold(fleet)
        assert eventually(lambda: count(fleet.decode, "holds_total", outcome="confirmed") == 1, 20)
