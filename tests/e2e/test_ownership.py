"""The ownership ledger: slips in SGLang's bookkeeping give stock wrong answers, and a guarded worker repairs itself."""

import pytest

from sglang_guard.policy.refusal import Cause
from tests.e2e.checks import EVERY_RELEASE, PAGED, is_idle, states, status
from tests.lab.cluster.client import Pair, metric
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import slip_traffic
from tests.lab.faults.local_copies import ask
from tests.lab.faults.slip_traffic import Slips, wrong
from tests.lab.faults.slips import Slip

ROOMY = "--max-total-tokens 2048 --max-running-requests 8"
EVERYWHERE = [Slip.DANGLING, Slip.ALIAS, Slip.DOUBLE_FREE, Slip.WRONG_MATCH, Slip.STALE_ROW]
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


@pytest.mark.parametrize("release", [pytest.param("0.5.19", marks=full), "1.0.1"])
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
