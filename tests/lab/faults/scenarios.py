"""The known faults as experiments that run the same way on a stock and on a guarded fleet."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests

from tests.lab.cluster.client import HUNG, Body, Pair, Reply, busy, eventually, greedy, post, prompt, together
from tests.lab.cluster.processes import Cluster, Worker
from tests.lab.faults.copy_faults import CopyFault
from tests.lab.faults.injected import STALL_S, Fault
from tests.lab.faults.local_copies import HICACHE, RETRACTING, Faults, evict, is_decoding

HANG_S = 4.0  # an honest request takes a few hundredths of that

# SGLang frees an aborted request's pages after 30 s, confirmed or not. Scaled down, as the stall is.
IMPATIENT = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": "0.2"}


class Fleet:
    """Two prefills whose pools are below the context, one of which truncates; a decode; a router."""

    def __init__(self, cluster: Cluster, flags: str = "") -> None:
        self._cluster, self._flags = cluster, flags
        self.truncating = cluster.worker("prefill", f"{flags} --allow-auto-truncate")
        self.prefill = cluster.worker("prefill", flags)
        self.decode = cluster.worker("decode", flags, env=IMPATIENT)
        self.router = cluster.router("sglang-router", self.prefill, self.decode)

    @property
    def pair(self) -> Pair:
        return Pair(self.prefill, self.decode)

    def routed(self, body: dict[str, Any], headers: dict[str, str] | None = None) -> Reply:
        return post(f"{self.router.url}/generate", body, HANG_S, headers)

    def outcome(self, send: Callable[[str], Reply]) -> str:
        """Send twice, each time after another tenant has filled decode's pool. Other answers mean a leak."""
        answers = []
        for neighbour in ("aster", "birch"):
            self.pair.fill(neighbour)
            reply = send(neighbour)
            if reply.status != 200:
                return self.failure(reply)
            answers.append(reply.tokens)
        return "correct" if answers[0] == answers[1] else "leaks"

    def failure(self, reply: Reply) -> str:
        if reply.status == HUNG and not self._crashed():
            self.pair.abort_all()
            eventually(lambda: self._crashed() or not busy(self.decode), 35)
        return "hangs" if reply.status == HUNG else str(reply.status)

    def run(self, scenario: Callable[[Fleet], str]) -> str:
        if self._crashed():
            self._restart()
        try:
            result = scenario(self)
            assert not self._crashed()
            self.pair.ask(greedy(prompt(8)), timeout=10).tokens  # noqa: B018 - raises unless both legs live
        except (requests.RequestException, AssertionError):
            if not self._crashed():
                raise
            return "crashes"
        return result

    def _crashed(self) -> bool:
        return any("Scheduler hit an exception" in worker.log() for worker in (self.prefill, self.decode))

    def _restart(self) -> None:
        for process in (self.prefill, self.decode, self.router):
            process.stop()
        self.prefill = self._cluster.worker("prefill", self._flags)
        self.decode = self._cluster.worker("decode", self._flags, env=IMPATIENT)
        self.router = self._cluster.router("sglang-router", self.prefill, self.decode)


def over_long(fleet: Fleet) -> str:
    """Prompt longer than prefill's pool (the incident)"""
    return fleet.outcome(lambda _: fleet.routed(greedy(prompt(700))))


def prefill_rejects(fleet: Fleet) -> str:
    """Only prefill rejects, as on a grammar time-out"""
    return fleet.outcome(lambda _: fleet.routed(greedy(prompt(400, first=Fault.PREFILL_REJECTS))))


def auto_truncate(fleet: Fleet) -> str:
    """`--allow-auto-truncate` with unequal pools"""
    return fleet.outcome(lambda _: Pair(fleet.truncating, fleet.decode).ask(greedy(prompt(900)), timeout=HANG_S))


def _two_prompts(fleet: Fleet, on_prefill: int, on_decode: int) -> str:
    def send(neighbour: str) -> Reply:
        return fleet.pair.ask(greedy(prompt(on_prefill, neighbour)), greedy(prompt(on_decode)), timeout=HANG_S)

    return fleet.outcome(send)


def shorter_prefill(fleet: Fleet) -> str:
    """One room, two prompts: prefill's is shorter"""
    return _two_prompts(fleet, 20, 400)


def longer_prefill(fleet: Fleet) -> str:
    """One room, two prompts: prefill's is longer"""
    return _two_prompts(fleet, 400, 20)


def equal_length(fleet: Fleet) -> str:
    """One room, two prompts of equal length"""
    return _two_prompts(fleet, 200, 200)


def skip_path(fleet: Fleet) -> str:
    """A client that reaches decode selects the health checks' path"""
    body = greedy(prompt(400), bootstrap_host="2.2.2.2", bootstrap_room=7)
    return fleet.outcome(lambda _: post(f"{fleet.decode.url}/generate", body, HANG_S))


def lost_write(fleet: Fleet) -> str:
    """The KV write is lost in transport"""
    return fleet.outcome(lambda _: fleet.pair.ask(greedy(prompt(400, first=Fault.LOSE_KV)), timeout=HANG_S))


def lost_layer(fleet: Fleet) -> str:
    """One layer's write is lost"""
    return fleet.outcome(lambda _: fleet.pair.ask(greedy(prompt(400, first=Fault.LOSE_LAYER)), timeout=HANG_S))


def late_write(fleet: Fleet) -> str:
    """A stalled write lands after its request was aborted, and after SGLang's time-out"""
    other = Pair(fleet.truncating, fleet.decode)
    bystanders = [greedy(prompt(280, i), 60) for i in range(4)]  # between them, nearly every page
    expected = [other.ask(body).tokens for body in bystanders]
    landed = time.monotonic() + STALL_S + 0.2

    def undisturbed(i: int) -> bool:
        while time.monotonic() < landed:
            if other.ask(bystanders[i]).tokens != expected[i]:
                return False
        return True

    with ThreadPoolExecutor() as pool:
        stalled = greedy(prompt(500, first=Fault.STALL_KV), rid=f"stalled-{landed}")
        aborted = pool.submit(fleet.pair.legs, stalled)
        time.sleep(STALL_S / 2)
        post(f"{fleet.decode.url}/abort_request", {"rid": stalled["rid"]})
        results = together(undisturbed, range(4))
        aborted.result()
    return "correct" if all(results) else "leaks"


def shared_cache(fleet: Fleet) -> str:
    """Another tenant's cached prefix is hit through sglang-router 0.3.2"""
    replies = [
        fleet.routed(greedy(prompt(300, "cache"), cache_salt=tenant), {"Authorization": f"Bearer {tenant}"})
        for tenant in ("aster", "birch")
    ]
    return "hits" if replies[1].json()["meta_info"]["cached_tokens"] else "misses"


def advertised_limit(fleet: Fleet) -> str:
    """`/v1/models` with a pool of 512 and a context of 1024"""
    return f"says {requests.get(f'{fleet.prefill.url}/v1/models', timeout=10).json()['data'][0]['max_model_len']}"


def decode_rejects(fleet: Fleet) -> str:
    """Only decode rejects"""
    return fleet.outcome(lambda _: fleet.routed(greedy(prompt(400, first=Fault.DECODE_REJECTS))))


def open_session(*workers: Worker) -> str:
    session = f"session-{time.monotonic_ns()}"
    for worker in workers:
        post(f"{worker.url}/open_session", {"capacity_of_str_len": 10000, "session_id": session})
    return session


def second_turn(fleet: Fleet) -> str:
    """Second turn of an SGLang session"""

    def send(neighbour: str) -> Reply:
        session = open_session(fleet.prefill, fleet.decode)
        rid = f"{session}-first"
        first = fleet.pair.ask(greedy(prompt(20), 100, rid=rid, session_params={"id": session}), timeout=HANG_S)
        if first.status != 200:
            return first
        fleet.pair.fill(neighbour)
        return fleet.pair.ask(greedy(prompt(10), session_params={"id": session, "rid": rid}), timeout=HANG_S)

    return fleet.outcome(send)


def parallel_samples(fleet: Fleet) -> str:
    """`n=2`"""
    body = {"model": "lab", "prompt": "Once upon a time", "n": 2, "max_tokens": 4, "temperature": 0}
    reply = post(f"{fleet.router.url}/v1/completions", body, HANG_S)
    return "correct" if reply.status == 200 else fleet.failure(reply)


# Those that may leave a stock fleet unwell come last.
SCENARIOS = (
    advertised_limit,
    shared_cache,
    auto_truncate,
    shorter_prefill,
    longer_prefill,
    equal_length,
    skip_path,
    lost_write,
    lost_layer,
    late_write,
    over_long,
    prefill_rejects,
    decode_rejects,
    parallel_samples,
    second_turn,
)


class CopyFleet:
    """One prefill and one decode with pages of 16, and whatever else the chosen scenarios need of them."""

    def __init__(self, cluster: Cluster, flags: str, chosen: Collection[CopyScenario], folder: Path) -> None:
        self.faults = Faults(folder)
        flags += " --page-size 16 --max-running-requests 4"
        env = self.faults.env("lora" if other_adapter in chosen else "")
        if other_adapter in chosen:
            from tests.lab.install.extra_weights import adapter  # it imports torch

            paths = (f"{name}={adapter(folder / name, seed)}" for seed, name in enumerate(_NEIGHBOURS))
            flags += f" --enable-lora --lora-backend torch_native --lora-paths {' '.join(paths)}"
        sender = f"{flags} {HICACHE if lost_load in chosen else ''}"
        if lost_rank in chosen:
            ranks = env | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
            prefill = cluster.worker("prefill", f"{sender} --tp-size 2", env=ranks)
        else:
            prefill = cluster.worker("prefill", sender, env=env)
        decode = cluster.worker("decode", flags, env=env | RETRACTING if lost_restore in chosen else env)
        self.pair = Pair(prefill, decode)
        cluster.wait()

    def outcome(self, body: Body, send: Callable[[str], Reply]) -> str:
        """As Fleet's, but each answer is also compared with the one that the prompt gets without the fault."""
        right, answers = self.pair.ask(body).tokens, []
        for neighbour in _NEIGHBOURS:
            if (reply := send(neighbour)).status != 200:
                return "hangs" if reply.status == HUNG else str(reply.status)
            answers.append(reply.tokens)
        return "leaks" if answers[0] != answers[1] else "correct" if answers[0] == right else "blank"


CopyScenario = Callable[[CopyFleet], str]
_NEIGHBOURS = ("aster", "birch")
_ROWS = 32  # at least as many as that decode has


def lost_metadata(fleet: CopyFleet) -> str:
    """The writes of the first token and its logprobs are lost"""

    def send(neighbour: str) -> Reply:
        together(lambda i: fleet.pair.ask(greedy(prompt(4, (neighbour, i)), 1)).tokens, range(_ROWS), 4)
        return fleet.pair.ask(greedy(prompt(40, first=Fault.LOSE_METADATA)))

    return fleet.outcome(greedy(prompt(40)), send)


def other_adapter(fleet: CopyFleet) -> str:
    """One room, one prompt: prefill uses another tenant's LoRA adapter"""
    body = greedy(prompt(40))
    return fleet.outcome(body, lambda neighbour: fleet.pair.ask({**body, "lora_path": neighbour}, body))


def lost_rank(fleet: CopyFleet) -> str:
    """One rank's write is lost, from TP 2 to TP 1"""

    def send(neighbour: str) -> Reply:
        fleet.pair.fill(neighbour)
        return fleet.pair.ask(greedy(prompt(400, first=Fault.LOSE_RANK)))

    return fleet.outcome(greedy(prompt(400)), send)


def lost_restore(fleet: CopyFleet) -> str:
    """The restore after retraction is dropped"""
    body = greedy(prompt(200, "retracted"), 40)

    def send(neighbour: str) -> Reply:
        fleet.pair.fill(neighbour)
        running = greedy(prompt(8, neighbour), 200)  # SGLang retracts the request with the fewest new tokens
        with ThreadPoolExecutor() as pool, fleet.faults.striking(CopyFault.LOSE_ALL):
            pool.submit(fleet.pair.ask, running)
            assert eventually(lambda: is_decoding(fleet.pair.decode), 30)
            return fleet.pair.ask(body)

    return fleet.outcome(body, send)


def lost_load(fleet: CopyFleet) -> str:
    """HiCache's load of a cached prefix is dropped"""
    body = greedy(prompt(400, "evicted"))

    def send(neighbour: str) -> Reply:
        evict(fleet.pair, neighbour)
        with fleet.faults.striking(CopyFault.LOSE_ALL):
            return fleet.pair.ask(body)

    return fleet.outcome(body, send)


COPY_SCENARIOS = (lost_metadata, other_adapter, lost_rank, lost_restore, lost_load)

_STEM = prompt(150, "stem")
HONEST = {
    "one token": greedy(prompt(1)),
    "one page": greedy(prompt(16)),
    "a page and a token": greedy(prompt(17)),
    "several chunks": greedy(prompt(203)),
    "a stem": greedy(_STEM + prompt(9)),
    "the same stem": greedy(_STEM + prompt(30)),
    "the same prompt": greedy(_STEM + prompt(30)),
    "a stream": greedy(prompt(40), stream=True),
    "one new token": greedy(prompt(33), 1),
    "logprobs": greedy(prompt(21), return_logprob=True),
    "a grammar": greedy(prompt(25), sampling={"regex": "[0-9]{3}-[a-f]{2}", "ignore_eos": False}),
    "text": {"text": "The weather in the hills", "sampling_params": {"temperature": 0, "max_new_tokens": 6}},
    "a batch": greedy([prompt(12), prompt(70), prompt(31)]),
}
HONEST_HANDOFFS = len(HONEST) + 2


def honest_answers(server: Pair | Worker) -> dict[str, Any]:
    def tokens(reply: Reply) -> Any:
        if reply.status == 200 and isinstance(items := reply.json(), list):
            return [item["output_ids"] for item in items]
        return reply.tokens

    def ask(body: dict[str, Any]) -> Reply:
        return server.ask(body) if isinstance(server, Pair) else post(f"{server.url}/generate", body)

    return {name: tokens(ask(body)) for name, body in HONEST.items()}
