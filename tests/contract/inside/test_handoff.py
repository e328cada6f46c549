"""What the guard assumes of SGLang, checked on the real classes of the release on the path."""

import asyncio
import functools
import importlib
import inspect
import os
import threading
import time
from array import array
from types import SimpleNamespace

import pytest
import torch

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.copies.kv_bytes.storage_reads import StorageReads
from sglang_guard.engine.copies.receipt import first_token
from sglang_guard.engine.copies.receipt.decode import DecodeReceipts
from sglang_guard.engine.frontends import dynamo, rust, smg_grpc
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.hooks.calls import is_internal
from sglang_guard.engine.hooks.records import RequestRecord
from sglang_guard.engine.peers.fences import PrefillFences
from sglang_guard.engine.processes import activation
from sglang_guard.engine.processes.launcher import GrpcLauncher
from sglang_guard.engine.processes.preflight import NoRay
from sglang_guard.engine.upstream_fixes.cleared_rooms import ClearedRooms
from sglang_guard.policy import receipt
from sglang_guard.policy.exchange import Notice
from sglang_guard.policy.fences import RankFences
from sglang_guard.policy.handoff import PATIENCE_S, Finding, Wait
from sglang_guard.policy.receipt import Passed
from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.releases import TESTED
from tests.lab.measure import hooks
from tests.lab.rig import ROOM, Rig, ignore

activation.begin(Settings())
importlib.import_module(compat.HTTP)

PROMPT = list(range(100, 140))


@pytest.fixture
def rig():
    return Rig()


def test_this_is_the_release():
    assert compat.version() == os.environ["GUARD_LAB_RELEASE"]


def test_every_hook_of_a_default_worker_is_in_place():
    assert len(patching.confirm(patching.wrappers.values())) > 20
    assert list(compat.broken_assumptions()) == []


@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
def test_every_hook_fits_its_target_and_no_class_wraps_one_twice(backend):
    scheduler = SimpleNamespace(transfer_backend=compat.upstream(compat.PD, "TransferBackend")(backend))
    classes = transfer.classes(scheduler)
    # test_local_copies.py has the storage's hooks. Those in other packages are tried by the workers of tests/e2e.
    elsewhere = {StorageReads, NoRay, GrpcLauncher, dynamo.DynamoWorker, smg_grpc.GrpcStart, smg_grpc.GrpcRequests}
    if TESTED.index(compat.version()) < TESTED.index("0.5.23"):
        elsewhere |= {rust.RustLimits, rust.RustIntake}
    kinds = [kind for kind in hooks.protections() if kind not in elsewhere]
    patches = [patch for kind in kinds for patch in patching.patches_of(kind, **classes)]
    assert [patch.problem() for patch in patches if patch.problem()] == []
    for own in (patching.patches_of(kind, **classes) for kind in kinds):
        assert len({patch.locate() for patch in own}) == len(own)
    names = {patch.name for patch in patches}
    assert {f"{classes['sender'].__name__}.send", f"{classes['receiver'].__name__}.poll"} <= names
    assert ("CommonKVManager.is_abort_release_safe" in names) == (compat.version() != "0.5.18")


def test_a_room_that_is_cleared_under_the_transfer_thread_reads_as_failed():
    manager = object.__new__(kind := compat.upstream(compat.CONN, "CommonKVManager"))
    manager.request_status = {ROOM: compat.WAITING}
    read = functools.partial(kind.check_status, manager)
    if patching.patches_of(ClearedRooms):
        with pytest.raises(KeyError):
            read(ROOM + 1)
        read = functools.partial(ClearedRooms().check_status, kind.check_status, manager)
    assert (read(ROOM), read(ROOM + 1)) == (compat.WAITING, compat.FAILED)


@pytest.fixture
def fences():
    fences = PrefillFences()
    fences.manager = manager = object.__new__(compat.upstream(compat.CONN, "CommonKVManager"))
    vars(manager).update(
        request_status={ROOM: compat.WAITING}, transfer_infos={}, failure_records={}, deferred_bootstrap=None
    )
    manager.failure_lock = manager._status_lock = threading.RLock()
    return fences


def stop(fences, room):
    """Fence the room, and say how far the rank has got with it."""
    fences.take([Notice([room])], SimpleNamespace(leases={}))
    writes = fences.writes()
    return "writing" if room in writes.writing else "unsettled" if room in writes.unsettled else "stopped"


def renew(fences, seconds):
    fences.take([], SimpleNamespace(stamp=time.monotonic(), leases={"session/1": seconds}))


def test_a_fence_waits_for_the_chunk_in_hand_and_fails_the_rest(fences):
    manager, queue = fences.manager, compat.upstream(compat.QUEUES, "FastQueue")()
    get = inspect.unwrap(type(queue).get)
    for room in (ROOM, 7, ROOM):
        queue.put(SimpleNamespace(room=room))
    fences.get(get, queue)
    assert (stop(fences, ROOM), manager.request_status[ROOM]) == ("writing", compat.FAILED)
    fences.get(get, queue)
    assert stop(fences, ROOM) == "stopped"
    manager.request_status[ROOM] = compat.WAITING  # as when decode's addresses arrive after the fence
    fences.get(get, queue)
    assert manager.request_status[ROOM] == compat.FAILED


@pytest.mark.parametrize("backend", ["mooncake", "nixl"])
def test_a_failed_write_is_never_confirmed(fences, backend):
    """As each back end's transfer thread reports it where SGLang does not track such writes itself."""
    source = inspect.getsource(importlib.import_module(f"sglang.srt.disaggregation.{backend}.conn"))
    assert ("self.session_failures[req.mooncake_session_id] += 1" in source) == (backend == "mooncake")
    manager, queue = fences.manager, compat.upstream(compat.QUEUES, "FastQueue")()
    vars(manager).update({"session_failures": {"decode": 0}} if backend == "mooncake" else {})
    for room in (ROOM, 7, 8):
        queue.put(SimpleNamespace(room=room))
    get = inspect.unwrap(type(queue).get)
    fences.get(get, queue)
    if backend == "mooncake":
        manager.session_failures["decode"] += 1
    else:
        fences.record_failure(ignore, manager, ROOM, "NIXL transfer encountered ERR")
    fences.get(get, queue)
    fences.get(get, queue)
    assert [stop(fences, room) for room in (ROOM, 7)] == ["unsettled", "stopped"]


def test_a_chunk_without_a_lease_waits_for_one_while_other_rooms_go_on(fences, monkeypatch):
    manager, queue = fences.manager, compat.upstream(compat.QUEUES, "FastQueue")()
    manager.transfer_infos[ROOM] = {"session": SimpleNamespace(dst_port=1)}

    def next_chunk(*rooms):
        for room in rooms:
            queue.put(SimpleNamespace(room=room))
        return fences.get(inspect.unwrap(type(queue).get), queue).room, manager.request_status[ROOM]

    renew(fences, 0)
    assert next_chunk(ROOM, ROOM, 7) == (7, compat.WAITING)
    renew(fences, 0.2)
    assert next_chunk() == (ROOM, compat.WAITING)
    time.sleep(0.2)
    monkeypatch.setattr(f"{PrefillFences.__module__}.LEASE_PATIENCE_S", 0)
    assert next_chunk() == (ROOM, compat.FAILED)


def test_a_rank_with_no_room_for_a_fence_says_so_and_confirms_nothing(fences, caplog):
    fences.fences = RankFences(limit=2)
    assert [stop(fences, room) and fences.writes().can_fence for room in (1, 2, 1, 3, 4)] == [True] * 3 + [False] * 2
    assert caplog.text.count("too many rooms are fenced") == 1


def test_a_receipt_that_cannot_be_made_is_not_mistaken_for_none(rig):
    rig.hand_off(PROMPT, origin_input_ids=[None] * len(PROMPT))
    assert receipt.decode(ROOM, rig.buffers.bootstrap_room[0, 1:].tolist()) is Cause.UNREADABLE_RECEIPT


def test_a_row_that_cannot_be_prepared_is_refused(rig, monkeypatch):
    rig.hand_off(PROMPT)  # so that the row holds a good receipt for this room
    monkeypatch.setattr(first_token.FirstToken, "prepare", lambda *_: 1 / 0)
    rig.hand_off(PROMPT)
    assert receipt.decode(ROOM, rig.buffers.bootstrap_room[0, 1:].tolist()) is Cause.UNREADABLE_RECEIPT


def test_sglang_leaves_the_spare_cells_alone_and_transfers_them(rig):
    rig.buffers.bootstrap_room[0] = 7
    inspect.unwrap(type(rig.buffers).set_buf)(rig.buffers, rig.prefill_request(PROMPT))
    assert rig.buffers.bootstrap_room[0].tolist() == [ROOM, *[7] * receipt.CELLS]
    pointers, _, row_sizes = rig.buffers.get_buf_infos()
    assert row_sizes[pointers.index(rig.buffers.bootstrap_room.data_ptr())] == 64


def test_sglangs_own_checksum_and_the_receipt_leave_each_other_alone(rig):
    assert hasattr(rig.buffers, "kv_checksum") == (TESTED.index(compat.version()) >= TESTED.index("0.5.21"))
    if hasattr(rig.buffers, "kv_checksum"):
        rig.buffers.kv_checksum[0] = 5
        rig.hand_off(PROMPT)
        assert rig.buffers.kv_checksum[0].tolist() == [5] * 8
        numbers = [9] * (len(inspect.signature(rig.buffers.set_kv_checksum).parameters) - 1)
        rig.buffers.set_kv_checksum(rig.prefill_request(PROMPT), *numbers)
        assert rig.reduce(rig.reservation(PROMPT)) == Finding(Passed.VERIFIED)


def test_decode_clears_the_whole_row_on_release(rig):
    if hasattr(rig.buffers, "clear_slot"):
        rig.hand_off(PROMPT)
        rig.buffers.clear_slot(0)
        assert rig.buffers.bootstrap_room[0].tolist() == [0] * 8
    else:
        source = compat.source_of(compat.DECODE)
        assert source.count("bootstrap_room[idx] = 0") == source.count("metadata_buffer_idx_allocator.free(idx)") > 0


@pytest.mark.parametrize(
    ("sent", "chunks", "verdict"),
    [
        (PROMPT, [40], Passed.VERIFIED),
        (PROMPT, [16, 16, 8], Passed.VERIFIED),
        (PROMPT, [16, 8], Cause.COUNT_MISMATCH),  # the prompt is right, but a chunk was never handed over
        ([0], [1], Cause.COUNT_MISMATCH),
        (PROMPT[::-1], [40], Cause.CHECKSUM_MISMATCH),
    ],
)
def test_a_verdict_survives_sglangs_reduction(rig, sent, chunks, verdict):
    rig.hand_off(sent, chunks)
    assert rig.reduce(rig.reservation(PROMPT)) == Finding(verdict)


def test_a_stale_word_in_any_metadata_buffer_that_prefill_filled_is_noticed(rig, monkeypatch):
    """The buffers are taken from SGLang's object, so one that a release adds fails this test until it is covered."""
    found = {name: value for name, value in vars(rig.buffers).items() if isinstance(value, torch.Tensor)}
    drafted = {
        "output_topk_p": torch.ones(1),
        "output_topk_index": torch.ones(1),
        "hidden_states_tensor": torch.ones(8),
    }
    rig.decode._drafts = True
    monkeypatch.setitem(PATIENCE_S, Wait.METADATA, 0.05)
    for name in found.keys() - {"bootstrap_room", "kv_checksum"}:
        req = rig.prefill_request(PROMPT)
        vars(req).update(drafted, return_logprob=True)
        rig.buffers.set_buf(req)
        rig.prefill.send(ignore, req.disagg_kv_sender, (), num_kv_tokens=len(PROMPT))
        assert rig.reduce(rig.reservation(PROMPT)) == Finding(Passed.VERIFIED)
        if "sampling" not in name:  # those are filled only for a request that asks for its mask
            found[name][0, 0] += 1
            entry = rig.reservation(PROMPT)
            assert rig.reduce(entry) is None
            time.sleep(PATIENCE_S[Wait.METADATA])
            assert rig.reduce(entry) == Finding(Cause.METADATA_MISMATCH), name


def test_metadata_on_a_device_has_the_same_checksum():
    rows = torch.arange(32, dtype=torch.uint8).view(2, 16)
    assert first_token._checksum([first_token._OnDevice(rows)], 1) == first_token._checksum([rows.numpy()], 1)


def test_decodes_own_prefix_is_allowed_for(rig):
    rig.hand_off(PROMPT, [8], held=32)
    assert rig.reduce(rig.reservation(PROMPT, held=32)) == Finding(Passed.VERIFIED)
    assert rig.reduce(rig.reservation(PROMPT, held=16)) == Finding(Cause.COUNT_MISMATCH)


def test_a_rebootstrap_covers_the_outputs(rig):
    entry = rig.reservation(PROMPT)
    entry.req.output_ids.extend([7, 8, 9])
    if not compat.has(compat.PD, "pre_alloc_fill_len"):
        entry.req.pd_rebootstrap_in_progress = True
    rig.hand_off(entry.req.build_rebootstrap_payload()["input_ids"])
    assert rig.reduce(entry) == Finding(Passed.VERIFIED)


def test_placeholder_ids_may_differ_but_the_text_around_them_may_not(rig):
    home = "req_types" if compat.has("sglang.srt.managers.req_types", "MM_PAD_SHIFT_VALUE") else "schedule_batch"
    first = compat.upstream(f"sglang.srt.managers.{home}", "MM_PAD_SHIFT_VALUE")
    media = SimpleNamespace(compute_mm_token_counts=lambda: (1, 0, 0), mm_items=[])
    rig.hand_off([5, first, 6], multimodal_inputs=media)
    assert rig.reduce(rig.reservation([5, first + 99, 6])) == Finding(Passed.VERIFIED)
    assert rig.reduce(rig.reservation([5, first, 7])) == Finding(Cause.CHECKSUM_MISMATCH)


def verdict_on(rig, on_prefill, on_decode):
    rig.hand_off(PROMPT, **on_prefill)
    entry = rig.reservation(PROMPT)
    vars(entry.req).update(on_decode)
    return rig.reduce(entry).verdict


def image(content, as_sent=receipt.UNKNOWN):
    media = SimpleNamespace(compute_mm_token_counts=lambda: (1, 0, 0), mm_items=[SimpleNamespace(hash=content)])
    return {"multimodal_inputs": media, "_guard": RequestRecord(media=as_sent)}


def overriding(value):
    kind = compat.upstream("sglang.srt.managers.embed_types", "PositionalEmbeds")
    return {"positional_embed_overrides": kind(torch.full((1, 8), value), [3])}


@pytest.mark.parametrize(
    "given",
    [image, lambda n: image(1, as_sent=n), overriding, lambda n: {"input_embeds": [[0.5, n]] * 40}],
    ids=["media as processed", "media as sent", "overridden embeddings", "embeddings"],
)
def test_the_same_tokens_with_other_inputs_are_another_prompt(rig, given):
    verdicts = [verdict_on(rig, given(5), given(other)) for other in (5, 6)]
    assert verdicts == [Passed.VERIFIED, Cause.CHECKSUM_MISMATCH]


def test_legs_may_process_the_same_media_differently(rig):
    assert verdict_on(rig, image(1, as_sent=5), image(2, as_sent=5)) is Passed.VERIFIED
    assert verdict_on(rig, image(1, as_sent=5), image(2)) is Passed.VERIFIED  # behind another front end


def test_prompts_are_arrays_so_they_are_hashed_in_place():
    fields = compat.upstream(compat.TOKENIZER, "TokenizedGenerateReqInput").__annotations__
    assert "array" in str(fields["input_ids"])


def assert_refused(rig, entry, status):
    rig.queue._commit_transfer_to_req(entry)
    assert (entry.req.finished_reason.status_code, list(entry.req.output_ids), entry.kv_receiver) == (
        status,
        [],
        None,
    )


def test_an_error_in_the_guard_refuses_the_request(rig):
    rig.hand_off(PROMPT)
    entry = rig.reservation(PROMPT)
    entry.req.origin_input_ids = [None] * len(PROMPT)
    assert rig.poll(entry) == [compat.SUCCESS]
    assert_refused(rig, entry, 500)


def test_a_gate_that_is_no_longer_called_is_not_a_pass(rig, monkeypatch):
    rig.hand_off(PROMPT)
    monkeypatch.setattr(f"{compat.PD}._apply_metadata_gate", lambda *args: None)
    entry = rig.reservation(PROMPT)
    rig.poll(entry)
    assert_refused(rig, entry, 500)


def test_a_commit_without_a_poll_is_not_a_pass(rig):
    rig.hand_off(PROMPT)
    assert_refused(rig, rig.reservation(PROMPT), 500)


def test_a_row_that_lands_in_two_parts_is_no_false_alarm(rig):
    rig.hand_off(PROMPT)
    row = rig.buffers.bootstrap_room.numpy()[0]
    whole, entry = row.copy(), rig.reservation(PROMPT)
    row[4:] = 0
    assert rig.reduce(entry) is None
    row[:] = whole
    assert rig.reduce(entry) == Finding(Passed.VERIFIED)


def test_a_rejected_request_is_a_stub_that_says_so(rig, monkeypatch):
    req = rig.prefill_request(PROMPT)
    monkeypatch.setattr(f"{type(req).__module__}.get_parallel", lambda: SimpleNamespace(tp_rank=0))
    req.set_finish_with_abort("no")
    assert (req.origin_input_ids, req.to_finish.message, req.to_finish.status_code) == (
        array("q", [0]),
        "no",
        400,
    )
    assert compat.upstream(compat.PD, "is_aborted")(req)


def test_custom_warmups_count_as_sglangs_own_and_nothing_after_them_does():
    seen = []

    @compat.upstream("sglang.srt.entrypoints.warmup", "warmup")("contract")
    async def _(*args):
        seen.append(is_internal.get())

    async def start():
        await compat.upstream(compat.HTTP, "execute_warmups")("decode", ["contract"], None)
        seen.append(is_internal.get())

    asyncio.run(start())
    assert seen == [True, False]


def test_the_length_error_is_sglangs():
    assert compat.length_error(506, 505).startswith("Input length (506 tokens) exceeds the maximum allowed length")


@pytest.mark.parametrize(
    ("module", "old", "new", "complaint"),
    [
        (compat.PD, ".bootstrap_room[req.metadata_buffer_index, 0]", ".bootstrap_room[i, 1]", "spare cells"),
        (compat.DECODE, "self._commit_transfer_to_req(", "self._commit(", "no longer calls"),
        (None, ".bootstrap_room[idx] = 0", ".bootstrap_room[idx, 0] = 0", "no longer clears"),
    ],
)
def test_the_structural_check_names_what_moved(monkeypatch, module, old, new, complaint):
    real = compat.source_of
    monkeypatch.setattr(
        compat, "source_of", lambda name: real(name).replace(old, new) if module in (name, None) else real(name)
    )
    found = [*compat.broken_assumptions(), *(patch.problem() or "" for patch in patching.patches_of(DecodeReceipts))]
    assert complaint in " ".join(found)
