"""A GPU's order of events, forced on a CPU: SGLang publishes addresses a step late, and our own work ends later."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e import checks
from tests.e2e.checks import PAGED, TWO_CORES, handoffs, refuses, write_checks
from tests.lab.cluster.client import HUNG, Pair, greedy, metric, post, prompt, together
from tests.lab.cluster.processes import Cluster
from tests.lab.faults.injected import Fault

EVENT_S = 0.15
STAGING = {
    "SGLANG_DISAGG_STAGING_BUFFER": "1",
    "SGLANG_DISAGG_STAGING_POOL_SIZE_MB": "1",
    "SGLANG_STAGING_USE_TORCH": "1",
}
SHAPES = {  # the release, its shims, flags for both legs and for decode alone, and variables
    "deferred publishing": ("1.0.1", "deferred_publish", "--guard-kv-digest on", "", {}),
    "0.5.19": ("0.5.19", "", "--guard-scrub on", "", {}),
    "two ranks": ("1.0.1", "deferred_publish", "--tp-size 2", "", {}),
    "staging": ("0.5.23", "staging", "", "--tp-size 2", STAGING),
    "pipeline": ("1.0.1", "", "--pp-size 2", "", {}),
}
_FIRST, *_OTHERS = SHAPES


@pytest.fixture(scope="module", params=[_FIRST, *(pytest.param(name, marks=pytest.mark.full) for name in _OTHERS)])
def pair(request):
    release, shims, both, on_decode, env = SHAPES[request.param]
    with Cluster(release, overlap=request.param != "pipeline", fork=request.param != "pipeline") as cluster:

        def worker(role, flags, shims):
            flags = f"--max-total-tokens 1400 --max-running-requests 8 {PAGED} {flags}"
            variables = {"GUARD_LAB_SHIMS": f"streams {shims}", "GUARD_LAB_EVENT_S": str(EVENT_S), **env}
            return cluster.worker(role, flags, env=variables | (TWO_CORES if "-size 2" in flags else {}))

        made = Pair(worker("prefill", both, shims), worker("decode", f"{both} {on_decode}", f"{shims} late_events"))
        cluster.wait()
        yield made
        assert ("The lab publishes late" in made.decode.log()) == ("deferred_publish" in shims)


def test_honest_hand_offs_are_served_and_a_lost_one_is_not(pair, answers):
    checks.serves_honestly(pair, answers)
    assert write_checks(pair.decode, "written") == handoffs(pair.decode, "verified")
    refuses(pair, 500, greedy(prompt(60, first=Fault.LOSE_RANK)), within=5)
    assert write_checks(pair.decode, "unwritten") == 1
    checks.recovers(pair, answers)


def test_a_request_waits_for_its_events_and_the_scheduler_does_not(pair):
    """One event comes before the addresses leave, and one before the verdict."""
    bodies = [greedy(prompt(20, i), 1) for i in range(8)]
    alone = [pair.ask(body) for body in bodies]
    began = time.monotonic()
    assert together(lambda body: pair.ask(body).tokens, bodies) == [reply.tokens for reply in alone]
    assert time.monotonic() - began < sum(reply.seconds for reply in alone) / 2
    assert min(reply.seconds for reply in alone) > 2 * EVENT_S


def test_an_abort_at_any_moment_frees_the_pages_and_harms_nobody(pair, answers):
    def aborted_after(seconds):
        body = greedy(prompt(50, seconds), rid=secrets.token_hex())
        with ThreadPoolExecutor(1) as pool:
            legs = pool.submit(pair.legs, body)
            time.sleep(seconds)
            post(f"{pair.decode.url}/abort_request", {"rid": body["rid"]})
            return [leg.status for leg in legs.result()]

    before = write_checks(pair.decode, "unwritten")
    statuses = together(aborted_after, [EVENT_S * step / 6 for step in range(24)], 4)
    assert [each for each in statuses if HUNG in each] == []
    assert write_checks(pair.decode, "unwritten") == before
    assert metric(pair.decode.url, "sglang_guard_holds_total", outcome="timed_out") == 0
    checks.recovers(pair, answers)
