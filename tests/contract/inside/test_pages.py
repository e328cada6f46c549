"""Held pages, scrub, marks and digest where no cluster on a CPU can take them, on the real classes of one release."""

import contextlib
import importlib
import re
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import handoff, source_of, transfer
from sglang_guard.engine.copies.kv_bytes.digest import Digest
from sglang_guard.engine.copies.kv_bytes.looks import Looks
from sglang_guard.engine.copies.kv_bytes.staging import Staging
from sglang_guard.engine.copies.reservations import Reservations
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.hooks.records import Part, ReceiverRecord, record
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.engine.peers.holds import HELD, DecodeHolds
from sglang_guard.engine.peers.last_in_line import LastInLine
from sglang_guard.engine.peers.line import Line
from sglang_guard.engine.peers.prefills import Prefills
from sglang_guard.engine.processes import activation
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.handoff import PATIENCE_S, Marks, Wait
from sglang_guard.policy.holds import WRITE_TIMEOUT_S, Outcome, end
from tests.lab.cluster.processes import free_port
from tests.lab.rig import ROOM, Receiver, Rig, cpu_stream, ignore, rank_of, runtime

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


def holds_of(scheduler, **settings):
    rank = rank_of(scheduler, Role.DECODE, Settings(**settings))
    return DecodeHolds(rank, Prefills(rank, ignore))


def cannot_start(_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("broken", ["the writers' addresses", "the asking thread"])
def test_an_error_in_a_hold_keeps_the_pages_until_sglangs_time_out(monkeypatch, caplog, broken):
    holds = holds_of(decode_scheduler())
    receiver = SimpleNamespace(
        bootstrap_addr=f"127.0.0.1:{free_port()}", bootstrap_room=ROOM, kv_mgr=SimpleNamespace(rank_port=1)
    )
    receiver._guard = ReceiverRecord(reserved=Part([1, 2, 3], 0, None))
    receiver.bootstrap_infos = [{}] if broken == "the writers' addresses" else []
    monkeypatch.setattr(threading.Thread, "start", cannot_start)
    began = time.monotonic()
    while holds.polled(receiver, compat.FAILED) == HELD:
        assert time.monotonic() < began + 30
    assert time.monotonic() >= began + TIMEOUT_S
    assert caplog.text.count("until the time-out") == 1
    holds.freed(receiver)
    assert receiver._guard.holds.holds == {}


@pytest.mark.parametrize("queue", [None, "waiting", "grammar", "queue", "retracted_queue"])
def test_a_flush_passes_over_holds_only_if_no_queue_has_a_request(queue):
    lists = {name: ["a request"] * (name == queue) for name in ("waiting", "grammar", "queue", "retracted_queue")}
    scheduler = decode_scheduler(waiting_queue=lists["waiting"], tree_cache=SimpleNamespace(disable=True))
    scheduler.grammar_manager = SimpleNamespace(grammar_queue=lists["grammar"])
    scheduler.running_batch = SimpleNamespace(is_empty=lambda: True)
    vars(scheduler.disagg_decode_prealloc_queue).update(lists)
    holds = holds_of(scheduler)
    holds._agreed, scheduler.disagg_decode_transfer_queue.queue = {1}, ["a held request"]
    assert holds.flush_cache(lambda _: "left to SGLang", scheduler) == ("left to SGLang" if queue else True)


@pytest.mark.parametrize("ending", [Outcome.LEASE_EXPIRED, Outcome.TIMED_OUT])
def test_a_page_move_waits_for_a_hold_and_never_for_ever(monkeypatch, ending):
    """Only 1.0.1 has such a wait. Before, unified memory moves nothing while a request is in the transfer queue."""
    waits = compat.has(compat.DECODE, "DecodeTransferQueue._receive_done")
    assert waits == compat.has(compat.PD, "NetworkTransferWaiter") == (compat.version() == "1.0.1")
    if not waits:
        return
    monkeypatch.setattr(Line, "start", ignore)
    holds = holds_of(decode_scheduler(), hold_until="confirmed")
    patching.attach(Reservations(holds._rank, cpu_stream(), holds, None))
    receiver = SimpleNamespace(bootstrap_addr="127.0.0.1:1", bootstrap_room=ROOM, bootstrap_infos=[])
    receiver.kv_mgr, receiver._guard = SimpleNamespace(rank_port=1), ReceiverRecord(reserved=Part([1], 0, None))
    receiver._guard.client_answered, receiver.poll = True, lambda: holds.polled(receiver, compat.FAILED)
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


def allocator_of(page_size):
    runtime()
    module = "sglang.srt.mem_cache.allocator"
    if page_size == 1:
        return compat.upstream(module, "TokenToKVPoolAllocator")(8, torch.float32, "cpu", None, True)
    return compat.upstream(module, "PagedTokenToKVPoolAllocator")(
        8 * page_size, page_size, torch.float32, "cpu", None, True
    )


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("guarded", [False, True])
def test_the_pages_of_an_unconfirmed_hold_are_the_last_to_be_reused(page_size, guarded):
    allocator = allocator_of(page_size)
    patching.attach(line := LastInLine(decode_scheduler(token_to_kv_pool_allocator=allocator)))
    allocator.free(allocator.alloc(2 * page_size))
    if guarded:
        line.add(Part([1, 2], 0, None))
    reused = set()
    for _ in range(20):
        slots = allocator.alloc(3 * page_size)
        reused |= set((slots // page_size).tolist())
        allocator.free(slots)
        assert allocator.available_size() == 8 * page_size
    assert bool(reused & {1, 2}) is not guarded
    assert sorted(set((allocator.alloc(8 * page_size) // page_size).tolist())) == list(range(1, 9))


def test_a_digest_that_cannot_apply_is_reported_as_unavailable():
    digest = Digest(
        rank_of(decode_scheduler(enable_hisparse=True), Role.DECODE, Settings(kv_digest=True)), cpu_stream()
    )
    assert (digest.state.state, "HiSparse" in digest.state.reason, digest.layout_name) == ("unavailable", True, None)


def without_memory(fails, value=0):
    """A Digest whose kernels do nothing, or raise."""

    def kernel(parts):
        if fails():
            raise RuntimeError("device error")
        return lambda: [value] * len(parts)

    made = object.__new__(Digest)
    made._queue, made._pages, made.layout, made._tp_size = kernel, SimpleNamespace(wait=ignore), 6, 1
    made._manager = SimpleNamespace(kv_args=SimpleNamespace(kv_data_ptrs=[1, 2]))
    made._stream, made._looks, made._lock = cpu_stream(), Looks(cpu_stream(), made._of_reserved), threading.Lock()
    return made


def write_check(prepare=ignore, scrubs=False, check=ignore):
    return SimpleNamespace(prepare=prepare, zero=prepare, check=check, scrubs=scrubs, staging=None)


def status_after_poll(rig, entry):
    """The status of the refusal, or None if the hand-off is admitted."""
    began = time.monotonic()
    while rig.poll(entry) != [compat.SUCCESS]:
        assert time.monotonic() < began + 30
    return getattr(entry.req.finished_reason, "status_code", None)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("skips", [False, True], ids=["hand-off", "skip path"])
def test_a_failed_scrub_refuses_the_request_even_in_observe_mode(skips, fails):
    rig = Rig(Settings(mode="observe"), write_check=write_check(lambda _: 1 / (not fails), scrubs=True))
    rig.hand_off(PROMPT)
    entry = rig.reservation(PROMPT)
    if skips:
        entry.req.bootstrap_host = compat.fake_host()
        entry.kv_receiver = compat.upstream(compat.FAKE, "FakeKVReceiver")(None, "")
        entry.kv_receiver.init(0)
        entry.kv_receiver.send_metadata([1, 2])
    assert status_after_poll(rig, entry) == (500 if fails else None)


@pytest.mark.parametrize("failing", ["prefill", "decode"])
@pytest.mark.parametrize(("observed", "status"), [("receipt", 500), ("kv_digest", None)])
def test_an_error_in_the_digest_follows_the_digests_own_mode(failing, observed, status, monkeypatch):
    monkeypatch.setitem(PATIENCE_S, Wait.BYTES, 0.05)
    rig = Rig(Settings(checks={observed: "observe"}), digest=without_memory(lambda: side == failing))
    side = "prefill"
    rig.hand_off(PROMPT)
    side = "decode"
    assert status_after_poll(rig, rig.reservation(PROMPT)) == status


def test_a_chunk_that_the_device_has_not_finished_is_digested_in_the_transfer_thread():
    """From 1.0.1. Before, the scheduler waits."""
    waits, digest = [], without_memory(lambda: False, 77)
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
    digest = without_memory(lambda: calls.append(1))
    digest._readers = lambda sender: [handoff.Decode(tp_size, buffers, 1)]
    Rig(digest=digest).hand_off(PROMPT)
    assert bool(calls) is taken


class Device:
    """Streams and events that only record what is asked of them. Nothing here can be waited for."""

    def __init__(self):
        self.steps, self.is_done = [], False
        streams = {f"{name}_stream": self.Stream(name=name) for name in ("forward", "schedule")}
        self.own = Stream(SimpleNamespace(device="cuda", device_module=self, enable_overlap=True, **streams))

    def Stream(self, priority=0, name="guard"):
        return SimpleNamespace(
            name=name,
            wait_stream=lambda other: self.steps.append(f"{name} after {other.name}"),
            record_event=lambda: SimpleNamespace(query=lambda: self.is_done),
        )

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self):
        self.steps.append("start-up")


def reserving(device, checks=True):
    """Three requests for which SGLang has reserved pages in one step."""
    marking = write_check(lambda batch: device.steps.append(f"mark {len(batch)}")) if checks else None
    reservations = Reservations(rank_of(decode_scheduler(), Role.DECODE, Settings()), device.own, None, marking)
    receivers = [Receiver() for _ in range(3)]
    for i, receiver in enumerate(receivers):
        reservations.send_metadata(lambda *args, i=i, **kwargs: device.steps.append(f"send {i}"), receiver, [1])
    return reservations, receivers


@pytest.mark.parametrize("checks", [False, True])
def test_prefill_gets_no_address_until_the_last_owner_and_the_marks_are_done(checks):
    reservations, receivers = reserving(device := Device(), checks)
    for _ in range(2):
        assert [reservations.poll(lambda _: compat.WAITING, each) for each in receivers] == [compat.WAITING] * 3
    queued = ["guard after forward"] * (compat.version() != "1.0.1") + ["mark 3", "forward after guard"] * checks
    assert device.steps == queued
    device.is_done = True
    reservations.clear(ignore, receivers[0])
    for _ in range(2):
        for receiver, state in zip(receivers, (compat.WAITING, compat.FAILED, compat.WAITING), strict=True):
            reservations.poll(lambda _, state=state: state, receiver)
    assert device.steps == [*queued, "send 2"]


def test_pages_that_are_freed_before_their_first_poll_are_not_marked():
    reservations, receivers = reserving(device := Device())
    reservations.clear(ignore, receivers[0])
    reservations.poll(lambda _: compat.WAITING, receivers[1])
    assert "mark 2" in device.steps


def test_a_look_is_read_only_when_its_event_has_fired():
    device, judge, records = Device(), Rig().decode.judge, [ReceiverRecord(), ReceiverRecord()]
    looks = Looks(device.own, lambda due: device.steps.append("launch") or (lambda: ["first", "second"]))
    assert [looks.advance(judge, records) for _ in range(2)] == [[], []]
    device.is_done = True
    assert ([found for _, found in looks.advance(judge, records[::-1])], device.steps) == (
        ["second", "first"],
        ["launch"],
    )


def test_unified_memory_moves_no_page_before_its_marks_are_checked():
    found = iter([None, Marks.LEFT])
    checking = write_check(check=lambda judge, arrived: setattr(arrived[0].handoff, "marks", next(found)))
    reservations, entry = Rig(write_check=checking).reservations, SimpleNamespace(kv_receiver=Receiver())
    record(entry.kv_receiver, ReceiverRecord).handoff.marks = None
    assert [reservations.receive_done(lambda *_: True, None, entry) for _ in range(3)] == [False, True, True]


@pytest.mark.parametrize(("checks", "status"), [({}, 500), ({"write_check": "observe"}, None)])
def test_an_error_in_marking_follows_the_write_checks_mode(checks, status):
    rig = Rig(Settings(checks=checks), write_check=write_check(lambda _: 1 / 0))
    rig.hand_off(PROMPT)
    assert status_after_poll(rig, rig.reservation(PROMPT)) == status


@pytest.fixture
def staged():
    allocator = object.__new__(compat.upstream("sglang.srt.disaggregation.common.staging_buffer", "StagingAllocator"))
    vars(allocator).update(total_size=64, head=0, round=0, allocations={}, alloc_order=[], next_alloc_id=0)
    allocator.lock, allocator.buffer = threading.Lock(), SimpleNamespace(buffer=torch.zeros(64, dtype=torch.uint8))
    staging = Staging((device := Device()).own, allocator, 9)
    device.is_done = True

    def free(region):
        """The marks of the hand-off that had it."""
        entry = SimpleNamespace(kv_receiver=Receiver())
        staging.free(lambda _, number, __: allocator.free(number), None, region, entry)
        return record(entry.kv_receiver, ReceiverRecord).handoff.marks

    words = allocator.buffer.buffer.view(torch.int64)
    return SimpleNamespace(allocator=allocator, staging=staging, device=device, free=free, words=words)


def test_a_staging_region_is_refilled_unless_an_earlier_request_still_has_it(staged):
    allocator, words = staged.allocator, staged.words
    assert words.tolist() == [9] * 8
    first, promised = (allocator.assign(48)[0] for _ in range(2))
    words[:6] = 1  # as prefill writes for the first
    staged.free(promised)
    assert words.tolist() == [1] * 6 + [9] * 2
    staged.device.is_done = False
    staged.free(first)
    assert (words.tolist(), list(allocator.allocations)) == ([9] * 8, [first])
    staged.device.is_done = True
    staged.staging.release()
    assert allocator.allocations == {}


def test_a_staging_region_that_could_not_be_refilled_refuses_its_next_hand_off_alone(staged):
    staged.staging._word = "not a number"
    assert staged.free(staged.allocator.assign(48)[0]) is Marks.NONE_LEFT
    staged.staging._word = 9
    assert [staged.free(staged.allocator.assign(48)[0]) for _ in range(2)] == [Marks.ERROR, Marks.NONE_LEFT]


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
    on_decode = transfer.decode_name(SimpleNamespace(rank_port=7, **fields))
    prefill = SimpleNamespace(transfer_infos={ROOM: {"name": SimpleNamespace(dst_port=7)}})
    assert transfer.decodes_of(prefill, ROOM) == [on_decode]
