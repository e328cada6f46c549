"""Sends the seeded odd requests to a small fleet, and reports what one of them must never do to it.

python -m tests.lab.faults.fuzz RELEASE [--count N] [--seed WORD]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import requests

from tests.lab.cluster.client import HUNG, Body, Pair, Reply, breaker_openings, busy, eventually, together
from tests.lab.cluster.processes import Cluster, Process, Router, Worker
from tests.lab.faults import odd_requests
from tests.lab.faults.odd_requests import PLAIN

# A short context bounds the work of a request that lifts its own limit on new tokens.
FLAGS = "--context-length 64 --max-total-tokens 4096 --max-running-requests 64"
ENVIRONMENT = {
    "TORCHDYNAMO_DISABLE": "1",  # or the first repetition_penalty compiles C++ for half a minute
    "SGLANG_TIMEOUT_KEEP_ALIVE": "600",  # or a router may send a leg on a connection that the worker is just closing
}
ROUTED = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/rerank")  # what a router passes on to both legs
PATIENCE_S = 60
BATCH = 250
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

    @property
    def unanswered(self) -> bool:
        return any(reply.status in (HUNG, 502, 503) for reply in self.replies.values())

    @property
    def served(self) -> bool:
        return not self.failed and all(reply.status == 200 for reply in self.replies.values())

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

    def run(self, requests: Iterator[tuple[int, tuple[str, Body]]]) -> list[Outcome]:
        """Send one batch. It ends early if a request gets no answer, since a worker may have died."""
        outcomes: list[Outcome] = []
        batch, lock, stop = itertools.islice(requests, BATCH), threading.Lock(), threading.Event()

        def client(_: int) -> None:
            while not stop.is_set():
                with lock:
                    if (item := next(batch, None)) is None:
                        return
                outcomes.append(outcome := self.send(item[0], *item[1]))
                if outcome.unanswered:
                    stop.set()

        together(client, range(32))
        return outcomes

    def damage(self) -> list[str]:
        """Workers that died, pages that did not come back, and breakers that have opened."""
        if ended := [f"{worker.log_file}: {trace}" for worker in self.workers if (trace := _fatal_error(worker))]:
            return ended
        asked = {"ordinary server": self.ordinary, "router": self.router}
        found = [
            f"the {name} no longer serves"
            for name, server in asked.items()
            if _ask(server, "/generate", PLAIN["/generate"]).status != 200
        ]
        if not found and not eventually(lambda: not any(map(busy, self.workers)), 20):
            found.append(f"pages are not back: {[busy(worker) for worker in self.workers]}")
        return found + (["a breaker opened"] if breaker_openings(self.router) else [])


@contextlib.contextmanager
def started(release: str) -> Iterator[Fleet]:
    with Cluster(release, env=ENVIRONMENT) as cluster:
        ordinary, prefill, decode = (cluster.worker(role, FLAGS) for role in ("ordinary", "prefill", "decode"))
        router = cluster.router("sglang-router", prefill, decode)
        session: Body = {"capacity_of_str_len": 1000, "session_id": odd_requests.SESSION}
        requests.post(f"{ordinary.url}/open_session", json=session, timeout=PATIENCE_S).raise_for_status()
        yield Fleet(ordinary, Pair(prefill, decode), router)


@dataclass
class Findings:
    sent: int = 0
    served: int = 0
    failures: list[str] = field(default_factory=list)


def campaign(fleet: Fleet, release: str, count: int, seed: str, folder: Path) -> Findings:
    """Send every request and print each failure. After damage, the rest go to a new fleet."""
    generator = odd_requests.Generator(odd_requests.schemas(fleet.ordinary.url, release), folder, seed)
    pending, findings = enumerate(itertools.islice(generator, count)), Findings()
    with contextlib.ExitStack() as replacement:
        while findings.sent < count:
            outcomes, damage = fleet.run(pending), fleet.damage()
            failures = [*(str(outcome) for outcome in outcomes if outcome.failed), *damage]
            findings.sent += len(outcomes)
            findings.served += sum(outcome.served for outcome in outcomes)
            findings.failures += failures
            print(*failures, f"{findings.sent} sent, {findings.served} served", sep="\n", flush=True)
            if damage and findings.sent < count:
                replacement.close()
                for process in (*fleet.workers, fleet.router):
                    process.stop()
                fleet = replacement.enter_context(started(release))
    return findings


def _fatal_error(worker: Worker) -> str:
    log = worker.log()
    return log[log.find("hit an exception") :][:6000] if "hit an exception" in log else ""


def _ask(server: Process, route: str, body: Body) -> Reply:
    """Like post(), but it can send NaN, and a broken connection is an outcome."""
    try:
        headers = {"Content-Type": "application/json"}
        response = requests.post(server.url + route, json.dumps(body), headers=headers, timeout=PATIENCE_S)
    except requests.RequestException as error:
        return Reply(HUNG, type(error).__name__, 0)
    return Reply(response.status_code, response.text, response.elapsed.total_seconds())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", help="by default the release, as in the tests")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, started(args.release) as fleet:
        findings = campaign(fleet, args.release, args.count, args.seed or args.release, Path(folder))
    sys.exit(bool(findings.failures))


if __name__ == "__main__":
    main()
