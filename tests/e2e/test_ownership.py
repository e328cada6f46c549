"""The ownership ledger: slips in SGLang's bookkeeping give stock wrong answers, and a guarded worker repairs itself."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from sglang_guard.engine.ownership.repair import MAX_REPAIRS
from sglang_guard.policy.refusal import Cause
from tests.e2e.checks import EVERY_RELEASE, PAGED, TWO_CORES, is_idle, states, status
from tests.lab.cluster.client import Pair, eventually, greedy, metric, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.cluster.shapes import EVERYWHERE, ROOMY, SHAPES
from tests.lab.faults import scenarios, slip_traffic
from tests.lab.faults.local_copies import ask, is_decoding
from tests.lab.faults.slip_traffic import ADMIN, Slips, wrong
from tests.lab.faults.slips import Slip

full = pytest.mark.full


@pytest.fixture
def switch(tmp_path):
    return Slips(tmp_path)


def findings(worker):
    names = ("rejections", "recomputed", "would_reject")
    return sum(metric(worker.url, f"sglang_guard_{name}_total", reason="ownership") for name in names)


def repairs_itself(server, worker, switch, slips, refusals=False, stock=None):
    """Without `refusals`, every request must be answered."""
    asked = slip_traffic.bodies("slips")
    right = slip_traffic.right_answers(server, asked)
    assert (states(worker)["ownership"], findings(worker)) == ("active", 0), status(worker)["protections"]["ownership"]
    for slip in slips:
        if stock is not None:
            assert wrong(slip_traffic.run(stock, stock, switch, slip, asked), right), slip
        before = findings(worker), status(worker)["ownership"]["repairs"]
        replies = slip_traffic.run(server, worker, switch, slip, asked)
        assert not wrong(replies, right), slip
        for name, reply in replies.items():
            if reply.verdict != 200 and refusals and name != "bystander":
                assert (reply.verdict, Cause.OWNERSHIP.message in reply.text) == (500, True), (slip, reply)
            else:
                assert reply.tokens == right[name], (slip, name)
        assert findings(worker) > before[0], slip
        assert status(worker)["ownership"]["repairs"] > before[1], slip
        after = findings(worker)
        assert {name: ask(server, body).tokens for name, body in asked.items()} == right, slip
        assert (findings(worker), is_idle(worker)) == (after, True), slip


@pytest.mark.parametrize("release", EVERY_RELEASE)
def test_an_ordinary_server_computes_struck_requests_again(release, switch):
    with Cluster(release, overlap=True, env=switch.env | {"GUARD_LAB_SHIMS": "streams"}) as cluster:
        flags = f"{ROOMY} {PAGED}"
        server, stock = cluster.worker("ordinary", flags), cluster.worker("ordinary", flags, launcher=STOCK)
        cluster.wait()
        repairs_itself(server, server, switch, EVERYWHERE, stock=stock)


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_both_legs_repair_themselves(release, tmp_path):
    switches = {"prefill": Slips(tmp_path), "decode": Slips(tmp_path)}
    with Cluster(release) as cluster:
        pair = Pair(
            cluster.worker("prefill", ROOMY, env=switches["prefill"].env),
            cluster.worker("decode", f"{ROOMY} --disaggregation-decode-enable-radix-cache", env=switches["decode"].env),
        )
        cluster.wait()
        on_prefill = [Slip.DANGLING, Slip.DOUBLE_FREE, Slip.WRONG_MATCH]
        repairs_itself(pair, pair.prefill, switches["prefill"], on_prefill, refusals=True)
        assert metric(pair.prefill.url, "sglang_guard_recomputed_total", reason="ownership") > 0
        on_decode = [Slip.DANGLING, Slip.ALIAS, Slip.DOUBLE_FREE, Slip.STALE_ROW]
        repairs_itself(pair, pair.decode, switches["decode"], on_decode)


@full
@pytest.mark.parametrize("name", [name for name, shape in SHAPES.items() if not shape.is_slow])
def test_each_shape_repairs_itself(name, switch, tmp_path):
    shape = SHAPES[name]
    with Cluster(shape.release) as cluster:
        server, worker = shape.start(cluster, tmp_path, switch.env)
        own = [slip for slip in shape.slips if slip not in EVERYWHERE]
        stock = shape.start(cluster, tmp_path / "stock", switch.env, STOCK)[0] if own else None
        cluster.wait()
        repairs_itself(server, worker, switch, shape.slips)
        for slip in own:
            asked = slip_traffic.bodies("slips")
            assert wrong(slip_traffic.run(stock, stock, switch, slip, asked), slip_traffic.right_answers(server, asked))


@full
@pytest.mark.parametrize("name", [name for name, shape in SHAPES.items() if shape.is_slow])
def test_speculation(name, switch, tmp_path):
    """The second turn reads the slots of the first one's accepted drafts."""
    shape, stem = SHAPES[name], prompt(12, "repeats") * 6
    with Cluster(shape.release) as cluster:
        server, _ = shape.start(cluster, tmp_path, switch.env)
        cluster.wait()

        def answer(ids, new_tokens=4, **fields):
            reply = post(f"{server.url}/generate", greedy(ids, new_tokens, routed_dp_rank=0, **fields), 600)
            return reply.tokens, reply.json()["meta_info"]

        first, _ = answer(stem, 12)
        second, info = answer([*stem, *first, 7])
        assert (info["cached_tokens"] >= 64, info["spec_verify_ct"] > 0) == (True, True)
        answer(prompt(66, "another"), 1)
        assert (states(server)["ownership"], findings(server)) == ("active", 0)
        struck = switch.arm(shape.slips[0])
        again, info = answer(stem, 12)
        assert (again, struck in server.log(), findings(server), info["num_retractions"]) == (first, True, 1, 1)
        assert (answer([*stem, *first, 7])[0], findings(server)) == (second, 1)


@full
def test_modes_refusals_the_drill_and_the_bound(switch, tmp_path):
    other = Slips(tmp_path)
    with Cluster("1.0.1", overlap=True, env=switch.env | {"GUARD_LAB_SHIMS": "streams"}) as cluster:
        server = cluster.worker("ordinary", f"{ROOMY} --guard-drills on --admin-api-key made-up")
        observing = cluster.worker("ordinary", f"{ROOMY} --guard-checks ownership=observe", env=other.env)
        cluster.wait()
        asked = slip_traffic.bodies("modes")
        right = slip_traffic.right_answers(server, asked)
        assert wrong(slip_traffic.run(observing, observing, other, Slip.STALE_ROW, asked), right) == ["running"]
        would = metric(observing.url, "sglang_guard_would_reject_total", reason="ownership")
        assert (states(observing)["ownership"], would, status(observing)["ownership"]["repairs"]) == ("observing", 1, 0)

        disown = f"{server.url}/guard/drill/disown?request="
        tries = [("job-1", ADMIN), ("sglang-guard-drill-1", None), ("sglang-guard-drill-1", ADMIN)]
        assert [post(disown + start, {}, headers=key).status for start, key in tries] == [400, 401, 202]
        assert ask(server, asked["new"] | {"rid": "sglang-guard-drill-1"}).tokens == right["new"]
        drilled = metric(server.url, "sglang_guard_drill_refusals_total", reason="ownership")
        assert (drilled, findings(server), status(server)["ownership"]["repairs"]) == (1, 0, 0)

        # A grammar may have taken the wrong token, so this stream ends after its last good one.
        constrained = greedy(prompt(90, "grammar"), 30, stream=True, sampling={"regex": "[a-z ]{400}"})
        whole = ask(server, constrained).tokens
        switch.arm(Slip.STALE_ROW)
        cut = ask(server, constrained)
        got = json.loads([line for line in cut.text.splitlines() if '"output_ids"' in line][-1][5:])["output_ids"]
        assert (cut.verdict, Cause.OWNERSHIP.message in cut.text, got) == (500, True, whole[: len(got)])

        for repairs in range(2, MAX_REPAIRS + 1):
            switch.arm(Slip.DOUBLE_FREE)
            assert ask(server, asked["new"] | {"extra_key": str(repairs)}).tokens == right["new"]
        assert requests.get(f"{server.url}/health").status_code == 200
        with ThreadPoolExecutor(1) as pool:  # SGLang would end an idle worker whose free list is wrong
            pool.submit(ask, server, greedy(prompt(20), 900))
            assert eventually(lambda: is_decoding(server), 10)
            switch.arm(Slip.DOUBLE_FREE)
            assert ask(server, asked["new"] | {"extra_key": "last"}).status == 500
            assert status(server)["ownership"] == {"repairs": MAX_REPAIRS, "past_bound": True}
            assert requests.get(f"{server.url}/health").status_code == 503
            assert metric(server.url, "sglang_guard_ownership_unhealthy") == 1


@full
def test_a_layout_that_the_guard_misjudges_shows_in_the_warm_up_and_refuses_nothing(switch, answers):
    with Cluster("1.0.1") as cluster:
        misjudged = cluster.worker("ordinary", ROOMY, env=switch.env | {"GUARD_LAB_SHIMS": "other_numbering"})
        unknown = cluster.worker("ordinary", f"{ROOMY} --pp-size 2", env=TWO_CORES, fork=False)
        cluster.wait()
        for worker, reason in ((misjudged, "misjudged this layout"), (unknown, "pipeline parallelism")):
            found = status(worker)["protections"]["ownership"]
            assert (found["state"], reason in found["reason"]) == ("unavailable", True)
            assert (scenarios.honest_answers(worker), findings(worker)) == (answers, 0)
