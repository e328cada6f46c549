"""Follows each request in a Python front end until it has an output, and ends both legs if either ends first.

policy/request.py makes the decisions. This file carries them out on SGLang's stream of outputs.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ApiRequest, ServerArgs
from sglang_guard.engine.frontends import held_response
from sglang_guard.engine.hooks import commands, tracing
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.objection import Refused, each, report
from sglang_guard.engine.peer_abort.client import NoticeClient, Prefill
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.notice import LIFETIME_S, Notice, is_room
from sglang_guard.policy.refusal import Cause
from sglang_guard.policy.request import ABORTED, HUNG_UP, NOTICE_LAG_S, WITHDRAW_EVERY_S, Failure, HangUp, Leg

Output = dict[str, Any]
_FIRST_CONTACT_S = 0.5


class Aborts:
    def __init__(self, settings: Settings, args: ServerArgs, traits: Mapping[str, object], send: commands.Send) -> None:
        role = Role.ORDINARY if args.disaggregation_mode == "null" else Role(args.disaggregation_mode)
        self.client, self.send = NoticeClient(role, traits), send
        self._settings = settings
        self.has_peer = role is not Role.ORDINARY and args.disaggregation_transfer_backend != "fake"
        self.safe_to_end = role is Role.PREFILL or settings.hold_pages
        self._own_host, self._own_port = compat.reachable(args.host), args.disaggregation_bootstrap_port
        self._arriving: dict[int, WaitingRequest] = {}  # by id() of the request: SGLang pickles it, so it has no record

    @property
    def enforced(self) -> bool:
        return self._settings.enforces("admission")

    async def follow(self, obj: ApiRequest, outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
        """The request's outputs. Raises if either leg refuses it before each item has one."""
        waiting = self._arriving[id(obj)] = WaitingRequest(self, obj)
        try:
            while waiting.leg.waiting:
                try:
                    output = await waiting.next(outputs)
                except StopAsyncIteration:
                    return
                yield output
            async for output in outputs:
                yield output
        finally:
            self.take(obj)
            waiting.hang_up()
            await outputs.aclose()

    def take(self, obj: ApiRequest) -> WaitingRequest | None:
        """For admission, which pairs it once SGLang has normalised the request."""
        return self._arriving.pop(id(obj), None)

    def prefill(self, host: Any, port: Any) -> Prefill | None:
        """The prefill that a request names, or None if that cannot be an address."""
        if host == compat.fake_host():
            return None
        if self.client.role is Role.PREFILL:
            return self.client.prefill(self._own_host, self._own_port)
        try:
            return self.client.prefill(host, self._own_port if port is None else port)
        except (ValueError, TypeError):
            return None

    @on_error("tell the other leg of a refusal", None)
    def tell_of_early_refusal(self, body: bytes, status: int) -> None:
        """Tell the other leg of a request that an HTTP handler refused before the tokenizer saw it."""
        if not self.has_peer:
            return
        with contextlib.suppress(ValueError, AttributeError, IndexError, RecursionError):
            data = json.loads(body)
            # One room is enough: the peer then ends the whole request.
            room, host, port = (each(data.get(f"bootstrap_{name}"))[0] for name in ("room", "host", "port"))
            if is_room(room) and not self.client.inbox.in_use(room) and (prefill := self.prefill(host, port)):
                self.client.tell(prefill, [room], status, "")

    def withdraw(self, rooms: Iterable[int]) -> None:
        for room in rooms:
            commands.send(self.send, commands.Command.WITHDRAW, room)

    def withdraw_on_notice(self, rooms: list[int]) -> None:
        """Listen a little longer for a request whose client has gone. Before 0.5.20 nothing else would end it."""

        def hear(notice: Notice | None) -> None:
            timer.cancel()
            for room in rooms:
                self.client.inbox.stop_listening(room)
            if notice is not None:
                self.withdraw(rooms)

        timer = asyncio.get_running_loop().call_later(LIFETIME_S, hear, None)
        for room in rooms:
            self.client.inbox.listen(room, hear)


class WaitingRequest:
    def __init__(self, aborts: Aborts, obj: ApiRequest) -> None:
        self.leg = Leg(aborts.enforced)
        self._aborts, self._obj, self.trace = aborts, obj, tracing.current.get()
        self._rooms: dict[int, Prefill] = {}
        self._task: asyncio.Task[object] | None = None  # set only while it waits for SGLang
        self._interrupted = False
        self._response = held_response.current.get()
        if self._response is not None:
            self._response.request_body = None

    def pair(self, rooms: dict[int, Prefill]) -> None:
        self._rooms, self.leg.rooms = rooms, len(rooms)
        for room in rooms:
            self._aborts.client.inbox.listen(room, self._hear)

    def hang_up(self) -> None:
        if self.leg.waiting:
            self._stop_listening()
            match self.leg.hang_up(self._aborts.safe_to_end):
                case HangUp.WITHDRAW:
                    self._aborts.withdraw(self._rooms)
                case HangUp.END_BOTH:
                    self._aborts.withdraw(self._rooms)
                    self._tell_peer(HUNG_UP)
                case HangUp.LISTEN:
                    self._aborts.withdraw_on_notice(list(self._rooms))

    async def next(self, outputs: AsyncIterator[Output]) -> Output:
        """SGLang's next output. Raises if either leg refuses first."""
        try:
            output = await self._unless_interrupted(outputs)
        except StopAsyncIteration:
            raise
        except Exception as error:
            if (replacement := await self._end(error)) is error:
                raise
            raise replacement from None
        if output is None:
            raise await self._end(None)
        streams = getattr(self._obj, "stream", False)
        if (failure := next(filter(None, map(self._failure_in, each(output))), None)) is not None:
            refusal = await self._end(own := Refused(*failure))
            if failure is ABORTED and refusal is own:
                return output  # the answer to an abort stays SGLang's
            if not streams or (self._response is not None and self._response.holding):
                raise refusal
            if isinstance(refusal, Refused):  # which may be the other leg's
                output["meta_info"]["finish_reason"] |= refusal.as_finish()
            return output
        self.leg.answer(output.get("index", 0) if streams else None)
        if not self.leg.waiting:
            self._stop_listening()
            if self._response is not None:
                self._response.holding = False
        return output

    def _failure_in(self, output: Output) -> Failure | None:
        """SGLang reports an abort as an output if the request is a stream, or if the abort has no status."""
        info = output.get("meta_info", {})
        finish = info.get("finish_reason")
        if not (finish and finish.get("type") == "abort"):
            return None
        if (finish.get("status_code") or 0) >= 400:
            return Failure(int(finish["status_code"]), finish["message"])
        handed_off = self._aborts.client.role is Role.DECODE and info.get("completion_tokens")
        withdrawn = self.leg.interrupt_in() is not None
        return ABORTED if withdrawn or (self._rooms and not handed_off) else None

    async def _unless_interrupted(self, outputs: AsyncIterator[Output]) -> Output | None:
        task = self._task = asyncio.current_task()
        self._plan_interrupt()
        output = None
        try:
            output = await outputs.__anext__()
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
        finally:
            self._task = None
        if self._interrupted and task is not None and hasattr(task, "uncancel"):  # Python 3.11 counts cancellations
            task.uncancel()
        return None if self._interrupted else output

    def _hear(self, notice: Notice) -> None:
        if self.leg.hear(notice):
            self._plan_interrupt()
            self._keep_withdrawing()
            if self.leg.interrupt_in() is None:
                report(self._obj, Cause.PEER_REFUSED, False, trace=self.trace)

    def _keep_withdrawing(self) -> None:
        if self.leg.interrupt_in():
            self._aborts.withdraw(self._rooms)
            asyncio.get_running_loop().call_later(WITHDRAW_EVERY_S, self._keep_withdrawing)

    def _plan_interrupt(self) -> None:
        if (seconds := self.leg.interrupt_in()) is not None:
            asyncio.get_running_loop().call_later(seconds, self._interrupt)

    def _interrupt(self) -> None:
        if self.leg.waiting and self._task is not None and not self._interrupted:
            self._interrupted = True
            self._task.cancel()

    def _stop_listening(self) -> None:
        for room in self._rooms:
            self._aborts.client.inbox.stop_listening(room)

    def _tell_peer(self, failure: Failure) -> None:
        for prefill in set(self._rooms.values()):
            rooms = [room for room, named in self._rooms.items() if named is prefill]
            self._aborts.client.tell(prefill, rooms, *failure)

    async def _end(self, error: Exception | None) -> Exception:
        """End both legs, after this leg's `error` or the other's notice, and return what to raise."""
        reported = None if error is None else _failure_of(error)
        own = reported and compat.with_proper_status(reported)
        if own is not None and self.leg.notice_is_due(own):
            await asyncio.sleep(NOTICE_LAG_S)
        failure, by_peer, tell_peer, withdraw = self.leg.end(own)
        self._stop_listening()
        if by_peer:
            report(self._obj, Cause.PEER_REFUSED, True, trace=self.trace)
        if tell_peer:
            self._tell_peer(failure)
        if withdraw:
            self._aborts.withdraw(self._rooms)
        if failure == ABORTED and error is not None:
            return error
        binding = self._aborts.enforced or failure.is_verdict
        if binding and (differences := await self._differences()):
            failure = Failure(failure.status, f"{failure.message} {differences}")
        if error is None or failure != reported:
            error = Refused(*failure)
        if binding and self._response is not None and (isinstance(error, ValueError) or hasattr(error, "status_code")):
            self._response.refusal = failure
        return error

    async def _differences(self) -> str:
        prefill = next(iter(self._rooms.values()), None)
        if prefill is None or self._aborts.client.role is not Role.DECODE:
            return ""
        if not prefill.tried.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(prefill.tried.wait(), _FIRST_CONTACT_S)
        return prefill.differences


def _failure_of(error: Exception) -> Failure:
    status = getattr(error, "status_code", 400 if isinstance(error, ValueError) else 500)
    return Failure(status, str(getattr(error, "detail", error)))
