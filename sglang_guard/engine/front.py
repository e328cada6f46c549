"""The front end's checks, made before a request reaches a scheduler and so before any page is reserved."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from sglang_guard import events
from sglang_guard.config import Check
from sglang_guard.engine import compat, door, exchange, run, tenancy, tenant_setup
from sglang_guard.engine.exchange import Refused
from sglang_guard.engine.patching import Function, Patch
from sglang_guard.engine.peers import Link, Peers
from sglang_guard.engine.ticket import Ticket
from sglang_guard.events import logger
from sglang_guard.policy.notice import is_length_error, is_room

_PARALLEL_MESSAGE = (
    "Parallel sampling (n > 1) is not supported under PD disaggregation; send n separate requests instead."
)
_tickets: dict[int, Ticket] = {}  # by id() of the request, which SGLang pickles and so cannot carry one


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Front:
    """The guard's state in one tokenizer process."""

    def __init__(self, manager: Any) -> None:
        self.settings = run.current().settings
        self.limits = run.limits()
        self.role = self.limits.role
        self.truncates = manager.allow_auto_truncate
        own = next(report for report in run.reports("tokenizer") if report.pid == os.getpid())
        self.peers = Peers(self.role, own.traits)
        args = manager.server_args
        self._own_host = compat.reachable(args.host)
        self._own_port = args.disaggregation_bootstrap_port
        self._fake_host = compat.upstream(compat.PD, "FAKE_BOOTSTRAP_HOST")
        self._transfers = self.role != "ordinary" and args.disaggregation_transfer_backend != "fake"
        self.tenants = tenancy.Tenants(manager, self.role, self.refuse) if tenant_setup.is_on() else None

    @classmethod
    def of(cls, manager: Any) -> Front:
        front: Front | None = getattr(manager, "_guard_front", None)
        if front is None:
            front = manager._guard_front = cls(manager)
        return front

    def refuse(
        self,
        obj: Any,
        reason: str,
        message: str,
        *,
        check: Check = "admission",
        status: int = 400,
        **counts: int,
    ) -> None:
        """Report a request, and refuse it unless the check only observes."""
        enforced = self.settings.enforces(check)
        self.report(obj, reason, enforced, **counts)
        if enforced:
            raise Refused(message, status)

    def report(self, obj: Any, reason: str, enforced: bool, **counts: int) -> None:
        rid, room, host = (
            next(iter(_each(getattr(obj, name, None))), None) for name in ("rid", "bootstrap_room", "bootstrap_host")
        )
        events.report(events.Refusal(reason, enforced, rid, room, host, counts))

    def _link(self, host: Any, port: Any) -> Link | None:
        """The board of this request's prefill, or None if the address cannot be one."""
        if self.role == "prefill":
            return self.peers.link(self._own_host, self._own_port)
        try:
            return self.peers.link(host, self._own_port if port is None else port)
        except (ValueError, TypeError):
            return None

    def check_pairing(self, obj: Any, ticket: Ticket) -> None:
        """See that each item of a normalised request will have a hand-off of its own."""
        if not self._transfers or not hasattr(obj, "bootstrap_host"):
            return
        hosts = _each(obj.bootstrap_host)
        if self._fake_host in hosts:
            if exchange.internal.get():
                obj.routing_key = door.INTERNAL
            elif not self.settings.allow_fake_transfer:
                self.refuse(obj, "skip_transfer", door.SKIP_MESSAGE, check="skip")
            return
        size, rooms = 1 if obj.is_single else obj.batch_size, _each(obj.bootstrap_room)
        if rooms[0] is None or (hosts[0] is None and self.role == "prefill" and compat.prefill_answers_alone()):
            return  # SGLang answers or refuses it without a peer
        ports = _each(obj.bootstrap_port)
        if min(len(rooms), len(hosts), len(ports)) < size:
            return self.refuse(obj, "unpaired", door.UNPAIRED_MESSAGE)
        paired: dict[int, Link] = {}
        for i in range(size):
            link = self._link(hosts[i], ports[i])
            if link is None or not is_room(rooms[i]):
                return self.refuse(obj, "unpaired", door.UNPAIRED_MESSAGE)
            paired[rooms[i]] = link
        if len(paired) < size or not self.peers.listeners.keys().isdisjoint(paired):
            # The peer is not told: it would end the request that had the room first.
            return self.refuse(obj, "duplicate_room", "This bootstrap_room is already in use.")
        ticket.pair(paired)
        if obj.parallel_sample_num > 1:  # SGLang gives all samples one room
            self.refuse(obj, "parallel_sampling", _PARALLEL_MESSAGE)

    def check_length(self, obj: Any, length: int) -> None:
        limit = self.limits.input_limit
        if self.truncates:
            length, limit = compat.truncated_length(length, self.limits.engine_limit), self.limits.queue_limit
        if self.role == "decode" and self._transfers and is_room(getattr(obj, "bootstrap_room", None)):
            link = None if obj.bootstrap_host == self._fake_host else self._link(obj.bootstrap_host, obj.bootstrap_port)
            if link is not None and link.input_limit is not None:
                limit = min(limit, link.input_limit)
        if length > limit:
            self.refuse(obj, "too_long", compat.length_error(length, limit), prompt=length, limit=limit)

    def tell_peer_of(self, body: Iterable[bytes], status: int) -> None:
        """Tell the other leg of a request that an HTTP handler refused before the engine saw it."""
        if not self._transfers:
            return
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            data = json.loads(b"".join(body))
            fields = [_each(data.get(f"bootstrap_{name}")) for name in ("room", "host", "port")]
            # One room is enough: the peer then ends the whole request.
            for room, host, port in list(zip(*fields, strict=False))[:1]:
                if is_room(room) and room not in self.peers.listeners and host != self._fake_host:
                    link = self._link(host, port)
                    if link is not None:
                        self.peers.tell(link, [room], status, "")

    def guarded(self, obj: Any, check: Function, argument: Any) -> Any:
        try:
            return check(obj, argument)
        except Refused:
            raise
        except Exception:
            logger.exception("sglang-guard: the admission check failed")
            self.refuse(obj, "guard_error", "The admission check failed.", status=500)
            return None


def _follow_request(original: Function) -> Function:
    async def generate_request(self: Any, obj: Any, *args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        front = Front.of(self)
        ticket = _tickets[id(obj)] = Ticket(self, obj, front.peers, front.settings, front.report)
        outputs = original(self, obj, *args, **kwargs)
        try:
            while ticket.open:
                try:
                    output = await ticket.next(outputs)
                except StopAsyncIteration:
                    return
                yield output
            async for output in outputs:
                yield output
        finally:
            _tickets.pop(id(obj), None)
            ticket.abandon()
            await outputs.aclose()

    return generate_request


def _check_pairing(original: Function) -> Function:
    def _init_req_state(self: Any, obj: Any, request: Any = None, *args: Any, **kwargs: Any) -> Any:
        ticket, caller = _tickets.pop(id(obj), None), None
        if ticket is not None:  # None for the copies that SGLang makes for parallel sampling
            front = self._guard_front
            front.guarded(obj, front.check_pairing, ticket)
            if front.tenants is not None:  # after the pairing, so that a refusal ends the other leg
                caller = front.guarded(obj, front.tenants.identify, request)
        result = original(self, obj, request, *args, **kwargs)
        if caller is not None:
            tenancy.remember(self, _each(obj.rid), caller)
        return result

    return _init_req_state


def _check_length(original: Function) -> Function:
    def _validate_one_request(self: Any, obj: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        front = Front.of(self)
        try:
            result = original(self, obj, input_ids, *args, **kwargs)
        except ValueError as error:
            if is_length_error(str(error)) and front.settings.enforces("admission"):
                front.report(obj, "too_long", True, prompt=len(input_ids or ()), limit=front.limits.input_limit)
            raise
        front.guarded(obj, front.check_length, len(input_ids if input_ids is not None else ()))
        return result

    return _validate_one_request


_MANAGER = f"{compat.TOKENIZER}:TokenizerManager"
PATCHES = [
    Patch(
        f"{_MANAGER}.generate_request",
        _follow_request,
        "Follow a request to its verdict; end it when its other leg refuses",
        ("self", "obj"),
    ),
    Patch(
        f"{_MANAGER}._init_req_state",
        _check_pairing,
        "Refuse the skip path and unusable rooms",
        ("self", "obj", "request"),
        called_in=compat.TOKENIZER,
    ),
    Patch(
        f"{_MANAGER}._validate_one_request",
        _check_length,
        "Refuse a prompt that this worker or its peer cannot hold",
        ("self", "obj", "input_ids"),
        called_in=compat.TOKENIZER,
    ),
]
