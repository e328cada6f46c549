"""The other leg ends wherever SGLang keeps it, also where prefill computes before decode has reserved pages."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.checks import holds_until_confirmed, refuses_faults, serves_honestly
from tests.lab.cluster.client import HUNG, Pair, busy, eventually, greedy, post, prompt, together, used
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults.injected import Fault

LATE = "--disaggregation-decode-allocation-policy prefill_complete"
OPTIMISTIC = "--optimistic-prefill-attempts 2"
CHUNK = 8  # so small that a prompt stays chunked for a while


def start(cluster, prefill, decode):
    pair = Pair(
        cluster.worker("prefill", f"--max-total-tokens 4096 --chunked-prefill-size {CHUNK} {prefill}"),
        cluster.worker("decode", f"--max-total-tokens 512 {decode}"),
    )
    cluster.wait()
    assert pair.ask(greedy(prompt(9))).tokens
    return pair


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("1.0.1", LATE, LATE), id="1.0.1-late"),
        pytest.param(("0.5.22", LATE, LATE), id="0.5.22-late", marks=pytest.mark.full),
        pytest.param(("1.0.1", OPTIMISTIC, ""), id="1.0.1-optimistic", marks=pytest.mark.full),
        pytest.param(("0.5.19", OPTIMISTIC, ""), id="0.5.19-optimistic", marks=pytest.mark.full),
    ],
)
def guarded(request):
    release, prefill, decode = request.param
    with Cluster(release) as cluster:
        yield start(cluster, prefill, f"{decode} --guard-pool warn")


@pytest.fixture
def pair(guarded):
    yield guarded
    assert eventually(lambda: not busy(guarded.prefill) and not busy(guarded.decode), 10)
    assert guarded.ask(greedy(prompt(20))).tokens


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def request_of(pair, length, first=None, **fields):
    rid = secrets.token_hex()
    return greedy(prompt(length, rid, first), rid=rid, **pair.room(), **fields)


def send(worker, body, timeout=30):
    return post(f"{worker.url}/generate", body, timeout)


def abort(worker, body):
    assert post(f"{worker.url}/abort_request", {"rid": body["rid"]}).status == 200


def computed_then_refused(pair, pool, patience):
    """Three prompts that fit only prefill, which has them all in its pool when decode refuses them."""
    bodies = [request_of(pair, 700) for _ in range(3)]
    legs = [pool.submit(send, pair.prefill, body, patience) for body in bodies]
    assert eventually(lambda: used(pair.prefill) >= 2100, 60)
    assert [send(pair.decode, body).status for body in bodies] == [400] * 3
    return legs


def aborted_before_decode_arrives(pair, pool, patience, stream=False):
    body = request_of(pair, 40, stream=stream)
    leg = pool.submit(send, pair.prefill, body)
    assert eventually(lambda: used(pair.prefill) >= 40, 30)
    abort(pair.prefill, body)
    assert leg.result().status != HUNG
    return send(pair.decode, body, patience)


@pytest.mark.full
def test_honest_requests_are_served_and_faults_refused(pair, answers):
    serves_honestly(pair, answers)
    refuses_faults(pair, [(Fault.LOSE_METADATA, 500)])
    if LATE.split()[0] not in pair.decode.child.args:  # or decode's leg alone would get no pages
        holds_until_confirmed(pair)


def test_prefill_frees_what_it_has_computed_when_decode_refuses(pair, pool):
    for leg in computed_then_refused(pair, pool, 70):
        assert (leg.result(5).status, "Input length" in leg.result().text) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_decode_does_not_wait_for_a_prefill_leg_that_was_aborted(pair, pool, stream):
    assert aborted_before_decode_arrives(pair, pool, 5, stream).verdict == 500


@pytest.mark.parametrize("ended", ["prefill", "decode"])
@pytest.mark.parametrize(("first", "computed"), [(None, CHUNK), (Fault.STALL_KV, 400)], ids=["chunked", "in flight"])
def test_an_abort_of_one_leg_ends_the_other(pair, pool, ended, first, computed):
    body = request_of(pair, 400, first)
    legs = [pool.submit(send, worker, body) for worker in (pair.prefill, pair.decode)]
    assert eventually(lambda: used(pair.prefill) >= computed, 30)
    abort(getattr(pair, ended), body)
    prefill, decode = (leg.result(8) for leg in legs)
    assert decode.status == 500
    assert prefill.status == 500 or prefill.json()["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("roles", [("prefill", "decode"), ("decode", "prefill")], ids="-".join)
def test_a_hang_up_on_one_leg_ends_the_other(pair, roles):
    body = request_of(pair, 40, stream=True)
    assert send(getattr(pair, roles[0]), body, timeout=1).status == HUNG
    assert eventually(lambda: not busy(getattr(pair, roles[0])), 5)
    assert send(getattr(pair, roles[1]), body, timeout=5).verdict == 400


def test_refusals_on_either_leg_spare_their_neighbours(pair):
    faults = [None, Fault.PREFILL_REJECTS, Fault.DECODE_REJECTS] * 4
    bodies = [greedy(prompt(30, i, fault), rid="j" * (20 - i)) for i, fault in enumerate(faults)]
    statuses = [[leg.status for leg in legs] for legs in together(pair.legs, bodies)]
    assert statuses == [[400, 400] if fault else [200, 200] for fault in faults]


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "after_abort"), [((LATE, LATE), 500), ((OPTIMISTIC, ""), HUNG)], ids=["late", "early"]
)
def test_on_stock_the_other_leg_waits(pool, flags, after_abort):
    """With late allocation, SGLang itself tells decode of prefill's abort. It never tells prefill of a refusal."""
    with Cluster("1.0.1", launcher=STOCK) as cluster:
        pair = start(cluster, *flags)
        assert aborted_before_decode_arrives(pair, pool, 5).status == after_abort
        legs = computed_then_refused(pair, pool, 70)
        assert not eventually(lambda: used(pair.prefill) < 2100 or any(leg.done() for leg in legs), 5)
