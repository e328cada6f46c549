"""Whether a rank gets the ownership ledger, and its parts."""

from __future__ import annotations

from typing import Any

from sglang_guard import events, metrics
from sglang_guard.engine.compat import slots
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.ownership.arrivals import DecodeArrivals, HostTags, host_slots
from sglang_guard.engine.ownership.findings import Findings
from sglang_guard.engine.ownership.repair import Repair
from sglang_guard.engine.ownership.steps import Speculation, Steps
from sglang_guard.events import logger
from sglang_guard.kv.ledger import Ledger, Sizes
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.protections import by_mode, unavailable

_DOES = "Each forward pass reads only slots that hold what its request's own tokens imply."


class Ownership:
    def __init__(self, rank: Rank, report: run.Report) -> None:
        """Build the ledger's parts, and enter its state in the report. An obstacle does not stop the start."""
        self._rank, self._report = rank, report
        self.built: list[object] = []
        self.findings: Findings | None = None
        self._steps: Steps | None = None
        if reason := self._build():
            self._turn_off(reason)
        else:
            report.protections["ownership"] = by_mode(rank.settings, "ownership", _DOES)
            for counter in (metrics.OWNERSHIP_STEPS, metrics.OWNERSHIP_REPAIRS):
                counter.add(amount=0)
            events.show(metrics.OWNERSHIP_UNHEALTHY, 0)

    def disown(self, start: str) -> None:
        """For a drill, make the next request whose id begins with `start` fail the check."""
        if self._steps is not None:
            self._steps.drills = [*self._steps.drills[-63:], start]

    @on_error("set up the ownership ledger", "It could not be set up; the log says why.")
    def _build(self) -> str:
        rank, scheduler = self._rank, self._rank.scheduler
        if obstacles := list(slots.obstacles(scheduler)):
            return f"It has never run with {'; '.join(obstacles)}."
        ledger = _ledger(scheduler)
        steps, repair = Steps(rank, ledger), Repair(rank, ledger, self._report_repairs)
        findings = Findings(rank, steps, repair, self._give_up)
        built: list[object] = [steps, repair, findings]
        built += [Speculation(steps)] if scheduler.draft_worker is not None else []  # type: ignore[attr-defined]
        built += [DecodeArrivals(steps)] if rank.role is Role.DECODE else []
        built += [HostTags(steps, scheduler)] if host_slots(scheduler) else []
        if moved := [
            problem for part in built for patch in patching.patches_of(type(part)) if (problem := patch.problem())
        ]:
            return f"SGLang's code has moved: {'; '.join(moved)}."
        if not ledger.self_test():
            return "Its kernel failed its self-test on this device."
        self.built, self.findings, self._steps = built, findings, steps
        return ""

    def _turn_off(self, reason: str) -> None:
        self._report.protections["ownership"] = unavailable(reason)
        if self._rank.speaks:
            logger.warning("sglang-guard: ownership is unavailable. %s", reason)

    @on_error("report that ownership is unavailable", None)
    def _give_up(self) -> None:
        assert self._steps is not None
        self._steps.is_on = False
        self._turn_off("The worker's first request failed the check, so the guard has misjudged this layout.")
        run.publish(self._report)

    @on_error("report a repair", None)
    def _report_repairs(self, repairs: int, is_past_bound: bool) -> None:
        self._report.repairs, self._report.is_past_bound = repairs, is_past_bound
        run.publish(self._report)


def _ledger(scheduler: Any) -> Ledger:
    (full, window, states), rows = slots.allocators(scheduler), scheduler.req_to_token_pool
    sizes = Sizes._make(
        [
            *(0 if pool is None else pool.size + getattr(pool, "page_size", 1) for pool in (full, window, states)),
            0 if window is None else scheduler.sliding_window_size,
        ]
    )
    to_window = None if window is None else scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping
    to_state = None if states is None else rows.req_index_to_mamba_index_mapping
    return Ledger(rows.req_to_token, sizes, to_window, to_state, sum(host_slots(scheduler).values()))
