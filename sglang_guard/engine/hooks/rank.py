"""One scheduler rank as its protections see it, and how they refuse a request there."""

from __future__ import annotations

from http import HTTPStatus

from sglang_guard import events, metrics
from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.protocols import Req, Scheduler
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import RequestRecord, record
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause


class Rank:
    revised: Settings | None = None  # a copy of the settings, if they have changed since start-up

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self.scheduler, self.settings = scheduler, settings
        self.limits = compat.limits(scheduler)
        self.role = self.limits.role
        self.transfers = self.role is not Role.ORDINARY and scheduler.transfer_backend.value != "fake"
        # Several ranks handle each request, and only one of them counts and logs it.
        self.speaks = compat.speaks_for_ranks(scheduler)

    def count(self, metric: metrics.Metric, label: str) -> None:
        if self.speaks:
            events.count(metric, label)

    def report(self, req: Req, cause: Cause, enforced: bool, peer: str | None, **counts: int) -> None:
        if self.speaks:
            trace = record(req, RequestRecord).trace
            events.report(events.Refusal(cause.label, enforced, req.rid, req.bootstrap_room, peer, counts, trace))

    @hook(f"{compat.PREFILL}:prepare_abort", called_in=compat.PREFILL)
    @hook(f"{compat.DECODE}:prepare_abort", called_in=compat.DECODE)
    def prepare_abort(self, original: Function, req: Req, error_message: str, status_code: int | None = None) -> None:
        """Give a transfer that the guard has failed the status and message of its cause, in place of SGLang's 500."""
        if cause := record(req, RequestRecord).cause or self._fault_of_request(req):
            error_message, status_code = cause.message, HTTPStatus(cause.status)
        original(req, error_message, status_code)

    @on_error("tell whose fault a failed transfer is", None)
    def _fault_of_request(self, req: Req) -> Cause | None:
        if self.role is not Role.DECODE or not messages.names_no_prefill_rank(self.scheduler, req):
            return None
        self.report(req, Cause.NO_SUCH_RANK, enforced := self.settings.enforces("admission"), req.bootstrap_host)
        return Cause.NO_SUCH_RANK if enforced else None
