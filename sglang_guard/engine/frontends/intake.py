"""What every front end does for a request's hand-off: see that it has a room of its own, and end both legs together."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ApiRequest, ServerArgs
from sglang_guard.engine.frontends import held_response
from sglang_guard.engine.frontends.held_response import HeldResponse
from sglang_guard.engine.hooks import calls, commands, run
from sglang_guard.engine.hooks.calls import each
from sglang_guard.engine.hooks.commands import Command
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.policy.capacity import Limits, Role
from sglang_guard.policy.exchange import Notice, is_room
from sglang_guard.policy.refusal import Cause, Refusal

Output = dict[str, Any]
Address = tuple[str, int]  # of a prefill's bootstrap server

FAILED = Refusal(Cause.ADMISSION_ERROR)
_HUNG_UP = Refusal(Cause.PEER_REFUSED)


@dataclass(slots=True)
class Leg:
    """One request in a front end, from its arrival until every item has an output or it has ended."""

    response: HeldResponse | None = None
    rooms: dict[int, Address] = field(default_factory=dict)
    answered: set[int] = field(default_factory=set)  # the indices of the items that have had an output
    is_waiting: bool = True


class Intake:
    def __init__(self, settings: Settings, args: ServerArgs, send: commands.Send) -> None:
        self._settings, self.send, self._truncates = settings, send, args.allow_auto_truncate
        self._role = Role.ORDINARY if args.disaggregation_mode == "null" else Role(args.disaggregation_mode)
        self._has_peer = self._role is not Role.ORDINARY and args.disaggregation_transfer_backend != "fake"
        self._may_be_alone = self._role is Role.PREFILL and compat.prefill_answers_alone()
        self._default_port = args.disaggregation_bootstrap_port
        self._in_use: set[int] = set()
        self.arriving: dict[int, Leg] = {}  # by id() of the request: SGLang pickles it, so it has no record

    @functools.cached_property
    def limits(self) -> Limits:
        """These are known only when the schedulers are ready, which is after this object is built."""
        return run.limits()

    async def follow(self, obj: ApiRequest, outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
        """The request's outputs. If it ends before each item has one, the other leg ends too."""
        leg = self.arriving[id(obj)] = Leg(held_response.current.get())
        if leg.response is not None:
            leg.response.request_body = None
        try:
            async for output in outputs:
                if leg.is_waiting:
                    self._note_output(leg, obj, output)
                yield output
        except Exception as error:
            if leg.is_waiting:
                self._fail(leg, obj, error)
            raise
        finally:
            self.arriving.pop(id(obj), None)
            if leg.is_waiting:
                self.hang_up(leg)
            await outputs.aclose()

    @on_error("check a request's pairing", FAILED)
    def pair(self, obj: ApiRequest, leg: Leg, samples: int = 1) -> Refusal | None:
        """See that each item of a normalised request will have a hand-off of its own."""
        if not self._has_peer or not hasattr(obj, "bootstrap_host"):
            return None
        hosts, ports, rooms = each(obj.bootstrap_host), each(obj.bootstrap_port), each(obj.bootstrap_room)
        if compat.fake_host() in hosts:
            if calls.is_internal.get():
                obj.routing_key = commands.mark()  # the scheduler lets no other request skip the transfer
            elif not self._settings.allow_fake_transfer:
                return Refusal(Cause.SKIP_TRANSFER)
            return None
        if rooms[0] is None or (hosts[0] is None and self._may_be_alone):
            return None  # SGLang answers or refuses it without a peer
        size, paired = 1 if getattr(obj, "is_single", True) else obj.batch_size, {}
        if min(len(rooms), len(hosts), len(ports)) < size:
            return Refusal(Cause.UNPAIRED)
        for i in range(size):
            if not is_room(rooms[i]) or (address := self._address(hosts[i], ports[i])) is None:
                return Refusal(Cause.UNPAIRED)
            paired[rooms[i]] = address
        if len(paired) < size or not self._in_use.isdisjoint(paired):
            return Refusal(Cause.DUPLICATE_ROOM)  # the peer is not told: it would end the room's first request
        leg.rooms = paired
        self._in_use.update(paired)
        return Refusal(Cause.PARALLEL_SAMPLING) if samples > 1 else None  # all samples get one room

    @on_error("check a request's length", FAILED)
    def measure(self, length: int) -> Refusal | None:
        limit = self.limits.input_limit
        if self._truncates:
            length, limit = compat.truncated_length(length, self.limits.engine_limit), self.limits.queue_limit
        if length > limit:
            return Refusal(Cause.TOO_LONG, compat.length_error(length, limit), prompt=length, limit=limit)
        return None

    def end(self, leg: Leg, refusal: Refusal | None = None, withdraw: bool = False) -> None:
        """Stop following the request. With a refusal, the other leg ends too, and so do this one's other items."""
        leg.is_waiting = False
        self._in_use.difference_update(leg.rooms)
        if refusal is not None and leg.rooms:
            self._tell(leg.rooms, refusal)
            if (withdraw or len(leg.rooms) > 1) and self._settings.enforces("admission"):
                commands.send(self.send, Command.WITHDRAW, list(leg.rooms))

    def hang_up(self, leg: Leg) -> None:
        """End both legs of a request whose client has gone.

        Without held pages, decode leaves this to SGLang, because it would free pages that prefill may still write.
        """
        is_safe = self._role is Role.PREFILL or self._settings.hold_pages
        self.end(leg, _HUNG_UP if is_safe and self._settings.enforces("admission") else None, withdraw=True)

    @on_error("tell the other leg of a refusal", None)
    def tell_of_early_refusal(self, body: bytes, status: int) -> None:
        """End the other leg of a request that an HTTP handler has refused before the tokenizer saw it."""
        with contextlib.suppress(ValueError, AttributeError, IndexError, RecursionError):
            data = json.loads(body) if self._has_peer else {}
            # One room is enough: the peer then ends the whole request.
            room, host, port = (each(data.get(f"bootstrap_{name}"))[0] for name in ("room", "host", "port"))
            if is_room(room) and room not in self._in_use and (address := self._address(host, port)):
                self._tell({room: address}, Refusal(Cause.ENGINE_REJECTED, status=status))

    def _address(self, host: object, port: object) -> Address | None:
        """Prefill's bootstrap address, or None if these values cannot be one. Prefill itself needs none."""
        if self._role is Role.PREFILL:
            return "", 0
        port = self._default_port if port is None else port
        is_host = isinstance(host, str) and host.strip("[]") and host != compat.fake_host()
        return (str(host), port) if is_host and type(port) is int and 0 < port < 65536 else None

    def _tell(self, rooms: dict[int, Address], refusal: Refusal) -> None:
        by_address: dict[Address, list[int]] = {}
        for room, address in rooms.items():
            by_address.setdefault(address, []).append(room)
        for address, named in by_address.items():
            commands.send(
                self.send, Command.TELL, json.dumps([*address, msgspec.to_builtins(Notice.of(refusal, named))])
            )

    def _note_output(self, leg: Leg, obj: ApiRequest, output: Output) -> None:
        """End the other leg if this output is an abort. SGLang sends one so for a stream, or if it has no status."""
        streams = getattr(obj, "stream", False)
        for item in each(output):
            info = item.get("meta_info", {})
            if not (finish := info.get("finish_reason")) or finish.get("type") != "abort":
                continue
            if (refusal := Refusal.of_finish(finish)).cause is not Cause.ABORTED:
                if not streams or (leg.response is not None and leg.response.is_open and self._sets_status(refusal)):
                    raise refusal
                return self.end(leg, refusal)
            if not (
                self._role is Role.DECODE and info.get("completion_tokens")
            ):  # tokens mean that the hand-off is over
                return self.end(leg, refusal)
        if streams and len(leg.rooms) > 1:
            leg.answered.add(output.get("index", 0))
        if not leg.answered or len(leg.answered) >= len(leg.rooms):
            self.end(leg)

    def _fail(self, leg: Leg, obj: ApiRequest, error: Exception) -> None:
        refusal = error if isinstance(error, Refusal) else getattr(error, "_guard", None)
        is_answer = isinstance(error, ValueError) or hasattr(error, "status_code")
        if refusal is None:
            status = getattr(error, "status_code", 400 if is_answer else 500)
            refusal = Refusal(Cause.ENGINE_REJECTED, str(getattr(error, "detail", error)), status)
        self.end(leg, refusal)
        if leg.response is not None and is_answer and self._sets_status(refusal):
            is_on_both_legs = self._role is Role.DECODE and leg.rooms and refusal.cause is Cause.TOO_LONG
            leg.response.refuse(refusal, is_prefills_too=bool(is_on_both_legs and getattr(obj, "stream", False)))

    def _sets_status(self, refusal: Refusal) -> bool:
        """Whether the response gets this refusal's status. In observe mode, SGLang's own statuses stay as they are."""
        return self._settings.enforces(refusal.cause.check)
