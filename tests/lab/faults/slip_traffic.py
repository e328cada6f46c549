"""Traffic in which each slip of SGLang's bookkeeping finds a victim."""

from __future__ import annotations

import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.cluster.client import Body, Pair, Reply, eventually, greedy, post, prompt
from tests.lab.cluster.processes import Worker
from tests.lab.faults import slips
from tests.lab.faults.local_copies import Server, ask, evict, is_decoding
from tests.lab.faults.slips import Slip

ADMIN = {"Authorization": "Bearer made-up"}


class Slips:
    """The switch for the slips of the workers that are started with its `env`."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"slip-{secrets.token_hex(4)}"
        self.env = {slips.VARIABLE: str(self._file)}

    def arm(self, slip: Slip) -> str:
        """Returns what the worker logs when it strikes."""
        (draft := self._file.with_suffix(".new")).write_text(content := f"{slip.name} {secrets.token_hex(4)}")
        draft.replace(self._file)
        return f"{slips.STRUCK} {content}"


def flush(*workers: Worker) -> None:
    for worker in workers:
        if not eventually(lambda url=worker.url: post(f"{url}/flush_cache", {}, headers=ADMIN).status == 200, 20):  # type: ignore[misc]
            raise RuntimeError(f"{worker.name} did not become idle")


def bodies(seed: object, long_output: int = 60) -> dict[str, Body]:
    cached = greedy(prompt(97, (seed, "aster")))  # the lab's Mamba state reaches only two tokens past a hit of 96
    return {
        "cached": cached,
        "running": greedy(prompt(90, (seed, "birch")), long_output, stream=True),
        "new": greedy(prompt(110, (seed, "cedar"))),
        "cached again": cached,
        "bystander": greedy(prompt(20, (seed, "dahlia")), long_output),
    }


def right_answers(server: Server, asked: dict[str, Body]) -> dict[str, list[int]]:
    return {name: ask(server, body | {"extra_key": secrets.token_hex()}).tokens for name, body in asked.items()}


def run(server: Server, worker: Worker, switch: Slips, slip: Slip, asked: dict[str, Body]) -> dict[str, Reply]:
    """The replies when `worker` has this slip, beginning with empty caches."""
    flush(*([server.prefill, server.decode] if isinstance(server, Pair) else [server]))
    ask(server, greedy(asked["cached"]["input_ids"][:96], 1))  # a Mamba state is cached only where a prompt has ended
    ask(server, greedy(prompt(96, "elm"), 1))
    if slip is Slip.WRONG_HOST_PAGE:
        evict(server, "fir", 5)
    struck, replies = switch.arm(slip), {}
    replies["cached"] = ask(server, asked["cached"])
    with ThreadPoolExecutor() as pool:
        running = {name: pool.submit(ask, server, asked[name]) for name in ("running", "bystander")}
        decode = server.decode if isinstance(server, Pair) else server
        eventually(lambda: is_decoding(decode) or running["running"].done(), 10)
        replies |= {name: ask(server, asked[name]) for name in ("new", "cached again")}
        replies |= {name: reply.result() for name, reply in running.items()}
    if struck not in worker.log():
        raise RuntimeError(f"{slip.name} found no victim")
    return replies


def wrong(replies: dict[str, Reply], right: dict[str, list[int]]) -> list[str]:
    """The requests that got a wrong token. A refused stream may have had good ones before."""
    got = {
        name: (reply.json().get("output_ids") or []) if reply.status == 200 else [] for name, reply in replies.items()
    }
    return [name for name, tokens in got.items() if tokens != right[name][: len(tokens)]]
