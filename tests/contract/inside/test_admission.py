"""An error in the scheduler's admission, or a check that only observes, leaves no other check out."""

import inspect
import re
import timeit
from array import array
from types import SimpleNamespace

import pytest
import xgrammar

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.capacity.admission import Admission
from sglang_guard.engine.compat import windows
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.peers.endings import Endings
from sglang_guard.engine.processes import activation
from sglang_guard.engine.upstream_fixes import dead_ends
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause
from tests.lab.rig import rank_of, runtime

activation.begin(Settings())


@pytest.fixture(autouse=True)
def first_rank(monkeypatch):
    """A request that is aborted asks for its rank, and the rig has no tensor-parallel group."""
    module = inspect.getmodule(compat.upstream(compat.SCHEDULER, "Req"))
    monkeypatch.setattr(module, "get_parallel", lambda: SimpleNamespace(tp_rank=0))


def admission(**settings):
    runtime()
    rank = rank_of(SimpleNamespace(), Role.DECODE, Settings(**settings), tokens=64)
    return Admission(rank, Endings(rank))


def request(length, host):
    sampling = compat.upstream("sglang.srt.sampling.sampling_params", "SamplingParams")()
    ids = array("q", range(length))
    return compat.upstream(compat.SCHEDULER, "Req")("id", "", ids, sampling, bootstrap_host=host, bootstrap_room=7)


@pytest.mark.parametrize("finding", ["too long", "an error"])
def test_what_admission_only_observes_does_not_let_a_request_skip_the_transfer(finding, monkeypatch):
    observing = admission(checks={"admission": "observe"})
    if finding == "an error":
        monkeypatch.setattr(dead_ends, "is_constrained", None)
    length = 100 if finding == "too long" else 10
    honest, skipping = request(length, "127.0.0.1"), request(length, compat.fake_host())
    assert [observing._turns_away(req) for req in (honest, skipping)] == [False, True]
    assert skipping.to_finish.message == Cause.SKIP_TRANSFER.message


def test_an_error_in_the_check_for_skipping_refuses_the_request(monkeypatch):
    observing = admission(checks={"admission": "observe"})
    monkeypatch.setattr(compat, "skips_transfer", None)
    assert observing._turns_away(request(10, compat.fake_host()))


def test_an_error_in_the_look_for_a_dead_end_never_gives_the_sampler_an_empty_mask():
    matcher, mask = SimpleNamespace(), xgrammar.allocate_token_bitmask(2, 64)
    attach_guard(matcher, dead_ends.GrammarRecord(None, None, None))  # without a request, it fails
    dead_ends.DeadEnds(None).fill_vocab_mask(lambda _, mask, row: mask.zero_(), matcher, mask, 1)
    assert mask.tolist() == [[0, 0], [-1, -1]]


def test_a_step_costs_the_same_however_many_tokens_a_request_bans():
    mask = xgrammar.allocate_token_bitmask(1, 50_000)
    req = SimpleNamespace(output_ids=[], sampling_params=SimpleNamespace(min_new_tokens=5))

    def step(banned):
        watch = dead_ends.GrammarRecord(req, *[dead_ends._all_but(set(range(banned)), 50_000)] * 2)
        return min(timeit.repeat(lambda: watch.allows_nothing(mask, 0), number=20, repeat=20)), watch.stuck

    mask[0, -1] = (1 << 50_000 % 32) - 1  # as a grammar leaves the bits past the vocabulary
    (few, _), (many, is_stuck) = step(1), step(49_000)
    assert (many < 5 * few, is_stuck, step(50_000)[1]) == (True, False, True)


def test_sglang_still_has_what_the_check_of_a_window_pool_reads():
    queue, batch = (compat.upstream(compat.DECODE, name) for name in ("DecodePreallocQueue", "ScheduleBatch"))
    names = [("_prealloc_required", "_window_tails"), ("_prealloc_required_tokens", "_swa_tail_len")]
    assert any(all(hasattr(queue, name) for name in (*each, "_uses_swa_tail_prealloc")) for each in names)
    assert compat.has("sglang.srt.mem_cache.allocator.swa", "SWATokenToKVPoolAllocator.size_swa")
    assert compat.has(compat.DECODE, "CLIP_MAX_NEW_TOKEN")
    read = set(re.findall(r"self\.(\w+)", inspect.getsource(batch._evict_swa)))
    assert read <= {"tree_cache", "req_to_token_pool", "token_to_kv_pool_allocator"}
    assert not windows.is_being_computed(request(10, None))
