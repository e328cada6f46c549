"""The release's workers beside today's, as during an upgrade: real SGLang 1.0.1 with every protection on."""

import hashlib
import hmac
import json
import re
from types import SimpleNamespace

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from sglang_guard import __version__
from tests.compat.released import keys, lost, python, tool
from tests.e2e.checks import cancel, digests, handoffs
from tests.lab import scenarios
from tests.lab.client import Pair, busy, eventually, greedy, metric, post, prompt, together
from tests.lab.cluster import Cluster
from tests.lab.faults import Fault
from tests.lab.home import CHECKOUT

HEADER = "x-request-id-tenant"
SIGNING_KEYS = ["made-up-first-key-" * 2, "made-up-second-key-" * 2]
PUBLIC = prompt(100, "public")
GROUP = "".join(f"{hashlib.sha256(name).hexdigest()}  équipe\n" for name in (b"aster", b"birch"))
# The flag, the file's name, its text and its encoding.
TENANT_FILES = [
    ("tenant-secret-file", "secret", " made-up-secret-0123456789abcdef-0123456789\n", "utf-16"),
    ("tenant-signing-key-file", "keys", "\n\n".join(SIGNING_KEYS), "utf-8-sig"),
    ("tenant-groups-file", "groups", f"# made up\n{GROUP}", "utf-16-be"),
    ("public-prefix", "ids.json", json.dumps(PUBLIC), "utf-8-sig"),
    ("public-prefix", "text.txt", "Répondez\nbrièvement, et citez une carte.\n" * 3, "utf-16"),
    ("public-prefix", "chat.json", json.dumps([{"role": "system", "content": "Speak of rivers. " * 9}]), "utf-8"),
]
BYTES = "--guard-scrub on --guard-kv-digest on"
ROLES = pytest.mark.parametrize("role", ["prefill", "decode"])


@pytest.fixture(scope="module")
def fleet(released, tmp_path_factory):
    files = tmp_path_factory.mktemp("tenants")
    flags = f"{BYTES} --guard-pool clamp --guard-tenant-source header:{HEADER} --enable-cache-report"
    for flag, name, text, encoding in TENANT_FILES:
        (files / name).write_text(text, encoding, newline="\r\n")
        flags += f" --guard-{flag} {files / name}"
    with Cluster("1.0.1") as cluster:
        old = Pair(*(cluster.worker(role, flags, path=[released]) for role in ("prefill", "decode")))
        new = Pair(*(cluster.worker(role, f"{flags} --guard-write-check on") for role in ("prefill", "decode")))
        router = cluster.router("sglang-router", new.prefill, new.decode, flags="--disable-health-check")
        mixed = {"old prefill": Pair(old.prefill, new.decode), "old decode": Pair(new.prefill, old.decode)}
        for pair in mixed.values():  # some metrics and log lines appear only with traffic
            assert [pair.ask(greedy(prompt(length))).status for length in (9, 700)] == [200, 400]
        yield SimpleNamespace(old=old, new=new, mixed=mixed, router=router, files=files)


@pytest.fixture(params=["old prefill", "old decode"])
def pair(request, fleet):
    yield (chosen := fleet.mixed[request.param])
    assert eventually(lambda: not busy(chosen.decode) and not busy(chosen.prefill), 10)


def both(fleet, role):
    return getattr(fleet.old, role), getattr(fleet.new, role)


def status(worker):
    return requests.get(f"{worker.url}/guard/status").json()


@ROLES
def test_the_old_workers_run_the_released_code(fleet, role):
    assert [status(worker)["version"] for worker in both(fleet, role)] == ["0.1.0", __version__]
    assert __version__ != "0.1.0"


def test_honest_requests_get_stocks_answers_and_are_byte_verified(answers, pair):
    def verified():
        return [handoffs(pair.decode, "verified"), digests(pair.decode, "verified")]

    before = verified()
    assert scenarios.honest_answers(pair) == answers
    assert verified() == [count + scenarios.HONEST_HANDOFFS for count in before]


@pytest.mark.parametrize(
    ("fault", "code", "result"),
    [
        (Fault.CUT_PROMPT, 400, "count_mismatch"),
        (Fault.WRONG_TOKEN_ONCE, 500, "checksum_mismatch"),
        (Fault.FLIP_BIT, 500, "digest_mismatch"),
    ],
)
def test_a_faulty_handoff_is_refused(pair, fault, code, result):
    before = handoffs(pair.decode, result)
    assert pair.ask(greedy(prompt(80, first=fault))).status == code
    assert handoffs(pair.decode, result) == before + 1


@pytest.mark.parametrize(("fault", "other"), [(Fault.PREFILL_REJECTS, 1), (Fault.DECODE_REJECTS, 0)])
def test_a_refusal_ends_the_other_leg(pair, fault, other):
    legs = pair.legs(greedy(prompt(80, first=fault)))
    assert [(leg.status, leg.seconds < 10) for leg in legs] == [(400, True)] * 2
    assert "worker refused this request" in legs[other].text


@pytest.mark.full
def test_mla_between_unequal_sizes_is_compared_in_both_directions(released):
    with Cluster("1.0.1", model="mla") as cluster:

        def worker(role, size, **options):
            env = {"GUARD_LAB_SHIMS": "mla"} | ({"SGLANG_CPU_OMP_THREADS_BIND": "0|1"} if size > 1 else {})
            return cluster.worker(role, f"{BYTES} --max-total-tokens 1400 --tp-size {size}", env=env, **options)

        pairs = [Pair(worker("prefill", 2, path=[released]), worker("decode", 1))]
        pairs += [Pair(worker("prefill", 2), worker("decode", 1, path=[released]))]
        cluster.wait()
        assert scenarios.honest_answers(pairs[0]) == scenarios.honest_answers(pairs[1])
        assert [digests(pair.decode, "verified") for pair in pairs] == [scenarios.HONEST_HANDOFFS] * 2
        assert [pair.ask(greedy(prompt(40, first=Fault.LOSE_KV))).status for pair in pairs] == [500, 500]


def test_decode_knows_its_prefills_limit(pair):
    assert post(f"{pair.decode.url}/generate", greedy(prompt(700), **pair.room())).status == 400


def test_decode_says_that_the_old_prefill_has_no_leases(fleet):
    def holds():
        return status(fleet.new.decode)["protections"]["hold_pages"]

    assert eventually(lambda: f":{fleet.old.prefill.bootstrap_port} has no leases" in holds()["reason"], 5)
    assert holds()["state"] == "active"


def test_prefill_confirms_a_hold(pair):
    def confirmed():
        return metric(pair.decode.url, "sglang_guard_holds_total", outcome="confirmed")

    before = confirmed()
    cancel(pair, 100)
    assert eventually(lambda: confirmed() > before and not metric(pair.decode.url, "sglang_guard_held_pages"), 20)


def test_tenant_files_give_the_same_secret_and_public_prefixes(fleet):
    prefills = both(fleet, "prefill")
    boards = [f"http://127.0.0.1:{prefill.bootstrap_port}/guard/v1/notices" for prefill in prefills]
    old, new = (requests.get(board).json()["node"]["traits"] for board in boards)
    assert any("secret" in name for name in old)  # its fingerprint
    assert {name: new.get(name) for name in old} == old
    old, new = (status(prefill)["public_prefix_tokens"] for prefill in prefills)
    assert (len(old), new) == (3, old)


def test_tenant_files_give_the_same_groups_and_signatures(pair):
    def ask(tenant, key):
        headers = {HEADER: f"{tenant}.{hmac.digest(key.encode(), tenant.encode(), 'sha256').hex()}"}
        body = greedy(PUBLIC + prompt(50, "private"), **pair.room())
        legs = together(lambda leg: post(f"{leg.url}/generate", body, headers=headers), [pair.prefill, pair.decode])
        return legs[1].json()["meta_info"]["cached_tokens"] if legs[1].status == 200 else f"status {legs[1].status}"

    first, second = SIGNING_KEYS
    ask("aster", first)
    assert [ask("birch", second), ask("cedar", first), ask("aster", "another key")] == [149, 100, "status 400"]


@ROLES
def test_every_status_field(fleet, role):
    old, new = map(status, both(fleet, role))
    assert lost(keys(old), keys(new)) == []
    for name in old.keys() - {"version", "processes"}:
        assert old[name].items() <= new[name].items() if isinstance(old[name], dict) else old[name] == new[name], name


def test_every_route(fleet, released):
    sources = "".join(file.read_text() for file in released.glob("sglang_guard/engine/*.py"))
    routes = set(re.findall(r'"(/guard/[\w/]+)"', sources))

    def served(pair):
        ports = {"prefill": pair.prefill.port, "decode": pair.decode.port, "bootstrap": pair.prefill.bootstrap_port}
        replies = {
            (route, method, server, requests.request(method, f"http://127.0.0.1:{port}{route}").status_code)
            for route in routes
            for method in ("GET", "POST")
            for server, port in ports.items()
        }
        return {reply for reply in replies if reply[-1] not in (404, 405)}

    old = served(fleet.old)
    assert {route for route, *_ in old} == routes
    assert lost(old, served(fleet.new)) == []


def series(worker):
    """The guard's series on /metrics, as their name, type and labels."""
    return [
        (sample.name, family.type, sample.labels | ({"version": ""} if "version" in sample.labels else {}))
        for family in text_string_to_metric_families(requests.get(f"{worker.url}/metrics").text)
        for sample in family.samples
        if sample.name.startswith("sglang_guard_")
    ]


def test_every_metric_with_its_labels(fleet, released):
    seen = set()
    for role in ("prefill", "decode"):
        old, new = map(series, both(fleet, role))
        seen |= {name.removesuffix("_count") for name, *_ in old}
        for name, kind, labels in old:
            assert any(now[:2] == (name, kind) and labels.items() <= now[2].items() for now in new), (name, labels)
    declared = python(released, "-c", "from sglang_guard import metrics; print(*metrics.ALL)").split()
    assert lost(declared, seen) == []  # or the comparison above would have left one out


@ROLES
def test_every_key_of_a_refusals_log_line(fleet, role):
    def first_refusal(worker):
        return json.loads(re.search(r'sglang_guard refusal (.*"too_long".*)', worker.log())[1])

    old, new = map(first_refusal, both(fleet, role))
    assert lost(keys(old), keys(new)) == []


@pytest.mark.parametrize("audited", ["old", "new"])
def test_the_keys_of_an_audit_of_workers_and_their_logs(fleet, released, audited):
    """Each version of the tool must read each version of the workers."""
    workers = vars(getattr(fleet, audited)).values()
    targets = [target for worker in workers for target in (worker.url, worker.log_file)]
    old, new = (json.loads(tool(code, "audit", "--json", *targets)) for code in (released, CHECKOUT))
    assert lost(keys(old), keys(new)) == []
    version = "0.1.0" if audited == "old" else __version__
    assert [[worker["guard_version"] for worker in report["workers"]] for report in (old, new)] == [[version] * 4] * 2


@pytest.mark.full
def test_the_keys_of_a_probe(fleet, released):
    arguments = ["probe", fleet.router.url, "--json", "--timing-samples=12", "--api-key=aster", "--api-key=birch"]
    old, new = (json.loads(tool(code, *arguments)) for code in (released, CHECKOUT))
    assert (new["format"], lost(keys(old), keys(new))) == (old["format"], [])


def test_the_charts_commands_pass(fleet):
    python(CHECKOUT, "-m", "sglang_guard.inspect.ready", fleet.new.decode.port)
    key = f"--tenant-signing-key-file={fleet.files / 'keys'}"
    assert "Result: pass" in python(CHECKOUT, "-m", "sglang_guard.inspect.smoke", fleet.router.url, key)
