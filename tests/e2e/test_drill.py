"""`drill` on real workers: it passes a sound fleet, fails a broken one, and moves no counter that pages anybody."""

import json
import threading
from types import SimpleNamespace

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from sglang_guard import drill_rooms, metrics
from sglang_guard.inspect import drill
from sglang_guard.inspect.endpoint import KEY_VARIABLE
from tests.e2e.tenants import SECRET, SIGNING_KEY
from tests.lab.cluster.client import PATIENCE_S, Pair, breaker_openings, greedy, metric, post, prompt
from tests.lab.cluster.processes import Cluster
from tests.lab.faults import sabotage

pytestmark = pytest.mark.full

ADMIN_KEY = "made-up-admin-key"
DRILLS = f"--guard-pool clamp --guard-drills on --admin-api-key {ADMIN_KEY}"
CHECKS = {"protections", "honest", "short", "swapped", "withheld write", "over-long", "skipped", "other leg"}
CHECKS |= {"held pages", "pages return", "tenants"}
GOOD_RESULTS = {"verified", "written", "confirmed", "skipped"}  # a router's health check skips the transfer


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setenv(drill.ADMIN_KEY_VARIABLE, ADMIN_KEY)

    def run(*argv):
        code = drill.main([*(str(getattr(each, "url", each)) for each in argv), "--json"])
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
    )
    return {
        (worker.role, sample.name, *sample.labels.values()): sample.value
        for worker in workers
        for family in text_string_to_metric_families(requests.get(f"{worker.url}/metrics", timeout=PATIENCE_S).text)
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
            argv = [router, "--send-key-to-workers", "--tenant-signing-key-file", key]
            yield SimpleNamespace(workers=workers, router=router, argv=argv, broken=broken)

    def test_a_sound_fleet_passes_ten_times_and_nobody_is_paged(self, fleet, run):
        before, verified = alarming(*fleet.workers), metric(fleet.workers[1].url, metrics.HANDOFFS.name)
        for _ in range(10):
            report = run(*fleet.argv)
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
        assert (report.code, report.having("not run") >= {"withheld write", "tenants"}) == (0, True), report.findings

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
