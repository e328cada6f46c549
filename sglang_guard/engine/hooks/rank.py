"""One scheduler rank as its protections see it, and how they report a refusal there."""

from __future__ import annotations

import weakref

from sglang_guard import events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Refusal


class Rank:
    revised: Settings | None = None  # a copy of the settings, if they have changed since start-up

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.scheduler, self.settings = scheduler, settings
        self.limits = compat.limits(scheduler)
        self.role = self.limits.role
        self.transfers = self.role is not Role.ORDINARY and scheduler.transfer_backend.value != "fake"
        # Several ranks handle each request. The one that *speaks* takes it in, answers it, and counts and logs it.
        self.speaks = compat.speaks_for_ranks(scheduler)
        # Finished requests stay here until they are collected, which differs by rank. Aborts ignore those anyway.
        self.requests: weakref.WeakSet[Req] = weakref.WeakSet()
        self.differences: dict[str, str] = {}  # by address: a sentence on how that prefill differs from this decode

    def count(self, metric: metrics.Metric, label: str) -> None:
        if self.speaks:
            events.count(metric, label)

    def report(self, req: Req, refusal: Refusal, enforced: bool, peer: str | None, recomputed: bool = False) -> None:
        if self.speaks:
            req_record = record(req, RequestRecord)
            events.report(
                refusal, enforced, req.rid, req.bootstrap_room, peer, req_record.trace, recomputed, req_record.is_drill
            )
