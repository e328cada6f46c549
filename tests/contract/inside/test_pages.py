"""Held pages, scrub, marks and digest where no cluster on a CPU can take them, on the real classes of one release."""

import importlib
import re
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.boot import activation, patching
from sglang_guard.engine.boot.patching import StartupRefused, source_of
from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.kv_bytes.digest import Digest
from sglang_guard.engine.kv_bytes.preparation import Preparation
from sglang_guard.engine.kv_bytes.scrub import Scrub
from sglang_guard.engine.kv_bytes.staging import Staging
from sglang_guard.engine.late_writes.client import FenceClient
from sglang_guard.engine.late_writes.decode import HELD, DecodeHolds
from sglang_guard.engine.records import Part, ReceiverRecord
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.holds import WRITE_TIMEOUT_S, Outcome, end
from tests.lab.cluster import free_port
from tests.lab.rig import ROOM, Rig, ignore, rank_of, runtime

activation.begin(Settings())
importlib.import_module(compat.HTTP)

PROMPT = list(range(100, 140))
BASE = "sglang.srt.disaggregation.base.conn"
TIMEOUT_S = 0.2


def decode_scheduler(state_types=(), dcp_size=1, **fields):
    args = compat.upstream(BASE, "KVArgs")()
    args.kv_item_lens, args.state_types = [64], list(state_types)
    args.state_data_lens = args.state_item_lens = []
    rows = SimpleNamespace(available_size=lambda: 8)
    manager = SimpleNamespace(kv_args=args, dcp_size=dcp_size, system_dp_rank=0, attn_dp_rank=0)
    manager.pp_size = manager.attn_cp_size = manager.attn_tp_size = 1
    return SimpleNamespace(
        disaggregation_mode=compat.upstream(compat.PD, "DisaggregationMode").DECODE,
        disagg_decode_prealloc_queue=SimpleNamespace(kv_manager=manager),
        disagg_decode_transfer_queue=SimpleNamespace(deferred_kv_release_timeout=TIMEOUT_S, queue=[]),
        server_args=None,
        req_to_token_pool=rows,
        req_to_metadata_buffer_idx_allocator=rows,
        **fields,
    )


def cannot_start(_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("broken", ["the writers' addresses", "the asking thread"])
def test_an_error_in_a_hold_keeps_the_pages_until_sglangs_time_out(monkeypatch, caplog, broken):
    holds = DecodeHolds(rank_of(decode_scheduler(), Role.DECODE, Settings()))
    receiver = SimpleNamespace(
        bootstrap_addr=f"127.0.0.1:{free_port()}", bootstrap_room=ROOM, kv_mgr=SimpleNamespace(rank_port=1)
    )
    receiver._guard = ReceiverRecord(reserved=Part([1, 2, 3], 0, None))
    receiver.bootstrap_infos = [{}] if broken == "the writers' addresses" else []
    monkeypatch.setattr(threading.Thread, "start", cannot_start)
    began = time.monotonic()
    while holds.poll(lambda _: compat.FAILED, receiver) == HELD:
        assert time.monotonic() < began + 30
    assert time.monotonic() >= began + TIMEOUT_S
    assert caplog.text.count("until the time-out") == 1
    holds.clear(ignore, receiver)
    assert holds.prefills[receiver.bootstrap_addr].holds.holds == {}


@pytest.mark.parametrize("ending", [Outcome.LEASE_EXPIRED, Outcome.TIMED_OUT])
def test_a_page_move_waits_for_a_hold_and_never_for_ever(monkeypatch, ending):
    """Only 1.0.1 has such a wait. Before, unified memory moves nothing while a request is in the transfer queue."""
    waits = compat.has(compat.DECODE, "DecodeTransferQueue._receive_done")
    assert waits == compat.has(compat.PD, "NetworkTransferWaiter") == (compat.version() == "1.0.1")
    if not waits:
        return
    monkeypatch.setattr(FenceClient, "keep_running", ignore)
    holds = DecodeHolds(rank_of(decode_scheduler(), Role.DECODE, Settings(hold_until="confirmed")))
    patching.attach(holds)
    receiver = SimpleNamespace(bootstrap_addr="127.0.0.1:1", bootstrap_room=ROOM, bootstrap_infos=[])
    receiver.kv_mgr, receiver._guard = SimpleNamespace(rank_port=1), ReceiverRecord(reserved=Part([1], 0, None))
    receiver._guard.client_answered, receiver.poll = True, lambda: holds.poll(lambda _: compat.FAILED, receiver)
    queue = object.__new__(compat.upstream(compat.DECODE, "DecodeTransferQueue"))
    queue.enable_staging, queue._failed_receive_quiescent = False, lambda _: False  # prefill acknowledges nothing
    entry = SimpleNamespace(kv_receiver=receiver)
    assert not queue._receive_done(entry)
    if ending is Outcome.TIMED_OUT:
        receiver._guard.hold.since -= WRITE_TIMEOUT_S
    else:
        end([receiver._guard.hold], ending)
    assert (queue._receive_done(entry), receiver._guard.hold.outcome) == (True, ending)


def test_decodes_limit_counts_the_wider_pages_of_context_parallelism():
    runtime()
    paged = compat.upstream("sglang.srt.mem_cache.allocator", "PagedTokenToKVPoolAllocator")
    allocator = paged(1024, page_size=16 * 4, dtype=torch.float32, device="cpu", kvcache=None, need_sort=False)
    scheduler = decode_scheduler(page_size=16, max_req_input_len=4000, model_config=SimpleNamespace(context_len=4096))
    queue = scheduler.disagg_decode_prealloc_queue
    vars(queue).update(token_to_kv_pool_allocator=allocator, num_reserved_decode_tokens=16)
    queue._allocatable_token_budgets = lambda count_retracted: allocator.available_size()
    needs = compat.upstream(compat.DECODE, "DecodePreallocQueue._required_alloc_tokens")
    longest = compat.limits(scheduler).input_limit
    assert [needs(queue, fill_len=n, prefix_len=0) + 16 <= 1024 for n in (longest, longest + 1)] == [True, False]


def test_scrub_stops_the_server_where_it_could_not_clear_all_that_is_written():
    kinds = compat.upstream(BASE, "StateType")
    unknown = [kind for kind in kinds if kind.value not in transfer.KNOWN_STATES]
    cases = [("HiSparse", {"enable_hisparse": True}), ("decode context parallelism", {"dcp_size": 2})]
    cases += [(f"state of the kind {kind.value}", {"state_types": [kinds.MAMBA, kind]}) for kind in unknown]
    assert len(cases) > 2
    for reason, fields in cases:
        with pytest.raises(StartupRefused, match=f"--guard-scrub cannot be used with {reason}"):
            Scrub(decode_scheduler(**fields))
    assert transfer.why_not_in_place(decode_scheduler([kinds(kind) for kind in transfer.KNOWN_STATES])) == ""


def test_a_digest_that_cannot_apply_is_reported_as_unavailable():
    digest = Digest(rank_of(decode_scheduler(enable_hisparse=True), Role.DECODE, Settings(kv_digest=True)))
    assert (digest.state.state, "HiSparse" in digest.state.reason, digest.layout_name) == ("unavailable", True, None)


def without_memory(kind, fails):
    """A Scrub or Digest whose kernels do nothing, or raise."""

    def kernel(parts):
        if fails():
            raise RuntimeError("device error")
        return [0] * len(parts)

    made = object.__new__(kind)
    made._buffers, made.layout, made.aliases = SimpleNamespace(scrub=kernel, digests=kernel), 6, ()
    made._layouts, made._manager, made._lock = {1: 6}, SimpleNamespace(attn_tp_size=1), threading.Lock()
    return made


def status_after_poll(rig, entry):
    """The status of the refusal, or None if the hand-off is admitted."""
    began = time.monotonic()
    while rig.poll(entry) != [compat.SUCCESS]:
        assert time.monotonic() < began + 30
    return getattr(entry.req.finished_reason, "status_code", None)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("skips", [False, True], ids=["hand-off", "skip path"])
def test_a_failed_scrub_refuses_the_request_even_in_observe_mode(skips, fails):
    rig = Rig(Settings(mode="observe"), scrub=without_memory(Scrub, lambda: fails))
    rig.hand_off(PROMPT)
    entry = rig.reservation(PROMPT)
    if skips:
        entry.req.bootstrap_host = compat.fake_host()
        entry.kv_receiver = compat.upstream(compat.FAKE, "FakeKVReceiver")(None, "")
        entry.kv_receiver.init(0)
        entry.kv_receiver.send_metadata([1, 2])
    assert status_after_poll(rig, entry) == (500 if fails else None)


@pytest.mark.parametrize("failing", ["prefill", "decode"])
@pytest.mark.parametrize(("observed", "status"), [("receipt", 500), ("digest", None)])
def test_an_error_in_the_digest_follows_the_digests_own_mode(failing, observed, status):
    rig = Rig(Settings(checks={observed: "observe"}), digest=without_memory(Digest, lambda: side == failing))
    side = "prefill"
    rig.hand_off(PROMPT)
    side = "decode"
    assert status_after_poll(rig, rig.reservation(PROMPT)) == status


def test_a_chunk_that_the_device_has_not_finished_is_digested_in_the_transfer_thread():
    """From 1.0.1. Before, the scheduler waits."""
    waits, digest = [], without_memory(Digest, lambda: False)
    digest._buffers.digests = lambda parts: [77]
    rig, event = Rig(digest=digest), SimpleNamespace(synchronize=lambda: waits.append(1))
    req = rig.prefill_request(PROMPT)
    sender, deferring = req.disagg_kv_sender, handoff.NEXT_EVENT in source_of(compat.CONN)
    setattr(sender, handoff.NEXT_EVENT if deferring else "_early_send_wait_event", event)
    rig.buffers.set_buf(req)
    rig.prefill.send(ignore, sender, (), num_kv_tokens=len(PROMPT))
    assert (deferring, waits) == ((True, []) if compat.version() == "1.0.1" else (False, [1]))
    if deferring:
        getattr(sender, handoff.NEXT_EVENT).synchronize()
    assert (waits, status_after_poll(rig, rig.reservation(PROMPT))) == ([1], None)


@pytest.mark.parametrize(("tp_size", "buffers", "taken"), [(1, 2, True), (2, 2, False), (1, 3, False)])
def test_prefill_takes_no_digest_that_its_decode_cannot_compare(tp_size, buffers, taken):
    calls = []
    digest = without_memory(Digest, lambda: calls.append(1))
    digest._manager.kv_args = SimpleNamespace(kv_data_ptrs=[1, 2])
    digest._readers = lambda sender: [handoff.Decode(tp_size, buffers, 1)]
    Rig(digest=digest).hand_off(PROMPT)
    assert bool(calls) is taken


@pytest.mark.parametrize("unified", [False, True])
def test_the_pages_of_one_step_are_prepared_together_before_any_address_is_sent(unified):
    steps = []
    scrub = SimpleNamespace(clear=lambda parts: steps.append(("scrub", len(parts))) or True)
    write_check = SimpleNamespace(mark=lambda receivers: steps.append(("mark", len(receivers))) or True)
    rig = Rig(scrub=scrub, write_check=write_check)

    def reserve(queue):
        for _ in range(3):
            rig.decode.send_metadata(lambda *args, **kwargs: steps.append("send"), SimpleNamespace(), [1])

    rig.decode._preparation.collect(reserve, SimpleNamespace(scheduler=SimpleNamespace(enable_unified_memory=unified)))
    if unified and compat.version() == "1.0.1":  # a page move may wait for the first while the second is reserved
        assert steps == [("scrub", 1), ("mark", 1), "send"] * 3
    else:
        assert steps == [("scrub", 3), ("mark", 3), "send", "send", "send"]
    assert patching.patches_of(Preparation)  # without its hooks, each request would be a launch of its own


@pytest.mark.parametrize(("checks", "status"), [({}, 500), ({"write": "observe"}, None)])
def test_an_error_in_marking_follows_the_write_checks_mode(checks, status):
    rig = Rig(Settings(checks=checks), write_check=SimpleNamespace(mark=lambda _: False, check=ignore))
    rig.hand_off(PROMPT)
    assert status_after_poll(rig, rig.reservation(PROMPT)) == status


def test_a_staging_region_is_refilled_unless_an_earlier_request_still_has_it():
    allocator = object.__new__(compat.upstream(handoff.STAGING, "StagingAllocator"))
    vars(allocator).update(total_size=64, head=0, round=0, allocations={}, alloc_order=[], next_alloc_id=0)
    allocator.lock, allocator.buffer = threading.Lock(), SimpleNamespace(buffer=torch.zeros(64, dtype=torch.uint8))
    staging, words = (
        Staging(SimpleNamespace(device_module=torch.cpu), allocator, 9),
        allocator.buffer.buffer.view(torch.int64),
    )
    assert words.tolist() == [9] * 8
    first, promised = (allocator.assign(48)[0] for _ in range(2))
    words[:6] = 1  # as prefill writes for the first
    staging.free(type(allocator).free, allocator, promised)
    assert words.tolist() == [1] * 6 + [9] * 2
    staging.free(type(allocator).free, allocator, first)
    assert (words.tolist(), allocator.allocations) == ([9] * 8, {})


@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
def test_a_lease_is_offered_under_the_name_that_the_hand_offs_carry(backend):
    """Under another name it would bind nothing. test_leases.py shows it at work on clusters."""
    source = source_of(f"sglang.srt.disaggregation.{backend}.conn")
    (key,) = set(re.findall(r"transfer_infos\[room\]\[(\w+)\] =", source))
    assert key == {"mooncake": "mooncake_session_id", "nixl": "agent_name"}[backend]
    ways = {
        r"get_session_id\(\)": {"get_session_id": lambda: "name"},
        r"self(\.kv_mgr)?\.agent\.name": {"agent": SimpleNamespace(name="name")},
        r"self\.transport\.agent_name": {"transport": SimpleNamespace(agent_name="name")},
    }
    (fields,) = [fields for pattern, fields in ways.items() if re.search(pattern, source)]
    on_decode = transfer.decode_name(SimpleNamespace(kv_mgr=SimpleNamespace(rank_port=7, **fields)))
    prefill = SimpleNamespace(transfer_infos={ROOM: {"name": SimpleNamespace(dst_port=7)}})
    assert transfer.decodes_of(prefill, ROOM) == [on_decode]
