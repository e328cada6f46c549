"""Many requests through a router: a fixed number at once, or at a fixed rate."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from tests.lab.cluster.client import HUNG, Body, Reply

HANG_S = 60
BROKEN = -1  # the status of a request whose connection failed


@dataclass(frozen=True)
class Job:
    kind: str
    body: Body
    hang_up_after: float | None = None


async def _send(session: aiohttp.ClientSession, url: str, job: Job) -> Reply:
    began = time.monotonic()
    patience = aiohttp.ClientTimeout(total=job.hang_up_after or HANG_S)
    try:
        async with session.post(f"{url}/generate", json=job.body, timeout=patience) as response:
            return Reply(response.status, await response.text(), time.monotonic() - began)
    except TimeoutError:
        return Reply(HUNG, "", time.monotonic() - began)
    except aiohttp.ClientError as error:
        return Reply(BROKEN, repr(error), time.monotonic() - began)


async def drive(url: str, jobs: Sequence[Job], at_once: int) -> list[Reply]:
    slots = asyncio.Semaphore(at_once)

    async def send(session: aiohttp.ClientSession, job: Job) -> Reply:
        async with slots:
            return await _send(session, url, job)

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(send(session, job) for job in jobs))


async def offer(url: str, jobs: Sequence[Job], rate: float) -> list[Reply]:
    """Send job i after i / rate seconds, however many are still unanswered."""

    async def send(session: aiohttp.ClientSession, i: int) -> Reply:
        await asyncio.sleep(i / rate)
        return await _send(session, url, jobs[i])

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(send(session, i) for i in range(len(jobs))))
