"""One request, from its arrival at the front end until every item has a first output or one is refused."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat, door, exchange, holding, judging, sending
from sglang_guard.engine.exchange import Refused
from sglang_guard.engine.peers import Link, Peers
from sglang_guard.policy.notice import Notice

# A notice gives no reason but length. If this leg is about to refuse too, its own words are better.
_OWN_WORDS_S = 0.3
# The peer's abort reaches our scheduler by a shorter way than its notice reaches us.
_NOTICE_LAG_S = 0.2
_FIRST_CONTACT_S = 0.5
# Refusals that leave the scheduler with the wrong status for a router. A tenant can repeat the last at will.
_PROPER_STATUSES = {
    sending.OUTGROWN: 400,
    holding.AT_LIMIT: 503,
    "Using priority is disabled for this server. Please send a new request without a priority.": 400,
}


class Ticket:
    def __init__(
        self,
        manager: Any,
        obj: Any,
        peers: Peers,
        settings: Settings,
        report: Callable[[Any, str, bool], None],
    ) -> None:
        self.open = True
        self._manager, self._obj = manager, obj
        self._peers, self._settings, self._report = peers, settings, report
        self._rooms: dict[int, Link] = {}
        self._answered: set[int] = set()
        self._notice: Notice | None = None
        self._task: asyncio.Task[Any] | None = None
        self._interrupted = False
        self._exchange = exchange.current.get()
        if self._exchange is not None:
            self._exchange.body = None

    def pair(self, rooms: dict[int, Link]) -> None:
        self._rooms = rooms
        for room in rooms:
            self._peers.listeners[room] = self._hear
            if (notice := self._peers.early_notice(room)) is not None:
                self._hear(notice)

    def close(self) -> None:
        if self.open:
            self.open = False
            for room in self._rooms:
                del self._peers.listeners[room]

    def abandon(self) -> None:
        """The client has hung up. A router does that to one leg when the other refuses, and before 0.5.20
        nothing then ends this leg in the scheduler. So keep listening for a while.

        Without a notice the request is left to SGLang: prefill may be writing to its pages.
        """
        if not self.open:
            return
        self.close()
        if not (self._rooms and self._settings.enforces("admission")):
            return
        withdraw = functools.partial(_withdraw, self._manager, list(self._rooms))
        if self._notice is not None:
            withdraw()
        else:
            self._peers.linger(list(self._rooms), withdraw)

    async def next(self, outputs: AsyncIterator[Any]) -> Any:
        """SGLang's next output. Raises if either leg refuses first."""
        task = self._task = asyncio.current_task()
        if self._notice is not None and self._settings.enforces("admission"):
            asyncio.get_running_loop().call_later(_OWN_WORDS_S, self._interrupt)
        try:
            output = await outputs.__anext__()
        except StopAsyncIteration:
            raise
        except asyncio.CancelledError:
            if not self._interrupted:
                raise
            self._task = None
            _uncancel(task)
            raise await self._end(None) from None
        except Exception as error:
            self._task = None
            if (replacement := await self._end(error)) is error:
                raise
            raise replacement from None
        finally:
            self._task = None
        if self._interrupted:  # the output and the notice crossed
            _uncancel(task)
            raise await self._end(None)
        if getattr(self._obj, "stream", False):  # it reports an abort as an output, where a plain request raises
            finish = output.get("meta_info", {}).get("finish_reason")
            if finish and finish.get("type") == "abort" and (finish.get("status_code") or 0) >= 400:
                refusal = await self._end(Refused(finish["message"], int(finish["status_code"])))
                if self._exchange is not None and not self._exchange.cleared:
                    raise refusal
                return output
            self._answered.add(output.get("index", 0))
            if len(self._answered) < len(self._rooms):
                return output
        self.close()
        if self._exchange is not None:
            self._exchange.cleared = True
        return output

    def _hear(self, notice: Notice) -> None:
        if self._notice is None:
            self._notice = notice
            if self._settings.enforces("admission"):
                asyncio.get_running_loop().call_later(0 if notice.message else _OWN_WORDS_S, self._interrupt)
            else:
                self._report(self._obj, "peer_refused", False)

    def _interrupt(self) -> None:
        if self.open and self._task is not None and not self._interrupted:
            self._interrupted = True
            for rid in self._obj.rid if isinstance(self._obj.rid, list) else [self._obj.rid]:
                # From 0.5.20 a cancelled handler aborts by prefix of its id. _withdraw() is exact.
                if hasattr(state := self._manager.rid_to_state.get(rid), "abort_sent"):
                    state.abort_sent = True
            self._task.cancel()

    async def _end(self, error: Exception | None) -> Exception:
        """End both legs, after this leg's `error` or the peer's notice, and return what to raise."""
        status = getattr(error, "status_code", 400 if isinstance(error, ValueError) else 500)
        message = str(getattr(error, "detail", error))
        for words, proper in _PROPER_STATUSES.items():
            if status >= 500 and words in message:
                status, message = proper, words
                error = Refused(message, status)
        enforced = self._settings.enforces("admission")
        judged = message.startswith(judging.REFUSED)  # then prefill's leg is over already
        if self._rooms and enforced and status >= 500 and not judged and self._notice is None:
            await asyncio.sleep(_NOTICE_LAG_S)
        self.close()
        notice = self._notice if enforced else None
        if notice is not None and (error is None or (status >= 500 and not judged)):
            self._report(self._obj, "peer_refused", True)
            status, message = notice.status, notice.text
            error = Refused(message, status)
        elif not judged or len(self._rooms) > 1:
            self._tell(status, message)
        assert error is not None
        if enforced and (notice is not None or len(self._rooms) > 1):
            _withdraw(self._manager, self._rooms)
        if enforced or judged:
            if differences := await self._differences():
                message = f"{message} {differences}"
                error = Refused(message, status)
            if self._exchange is not None and (isinstance(error, ValueError) or hasattr(error, "status_code")):
                self._exchange.refusal = Refused(message, status)
        return error

    def _tell(self, status: int, message: str) -> None:
        by_link: dict[Link, list[int]] = {}
        for room, link in self._rooms.items():
            by_link.setdefault(link, []).append(room)
        for link, rooms in by_link.items():
            self._peers.tell(link, rooms, status, message)

    async def _differences(self) -> str:
        link = next(iter(self._rooms.values()), None)
        if link is None or self._peers.leg != "decode":
            return ""
        if not link.tried.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(link.tried.wait(), _FIRST_CONTACT_S)
        return link.differences


def _withdraw(manager: Any, rooms: Iterable[int]) -> None:
    for room in rooms:
        manager._dispatch_to_scheduler(compat.upstream(compat.SCHEDULER, "AbortReq")(rid=f"{door.WITHDRAW}{room}"))


def _uncancel(task: Any) -> None:
    if hasattr(task, "uncancel"):  # Python 3.11 and later count cancellations
        task.uncancel()
