"""Find the workers behind the URLs that an operator names, and each one's guard. Only GET, and no prompt.

A worker without SGLang's Python HTTP server has the guard's routes on a status server, at another port of its host.
"""

from __future__ import annotations

import argparse
import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sglang_guard import ports
from sglang_guard.inspect.arguments import seconds, whole_number
from sglang_guard.inspect.client import Client, at, count
from sglang_guard.inspect.endpoint import KEY_VARIABLE, ROUTER_KEY_VARIABLE, Endpoint, NeedsRouterKey, address, read_key
from sglang_guard.inspect.findings import BadInput, Finding, Result, Stopped
from sglang_guard.inspect.status import PATH
from sglang_guard.inspect.worker import Worker

_NAME_THE_PORT = "If the worker is guarded, give --status-port or its status server's URL. Or audit its start-up log."


def add_options(parser: argparse.ArgumentParser, timeout: float) -> None:
    add = parser.add_argument
    add("--api-key-file", metavar="FILE", help=f"the key for the URLs that you name (default: ${KEY_VARIABLE})")
    add("--router-key-file", metavar="FILE", help=f"the router's control-plane key (default: ${ROUTER_KEY_VARIABLE})")
    add("--send-key-to-workers", action="store_true", help="also send the keys to the workers that a router lists")
    status_port = "the workers' --guard-status-port, if you set it; repeatable"
    add("--status-port", type=whole_number(1, 65535), action="append", default=[], metavar="PORT", help=status_port)
    add("--timeout", type=seconds, default=timeout, metavar="SECONDS", help="for each request (default: %(default)s)")


async def find(
    client: Client, targets: Sequence[str], options: argparse.Namespace, other_key: str = ""
) -> tuple[list[Worker], list[Finding]]:
    """The workers, and a row for each router and for what could not be read. `options` has those of `add_options`."""
    key = read_key(options.api_key_file, KEY_VARIABLE) or other_key
    router_key = read_key(options.router_key_file, ROUTER_KEY_VARIABLE)
    named = {url: Endpoint(client, url, key, options.timeout) for url in map(address, targets)}
    rows: list[Finding] = []

    async def visit(endpoint: Endpoint) -> list[Worker]:
        try:
            # A router answers /server_info for one of its workers, so it must be told apart first.
            entries = await _listing(endpoint, router_key) if endpoint.url in named else None
            if not isinstance(entries, list):
                return [await _worker(endpoint, options.status_port)]
            urls = [url for url in _listed(endpoint.url, entries, rows) if url not in named]
            return await visit_all([replace(endpoint, url=url, gets_keys=options.send_key_to_workers) for url in urls])
        except Stopped as stopped:
            rows.append(stopped.row("access", endpoint.url))
            return []

    async def visit_all(endpoints: Sequence[Endpoint]) -> list[Worker]:
        return [worker for found in await asyncio.gather(*map(visit, endpoints)) for worker in found]

    # A worker may be named by its status server, by two routers, and by each of its data-parallel listeners.
    each_once: dict[str, Worker] = {}
    for worker in await visit_all([*named.values()]):
        url = worker.guard_endpoint.url if worker.guard_endpoint else worker.name
        each_once[url] = max(each_once.get(url, worker), worker, key=lambda each: each.name != url)
    return [*each_once.values()], rows


async def _listing(endpoint: Endpoint, router_key: str) -> Any:
    """The router's key goes only to a named URL that asks for such a key."""
    try:
        return None if endpoint.url.startswith("grpc") else at(await endpoint.get("/workers"), "workers")
    except NeedsRouterKey:
        if not router_key:
            raise
    try:
        return at(await replace(endpoint, key=router_key).get("/workers"), "workers")
    except Stopped as error:
        remedy = "The router needs to have this key with the role admin. It reads its keys only when it starts."
        raise Stopped(f"With the control-plane key: {error}", remedy) from None


def _listed(router: str, entries: list[Any], rows: list[Finding]) -> list[str]:
    if not entries:
        raise Stopped("The router lists no workers.", "Give the workers' URLs.")
    urls: dict[str, None] = {}
    for entry in entries:
        try:
            urls[address(re.sub(r"@\d+$", "", str(at(entry, "url"))))] = None  # without its data-parallel rank
        except BadInput as error:
            rows.append(Stopped(f"It lists a worker, but {error}.", "Audit that worker's log.").row("access", router))
    detail = f"A router that lists {len(urls)} worker{'s' * (len(urls) != 1)}."
    rows.append(Finding("router", Result.NOTE, detail, target=router, data={"workers": [*urls]}))
    return [*urls]


async def _worker(endpoint: Endpoint, status_ports: Sequence[int]) -> Worker:
    if endpoint.url.startswith("grpc"):
        return _by_its_status(endpoint, *await _status_server(endpoint, {}, status_ports))
    info = await endpoint.get("/server_info") or await endpoint.get("/get_server_info")
    if not info.keys() & {"disaggregation_mode", "mem_fraction_static"}:  # old releases have only the second
        return _by_its_status(endpoint, endpoint, await endpoint.get(PATH))
    worker = Worker.of(endpoint.url, str(info.get("version") or ""), info, endpoint)
    try:
        reply = await endpoint.fetch(PATH)
        if reply.status == 200:
            worker.take_status(reply.json(), endpoint)
        # Not every release names its front end, but only the Rust one answers an unknown route with no body.
        elif not reply.text or info.get("frontend") == "rust":
            guard_endpoint, status = await _status_server(endpoint, info, status_ports)
            worker.take_status(status, guard_endpoint)
    except Stopped as doubt:
        worker.guard_doubt = doubt
    return worker


def _by_its_status(endpoint: Endpoint, guard_endpoint: Endpoint, status: dict[str, Any]) -> Worker:
    if not isinstance(arguments := status.get("server_args"), dict):
        remedy = "Under Dynamo, give each worker's status server. Behind a gateway, use sglang-guard probe."
        raise Stopped("Neither an SGLang worker, a status server nor a router.", remedy)
    worker = Worker.of(endpoint.url, str(status.get("sglang_version") or ""), arguments, endpoint)
    worker.take_status(status, guard_endpoint)
    return worker


async def _status_server(
    worker: Endpoint, info: dict[str, Any], status_ports: Sequence[int]
) -> tuple[Endpoint, dict[str, Any]]:
    """The status server on the worker's host that says that it is this worker's, and its status."""
    own = count(info.get("port")) or worker.port
    listeners = info["dp_listeners"] if isinstance(info.get("dp_listeners"), list) else []
    # Behind a forwarded port, the worker's own number may be another worker's on this host.
    first = own if worker.port in [at(listener, "http_port") for listener in listeners] else worker.port
    misses, remedy = [], _NAME_THE_PORT
    for port in dict.fromkeys([*status_ports, ports.default_status_port(first)]):
        try:
            status = await worker.on_port(port).get(PATH)
        except Stopped as error:
            misses.append(f"Port {port}: {error}")
            remedy = error.remedy if "key" in error.remedy else remedy
            continue
        mode = at(status, "server_args", "disaggregation_mode")
        if status.get("port") == own and info.get("disaggregation_mode", mode) == mode:
            return worker.on_port(port), status
        misses.append(f"Port {port} has {'the status of another worker' if status else 'another service'}.")
    kind = "has the Rust front end" if info else "speaks gRPC"
    raise Stopped(f"It {kind}, and no status server was found for it. {' '.join(misses)}", remedy)
