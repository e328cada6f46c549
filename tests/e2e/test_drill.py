"""`drill` on real workers: it passes a sound fleet, fails a broken one, and moves no counter that pages anybody."""

import json
import re
import threading
from types import SimpleNamespace

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from sglang_guard import drill_rooms, metrics
from sglang_guard.inspect import audit, drill
from sglang_guard.inspect.drill import gateway
from sglang_guard.inspect.endpoint import KEY_VARIABLE
from sglang_guard.inspect.probe.identities import VARIABLES
from sglang_guard.policy.namespace import Secret
from tests.e2e.tenants import SECRET, SIGNING_KEY
from tests.lab.cluster import dynamo
from tests.lab.cluster.client import PATIENCE_S, Pair, breaker_openings, greedy, metric, post, prompt
from tests.lab.cluster.front_ends import Fleet
from tests.lab.cluster.processes import Cluster
from tests.lab.faults import sabotage
from tests.lab.faults.injected import Fault
from tests.unit.http_server import serving

pytestmark = pytest.mark.full

ADMIN_KEY = "made-up-admin-key"
DRILLS = f"--guard-pool clamp --guard-drills on --admin-api-key {ADMIN_KEY}"
ON_ANY = {"protections", "ranks", "honest", "disowned slot", "over-long", "tenants", "pages return"}
CHECKS = ON_ANY | {"short", "swapped", "withheld write", "skipped", "other leg", "held pages"}
TWO_CORES = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
GOOD_RESULTS = {"verified", "written", "confirmed", "skipped"}  # a router's health check skips the transfer


@pytest.fixture
def run(capsys, monkeypatch):
    for name in (KEY_VARIABLE, *VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(drill.ADMIN_KEY_VARIABLE, ADMIN_KEY)

    def run(*argv, command=drill):
        code = command.main([*(str(getattr(each, "url", each)) for each in argv), "--json"])
        out, err = capsys.readouterr()
        assert ADMIN_KEY not in out + err
        report = SimpleNamespace(code=code, **json.loads(out))
        report.having = lambda result: {row["check"] for row in report.findings if row["result"] == result}
        return report

    return run


def alarming(*workers):
    """Every sample that an alert reads as bad news."""
    bad = (
        metrics.REJECTIONS,
        metrics.WOULD_REJECT,
        metrics.HANDOFFS,
        metrics.DIGESTS,
        metrics.WRITE_CHECKS,
        metrics.HOLDS,
        metrics.RECOMPUTED,
        metrics.OWNERSHIP_REPAIRS,
        metrics.TENANT_REQUESTS,
    )
    return {
        (worker.role, sample.name, *sample.labels.values()): sample.value
        for worker in workers
        for family in text_string_to_metric_families(
            requests.get(f"{worker.guard_url}/metrics", timeout=PATIENCE_S).text
        )
        for sample in family.samples
        if sample.name in [each.name for each in bad] and not GOOD_RESULTS & {*sample.labels.values()}
    }


class TestEveryProtection:
    @pytest.fixture(scope="class")
    def fleet(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("drill")
        (broken := folder / "broken").write_text("")
        (secret := folder / "secret").write_text(SECRET)
        (key := folder / "key").write_text(SIGNING_KEY)
        flags = f"{DRILLS} --page-size 16 --guard-kv-digest on --guard-scrub on "
        flags += f"--guard-tenant-source header:x-tenant --guard-tenant-secret-file {secret} "
        flags += f"--guard-tenant-signing-key-file {key}"
        with Cluster("1.0.1", launcher=sabotage.LAUNCHER, env={sabotage.VARIABLE: str(broken)}) as cluster:
            workers = [cluster.worker(role, flags) for role in ("prefill", "decode")]
            router = cluster.router("sglang-router", *workers)
            yield SimpleNamespace(
                workers=workers, router=router, argv=[router, "--send-key-to-workers"], broken=broken, key=key
            )

    def test_a_sound_fleet_passes_ten_times_and_nobody_is_paged(self, fleet, run):
        before, verified = alarming(*fleet.workers), metric(fleet.workers[1].url, metrics.HANDOFFS.name)
        for signing in [["--tenant-signing-key-file", fleet.key], *[[]] * 9]:
            report = run(*fleet.argv, *signing)
            assert (report.code, report.having("pass")) == (0, CHECKS), report.findings
            assert report.run["seconds"] < 60
        assert before
        assert alarming(*fleet.workers) == before
        # An idle fleet would otherwise look as if it served requests and verified none.
        assert metric(fleet.workers[1].url, metrics.HANDOFFS.name, result="verified") >= verified + 40
        assert breaker_openings(fleet.router) == 0
        refusals = [line for worker in fleet.workers for line in worker.log().splitlines() if "guard refusal" in line]
        assert refusals
        assert all('"drill": true' in line for line in refusals)

    def test_it_passes_beside_traffic_and_changes_no_answer(self, fleet, run):
        def ask():
            return post(f"{fleet.router.url}/generate", greedy(prompt(20))).tokens

        expected, answers, done = ask(), [], threading.Event()

        def keep_asking():
            while not done.is_set():
                answers.append(None)  # stays if the request fails
                answers[-1] = ask()

        (traffic := threading.Thread(target=keep_asking)).start()
        try:
            report = run(*fleet.argv, "--max-tokens", 200)
        finally:
            done.set()
            traffic.join()
        assert (report.code, report.having("pass") >= CHECKS - {"pages return"}) == (0, True), report.findings
        assert len(answers) > 3
        assert answers == [expected] * len(answers)

    def test_a_listed_prefill_gets_no_admin_key_unasked(self, fleet, run):
        report = run(fleet.router, "--max-tokens", 1)
        assert (report.code, report.having("not run") >= {"withheld write", "gateway"}) == (0, True), report.findings

    def test_a_drills_tenants_are_no_way_round_the_signatures(self, fleet):
        pair, body = Pair(*fleet.workers), greedy(prompt(50, "salted"), cache_salt=drill_rooms.fresh_name())

        def cached(**fields):
            return pair.legs(body | fields)[0].json()["meta_info"]["cached_tokens"]

        assert [cached(bootstrap_room=drill_rooms.fresh()) > 0 for _ in range(2)] == [False, True]
        assert [cached() for _ in range(2)] == [0, 0]
        forged = body | pair.room() | {"bootstrap_room": drill_rooms.fresh()}
        assert post(f"{pair.prefill.url}/generate", forged, headers={"x-tenant": "aster"}).status == 400

    def test_a_write_is_withheld_only_for_an_admin_and_only_in_the_named_room(self, fleet):
        pair, room = Pair(*fleet.workers), drill_rooms.fresh()

        def withhold(room, key):
            url = f"{pair.prefill.url}/guard/drill/withhold?room={room}"
            return post(url, {}, headers={"Authorization": f"Bearer {key}"}).status

        def status_in(room):
            return pair.ask(greedy(prompt(50, room), bootstrap_room=room)).status

        assert (withhold(room, "another"), withhold(12345, ADMIN_KEY), withhold(room, ADMIN_KEY)) == (401, 400, 202)
        assert [status_in(each) for each in (12345, drill_rooms.fresh(), room)] == [200, 200, 500]

    @pytest.mark.parametrize(
        ("protection", "check"),
        [
            ("receipt", "swapped"),
            ("kv_digest", "withheld write"),
            ("write_check", "withheld write"),
            ("scrub", "honest"),
            ("ownership", "disowned slot"),
            ("hold_pages", "held pages"),
            ("tenants", "tenants"),
            ("admission", "over-long"),
            ("skip", "skipped"),
            ("notices", "other leg"),
        ],
    )
    def test_one_broken_protection_fails_it(self, fleet, run, protection, check):
        fleet.broken.write_text(protection)
        try:
            report = run(*fleet.argv, "--max-tokens", 50, "--timeout", 15)
        finally:
            fleet.broken.write_text("")
        assert (report.code, check in report.having("finding")) == (1, True), report.findings
        assert "protections" not in report.having("finding")


def test_nixl_on_the_oldest_release_and_a_decode_that_observes(run):
    flags = f"{DRILLS} --disaggregation-transfer-backend nixl"
    with Cluster("0.5.18", env={"GUARD_LAB_SHIMS": "nixl"}) as cluster:
        prefill, decode = (cluster.worker(role, flags) for role in ("prefill", "decode"))
        observing = cluster.worker("decode", f"{flags} --guard-checks receipt=observe")
        cluster.wait()
        before = alarming(prefill, decode, observing)
        report = run(prefill, decode)
        assert (report.code, report.having("pass")) == (0, CHECKS), report.findings
        report = run(prefill, observing)
        assert (report.code, report.having("finding"), "honest" in report.having("pass")) == (1, {"protections"}, True)
        assert "guard refusal" not in observing.log()
        assert alarming(prefill, decode, observing) == before


def passed_on(report, check):
    """Each worker or rank on which the check passed."""
    rows = (row for row in report.findings if (row["check"], row["result"]) == (check, "pass"))
    return {name for row in rows for name in row["target"].split(" to ")}


@pytest.mark.parametrize("front_end", ["http", "rust"])
def test_every_rank_is_reached_under_dp_attention(run, front_end):
    flags = f"{DRILLS} --tp-size 2 --attn-dp-size 2 --max-total-tokens 2048"
    env = {"GUARD_LAB_SHIMS": "mla dp_attention", **TWO_CORES}
    with Cluster("1.0.1", model="mla", env=env, front_end=front_end) as cluster:
        workers = [cluster.worker(role, flags) for role in ("prefill", "decode")]
        cluster.wait()
        before, report = alarming(*workers), run(*workers, "--max-tokens", 100)
        assert (report.code, report.having("pass")) == (0, CHECKS), report.findings
        for check in CHECKS - {"protections", "ranks", "pages return"}:
            assert passed_on(report, check) == {f"{each.url} rank {rank}" for each in workers for rank in (0, 1)}
        assert alarming(*workers) == before
        if front_end == "http":  # SGLang's own count of each rank's work
            for rank in "01":
                assert metric(workers[1].url, "sglang:kv_transfer_bootstrap_ms_count", dp_rank=rank) > 0


@pytest.mark.parametrize(("front_end", "release"), [("rust", "1.0.1"), ("grpc", "0.5.23"), ("dynamo", "0.5.21")])
def test_each_front_end_is_drilled_and_its_refusals_can_be_traced(run, front_end, release, tmp_path):
    (secret := tmp_path / "secret").write_text(SECRET)
    flags = f"--admin-api-key {ADMIN_KEY} --max-total-tokens 1400"
    flags += " --disable-radix-cache" if front_end == "grpc" else ""
    with Cluster(release) as cluster:
        fleet = Fleet(cluster, front_end, {"drills": "on", "tenant_secret_file": str(secret)}, flags)
        workers = fleet.prefill, fleet.decode
        targets = [each.guard_url for each in workers] if front_end == "dynamo" else [fleet.routers[0]]
        before, report = alarming(*workers), run(*targets, "--send-key-to-workers")
        unseen = {"rust": set(), "grpc": {"tenants", "pages return"}, "dynamo": {"pages return"}}[front_end]
        assert (report.code, report.having("pass")) == (0, CHECKS - unseen), report.findings
        assert (alarming(*workers), report.run["seconds"] < 60) == (before, True)

        if front_end != "rust":
            url, admin = f"{fleet.decode.guard_url}/guard/drill/generate", {"Authorization": f"Bearer {ADMIN_KEY}"}
            body = greedy(prompt(9), rid=(name := drill_rooms.fresh_name()), cache_salt=name, bootstrap_room=7)
            real_salt = body | {"cache_salt": "aster", "bootstrap_room": drill_rooms.fresh()}
            replies = post(url, body), post(url, body, headers=admin), post(url, real_salt, headers=admin)
            assert [reply.status for reply in replies] == [401, 422, 422]

        salt = {"cache_salt": "aster" * 8}
        fields = {"rust": {**salt, "rid": "gateway-7"}, "grpc": {}, "dynamo": {"nvext": salt}}[front_end]
        reply = fleet.ask(prompt(100, first=Fault.CUT_PROMPT), headers={"x-request-id": "gateway-7"}, **fields)
        logged = json.loads(re.findall(r'refusal ({"reason": "count_mismatch".*})', fleet.decode.log())[-1])
        tenant = None if front_end == "grpc" else Secret(SECRET.encode()).pseudonym(b"single " + b"aster" * 8)
        assert (reply.status, logged.get("tenant")) == (400, tenant)
        if front_end == "dynamo":  # the worker hears the frontend's own id, which that logs beside the gateway's
            assert re.search(f"{logged['x_request_id']}.*gateway-7", fleet.routers[0].log())
        else:
            assert logged["request_id" if front_end == "grpc" else "x_request_id"].startswith("gateway-7")


@pytest.mark.parametrize(
    ("front_end", "release"), [("http", "0.5.19"), ("rust", "1.0.1"), ("grpc", "0.5.18"), ("dynamo", "0.5.21")]
)
def test_the_audits_remedies_work_and_an_ordinary_server_is_drilled(run, front_end, release, tmp_path):
    """Of each remedy, the first flag that it names is applied."""

    def start(cluster, flags):
        ours = {flag: value for flag, value in flags.items() if flag.startswith("guard-")}
        env = {f"SGLANG_{flag.upper().replace('-', '_')}": value for flag, value in ours.items()}
        sglangs = " ".join(f"--{flag} {value}" for flag, value in flags.items() if flag not in ours)
        if front_end == "dynamo":
            worker = cluster.start(dynamo.DynamoWorker("ordinary", sglangs, tmp_path / "registry", True, env))
        else:
            worker = cluster.worker("ordinary", sglangs, env=env, front_end=front_end)
        cluster.wait()
        return worker, {"grpc": worker.url.replace("http", "grpc"), "dynamo": worker.guard_url}.get(front_end, worker)

    flags = {"guard-pool": "warn", "guard-tenant-source": "none", "guard-mode": "observe"}
    flags |= {"guard-drills": "on", "admin-api-key": ADMIN_KEY}
    with Cluster(release) as cluster:
        worker, target = start(cluster, flags)
        report = run(target, command=audit)
        assert report.having("finding") == {"guard", "pool", "prefix cache", "faults"}, report.findings
        for remedy in (row["remedy"] for row in report.findings if row["result"] == "finding"):
            flags |= dict(re.findall(r"[Ss]et --([a-z-]+) ?(\w*)", remedy))
        worker.stop()
        worker, target = start(cluster, flags)
        report = run(target, command=audit)
        assert report.code == 0, (flags, report.findings)
        before, report = alarming(worker), run(target)
        unseen = {"grpc": {"tenants", "pages return"}, "dynamo": {"pages return"}}.get(front_end, set())
        assert (report.code, report.having("pass"), alarming(worker)) == (0, ON_ANY - unseen, before), report.findings


class TestThroughAGateway:
    """The gateway knows each tenant by its key, and names it to the worker in a header."""

    TENANT = "x-request-id-tenant"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        flags = "--max-total-tokens 4096 --enable-cache-report --enable-response-store"
        with Cluster("1.0.1") as cluster:
            server = cluster.worker("ordinary", flags)
            cluster.wait()
            yield server

    @pytest.mark.parametrize(
        ("naming", "found"),
        [
            (lambda key, claim: key, set()),
            (lambda key, claim: None, {*gateway.CHECKS} - {"gateway conflict"}),
            (lambda key, claim: claim or key, {"gateway conflict"}),
        ],
        ids=["sound", "it loses the header", "a client's claim wins"],
    )
    def test_tenants_must_stay_apart(self, server, run, tmp_path, naming, found):
        def forward(request):
            name = naming(request.headers["Authorization"].split()[1], request.headers[self.TENANT])
            headers = {"Content-Type": "application/json", self.TENANT: name}
            url = server.url + request.path
            reply = requests.request(request.command, url, data=request.body, headers=headers, timeout=PATIENCE_S)
            request.reply(reply.status_code, reply.content)

        (keys := tmp_path / "keys").write_text("made-up-aster\nmade-up-birch\n")
        with serving(forward) as front:
            report = run(server, "--gateway", front.url, "--tenant-key-file", keys)
        assert (report.code, report.having("finding")) == (bool(found), found), report.findings
        assert found or report.having("pass") >= {*gateway.CHECKS}, report.findings
        assert "made-up-aster" not in json.dumps(report.findings)
