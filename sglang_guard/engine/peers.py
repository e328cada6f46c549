"""A front end's side of the notice boards. A request that goes well costs no message."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import asdict
from typing import Any

import aiohttp
from yarl import URL

from sglang_guard.engine.board import LONG_POLL_S, ROUTE
from sglang_guard.events import logger
from sglang_guard.policy import notice as policy
from sglang_guard.policy.notice import Notice

_RETRY_S = 0.5
_IDLE_S = 600.0
_MAX_BOARDS = 4096
_MAX_EARLY = 16384
_FAILURES = (aiohttp.ClientError, asyncio.TimeoutError, OSError, ValueError, KeyError, TypeError)


class Link:
    """What is known of one prefill. All of it is forgotten when the connection breaks."""

    def __init__(self, host: str, port: int) -> None:
        if not (isinstance(host, str) and host.strip("[]") and type(port) is int and 0 < port < 65536):
            raise ValueError("not an address")
        self.url = URL.build(scheme="http", host=host.strip("[]"), port=port, path=ROUTE)
        self.name = f"{host}:{port}"
        self.input_limit: int | None = None  # None unless prefill is known to refuse longer prompts
        self.differences = ""
        self.tried = asyncio.Event()
        self.used = True


class Peers:
    def __init__(self, leg: str, traits: Mapping[str, object]) -> None:
        self.leg = leg
        self.listeners: dict[int, Callable[[Notice], None]] = {}  # by room
        self._traits = traits
        self._links: dict[tuple[str, int], Link] = {}
        self._early: OrderedDict[int, tuple[float, Notice]] = OrderedDict()  # came before their request
        self._tasks: set[asyncio.Task[None]] = set()
        self._session: aiohttp.ClientSession | None = None

    def link(self, host: str, port: int) -> Link:
        """Raises ValueError for an address that cannot be one."""
        link = self._links.get((host, port))
        if link is None:
            link = Link(host, port)
            if len(self._links) < _MAX_BOARDS:
                self._links[host, port] = link
                self._spawn(self._follow(link, (host, port)))
        link.used = True
        return link

    def early_notice(self, room: int) -> Notice | None:
        entry = self._early.pop(room, None)
        return entry[1] if entry and entry[0] > time.monotonic() else None

    def linger(self, rooms: list[int], on_notice: Callable[[], None]) -> None:
        """Listen a little longer on the rooms of a request that nobody waits for."""

        def hear(notice: Notice | None) -> None:
            timer.cancel()
            for room in rooms:
                del self.listeners[room]
            if notice is not None:
                on_notice()

        timer = asyncio.get_running_loop().call_later(policy.LIFETIME_S, hear, None)
        self.listeners.update(dict.fromkeys(rooms, hear))

    def tell(self, link: Link, rooms: list[int], status: int, message: str) -> None:
        for notice in policy.notices(self.leg, rooms, status, message):
            self._spawn(self._post(link, notice))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _http(self) -> aiohttp.ClientSession:
        if self._session is None:
            timeout = aiohttp.ClientTimeout(total=LONG_POLL_S + 5, sock_connect=2)
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        return self._session

    async def _post(self, link: Link, notice: Notice) -> None:
        for _ in range(2):  # a pooled connection may have died with a prefill that has since restarted
            with contextlib.suppress(*_FAILURES):
                async with self._http().post(link.url, json=asdict(notice), allow_redirects=False):
                    return

    async def _follow(self, link: Link, key: tuple[str, int]) -> None:
        cursor: dict[str, Any] = {}
        last_used = patience = 0.0
        try:
            while link.used or time.monotonic() < last_used + patience:
                if link.used:
                    link.used, last_used = False, time.monotonic()
                try:
                    async with self._http().get(link.url, params=cursor, allow_redirects=False) as response:
                        response.raise_for_status()
                        feed = await response.json()
                    self._learn(link, feed["node"])
                    cursor = {"boot": feed["boot"], "after": feed["after"]}
                    for item in feed["notices"]:
                        self._deliver(Notice.parse(item))
                    link.tried.set()
                    patience = _IDLE_S
                except _FAILURES:  # down, restarting, or without the guard
                    link.input_limit, link.differences = None, ""
                    link.tried.set()
                    patience = policy.LIFETIME_S  # a mistaken address is not called for long
                    await asyncio.sleep(_RETRY_S)
        finally:
            del self._links[key]
            if not self._links and self._session is not None:
                session, self._session = self._session, None
                await session.close()

    def _learn(self, link: Link, node: Mapping[str, Any]) -> None:
        if self.leg == "decode":
            link.input_limit = int(node["input_limit"]) if node["refuses_longer"] else None
            differences = policy.differences(dict(node["traits"]), self._traits)
            if differences and differences != link.differences:
                logger.warning("sglang-guard: %s Prefill is %r.", differences, link.name)
            link.differences = differences

    def _deliver(self, notice: Notice) -> None:
        if notice.leg == self.leg:
            return
        now = time.monotonic()
        for room in notice.rooms:
            if room in self.listeners:
                self.listeners[room](notice)
            else:
                self._early[room] = now + policy.LIFETIME_S, notice
        while self._early and (len(self._early) > _MAX_EARLY or next(iter(self._early.values()))[0] < now):
            self._early.popitem(last=False)
