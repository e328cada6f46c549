"""What a front end checks of a request's hand-off: that it has a room of its own, and fits both legs."""

from __future__ import annotations

import functools

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ApiRequest
from sglang_guard.engine.frontends import warmups as internal_requests
from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.objection import Objection, each
from sglang_guard.engine.peer_abort.requests import Aborts, WaitingRequest
from sglang_guard.policy.capacity import Limits, Role
from sglang_guard.policy.notice import is_room
from sglang_guard.policy.refusal import Cause

FAILED = Objection(Cause.ADMISSION_ERROR)


class Pairing:
    def __init__(self, settings: Settings, aborts: Aborts, truncates: bool) -> None:
        self._settings, self._aborts, self._truncates = settings, aborts, truncates
        self._role = aborts.client.role
        self._may_be_alone = self._role is Role.PREFILL and compat.prefill_answers_alone()

    @functools.cached_property
    def limits(self) -> Limits:
        """Known only when the schedulers are ready, which is after this object is built."""
        return run.limits()

    @on_error("check a request's pairing", FAILED)
    def pair(self, obj: ApiRequest, waiting: WaitingRequest, samples: int) -> Objection | None:
        """See that each item of a normalised request will have a hand-off of its own."""
        if not self._aborts.has_peer or not hasattr(obj, "bootstrap_host"):
            return None
        hosts, ports, rooms = each(obj.bootstrap_host), each(obj.bootstrap_port), each(obj.bootstrap_room)
        if compat.fake_host() in hosts:
            if internal_requests.is_internal.get():
                obj.routing_key = commands.mark()  # the scheduler lets no other request skip the transfer
            elif not self._settings.allow_fake_transfer:
                return Objection(Cause.SKIP_TRANSFER)
            return None
        if rooms[0] is None or (hosts[0] is None and self._may_be_alone):
            return None  # SGLang answers or refuses it without a peer
        size = 1 if getattr(obj, "is_single", True) else obj.batch_size
        if min(len(rooms), len(hosts), len(ports)) < size:
            return Objection(Cause.UNPAIRED)
        paired = {}
        for i in range(size):
            prefill = self._aborts.prefill(hosts[i], ports[i])
            if prefill is None or not is_room(rooms[i]):
                return Objection(Cause.UNPAIRED)
            paired[rooms[i]] = prefill
        if len(paired) < size or any(map(self._aborts.client.inbox.in_use, paired)):
            return Objection(Cause.DUPLICATE_ROOM)  # the peer is not told: it would end the room's first request
        waiting.pair(paired)
        return Objection(Cause.PARALLEL_SAMPLING) if samples > 1 else None  # all samples get one room

    @on_error("check a request's length", FAILED)
    def measure(self, obj: ApiRequest, length: int) -> Objection | None:
        limit = self.limits.input_limit
        if self._truncates:
            length, limit = compat.truncated_length(length, self.limits.engine_limit), self.limits.queue_limit
        if self._role is Role.DECODE and self._aborts.has_peer and is_room(getattr(obj, "bootstrap_room", None)):
            prefill = self._aborts.prefill(obj.bootstrap_host, obj.bootstrap_port)
            if prefill is not None and prefill.input_limit is not None:
                limit = min(limit, prefill.input_limit)
        if length > limit:
            return Objection(Cause.TOO_LONG, compat.length_error(length, limit), {"prompt": length, "limit": limit})
        return None
