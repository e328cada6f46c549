"""Which protections of the hand-off a prefill or decode rank gets."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang_guard.engine.boot import patching, run
from sglang_guard.engine.boot.patching import on_error
from sglang_guard.engine.commands import Command
from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.late_writes.decode import DecodeHolds
from sglang_guard.engine.late_writes.prefill import PrefillFences
from sglang_guard.engine.rank import Rank
from sglang_guard.engine.receipt.decode import DecodeReceipts
from sglang_guard.engine.receipt.prefill import PrefillReceipts
from sglang_guard.engine.receipt.stages import Stages
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.holds import protection
from sglang_guard.policy.protections import KnownPrefill, active, by_mode, off, unavailable

if TYPE_CHECKING:
    from sglang_guard.engine.kv_bytes.digest import Digest
    from sglang_guard.engine.kv_bytes.scrub import Scrub
    from sglang_guard.engine.kv_bytes.write_check import WriteCheck

NAMES = ("receipt", "skip", "hold_pages", "write_check", "scrub", "kv_digest")


class HandoffProtections:
    def __init__(self, rank: Rank, fences: PrefillFences, report: run.Report) -> None:
        """Builds them, puts them into effect, and enters their states in the report."""
        self._settings, self._report = rank.settings, report
        self._publishing = threading.Lock()
        settings, scheduler, states = rank.settings, rank.scheduler, report.protections
        patching.require(transfer.broken_assumptions(scheduler))
        classes = transfer.classes(scheduler)
        decode = rank.role is Role.DECODE
        states["receipt"] = by_mode(settings, "receipt", "Decode compares what was sent and reserved.")
        leniency = "--guard-allow-fake-transfer lets any request skip it." if settings.allow_fake_transfer else ""
        states["skip"] = by_mode(settings, "skip", "Only the server's own requests skip the transfer.", leniency)

        holds = DecodeHolds(rank, self._report_holds) if settings.hold_pages and decode else None
        self._can_fence = transfer.can_fence(transfer.manager(scheduler))
        if not settings.hold_pages:
            states["hold_pages"] = off("--guard-hold-pages is off.")
        elif not self._can_fence:
            states["hold_pages"] = unavailable("This back end cannot confirm that it has stopped writing.")
        else:
            states["hold_pages"] = protection({})
            if not decode:
                fences.serve(transfer.manager(scheduler))

        scrub, digest, write_check = self._scrub(rank), self._digest(rank), self._write_check(rank)
        self.receipts: PrefillReceipts | DecodeReceipts
        preparation, staging = None, None
        if scrub is not None or write_check is not None:
            from sglang_guard.engine.kv_bytes.preparation import Preparation
            from sglang_guard.engine.kv_bytes.staging import Staging

            preparation = Preparation(scrub, write_check)
            if (allocator := handoff.staging_allocator(scheduler)) is not None:
                staging = Staging(scheduler, allocator, (write_check and write_check.fixed_mark) or 0)
        if decode:
            stages = Stages(handoff.stage_ranks(scheduler)) if transfer.manager(scheduler).pp_size > 1 else None
            self.receipts = DecodeReceipts(rank, holds, preparation, digest, self._report_prefills, write_check, stages)
        else:
            self.receipts = PrefillReceipts(rank, digest)
        self.holds = holds
        self.commands: dict[Command, Callable[[str], None]] = {} if holds is None else {Command.RELEASE: holds.release}
        withholder = self._withholder(rank) if settings.drills and not decode else None
        optional_parts = filter(None, (holds, preparation, staging, withholder))
        self.attached = patching.attach(self.receipts, *optional_parts, **classes)

    def _withholder(self, rank: Rank) -> object:
        from sglang_guard.engine.drills.prefill import Withholder

        withholder = Withholder(rank)
        self.commands[Command.WITHHOLD] = lambda room: withholder.withhold(int(room))
        return withholder

    def _scrub(self, rank: Rank) -> Scrub | None:
        if not (self._settings.scrub and rank.role is Role.DECODE):
            why = "Only decode's pages are written by a peer." if self._settings.scrub else "--guard-scrub is off."
            self._report.protections["scrub"] = off(why)
            return None
        from sglang_guard.engine.kv_bytes.scrub import Scrub

        self._report.protections["scrub"] = active("Pages are zeroed before prefill learns their addresses.")
        return Scrub(rank.scheduler)

    def _write_check(self, rank: Rank) -> WriteCheck | None:
        if not (self._settings.write_check and rank.role is Role.DECODE):
            why = "Decode checks the hand-off." if self._settings.write_check else "--guard-write-check is off."
            self._report.protections["write_check"] = off(why)
            return None
        from sglang_guard.engine.kv_bytes.write_check import WriteCheck

        write_check = WriteCheck(rank)
        self._report.protections["write_check"] = write_check.state
        return write_check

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
        with self._publishing:
            self._report.prefills = prefills
            run.publish(self._report)

    @on_error("report the state of held pages", None)
    def _report_holds(self) -> None:
        if self.holds is not None and self._can_fence:
            with self._publishing:
                self._report.protections["hold_pages"] = self.holds.state()
                run.publish(self._report)
