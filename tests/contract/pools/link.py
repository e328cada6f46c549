"""SGLang's own registration, Mooncake managers, sender and receiver between two pools of this process."""

import ctypes
import functools
import inspect
import itertools
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy
import torch

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.copies.kv_bytes.write_check import WriteCheck
from sglang_guard.engine.copies.reservations import Reservations
from sglang_guard.engine.hooks import patching
from sglang_guard.engine.hooks.records import ReceiverRecord, record
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.handoff import Judge
from tests.contract.pools import zoo
from tests.lab import rig
from tests.lab.cluster.processes import free_port

MOONCAKE = "sglang.srt.disaggregation.mooncake.conn"
ENGINE = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine"
_rooms = itertools.count(1)
_registered = []  # the engine keeps their memory's addresses


@functools.cache
def runtime():
    args = rig.runtime()
    rig.parallel_groups()
    return args, compat.upstream(ENGINE, "init_mooncake_transfer_engine")("127.0.0.1", 0, None)


def memory(address, size):
    return numpy.frombuffer((ctypes.c_uint8 * size).from_address(address), "u1")


def registered(args):
    """Each component's name, and its buffers' bytes with a row for each item."""
    tables = [("KV pages", args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)]
    tables += zip(
        (kind.value for kind in args.state_types),
        args.state_data_ptrs,
        args.state_data_lens,
        args.state_item_lens,
        strict=True,
    )
    return [
        (
            name,
            [
                memory(address, size // item * item).reshape(-1, item)
                for address, size, item in zip(*table, strict=True)
                if item and size
            ],
        )
        for name, *table in tables
    ]


class Leg:
    def __init__(self, role, pool, dcp_rank=0, **options):
        args, _ = runtime()
        self.scheduler = scheduler = zoo.scheduler_of(pool, role, **options)
        scheduler.server_args = args
        module, name = (
            (compat.PREFILL, "PrefillBootstrapQueue") if role == "prefill" else (compat.DECODE, "DecodePreallocQueue")
        )
        self.queue = queue = object.__new__(compat.upstream(module, name))
        vars(queue).update(
            scheduler=scheduler,
            token_to_kv_pool=pool,
            token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
            req_to_token_pool=scheduler.req_to_token_pool,
            draft_token_to_kv_pool=options.get("draft"),
            metadata_buffers=rig.metadata_buffers(),
            transfer_backend=compat.upstream(compat.PD, "TransferBackend")("mooncake"),
            is_mla_backend=compat.upstream(compat.PD, "is_mla_backend")(pool),
            tp_rank=0,
            pp_rank=0,
            pp_size=1,
            enable_staging=False,
            queue=[],
            draft_kv_ring=None,
            corrector_context=None,
            draft_window_pages=0,
        )
        managers, port = compat.upstream(compat.CONN, "CommonKVManager"), free_port()
        register = managers.register_to_bootstrap

        def with_a_server_of_its_own(manager):
            manager.bootstrap_port = port
            self.server = compat.upstream(MOONCAKE, "MooncakeKVBootstrapServer")("127.0.0.1", port)
            time.sleep(0.05)  # or SGLang would wait a second before its next attempt
            register(manager)

        with (
            mock.patch.object(managers, "register_to_bootstrap", with_a_server_of_its_own),
            mock.patch("threading.Thread", functools.partial(threading.Thread, daemon=True)),  # or Python never exits
        ):
            queue.kv_manager = self.manager = queue._init_kv_manager()
        _registered.append(self)
        scheduler.disagg_prefill_bootstrap_queue = scheduler.disagg_decode_prealloc_queue = queue
        scheduler.disagg_decode_transfer_queue, scheduler.transfer_backend = queue, queue.transfer_backend
        self.manager.dcp_size, self.manager.dcp_rank = options.get("dcp_size", 1), dcp_rank
        self.components = registered(self.manager.kv_args)

    def fill(self, byte):
        for _, buffers in self.components:
            for buffer in buffers:
                buffer[:] = byte

    def reserve(self, row, pages, tokens, cached):
        """Give a request these pages, and return the indices of its hand-off as SGLang would."""
        scheduler = self.scheduler
        allocator, rows = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
        page = allocator.page_size
        slots = (torch.tensor(pages)[:, None] * page + torch.arange(page)).ravel()[:tokens]
        rows.req_to_token[row, :tokens] = slots
        if hasattr(allocator, "swa_attn_allocator"):
            allocator.full_to_swa_index_mapping[slots] = slots % page + (zoo.PAGES + 1 - slots // page) * page
        pages_of = compat.upstream(compat.DECODE, "kv_to_page_indices")
        kinds = [kind.value for kind in self.manager.kv_args.state_types]
        if payloads := getattr(compat.upstream(compat.DECODE, "DecodePreallocQueue"), "state_transfer_payloads", None):
            rows.req_index_to_mamba_index_mapping, rows.state_sub_pool = torch.arange(zoo.ROWS + 1), "mamba"
            req = rig.request(range(tokens))
            req.kv.req_pool_idx = row
            states = payloads(self.queue, req, total_prefix_len=cached, seq_len=tokens)
        else:  # these are local functions of pop_preallocated
            start = max(cached, tokens - zoo.WINDOW) // page * page
            states = [self._payload(kind, row, slots, start) for kind in kinds]
        return pages_of(slots[cached:], page).astype("int32"), states

    def _payload(self, kind, row, slots, window_start):
        pool, pages_of = self.queue.token_to_kv_pool, compat.upstream(compat.DECODE, "kv_to_page_indices")
        if kind == "mamba":
            return [numpy.array(row)]
        if kind == "c128_state":
            ring = compat.upstream(compat.DECODE, "get_dsv4_c128_state_indices")
            return ring(row, len(slots), online=False, ring_size=pool.get_ring_size(128))
        if kind in ("swa", "block_scale_swa"):
            slots = self.scheduler.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(slots[window_start:])
        return pages_of(slots, pool.page_size)


class Link:
    def __init__(self, prefill, decode, settings=None):
        self.prefill, self.decode = prefill, decode
        rank = rig.rank_of(decode.scheduler, Role.DECODE, settings or Settings())
        self.write_check = WriteCheck(rank, stream := rig.cpu_stream())
        patching.attach(Reservations(rank, stream, None, self.write_check), **transfer.classes(decode.scheduler))

    def hand_off(self, tokens, cached=0, lose=None):
        """What the write check finds. Writes into the array `lose` are dropped, and reported as done."""
        engine, address = runtime()[1], f"127.0.0.1:{self.prefill.server.port}"
        room, classes = next(_rooms), transfer.classes(self.decode.scheduler)
        assert self.decode.manager.try_ensure_parallel_info(address)
        receiver = classes["receiver"](mgr=self.decode.manager, bootstrap_addr=address, bootstrap_room=room)
        receiver.init(0)
        ranks = (
            {"dest_tp_ranks": [0], "pp_rank": 0} if "pp_rank" in inspect.signature(classes["sender"]).parameters else {}
        )
        sender = classes["sender"](mgr=self.prefill.manager, bootstrap_addr=address, bootstrap_room=room, **ranks)
        self.decode.queue.queue = [SimpleNamespace(req=rig.request(range(tokens)), kv_receiver=receiver)]
        self.pages, self.states = self.decode.reserve(2, [7, 3, 9, 4, 11, 1], tokens, cached)
        receiver.send_metadata(self.pages, 0, self.states, decode_prefix_len=cached)
        _until(lambda: receiver.poll() == sender.poll() == compat.WAITING)
        pages, states = self.prefill.reserve(1, [2, 5, 6, 10, 8, 12, 1, 3, 4, 7, 9, 11], tokens, cached)
        write, self.lost = engine.batch_transfer_sync, 0

        def lossy(session, sources, targets, sizes, *args, **kwargs):
            blocks = list(zip(sources, targets, sizes, strict=True))
            kept = [block for block in blocks if lose is None or not 0 <= block[1] - lose.ctypes.data < lose.nbytes]
            self.lost += len(blocks) - len(kept)
            return write(session, *map(list, zip(*kept, strict=True)), *args, **kwargs) if kept else 0

        engine.batch_transfer_sync = lossy
        try:
            sender.init(len(pages), 0)
            sender.send(pages, states, num_kv_tokens=tokens - cached)
            _until(lambda: receiver.poll() in (compat.SUCCESS, compat.FAILED))
        finally:
            del engine.batch_transfer_sync
        assert receiver.poll() == compat.SUCCESS, self.prefill.manager.failure_records
        known, seconds = record(receiver, ReceiverRecord), itertools.count()
        judge = Judge(Settings(), 0, lambda: next(seconds))
        while known.handoff.marks is None:
            self.write_check.check(judge, [known])
        return known.handoff.marks


def _until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
