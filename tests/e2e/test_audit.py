"""`audit` and `exposure` on real workers, their routers and the logs that they write."""

import json
from types import SimpleNamespace

import pytest
import requests

from sglang_guard.inspect import audit, client, exposure
from sglang_guard.inspect.audit import sizes
from sglang_guard.inspect.endpoint import KEY_VARIABLE, Endpoint
from sglang_guard.inspect.findings import verdict
from sglang_guard.inspect.worker import Worker
from sglang_guard.policy.releases import TESTED
from tests.e2e.smoke_rows import protections_of
from tests.lab.cluster.client import PATIENCE_S, eventually, greedy, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster

KEY = "made-up-key"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
SIZES = [f"{name}_tokens" for name in ("pool", "capacity", "context", "input_limit")]


def recording(folder):
    return f"--log-requests --export-metrics-to-file --export-metrics-to-file-dir {folder}"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The incident, with a decode whose guard only observes."""
    exports = tmp_path_factory.mktemp("exports")
    with Cluster("0.5.19") as cluster:
        prefill = cluster.worker("prefill", "--log-requests --log-requests-level 0", launcher=STOCK)
        shown = {"SGLANG_EXPOSE_OWN_ENV_VARS": "1"}
        decode = cluster.worker(
            "decode", f"{recording(exports)} --guard-mode observe --guard-hold-pages off", env=shown
        )
        routers = [cluster.router(kind, prefill, decode) for kind in ("sglang-router", "smg")]
        yield SimpleNamespace(prefill=prefill, decode=decode, routers=routers, exports=exports)


@pytest.fixture(scope="module")
def sound():
    with Cluster("1.0.1") as cluster:
        flags = f"--guard-pool clamp --page-size 16 --api-key {KEY} --log-requests --log-requests-format json"
        server = cluster.worker("ordinary", flags)
        cluster.wait()
        yield server


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)

    def run(command, *argv):
        code = command.main([*map(str, argv), "--json"])
        out = capsys.readouterr().out
        assert KEY not in out
        return SimpleNamespace(code=code, **json.loads(out))

    return run


def results(report, target):
    return {row["check"]: row["result"] for row in report.findings if row["target"] == str(target)}


def facts(report):
    return sorted([worker[key] for key in ("role", "sglang_version", *SIZES)] for worker in report.workers)


def test_a_router_the_workers_and_their_logs_tell_one_story(fleet, run):
    workers = (fleet.prefill, fleet.decode)
    for targets in (
        *([router.url] for router in fleet.routers),
        [w.url for w in workers],
        [w.log_file for w in workers],
    ):
        report = run(audit, *targets)
        assert facts(report) == [
            ["decode", "0.5.19", 1400, 1368, 1024, 1017],
            ["prefill", "0.5.19", 512, 512, 1024, 505],
        ]
        assert (report.code, results(report, "Between workers")["limits"]) == (1, "finding")
    report = run(audit, fleet.routers[0].url)
    assert {"guard": "finding", "pool": "finding"}.items() <= results(report, fleet.prefill.url).items()
    assert {"guard": "finding", "pool": "pass"}.items() <= results(report, fleet.decode.url).items()
    assert results(report, fleet.decode.url)["deferred release"] == "finding"


def test_a_decode_that_observes_says_so_at_its_url_and_in_its_log(fleet, run):
    details = {
        row["detail"]
        for target in (fleet.decode.url, fleet.decode.log_file)
        for row in run(audit, target).findings
        if (row["check"], row["result"]) == ("guard", "finding")
    }
    [detail] = details
    assert all(word in detail for word in ("receipt", "skip", "observing"))
    assert helm_test_on(fleet.decode) == "finding"


def test_a_worker_whose_callers_all_look_alike_is_not_said_to_keep_tenants_apart(fleet, run):
    def after(headers):
        assert post(f"{fleet.routers[0].url}/generate", greedy(prompt(20), 2), headers=headers).status == 200
        (row,) = (row for row in run(audit, fleet.decode.url).findings if row["check"] == "prefix cache")
        return row["result"], "x-request-id-tenant" in row["remedy"]

    assert [after(None), after({"x-request-id-tenant": "aster"})] == [("note", True), ("pass", False)]


def helm_test_on(*workers):
    return verdict(protections_of(*(each.url for each in workers)))


@pytest.mark.full
def test_legs_that_cannot_compare_their_bytes_are_found_before_any_traffic(run):
    flags = "--guard-kv-digest on --guard-scrub on --guard-write-check off --guard-pool clamp"
    with Cluster("1.0.1") as cluster:
        decode, equal = (cluster.worker(role, flags) for role in ("decode", "prefill"))
        unequal = cluster.worker("prefill", f"{flags} --page-size 16")
        cluster.wait()
        for prefill, overall in ((equal, "pass"), (unequal, "finding")):
            report = run(audit, prefill.url, decode.url)
            (row,) = (row for row in report.findings if (row["check"], row["target"]) == ("faults", decode.url))
            still_open = {fault["fault"] for fault in row["data"]["faults"]}
            assert (report.result, "lost_write" in still_open) == ("finding", prefill is unequal)
            assert (row["result"], "lost_restore" in still_open) == ("finding", True)  # no digest sees that
            assert helm_test_on(prefill, decode) == overall


@pytest.mark.full
def test_a_sound_server_passes_but_only_with_its_key(sound, run, monkeypatch):
    assert run(audit, sound.url).code == 3
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    report = run(audit, sound.url)
    assert (report.code, facts(report)) == (0, facts(run(audit, sound.log_file)))


def sizes_agree(server):
    """What is worked out for a stock worker, against what the guard measures inside it."""
    info, status = (
        requests.get(server.url + path, headers=AUTHORISED, timeout=PATIENCE_S).json()
        for path in ("/server_info", "/guard/status")
    )
    worker = Worker.of("", info["version"], info)

    def measure(http):
        worker.endpoint = Endpoint(http, server.url, KEY, PATIENCE_S)
        return sizes.from_routes(worker)

    client.run(measure)
    assert [worker.summary()[name] for name in SIZES] == [status[name] for name in SIZES]


def test_the_arithmetic_on_decode(fleet):
    sizes_agree(fleet.decode)


@pytest.mark.full
def test_the_arithmetic_with_pages():
    with Cluster("1.0.1") as cluster:  # under `clamp`, /v1/models would not give the context
        server = cluster.worker("ordinary", "--guard-pool warn --page-size 16")
        cluster.wait()
        sizes_agree(server)


def test_exposure_finds_the_incident_in_each_record_of_it(fleet, run):
    for length in (505, 506, 700, 1100):
        body = greedy(prompt(length), 2, stream=length == 700)
        assert post(f"{fleet.routers[0].url}/generate", body).status == (400 if length > 1024 else 200)

    def lengths(*paths):
        return [request["prompt_tokens"] for request in run(exposure, *paths, "--pool", 512).requests]

    assert eventually(lambda: (paths := [*fleet.exports.iterdir()]) and lengths(*paths) == [506, 700], PATIENCE_S)
    assert lengths(fleet.decode.log_file) == [506, 700]
    assert eventually(lambda: lengths(fleet.prefill.log_file) == [506, 700], PATIENCE_S)
    assert eventually(lambda: lengths(fleet.prefill.log_file, fleet.decode.log_file) == [506, 700], PATIENCE_S)


@pytest.mark.full
def test_exposure_passes_a_server_that_refused(sound, run):
    for length, status in ((400, 200), (700, 400)):
        assert post(f"{sound.url}/generate", greedy(prompt(length), 2), headers=AUTHORISED).status == status
    assert requests.get(f"{sound.url}/health_generate", timeout=PATIENCE_S).ok
    assert run(exposure, sound.log_file, "--pool", 512).code == 0
    assert [request["prompt_tokens"] for request in run(exposure, sound.log_file, "--pool", 300).requests] == [400]


@pytest.mark.full
@pytest.mark.parametrize("release", TESTED)
def test_each_stock_release(release, run, tmp_path):
    with Cluster(release, launcher=STOCK) as cluster:
        server = cluster.worker("ordinary", f"{recording(tmp_path)} --admin-api-key {KEY}")
        cluster.wait()
        report = run(audit, server.url)
        assert facts(report) == facts(run(audit, server.log_file))
        [worker] = report.workers
        limit = worker["input_limit_tokens"]
        for form in ("text", "json"):
            assert (
                post(f"{server.url}/configure_logging", {"log_requests_format": form}, headers=AUTHORISED).status == 200
            )
            for length, status in ((limit, 200), (limit + 1, 400)):
                assert post(f"{server.url}/generate", greedy(prompt(length), 1, rid=form)).status == status

        def listed(pool, *paths):
            return [request["id"] for request in run(exposure, *paths, "--pool", pool, "--release", release).requests]

        assert eventually(lambda: listed(511, *tmp_path.iterdir()) == ["text", "json"], PATIENCE_S)
        assert (worker["sglang_version"], listed(511, server.log_file)) == (release, ["text", "json"])
        assert '"request.finished"' in server.log()
        assert run(exposure, server.log_file, "--pool", 512, "--release", release).code == 0
