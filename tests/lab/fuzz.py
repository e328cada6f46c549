"""Sends the seeded odd requests to a small fleet, and reports what one of them must never do to it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

import requests

from tests.lab.client import HUNG, Body, Pair, Reply, breaker_openings, busy, eventually, together
from tests.lab.cluster import Process, Router, Worker
from tests.lab.odd_requests import PLAIN

# A short context bounds the work of a request that lifts its own limit on new tokens.
FLAGS = "--context-length 64 --max-total-tokens 4096 --max-running-requests 64"
ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": "1",  # or the first repetition_penalty compiles C++ for half a minute
    "SGLANG_TIMEOUT_KEEP_ALIVE": "600",  # or a router may send a leg on a connection that the worker is just closing
}
ROUTED = ("/generate", "/v1/completions", "/v1/chat/completions")  # what a router passes on to both legs
PATIENCE_S = 90
_FAULT_IN_A_STREAM = re.compile(r'"(?:code|status_code)": ?5\d\d')


@dataclass(frozen=True)
class Outcome:
    route: str
    body: Body
    replies: dict[str, Reply]  # by who answered

    @property
    def failed(self) -> bool:
        return any(
            reply.status == HUNG or reply.status >= 500 or _FAULT_IN_A_STREAM.search(reply.text)
            for reply in self.replies.values()
        )

    def __str__(self) -> str:
        answers = {name: (reply.status, reply.text[-200:]) for name, reply in self.replies.items()}
        return f"{self.route} {json.dumps(self.body)}\n    {answers}"


@dataclass(frozen=True)
class Fleet:
    ordinary: Worker
    pair: Pair
    router: Router

    @property
    def workers(self) -> tuple[Worker, ...]:
        return self.ordinary, self.pair.prefill, self.pair.decode

    def send(self, number: int, route: str, body: Body) -> Outcome:
        """Half go through the router. It drops the fields that it does not know, so the rest go straight to workers."""
        replies = {}
        if route not in ROUTED or number % 4 == 0:
            return Outcome(route, body, {"ordinary": _ask(self.ordinary, route, body)})
        if number % 2:
            replies["router"] = _ask(self.router, route, body)
        if not replies or replies["router"].status != 200:  # it may be the router that refused
            paired = {**body, **self.pair.room()}
            legs = together(lambda leg: _ask(leg, route, paired), (self.pair.prefill, self.pair.decode))
            replies |= dict(zip(("prefill", "decode"), legs, strict=True))
        return Outcome(route, body, replies)

    def run(self, batch: list[tuple[str, Body]]) -> list[Outcome]:
        return together(lambda item: self.send(item[0], *item[1]), enumerate(batch), 48)

    def damage(self) -> list[str]:
        """Workers that died, pages that did not come back, and breakers that have opened."""
        asked = {"ordinary server": self.ordinary, "router": self.router}
        found = [
            f"the {name} no longer serves"
            for name, server in asked.items()
            if _ask(server, "/generate", PLAIN["/generate"]).status != 200
        ]
        if not found and not eventually(lambda: not any(map(busy, self.workers)), 20):
            found.append(f"pages are not back: {[busy(worker) for worker in self.workers]}")
        return found + (["a breaker opened"] if breaker_openings(self.router) else [])


def _ask(server: Process, route: str, body: Body) -> Reply:
    """Like post(), but it can send NaN, and a broken connection is an outcome."""
    try:
        headers = {"Content-Type": "application/json"}
        response = requests.post(server.url + route, json.dumps(body), headers=headers, timeout=PATIENCE_S)
    except requests.RequestException as error:
        return Reply(HUNG, type(error).__name__, 0)
    return Reply(response.status_code, response.text, response.elapsed.total_seconds())
