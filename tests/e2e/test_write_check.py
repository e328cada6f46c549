"""The write check of a hand-off, and the metadata in the receipt. test_local_copies.py has the other copies."""

import signal
from types import SimpleNamespace

import pytest

from tests.e2e.checks import PAGED, TWO_CORES, cancel, depends_on_the_neighbour, handoffs, states, write_checks
from tests.lab.cluster.client import Pair, busy, eventually, greedy, metric, prompt, together
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.injected import Fault

ROOMY = "--max-total-tokens 1400 --max-running-requests 8"
LOSSES = [Fault.LOSE_KV, Fault.LOSE_LAYER, Fault.TEAR_LAYER, Fault.LOSE_PAGE]
full = pytest.mark.full


def assert_unwritten(pair, fault, length=60, seed=0, **fields):
    def counts():
        return [write_checks(pair.decode, "unwritten"), handoffs(pair.decode, "write_check")]

    before = counts()
    reply = pair.ask(greedy(prompt(length, seed, fault), **fields), timeout=120)
    assert (reply.verdict, "never written" in reply.text, reply.has_tokens) == (500, True, False), reply
    assert counts() == [before[0] + 1, before[1] + 1]


def assert_no_false_alarm(pair, answers):
    before = write_checks(pair.decode, "written")
    assert scenarios.honest_answers(pair) == answers
    assert write_checks(pair.decode, "written") == before + scenarios.HONEST_HANDOFFS


@pytest.fixture(scope="module", params=[pytest.param("0.5.19", marks=full), "1.0.1"])
def fleet(request):
    with Cluster(request.param) as cluster:
        prefill = cluster.worker("prefill", f"{PAGED} --guard-pool clamp")
        stock_prefill = cluster.worker("prefill", PAGED, launcher=STOCK)
        few_rows = f"{PAGED} --max-running-requests 4"
        decode = cluster.worker("decode", f"{few_rows} --guard-receipts optional")
        observer = cluster.worker("decode", f"{few_rows} --guard-mode observe")
        cluster.wait()
        yield SimpleNamespace(
            guarded=Pair(prefill, decode), stock_prefill=Pair(stock_prefill, decode), observed=Pair(prefill, observer)
        )


@pytest.mark.parametrize("prefill", ["guarded", "stock_prefill"])
def test_honest_hand_offs_leave_no_mark(fleet, answers, prefill):
    assert_no_false_alarm(getattr(fleet, prefill), answers)


@pytest.mark.parametrize("prefill", ["guarded", pytest.param("stock_prefill", marks=pytest.mark.full)])
@pytest.mark.parametrize("fault", LOSSES, ids=lambda fault: fault.name)
def test_a_lost_or_short_write_is_refused_before_any_token(fleet, prefill, fault):
    for stream in (False, True):
        assert_unwritten(getattr(fleet, prefill), fault, seed=stream, stream=stream)


def test_only_the_request_whose_write_was_lost_is_refused(fleet):
    bodies = [greedy(prompt(5 + 3 * i, "bystander")) for i in range(12)]
    alone = [fleet.guarded.ask(body).tokens for body in bodies]

    def ask(body):
        return fleet.guarded.ask(body).tokens if body else assert_unwritten(fleet.stock_prefill, Fault.LOSE_KV)

    assert together(ask, [*bodies[:6], None, *bodies[6:]]) == [*alone[:6], None, *alone[6:]]


def test_marks_cannot_see_whole_but_wrong_bytes(fleet):
    body = greedy(prompt(60, "swapped", Fault.SWAP_PAGES))
    assert fleet.guarded.ask(body).status == 200


def test_observe_mode_counts_a_lost_write_and_serves_it(fleet):
    decode = fleet.observed.decode
    assert (states(decode)["write_check"], states(fleet.guarded.decode)["write_check"]) == ("observing", "active")
    assert depends_on_the_neighbour(fleet.observed, greedy(prompt(60, first=Fault.LOSE_KV)))
    assert metric(decode.url, "sglang_guard_would_reject_total", reason="write_check") == 2


def test_lost_metadata_hands_over_a_neighbours_first_token_unless_the_receipt_is_enforced(fleet):
    lossy = greedy(prompt(30, first=Fault.LOSE_METADATA), 1, return_logprob=True, top_logprobs_num=3)
    neighbour = lossy | {"input_ids": prompt(30, "neighbour")}
    for pair in (fleet.observed, fleet.guarded):
        theirs = together(lambda _, pair=pair: pair.ask(neighbour).json(), range(40), 4)[0]  # in every row
        before, reply = handoffs(pair.decode, "metadata_mismatch"), pair.ask(lossy)
        assert handoffs(pair.decode, "metadata_mismatch") == before + 1
        if pair is fleet.observed:
            assert reply.tokens == theirs["output_ids"]
        else:
            assert (reply.status, "first token" in reply.text, "output_ids" in reply.text) == (500, True, False)


def test_marked_pages_come_back_when_their_prefill_dies(fleet, answers):
    doomed = fleet.stock_prefill
    assert eventually(lambda: not busy(doomed.decode), 10)
    doomed.prefill.signal(signal.SIGSTOP)
    assert cancel(doomed, 200).status == 500
    doomed.prefill.stop()
    assert eventually(lambda: not busy(doomed.decode), 45)
    assert_no_false_alarm(fleet.guarded, answers)


@full
def test_a_ranks_lost_slice_between_unequal_sizes(answers):
    with Cluster("1.0.1") as cluster:

        def worker(role, size, **options):
            flags = f"{ROOMY} {PAGED} --tp-size {size}"
            return cluster.worker(role, flags, env=TWO_CORES if size > 1 else {}, **options)

        narrowing = Pair(worker("prefill", 2), worker("decode", 1))
        widening = Pair(worker("prefill", 1), worker("decode", 2))
        stock = Pair(narrowing.prefill, worker("decode", 1, launcher=STOCK))
        cluster.wait()
        assert depends_on_the_neighbour(stock, greedy(prompt(60, first=Fault.LOSE_RANK)))
        for pair in (narrowing, widening):  # when it widens, the write for one of decode's two ranks is lost
            for seed in range(3):
                assert_no_false_alarm(pair, answers)
                assert_unwritten(pair, Fault.LOSE_RANK, seed=seed)
            assert eventually(lambda pair=pair: not busy(pair.decode), 10)


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_a_page_that_nixl_loses(release, answers):
    with Cluster(release, env={"GUARD_LAB_SHIMS": "nixl"}, fork=False) as cluster:
        flags = f"{ROOMY} {PAGED} --disaggregation-transfer-backend nixl"
        pair = Pair(cluster.worker("prefill", flags), cluster.worker("decode", flags))
        cluster.wait()
        assert_unwritten(pair, Fault.LOSE_PAGE)
        assert_no_false_alarm(pair, answers)


@full
@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_every_pipeline_stage_refuses_what_one_has_lost(release, answers):
    with Cluster(release, env=TWO_CORES, fork=False) as cluster:
        flags = f"{ROOMY} {PAGED} --pp-size 2"
        pair = Pair(cluster.worker("prefill", flags), cluster.worker("decode", flags))
        cluster.wait()
        for seed in range(2):
            assert_unwritten(pair, Fault.LOSE_LAST_STAGE, seed=seed)
            assert_no_false_alarm(pair, answers)
