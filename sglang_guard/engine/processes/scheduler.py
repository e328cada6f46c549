"""The guard of a scheduler process. It builds the protections that are on, and reports what is in effect."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.capacity.admission import Admission
from sglang_guard.engine.compat import transfer, windows
from sglang_guard.engine.compat.protocols import Scheduler
from sglang_guard.engine.frontends import adapters
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.ownership import side_stores, weights
from sglang_guard.engine.ownership.cache_keys import CacheKeys
from sglang_guard.engine.peers.aborts import Aborts
from sglang_guard.engine.peers.endings import Endings
from sglang_guard.engine.peers.fences import PrefillFences
from sglang_guard.engine.processes import hook_lists, legs, nodes, preflight
from sglang_guard.engine.tenants import scheduler as tenants
from sglang_guard.engine.tenants.media import MediaShapes
from sglang_guard.engine.upstream_fixes.cleared_rooms import ClearedRooms
from sglang_guard.engine.upstream_fixes.dead_ends import DeadEnds
from sglang_guard.engine.upstream_fixes.logprobs import SharedBatches
from sglang_guard.engine.upstream_fixes.sessions import Sessions
from sglang_guard.engine.upstream_fixes.stalled_chunks import StalledChunks
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.protections import by_mode, off, unavailable
from sglang_guard.policy.revision import Revision


class SchedulerStart:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fences = PrefillFences()
        self._attached: list[patching.Wrapper] = []
        self._report = run.Report(kind="scheduler")

    def install(self) -> None:
        """Check and wrap every target now, before the model loads. The role and the back end are not known yet."""
        kinds = [*hook_lists.early(hook_lists.SCHEDULER), *tenants.protections_for(self._settings)]
        problems = [patch.problem() for kind in kinds for patch in patching.patches_of(kind)]
        patching.require([*problems, *compat.broken_assumptions()])
        patching.install(*kinds)
        # The transfer threads start before the scheduler is ready, and each then waits inside the fences' hook.
        self._attached = patching.attach(self, weights.files, *([self._fences] if self._settings.hold_pages else []))
        # A tokenizer imports the scheduler's module too, and may hash the media.
        patching.attach(MediaShapes(), nodes.Announcement(), *adapters.current().before_scheduler())

    @hook(f"{compat.SCHEDULER}:Scheduler.get_init_info", called_in=compat.SCHEDULER)
    def get_init_info(self, original: Function, scheduler: Scheduler, *args: object, **kwargs: object) -> object:
        """Put this rank's protections into effect, and report them with its pool."""
        if not run.current().folder:
            raise RuntimeError("sglang-guard: this scheduler was not launched by a guarded SGLang engine")
        self._report = run.Report(kind="scheduler")
        try:
            preflight.check(scheduler.server_args)
            rank = Rank(scheduler, self._settings)
            classes = transfer.classes(scheduler) if rank.transfers else {}
            self._attached += patching.attach(*self._protections(rank), **classes)
            self._report.hooks = patching.confirm(self._attached)
            for remote in nodes.meet(scheduler.server_args, self._report):
                run.publish(remote)
        except StartupRefused as refusal:
            # The launcher prints it last. Exiting here would hang on the transfer engine's threads.
            self._report.problem = str(refusal)
        run.publish(self._report)
        return original(scheduler, *args, **kwargs)

    @hook(f"{compat.SCHEDULER}:Scheduler.run_event_loop", called_in=compat.SCHEDULER)
    def run_event_loop(self, original: Function, scheduler: Scheduler) -> None:
        """Keep a rank that refuses to start from running. If it crashed, the launcher could not say why."""
        if self._report.problem:
            threading.Event().wait()  # until the launcher ends it
        original(scheduler)

    def _protections(self, rank: Rank) -> list[object]:
        """Build the protections that this rank needs, and enter their states in the report."""
        settings, report, endings = self._settings, self._report, Endings(rank)
        report.limits = rank.limits
        states = report.protections = {
            "admission": by_mode(settings, "admission", "A request that cannot be served is refused early."),
            **dict.fromkeys(legs.NAMES, off("An ordinary server has no hand-off.")),
            **dict.fromkeys(("write_check_restores", "write_check_loads"), off("--guard-write-check is off.")),
        }
        commands: dict[Command, Callable[[str], None]] = {Command.REVISE: functools.partial(self._revise, rank)}
        built = [
            Admission(rank, endings),
            Aborts(rank, commands),
            DeadEnds(rank),
            ClearedRooms(),
            Sessions(),
            SharedBatches(),
        ]
        identity = weights.Weights(rank)
        keys = CacheKeys(rank, identity)
        self._note_weights(identity, keys)
        identity.after_update.append(functools.partial(self._report_weights, identity, keys))
        built += [identity, keys]
        if rank.transfers:
            leg = legs.LegProtections(rank, self._fences, endings, identity, report)
            built += leg.built
            commands |= leg.commands
        elif rank.role is not Role.ORDINARY:
            states |= dict.fromkeys(legs.NAMES, unavailable("The fake back end transfers nothing."))
        if rank.role is not Role.ORDINARY:
            built.append(endings)
        ownership, states["ownership"] = None, off("--guard-ownership is off.")
        if settings.ownership:
            from sglang_guard.engine.ownership.ledger_setup import Ownership

            ownership = Ownership(rank, report)
            commands[Command.DISOWN] = ownership.disown
        if settings.write_check or settings.scrub:
            from sglang_guard.engine.copies.kv_bytes import local_setup

            built += local_setup.protections(rank, states, ownership.findings if ownership else None)
        built += ownership.built if ownership else []  # attached later, so they wrap the checks of copies
        if windows.can_stall_between_chunks(rank.scheduler):
            built.append(StalledChunks(rank.scheduler))
        built += [*side_stores.protections(rank, states), *tenants.protections(rank, report)]
        return [*built, *adapters.current().in_scheduler(rank, endings)]

    def _note_weights(self, found: weights.Weights, keys: CacheKeys) -> None:
        self._report.protections["weights"] = keys.state()
        self._report.weights = f"{found.identity:08x}" if found.identity else None

    @on_error("report the weights", None)
    def _report_weights(self, found: weights.Weights, keys: CacheKeys) -> None:
        self._note_weights(found, keys)
        run.publish(self._report)

    @on_error("report a revision of the settings", None)
    def _revise(self, rank: Rank, text: str) -> None:
        revision = Revision.model_validate_json(text)
        run.adopt(revision)
        if revision.number > self._report.revision.number:
            rank.revised, self._report.revision = revision.applied_to(self._settings), revision
            run.publish(self._report)
