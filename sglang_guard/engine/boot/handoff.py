"""Which protections of the hand-off a prefill or decode rank gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang_guard.engine.boot import patching, run
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.compat import transfer
from sglang_guard.engine.late_writes.decode import DecodeHolds
from sglang_guard.engine.late_writes.prefill import PrefillFences
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.receipt.decode import DecodeReceipts
from sglang_guard.engine.receipt.prefill import PrefillReceipts
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.protections import KnownPrefill, active, by_mode, off, unavailable

if TYPE_CHECKING:
    from sglang_guard.engine.kv_bytes.digest import Digest
    from sglang_guard.engine.kv_bytes.scrub import Scrub

NAMES = ("receipt", "skip", "hold_pages", "scrub", "kv_digest")


class HandoffProtections:
    def __init__(self, rank: Rank, fences: PrefillFences, report: run.Report) -> None:
        """Builds them, puts them into effect, and enters their states in the report."""
        self._settings, self._report = rank.settings, report
        settings, scheduler, states = rank.settings, rank.scheduler, report.protections
        patching.require(transfer.broken_assumptions(scheduler))
        classes = transfer.classes(scheduler)
        decode = rank.role is Role.DECODE
        optional = "--guard-receipts optional serves a hand-off that has no receipt."
        leniency = optional if decode and settings.receipts == "optional" else ""
        states["receipt"] = by_mode(settings, "receipt", "Decode compares what was sent and reserved.", leniency)
        leniency = "--guard-allow-fake-transfer lets any request skip it." if settings.allow_fake_transfer else ""
        states["skip"] = by_mode(settings, "skip", "Only the server's own requests skip the transfer.", leniency)

        holds = DecodeHolds(rank) if settings.hold_pages and decode else None
        if not settings.hold_pages:
            states["hold_pages"] = off("--guard-hold-pages is off.")
        elif not transfer.can_fence(transfer.manager(scheduler)):
            states["hold_pages"] = unavailable("This back end cannot confirm that it has stopped writing.")
        else:
            states["hold_pages"] = active("Decode keeps an ended request's pages while prefill may write them.")
            if not decode:
                fences.serve(transfer.manager(scheduler))

        scrub, digest = self._scrub(rank), self._digest(rank)
        self.receipts: PrefillReceipts | DecodeReceipts
        if decode:
            self.receipts = DecodeReceipts(rank, holds, scrub, digest, self._report_prefills)
        else:
            self.receipts = PrefillReceipts(rank, digest)
        self.holds = holds
        self.attached = patching.attach(self.receipts, *([] if holds is None else [holds]), **classes)

    def _scrub(self, rank: Rank) -> Scrub | None:
        if not (self._settings.scrub and rank.role is Role.DECODE):
            why = "Only decode's pages are written by a peer." if self._settings.scrub else "--guard-scrub is off."
            self._report.protections["scrub"] = off(why)
            return None
        from sglang_guard.engine.kv_bytes.scrub import Scrub

        self._report.protections["scrub"] = active("Pages are zeroed before prefill learns their addresses.")
        return Scrub(rank.scheduler)

    def _digest(self, rank: Rank) -> Digest | None:
        if not self._settings.kv_digest:
            self._report.protections["kv_digest"] = off("--guard-kv-digest is off.")
            return None
        from sglang_guard.engine.kv_bytes.digest import Digest

        digest = Digest(rank)
        self._report.protections["kv_digest"], self._report.kv_layout = digest.state, digest.layout_name
        return digest

    @on_error("report what is known of the prefills", None)
    def _report_prefills(self, prefills: list[KnownPrefill]) -> None:
        run.publish(self._report.model_copy(update={"prefills": prefills}))
