"""The write check and scrub on restores after retraction and on HiCache's loads."""

import functools

import pytest

from sglang_guard.policy.refusal import Cause
from tests.e2e.checks import TWO_CORES, is_idle, states, status
from tests.lab.cluster.client import Pair, greedy, metric, prompt, together
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults import scenarios
from tests.lab.faults.copy_faults import CopyFault
from tests.lab.faults.local_copies import HICACHE, HOST_POOL, RETRACTING, Faults, ask, evict
from tests.lab.faults.slip_traffic import flush

CLAMP = "--guard-pool clamp"
CHUNKED = "--chunked-prefill-size 64"
DECODE_CACHE = "--disaggregation-decode-enable-radix-cache"
LOSSES = [CopyFault.LOSE_ALL, CopyFault.LOSE_LAYER, CopyFault.LOSE_PAGE, CopyFault.CUT_SHORT]
full = pytest.mark.full
RELEASES = pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


def checked(worker, copy, result):
    return metric(worker.url, "sglang_guard_write_checks_total", copy=copy, result=result)


def refusals(worker):
    return metric(worker.url, "sglang_guard_rejections_total", reason="write_check")


def recomputed(worker):
    return metric(worker.url, "sglang_guard_recomputed_total", reason="write_check")


def loads_are_checked(server, worker, faults, losses=LOSSES):
    """`worker` is the one that loads. A request whose load is lost is computed again."""
    for fault in [None, *losses]:
        body = greedy(prompt(203, fault))
        right = ask(server, {**body, "extra_key": "apart"}).tokens
        ask(server, greedy(body["input_ids"][:200]))  # Mamba state is cached only where a prompt has ended
        evict(server, fault)
        before = checked(worker, "load", "written"), checked(worker, "load", "unwritten"), recomputed(worker)
        with faults.striking(fault):
            assert ask(server, body).tokens == right, fault
        if fault is None:
            assert checked(worker, "load", "written") == before[0] + 1
        else:
            assert (checked(worker, "load", "unwritten"), recomputed(worker)) == (before[1] + 1, before[2] + 1)
        assert (ask(server, body).tokens, refusals(worker)) == (right, 0), fault


def restores_are_checked(pair, faults, losses=LOSSES):
    decode = pair.decode
    for fault in [None, *losses]:
        bodies = [greedy(prompt(length, fault), 40) for length in (75, 48)]
        right = [pair.ask(body).tokens for body in bodies]
        before = checked(decode, "restore", "written"), checked(decode, "restore", "unwritten")
        again = recomputed(decode)
        with faults.striking(fault):
            assert [reply.tokens for reply in together(pair.ask, bodies)] == right, fault
        if fault is None:
            assert checked(decode, "restore", "written") > before[0]
        else:
            assert checked(decode, "restore", "unwritten") > before[1]
            assert recomputed(decode) > again
        assert [pair.ask(body).tokens for body in bodies] == right, fault
    assert is_idle(decode)


@pytest.mark.parametrize("release", [pytest.param("0.5.19", marks=full), "1.0.1"])
def test_prefill_loads_and_decode_restores_from_the_host_pool(release, faults, answers):
    with Cluster(release, overlap=True) as cluster:
        pair = Pair(
            cluster.worker("prefill", f"{CLAMP} {HICACHE} {CHUNKED} --guard-scrub on", env=faults.env()),
            cluster.worker("decode", f"{CLAMP} {HOST_POOL} --guard-scrub on", env=faults.env(**RETRACTING)),
        )
        cluster.wait()
        names = ("write_check_loads", "write_check_restores", "scrub")
        assert [states(pair.prefill)[name] for name in names] == ["active", "off", "active"]
        assert [states(pair.decode)[name] for name in names] == ["off", "active", "active"]
        assert checked(pair.prefill, "load", "unwritten") == checked(pair.decode, "restore", "unwritten") == 0
        assert scenarios.honest_answers(pair) == answers
        loads_are_checked(pair, pair.prefill, faults, LOSSES[1:3])
        restores_are_checked(pair, faults)
        assert is_idle(pair.prefill)


@full
@RELEASES
def test_decode_loads_and_restores_from_tensors_with_one_of_two_ranks_struck(release, faults):
    with Cluster(release) as cluster:
        flags = f"{CLAMP} {HICACHE} {DECODE_CACHE} --tp-size 2 --max-total-tokens 1056"
        pair = Pair(
            cluster.worker("prefill", "--guard-pool clamp --page-size 16"),
            cluster.worker("decode", flags, env=faults.env(**RETRACTING, **TWO_CORES), fork=False),
        )
        cluster.wait()
        loads_are_checked(pair, pair.decode, faults, LOSSES[1:3])
        if release != "0.5.19":  # with a prefix cache on decode, its scheduler does not survive a retraction
            restores_are_checked(pair, faults, LOSSES[1:3])
        assert is_idle(pair.prefill, pair.decode)


def read_from_storage(server, body, faults, fault):
    """The reply to a prompt of which only storage has a copy."""
    flush(server)
    evict(server, fault, 1)
    flush(server)
    with faults.striking(fault):
        return ask(server, body)


def with_storage(tmp_path, faults):
    flags = f"{HICACHE} --hicache-storage-backend file --hicache-storage-prefetch-policy wait_complete"
    return flags, faults.env(SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=str(tmp_path / "storage"))


@full
@RELEASES
def test_an_ordinary_server_loads_from_the_host_and_from_storage(release, faults, tmp_path):
    flags, env = with_storage(tmp_path, faults)
    if release == "0.5.19":  # its storage ignores the salt, so it does not start with tenants
        flags += " --guard-tenant-source none"
    with Cluster(release, overlap=True) as cluster:
        server = cluster.worker("ordinary", f"{CLAMP} {flags} {CHUNKED}", env=env)
        cluster.wait()
        assert states(server)["write_check_loads"] == "active", status(server)["protections"]
        loads_are_checked(server, server, faults)

        # A fault that lasts, and requests of which only one needs the load.
        stem = prompt(160, "stem")
        bodies = [greedy(stem + prompt(9)), greedy(stem + prompt(30)), greedy(prompt(50, "apart"))]
        right = [ask(server, body).tokens for body in bodies[:2]]
        evict(server, "aster")
        with faults.striking(CopyFault.LOSE_LAYER):
            *sharing, apart = together(functools.partial(ask, server), bodies)
            assert [ask(server, body).tokens for body in bodies] == [*right, apart.tokens]
        assert [reply.tokens for reply in sharing] == right

        body = greedy(prompt(400, "stored"))
        right = ask(server, body).tokens
        for fault in (CopyFault.LOSE_READ, CopyFault.LOSE_HOST_PAGE):
            before = recomputed(server)
            assert (read_from_storage(server, body, faults, fault).tokens, recomputed(server)) == (right, before + 1)
            assert ask(server, body).tokens == right
        reply = read_from_storage(server, body, faults, None)
        assert (reply.tokens, reply.json()["meta_info"]["cached_tokens"] > 256) == (right, True)
        assert is_idle(server)


@full
def test_without_the_ledger_a_lost_load_is_still_computed_and_a_lost_restore_is_refused(faults):
    flags = f"{CLAMP} --guard-ownership off"
    with Cluster("1.0.1") as cluster:
        pair = Pair(
            cluster.worker("prefill", f"{flags} {HICACHE}", env=faults.env()),
            cluster.worker("decode", f"{flags} {HOST_POOL}", env=faults.env(**RETRACTING)),
        )
        cluster.wait()
        loads_are_checked(pair, pair.prefill, faults, LOSSES[:1])
        with faults.striking(CopyFault.LOSE_LAYER):
            replies = together(pair.ask, [greedy(prompt(length), 40) for length in (75, 48)])
        (refused,) = (reply for reply in replies if reply.status != 200)
        assert (refused.status, Cause.UNWRITTEN_RESTORE.message in refused.text) == (500, True), refused


def after_each_neighbour(server, faults):
    """The answers to one prompt whose load is lost, each time after another tenant has filled the pool."""
    body, found = greedy(prompt(203)), []
    right = ask(server, body).tokens
    for neighbour in ("aster", "birch"):
        evict(server, neighbour)
        with faults.striking(CopyFault.LOSE_ALL):
            found.append(ask(server, body).tokens)
    assert right not in found
    return found


@full
def test_stock_leaks_while_scrub_blanks_and_observe_mode_counts(faults, tmp_path):
    flags, env = with_storage(tmp_path, faults)
    with Cluster("1.0.1", env=faults.env()) as cluster:
        stock = cluster.worker("ordinary", flags, launcher=STOCK, env=env)
        scrubbing = cluster.worker("ordinary", f"{HICACHE} --guard-pool clamp --guard-scrub on --guard-write-check off")
        observing = cluster.worker("ordinary", f"{HICACHE} {CLAMP} --guard-checks write_check=observe")
        cluster.wait()
        first, second = after_each_neighbour(stock, faults)
        assert first != second
        body = greedy(prompt(400, "stored"))
        right = ask(stock, body).tokens
        for fault in (CopyFault.LOSE_READ, CopyFault.LOSE_HOST_PAGE):
            assert read_from_storage(stock, body, faults, fault).tokens != right

        first, second = after_each_neighbour(scrubbing, faults)
        assert first == second
        assert (states(scrubbing)["scrub"], states(scrubbing)["write_check_loads"]) == ("active", "off")

        after_each_neighbour(observing, faults)
        assert states(observing)["write_check_loads"] == "observing"
        would = metric(observing.url, "sglang_guard_would_reject_total", reason="write_check")
        assert (checked(observing, "load", "unwritten"), would, refusals(observing)) == (2, 2, 0)


@full
@pytest.mark.parametrize(("release", "model"), [("0.5.19", "mla"), ("1.0.1", "sliding_window")])
def test_other_buffers_are_loaded_and_restored(release, model, faults):
    backup = "--page-size 16" if model == "mla" else HOST_POOL
    with Cluster(release, model=model) as cluster:
        pair = Pair(
            cluster.worker("prefill", f"{CLAMP} {HICACHE} --swa-full-tokens-ratio 1", env=faults.env(model)),
            cluster.worker("decode", f"{CLAMP} {backup}", env=faults.env(model, **RETRACTING)),
        )
        cluster.wait()
        loads_are_checked(pair, pair.prefill, faults, LOSSES[:2])
        restores_are_checked(pair, faults, LOSSES[:2])
        assert is_idle(pair.prefill)


@full
def test_mamba_states_are_loaded_and_restored(faults):
    env = faults.env("operators", SGLANG_MAMBA_CONV_DTYPE="float32")
    with Cluster("1.0.1", model="mamba") as cluster:
        flags = f"{CLAMP} --max-mamba-cache-size 64"
        pair = Pair(
            cluster.worker(
                "prefill", f"{flags} {HICACHE} --hicache-mem-layout page_first_direct --page-size 1", env=env
            ),
            cluster.worker("decode", flags, env=env | RETRACTING),
        )
        cluster.wait()
        assert states(pair.prefill)["write_check_loads"] == states(pair.decode)["write_check_restores"] == "active"
        restores_are_checked(pair, faults, [CopyFault.LOSE_STATE])
        loads_are_checked(pair, pair.prefill, faults, [CopyFault.LOSE_STATE])
        assert is_idle(pair.prefill)
