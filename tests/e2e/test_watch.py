"""--guard-watch: a live worker follows its files, which are laid out as Kubernetes mounts a ConfigMap."""

import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests

from sglang_guard.inspect import audit
from tests.e2e.checks import states, status
from tests.e2e.tenants import SECRET, SIGNING_KEY, cached, signed
from tests.lab.cluster.client import Pair, eventually, greedy, metric, post, prompt
from tests.lab.cluster.mount import Mount
from tests.lab.cluster.processes import Cluster, free_port
from tests.lab.faults.injected import Fault

pytestmark = pytest.mark.full
WITHIN_S = 15
ROOMY = "--max-total-tokens 2048 --guard-watch on"
HEADER = "x-request-id-tenant"


def change(mount, workers, **files):
    before = [status(worker)["settings_revision"] for worker in workers]
    mount.update(**files)
    for worker, number in zip(workers, before, strict=True):
        assert eventually(lambda w=worker, n=number: status(w)["settings_revision"] > n, WITHIN_S)


def flags_for(mount):
    names = {"config": "settings", "tenant-secret-file": "secret", "tenant-signing-key-file": "keys"}
    names |= {"tenant-groups-file": "groups", "tenant-revoked-file": "revoked"}
    flags = " ".join(f"--guard-{flag} {mount.folder / name}" for flag, name in names.items())
    return f"{flags} {ROOMY} --guard-tenant-source header:{HEADER}"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    files = {"settings": "mode: observe\n", "secret": SECRET, "keys": SIGNING_KEY, "groups": "", "revoked": ""}
    mount = Mount(tmp_path_factory.mktemp("watch") / "mount", **files)
    flags = flags_for(mount)
    with Cluster("1.0.1") as cluster:
        workers = cluster.worker("prefill", flags), cluster.worker("decode", f"{flags} --tokenizer-worker-num 2")
        router = cluster.router("smg", *workers, flags="--disable-circuit-breaker")
        assert eventually(lambda: all(status(worker)["settings_revision"] for worker in workers), 60)
        yield SimpleNamespace(mount=mount, workers=workers, pair=Pair(*workers), router=router)


def ask(fleet, tenant=None, first=None):
    return post(f"{fleet.router.url}/generate", greedy(prompt(60, first=first)), headers={HEADER: tenant})


def test_from_observe_to_enforce_and_back_under_traffic(fleet):
    decode, running = fleet.pair.decode, True

    def traffic():
        answers = []
        while running:
            answers.append(ask(fleet).tokens)
        return answers

    with ThreadPoolExecutor() as pool:
        answers = pool.submit(traffic)
        try:
            for text, state, expected in [
                ("mode: enforce\n", "active", 400),
                ("checks: {receipt: observe, write_check: observe}\n", "observing", 200),
                ("receipts: optional\n", "observing", 400),
                ("mode: observe\n", "observing", 200),
            ]:
                change(fleet.mount, fleet.workers, settings=text)
                assert (states(decode)["receipt"], ask(fleet, first=Fault.CUT_PROMPT).status) == (state, expected)
                assert ask(fleet, first=Fault.ERASE_RECEIPT).status == (500 if state == "active" else 200)
                gauge = "sglang_guard_protection", {"protection": "receipt", "state": state}
                assert eventually(lambda gauge=gauge: metric(decode.url, gauge[0], **gauge[1]), 10)
        finally:
            running = False
        assert len({tuple(tokens) for tokens in answers.result()}) == 1
    assert eventually(lambda: metric(decode.url, "sglang_guard_enforcing") == 0, 10)
    assert [metric(decode.url, "sglang_guard_info", mode=mode) for mode in ("observe", "enforce")] == [1, 0]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"settings": "mode: [observe\n"}, "not valid YAML"),
        ({"settings": "mode: observe\nscrub: on\n"}, "scrub cannot change without a restart"),
        ({"keys": "short"}, "too short"),
    ],
    ids=["broken", "needs a restart", "a bad key"],
)
def test_a_file_that_cannot_be_used_keeps_its_old_content_and_holds_no_revocation_back(fleet, files, reason):
    decode = fleet.pair.decode
    change(fleet.mount, fleet.workers, settings="mode: enforce\n", keys=SIGNING_KEY, revoked="")
    assert (status(decode)["settings_problem"], metric(decode.url, "sglang_guard_settings_rejected")) == (None, 0)
    fleet.mount.update(**files)
    assert eventually(lambda: reason in (status(decode)["settings_problem"] or ""), WITHIN_S)
    assert (metric(decode.url, "sglang_guard_settings_rejected"), reason in decode.log()) == (1, True)
    assert status(decode)["settings"]["mode"] == "enforce"
    assert ask(fleet, signed("aster"), Fault.CUT_PROMPT).status == 400
    before = status(decode)["tenant_fingerprints"]
    assert ask(fleet, signed("birch")).status == 200
    fleet.mount.update(revoked="birch\n")
    assert eventually(lambda: not any(before[0] in status(w)["tenant_fingerprints"] for w in fleet.workers), WITHIN_S)
    assert [ask(fleet, signed(name)).status for name in ("birch", "aster")] == [400, 200]
    assert (status(decode)["settings"]["mode"], reason in status(decode)["settings_problem"]) == ("enforce", True)


def test_audit_finds_a_worker_whose_copy_of_a_list_lags(fleet, tmp_path, capsys):
    def rows():
        audit.main([*(worker.url for worker in (*fleet.workers, other)), "--json"])
        return [row for row in json.loads(capsys.readouterr().out)["findings"] if row["check"] == "tenant files"]

    files = {"settings": "mode: enforce\n", "secret": SECRET, "keys": SIGNING_KEY, "groups": "", "revoked": "elder\n"}
    change(fleet.mount, fleet.workers, **files)
    copy = Mount(tmp_path / "copy", **files)
    with Cluster("1.0.1") as cluster:
        other = cluster.worker("prefill", flags_for(copy))
        cluster.wait()
        assert rows() == []
        change(fleet.mount, fleet.workers, revoked="elder\nfir\n")
        (row,) = rows()
        assert (row["result"], [other.url] in row["data"]["fingerprints"].values()) == ("finding", True)
        copy.update(revoked="# in another order\r\nfir\r\nelder\r\n")
        assert eventually(lambda: rows() == [], WITHIN_S)


def test_keys_groups_revocations_and_missing_tenants(fleet):
    newer = SIGNING_KEY[::-1]
    change(fleet.mount, fleet.workers, settings="tenant-missing: reject\n", keys=f"{newer}\n")
    assert [ask(fleet, tenant).status for tenant in (None, signed("aster"), signed("aster", newer))] == [400, 400, 200]

    def hit(name):
        return cached(fleet.router, greedy(prompt(60, "grouped")), {HEADER: signed(name, newer)}) > 0

    groups = "".join(f"{hashlib.sha256(name).hexdigest()} one team\n" for name in (b"cedar", b"dogwood"))
    assert [hit("cedar"), hit("dogwood")] == [False, False]
    change(fleet.mount, fleet.workers, groups=groups)
    assert [hit("cedar"), hit("dogwood")] == [False, True]
    change(fleet.mount, fleet.workers, revoked="# lost its laptop\r\ncedar\r\n")
    refused = ask(fleet, signed("cedar", newer))
    assert (refused.status, "has been revoked" in refused.text, hit("dogwood")) == (400, True, True)


@pytest.mark.parametrize("parallel", ["--tp-size 2", "--pp-size 2"])
def test_all_nodes_follow_the_first_ones_file(tmp_path, parallel):
    """The second node's copy never changes. Ranks that judged a hand-off differently would hang."""
    first, second = (Mount(tmp_path / name, settings="mode: observe\n") for name in ("first", "second"))
    with Cluster("1.0.1", env={"SGLANG_CPU_OMP_THREADS_BIND": "0"}) as cluster:
        flags = f"{ROOMY} {parallel} --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()} --node-rank"
        other = cluster.launch("decode", f"{flags} 1 --guard-config {second.folder}/settings")
        decode = cluster.worker("decode", f"{flags} 0 --guard-config {first.folder}/settings")
        cores = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
        pair = Pair(cluster.worker("prefill", f"{ROOMY} {parallel}", env=cores), decode)
        cluster.wait()
        expected = pair.ask(greedy(prompt(50))).tokens
        for mode, refusal in [("enforce", 400), ("observe", 200)] * 2:
            first.update(settings=f"mode: {mode}\n")
            deadline = time.monotonic() + WITHIN_S
            while (found := pair.ask(greedy(prompt(50, first=Fault.CUT_PROMPT))).status) != refusal:
                assert (found, time.monotonic() < deadline) == (600 - refusal, True)
            assert pair.ask(greedy(prompt(50))).tokens == expected
            assert eventually(lambda mode=mode: status(decode)["settings"]["mode"] == mode, 5)
            assert states(decode)["receipt"] == ("active" if mode == "enforce" else "observing")
        assert eventually(lambda: "revision 4 of the settings is in force" in other.log(), 10)
        assert requests.get(f"{decode.url}/health").ok
