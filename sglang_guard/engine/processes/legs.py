"""Which protections of the hand-off a prefill or decode rank gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.copies.receipt.decode import DecodeReceipts
from sglang_guard.engine.copies.receipt.prefill import PrefillReceipts
from sglang_guard.engine.copies.receipt.stages import Stages
from sglang_guard.engine.copies.reservations import Reservations
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.stream import Stream
from sglang_guard.engine.ownership.weights import Weights
from sglang_guard.engine.peers.endings import Endings
from sglang_guard.engine.peers.fences import PrefillFences, ToOwnHub
from sglang_guard.engine.peers.holds import DecodeHolds
from sglang_guard.engine.peers.prefills import Prefills
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.holds import protection
from sglang_guard.policy.protections import KnownPrefill, active, by_mode, off, unavailable

if TYPE_CHECKING:
    from sglang_guard.engine.copies.kv_bytes.digest import Digest
    from sglang_guard.engine.copies.kv_bytes.write_check import WriteCheck

NAMES = ("receipt", "skip", "hold_pages", "write_check", "scrub", "kv_digest")


class LegProtections:
    def __init__(
        self, rank: Rank, fences: PrefillFences, endings: Endings, weights: Weights, report: run.Report
    ) -> None:
        """Build the protections, and enter their states in the report."""
        self._settings, self._report = rank.settings, report
        settings, scheduler, states = rank.settings, rank.scheduler, report.protections
        patching.require(transfer.broken_assumptions(scheduler))
        decode = rank.role is Role.DECODE
        states["receipt"] = by_mode(settings, "receipt", "Decode compares what was sent and reserved.")
        leniency = "--guard-allow-fake-transfer lets any request skip it." if settings.allow_fake_transfer else ""
        states["skip"] = by_mode(settings, "skip", "Only the server's own requests skip the transfer.", leniency)

        self._holds_pages = settings.hold_pages and transfer.can_fence(transfer.manager(scheduler))
        self._prefills = Prefills(rank, endings.inbox.append, self._report_holds)
        holds = DecodeHolds(rank, self._prefills) if settings.hold_pages and decode else None
        if not settings.hold_pages:
            states["hold_pages"] = off("--guard-hold-pages is off.")
        elif not self._holds_pages:
            states["hold_pages"] = unavailable("This back end cannot confirm that it has stopped writing.")
        else:
            states["hold_pages"] = protection()

        stream = Stream(scheduler)
        digest, write_check = self._digest(rank, stream), self._write_check(rank, stream)
        self.commands: dict[Command, Callable[[str], None]] = {Command.TELL: endings.pass_on}
        parts: list[object]
        if decode:
            endings.prefills = self._prefills
            self.commands |= {} if holds is None else {Command.RELEASE: holds.release}
            stages = Stages(handoff.stage_ranks(scheduler)) if transfer.manager(scheduler).pp_size > 1 else None
            receipts = DecodeReceipts(rank, weights, holds, digest, self._report_prefills, write_check, stages)
            parts = [receipts, Reservations(rank, stream, holds, write_check)]
            parts += [holds, holds and holds.last_in_line, write_check and write_check.staging]
        else:
            fences.manager = transfer.manager(scheduler) if self._holds_pages else None
            endings.own_hub = ToOwnHub(rank, fences, endings.inbox.append)
            endings.own_hub.start()
            parts = [PrefillReceipts(rank, weights, digest), self._withholder(rank) if settings.drills else None]
        self.built = list(filter(None, parts))

    def _withholder(self, rank: Rank) -> object:
        from sglang_guard.engine.copies.withholding import Withholder

        withholder = Withholder(rank)
        self.commands[Command.WITHHOLD] = lambda room: withholder.withhold(int(room))
        return withholder

    def _write_check(self, rank: Rank, stream: Stream) -> WriteCheck | None:
        settings, states, decode = self._settings, self._report.protections, rank.role is Role.DECODE
        states["scrub"] = off(
            "Only decode's pages are written by a peer." if settings.scrub else "--guard-scrub is off."
        )
        states["write_check"] = off(
            "Decode checks the hand-off." if settings.write_check else "--guard-write-check is off."
        )
        if not (decode and (settings.write_check or settings.scrub)):
            return None
        from sglang_guard.engine.copies.kv_bytes.write_check import WriteCheck

        write_check = WriteCheck(rank, stream)
        if settings.scrub:
            states["scrub"] = active("Pages are zeroed before prefill learns their addresses.")
        if settings.write_check:
            states["write_check"] = write_check.state
        return write_check

    def _digest(self, rank: Rank, stream: Stream) -> Digest | None:
        if not self._settings.kv_digest:
            self._report.protections["kv_digest"] = off("--guard-kv-digest is off.")
            return None
        from sglang_guard.engine.copies.kv_bytes.digest import Digest

        digest = Digest(rank, stream)
        self._report.protections["kv_digest"], self._report.kv_layout = digest.state, digest.layout_name
        return digest

    @on_error("report what is known of the prefills", None)
    def _report_prefills(self, prefills: list[KnownPrefill]) -> None:
        self._report.prefills = prefills
        run.publish(self._report)

    @on_error("report the state of held pages", None)
    def _report_holds(self) -> None:
        if self._holds_pages:
            with self._prefills.lock:  # each line's thread calls this, and the latest state must stand
                self._report.protections["hold_pages"] = self._prefills.state()
            run.publish(self._report)
