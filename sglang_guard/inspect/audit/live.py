"""Workers as they describe themselves over HTTP, and the workers that a router lists. Only GET, and no prompt."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from sglang_guard.inspect import http, limits
from sglang_guard.inspect.audit.worker import Worker
from sglang_guard.inspect.findings import BadInput, Finding, Result

KEY_VARIABLE = "SGLANG_API_KEY"
_AT_ONCE = 16
_REMEDIES = {http.TimedOut: "Raise --timeout.", http.NoReply: "Run audit where this address is reachable."}


class Unanswered(Exception):
    def __init__(self, detail: str, remedy: str = "") -> None:
        self.detail, self.remedy = detail, remedy


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str
    timeout: float
    withheld: bool = False  # there is a key, but not for this host

    def get(self, path: str) -> dict[str, Any] | None:
        """None if there is no such JSON route."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            reply = http.request(self.url + path, self.timeout, headers=headers)
        except http.NoReply as error:
            raise Unanswered(f"The request for {path} got {error}.", _REMEDIES.get(type(error), "")) from None
        self._accept(path, reply.status)
        return value if reply.status == 200 and isinstance(value := reply.json(), dict) else None

    def _accept(self, path: str, status: int) -> None:
        if status in (401, 403):
            if self.withheld:
                remedy = "Only the router named this address. Name it too, or add --send-key-to-workers."
            else:
                remedy = "Check the key." if self.key else f"Set {KEY_VARIABLE}, or give --api-key-file."
            raise Unanswered(f"{path} answered {status}.", remedy)
        if 300 <= status < 400:
            raise Unanswered(f"{path} redirects, and audit follows no redirect.", "Give the final address.")
        if status not in (200, 404, 405):
            raise Unanswered(f"{path} answered {status}.")


def address(text: str) -> str:
    """A URL without its OpenAI suffix. ValueError unless it is plain HTTP."""
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("only http:// and https:// can be audited")
    if "@" in parts.netloc or "\\" in parts.netloc or parts.query:
        raise ValueError(f"it must hold no credentials or query; put the key in {KEY_VARIABLE}")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


def read(targets: Sequence[str], key: str, key_to_workers: bool, timeout: float) -> list[Worker | Finding]:
    try:
        named = [Endpoint(url, key, timeout) for url in dict.fromkeys(map(address, targets))]
    except ValueError as error:
        raise BadInput(f"a URL cannot be used: {error}") from None
    found: list[Worker | Finding] = []
    listed: dict[str, None] = {}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for result, urls in pool.map(_worker_or_router, named):
            found += result
            listed.update(dict.fromkeys(urls))
        shared, seen = key if key_to_workers else "", {endpoint.url for endpoint in named}
        others = [Endpoint(url, shared, timeout, key != shared) for url in listed if url not in seen]
        return [*found, *pool.map(_worker, others)]


def _unchecked(target: str, detail: str, remedy: str = "") -> Finding:
    return Finding("access", Result.INCONCLUSIVE, detail, remedy, target)


def _worker_or_router(endpoint: Endpoint) -> tuple[list[Worker | Finding], list[str]]:
    # A router answers /server_info for one of its workers, so it must be told apart first.
    try:
        entries = (endpoint.get("/workers") or {}).get("workers")
    except Unanswered as error:
        return [_unchecked(endpoint.url, error.detail, error.remedy)], []
    if not isinstance(entries, list):
        return [_worker(endpoint)], []
    found: list[Worker | Finding] = []
    urls: dict[str, None] = {}
    for entry in entries:
        url = re.sub(r"@\d+$", "", str(entry.get("url") if isinstance(entry, dict) else ""))  # a data-parallel rank
        try:
            urls[address(url)] = None
        except ValueError as error:
            shown = re.sub(r"//.*@|\?.*", "//", url)[:200]
            found.append(_unchecked(endpoint.url, f"It lists {shown}: {error}.", "Audit that worker's start-up log."))
    if not entries:
        return [_unchecked(endpoint.url, "The router lists no workers.", "Give the workers' URLs.")], []
    detail = f"A router that lists {len(urls)} HTTP worker{'s' * (len(urls) != 1)}."
    return [Finding("router", Result.NOTE, detail, target=endpoint.url, data={"workers": [*urls]}), *found], [*urls]


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def _counts(*values: Any) -> bool:
    return all(type(value) is int and 0 < value < 2**53 for value in values)


def _worker(endpoint: Endpoint) -> Worker | Finding:
    try:
        info = endpoint.get("/server_info") or endpoint.get("/get_server_info") or {}
        if not info.keys() & {"disaggregation_mode", "mem_fraction_static"}:  # old releases have only the second
            raise Unanswered("Neither an SGLang worker nor a router.", "Behind a gateway, use sglang-guard probe.")
    except Unanswered as error:
        return _unchecked(endpoint.url, error.detail, error.remedy)
    worker = Worker.of(endpoint.url, str(info.get("version") or "")[:80], info)
    if re.search("mla|^[dn]sa$", worker.args.get("attention_backend") or ""):  # these read only an MLA pool
        worker.fits_canary = False
    if isinstance(variables := _at(info, "internal_states", 0, "env_vars"), dict):
        worker.variables = variables
    try:
        if (status := endpoint.get("/guard/status")) is not None and not worker.take_status(status):
            raise Unanswered("/guard/status is not in a known format.")
    except Unanswered as error:
        worker.guard_doubt = error.detail.rstrip(".")
    try:
        if not worker.sizes:
            _read_sizes(worker, info, _at(endpoint.get("/v1/models"), "data", 0, "max_model_len"))
    except Unanswered as error:
        worker.sizes_doubt = error.detail.rstrip(".")
    return worker


def _read_sizes(worker: Worker, info: dict[str, Any], context: Any) -> None:
    states = info.get("internal_states")
    ranks = [_at(state, "memory_usage", "token_capacity") for state in states] if isinstance(states, list) else []
    first, reported = _at(info, "max_total_num_tokens"), _at(info, "max_req_input_len")
    if not _counts(context, first, reported, *ranks):
        raise Unanswered("/server_info and /v1/models do not give the pool, the limit and the context.")
    pool = worker.logical(first)
    if not worker.args.get("dllm_algorithm"):  # its block size is part of the margin, and is not shown
        # The limit has SGLang's own scaling of the pool in it, but only while the pool is what binds.
        bound = reported + worker.margin
        if bound < context:
            pool = bound
        elif pool < context:
            pool = context + (worker.args.get("page_size") or 1) + 2
    # The limit is the first data-parallel rank's. Another may have less.
    pool = pool * min([first, *ranks]) // first
    accepted = limits.longest_accepted(min(reported, pool - worker.margin), worker.version)
    worker.measure(pool, context, accepted)
