"""SGLang's Rust front end. It runs inside a scheduler's process, and gives that scheduler requests already tokenized.

Each data-parallel group has such a listener. What is changed here, SGLang then sends to the group's other ranks.
"""

from __future__ import annotations

import collections
import contextlib
import hmac
import threading
import time
from types import SimpleNamespace
from typing import Any

import requests

from sglang_guard import http
from sglang_guard.engine import compat
from sglang_guard.engine.compat import front_ends, transfer
from sglang_guard.engine.compat.front_ends import RUST, RUST_WARMUPS
from sglang_guard.engine.compat.protocols import AbortReq, Req, Scheduler
from sglang_guard.engine.frontends import relayed
from sglang_guard.engine.frontends.intake import FAILED, Intake, Leg
from sglang_guard.engine.hooks import calls, commands, patching, run
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.peers.endings import Endings
from sglang_guard.engine.tenants.tokenizer import Tenants
from sglang_guard.events import Trace
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause, Refusal

_SERVER = f"{RUST}:RustServer"


class RustLimits:
    @hook(f"{RUST}:_build_server_args", called_in=RUST)
    def build_server_args(
        self, original: Function, scheduler: Scheduler, *, extension: Any, **kwargs: object
    ) -> object:
        """Leave a prompt that only the pool rules out to the scheduler. Rust would refuse it and tell no other leg."""

        def build(**fields: Any) -> object:
            limits = dict.fromkeys(("max_req_len", "max_req_input_len"), scheduler.model_config.context_len)
            return extension.ServerArgs(**{name: limits.get(name, value) for name, value in fields.items()})

        if scheduler.server_args.disaggregation_mode == "null":  # the scheduler does not know its role yet
            return original(scheduler, extension=extension, **kwargs)
        return original(scheduler, extension=SimpleNamespace(**vars(extension) | {"ServerArgs": build}), **kwargs)


class RustWarmups:
    @hook(f"{RUST_WARMUPS}:_ListenerClient.__init__", optional=True)
    def init_client(self, original: Function, client: Any, *args: object, **kwargs: object) -> None:
        """Sign the requests of --warmups with a secret of this launch. Rust passes no header on, so it is their id."""
        original(client, *args, **kwargs)
        payload = client._payload
        client._payload = lambda request: {**payload(request), "rid": run.current().token}


class RustIntake:
    def __init__(self, rank: Rank, endings: Endings) -> None:
        scheduler: Any = rank.scheduler  # which also stands in for a tokenizer
        args = scheduler.server_args
        self._rank, self._endings, self._warming_up, self._warmup_is_due = (
            rank,
            endings,
            True,
            not args.skip_server_warmup,
        )
        self._report = run.Report(kind="tokenizer", truncates=args.allow_auto_truncate)
        self._report.traits["context length"] = rank.limits.context
        self._tenants = Tenants(rank.settings, scheduler, None, self._report)
        self._commands: collections.deque[AbortReq] = collections.deque()
        self._intake = Intake(rank.settings, args, self._commands.append)
        self._legs: dict[str, Leg] = {}  # by id, which Rust makes unique
        relayed.listen(self._commands.append, self._report, None)
        address = transfer.address(compat.reachable(args.host), scheduler.rust_server.http_port)
        threading.Thread(target=self._await_warmup, args=(address,), name="sglang-guard-listener", daemon=True).start()

    @hook(f"{_SERVER}._admit", called_in=RUST)
    def admit(self, original: Function, server: Any, *args: object, **kwargs: object) -> object:
        """Mark the server's own requests; refuse a room that is in use; name the tenant; follow the hand-off."""
        obj = original(server, *args, **kwargs)
        if isinstance(obj, compat.upstream(compat.SCHEDULER, "AbortReq")):
            if (leg := self._legs.pop(obj.rid, None)) is not None:  # its client has gone, or has asked for that
                self._intake.hang_up(leg)
        elif hasattr(obj, "bootstrap_room") and (refusal := self._check(obj)) is not None:
            abort = commands.abort_message(obj.rid)
            abort.finished_reason = refusal.as_finish()
            server.push_abort(
                abort, SimpleNamespace(origin_input_ids=obj.input_ids, cached_tokens=0, reasoning_tokens=0)
            )
            raise ValueError(refusal)  # SGLang then drops the request, and frees its media
        return obj

    @hook(f"{_SERVER}.drain")
    def drain(self, original: Function, server: object, *args: object, **kwargs: object) -> list[object]:
        """Put the guard's commands ahead of the new requests."""
        queued = self._commands
        return [queued.popleft() for _ in range(len(queued))] + list(original(server, *args, **kwargs))

    @hook(f"{_SERVER}.push_generation")
    def push_generation(
        self, original: Function, server: object, payload: Any, *args: object, **kwargs: object
    ) -> None:
        """End the other leg of a request whose first output is a refusal."""
        if not self._legs.keys().isdisjoint(payload.rids):
            for rid, finish in zip(payload.rids, payload.finished_reasons, strict=False):
                self._settle(rid, finish)
        original(server, payload, *args, **kwargs)

    @hook(f"{_SERVER}.push_abort")
    def push_abort(self, original: Function, server: object, abort: AbortReq, req: Req) -> None:
        """End the other leg of a request that ends in a queue, or give it that leg's status."""
        self._endings.amend(abort, req)
        self._settle(abort.rid, abort.finished_reason or {"type": "abort"})
        original(server, abort, req)

    def _await_warmup(self, address: str) -> None:
        """Report this process once Rust's warm-up is over."""
        while self._warming_up:
            time.sleep(0.1)
            with contextlib.suppress(requests.RequestException), http.session() as session:
                self._warming_up = not session.get(f"http://{address}/health", timeout=60).ok
        self._report.hooks = patching.confirm(patching.install(RustIntake))
        run.publish(self._report)

    @on_error("check a request's pairing", FAILED)
    def _check(self, obj: Any) -> Refusal | None:
        if front_ends.is_rust_health_check(obj) or (self._warming_up and self._is_warmup(obj)):
            obj.routing_key, obj.cache_salt = commands.mark(), None
            return None
        if obj.routing_key == commands.mark():  # which holds no secret where ranks may join at any time
            obj.routing_key = None
        # Rust passes no header on, so a gateway's id arrives as the rid, to which Rust appends "#" and a number.
        calls.trace.set(Trace(x_request_id=obj.rid.rpartition("#")[0] or None))
        try:
            refusal = self._intake.pair(obj, leg := Leg())
            if refusal is not None and refusal.cause is Cause.DUPLICATE_ROOM:  # the scheduler finds the others
                calls.refuse(self._rank.settings, obj, refusal)
            if leg.rooms:
                self._legs[obj.rid] = leg
            self._tenants.stamp(self._tenants.identify(obj), obj)
            calls.attach_trace(obj)
        except Refusal as refusal:
            return refusal
        return None

    def _is_warmup(self, obj: Any) -> bool:
        """A signed request of --warmups, or the first request that has the content of Rust's own warm-up."""
        if hmac.compare_digest(obj.rid.partition("#")[0].encode(), run.current().token.encode()):
            return True
        if not self._warmup_is_due or (self._rank.transfers and obj.bootstrap_host != compat.fake_host()):
            return False
        self._warmup_is_due = not front_ends.is_like_rust_warmup(obj, self._rank.role is not Role.DECODE)
        return not self._warmup_is_due

    @on_error("tell the other leg of a refusal", None)
    def _settle(self, rid: str, finish: dict[str, Any] | None) -> None:
        if (leg := self._legs.pop(rid, None)) is not None:
            self._intake.end(leg, Refusal.of_finish(finish) if finish and finish.get("type") == "abort" else None)
