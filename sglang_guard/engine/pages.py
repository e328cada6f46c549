"""The protections of the KV bytes: which of them this scheduler gets."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from sglang_guard import events, metrics
from sglang_guard.engine import compat, fence, holding, patching, run
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.patching import Function, Patch, StartupRefused
from sglang_guard.engine.rows import Part
from sglang_guard.events import logger
from sglang_guard.policy import receipt
from sglang_guard.policy.receipt import Bytes

if TYPE_CHECKING:
    from sglang_guard.engine.buffers import Buffers

scrubbed: Buffers | None = None
digested: Buffers | None = None
layout = receipt.NO_DIGEST


def prepare(scheduler: Any) -> list[Patch]:
    """Hook what the settings ask for, and return the patches."""
    settings, role = run.current().settings, compat.role(scheduler)
    if role == "ordinary" or scheduler.transfer_backend.value == "fake":
        return []
    patching.require(transfer.broken_assumptions(scheduler))
    patches = []
    if settings.scrub and role == "decode":
        _prepare_scrub(scheduler)
        patches.append(FAKE_RECEIVER)
    if settings.kv_digest:
        _prepare_digest(scheduler)
    if settings.hold_pages and role == "decode":
        holding.keeper = holding.Keeper(scheduler)
        patches += holding.patches(compat.transfer_class(scheduler, "RECEIVER"))
        patches += [holding.DEFERRED_RELEASE] if transfer.has_deferred_release() else []
    elif settings.hold_pages and transfer.can_fence(transfer.manager(scheduler)):
        fence.serve(transfer.manager(scheduler))
    patching.apply(patches)
    return patches


def _prepare_scrub(scheduler: Any) -> None:
    global scrubbed
    from sglang_guard.engine.buffers import Buffers

    try:
        scrubbed = Buffers(scheduler)
    except ValueError as reason:
        raise StartupRefused(f"--guard-scrub cannot be used with {reason}.") from None


def _prepare_digest(scheduler: Any) -> None:
    global digested, layout
    from sglang_guard.engine.buffers import Buffers

    try:
        if reason := transfer.why_not_whole(scheduler):
            raise ValueError(reason)
        digested = scrubbed or Buffers(scheduler)
        layout = digested.layout
    except ValueError as reason:
        layout = receipt.UNSUPPORTED_LAYOUT
        logger.warning("sglang-guard: --guard-kv-digest cannot apply with %s; hand-offs count as unsupported.", reason)
    if compat.role(scheduler) == "decode":
        for result in Bytes:
            if result is not Bytes.NOT_ASKED:
                metrics.DIGESTS.add(result.label, amount=0)


def scrub(part: Part) -> bool:
    """Zero what prefill is about to be given, and say whether that worked."""
    try:
        began = time.perf_counter()
        assert scrubbed is not None
        scrubbed.scrub(part)
        events.time_step("scrub", began)
    except Exception:
        logger.exception("sglang-guard: cannot scrub a request's pages")
        return False
    return True


def _scrub_skipped(original: Function) -> Function:
    def send_metadata(self: Any, kv_indices: Any, aux_index: Any = None, state_indices: Any = None, **rest: Any) -> Any:
        scrub(Part(kv_indices, 0, state_indices))
        return original(self, kv_indices, aux_index, state_indices, **rest)

    return send_metadata


FAKE_RECEIVER = Patch(
    "sglang.srt.disaggregation.fake.conn:FakeKVReceiver.send_metadata",
    _scrub_skipped,
    "Scrub the pages of a request that skips the transfer",
    ("self", "kv_indices", "aux_index", "state_indices"),
)
