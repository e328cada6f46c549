"""Held pages and scrub where no cluster on a CPU can take them, on the real classes of the release on the path."""

import importlib
import time
from types import SimpleNamespace

import pytest

from sglang_guard.config import Settings
from sglang_guard.engine import activation, compat
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.patching import StartupRefused
from tests.lab.cluster import free_port
from tests.lab.rig import ROOM

activation.begin(Settings())
importlib.import_module(compat.HTTP)

from sglang_guard.engine import holding, holds, pages  # noqa: E402

BASE = "sglang.srt.disaggregation.base.conn"
TIMEOUT_S = 0.2


def decode_scheduler(state_types=(), dcp_size=1, **fields):
    args = compat.upstream(BASE, "KVArgs")()
    args.kv_item_lens, args.state_types = [64], list(state_types)
    manager = SimpleNamespace(kv_args=args, dcp_size=dcp_size, system_dp_rank=0, attn_dp_rank=0)
    return SimpleNamespace(
        disaggregation_mode=compat.upstream(compat.PD, "DisaggregationMode").DECODE,
        disagg_decode_prealloc_queue=SimpleNamespace(kv_manager=manager, _allocatable_token_budgets=lambda **_: 1024),
        disagg_decode_transfer_queue=SimpleNamespace(deferred_kv_release_timeout=TIMEOUT_S, queue=[]),
        ps=SimpleNamespace(attn_tp_rank=0, attn_cp_rank=0, pp_rank=0),
        **fields,
    )


def cannot_start(_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("broken", ["the writers' addresses", "the asking thread"])
def test_an_error_in_a_hold_keeps_the_pages_until_sglangs_time_out(monkeypatch, caplog, broken):
    scheduler = decode_scheduler(model_config=SimpleNamespace(context_len=1024), page_size=1, max_req_input_len=1018)
    scheduler.disagg_decode_prealloc_queue.num_reserved_decode_tokens = 0
    monkeypatch.setattr(holding, "keeper", holding.Keeper(scheduler))
    poll, clear = (patch.wrap(lambda _: compat.FAILED) for patch in holding.patches(SimpleNamespace))
    receiver = SimpleNamespace(bootstrap_addr=f"127.0.0.1:{free_port()}", bootstrap_room=ROOM, _guard_pages=3)
    receiver.bootstrap_infos = [{}] if broken == "the writers' addresses" else []
    monkeypatch.setattr(holds.threading.Thread, "start", cannot_start)
    began = time.monotonic()
    while poll(receiver) == compat.TRANSFERRING:
        assert time.monotonic() < began + 30
    assert time.monotonic() >= began + TIMEOUT_S
    assert caplog.text.count("until the time-out") == 1
    clear(receiver)
    assert holding.keeper.prefills == {}


def test_scrub_stops_the_server_where_it_could_not_clear_all_that_is_written():
    kinds = compat.upstream(BASE, "StateType")
    unknown = [kind for kind in kinds if kind.value not in transfer.KNOWN_STATES]
    cases = [("HiSparse", {"enable_hisparse": True}), ("decode context parallelism", {"dcp_size": 2})]
    cases += [(f"state of the kind {kind.value}", {"state_types": [kinds.MAMBA, kind]}) for kind in unknown]
    assert len(cases) > 2
    for reason, fields in cases:
        with pytest.raises(StartupRefused, match=f"--guard-scrub cannot be used with {reason}"):
            pages._prepare_scrub(decode_scheduler(**fields))
    assert transfer.why_not_in_place(decode_scheduler([kinds(kind) for kind in transfer.KNOWN_STATES])) == ""
