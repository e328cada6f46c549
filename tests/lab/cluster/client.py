"""Requests to lab workers and routers, from made-up tenants."""

from __future__ import annotations

import json
import random
import re
import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.cluster.processes import Router, Worker

HUNG = 0  # the status of a request that got no answer in time
PATIENCE_S = 30.0
Body = dict[str, Any]
_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Reply:
    status: int
    text: str
    seconds: float

    def json(self) -> Any:
        """The body or, of a stream, its last event."""
        events = [line[5:] for line in self.text.splitlines() if line.startswith("data: {")]
        return json.loads(events[-1] if events else self.text)

    @property
    def verdict(self) -> int:
        """The status, or that of the refusal with which a stream of /generate has ended after its 200."""
        if self.status != 200 or not self.text.startswith("data: {"):
            return self.status
        last = self.json()
        finish = last.get("meta_info", {}).get("finish_reason") or {}
        return int(last.get("error", {}).get("code") or finish.get("status_code") or 200)

    @property
    def has_tokens(self) -> bool:
        return re.search(r'"output_ids": ?\[\d', self.text) is not None

    @property
    def tokens(self) -> list[int]:
        if self.verdict != 200:
            raise AssertionError(f"expected an answer, got {self}")
        return list(self.json()["output_ids"])


def prompt(length: int, seed: object = 0, first: int | None = None) -> list[int]:
    """Token ids that depend only on the arguments. `first` selects an injected fault."""
    ids = random.Random(f"{seed}/{length}").choices(range(100, 40000), k=length)
    return ids if first is None else [int(first), *ids[1:]]


def greedy(ids: Any, new_tokens: int = 6, **fields: Any) -> Body:
    sampling = {
        "temperature": 0,
        "max_new_tokens": new_tokens,
        "ignore_eos": True,
        **fields.pop("sampling", {}),
    }
    return {"input_ids": ids, "sampling_params": sampling, **fields}


def post(url: str, body: Body, timeout: float = PATIENCE_S, headers: dict[str, str] | None = None) -> Reply:
    began = time.monotonic()
    try:
        response = requests.post(url, json=body, timeout=timeout, headers=headers)
    except requests.RequestException:
        if time.monotonic() - began < timeout:
            raise
        return Reply(HUNG, "", time.monotonic() - began)
    return Reply(response.status_code, response.text, time.monotonic() - began)


def together(work: Callable[[_T], _R], items: Iterable[_T], at_once: int = 32) -> list[_R]:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(work, items))


@dataclass(frozen=True)
class Pair:
    """A prefill and a decode, addressed the way a router addresses them."""

    prefill: Worker
    decode: Worker

    def room(self) -> Body:
        return {
            "bootstrap_host": self.prefill.address,
            "bootstrap_port": self.prefill.bootstrap_port,
            "bootstrap_room": 1 + secrets.randbits(62),
        }

    def legs(
        self,
        body: Body,
        decode_body: Body | None = None,
        path: str = "/generate",
        timeout: float = PATIENCE_S,
    ) -> list[Reply]:
        """Prefill's reply and decode's."""
        room = self.room()
        sends = [(self.prefill, body), (self.decode, decode_body or body)]
        return together(lambda send: post(send[0].url + path, {**room, **send[1]}, timeout), sends)

    def ask(self, body: Body, decode_body: Body | None = None, **options: Any) -> Reply:
        return self.legs(body, decode_body, **options)[1]

    def fill(self, tenant: str) -> None:
        """Leave one tenant's state in nearly all of decode's pages."""
        together(lambda i: self.ask(greedy(prompt(425, (tenant, i)), 8)).tokens, range(3))

    def abort_all(self) -> None:
        for worker in (self.decode, self.prefill):
            post(f"{worker.url}/abort_request", {"abort_all": True})


def metric(url: str, name: str, **labels: str) -> float:
    """The sum of the samples of that name with those labels. KeyError if there is none."""
    # 1.0.1 starts a process to render the page, and answers 503 if a busy machine makes that slow.
    pages = (requests.get(f"{url}/metrics", timeout=30) for _ in range(5))
    families = text_string_to_metric_families(next((page.text for page in pages if page.ok), ""))
    values = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    if not values:
        raise KeyError(f"{url} has no {name}{labels}")
    return sum(values)


def busy(worker: Worker) -> int:
    """The tokens and requests that a worker's schedulers hold, by their own account."""
    loads = requests.get(f"{worker.url}/v1/loads", timeout=10).json()["loads"]
    return int(sum(load["num_used_tokens"] + load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads))


def used(worker: Worker) -> int:
    """The tokens alone."""
    return sum(load["num_used_tokens"] for load in requests.get(f"{worker.url}/v1/loads", timeout=10).json()["loads"])


def breaker_openings(router: Router, worker: Worker | None = None) -> int:
    text = requests.get(f"{router.metrics_url}/metrics", timeout=10).text
    if "smg_worker_cb_state" not in text:
        raise RuntimeError("the router no longer reports its breakers")
    found = re.findall(r'^smg_worker_cb_transitions_total(\{.*to="open".*\}) (\d+)', text, re.M)
    return sum(int(count) for labels, count in found if worker is None or f'"{worker.url}"' in labels)


def eventually(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
