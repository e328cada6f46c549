"""Models whose sliding-window layers have a pool of their own, which is a tenth of the other."""

import re

import pytest

from sglang_guard.policy.releases import TESTED
from tests.e2e.checks import status
from tests.e2e.test_startup import last_words
from tests.lab.cluster.client import HUNG, Pair, greedy, post, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults.local_copies import ask

pytestmark = pytest.mark.full
POOLS = "--max-total-tokens 2048 --swa-full-tokens-ratio 0.1"
PAGES = "--page-size 16"
CHUNKS = f"{PAGES} --chunked-prefill-size 128 --disable-radix-cache"
ROOMY = "--max-total-tokens 2048 --swa-full-tokens-ratio 1"
LONGEST = 1000  # beside its new tokens, in the lab's context
EACH_RELEASE = pytest.mark.parametrize("release", TESTED)


def cluster_of(release, **options):
    return Cluster(release, model="sliding_window", env={"GUARD_LAB_SHIMS": "streams sliding_window"}, **options)


def request(length, new_tokens=3, ignore_eos=False):
    return greedy(prompt(length), new_tokens, sampling={"ignore_eos": ignore_eos})


def hangs(server, body):
    reply = server.ask(body, timeout=4) if isinstance(server, Pair) else post(f"{server.url}/generate", body, 4)
    return reply.status == HUNG


def fixes(refusal):
    """The flags of each fix that a worker printed, as an operator would copy them."""
    lines = refusal.partition("fix:")[2].splitlines()
    return [" ".join(flags) for line in lines if (flags := re.findall(r"--(?!guard)[a-z-]+ [\d.]+", line))]


@EACH_RELEASE
def test_a_prompt_that_fills_the_window_pool_between_chunks_is_served(release):
    with cluster_of(release, overlap=True) as cluster:
        stock = cluster.worker("ordinary", f"{POOLS} {CHUNKS}", launcher=STOCK)
        guarded = cluster.worker("ordinary", f"{POOLS} {CHUNKS}")
        pair = Pair(cluster.worker("prefill", f"{POOLS} {CHUNKS}"), cluster.worker("decode", f"{ROOMY} {PAGES}"))
        roomy = cluster.worker("ordinary", f"{ROOMY} {CHUNKS}", launcher=STOCK)
        cluster.wait()
        assert [hangs(stock, request(length)) for length in (176, 300)] == [False, True]
        for body in map(request, (176, 177, 300, LONGEST)):
            assert ask(guarded, body).tokens == pair.ask(body).tokens == ask(roomy, body).tokens


@EACH_RELEASE
@pytest.mark.parametrize(
    ("flags", "ignore_eos", "limit"),
    [
        (f"{PAGES} --chunked-prefill-size -1", False, 160),
        (f"{PAGES} --chunked-prefill-size 256 --disable-radix-cache", True, 176),
    ],
    ids=["no chunks", "a first chunk that is not shortened"],
)
def test_what_one_pass_cannot_hold_is_refused_and_nothing_shorter(release, flags, ignore_eos, limit):
    with cluster_of(release) as cluster:
        stock = cluster.worker("ordinary", f"{POOLS} {flags}", launcher=STOCK)
        guarded = cluster.worker("ordinary", f"{POOLS} {flags} --guard-pool clamp")
        cluster.wait()
        fits, too_long = (request(length, ignore_eos=ignore_eos) for length in (limit, limit + 1))
        assert ask(guarded, fits).tokens == ask(stock, fits).tokens
        assert status(guarded)["pool_short"] != ignore_eos
        if ignore_eos and release == "1.0.1":  # which shortens the chunk
            assert ask(guarded, too_long).tokens == ask(stock, too_long).tokens
        else:
            assert (ask(guarded, too_long).status, hangs(stock, too_long)) == (400, True)
        assert ask(guarded, request(LONGEST)).status == (200 if ignore_eos else 400)


@EACH_RELEASE
@pytest.mark.parametrize(("pages", "length", "most"), [("", 172, 32), (PAGES, 320, 160)], ids=["whole", "tail"])
def test_decode_refuses_what_its_window_pool_would_never_admit_and_nothing_less(release, pages, length, most):
    """With pages of 1 it reserves room for the whole prompt, and otherwise for its last window."""
    with cluster_of(release) as cluster:
        prefill = cluster.worker("prefill", f"{ROOMY} {pages}")
        stock = Pair(prefill, cluster.worker("decode", f"{POOLS} {pages}", launcher=STOCK))
        guarded = Pair(prefill, cluster.worker("decode", f"{POOLS} {pages} --guard-pool clamp"))
        cluster.wait()
        assert status(guarded.decode)["pool_short"] == (not pages)
        assert guarded.ask(request(length, most)).tokens == stock.ask(request(length, most)).tokens
        legs = guarded.legs(request(length, most + 1))
        assert [(leg.status, f"at most {most} new tokens" in leg.text) for leg in legs] == [(400, True)] * 2, legs
        assert guarded.ask(request(length + 1)).status == (200 if pages else 400)
        assert hangs(stock, request(length, most + 1) if pages else request(length + 1))


@pytest.mark.parametrize(
    ("release", "role", "flags", "first_fix"),
    [
        *((release, "decode", "", "--max-total-tokens 10560") for release in TESTED),
        ("0.5.19", "prefill", "--chunked-prefill-size -1", "--max-total-tokens 10260"),
        ("1.0.1", "ordinary", f"{PAGES} --chunked-prefill-size -1 --max-total-tokens 960", "--max-total-tokens 10560"),
        ("0.5.19", "decode", "--max-running-requests 2", "--swa-full-tokens-ratio 0.516 --max-total-tokens 2048"),
        ("1.0.1", "decode", "--max-running-requests 2", "--swa-full-tokens-ratio 0.516 --max-total-tokens 2048"),
    ],
)
def test_a_short_window_pool_stops_the_server_and_each_fix_works(release, role, flags, first_fix):
    with cluster_of(release) as cluster:
        other = {"prefill": "decode", "decode": "prefill"}.get(role)
        peer = other and cluster.worker(other, ROOMY)
        refusal = last_words(cluster.launch(role, f"{POOLS} {flags}"))
        assert ("for the sliding window" in refusal, fixes(refusal)[0]) == (True, first_fix), refusal
        for fix in fixes(refusal):
            dropped = "ratio" in fix and "without --max-running-requests" in refusal
            worker = cluster.worker(role, f"{POOLS} {'' if dropped else flags} {fix}")
            cluster.wait()
            server = Pair(**{role: worker, other: peer}) if peer else worker
            assert ask(server, request(status(worker)["context_tokens"] - 8, 2)).status == 200, fix
            worker.stop()
