"""The guard of a scheduler process. It builds the protections that are on, and reports what is in effect."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.capacity.admission import SchedulerAdmission
from sglang_guard.engine.capacity.windows import StalledChunks
from sglang_guard.engine.compat import windows
from sglang_guard.engine.compat.protocols import Scheduler
from sglang_guard.engine.copies.receipt import weights
from sglang_guard.engine.copies.receipt.decode import DecodeReceipts
from sglang_guard.engine.copies.receipt.prefill import PrefillReceipts
from sglang_guard.engine.copies.reservations import Reservations
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.ownership import side_stores
from sglang_guard.engine.peers.endings import SchedulerAborts
from sglang_guard.engine.peers.fences import PrefillFences
from sglang_guard.engine.peers.holds import DecodeHolds
from sglang_guard.engine.peers.last_in_line import LastInLine
from sglang_guard.engine.processes import legs as handoff
from sglang_guard.engine.processes import nodes, preflight
from sglang_guard.engine.tenants import scheduler as tenants
from sglang_guard.engine.tenants.media import MediaShapes
from sglang_guard.engine.upstream_fixes.sessions import Sessions
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.protections import by_mode, off, unavailable
from sglang_guard.policy.revision import Revision


class SchedulerGuard:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fences = PrefillFences()
        self._attached: list[patching.Wrapper] = []
        self._report = run.Report(kind="scheduler")
        self.handoff: handoff.HandoffProtections | None = None

    def install(self) -> None:
        """Check and wrap every target now, before the model loads. The role and the back end are not known yet."""
        kinds: list[type] = [Rank, SchedulerAdmission, Sessions, SchedulerAborts]
        kinds += [PrefillReceipts, DecodeReceipts, weights.Weights, Reservations, DecodeHolds, LastInLine]
        kinds += tenants.protections_for(self._settings)
        if run.current().front_end == "rust":
            from sglang_guard.engine.frontends.rust import RustIntake, RustLimits, RustWarmups

            kinds.append(RustIntake)
            patching.attach(RustLimits(), RustWarmups())
        problems = [patch.problem() for kind in kinds for patch in patching.patches_of(kind)]
        patching.require([*problems, *compat.broken_assumptions()])
        patching.install(*kinds)
        # The transfer threads start before the scheduler is ready, and each then waits inside the fences' hook.
        self._attached = patching.attach(self, weights.files, *([self._fences] if self._settings.hold_pages else []))
        patching.attach(MediaShapes())  # a tokenizer imports the scheduler's module too, and may hash the media

    @hook(f"{compat.SCHEDULER}:Scheduler.get_init_info", called_in=compat.SCHEDULER)
    def get_init_info(self, original: Function, scheduler: Scheduler, *args: Any, **kwargs: Any) -> object:
        """Put this rank's protections into effect, and report them with its pool."""
        if not run.current().folder:
            raise RuntimeError("sglang-guard: this scheduler was not launched by a guarded SGLang engine")
        self._report = run.Report(kind="scheduler")
        try:
            preflight.check(scheduler.server_args)
            self._protect(scheduler)
            self._report.hooks = patching.confirm(self._attached)
            for remote in nodes.meet(scheduler.server_args, self._report):
                run.publish(remote)
        except StartupRefused as refusal:
            # The launcher prints it last. Exiting here would hang on the transfer engine's threads.
            self._report.problem = str(refusal)
        run.publish(self._report)
        return original(scheduler, *args, **kwargs)

    def _protect(self, scheduler: Scheduler) -> None:
        attach_guard(scheduler, self)
        rank = Rank(scheduler, self._settings)
        self._report.limits = rank.limits
        self._report.protections = {
            "admission": by_mode(self._settings, "admission", "A request that cannot be served is refused early."),
            **dict.fromkeys(handoff.NAMES, off("An ordinary server has no hand-off.")),
            **dict.fromkeys(("write_check_restores", "write_check_loads"), off("--guard-write-check is off.")),
        }
        commands: dict[Command, Callable[[str], None]] = {Command.REVISE: functools.partial(self._revise, rank)}
        if rank.transfers:
            self.handoff = handoff.HandoffProtections(rank, self._fences, self._report)
            self._attached += self.handoff.attached
            commands |= self.handoff.commands
        elif rank.role is not Role.ORDINARY:
            self._report.protections |= dict.fromkeys(
                handoff.NAMES, unavailable("The fake back end transfers nothing.")
            )
        if self._settings.write_check or self._settings.scrub:
            from sglang_guard.engine.copies.kv_bytes import local_setup

            self._attached += local_setup.protect(rank, self._report.protections)
        self._attached += side_stores.protect(rank, self._report.protections)
        self._attached += patching.attach(rank, SchedulerAdmission(rank), Sessions(), SchedulerAborts(rank, commands))
        if windows.can_stall_between_chunks(scheduler):
            self._attached += patching.attach(StalledChunks(scheduler))
        self._attached += tenants.protect(rank, self._report)
        if getattr(scheduler, "rust_server", None) is not None:
            from sglang_guard.engine.frontends import rust

            self._attached += rust.protect(rank)

    @on_error("report a revision of the settings", None)
    def _revise(self, rank: Rank, text: str) -> None:
        revision = Revision.model_validate_json(text)
        run.adopt(revision)  # a Rust listener in this process may have done so already
        if revision.number > self._report.revision.number:
            rank.revised, self._report.revision = revision.applied_to(self._settings), revision
            run.publish(self._report)
